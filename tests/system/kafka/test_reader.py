"""Reads of parts of a topic, as sweeps and `verify` make them."""

import random

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from connector.config import ConfigFile
from connector.kafka.cluster import open_kafka
from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def reader(rig):
    with open_kafka(ConfigFile(rig.config_path).settings()) as access:
        yield access.reader


def create(rig, topic):
    def is_created():
        return not rig.judge.admin.create_topics([NewTopic(topic, 1, 1)])[topic].exception()

    wait_for(is_created, "the topic")


def write(rig, topic, transactions):
    """Each transaction is its keys, and whether it commits."""
    producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address, "transactional.id": topic})
    producer.list_topics(topic, timeout=60)
    producer.init_transactions(60)
    for keys, commits in transactions:
        producer.begin_transaction()
        for key in keys:
            producer.produce(topic, b"value", str(key))
        assert producer.flush(60) == 0
        (producer.commit_transaction if commits else producer.abort_transaction)(60)


def test_spans_give_exactly_their_committed_records(rig, reader):
    topic, chance = rig.topic("t"), random.Random(1)
    create(rig, topic)
    write(rig, topic, [(range(n * 3000, (n + 1) * 3000), n % 2 == 0) for n in range(6)])
    committed = {message.offset(): message.key() for message in rig.judge.messages(topic)}
    assert len(committed) == 9000
    (log,) = reader.spans(topic, to_log_end=True).values()
    for count in (2, 4, 8, 400):
        bounds = sorted(chance.sample(log, count))
        spans = [range(*pair) for pair in zip(bounds[::2], bounds[1::2], strict=True)]
        batches = list(reader.batches(topic, [(0, span) for span in spans]))
        assert [at for batch in batches for at in batch.offsets] == [at for span in spans for at in span]
        for batch in batches:
            assert batch.keys == [committed[at] for at in batch.offsets if at in committed]


def test_a_topic_that_was_made_again_is_read_by_the_same_reader(rig, reader):
    topic = rig.topic("t")
    for keys in (["old", "older"], ["new"]):
        create(rig, topic)
        write(rig, topic, [(keys, True)])
        batches = reader.batches(topic, reader.spans(topic, to_log_end=True).items())
        assert [key.decode() for batch in batches for key in batch.keys] == keys
        rig.judge.admin.delete_topics([topic])[topic].result()
