"""Writes requests to the commands topic, and reads them for the connector, which takes each once."""

import uuid

from confluent_kafka import KafkaError, Message, Producer, TopicPartition

from connector.errors import Transient
from connector.kafka.client import REQUEST_DEADLINE_S, Clients
from connector.kafka.reader import Reader, committed_consumer
from connector.kafka.topics import Topics


def send_command(clients: Clients, topic: str, content: bytes) -> bytes:
    """Returns the key of the record that was written."""
    key = uuid.uuid4().hex.encode()
    outcomes: list[KafkaError | None] = []

    def delivered(error: KafkaError | None, _: Message) -> None:
        outcomes.append(error)

    with clients.classified(f"write to {topic}"):
        producer = Producer(clients.properties({}, {"enable.idempotence": True}))
        producer.produce(topic, content, key, 0, on_delivery=delivered)
        producer.flush(REQUEST_DEADLINE_S)
    if not outcomes:
        raise Transient(f"Kafka did not acknowledge a record in {topic}")
    if error := outcomes[0]:
        raise clients.error(f"write to {topic}", error)
    return key


class CommandConsumer:
    """The connector commits a tombstone with each request that it takes, so a start finds only the open ones."""

    def __init__(self, clients: Clients, topics: Topics, reader: Reader, topic: str) -> None:
        self._clients = clients
        self._topic = topic
        span = topics.offsets([(topic, 0)], to_log_end=True)[topic, 0]
        self._open = reader.latest_in(topic, span)
        self._taken: set[bytes] = set()  # the read above may have gone past the span
        self._consumer = committed_consumer(clients, wait_ms=500)
        with clients.classified(f"read {topic}"):
            self._consumer.assign([TopicPartition(topic, 0, span.stop)])

    def take(self) -> dict[bytes, bytes]:
        """The requests that have not been taken yet, by key. Never waits."""
        found, self._open = self._open, {}
        with self._clients.classified(f"read {self._topic}"):
            messages = self._consumer.consume(100, 0)
        for message in messages:
            error, key, content = message.error(), message.key(), message.value()
            if error and error.code() == KafkaError._AUTO_OFFSET_RESET:
                raise self._clients.error(f"read {self._topic}", error)
            if not error and key and content and key not in self._taken:
                found[key] = content
        self._taken.update(found)
        return found

    def close(self) -> None:
        self._consumer.close()
