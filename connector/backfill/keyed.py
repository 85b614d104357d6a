"""The backfill of a table with a key: chunk after chunk, in the key's order.

A chunk is merged once the stream has everything that its snapshot saw, so it never runs ahead of an older change.
It leaves out the keys that later changes, already streamed, have touched (window.py), so it never undoes a newer
one. Its cursor is stored in the same Kafka transaction as its rows.

With several workers, a large table is divided into ranges of keys. Each worker takes one range after another, and each
range has a cursor of its own. The ranges are stored before any but the first is read.

If we die here: the chunks in flight are read again, and none that was committed is.

Shown by tests/system/backfill/test_keyed.py, test_under_load.py and test_parallel.py.
"""

from collections import deque
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from connector import ports
from connector.backfill.chunk_reader import PAGE_BYTES_MAX, PAGE_ROWS_FIRST, ChunkReader, next_page_rows
from connector.backfill.task import BackfillTask, ReadRows
from connector.backfill.window import DedupWindow
from connector.backfill.workers import Chunk, Steps
from connector.model.reads import Cursor, KeyRange, RowQuery
from connector.model.tables import RowType, Table
from connector.model.wal import KeysByXid, Snapshot
from connector.tables.encoder_factory import TableEncoder

RANGES_PER_WORKER = 4  # so that all workers end at about the same time
RANGE_PAGES_MIN = 2


class _Read(NamedTuple):
    """A page, cut into chunks."""

    table: Table
    query: RowQuery
    snapshot: Snapshot
    read_at: float
    lines: list[bytes]
    ends: list[tuple[int, Cursor | None]]  # of each chunk: where in `lines`, and where in the table
    dividers: list[Cursor]  # of the rest of the range


@dataclass(eq=False, kw_only=True)
class KeyedBackfill(BackfillTask):
    window: DedupWindow

    def __post_init__(self) -> None:
        super().__post_init__()
        self._streamed_row_type: RowType | None = None
        self._row_type: RowType | None = None  # of the last chunk
        self._untaken = deque(self.job.ranges)
        self._may_divide = len(self.job.ranges) == 1

    def steps(self, reader: ChunkReader) -> Steps:
        """Each worker runs these, until the task is closed."""
        yield from self._wait_for_source(reader)
        rows_max = PAGE_ROWS_FIRST
        while True:
            try:
                key_range: KeyRange | None = self._untaken.popleft()
            except IndexError:
                yield False
                continue
            while key_range:
                rows_max = reader.page_rows(rows_max)
                read = yield from self._read(reader, partial(self._read_page, reader, key_range, rows_max))
                key_range = self._queue_chunks(reader, key_range, read)
                reader.pace(len(read.lines))
                rows_max = next_page_rows(rows_max, read.lines)
                del read  # so that the rows are freed once they are merged
                yield True

    def _read_page(
        self, reader: ChunkReader, key_range: KeyRange, rows_max: int, reading: ports.TableSnapshot
    ) -> _Read:
        query = self._row_query(reading.table)
        read_at = self.clock.time()
        lines, cursor, cursor_of = reading.page(query, key_range, rows_max, PAGE_BYTES_MAX)
        size = reader.chunk_rows(lines)
        ends = [(at, cursor_of(lines[at - 1])) for at in range(size, len(lines), size)] if cursor_of else []
        dividers = []
        if cursor and not self._meter.has_begun:
            rows_left = reading.estimate(query, self.job.ranges[0].after)
            parts = min(RANGES_PER_WORKER * self.worker_count, rows_left // (RANGE_PAGES_MIN * reader.rows_max))
            if self._may_divide and self.worker_count > 1 and parts > 1:
                dividers = reading.dividers(query, key_range._replace(after=cursor), parts)
            if not self._may_divide:  # that estimate also has the rows that were sent of the later ranges
                rows_left = max(0, reading.estimate(query, None) - self.job.rows)
            self._begin_measuring(rows_left)
        dividers = [each for each in dividers if each != key_range.until]
        return _Read(reading.table, query, reading.snapshot, read_at, lines, [*ends, (len(lines), cursor)], dividers)

    def _queue_chunks(self, reader: ChunkReader, key_range: KeyRange, read: _Read) -> KeyRange | None:
        """Returns what this worker reads next. Nothing is yielded here, so no later snapshot can overtake a chunk."""
        start = 0
        rest: list[KeyRange] = []
        transcoder = self._own_transcoder(read.table)
        for stop, cursor in read.ends:
            rows = self._encoded(transcoder, read.table, read.query, read.lines[start:stop], read.read_at)
            bounds = [cursor, *(read.dividers if stop == len(read.lines) else ()), key_range.until]
            rest = [KeyRange(*pair) for pair in pairwise(bounds)] if cursor else []
            merge = partial(self._merge, rows, read.snapshot, key_range.until, rest)
            reader.put(Chunk(self, merge, read.snapshot, rows.size_bytes, low_watermark=read.snapshot))
            start = stop
        return rest[0] if rest else None

    # In the pipeline's thread

    def observe(self, encoder: TableEncoder, keys: KeysByXid) -> None:
        self._streamed_row_type = encoder.row_type
        if not self.cancelled and not self.window.note(self.destination, keys):
            self.cancel()

    def _merge(self, rows: ReadRows, snapshot: Snapshot, until: Cursor | None, rest: list[KeyRange]) -> None:
        """`rest` is what the chunk leaves of the range that ends at `until`."""
        stale_keys = self.window.unseen_by(snapshot, self.destination)
        if stale_keys and self._streamed_row_type not in (None, rows.table.row_type):
            self.cancel()  # the stream may have a later schema already
            return
        if self._row_type not in (None, rows.table.row_type) and self.worker_count > 1:
            self.cancel()  # other workers' chunks may be from before this migration
            return
        self._row_type = rows.table.row_type
        self._send_rows(rows, stale_keys)
        if self.cancelled:
            return
        ranges = [new for old in self.job.ranges for new in (rest if old.until == until else [old])]
        if len({bound.order for key_range in ranges for bound in key_range if bound}) > 1:
            # The key has another order now, so each range would be read as the whole table.
            ranges = [KeyRange()]
            self.cancel()
        self.job = self.job.model_copy(update={"ranges": tuple(ranges)})
        self._untaken += rest[1:]
        if ranges:
            self.captures.advance_job(self.capture, self.job)
        else:
            self.captures.finish_job(self.capture, self.job)
