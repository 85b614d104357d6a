"""PostgreSQL with TLS and SCRAM, Kafka with SASL_SSL and only the ACLs that `check` prints, a registry with a login."""

import json
import shlex
import shutil
import signal
from contextlib import suppress
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaException, admin

from connector.config import ConfigFile
from connector.errors import Fatal, Transient
from connector.kafka.cluster import open_kafka
from connector.sandbox import Sandbox, programs
from connector.sandbox.processes import free_port
from connector.sandbox.servers import Kafka
from connector.tables.losses import offsets_of
from tests.support.rig import Rig, merged
from tests.support.tls import Gatekeeper, make_authority
from tests.support.waiting import wait_for

FIRST, SECOND = "first-secret", "second-secret"


@pytest.fixture(scope="module")
def secured():
    with Sandbox(18) as sandbox:
        folder, postgres = sandbox.supervisor.folder, sandbox.postgres
        (authority, server_pem), (stranger, _) = make_authority(folder, "ours"), make_authority(folder, "stranger")

        own_copy = postgres.data / "server.pem"
        shutil.copy(server_pem, own_copy)
        shutil.chown(own_copy, postgres.data.stat().st_uid)
        own_copy.chmod(0o600)
        rules = "host all postgres 127.0.0.1/32 scram-sha-256\nhostssl all all 127.0.0.1/32 scram-sha-256\n"
        (postgres.data / "pg_hba.conf").write_text(rules)
        with (postgres.data / "sandbox.conf").open("a") as config:
            config.write("ssl = on\nssl_cert_file = 'server.pem'\nssl_key_file = 'server.pem'\n")
        postgres.stop()
        postgres.start()

        sandbox.kafka.process.end()
        kafka = sandbox.kafka = Kafka(sandbox.supervisor, programs.java(), programs.kafka(), full_speed=False)
        address = f"127.0.0.1:{free_port()}"
        login = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        kafka.appended = {
            **dict.fromkeys(("listeners", "advertised.listeners"), f"SECURE://{address}"),
            "listener.security.protocol.map": "SECURE:SASL_SSL",
            "sasl.enabled.mechanisms": "SCRAM-SHA-512",
            "listener.name.secure.scram-sha-512.sasl.jaas.config": login,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(server_pem),
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",  # the judge's plain listener
        }
        kafka.start()
        with Gatekeeper(sandbox.registry, server_pem, f"cdc:{FIRST}") as gate:
            yield SimpleNamespace(sandbox=sandbox, address=address, gate=gate, ours=authority, stranger=stranger)
            gate.shutdown()


