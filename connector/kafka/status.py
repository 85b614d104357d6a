"""Writes the status topic. It uses no transactions, so the status stays current while those are stuck."""

from contextlib import suppress

from confluent_kafka import KafkaException, Producer

from connector.config.settings import KafkaSettings, Settings
from connector.errors import Fatal, Transient
from connector.kafka.client import Clients
from connector.state.status import INTERVAL_S, Status
from connector.state.topics import InternalTopics

TIMEOUT_S = 0.5


class StatusWriter:
    """Never fails, and never creates the topic. A status that cannot be sent is dropped: the next one replaces it."""

    def __init__(self) -> None:
        self._kafka: KafkaSettings | None = None
        self._producer: Producer | None = None
        self._topic_exists = False

    def send(self, settings: Settings, status: Status) -> None:
        if settings.kafka != self._kafka:  # a secret was rotated
            self._kafka = settings.kafka
            self._producer = None
            self._topic_exists = False
        topic = InternalTopics.under(settings.topic_prefix).status
        with suppress(KafkaException, BufferError, TypeError, ValueError, Transient, Fatal):
            if self._producer is None:
                fixed = {"message.timeout.ms": int(2000 * INTERVAL_S), "linger.ms": 0}
                clients = Clients(settings)
                self._producer = Producer(clients.properties({"compression.type": clients.compression}, fixed))
            if not self._topic_exists:
                self._topic_exists = not self._producer.list_topics(topic, timeout=TIMEOUT_S).topics[topic].error
            if self._topic_exists:
                self._producer.produce(topic, status.to_json(), status.instance.encode(), 0)
                self._producer.flush(TIMEOUT_S)
