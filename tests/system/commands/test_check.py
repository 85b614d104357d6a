"""`check`, `init` and `teardown`: the first afternoon."""

import json
from contextlib import closing

import pytest
from confluent_kafka.admin import NewTopic
from confluent_kafka.schema_registry import Schema

from connector.sandbox.processes import free_port
from tests.support.proxy import Pooler
from tests.support.waiting import wait_for


def report(rig, exit_code=1):
    return json.loads(rig.command("check", "--json", exit_code=exit_code))


def assert_named(rig, *faults):
    told = [f"{each['problem']} {each['fix']}" for each in report(rig)["problems"]]
    for fault in faults:
        assert any(fault in each for each in told), (fault, told)
    assert len(told) == len(faults), told


def test_one_check_names_each_fault_and_writes_still_work(cluster):
    rig = cluster.rig
    cluster.restart_without_logical_decoding()
    role = rig.connect_as_role()
    rig.sql(f"""
        ALTER ROLE {role} NOREPLICATION; ALTER DATABASE {rig.name} SET rds.logical_replication = off;
        GRANT CREATE ON SCHEMA public TO {role}; SET ROLE {role};
        CREATE TABLE keyless (n int); INSERT INTO keyless VALUES (1);
        CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE); CREATE TABLE clash (id int PRIMARY KEY);
        CREATE TABLE hidden (id int PRIMARY KEY);
        ALTER TABLE hidden ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE TABLE bag (n int); ALTER TABLE bag REPLICA IDENTITY FULL; RESET ROLE
    """)
    compacted = NewTopic(rig.topic("bag"), 1, config={"cleanup.policy": "compact"})
    rig.judge.admin.create_topics([compacted])[compacted.topic].result()
    rig.judge.registry.register_schema(f"{rig.topic('clash')}-value", Schema('"int"', "AVRO"))
    rig.judge.registry.set_compatibility(f"{rig.topic('clash')}-value", "BACKWARD")
    faults = (
        *("set rds.logical_replication to 1", f"GRANT rds_replication TO {role}", "All 0 replication slots"),
        *("keyless has no replica identity", "a deferrable primary key", "BYPASSRLS", "is compacted", "not compatible"),
    )
    assert_named(rig, *faults)
    text, log = rig.command("check", exit_code=1), rig.run(exit_code=1)
    assert [fault for fault in faults if fault not in text or fault not in log] == []
    rig.sql("UPDATE keyless SET n = 2; DELETE FROM keyless")
    rig.delete_topic(compacted.topic)
    rig.assert_nothing_was_made()


def test_from_init_to_teardown_as_a_role_that_owns_nothing(rig):
    role, sandbox = rig.connect_as_role(), rig.sandbox
    rig.sql(f"""
        ALTER ROLE {role} NOREPLICATION; REVOKE CREATE ON DATABASE {rig.name} FROM {role};
        CREATE SCHEMA "Odd.${{x}}"; CREATE TABLE "Odd.${{x}}"."a: #b*" (id serial PRIMARY KEY);
        CREATE TABLE keyless (n int); CREATE TABLE hidden (id int PRIMARY KEY); INSERT INTO hidden VALUES (1);
        ALTER TABLE hidden ENABLE ROW LEVEL SECURITY;
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parted DEFAULT;
        {"".join(f"CREATE TABLE t{n} (id int PRIMARY KEY);" for n in range(9))}
    """)
    servers = "--kafka", sandbox.kafka.address, "--registry", sandbox.registry.url
    config = rig.command("init", rig.settings["postgres"]["dsn"], *servers)
    assert sandbox.postgres.password not in config
    assert len(config.splitlines()) < 20
    config = config.replace("${PGPASSWORD}", f'"{sandbox.postgres.password}"')
    rig.config_path.write_text(config.replace("# sequences", "http: null\nsequences"))

    for statement in report(rig)["sql"]:
        rig.sql(statement)
    rig.sql("DELETE FROM keyless")
    previews = {table["table"]: table for table in report(rig, exit_code=0)["tables"]}
    assert (len(previews), previews["public.parted"]["key"]) == (12, ["id"])
    assert rig.our_topics() == []
    connector = rig.start()
    rig.sql("INSERT INTO parted VALUES (1)")
    rig.wait_for_events("parted", 1)
    rig.assert_topic_equals_table("hidden")
    assert rig.judge.schema(f"{rig.topic('parted')}-value") == previews["public.parted"]["value_schema"]
    assert "No problems" in rig.command("check")
    assert "is running" in rig.command("teardown", "--yes", exit_code=1)
    rig.stop(connector)

    assert "Nothing was removed" in rig.command("teardown", "--topics", exit_code=1)
    assert rig.slot("slot_name")
    rig.command("teardown", "--topics", "--yes")
    assert (rig.slot("slot_name"), rig.value("SELECT count(*) FROM pg_publication")) == (None, 1)
    wait_for(lambda: not rig.our_topics(), "the topics' deletion")


@pytest.mark.any_postgres
def test_init_points_out_partitioned_tables_in_a_list_and_before_a_pattern(rig):
    rig.sql("CREATE SCHEMA few; CREATE TABLE few.plain (id int PRIMARY KEY); CREATE SCHEMA many")
    rig.sql("".join(f"CREATE TABLE many.t{n} (id int PRIMARY KEY);" for n in range(20)))
    for schema in ("few", "many"):
        rig.sql(f"CREATE TABLE {schema}.parted (id int PRIMARY KEY) PARTITION BY LIST (id)")
        rig.sql(f"CREATE TABLE {schema}.part PARTITION OF {schema}.parted DEFAULT")
    config = rig.command("init", rig.settings["postgres"]["dsn"])
    entries = [line for line in config.splitlines() if line.lstrip().startswith("- ")]
    assert [(line.split()[1], "dropping a partition deletes its rows downstream" in line) for line in entries] == [
        ("few.parted", True),
        ("few.plain", False),
        ("many.parted", True),
        ("many.*", False),
    ]


