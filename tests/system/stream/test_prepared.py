"""Rows of a prepared transaction appear once, at COMMIT PREPARED, whenever the server sends them."""

import pytest

from connector.model.wal import Lsn
from tests.support.waiting import wait_for

two_phase = pytest.mark.postgres_since(15)
both_ways = pytest.mark.parametrize("early", [False, pytest.param(True, marks=two_phase)], ids=["default", "two_phase"])


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.stream_early()
    yield rig
    rig.reconnect()
    for (gid,) in rig.sql("SELECT gid FROM pg_prepared_xacts WHERE database = current_database()"):
        rig.sql(f"ROLLBACK PREPARED '{gid}'")


def prepare(rig, gid, first, last=None):
    rig.sql(f"BEGIN; INSERT INTO t SELECT generate_series({first}, {last or first}); PREPARE TRANSACTION '{gid}'")


@pytest.mark.long
@both_ways
def test_several_undecided_across_restarts_of_both_sides(rig, early):
    rig.configure(postgres={"two_phase": early})
    connector = rig.start()
    assert rig.slot("two_phase") == early
    prepare(rig, "small", 1)
    prepare(rig, "large", 1001, 3000)
    prepare(rig, "small, undone", 2)
    prepare(rig, "large, undone", 5001, 7000)
    prepare(rig, "last", 3)
    rig.sql("INSERT INTO t VALUES (10)")
    rig.wait_for_events("t", 1)
    connector.end()

    rig.sql("COMMIT PREPARED 'small'")
    rig.sql("ROLLBACK PREPARED 'large, undone'")
    connector = rig.start()
    rig.wait_for_events("t", 2)
    status = rig.wait_for_status(lambda status: len(status["prepared"] or ()) == 3)
    assert [each["gid"] for each in status["prepared"]] == ["large", "small, undone", "last"]
    assert "'large', undecided for" in rig.command("status")

    postgres = rig.sandbox.postgres
    for restart, decision in ((postgres.stop, "COMMIT PREPARED 'large'"), (postgres.crash, "COMMIT PREPARED 'last'")):
        restart()  # a shutdown that the hold blocked would not return
        postgres.start()
        rig.reconnect()
        rig.sql(decision)
    rig.wait_for_events("t", 2003)
    rig.sql("ROLLBACK PREPARED 'small, undone'")
    rig.sql("INSERT INTO t VALUES (11)")
    rig.wait_for_events("t", 2004)
    rig.stop(connector)
    end = rig.wal_lsn()
    rig.run()
    assert rig.ids("t") == [10, 1, *range(1001, 3001), 3, 11]
    assert rig.checkpoints()[-1]["held_lsn"] is None
    assert rig.slot_lsn() > end - 100


@two_phase
def test_the_slot_is_held_at_the_oldest_undecided_prepare(rig):
    rig.configure(postgres={"two_phase": True})
    rig.run()
    prepare(rig, "x", 1)
    after_x = rig.wal_lsn()
    prepare(rig, "y", 2)
    after_y = rig.wal_lsn()
    rig.sql("INSERT INTO t VALUES (3)")
    rig.run()
    assert rig.slot_lsn() < after_x
    rig.sql("COMMIT PREPARED 'x'")
    rig.run()
    assert after_x <= rig.slot_lsn() < after_y
    rig.run()  # x now comes as a bare COMMIT PREPARED
    rig.sql("COMMIT PREPARED 'y'")
    rig.run()
    assert rig.ids("t") == [3, 1, 2]


@two_phase
def test_a_slot_that_was_advanced_past_the_hold_is_a_gap(rig):
    rig.configure(postgres={"two_phase": True})
    rig.run()
    prepare(rig, "x", 1)
    rig.sql("INSERT INTO t VALUES (2)")
    rig.run()
    rig.wait_for_free_slot()
    rig.sql("SELECT pg_replication_slot_advance(%s, %s)", [rig.name, str(Lsn(rig.checkpoints()[-1]["confirm_lsn"]))])
    assert "advanced" in rig.run(exit_code=3)


@both_ways
def test_one_without_rows_is_no_gap(rig, early):
    rig.sql("CREATE SCHEMA other; CREATE TABLE other.u (id int); INSERT INTO t VALUES (0)")
    rig.configure(postgres={"two_phase": early})
    rig.run()
    for work in ("SELECT 1", "SELECT FROM t FOR UPDATE", "INSERT INTO other.u VALUES (1)"):
        rig.sql(f"BEGIN; {work}; PREPARE TRANSACTION 'g'")
        rig.run()
        rig.sql("COMMIT PREPARED 'g'")
    rig.sql("INSERT INTO t VALUES (1)")
    rig.run()
    assert rig.ids("t") == [0, 1]


