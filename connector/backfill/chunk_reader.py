"""A task's side in the worker's thread: reads of tables, at the configured pace, and the queue for their chunks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from connector import ports
from connector.backfill.workers import Chunk, Steps, Worker
from connector.model.reads import RowQuery
from connector.model.timing import Clock
from connector.model.wal import Snapshot

PAGE_BYTES_MAX = 6 << 20
PAGE_ROWS_FIRST = 500
PAGE_ROWS_MAX = 20_000
BURST_S = 0.25  # under `rows_per_second`, this much time's rows may be read at once


class ChunkReader:
    def __init__(
        self,
        reader: ports.TableReader,
        scan_reader: ports.TableReader,
        worker: Worker,
        clock: Clock,
        *,
        rows_per_second: int | None,
        records_max: int,
    ) -> None:
        """`reader` is for reads that end within one step, and `scan_reader` for the one full scan that does not."""
        self._reader = reader
        self._scan_reader = scan_reader
        self._worker = worker
        self._clock = clock
        self._rows_per_second = rows_per_second
        self._paced_until = 0.0
        burst_rows = int(rows_per_second * BURST_S) + 1 if rows_per_second else PAGE_ROWS_MAX
        self.rows_max = min(PAGE_ROWS_MAX, records_max, burst_rows)  # of one chunk
        self.is_scanning = False

    def put(self, chunk: Chunk) -> None:
        self._worker.put(chunk)

    def wait_for_turn(self) -> Steps:
        """Waits for room in the queue, and for as long as `rows_per_second` asks."""
        while not self._may_read():
            yield False

    def pace(self, rows: int) -> None:
        """Call with the number of rows that were read."""
        if self._rows_per_second:
            start = max(self._paced_until, self._clock.monotonic() - BURST_S)
            self._paced_until = start + rows / self._rows_per_second

    def snapshot(self) -> Snapshot:
        return self._reader.snapshot()

    def reading(self, oid: int) -> AbstractContextManager[ports.TableSnapshot]:
        return self._reader.reading(oid)

    @contextmanager
    def scanning(self, oid: int) -> Iterator[ports.TableSnapshot]:
        """A read that lasts for many steps. Call only while not `is_scanning`."""
        self.is_scanning = True
        try:
            with self._scan_reader.reading(oid) as reading:
                yield reading
        finally:
            self.is_scanning = False

    def all_rows(self, scanning: ports.TableSnapshot, query: RowQuery) -> Iterator[list[bytes] | None]:
        """None stands for a step in which no more may be read. Raises TableBusy if someone's DDL waits for the scan."""
        for batch in scanning.everything(query, PAGE_BYTES_MAX // 2):
            for at in range(0, len(batch), self.rows_max):
                while not self._may_read():
                    self._scan_reader.abort_if_blocking()
                    yield None
                lines = batch[at : at + self.rows_max]
                self.pace(len(lines))
                yield lines
                self._scan_reader.abort_if_blocking()
            if not batch:
                self._scan_reader.abort_if_blocking()
                yield []

    def _may_read(self) -> bool:
        return self._worker.has_room and self._clock.monotonic() >= self._paced_until


def next_page_rows(rows_max: int, lines: list[bytes]) -> int:
    """The next LIMIT, so that the page fills about 70% of PAGE_BYTES_MAX.

    A larger page is abandoned in mid-COPY, and the only safe way to end a COPY early is to close the connection.
    """
    if not lines:
        return rows_max
    fitting = int(0.7 * PAGE_BYTES_MAX * len(lines) / sum(map(len, lines)))
    return max(1, min(8 * rows_max, fitting))
