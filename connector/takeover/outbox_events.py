"""Tells which events of an outbox its topics have already, by their `id` headers, keys and values.

An id alone proves nothing, since another outbox may count its own from 1 too.

Only the last records of each topic are read. Once an event is sent to a partition, none is skipped there any more, so
that those which come again keep their order.

Shown by tests/system/events/test_outbox.py and tests/slow/takeover/test_shaped_takeovers.py.
"""

import time
from contextlib import closing

from connector import ports
from connector.errors import Transient
from connector.model.records import Record, headers_of
from connector.takeover.debezium import DeliveryVerdict

TOPIC_OFFSETS_MAX = 200_000
IDS_MAX = 1_000_000
SILENCE_S_MAX = 30.0


class SentEvents:
    def __init__(self, reader: ports.RecordReader) -> None:
        self._reader = reader
        self._ids: dict[str, dict[bytes, int] | None] = {}  # by topic; None if there was no room for them
        self._written: set[tuple[str, int]] = set()

    def verdict(self, record: Record) -> DeliveryVerdict:
        """The record counts as written unless it is SENT."""
        topic, value, key, partition, *_ = record
        if topic not in self._ids:
            has_room = sum(len(ids or ()) for ids in self._ids.values()) < IDS_MAX
            self._ids[topic] = self._last_ids(topic) if has_room else None
        ids = self._ids[topic]
        content = (ids or {}).get(_id(headers_of(record)) or b"")
        if content == hash((key, value)) and (topic, partition) not in self._written:
            return DeliveryVerdict.SENT
        self._written.add((topic, partition))
        return DeliveryVerdict.DOUBTFUL if content is not None or ids is None else DeliveryVerdict.NEW

    def _last_ids(self, topic: str) -> dict[bytes, int]:
        """Each with a hash of its record's key and value."""
        logs = self._reader.spans(topic, to_log_end=False)
        spans = [(number, log[-(TOPIC_OFFSETS_MAX // len(logs) + 1) :]) for number, log in logs.items()]
        ids: dict[bytes, int] = {}
        heard_at = time.monotonic()
        with closing(self._reader.batches(topic, spans)) as batches:
            for batch in batches:
                if batch.offsets:
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > SILENCE_S_MAX:
                    raise Transient(f"Kafka did not give the last records of {topic}")
                for headers, key, value in zip(batch.headers(), batch.keys, batch.values, strict=True):
                    if id_ := _id(headers):
                        ids[id_] = hash((key, value))
        return ids


def _id(headers: list[tuple[str, bytes | None]] | None) -> bytes | None:
    return next((value for name, value in headers or () if name == "id"), None)
