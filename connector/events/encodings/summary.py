"""Reduces a topic's records to event summaries, whichever schemas they were written with."""

from collections.abc import Callable, Iterable

from connector.model.records import FetchedRecords

# op, txId, and the fingerprints of `before` and `after`
EventSummary = tuple[int, int | None, bytes, bytes]
Summarize = Callable[[bytes], EventSummary]  # raises ValueError for what is no event

INSERT, UPDATE, DELETE, READ, TRUNCATE = b"cudrt"
TOMBSTONE: EventSummary = (0, None, b"", b"")
UNREADABLE: EventSummary = (READ, None, b"?", b"?")  # counts as a row, but equals no real one


class EventSummarizer:
    def __init__(self, for_frame: Callable[[bytes], Summarize], frame_bytes: int = 0) -> None:
        """A value's frame is its first bytes, as far as they name its schema."""
        self._for_frame = for_frame
        self._frame_bytes = frame_bytes
        self._by_frame: dict[bytes, Summarize] = {}
        self.lost_ids: set[int] = set()  # schema ids that events carry and the registry lacks

    def of_records(self, records: FetchedRecords) -> list[EventSummary]:
        return self.of(records.values)

    def of(self, values: Iterable[bytes | None]) -> list[EventSummary]:
        summaries = []
        by_frame, frame_bytes = self._by_frame, self._frame_bytes
        for value in values:
            try:
                if value is None:
                    summaries.append(TOMBSTONE)
                    continue
                frame = value[:frame_bytes]
                if frame not in by_frame:
                    by_frame[frame] = self._for_frame(frame)
                summaries.append(by_frame[frame](value))
            except ValueError:
                summaries.append(UNREADABLE)
        return summaries
