"""Tables without a key: their changes wait no longer than they must, none is lost, and retention costs little."""

import pytest
from confluent_kafka import TopicPartition

from tests.support.waiting import wait_for

LOG = "CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t SELECT generate_series(1, {})"
MONTHS = """
    CREATE TABLE t (month int, n int, at date) PARTITION BY LIST (month); ALTER TABLE t REPLICA IDENTITY FULL;
    CREATE TABLE t0 PARTITION OF t FOR VALUES IN (0); ALTER TABLE t0 REPLICA IDENTITY FULL;
    CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1); ALTER TABLE t1 REPLICA IDENTITY FULL;
    CREATE TABLE t2 PARTITION OF t FOR VALUES IN (2); ALTER TABLE t2 REPLICA IDENTITY FULL;
    INSERT INTO t VALUES (1, 1), (1, 1), (1, 2); INSERT INTO t SELECT 2, generate_series(1, 50)
"""


def ops(rig):
    return "".join(event.op for event in rig.events("t", settled=False))


def test_changes_flow_while_the_backfill_waits_for_its_turn(rig):
    rig.sql(LOG.format(2) + "; CREATE TABLE other (id int PRIMARY KEY)")
    connector = rig.start()
    writer = rig.connect()
    writer.execute("BEGIN; INSERT INTO other VALUES (1)")
    rig.sql("ALTER TABLE t ADD tier int DEFAULT 3")
    status = rig.wait_for_status(lambda status: status["tables"])
    assert f"process {writer.info.backend_pid}" in status["tables"][0]["message"]
    rig.sql("INSERT INTO t VALUES (3); UPDATE t SET n = 4 WHERE n = 3")
    wait_for(lambda: ops(rig) == "trrcu", "the changes")
    writer.execute("COMMIT")
    rig.wait_for_log(connector, "No backfill or sweep is left", times=2)
    rig.assert_topic_equals_table("t")


def test_changes_that_wait_count_as_lag_and_outlive_their_table(rig):
    rig.sql(LOG.format(3000))
    rig.configure(backfill={"rows_per_second": 20})
    connector = rig.start(backfilled=False)
    rig.wait_for_events("t", 2)
    rig.sql("INSERT INTO t VALUES (-1)")
    wait_for(lambda: "c" in ops(rig), "an insert, which need not wait")
    rig.sql("UPDATE t SET n = -2 WHERE n = -1; INSERT INTO t VALUES (-3)")
    rig.wait_for_status(lambda status: (status["lag_seconds"] or 0) >= 1 and status["lag_bytes"])
    assert "u" not in ops(rig)
    rig.sql("DROP TABLE t")
    wait_for(lambda: ops(rig).replace("r", "") == "tcuc", "the changes that waited")
    rig.stop(connector)


@pytest.mark.any_postgres
def test_a_backfill_that_changes_have_waited_for_cannot_be_called_off(rig):
    rig.sql(LOG.format(300))
    rig.configure(backfill={"rows_per_second": 20})
    connector = rig.start(backfilled=False)
    rig.wait_for_events("t", 2)
    rig.sql("UPDATE t SET n = -n WHERE n = 1")
    written = rig.wal_lsn()
    wait_for(lambda: rig.slot_lsn() >= written, "a checkpoint past the change")
    connector.end()
    rig.configure(tables=[{"table": "t", "backfill": False}], backfill={"rows_per_second": None})
    rig.run()
    rig.assert_topic_equals_table("t")


@pytest.mark.long
@pytest.mark.parametrize("format_", ["native", "debezium"])
def test_a_dropped_partition_costs_only_the_deletes_of_its_rows(rig, format_):
    rig.sql(MONTHS + "; INSERT INTO t VALUES (1, 3, 'infinity')" * (format_ == "native"))
    rig.configure(format=format_)
    rig.run()
    rig.sql(
        "DELETE FROM t WHERE month = 1 AND n = 2; ALTER TABLE t ADD later int; INSERT INTO t VALUES (1, 4, NULL, 4)"
    )
    rig.run()
    sent, lost = len(ops(rig)), len(rig.rows("(SELECT n FROM t1) t"))
    rig.sql("DROP TABLE t0, t1")
    rig.run()
    assert ops(rig)[sent:] == "d" * lost
    assert rig.verify()["public.t"]["outcome"] == "equal"


@pytest.mark.any_postgres
def test_rows_whose_events_have_expired_are_not_sent_again_for_a_dropped_partition(rig):
    rig.sql(MONTHS)
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 5), (2, 5)")
    expired = rig.judge.log_size(rig.topic("t"))
    rig.run()
    for deletion in rig.judge.admin.delete_records([TopicPartition(rig.topic("t"), 0, expired)]).values():
        deletion.result()
    rig.sql("DROP TABLE t1")
    assert "have expired" in rig.run()
    assert ops(rig) == "ccd"


def test_a_partition_that_was_unlogged_brings_a_backfill(rig):
    rig.sql(MONTHS)
    rig.run()
    for statement in ("ALTER TABLE t1 SET UNLOGGED", "INSERT INTO t VALUES (1, 9)", "ALTER TABLE t1 SET LOGGED"):
        rig.sql(statement)
    rig.run()
    rig.assert_topic_equals_table("t")


@pytest.mark.any_postgres
def test_a_partition_that_got_its_identity_after_its_first_row_costs_no_backfill(rig):
    rig.sql(MONTHS)
    rig.run()
    rig.sql("CREATE TABLE t3 PARTITION OF t DEFAULT; INSERT INTO t VALUES (3, 1); ALTER TABLE t3 REPLICA IDENTITY FULL")
    rig.run()
    assert ops(rig).count("t") == 1
    rig.assert_topic_equals_table("t")
