"""A task's side in one worker's thread: reads of tables, at the throttle's pace, and the queue for their chunks."""

from collections.abc import Iterator
from contextlib import contextmanager

from connector import ports
from connector.backfill.throttle import Throttle
from connector.backfill.workers import Cancellable, Chunk, Steps, Worker
from connector.model.reads import RowQuery
from connector.model.timing import Clock, Interval

PAGE_BYTES_MAX = 6 << 20
PAGE_ROWS_FIRST = 500
PAGE_ROWS_MAX = 20_000
CHUNK_BYTES_MAX = 1 << 20
LIVE_CHUNK_BYTES = 128 << 10
WATERMARK_INTERVAL_S = 0.25


class ChunkReader:
    def __init__(
        self,
        worker: Worker,
        throttle: Throttle,
        clock: Clock,
        *,
        primary: ports.TableReader,
        source: ports.OrderedSource,
        scan_source: ports.RowSource,
        records_max: int,
    ) -> None:
        """`source` is for reads that end within one step. `scan_source` is the primary, for the one that does not."""
        self.worker = worker
        self.primary = primary
        self.source = source
        self._scan_source = scan_source
        self._throttle = throttle
        self._clock = clock
        self._rests_until = 0.0
        self.rows_max = min(PAGE_ROWS_MAX, records_max, throttle.burst_rows or PAGE_ROWS_MAX)  # of one page
        self.is_scanning = False

    def put(self, chunk: Chunk) -> None:
        self.worker.put(chunk)

    def wait_for_turn(self) -> Steps:
        """Waits for room in the queue, and for as long as the throttle asks."""
        while not self._may_read():
            yield False

    def pace(self, rows: int) -> None:
        """Call with the number of rows that were read."""
        self._throttle.note_rows(self._clock.monotonic(), rows)

    def page_rows(self, fitting_rows: int) -> int:
        """Pages shrink with the throttle's share, since each is a burst of work."""
        share = self._throttle.share(self._clock.monotonic())
        return min(fitting_rows, self.rows_max, int(PAGE_ROWS_MAX * share))

    def chunk_rows(self, lines: list[bytes]) -> int:
        """How many of a page's lines make a chunk. Beside a live stream they are few, since changes wait for them."""
        size_bytes = LIVE_CHUNK_BYTES if self._throttle.is_stream_live(self._clock.monotonic()) else CHUNK_BYTES_MAX
        return max(1, len(lines) * size_bytes // (sum(map(len, lines)) or 1))

    @contextmanager
    def reading(self, oid: int) -> Iterator[ports.TableSnapshot]:
        with self.source.reading(oid) as reading:
            began = self._clock.monotonic()  # a wait for the lock costs the source nothing
            yield reading
        self._rest(began, self.source)

    @contextmanager
    def scanning(self, oid: int) -> Iterator[ports.TableSnapshot]:
        """A read that lasts for many steps. Call only while not `is_scanning`."""
        self.is_scanning = True
        try:
            with self._scan_source.reading(oid) as reading:
                yield reading
        finally:
            self.is_scanning = False

    def all_rows(self, scanning: ports.TableSnapshot, query: RowQuery) -> Iterator[list[bytes] | None]:
        """None stands for a step in which no more may be read. Raises TableBusy if someone's DDL waits for the scan."""
        began = self._clock.monotonic()
        for batch in scanning.everything(query, PAGE_BYTES_MAX // 2):
            self._rest(began, self._scan_source)
            for at in range(0, len(batch), self.rows_max):
                while not self._may_read():
                    self._scan_source.abort_if_blocking()
                    yield None
                lines = batch[at : at + self.rows_max]
                self.pace(len(lines))
                yield lines
                self._scan_source.abort_if_blocking()
            if not batch:
                self._scan_source.abort_if_blocking()
                yield []
            began = self._clock.monotonic()

    def send_watermarks(self, owner: Cancellable) -> Steps:
        """Sends snapshots without rows, so that the window can forget keys while no chunk comes."""
        interval = Interval(WATERMARK_INTERVAL_S)
        while True:
            if not self.worker.next_chunk and interval.has_passed(self._clock.monotonic()):
                self.put(Chunk(owner, lambda: None, low_watermark=self.source.low_watermark()))
            yield False

    def _rest(self, began: float, source: ports.RowSource) -> None:
        now = self._clock.monotonic()
        self._rests_until = now + self._throttle.rest_s(now, now - began, source.response_s)

    def _may_read(self) -> bool:
        now = self._clock.monotonic()
        return self.worker.has_room and now >= self._rests_until and self._throttle.may_read(now)


def next_page_rows(rows_max: int, lines: list[bytes]) -> int:
    """The next LIMIT, so that the page fills about 70% of PAGE_BYTES_MAX.

    A larger page is abandoned in mid-COPY, and the only safe way to end a COPY early is to close the connection.
    """
    if not lines:
        return rows_max
    fitting = int(0.7 * PAGE_BYTES_MAX * len(lines) / sum(map(len, lines)))
    return max(1, min(8 * rows_max, fitting))
