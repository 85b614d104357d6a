"""The checkpoint that a start reads is the last one committed, whatever else its topic holds."""

import json

import jsonschema
import pytest
from confluent_kafka import Producer

from tests.support.published_schemas import published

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
