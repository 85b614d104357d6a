"""Reads the topics with a stock consumer, and counts what it got against the shop's own ledger."""

from collections import Counter
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

from connector.demo.shop import Change


class Event(NamedTuple):
    table: str
    id: int
    op: str
    row: dict[str, Any] | None


class Count(NamedTuple):
    committed: int
    received: int
    lost: int
    doubled: int  # or never committed
    rows_differing: int

    @property
    def exact(self) -> bool:
        return self.committed > 0 and not (self.lost or self.doubled or self.rows_differing)


def judge(events: list[Event], ledger: Counter[Change], tables: dict[str, dict[int, dict[str, Any]]]) -> Count:
    """A backfill's rows are no changes, but they count for the replayed tables."""
    changes = [event for event in events if event.op != "r"]
    received = Counter((table, id_, op, row["revision"] if row else None) for table, id_, op, row in changes)
    replayed = {(event.table, event.id): event.row for event in events}
    stored = {(table, id_): row for table, rows in tables.items() for id_, row in rows.items()}
    differing = sum(replayed.get(key) != stored.get(key) for key in replayed.keys() | stored.keys())
    return Count(ledger.total(), len(changes), (ledger - received).total(), (received - ledger).total(), differing)


class Listener:
    def __init__(self, brokers: str, registry_url: str, topics: list[str]) -> None:
        self._deserialize = AvroDeserializer(SchemaRegistryClient({"url": registry_url}))
        self._consumer = Consumer(
            {
                "bootstrap.servers": brokers,
                "group.id": "demo",
                "isolation.level": "read_committed",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "log_level": 0,
            }
        )
        self._consumer.assign([TopicPartition(topic, 0, 0) for topic in topics])
        self._topics = topics
        self._read_to: dict[str, int] = {}
        self.events: list[Event] = []

    def poll(self, timeout_s: float) -> list[Event]:
        fresh = []
        for message in self._consumer.consume(10_000, timeout_s):
            topic, error = message.topic() or "", message.error()
            if error and error.code() == KafkaError._PARTITION_EOF:
                self._read_to[topic] = message.offset() or 0
            elif not error and message.value() is not None:
                key: Any = self._deserialize(message.key(), SerializationContext(topic, MessageField.KEY))
                value: Any = self._deserialize(message.value(), SerializationContext(topic, MessageField.VALUE))
                fresh.append(Event(value["source"]["table"], key["id"], value["op"], value["after"]))
        self.events += fresh
        return fresh

    def change_count(self, table: str) -> int:
        return sum(event.table == table and event.op != "r" for event in self.events)

    def read_to_the_end(self) -> None:
        for topic in self._topics:
            end = self._consumer.get_watermark_offsets(TopicPartition(topic, 0), timeout=60)[1]
            while self._read_to.get(topic, 0) < end:
                self.poll(0.1)

    def close(self) -> None:
        self._consumer.close()
