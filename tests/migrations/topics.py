"""One consumer that follows all of a connector's topics, and keeps what a sink would make of each."""

import json
import time
import uuid
from collections import defaultdict

from confluent_kafka import Consumer, IsolationLevel, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer

from tests.migrations.schema import MARKER
from tests.support.waiting import DEADLINE_S, wait_for


def shows_secret(content):
    return MARKER.lower().encode() in content.lower()


class Sink:
    """A table's rows by its events."""

    def __init__(self):
        self._keyed = {}
        self._keyless = []
        self._positions = {}

    @property
    def rows(self):
        return [*self._keyed.values(), *self._keyless]

    def apply(self, key, event):
        """Returns a complaint, if the event is out of order."""
        if key is None:
            self._apply_keyless(event)
            return None
        if event is None or event["op"] == "d":
            self._keyed.pop(key, None)
        else:
            self._keyed[key] = event["after"]
        if event is None:
            return None
        position = tuple(event["source"][part] for part in ("epoch", "commit_lsn", "lsn", "ordinal"))
        previous = self._positions.get(key, ())
        self._positions[key] = position
        return None if position > previous else f"the position of a key went from {previous} to {position}"

    def _apply_keyless(self, event):
        if event["op"] == "t":
            self._keyless.clear()
        if event["op"] in "ud":
            # After a migration the old row may match none. Then only a backfill can make the topic equal.
            for row in self._keyless:
                if all(row.get(name) == value for name, value in event["before"].items()):
                    self._keyless.remove(row)
                    break
        if event["op"] in "cur":
            self._keyless.append(event["after"])


class Topics:
    def __init__(self, prefix, admin, brokers, registry_url):
        self.sinks = defaultdict(Sink)
        self.states = {}  # of the tables, by topic
        self.status = {}  # the latest
        self.complaints = []
        self._prefix = f"{prefix}."
        self._admin = admin
        self._decode = AvroDeserializer(SchemaRegistryClient({"url": registry_url}))
        self._assigned = set()
        self._producer = Producer({"bootstrap.servers": brokers, "log_level": 0})
        self._consumer = Consumer(
            {
                "bootstrap.servers": brokers,
                "group.id": "judge",
                "isolation.level": "read_committed",
                "enable.auto.commit": False,
                "auto.offset.reset": "earliest",
                "fetch.wait.max.ms": 100,
                "log_level": 0,
            }
        )

    def close(self):
        self._consumer.close()

    def catch_up(self):
        ends = wait_for(self._ends, "the ends of the topics")
        if new := ends.keys() - self._assigned:
            self._consumer.incremental_assign([TopicPartition(*partition, 0) for partition in new])
            self._assigned |= new
        deadline = time.monotonic() + DEADLINE_S
        while behind := self._behind(ends):
            assert time.monotonic() < deadline, f"{behind} did not end"
            for message in self._consumer.consume(500, 0.01):
                assert not message.error(), message.error()
                self._take(message)

    def _behind(self, ends):
        positions = self._consumer.position([TopicPartition(*partition) for partition in ends])
        behind = [at.topic for at in positions if max(at.offset, 0) < ends[at.topic, at.partition]]
        held = f"{self._prefix}held"
        if held in behind:  # the connector may have deleted what was left to read
            (start,) = self._admin.list_offsets({TopicPartition(held, 0): OffsetSpec.earliest()}).values()
            return [topic for topic in behind if topic != held or start.result().offset < ends[held, 0]]
        return behind

    def request(self, command, states):
        """As `walferry pause` and `walferry resume` would, without the wait for an answer."""
        content = json.dumps({"version": 2, "command": command, "captures": [state["id"] for state in states]})
        self._producer.produce(f"{self._prefix}commands", content, uuid.uuid4().hex)
        assert self._producer.flush(DEADLINE_S) == 0

    def _ends(self):
        asked = {
            TopicPartition(name, number): OffsetSpec.latest()
            for name, topic in self._admin.list_topics(timeout=60).topics.items()
            if name.startswith(self._prefix)
            for number in topic.partitions
        }
        answers = self._admin.list_offsets(asked, isolation_level=IsolationLevel.READ_UNCOMMITTED)
        try:
            ends = {(at.topic, at.partition): answer.result().offset for at, answer in answers.items()}
        except KafkaException:  # a new topic has no leader yet
            return None
        return ends if min(ends.values(), default=0) >= 0 else None  # negative if a leader did not answer

    def _take(self, message):
        topic, key, value = message.topic(), message.key(), message.value()
        suffix = topic.removeprefix(self._prefix)
        place = f"{topic} at offset {message.offset()}"
        is_of_table = "." in suffix
        event = self._decode(value, None) if is_of_table else None
        if shows_secret(b" ".join([key or b"", value or b"", repr(message.headers()).encode()])):
            self.complaints.append(f"A hidden value is in {place}: {event or value!r:.900}")
        if is_of_table:
            if complaint := self.sinks[topic].apply(key, event):
                self.complaints.append(f"In {place}, {complaint}")
        elif suffix == "status" and value:
            self.status = json.loads(value)
        elif suffix == "tables" and key.startswith(b"table/"):
            state = json.loads(value)
            self.states[state["topic"]] = state
