"""A stock consumer and the checks on what it reads. It shares no code with the product."""

import json
import time
from contextlib import suppress
from typing import Any, NamedTuple

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.support.waiting import DEADLINE_S, wait_for


class Event(NamedTuple):
    key: Any
    value: Any
    partition: int
    offset: int
    raw_key: bytes | None

    @property
    def op(self):
        return self.value["op"] if self.value else "tombstone"

    @property
    def after(self):
        return self.value["after"]

    @property
    def position(self):
        source = self.value["source"]
        return source["epoch"], source["commit_lsn"], source["lsn"], source["ordinal"]


class Judge:
    def __init__(self, brokers, registry_url):
        self._properties = {"bootstrap.servers": brokers, "log_level": 0, "reconnect.backoff.max.ms": 200}
        self.admin = AdminClient({**self._properties, "allow.auto.create.topics": False})
        self.registry = SchemaRegistryClient({"url": registry_url})
        self._registry_url = registry_url
        self._deserialize = AvroDeserializer(self.registry)

    def topics(self):
        return {name: len(topic.partitions) for name, topic in self.admin.list_topics(timeout=60).topics.items()}

    def log_size(self, topic):
        """Offsets taken so far, committed or not."""
        return sum(self._ends(topic).values())

    def _ends(self, topic):
        def ask():
            asked = {
                TopicPartition(topic, number): OffsetSpec.latest() for number in range(self.topics().get(topic, 0))
            }
            if asked:
                answers = self.admin.list_offsets(asked, isolation_level=IsolationLevel.READ_UNCOMMITTED)
                ends = {partition.partition: answer.result().offset for partition, answer in answers.items()}
                return ends if min(ends.values()) >= 0 else None  # negative if a leader did not answer
            return None

        def patiently():
            with suppress(KafkaException):  # a broker that has just come back leads nothing yet
                return ask()

        return wait_for(patiently, f"the leaders of {topic}")

    def messages(self, topic, *, settled=True):
        """All that is committed. `settled` also waits for the end of each transaction that is open now."""
        ends = self._ends(topic)
        consumer = Consumer(
            {
                **self._properties,
                "group.id": "judge",
                "isolation.level": "read_committed",
                "enable.partition.eof": True,
                "enable.auto.commit": False,
                "auto.offset.reset": "earliest",
                "fetch.wait.max.ms": 10,
                "fetch.queue.backoff.ms": 10,
            }
        )
        try:
            consumer.list_topics(topic, timeout=60)
            consumer.assign([TopicPartition(topic, number, 0) for number in ends])
            deadline = time.monotonic() + DEADLINE_S
            while ends:
                assert time.monotonic() < deadline, f"{topic} did not end"
                if (message := consumer.poll(1)) is None:
                    continue
                if not message.error():
                    deadline = time.monotonic() + DEADLINE_S
                    yield message
                elif message.error().code() != KafkaError._PARTITION_EOF:
                    raise AssertionError(message.error())
                elif not settled or message.offset() >= ends.get(message.partition(), 0):
                    ends.pop(message.partition(), None)
        finally:
            consumer.close()

    def events(self, topic, **options):
        key, value = SerializationContext(topic, MessageField.KEY), SerializationContext(topic, MessageField.VALUE)
        return [
            Event(
                self._deserialize(message.key(), key),
                self._deserialize(message.value(), value),
                message.partition(),
                message.offset(),
                message.key(),
            )
            for message in self.messages(topic, **options)
        ]

    def documents(self, topic, **options):
        return [json.loads(message.value()) for message in self.messages(topic, **options) if message.value()]

    def schema(self, subject):
        uncached = SchemaRegistryClient({"url": self._registry_url})
        return json.loads(uncached.get_latest_version(subject).schema.schema_str)


def with_envelope(flat_row, headers):
    """The events that a flat row stands for. Its delete is both a `d` and a tombstone."""
    source, remarks = (json.loads(dict(headers).get(f"walferry.{name}", "[]")) for name in ("event", "remarks"))
    envelope = {"op": source["op"], "before": None, "after": flat_row.value, "source": source, "remarks": remarks}
    return [flat_row._replace(value=envelope), *([] if flat_row.value else [flat_row])]


def replay(events):
    """The rows that an upsert sink ends with. Fails on a doubled, reordered or moved change."""
    rows, last, partitions, deleted = {}, {}, {}, set()
    for event in events:
        key = event.raw_key
        assert partitions.setdefault(key, event.partition) == event.partition, f"{event.key} moved"
        assert (event.op == "tombstone") == (key in deleted), f"a delete and its tombstone are apart: {event}"
        if event.op == "tombstone":
            deleted.remove(key)
            continue
        assert event.position > last.get(key, ()), f"the position of {event.key} did not rise: {event}"
        last[key] = event.position
        if event.op == "d":
            rows.pop(key, None)
            deleted.add(key)
        else:
            rows[key] = event.after
    assert not deleted, "a delete has no tombstone"
    return list(rows.values())


def replay_keyless(events):
    positions = [event.position for event in events if event.value["source"]["lsn"]]  # of streamed changes
    assert positions == sorted(set(positions)), "a position did not rise"
    rows = []
    for event in events:
        assert (event.raw_key, event.partition) == (None, 0)
        if event.op == "t":
            rows.clear()
        if event.op in "ud":
            rows.remove(event.value["before"])
        if event.op in "cur":
            rows.append(event.after)
    return rows


def in_order(rows):
    return sorted(rows, key=lambda row: repr(sorted(row.items())))
