"""The status topic. It is written outside transactions, so that it speaks while those are stuck."""

from contextlib import suppress

from confluent_kafka import KafkaException, Producer

from connector.kafka.client import Clients
from connector.kafka.reader import Reader
from connector.state.status import INTERVAL_S, Status

LOOK_S = 0.5
RECENT_RECORDS = 200


class StatusWriter:
    """Never fails, and never makes the topic. A status that cannot be sent is dropped: the next one replaces it."""

    def __init__(self, clients: Clients, topic: str) -> None:
        self._clients = clients
        self._topic = topic
        self._producer: Producer | None = None
        self._topic_exists = False

    def send(self, status: Status) -> None:
        with suppress(KafkaException, BufferError, TypeError, ValueError):
            if self._producer is None:
                fixed = {"message.timeout.ms": int(2000 * INTERVAL_S), "linger.ms": 0}
                self._producer = Producer(self._clients.properties({}, fixed))
            if not self._topic_exists:
                listed = self._producer.list_topics(self._topic, timeout=LOOK_S).topics[self._topic]
                self._topic_exists = not listed.error
            if self._topic_exists:
                self._producer.produce(self._topic, status.to_json(), status.instance.encode(), 0)
                self._producer.flush(LOOK_S)


def recent_statuses(reader: Reader, topic: str) -> list[Status]:
    """The last one of each instance that spoke lately, the newest first."""
    statuses = [Status.parse(content, topic) for content in reader.recent(topic, RECENT_RECORDS).values()]
    return sorted(statuses, key=lambda status: -status.ts_ms)
