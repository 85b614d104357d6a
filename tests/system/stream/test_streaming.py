"""Transactions that the server sends while they still run."""

import pytest

from tests.support.waiting import wait_for

TANGLED = """
    BEGIN;
    INSERT INTO t SELECT generate_series(1, 1000);
    SAVEPOINT a; INSERT INTO t SELECT generate_series(10001, 11000);
        SAVEPOINT b; INSERT INTO t SELECT generate_series(11001, 12000); RELEASE b;
        ALTER TABLE t ADD COLUMN never text; INSERT INTO t SELECT generate_series(12001, 13000), 0, 'x';
    ROLLBACK TO a;
    UPDATE t SET n = 1 WHERE id <= 500;
    SAVEPOINT c; SAVEPOINT d; INSERT INTO t SELECT generate_series(1001, 2000); RELEASE d;
        SAVEPOINT e; DELETE FROM t; ROLLBACK TO e;
    RELEASE c;
    INSERT INTO t SELECT generate_series(2001, 3000);
    DELETE FROM t WHERE id % 10 = 0;
    COMMIT
"""


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, n int)")
    rig.stream_early()
    return rig


def wait_for_spool(rig):
    rig.wait_for_status(lambda status: status["spooled_bytes"])


@pytest.mark.long
def test_events_and_positions_are_the_same_with_streaming_on_and_off(rig):
    name = rig.name
    twins = {name: True, f"{name}_whole": False}
    for twin, streaming in twins.items():
        rig.configure(name=twin, postgres={"streaming": streaming})
        rig.run()
    rig.sql(TANGLED)
    rig.sql("BEGIN; UPDATE t SET n = 2 WHERE id <= 1000; ALTER TABLE t ADD later int; UPDATE t SET later = 7; COMMIT")
    rig.copy("t", [f"{n}\t0\t0" for n in range(5001, 7000)])
    seen = []
    for twin, streaming in twins.items():
        rig.configure(name=twin, postgres={"streaming": streaming})
        assert "streaming is off" not in rig.run()
        events = [event.value for event in rig.judge.events(f"{twin}.public.t") if event.value]
        seen.append([(e["op"], e["before"], e["after"], e["source"] | {"epoch": 0}) for e in events if e["op"] != "r"])
    assert len(seen[0]) == 3000 + 500 + 300 + 900 + 2700 + 1999
    assert seen[0] == seen[1]
    assert not any("never" in (after or ()) for _, _, after, _ in seen[0])
    wait_for(rig.streamed_transactions, "the server's count of streamed transactions")
    assert rig.value(f"SELECT stream_txns FROM pg_stat_replication_slots WHERE slot_name = '{name}_whole'") == 0


def test_a_rollback_to_a_savepoint_that_the_server_does_not_tell_is_not_published(rig):
    """The value's pieces go to the server's disk before its row is whole, and then no Stream Abort follows."""
    rig.sql("ALTER TABLE t ADD big text; ALTER TABLE t ALTER big SET STORAGE EXTERNAL")
    rig.configure(tables=[{"table": "t", "exclude": ["big"]}])
    rig.start()
    writer = rig.connect()
    writer.execute("BEGIN; INSERT INTO t VALUES (1); SAVEPOINT s; INSERT INTO t VALUES (2, 0, repeat('x', 9000000))")
    rig.sql("INSERT INTO t VALUES (0)")
    rig.wait_for_events("t", 1)
    writer.execute("ROLLBACK TO s; SAVEPOINT kept; INSERT INTO t VALUES (3); COMMIT")
    rig.wait_for_events("t", 3)
    assert rig.ids("t") == [0, 1, 3]


def test_a_transaction_that_postgresql_cannot_stream_comes_whole(rig):
    rig.run()
    rig.sql(TANGLED.replace("COMMIT", "ALTER TABLE t ADD later int; COMMIT"))
    assert "streaming is off" in rig.run()
    assert [event.op for event in rig.events("t")].count("c") == 3000
    assert len(rig.replay("t")) == 2700


