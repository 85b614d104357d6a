"""Reduces flat rows to event summaries. Their operation and their transaction are in a header."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from connector.config.added_fields import DELETED
from connector.events.encodings import Encoding, SchemaOf
from connector.events.encodings.summary import DELETE, TOMBSTONE, UNREADABLE, EventSummarizer, EventSummary
from connector.events.envelopes.flat import EVENT_HEADER
from connector.model.records import FetchedRecords, Headers


def event_of(headers: Headers | None) -> dict[str, Any] | None:
    """What the header of a flat row says. None for a record that another producer wrote."""
    with suppress(ValueError, LookupError, TypeError):
        event: dict[str, Any] = json.loads(dict(headers or ())[EVENT_HEADER.name] or b"")
        if event["op"] in ("c", "u", "d", "r") and isinstance(event["txId"], int | None):
            return event
    return None


class FlatSummarizer:
    """It also reads Debezium's flat rows, which lack the header. Those count as older than any snapshot."""

    def __init__(
        self,
        encoding: Encoding,
        schema_of: SchemaOf,
        fields: Sequence[str] = (),
        seed: int = 0,
        added: Sequence[str] = (),
    ) -> None:
        self._encoding = encoding
        self._schema_of = schema_of
        self._rows = encoding.summarizer(schema_of, fields, seed, [DELETED, *added])
        self.lost_ids = self._rows.lost_ids

    def of(self, values: Iterable[bytes | None]) -> list[EventSummary]:
        """Takes each for a row that was read from the table."""
        return self._rows.of(values)

    def of_records(self, records: FetchedRecords) -> list[EventSummary]:
        return list(map(self._summary, records.values, self._rows.of(records.values), records.headers()))

    def _summary(self, value: bytes | None, row: EventSummary, headers: Headers | None) -> EventSummary:
        if event := event_of(headers):
            return ord(event["op"]), event["txId"], row[2], row[3]
        if value and row is not TOMBSTONE and row is not UNREADABLE and b"true" in value and self._is_deleted(value):
            return DELETE, None, b"", b""
        return row

    def _is_deleted(self, value: bytes) -> bool:
        with suppress(ValueError):
            return (self._encoding.read_row(value, self._schema_of) or {}).get(DELETED) in ("true", '"true"')
        return False


Summarizer = EventSummarizer | FlatSummarizer