def test_what_init_prints_for_an_owner_passes_check_and_teardown_needs_no_kafka(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)")
    rig.sql('CREATE TABLE "pay$run" (LIKE t INCLUDING ALL); CREATE TABLE "pay#run" (LIKE t INCLUDING ALL)')
    rig.sql('CREATE TABLE one_field (id int PRIMARY KEY, "a b" int, a_u0020b int)')
    sandbox = rig.sandbox
    servers = "--kafka", sandbox.kafka.address, "--registry", sandbox.registry.url
    config = rig.command("init", sandbox.postgres.dsn(rig.name), *servers)
    assert "would both be the field" in config
    rig.config_path.write_text(config.replace("${PGPASSWORD}", f'"{sandbox.postgres.password}"'))
    assert f"public.t -> {rig.topic('t')}, key (id)" in rig.command("check")
    rig.configure(tables=["t"])
    rig.run()
    rig.configure(kafka={"bootstrap_servers": f"127.0.0.1:{free_port()}"})
    rig.command("teardown", "--yes")
    assert (rig.slot("slot_name"), rig.value("SELECT count(*) FROM pg_publication")) == (None, 0)
    rig.configure(kafka={"bootstrap_servers": sandbox.kafka.address})
    assert_named(rig, "walferry recover")


@pytest.mark.any_postgres
def test_a_pooler_is_named_beside_the_other_faults_and_keeps_none_of_our_settings(rig):
    rig.sql("CREATE TABLE keyless (n int)")
    port, nowhere = rig.sandbox.postgres.port, f"127.0.0.1:{free_port()}"
    with closing(Pooler(port)) as pooler:
        dsn = (
            rig.settings["postgres"]["dsn"].replace(f":{port}/", f":{pooler.port}/")
            + "?gssencmode=disable&sslmode=disable"
        )
        rig.configure(postgres={"dsn": dsn})
        assert "direct address" in rig.run(exit_code=1)
        rig.configure(kafka={"bootstrap_servers": nowhere}, schema_registry={"url": f"http://{nowhere}"})
        assert_named(rig, "direct address", "no replica identity", "Kafka failed", "Cannot reach the schema registry")
        assert b"set_config(name, value, true)" in pooler.sent
        assert b"set_config(name, value, false)" not in pooler.sent
        assert b"advisory" not in pooler.sent


@pytest.mark.postgres_since(15)
def test_row_filters_and_changed_tables_are_tried(rig):
    rig.sql("CREATE TABLE a (id int PRIMARY KEY, n int); CREATE TABLE b (LIKE a INCLUDING ALL)")
    rig.configure(tables=[{"table": "a", "where": "n > 0"}, {"table": "b", "where": "idd > 0"}])
    assert_named(rig, "outside the replica identity", '"idd" does not exist')
    rig.configure(tables=[{"table": "a", "where": "a.id > 0"}, "b"])
    rig.sql("INSERT INTO b VALUES (1, 1)")
    report(rig, exit_code=0)
    rig.run()
    rig.sql("ALTER TABLE b ALTER n TYPE date USING current_date")
    assert_named(rig, "accept_type")


@pytest.mark.any_postgres
def test_no_mistake_gives_a_traceback(rig):
    dsn = rig.settings["postgres"]["dsn"]
    for arguments, exit_code in (([""], 2), (["nonsense"], 2), ([dsn + "_not"], 1), ([dsn, "--name", "a b"], 2)):
        assert "Fix: " in rig.command("init", *arguments, exit_code=exit_code)
    for command in (["status"], ["tail"], ["tail", "t"], ["sequences"], ["backfill", "t"]):
        assert "Fix: " in rig.command(*command, exit_code=2 if command == ["tail", "t"] else 1)
    rig.config_path.unlink()
    for command in ("check", "run", "status", "tail", "recover", "sequences", "teardown"):
        assert "name the config file with -c" in rig.command(command, exit_code=2)


def test_teardown_spares_another_connectors_slot_and_the_topics_of_one_that_reads_the_original(cluster):
    rig = cluster.rig
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    rig.configure(name="other", postgres={"slot": rig.name, "publication": rig.name})
    assert "belongs to the connector" in rig.command("teardown", "--yes", exit_code=1)
    rig.configure(name=rig.name)
    rig.start()
    rig.wait_for_status(lambda status: status["state"] in ("streaming", "idle"))
    (copy := cluster.add_standby(syncing=False)).promote()
    rig.configure(postgres={"dsn": copy.dsn(rig.name)})
    assert "against another server" in rig.command("teardown", "--topics", "--yes", exit_code=1)


def test_a_server_without_a_free_sender_is_named(cluster):
    cluster.rig.sql("ALTER SYSTEM SET max_wal_senders = 0")
    cluster.primary.stop()
    cluster.primary.start()
    assert_named(cluster.rig, "raise max_wal_senders")


@pytest.mark.long
def test_a_preview_shows_no_value_that_is_hidden_now(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, ssn text)")
    rig.use_encoding("json")
    rig.configure(format="debezium")
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 'unspeakable')")
    rig.run()
    for suffix in ("checkpoint", "tables"):
        rig.delete_topic(f"{rig.name}.{suffix}")
    rig.configure(tables=[{"table": "t", "columns": {"ssn": {"mask": "nullify"}}}])
    output = rig.command("check")
    assert ("The field ssn differs" in output, "unspeakable" in output) == (True, False)
