"""The fast path: one compiled call takes rows of any tables and whole transactions, until it meets something else.

It leaves the batcher, the tables' counts and the backfills as the slow path of changes.py would.

Shown by tests/unit/stream/test_fast_path.py, which runs the same messages through both.
"""

from collections.abc import Container
from typing import Protocol

from connector.delivery.batcher import Batcher
from connector.events.metadata import MetadataEncoder
from connector.events.runs import Encoders, FetchedValues, Observer, Run, RunStart, WaitingRows
from connector.events.transcoder import StreamEncoder
from connector.model.wal import LSN_END, KeysByXid
from connector.stream.changes import Dedup
from connector.tables.encoder_factory import TableEncoder


class Backfills(Observer, Protocol):
    """backfill/scheduler.py"""

    def note_sent(self, encoder: TableEncoder, keys: KeysByXid) -> None: ...

    def keep_back(self, rows: WaitingRows) -> None: ...


class FastPath:
    def __init__(
        self,
        *,
        batcher: Batcher,
        backfills: Backfills,
        dedup: Dedup,
        fetched: FetchedValues,
        events: MetadataEncoder | None,
        epoch: int,
        harmless_bytes: int,
    ) -> None:
        """`events` is for the transaction events. A row of up to `harmless_bytes` fits any topic."""
        self._batcher = batcher
        self._backfills = backfills
        self._dedup = dedup
        self._encoder = StreamEncoder(batcher, backfills, fetched, events, epoch, harmless_bytes)

    def run(
        self,
        messages: list[bytes],
        at: int,
        start: RunStart,
        now_ms: int,
        encoders: Encoders,
        uncaptured: Container[int] = (),
        until_lsn: int = LSN_END,
    ) -> Run | None:
        """None if it cannot take the first message."""
        if self._dedup.is_possible:
            return None
        run = self._encoder.run(messages, at, start, encoders, uncaptured, until_lsn, now_ms)
        if run.stop == at:
            return None
        self._batcher.grew(run.size_bytes)
        for encoder, keys in run.observed:
            self._backfills.note_sent(encoder, keys)
        for rows in run.waiting:
            self._backfills.keep_back(rows)
        return run
