"""Keys that left a table without a word in the stream are deleted from its topic."""

import json
import re

import pytest
from confluent_kafka import OFFSET_END, Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.load import absent_standby, churn, fill
from tests.support.waiting import wait_for

TOKEN = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


def test_a_truncate_becomes_deletes_and_tombstones(rig):
    fill(rig, 3, "a")
    rig.sql("CREATE TABLE b (id int PRIMARY KEY REFERENCES a); INSERT INTO b VALUES (2)")
    rig.run()
    rig.sql("TRUNCATE a CASCADE; INSERT INTO a VALUES (4, 1)")
    rig.run()
    assert sorted(entry["table"] for entry in rig.journal("truncate")) == ["public.a", "public.b"]
    assert [event.op for event in rig.assert_topic_equals_table("b")] == ["r", "d", "tombstone"]
    deletes = [event.value["before"] for event in rig.assert_topic_equals_table("a") if event.op == "d"]
    assert deletes == [{"id": 2, "v": None}, {"id": 6, "v": None}]


def test_every_kind_of_key_is_deleted_under_its_own_bytes(rig):
    types = ["bool", "int2", "real", "float8", "money", "date", "time", "timestamp", "timestamptz", "bytea", "uuid"]
    types += ["numeric(4,1)", "text", "int[]"]
    names = [f"c{at}" for at in range(len(types))]
    columns = ", ".join(map(" ".join, zip(names, types, strict=True)))
    rig.sql(f"CREATE TABLE t ({columns}, PRIMARY KEY ({', '.join(reversed(names))}))")
    rows = [
        ["t", "-1", "0.1", "1e-300", "-1234.5", "0044-03-15 BC", "24:00", "infinity", "12000-01-01Z", r"\x00", TOKEN],
        ["f", "7", "NaN", "-Infinity", "0.07", "2024-02-29", "1:2:3.04", "1969-12-31 23:59:59.9", "epoch", "", TOKEN],
    ]
    for row in rows:
        rig.sql(f"INSERT INTO t VALUES ({'%s, ' * len(row)} 1.5, E'é\\t\\\\', '{{1,NULL}}')", row)
    rig.run()
    rig.sql("TRUNCATE t")
    rig.run()
    events = rig.assert_topic_equals_table("t")
    sent = {event.raw_key: repr(event.after) for event in events if event.op == "r"}
    assert {event.raw_key: repr(event.value["before"]) for event in events if event.op == "d"} == sent


@pytest.mark.long
def test_a_sweep_under_load_through_a_sigkill(rig):
    fill(rig, 3000)
    rig.configure(kafka={"topics": {"partitions": 3}})
    rig.run()
    rig.sql("TRUNCATE t; INSERT INTO t SELECT generate_series(2, 600, 2), 1")
    rig.configure(backfill={"rows_per_second": 800})
    with churn(rig, 3000):
        connector = rig.start()
        wait_for(lambda: any(job["rows"] for job in rig.state("t")["jobs"]), "the first deletes")
        connector.end()
        rig.start().end()
    rig.run()
    swept = [e.raw_key for e in rig.assert_topic_equals_table("t") if e.op == "d" and not e.value["source"]["lsn"]]
    assert len(swept) == len(set(swept)) > 2000


def test_a_key_whose_insert_is_still_invisible_is_not_swept(rig):
    fill(rig, 2)
    connector = rig.start()
    rig.stop(connector)
    rig.sql("TRUNCATE t")
    with absent_standby(rig) as commit_invisibly:
        commit_invisibly("INSERT INTO t VALUES (1, 1)")
        connector = rig.start()
        rig.wait_for_log(connector, "before tables can be read")
    rig.wait_for_log(connector, "2 rows deleted")
    rig.stop(connector)
    rig.assert_topic_equals_table("t")


def test_a_truncate_overtakes_a_backfill(rig):
    fill(rig, 1000)
    rig.configure(backfill={"rows_per_second": 300})
    connector = rig.start(backfilled=False)
    rig.wait_for_events("t", 1)
    rig.sql("TRUNCATE t; INSERT INTO t VALUES (2, 1)")
    rig.wait_for_log(connector, "rows deleted")
    rig.stop(connector)
    rig.assert_topic_equals_table("t")