@pytest.fixture
def rig(secured, tmp_path):
    rig = Rig(secured.sandbox)
    role, rig.secret_file = rig.connect_as_role(), tmp_path / "secret"
    rig.sql(
        f"CREATE TABLE t (id serial PRIMARY KEY, v text); INSERT INTO t DEFAULT VALUES; ALTER TABLE t OWNER TO {role}"
    )
    set_secret(rig, secured, FIRST)
    secret, trust = f"${{file:{rig.secret_file}}}", {"ssl.ca.location": str(secured.ours)}
    sasl = {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512", "sasl.username": role}
    dsn = f"postgresql://{role}@127.0.0.1:{secured.sandbox.postgres.port}/{rig.name}"
    rig.configure(
        postgres={"dsn": f"{dsn}?sslmode=verify-full&sslrootcert={secured.ours}", "password": secret},
        kafka={"bootstrap_servers": secured.address, "client": sasl | trust | {"sasl.password": secret}},
        schema_registry={"url": secured.gate.url, "client": trust | {"basic.auth.user.info": f"cdc:{secret}"}},
        sequences=["owned"],
    )
    yield rig
    rig.end_connectors()
    for connector in rig.connectors:
        assert FIRST not in connector.output()
        assert SECOND not in connector.output()
    rig.close()


def set_secret(rig, secured, secret):
    rig.sql(f"ALTER ROLE {rig.name} PASSWORD '{secret}'")
    scram = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
    change = admin.UserScramCredentialUpsertion(rig.name, scram, secret.encode())
    rig.judge.admin.alter_user_scram_credentials([change])[rig.name].result()
    wait_for(lambda: logs_in(rig, secured, secret), "the broker to know the password")
    secured.gate.login = f"cdc:{secret}"
    rig.secret_file.write_text(secret + "\n")


def logs_in(rig, secured, secret):
    properties = {"bootstrap.servers": secured.address, "ssl.ca.location": str(secured.ours), "log_level": 0}
    properties |= {"security.protocol": "SASL_SSL", "sasl.mechanism": "SCRAM-SHA-512"}
    client = admin.AdminClient(properties | {"sasl.username": rig.name, "sasl.password": secret})
    with suppress(KafkaException):
        return client.list_topics(timeout=2)
    return None


def grant_all(rig):
    for line in json.loads(rig.command("check", "--json", exit_code=1))["acls"]:
        grant(rig, line)


def grant(rig, line):
    """As kafka-acls.sh would."""
    words = shlex.split(line)[1:]
    options = dict(pairs := list(zip(words[::2], words[1::2], strict=True)))
    kind, flag = ("TOPIC", "--topic") if "--topic" in options else ("TRANSACTIONAL_ID", "--transactional-id")
    place = kind, options[flag], options.get("--resource-pattern-type", "literal"), options["--allow-principal"], "*"
    operations = [value.replace("Configs", "_Configs") for name, value in pairs if name == "--operation"]
    for outcome in rig.judge.admin.create_acls([admin.AclBinding(*place, op, "ALLOW") for op in operations]).values():
        outcome.result()


def test_the_printed_acls_are_enough_and_rotated_secrets_are_picked_up(rig, secured):
    report = json.loads(rig.command("check", "--json", exit_code=1))
    assert all("ACLs" in problem["fix"] for problem in report["problems"])
    for line in report["acls"][1:]:
        grant(rig, line)
    assert "Transactional Id authorization failed" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()
    grant(rig, report["acls"][0])
    rig.command("check")

    connector = rig.start()
    rig.wait_for_status(lambda status: status["slot"])
    rig.command("status")
    tail = rig.spawn("--from-beginning", command="tail")
    rig.wait_for_log(tail, "backfill public.t id=1")
    tail.end(signal.SIGINT)

    set_secret(rig, secured, SECOND)
    rig.command("backfill", "t")  # its reader connects anew, with the old password
    rig.wait_for_log(connector, "A secret has changed")
    rig.sql("ALTER TABLE t ADD n int; TRUNCATE t; INSERT INTO t DEFAULT VALUES")
    rig.wait_for_log(connector, "The sweep of public.t is finished")
    rig.stop(connector)
    rig.assert_topic_equals_table("t")
    assert rig.status()["state"] == "stopped"


def test_a_topic_that_this_user_may_not_see_is_not_taken_for_an_empty_one(rig):
    with open_kafka(ConfigFile(rig.config_path).settings()) as kafka:
        for read in (kafka.store.checkpoint, kafka.store.tables):
            with pytest.raises(Fatal, match="ACLs"):
                read(to_log_end=True)
        with pytest.raises(Transient, match="does not list"):
            offsets_of(rig.topic("t"), kafka.reader)


def hide(rig, topic):
    """Returns a function that gives the rights back."""
    place = "TOPIC", topic, "LITERAL", f"User:{rig.name}", "*", "ALL", "DENY"
    next(iter(rig.judge.admin.create_acls([admin.AclBinding(*place)]).values())).result()
    wait_until_hidden(rig, topic)
    return lambda: next(iter(rig.judge.admin.delete_acls([admin.AclBindingFilter(*place)]).values())).result()


def wait_until_hidden(rig, topic):
    with open_kafka(ConfigFile(rig.config_path).settings(), must_answer_at_once=False) as kafka:
        wait_for(lambda: topic not in kafka.topics.partition_counts(), "the broker to know the ACL")


def test_a_hidden_topic_that_this_user_may_create_holds_only_its_table(rig):
    topic = f"other.{rig.name}"  # outside the prefix, so it has ACLs of its own
    rig.sql(f"CREATE TABLE u (id int PRIMARY KEY); ALTER TABLE u OWNER TO {rig.name}")
    rig.configure(tables=[{"table": "public.u", "topic": topic}, "public.t"])
    grant_all(rig)
    connector = rig.start()
    for operation in ("READ", "WRITE"):
        right = admin.AclBindingFilter("TOPIC", topic, "LITERAL", f"User:{rig.name}", "*", operation, "ALLOW")
        assert rig.judge.admin.delete_acls([right])[right].result()
    wait_until_hidden(rig, topic)
    rig.wait_for_log(connector, "public.u is held")
    rig.sql("INSERT INTO t DEFAULT VALUES")
    rig.wait_for_events("t", 2)
    assert "already exists" not in rig.stop(connector)
    assert f"refused to describe the topic {topic}" in rig.command("check", exit_code=1)


def test_a_dropped_table_whose_topic_is_retired_with_its_acls_can_be_excluded(rig):
    rig.sql(f"CREATE TABLE u (id int PRIMARY KEY); ALTER TABLE u OWNER TO {rig.name}")
    grant_all(rig)
    rig.run()
    rig.sql("DROP TABLE u")
    rig.run()
    rig.delete_topic(rig.topic("u"))
    hide(rig, rig.topic("u"))
    refusal = rig.run(exit_code=1)
    assert "public.u is gone, but its last changes may still need its topic" in refusal
    assert "add it to `exclude_tables`" in refusal
    rig.configure(exclude_tables=["public.u"])
    assert "public.u no longer goes to" in rig.run()


@pytest.mark.parametrize("dropped", ["while it is held", "while the connector is down"])
def test_the_last_changes_of_a_dropped_table_wait_for_its_hidden_topic(rig, dropped):
    rig.sql(f"CREATE TABLE u (id int PRIMARY KEY); ALTER TABLE u OWNER TO {rig.name}")
    grant_all(rig)
    rig.run()
    show = hide(rig, rig.topic("u"))
    rig.sql("INSERT INTO u VALUES (1), (2), (3)")
    if dropped == "while the connector is down":
        rig.sql("DROP TABLE u")
    connector = rig.start(backfilled=False)
    rig.wait_for_phase("u", "held")
    rig.sql("DROP TABLE IF EXISTS u; CREATE TABLE later (id int PRIMARY KEY)")
    rig.sql(f"ALTER TABLE later OWNER TO {rig.name}; INSERT INTO later VALUES (1)")
    rig.wait_for_events("later", 1)  # so the connector has seen the drop
    rig.stop(connector)
    show()
    rig.start(backfilled=False)
    assert [event.key["id"] for event in rig.wait_for_events("u", 3)[:3]] == [1, 2, 3]


def test_a_topic_that_is_hidden_under_a_running_connector_holds_its_idle_table(rig):
    grant_all(rig)
    connector = rig.start()
    hide(rig, rig.topic("t"))
    rig.wait_for_phase("t", "held")
    assert rig.stop(connector).count("Starting again") == 1


def test_erase_does_not_take_a_hidden_former_topic_for_an_empty_one(rig):
    grant_all(rig)
    everything = admin.AclBinding("TOPIC", rig.name, "PREFIXED", f"User:{rig.name}", "*", "ALL", "ALLOW")
    next(iter(rig.judge.admin.create_acls([everything]).values())).result()
    rig.run()
    rig.configure(tables=[{"table": "public.t", "topic": f"{rig.name}.new", "exclude": ["v"]}])
    rig.start()
    hide(rig, rig.topic("t"))
    assert f"refused to describe the topic {rig.topic('t')}" in rig.command("erase", "t", "--yes", exit_code=1)


def test_a_wrong_password_or_certificate_is_named_as_such(rig, secured):
    grant_all(rig)
    sound, dsn = rig.settings, rig.settings["postgres"]["dsn"]
    distrust = {"client": {"ssl.ca.location": str(secured.stranger)}}
    for mistake, words in (
        ({"postgres": {"password": "wrong"}}, "correct the user or the password"),
        ({"postgres": {"dsn": dsn.replace(str(secured.ours), str(secured.stranger))}}, "certificate verify failed"),
        ({"postgres": {"dsn": dsn + "&host=localhost&hostaddr=127.0.0.1"}}, "does not match host name"),
        ({"postgres": {"dsn": dsn.replace("verify-full", "disable")}}, "pg_hba.conf"),
        ({"kafka": {"client": {"sasl.password": "wrong"}}}, "correct the `sasl.*` properties"),
        ({"kafka": distrust}, "Kafka's certificate is not accepted"),
        ({"schema_registry": {"client": {"basic.auth.user.info": "cdc:wrong"}}}, "refused the user or the password"),
        ({"schema_registry": distrust}, "has a certificate that is not accepted"),
    ):
        rig.settings = merged(sound, mistake)
        rig.configure()
        assert words in rig.command("check", exit_code=1)
        assert words in rig.run(exit_code=1)
    rig.assert_nothing_was_made()


def test_a_topic_that_this_user_may_not_write_holds_only_its_table_which_loses_nothing_through_kills(rig):
    rig.sql(f"CREATE TABLE u (id int PRIMARY KEY); ALTER TABLE u OWNER TO {rig.name}")
    rig.sql("ALTER TABLE t ALTER v SET STORAGE EXTERNAL; UPDATE t SET v = repeat('x', 5000)")
    rig.configure(kafka={"topics": {"partitions": 1}})
    acls = json.loads(rig.command("check", "--json", exit_code=1))["acls"]
    for line in acls:
        if "Delete" not in line:
            grant(rig, line)
    connector = rig.start()
    place = "TOPIC", rig.topic("t"), "LITERAL", f"User:{rig.name}", "*", "WRITE", "DENY"
    next(iter(rig.judge.admin.create_acls([admin.AclBinding(*place)]).values())).result()
    wait_for(lambda: rig.sql("INSERT INTO t DEFAULT VALUES") or rig.state("t")["phase"] == "held", "the hold")
    rig.sql("INSERT INTO t DEFAULT VALUES; INSERT INTO u VALUES (1)")
    rig.wait_for_events("u", 1)
    rig.wait_for_slot()
    assert "may not both read and write the topic" in rig.state("t")["reason"]

    connector.end()
    last = rig.value("SELECT max(id) FROM t")
    rig.sql("UPDATE t SET id = id WHERE id = 1; INSERT INTO t DEFAULT VALUES; INSERT INTO u VALUES (2)")
    connector = rig.start(backfilled=False)
    rig.wait_for_events("u", 2)
    rig.wait_for_slot()
    assert len(rig.events("t")) < last
    rig.wait_for_log(connector, "public.t is held")
    assert "Starting again" not in connector.output()

    with (locker := rig.connect()).transaction():
        locker.execute("LOCK t")  # so the replay stands at the update, whose TOAST value it needs
        next(iter(rig.judge.admin.delete_acls([admin.AclBindingFilter(*place)]).values())).result()
        assert len(rig.wait_for_events("t", last)) == last
        connector.end()
    rig.start(backfilled=False)
    rig.wait_for_phase("t", "streaming")
    changes = [(event.op, event.key["id"]) for event in rig.assert_topic_equals_table("t")]
    assert changes == [("r", 1), *(("c", n) for n in range(2, last + 1)), ("u", 1), ("c", last + 1)]
    rig.wait_for_status(lambda status: "until this user has Delete on it" in str(status["warnings"]))
