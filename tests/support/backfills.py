"""The backfill scenarios that run small in `make test`, and at full size in the slow tests."""

import random
from collections import Counter

from tests.support.load import absent_standby, churn, fill
from tests.support.waiting import holds_for, wait_for


def rows_sent(rig, table="t"):
    """By the committed cursor."""
    jobs = rig.state(table)["jobs"]
    return jobs[0]["rows"] if jobs else float("inf")


def kill_repeatedly(rig, rows, kills):
    chance = random.Random(4)
    for _ in range(kills):
        target = rig.judge.log_size(rig.topic("t")) + chance.randint(1, rows // (2 * kills))
        connector = rig.start(backfilled=False)
        before = rows_sent(rig)
        wait_for(lambda: rig.judge.log_size(rig.topic("t")) >= target and rows_sent(rig) > before, "a chunk")  # noqa: B023
        connector.end()
    assert 0 < rows_sent(rig) < rows


def assert_backfilled_once(rig, rows):
    events = rig.assert_topic_equals_table("t")
    backfilled = Counter(event.raw_key for event in events if event.op == "r")
    assert max(backfilled.values()) == 1
    assert len(backfilled) > 0.8 * rows
    return events


def add_throttled(rig, rows, seconds):
    """A filled table, whose backfill is planned and takes about that long."""
    fill(rig, rows)
    rig.configure(backfill={"rows_per_second": rows // seconds}, kafka={"topics": {"partitions": 3}})


def finish_at_full_speed(rig):
    rig.configure(backfill={"rows_per_second": None})
    rig.run()


def under_load_through_kills(rig, rows, kills):
    add_throttled(rig, rows, seconds=5 * kills)
    with churn(rig, rows):
        rig.start(backfilled=False).end()
        kill_repeatedly(rig, rows, kills)
        rig.configure(backfill={"rows_per_second": rows // 4})
        rig.start().end()
    rig.run()
    events = assert_backfilled_once(rig, rows)
    assert {event.op for event in events} == {"r", "c", "u", "d", "tombstone"}


def with_invisible_commits(rig, rows):
    add_throttled(rig, rows, seconds=20)
    connector = rig.start(backfilled=False)
    wait_for(lambda: rows_sent(rig), "the first chunk")
    with absent_standby(rig) as commit_invisibly:
        commit_invisibly("UPDATE t SET v = -1 WHERE id % 200 = 0")
        commit_invisibly("DELETE FROM t WHERE id % 200 = 2")
        commit_invisibly("UPDATE t SET id = -id WHERE id % 200 = 4")
        # Chunks that cannot see these commits go on joining a stream that has carried them.
        reached = rows_sent(rig) + rows // 10
        wait_for(lambda: rows_sent(rig) > reached, "chunks beside the invisible commits")
        connector.end()
        # A new process no longer knows their keys, and so has to wait.
        connector = rig.start(backfilled=False)
        rig.wait_for_log(connector, "before tables can be read")
        standing = rows_sent(rig)
        assert standing < rows

        def check():
            assert rows_sent(rig) == standing

        holds_for(1, check)
        connector.end()
    finish_at_full_speed(rig)
    assert_backfilled_once(rig, rows)


def with_a_transaction_open_across_the_addition(rig, rows):
    fill(rig, rows)
    fill(rig, 1, "other")
    rig.configure(tables=["other"])
    rig.run()
    straddler = rig.connect()
    straddler.execute("BEGIN; UPDATE t SET v = -1 WHERE id = 2; INSERT INTO t VALUES (-1, -1)")
    rig.configure(tables=["other", "t"])
    connector = rig.start(backfilled=False)
    rig.wait_for_log(connector, f"Waiting for the transaction of process {straddler.info.backend_pid}")
    straddler.execute("INSERT INTO t VALUES (-2, -2); COMMIT")
    with churn(rig, rows):
        rig.wait_for_log(connector, "No backfill or sweep is left")
    connector.end()
    rig.run()
    assert_backfilled_once(rig, rows)