def test_on_truncate_ignore_only_journals(rig):
    fill(rig, 2)
    rig.sql("CREATE TABLE bare (n int); ALTER TABLE bare REPLICA IDENTITY FULL; INSERT INTO bare VALUES (1)")
    rig.configure(on_truncate="ignore")
    rig.run()
    rig.sql("TRUNCATE t, bare")
    rig.run()
    assert ["".join(event.op for event in rig.events(table)) for table in ("t", "bare")] == ["rr", "tr"]
    assert len(rig.journal("truncate")) == 2


def is_purged(rig, partition):
    return not any(deletion.exception() for deletion in rig.judge.admin.delete_records([partition]).values())


def records_read(log):
    (count,) = re.findall(r"read ([\d,]+) records? of its topic", log)
    return int(count.replace(",", ""))


@pytest.mark.long
@pytest.mark.any_postgres
def test_a_sweep_reads_what_is_live_and_what_is_new_also_after_a_restart(rig):
    rig.sql("""
        CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY LIST (id);
        CREATE TABLE kept PARTITION OF t FOR VALUES IN (1, 2500); CREATE TABLE rest PARTITION OF t DEFAULT;
        INSERT INTO t SELECT generate_series(1, 4000)
    """)
    rig.configure(kafka={"topics": {"partitions": 2}})
    rig.run()
    rig.sql("TRUNCATE rest")
    assert records_read(rig.run()) >= 4000
    rig.sql("INSERT INTO t VALUES (7); TRUNCATE rest")
    assert records_read(rig.run()) < 20

    # Expiry takes the old rows of one partition, and with them the start of its stored offsets.
    before = rig.assert_topic_equals_table("t")
    (first,) = (event for event in before if event.key["id"] == 1)
    policy = ConfigEntry("cleanup.policy", "compact,delete", incremental_operation=AlterConfigOpType.SET)
    topic = ConfigResource("topic", rig.topic("t"), incremental_configs=[policy])
    rig.judge.admin.incremental_alter_configs([topic])[topic].result()
    wait_for(lambda: is_purged(rig, TopicPartition(rig.topic("t"), first.partition, OFFSET_END)), "the expiry")
    rig.sql("INSERT INTO t VALUES (8); TRUNCATE t")
    rig.run()
    after = rig.assert_topic_equals_table("t")
    deleted = [event.key["id"] for event in after if event.op == "d"]
    # The key's schema id chooses its partition, and so whether its first delete has expired.
    came_back = {e.key["id"] for e in before if e.key["id"] in (7, 8) and e.partition != first.partition}
    assert sorted(deleted) == sorted([*set(deleted), *came_back]), "only the rows that came back are deleted again"


@pytest.mark.any_postgres
def test_a_requested_sweep_reads_all_whatever_offsets_are_stored(rig):
    fill(rig, 3)
    rig.configure(on_truncate="ignore", kafka={"topics": {"partitions": 1}})
    rig.run()
    rig.sql("TRUNCATE t")
    rig.run()
    topic, producer = rig.topic("t"), Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    past_the_rows = {0: [max(message.offset() for message in rig.judge.messages(topic)) + 1]}
    state = rig.state("t") | {"live_offsets": past_the_rows, "jobs": [{"sweep": True, "requested": True}]}
    producer.produce(f"{rig.name}.tables", json.dumps(state), f"table/{state['id']}")
    assert producer.flush(60) == 0
    rig.configure(on_truncate="delete")
    assert "3 rows deleted" in rig.run()
    rig.assert_topic_equals_table("t")


@pytest.mark.any_postgres
def test_a_key_whose_last_event_cannot_be_read_is_deleted(rig):
    rig.configure(format="debezium", debezium={"tombstones.on.delete": False})
    fill(rig, 3)
    rig.run()
    topic, producer = rig.topic("t"), Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    written = list(rig.judge.messages(topic))
    for message in written:  # each once more, under an id that the registry does not know
        producer.produce(topic, b"\0\x7f\0\0\0" + message.value()[5:], message.key(), message.partition())
    assert producer.flush(60) == 0
    rig.sql("TRUNCATE t")
    rig.run()
    swept = list(rig.judge.messages(topic))[2 * len(written) :]
    assert sorted(message.key()[5] // 2 for message in swept) == [2, 4, 6]
