"""Reduces a topic's records to event summaries, whichever schemas they were written with."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from connector.events.encodings.avro._fingerprints import EventSummary
from connector.events.encodings.avro.decode_plan import decode_plan
from connector.events.encodings.avro.wire import FRAME_BYTES, schema_id_of
from connector.events.transcoder import Fingerprinter

INSERT, UPDATE, DELETE, READ, TRUNCATE = b"cudrt"
TOMBSTONE: EventSummary = (0, None, b"", b"")
UNREADABLE: EventSummary = (READ, None, b"?", b"?")  # counts as a row, but equals no real one


class EventSummarizer:
    def __init__(self, schema_of: Callable[[int], str | None], fields: Sequence[str] = (), seed: int = 0) -> None:
        """Fingerprints cover these fields, with four bytes for each."""
        self._schema_of = schema_of
        self._fields = fields
        self._seed = seed
        self._readers: dict[bytes, Callable[[bytes], EventSummary]] = {}  # by frame
        self.lost_ids: set[int] = set()  # schema ids that events carry and the registry lacks

    def of(self, values: Iterable[bytes | None]) -> list[EventSummary]:
        summaries = []
        readers = self._readers
        for value in values:
            try:
                if value is None:
                    summaries.append(TOMBSTONE)
                else:
                    summaries.append((readers.get(value[:FRAME_BYTES]) or self._reader(value))(value))
            except ValueError:
                summaries.append(UNREADABLE)
        return summaries

    def _reader(self, value: bytes) -> Callable[[bytes], EventSummary]:
        if len(value) < FRAME_BYTES or value[0]:
            raise ValueError("it has no frame")
        self._readers[value[:FRAME_BYTES]] = lambda _: UNREADABLE
        if schema := self._schema_of(schema_id_of(value)):
            with suppress(ValueError):
                self._readers[value[:FRAME_BYTES]] = Fingerprinter(decode_plan(schema, self._fields), self._seed).read
        else:
            self.lost_ids.add(schema_id_of(value))
        return self._readers[value[:FRAME_BYTES]]