@two_phase
def test_a_migration_inside_one_is_decoded_as_of_its_rows(rig):
    rig.configure(postgres={"two_phase": True})
    rig.start()
    rig.sql("INSERT INTO t VALUES (0)")
    work = "BEGIN; INSERT INTO t VALUES ({}); ALTER TABLE t ADD {} int; INSERT INTO t VALUES ({}, 7)"
    rig.sql(work.format(1, "undone", 2) + "; PREPARE TRANSACTION 'g'")
    rig.sql("ROLLBACK PREPARED 'g'")
    rig.sql(work.format(3, "kept", 4) + "; PREPARE TRANSACTION 'g'")
    rig.sql("COMMIT PREPARED 'g'")
    rig.sql("INSERT INTO t VALUES (5, 8)")
    rows = [event.after for event in rig.wait_for_events("t", 4)]
    assert rows == [{"id": 0}, {"id": 3}, {"id": 4, "kept": 7}, {"id": 5, "kept": 8}]


@pytest.mark.long
@two_phase
def test_one_that_no_spool_can_hold_is_delivered_in_its_place(rig):
    rig.configure(postgres={"two_phase": True}, spool={"max_bytes": "100kB"}, kafka={"max_transaction_records": 3000})
    connector = rig.start()
    prepare(rig, "huge", 1001, 11000)
    prepare(rig, "small", 2)
    rig.sql("INSERT INTO t VALUES (1)")
    rig.sql("COMMIT PREPARED 'huge'")
    rig.sql("INSERT INTO t VALUES (3)")
    rig.wait_for_events("t", 10_002)
    connector.end()
    rig.sql("COMMIT PREPARED 'small'")
    rig.run()
    assert "cannot hold" in connector.output()
    assert rig.ids("t") == [1, *range(1001, 11001), 3, 2]


def test_turning_two_phase_on_later_loses_nothing_or_is_refused(rig):
    rig.run()
    prepare(rig, "before", 1)
    rig.run()
    rig.configure(postgres={"two_phase": True})
    if refusal := {14: "needs PostgreSQL 15", 17: "cannot be turned on later"}.get(rig.version):
        assert refusal in rig.run(exit_code=2)
        assert not rig.slot("two_phase")
        rig.configure(postgres={"two_phase": False})
    prepare(rig, "after", 2)
    rig.run()
    rig.sql("COMMIT PREPARED 'before'")
    rig.configure(postgres={"two_phase": False})
    assert ("decodes two-phase commits" in rig.run()) == (not refusal)
    rig.sql("COMMIT PREPARED 'after'")
    rig.run()
    assert rig.ids("t") == [1, 2]


@two_phase
def test_a_first_start_on_a_two_phase_slot_waits_for_the_undecided(rig):
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput', false, true)", [rig.name])
    prepare(rig, "g", 1)
    connector = rig.spawn()
    rig.wait_for_log(connector, "Waiting for the prepared transaction 'g'")
    rig.sql("COMMIT PREPARED 'g'")
    rig.wait_for_log(connector, "No backfill or sweep is left")
    rig.sql("INSERT INTO t VALUES (2)")
    wait_for(lambda: rig.ids("t") == [1, 2], "both rows")


@two_phase
def test_a_table_with_a_partitioned_ones_columns_is_not_taken_for_its_partition(rig):
    rig.sql("""
        CREATE TABLE alike (id int PRIMARY KEY);
        CREATE TABLE root (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF root DEFAULT
    """)
    rig.configure(tables=["alike", "root"], postgres={"two_phase": True})
    rig.run()
    rig.sql("INSERT INTO alike VALUES (0); INSERT INTO root VALUES (0)")
    for number in (1, 2):
        inserts = f"INSERT INTO root VALUES ({number}); INSERT INTO alike VALUES ({number})"
        rig.sql(f"BEGIN; {inserts}; PREPARE TRANSACTION '{rig.name}'")
        rig.sql(f"COMMIT PREPARED '{rig.name}'")
    assert "was a partition" not in rig.run()
    assert [event.value["op"] for table in ("alike", "root") for event in rig.events(table)] == ["c"] * 6
