"""The checkpoint that a start reads is the last one committed, whatever else its topic holds."""

import json

import jsonschema
import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions, NewTopic

from connector.config import Settings
from connector.kafka.cluster import open_kafka
from tests.support.published_schemas import published
from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    return rig


def open_transaction(rig, transactional_id, topic, values):
    producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address, "transactional.id": transactional_id})
    producer.list_topics()
    producer.init_transactions()
    producer.begin_transaction()
    for value in values:
        producer.produce(f"{rig.name}.{topic}", json.dumps(value), b"checkpoint")
    producer.flush()
    return producer


def test_a_long_tail_that_never_committed_is_passed_over(rig):
    rig.sql("INSERT INTO t VALUES (1)")
    too_far = rig.checkpoints()[-1] | {"confirm_lsn": rig.wal_lsn()}
    predecessor = open_transaction(rig, rig.name, "checkpoint", [too_far] * 2000)
    assert "WARNING" not in rig.run()
    assert rig.ops("t") == [("c", {"id": 1})]
    with pytest.raises(Exception, match="fenced"):
        predecessor.commit_transaction()


@pytest.mark.long
def test_a_strangers_open_transaction_does_not_make_it_stale(rig):
    connector = rig.start()
    stranger = open_transaction(rig, f"{rig.name}-stranger", "checkpoint", ["noise"])
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 1)
    rig.stop(connector)
    connector = rig.spawn("--until", "now")
    rig.wait_for_log(connector, "another producer may have a transaction open")
    stranger.abort_transaction()
    rig.finish(connector)
    assert rig.ops("t") == [("c", {"id": 1})]


def test_a_later_format_is_refused(rig):
    open_transaction(rig, rig.name, "checkpoint", [rig.checkpoints()[-1] | {"version": 99}]).commit_transaction()
    assert "format version 99" in rig.run(exit_code=1)


def test_our_own_topics_follow_the_published_schemas(rig):
    rig.sql("INSERT INTO t VALUES (1); TRUNCATE t")
    rig.run()
    for name in ("checkpoint", "tables", "journal"):
        documents = rig.judge.documents(f"{rig.name}.{name}")
        assert documents
        for document in documents:
            jsonschema.validate(document, published(f"{name}.schema.json"))
    envelope = {field["name"]: field["type"] for field in rig.judge.schema(f"{rig.topic('t')}-value")["fields"]}
    assert list(envelope) == ["before", "after", "source", "op", "ts_ms", "remarks"]
    assert (envelope["source"], envelope["remarks"]["items"]) == (published("source.avsc"), published("remark.avsc"))


@pytest.mark.long
def test_a_start_reads_the_tables_topic_only_from_its_last_snapshot(make_rig):
    def read():
        with open_kafka(Settings.model_validate(rig.settings)) as kafka:
            return kafka.reader.since_snapshot(topic, to_log_end=True)

    rig = make_rig()
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY); CREATE TABLE still (id int PRIMARY KEY)")
    rig.run()
    topic, producer = f"{rig.name}.tables", Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    rig.set_topic_config(topic, "segment.bytes", 1 << 30)
    for _ in range(40_000):
        producer.produce(topic, None, b"hold/gone", 0)
    producer.flush()
    assert len(read()) > 40_000
    rig.run()
    assert len(read()) == 4
    rig.sql("INSERT INTO t DEFAULT VALUES")
    rig.run()
    assert (rig.ids("t"), len(rig.journal("table_added")), len(read()) < 10) == ([1], 2, True)


@pytest.mark.long
def test_topics_that_were_made_beforehand_are_checked_for_what_they_would_lose(make_rig):
    rig = make_rig()
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    keyed = {"cleanup.policy": "compact", "unclean.leader.election.enable": "true"}
    made = [NewTopic(f"{rig.name}.journal", 1, 1), NewTopic(rig.topic("t"), 1, 1, config=keyed)]
    for outcome in rig.judge.admin.create_topics(made).values():
        outcome.result()
    for output in (rig.command("check"), rig.run()):
        expected = "journal has retention.ms=604800000", "min.compaction.lag.ms=0", "unclean.leader.election"
        assert [each for each in expected if each not in output] == []
    rig.set_topic_config(rig.topic("t"), "cleanup.policy", "delete")
    assert "retention.ms=604800000, so rows that never change will expire" in rig.command("check")
    rig.judge.admin.create_partitions([NewPartitions(state := f"{rig.name}.commands", 2)])[state].result()
    wait_for(lambda: rig.judge.topics()[state] == 2, "the second partition")
    assert "make it again with one partition" in rig.command("check", exit_code=1)


@pytest.mark.long
def test_one_topics_refused_setting_is_kept_for_the_others(make_rig):
    rig = make_rig()
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(tables=[{"table": "t", "topic_config": {"max.compaction.lag.ms": 86400000}}, "public.*"])
    connector = rig.start()
    assert f"refuses min.compaction.lag.ms=604800000 for {rig.topic('t')}" in connector.output()
    rig.sql("CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1)")
    rig.wait_for_events("later", 1)
    assert rig.topic_config(rig.topic("later"))["min.compaction.lag.ms"][0] == "604800000"


@pytest.mark.long
def test_a_snapshot_of_sequences_has_none_of_their_records_with_other_ids(make_rig):
    rig = make_rig()
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t DEFAULT VALUES")
    rig.configure(sequences=["owned"])
    rig.run()
    topic, producer = f"{rig.name}.sequences", Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    (first,) = rig.judge.messages(topic)
    producer.produce(topic, b"\0\7\7\7\7" + first.value()[5:], b"\0\7\7\7\7" + first.key()[5:], 0)
    for _ in range(30_000):
        producer.produce(topic, None, b"gone", 0)
    producer.flush()
    rig.run()
    with open_kafka(Settings.model_validate(rig.settings)) as kafka:
        assert kafka.reader.since_snapshot(topic, to_log_end=True) == [(first.key(), first.value())]
