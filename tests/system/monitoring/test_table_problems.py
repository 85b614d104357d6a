"""Whatever is skipped or waited for shows by name, and `check` and `run` give one diagnosis."""

import json
import re
import signal

import pytest
from confluent_kafka import Producer

from tests.support.load import fill


def problems(rig, exit_code=1):
    return json.loads(rig.command("check", "--json", exit_code=exit_code))["problems"]


@pytest.mark.any_postgres
def test_a_signal_before_the_position_is_no_success(rig):
    fill(rig, 0)
    connector = rig.spawn("--until", "FF/0")
    rig.wait_for_log(connector, "Streaming")
    connector.send(signal.SIGTERM)
    assert "Stopped before --until was reached" in rig.finish(connector, exit_code=1)


def test_a_table_that_the_publication_lacks_is_a_standing_warning_with_each_fix(rig):
    fill(rig, 0)
    role = rig.connect_as_role()
    rig.sql(f"GRANT SELECT ON t TO {role}; CREATE PUBLICATION {rig.name} FOR TABLE t")
    rig.configure(postgres={"manage_publication": False})
    connector = rig.start()
    rig.sql("CREATE TABLE late (id int); INSERT INTO late VALUES (1)")
    (warning,) = rig.wait_for_status(lambda status: status["warnings"])["warnings"]
    for fix in ("give it a primary key", f"ALTER PUBLICATION {rig.name} ADD TABLE public.late;", "GRANT SELECT"):
        assert fix in warning
    rig.sql(f"ALTER TABLE late ADD PRIMARY KEY (id); ALTER PUBLICATION {rig.name} ADD TABLE late")
    rig.sql(f"GRANT SELECT ON late TO {role}")
    rig.wait_for_log(connector, "The backfill of public.late is finished")
    rig.stop(connector)
    assert rig.status()["warnings"] == []


def test_a_first_start_names_a_transaction_in_another_database(rig, make_rig):
    fill(rig, 0)
    neighbour = make_rig()
    writer = neighbour.connect()
    writer.execute("BEGIN; CREATE TABLE x ()")
    connector = rig.spawn()
    rig.wait_for_log(connector, f"the transaction of process {writer.info.backend_pid}")
    assert f"in the database {neighbour.name}" in rig.wait_for_status(lambda status: status["reason"])["reason"]
    writer.execute("COMMIT")
    rig.wait_for_log(connector, "Streaming")


@pytest.mark.any_postgres
@pytest.mark.long
def test_a_large_transaction_that_waits_for_a_lock_names_it_and_stalls_no_consumer(rig):
    rig.sql("""
        CREATE TABLE wide (id int PRIMARY KEY, v text); CREATE TABLE t (id int PRIMARY KEY, n int, large text);
        ALTER TABLE t ALTER large SET STORAGE EXTERNAL; INSERT INTO t VALUES (1, 0, repeat('x', 9000))
    """)
    rig.configure(on_table_error="stop")  # or the lock would hold its table before the stream counts as stuck
    rig.run()
    rig.sql("INSERT INTO wide SELECT generate_series(1, 60), repeat('x', 100000); UPDATE t SET n = 1")
    locker = rig.connect()
    locker.execute("BEGIN; LOCK t")
    connector = rig.start()
    rig.wait_for_events("wide", 60)
    reason = rig.wait_for_status(lambda status: status["state"] == "stuck")["reason"]
    assert f"a lock on public.t, which process {locker.info.backend_pid} holds" in reason
    connector.end()
    locker.execute("COMMIT")
    rig.run()
    assert [len(rig.assert_topic_equals_table(table)) for table in ("wide", "t")] == [60, 2]


@pytest.mark.long
@pytest.mark.any_postgres
def test_check_tells_what_run_stopped_on_for_as_long_as_it_would_recur(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v int, large text); INSERT INTO t VALUES (0, 0)")
    rig.run()
    rig.judge.registry.set_compatibility(f"{rig.topic('t')}-value", "BACKWARD")

    def assert_one_diagnosis():
        log = rig.run(exit_code=1)
        (problem,) = problems(rig)
        assert f"{problem['problem']}\n  Fix: {problem['fix']}" in log

    rig.sql("INSERT INTO t VALUES (1, 1, repeat('x', 3000000))")
    assert_one_diagnosis()
    rig.set_topic_limit("t", 8_000_000)
    assert problems(rig, exit_code=0) == []
    rig.sql("ALTER TABLE t ALTER v TYPE text; INSERT INTO t VALUES (2, 'two')")
    assert_one_diagnosis()


def test_check_groups_its_findings_by_cause(rig):
    rig.sql("".join(f"CREATE TABLE t{n} (v int); CREATE UNLOGGED TABLE u{n} (id int PRIMARY KEY);" for n in range(30)))
    rig.sql("CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE)")
    found = problems(rig)
    assert sorted(len(problem["tables"]) for problem in found) == [1, 30, 30]
    assert rig.run(exit_code=1).count("Fix:") == 3


def test_the_printed_grants_are_enough_for_later_tables_and_sequences(rig):
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY)")
    rig.connect_as_role()
    rig.configure(postgres={"manage_publication": False}, sequences=["owned"])
    rig.sql("\n".join(json.loads(rig.command("check", "--json", exit_code=1))["sql"]))
    rig.run()
    rig.sql("CREATE TABLE late (id serial PRIMARY KEY); INSERT INTO late DEFAULT VALUES")
    rig.sql(f"ALTER PUBLICATION {rig.name} ADD TABLE late")
    rig.run()
    rig.assert_topic_equals_table("late")


@pytest.mark.any_postgres
def test_a_repair_that_cannot_run_ends_and_is_journalled(rig):
    fill(rig, 2)
    rig.run()
    request = {"version": 1, "command": "repair", "topic": rig.topic("t"), "keys": [[""]]}
    producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    producer.produce(f"{rig.name}.commands", json.dumps(request), b"request")
    assert producer.flush(60) == 0
    rig.run()
    assert (len(rig.journal("backfill_failed")), rig.state("t")["jobs"]) == (1, [])


@pytest.mark.postgres_since(18)
def test_the_fix_for_a_missing_identity_is_not_one_that_a_virtual_column_forbids(rig):
    rig.sql("CREATE TABLE t (n int, twice int GENERATED ALWAYS AS (2 * n) VIRTUAL)")
    (problem,) = problems(rig)
    rig.sql(re.search("ALTER TABLE .*;", problem["fix"])[0])
    assert problems(rig, exit_code=0) == []
