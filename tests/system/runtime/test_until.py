"""`--until` delivers whole transactions up to a position, and ends, also on an idle server."""

import pytest


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    return rig


def test_a_position_inside_a_transaction_delivers_none_of_it(rig):
    rig.configure(kafka={"max_transaction_records": 10})
    rig.sql("INSERT INTO t VALUES (0)")
    with rig.connection.transaction():
        rig.sql("INSERT INTO t SELECT generate_series(1, 100)")
        middle = rig.wal_lsn()
        rig.sql("INSERT INTO t SELECT generate_series(101, 200)")
        just_before_the_commit = rig.wal_lsn()
    just_after = rig.wal_lsn()
    rig.sql("INSERT INTO t VALUES (201)")

    for until, count in ((middle, 1), (middle, 1), (just_before_the_commit, 1), (just_after, 201), (middle, 201)):
        rig.run(until)
        assert len(rig.events("t")) == count
        assert until <= rig.slot_lsn() == rig.checkpoints()[-1]["confirm_lsn"]


def test_now_with_a_transaction_left_open_and_a_commit_not_yet_flushed(rig):
    rig.sql("SET synchronous_commit = off")
    connection = rig.connect()
    rig.sql("INSERT INTO t VALUES (1)")
    connection.execute("BEGIN; INSERT INTO t VALUES (2)")
    rig.run()
    assert rig.ops("t") == [("c", {"id": 1})]
    connection.execute("COMMIT")
    rig.run()
    rig.assert_topic_equals_table("t")


def test_a_position_just_past_a_page_header_is_reached(rig):
    rig.sql("INSERT INTO t VALUES (1)")
    segment_start = rig.value("SELECT ceil((pg_switch_wal() - '0/0') / 16777216)::int8") * 16777216
    rig.run(f"{segment_start >> 32:X}/{(segment_start & 0xFFFFFFFF) + 40:X}")
    assert rig.ops("t") == [("c", {"id": 1})]


def test_a_position_that_is_no_lsn_is_bad_usage(rig):
    assert "0/16B3748" in rig.run("yesterday", exit_code=2)
