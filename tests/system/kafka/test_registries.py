"""A registry that limits requests, is read-only, or compares a schema with all earlier ones."""

import json

import pytest
from confluent_kafka.schema_registry import Schema

from tests.support.registry_proxy import RegistryProxy
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.any_postgres]


@pytest.fixture
def proxy(rig):
    with RegistryProxy(rig.sandbox.registry.url) as between:
        rig.configure(schema_registry={"url": between.url})
        yield between
        between.shutdown()


def register(rig, lines):
    for each in map(json.loads, lines):
        rig.judge.registry.register_schema(each["subject"], Schema(each["schema"], "AVRO"))


@pytest.mark.timeout(900)
def test_a_first_start_with_300_tables_at_25_requests_a_second(rig, proxy):
    rig.sql(";".join(f"CREATE TABLE t{n} (id int PRIMARY KEY); INSERT INTO t{n} VALUES (1)" for n in range(300)))
    proxy.per_second = 25
    connector = rig.spawn("--until", "now")
    assert connector.wait(800) == 0
    assert (proxy.limited > 0, "Starting again" in connector.output()) == (True, False)
    assert len(rig.journal("backfill_finished")) == 300


def test_a_proxys_404_is_an_outage_and_no_loss_of_schemas(rig, proxy):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    connector = rig.start()
    proxy.has_no_route = True
    asked = proxy.by_second.total()
    wait_for(lambda: proxy.by_second.total() > asked, "a check of the schemas")
    rig.sql("ALTER TABLE t ADD v int; INSERT INTO t VALUES (2)")
    rig.wait_for_log(connector, "with 404", 2)
    proxy.has_no_route = False
    rig.wait_for_events("t", 2)
    rig.stop(connector)
    assert rig.ops("t") == [("r", {"id": 1}), ("c", {"id": 2})]
    assert not rig.journal("schema_lost")

    proxy.has_no_route = True
    assert "check `schema_registry.url`" in rig.run(exit_code=1)


@pytest.mark.parametrize("refusal", [(403, 40301), (422, 42205)])
def test_a_refused_write_names_the_way_to_only_look_up(rig, proxy, refusal):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    proxy.refusal_of_writes = refusal
    assert "`schema_registry.register: false`" in rig.run(exit_code=1)


@pytest.mark.parametrize("format_", ["native", "debezium"])
def test_the_printed_schemas_are_all_that_is_needed(rig, proxy, format_):
    rig.sql("""CREATE TABLE t (id serial PRIMARY KEY, doc jsonb DEFAULT '{}'); INSERT INTO t DEFAULT VALUES;
        CREATE TABLE logged (LIKE t INCLUDING ALL); CREATE TABLE shared (LIKE t INCLUDING ALL)""")
    proxy.refusal_of_writes = 403, 40301
    tables = [{"table": "logged", "record_key": ["id"]}, {"table": "shared", "shared": True, "topic": "{prefix}.all"}]
    everything = {"sequences": ["owned"], "messages": ["*"], "transaction_events": True, "heartbeat": True}
    rig.configure(tables=[*tables, "public.*"], on_table_error="hold", on_bad_row="dead_letter", **everything)
    rig.configure(format=format_, schema_registry={"register": False})
    for output in (rig.command("check", exit_code=1), rig.run(exit_code=1)):
        assert "register what `walferry schemas` prints" in output
    rig.assert_nothing_was_made()

    register(rig, rig.command("schemas").splitlines())
    rig.command("check")
    connector = rig.start()
    rig.sql(";".join(f"INSERT INTO {table} DEFAULT VALUES" for table in ("logged", "shared", "t")))
    rig.wait_for_events("t", 2)
    assert not rig.journal("table_held")

    # Of two migrations in a row, only the log knows the first one's schema.
    rig.sql("""ALTER TABLE t ADD a int; INSERT INTO t DEFAULT VALUES;
        ALTER TABLE t ADD b int; INSERT INTO t DEFAULT VALUES;
        CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)""")
    rig.wait_for_phase("t", "held")
    wait_for(lambda: rig.journal("table_skipped"), "the new table to be left out")
    register(
        rig, [line.partition("not registered: ")[2] for line in connector.output().splitlines() if "ed: {" in line]
    )
    register(rig, rig.command("schemas").splitlines())
    rig.wait_for_events("t", 4)
    rig.wait_for_events("later", 1)


@pytest.mark.parametrize(("level", "exit_code"), [("BACKWARD", 0), ("BACKWARD_TRANSITIVE", 1)])
def test_check_agrees_with_run_on_a_schema_that_only_an_older_version_refuses(rig, level, exit_code):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    register(rig, rig.command("schemas").splitlines())
    rig.sql("ALTER TABLE t DROP v")
    register(rig, rig.command("schemas").splitlines())
    rig.judge.registry.set_compatibility(f"{rig.topic('t')}-value", level)
    rig.sql("ALTER TABLE t ADD v int; INSERT INTO t VALUES (1, 1)")
    rig.command("check", exit_code=exit_code)
    rig.run(exit_code=exit_code)


def test_a_reload_that_needs_an_unregistered_schema_is_rejected(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE unfit (id int)")
    rig.configure(schema_registry={"register": False})
    output = rig.command("schemas")
    assert "public.unfit is left out" in output
    register(rig, [line for line in output.splitlines() if line.startswith("{")])
    rig.sql("DROP TABLE unfit")
    connector = rig.start()
    rig.configure(heartbeat=True)
    rig.wait_for_log(connector, "register what `walferry schemas` prints")
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 1)
