"""Measures a contender from outside, by its topic."""

import re
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from benchmarks.contenders import Track

PATIENCE_S = 120
_WRITTEN_AT = re.compile(rb"@(\d{10}\.\d+)@")


class TopicWatch:
    def __init__(self, track: Track, topic: str | None = None) -> None:
        self._topic = topic or track.topic
        self._properties: dict[str, Any] = {"bootstrap.servers": track.sandbox.kafka.address, "log_level": 0}
        self._admin = AdminClient(self._properties)
        if self._topic not in self._admin.list_topics(timeout=PATIENCE_S).topics:
            self._admin.create_topics([NewTopic(self._topic, -1, -1)])[self._topic].result()
        self._partitions: list[int] = []
        while not self._partitions:
            listed = self._admin.list_topics(timeout=PATIENCE_S).topics.get(self._topic)
            self._partitions = list(listed.partitions) if listed else []

    def committed_offset(self) -> int:
        """Cheap to ask, and above the count of records by each Kafka transaction's markers."""
        asked = {TopicPartition(self._topic, number): OffsetSpec.latest() for number in self._partitions}
        answers = self._admin.list_offsets(asked, isolation_level=IsolationLevel.READ_COMMITTED).values()
        try:
            return sum(max(0, answer.result().offset) for answer in answers)  # a broken connection gives -1001
        except KafkaException:  # the topic is new
            return 0

    def count(self, at_least: int) -> int:
        """Reads the whole topic. A contender that lost records ends the benchmark here."""
        total, deadline = 0, time.monotonic() + PATIENCE_S
        ended: set[int | None] = set()
        with closing(self._consumer()) as consumer:
            while time.monotonic() < deadline:
                for message in consumer.consume(10_000, 0.1):
                    if (error := message.error()) is None:
                        total += 1
                        ended.discard(message.partition())
                    elif error.code() == KafkaError._PARTITION_EOF:
                        ended.add(message.partition())
                        if total >= at_least and len(ended) == len(self._partitions):
                            return total
        raise SystemExit(f"{self._topic} has {total} records, not {at_least}")

    def arrivals(self) -> Iterator[tuple[float, float]]:
        """When each row was written and when it arrived, by the time that the row itself holds."""
        with closing(self._consumer()) as consumer:
            deadline = time.monotonic() + PATIENCE_S
            while time.monotonic() < deadline:
                message = consumer.poll(1)
                if message is not None and not message.error():
                    deadline = time.monotonic() + PATIENCE_S
                    if written := _WRITTEN_AT.search(message.value() or b""):
                        yield float(written[1]), time.time()
        raise SystemExit(f"{self._topic} has gone quiet")

    def delete(self) -> None:
        self._admin.delete_topics([self._topic])[self._topic].result()

    def _consumer(self) -> Consumer:
        reading = {"isolation.level": "read_committed", "enable.partition.eof": True, "fetch.queue.backoff.ms": 10}
        consumer = Consumer({**self._properties, **reading, "group.id": "benchmark", "enable.auto.commit": False})
        consumer.assign([TopicPartition(self._topic, number, 0) for number in self._partitions])
        return consumer
