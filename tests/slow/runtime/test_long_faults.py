"""Faults at the size and length at which they were met in the field."""

import pytest
from confluent_kafka.admin import NewTopic

from connector.sandbox import Sandbox
from tests.support.outages import assert_freeze_is_harmless, frozen
from tests.support.rig import Rig, peak_memory_mb
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(1500)


def int_key(message):
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message.key()[5:])) >> 1


def test_the_broker_is_frozen_for_a_minute(rig):
    assert_freeze_is_harmless(rig, sender_timeout_s=5, freeze_s=60)


def test_one_update_of_ten_million_rows_killed_midway(rig):
    rows = 10_000_000
    rig.sql(f"CREATE TABLE t AS SELECT generate_series(1, {rows}) id, 0 n; ALTER TABLE t ADD PRIMARY KEY (id)")
    rig.configure(
        tables=[{"table": "t", "backfill": False}], kafka={"topics": {"config": {"cleanup.policy": "delete"}}}
    )
    rig.run()
    rig.sql("UPDATE t SET n = 1")
    for goal in (rows // 2, rows):
        connector = rig.start(fresh=True)
        wait_for(lambda: rig.judge.log_size(rig.topic("t")) >= goal, f"{goal} records", deadline_s=900)  # noqa: B023
        assert peak_memory_mb(connector) < 150
        if goal < rows:
            connector.end()
    wait_for(lambda: (last := rig.checkpoints(settled=False)[-1])["confirm_lsn"] > last["position"][0], "the commit")
    rig.stop(connector)

    seen = bytearray(rows + 1)
    for message in rig.judge.messages(rig.topic("t")):
        seen[int_key(message)] += 1
    assert seen.count(1) == rows


def test_two_of_three_brokers_freeze_past_the_delivery_timeout():
    with Sandbox() as sandbox:
        rig = Rig(sandbox)
        rig.sql("CREATE TABLE first (id int PRIMARY KEY)")
        rig.run()  # the transaction log and the checkpoint stay on the first broker
        others = [sandbox.kafka.another_broker(node_id) for node_id in (2, 3)]
        for broker in others:
            broker.start()
        spread = NewTopic(rig.topic("t"), 6, 3, config={"min.insync.replicas": "2", "cleanup.policy": "compact"})
        wait_for(lambda: len(rig.judge.admin.list_topics(timeout=60).brokers) == 3, "three brokers")
        rig.judge.admin.create_topics([spread])[spread.topic].result()
        rig.sql("CREATE TABLE t (id int PRIMARY KEY, n int)")
        rig.configure(kafka={"client": {"transaction.timeout.ms": 4000, "message.timeout.ms": 3000}})
        connector = rig.start()
        rig.sql("INSERT INTO t SELECT generate_series(1, 1000), 0")
        rig.wait_for_events("t", 1000)
        with frozen(*others):
            before = rig.wal_lsn()
            for _ in range(5):
                rig.sql("UPDATE t SET n = n + 1")
            rig.wait_for_log(connector, "Starting again")
            assert rig.slot_lsn() <= before
        rig.sql("UPDATE t SET n = n + 1")
        rig.wait_for_events("t", 7000)
        rig.stop(connector)
        assert len(rig.assert_topic_equals_table("t")) == 7000


def test_a_streamed_transaction_of_two_million_rows_with_a_savepoint_killed_midway(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, note text)")
    connector, writer = rig.start(fresh=True), rig.connect()
    insert = "INSERT INTO t SELECT n, md5(n::text) FROM generate_series({}, {}) n;"
    writer.execute(f"BEGIN; {insert.format(1, 750_000)} SAVEPOINT s; {insert.format(2_000_001, 2_500_000)}")
    writer.execute(f"ROLLBACK TO s; {insert.format(750_001, 1_500_000)}")
    rig.wait_for_status(lambda status: status["spooled_bytes"] > 50_000_000)
    assert rig.judge.log_size(rig.topic("t")) == 0
    writer.execute("COMMIT")
    wait_for(lambda: rig.judge.log_size(rig.topic("t")) >= 700_000, "half of the rows")
    peaks_mb = [peak_memory_mb(connector)]
    connector.end()
    assert (last := rig.checkpoints(settled=False)[-1])["confirm_lsn"] <= last["position"][0], "it was not cut"

    connector = rig.start(fresh=True)
    wait_for(lambda: (last := rig.checkpoints(settled=False)[-1])["confirm_lsn"] > last["position"][0], "the commit")
    peaks_mb.append(peak_memory_mb(connector))
    rig.stop(connector)
    print(f"peak memory in MB: {peaks_mb}")
    assert max(peaks_mb) < 200
    assert [int_key(message) for message in rig.judge.messages(rig.topic("t"))] == list(range(1, 1_500_001))