def test_nothing_is_published_before_the_commit_or_after_a_rollback_or_twice_after_a_restart(rig):
    connector, kept, dropped = rig.start(), rig.connect(), rig.connect()
    kept.execute("BEGIN; INSERT INTO t SELECT generate_series(1, 3000)")
    dropped.execute("BEGIN; INSERT INTO t SELECT generate_series(10001, 13000)")
    rig.sql("INSERT INTO t VALUES (0)")
    assert [event.key["id"] for event in rig.wait_for_events("t", 1)] == [0]
    wait_for_spool(rig)
    connector.end()
    connector = rig.start()
    dropped.execute("ROLLBACK")
    kept.execute("INSERT INTO t VALUES (3001); COMMIT")
    rig.wait_for_events("t", 3002)
    rig.wait_for_status(lambda status: status["counts"]["records"] > 3000 and not status["spooled_bytes"])
    rig.stop(connector)
    assert rig.ids("t") == list(range(3002))


@pytest.mark.long
def test_a_streamed_transaction_is_cut_and_resumed_with_streaming_off(rig):
    rig.configure(kafka={"max_transaction_records": 200})
    connector = rig.start()
    rig.copy("t", [f"{n}\t0" for n in range(30_000)])
    wait_for(lambda: rig.judge.log_size(rig.topic("t")) > 1000, "some records")
    connector.end()
    rig.configure(postgres={"streaming": False}, kafka={"max_transaction_records": 100_000})
    rig.run()
    assert any(c["position"] and c["position"][0] >= c["confirm_lsn"] for c in rig.checkpoints()), "it was not cut"
    assert rig.ids("t") == list(range(30_000))


def test_a_schema_renamed_during_a_streamed_transaction_keeps_its_new_name(rig):
    rig.sql("CREATE SCHEMA old; CREATE TABLE old.u (id int PRIMARY KEY)")
    rig.configure(tables=["old.u"])
    rig.start()
    long = rig.connect()
    long.execute("BEGIN; INSERT INTO old.u SELECT generate_series(1, 3000)")
    rig.sql("ALTER SCHEMA old RENAME TO new")
    rig.sql("INSERT INTO new.u VALUES (0)")
    long.execute("COMMIT")
    rig.sql("INSERT INTO new.u VALUES (-1)")
    assert rig.wait_for_events("old.u", 3002)[-1].value["source"]["schema"] == "new"


@pytest.mark.parametrize("cause", ["max_bytes", "No such file"])
@pytest.mark.long
def test_a_spool_without_room_falls_back_for_that_transaction_alone(rig, tmp_path, cause):
    folder = tmp_path / "spool"
    rig.configure(spool={"directory": str(folder), "max_bytes": "200kB" if cause == "max_bytes" else "1GB"})
    connector = rig.start()
    if cause != "max_bytes":
        folder.rmdir()
    rig.sql("BEGIN; INSERT INTO t SELECT generate_series(100001, 120000); ROLLBACK")
    rig.sql("INSERT INTO t VALUES (0)")
    rig.wait_for_events("t", 1)
    assert "cannot hold" not in connector.output(), "one that is rolled back needs no detour"
    rig.sql("INSERT INTO t SELECT generate_series(1, 20000)")
    rig.wait_for_log(connector, "streaming is on again")
    rig.sql("INSERT INTO t VALUES (20001)")
    rig.wait_for_events("t", 20_002)
    log = rig.stop(connector)
    assert (log.count("cannot hold"), cause in log) == (1, True)
    assert rig.ids("t") == list(range(20_002))


@pytest.mark.any_postgres
def test_a_spool_directory_that_cannot_be_written_is_refused(rig):
    rig.configure(spool={"directory": str(rig.config_path / "below_a_file")})
    assert "spool.directory: cannot be written" in rig.run(exit_code=2)
    rig.assert_nothing_was_made()
