"""What every backfill and sweep has in common while it runs.

A run's `steps` are the reader thread's. The methods that it queues as pieces, and `admit`, are the pipeline's.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeVar

from connector import pgoutput, ports
from connector.backfill.window import DedupWindow
from connector.backfill.workers import Cancellable, Chunk, Steps, Worker
from connector.config import Settings
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.errors import BadKey, Fatal, MalformedMessage, TableBusy, TableDropped
from connector.model.reads import JobProgress, RowQuery
from connector.model.records import RECORDS_PER_CALL, Record, record_bytes
from connector.model.tables import Table
from connector.model.wal import TransactionInfo
from connector.state.tables import Job
from connector.tables import jobs
from connector.tables.captures import Capture, Captures
from connector.tables.dead_letters import BadRowHandler
from connector.tables.encoders import EncoderCache, TableEncoder

log = logging.getLogger(__name__)

T = TypeVar("T")

PAGE_BYTES_MAX = 6 << 20
PAGE_ROWS_FIRST, PAGE_ROWS_MAX = 500, 20_000
BARRIER_POLL_S, RETRY_S, QUIET_WAIT_S, REMINDER_S = 0.1, 1.0, 1.0, 30.0


@dataclass
class Site:
    """What runs work with."""

    settings: Settings
    captures: Captures
    encoders: EncoderCache
    batcher: Batcher
    tracker: PositionTracker
    journal: Journal
    bad_rows: BadRowHandler
    writer: ports.Writer
    reader: ports.Reader
    registry: ports.SchemaRegistry
    rows: ports.TableReader  # for reads that end within one step
    long_rows: ports.TableReader  # for the one read that does not
    clock: ports.Clock
    worker: Worker
    window: DedupWindow = field(default_factory=DedupWindow)
    long_read: "BackfillTask | None" = None
    paced_until: float = 0.0

    def page_rows_max(self) -> int:
        rate = self.settings.backfill.rows_per_second
        return min(PAGE_ROWS_MAX, self.settings.kafka.max_transaction_records, rate // 4 + 1 if rate else PAGE_ROWS_MAX)

    def may_read(self) -> bool:
        return self.worker.has_room and self.clock.monotonic() >= self.paced_until

    def pace(self, rows: int) -> None:
        if rate := self.settings.backfill.rows_per_second:
            self.paced_until = max(self.paced_until, self.clock.monotonic() - 0.25) + rows / rate


class TransactionBarrier:
    """Waits for the end of each transaction that is running when it is first asked.

    Such a one may have written before its table was published, or have been streamed before we noted keys, and
    still be invisible. It would then be in neither the read nor the stream.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._running: dict[str, str] | None = None
        self._polled_at = float("-inf")
        self._remind_at = site.clock.monotonic() + QUIET_WAIT_S
        self.blocked_by: str | None = None

    def wait(self) -> Steps:
        while self._running != {}:
            if (now := self._site.clock.monotonic()) - self._polled_at < BARRIER_POLL_S:
                yield False
                continue
            self._polled_at, writers = now, self._site.rows.writers()
            earlier = writers if self._running is None else self._running
            self._running = {xid: description for xid, description in writers.items() if xid in earlier}
            self.blocked_by = next(iter(self._running.values()), None)
            if self.blocked_by and now >= self._remind_at:
                self._remind_at = now + REMINDER_S
                log.info("Waiting for %s, before tables can be read", self.blocked_by)


class BackfillTask(Cancellable, ABC):
    def __init__(self, site: Site, capture: Capture, job: Job, barrier: TransactionBarrier) -> None:
        super().__init__()
        self.site = site
        self.capture = capture
        self.job = job
        self.barrier = barrier
        self.topic, self.oid = capture.state.topic, capture.state.oid
        self.description = jobs.description(job, capture.state.table)
        self.estimate: int | None = None  # of `job.rows` at the end
        self._began: tuple[float, int] | None = None
        self._lock: str | None = None  # that it waits for

    @abstractmethod
    def steps(self) -> Steps: ...

    @abstractmethod
    def admit(self, encoder: TableEncoder, xid: int, records: list[Record]) -> bool:
        """Sees the records of one streamed change of its table. False if it keeps them back."""

    def cancel(self) -> None:
        """If its job still stands, a new run goes on from what is stored."""
        self.cancelled, self.site.captures.with_changed_jobs[self.topic] = True, None

    def close(self) -> None:
        self.cancelled = True

    def report(self) -> JobProgress:
        now, rows = self.site.clock.monotonic(), self.job.rows
        rate = (rows - self._began[1]) / (now - self._began[0]) if self._began and now > self._began[0] else 0.0
        estimate = None if self.estimate is None else max(self.estimate, rows)
        return JobProgress(
            self.description, rows, estimate, rate, self.barrier.blocked_by or self._lock, str(self.capture.state.table)
        )

    # In the reader's thread

    def _read(self, read: Callable[[ports.TableSnapshot], T]) -> Generator[bool, None, T]:
        """One short read. Nothing is yielded after its snapshot, so no later snapshot can overtake it."""
        while True:
            while not self.site.may_read():
                yield False
            try:
                with self.site.rows.reading(self.oid) as reading:
                    result = read(reading)
            except (TableBusy, TableDropped) as blocked_by:  # the catalog watch ends the job of a table that is gone
                yield from self._wait_for_lock(blocked_by)
            else:
                self._lock = None
                return result

    def _wait_for_lock(self, blocked_by: Exception) -> Steps:
        if not self._lock:
            log.info("The %s waits for %s", self.description, str(blocked_by) or "a lock")
        self._lock, until = str(blocked_by) or "a lock", self.site.clock.monotonic() + RETRY_S
        while self.site.clock.monotonic() < until:
            yield False

    def _meet_stream(self, then: Callable[[], None]) -> Steps:
        """Waits until the stream has all that is committed now, and the pipeline has called `then`."""
        met = False

        def meet() -> None:
            nonlocal met
            then()
            met = True

        self.site.worker.put(Chunk(self, meet, self.site.rows.snapshot()))
        while not met:
            yield False

    def _row_query(self, table: Table) -> RowQuery:
        row_type, job = table.row_type, self.job
        excluded = {name for name, options in self.capture.column_options(table).items() if options.excluded}
        columns = [None if name in excluded else name for name in row_type.column_names]
        key = [column.name for column in self.capture.key(row_type, table)]
        return RowQuery(columns, key, job.where, job.partition, job.keys)

    def _begin_measuring(self, rows_left: int) -> None:
        self.estimate = self.job.rows + rows_left
        self._began = self.site.clock.monotonic(), self.job.rows

    # In the pipeline's thread

    def _transaction(self, read_at: float) -> tuple[TransactionInfo, int, int]:
        """The stamp, the ordinal and the time in ms for events that join the stream now."""
        tracker = self.site.tracker
        ordinal = tracker.count_read()
        transaction = TransactionInfo(
            None, int(read_at * 1e6), tracker.epoch, tracker.confirm_lsn, tracker.previous_lsn
        )
        return transaction, ordinal, int(self.site.clock.time() * 1000)

    def _send_rows(
        self, table: Table, row_query: RowQuery, lines: list[bytes], read_at: float, skipped: set[bytes]
    ) -> int:
        if not lines:
            return 0
        encoder = self.site.encoders.for_read(self.capture, table)
        if any(row_query.columns[field.at] is None for field in encoder.plan.value.fields):
            self.cancel()  # a column that was excluded for the read no longer is
            return 0
        records: list[Record] = []
        size_bytes, transaction = 0, self._transaction(read_at)
        try:
            for at in range(0, len(lines), RECORDS_PER_CALL):
                size_bytes += self._encode(encoder, lines[at : at + RECORDS_PER_CALL], transaction, skipped, records)
        except MalformedMessage as error:
            raise Fatal(f"In the {self.description}: {error.problem}", error.fix) from None
        self.site.batcher.add(records, size_bytes)
        return len(records)

    def _encode(
        self,
        encoder: TableEncoder,
        lines: list[bytes],
        transaction: tuple[TransactionInfo, int, int],
        skipped: set[bytes],
        out: list[Record],
    ) -> int:
        bad_rows, records = self.site.bad_rows, list[Record]()
        try:
            size_bytes = encoder.transcoder.rows(lines, *transaction, records, skipped)
        except BadKey as error:
            if len(lines) > 1:
                return sum(self._encode(encoder, [line], transaction, skipped, out) for line in lines)
            bad_rows.bad_key(
                encoder, pgoutput.copy_row(lines[0], encoder.plan.width), error, transaction[0], 0, transaction[1]
            )
            return 0
        if size_bytes > bad_rows.harmless_bytes:
            kept = bad_rows.without_large(encoder, records, transaction[0], 0, transaction[1])
            if len(kept) < len(records):
                records, size_bytes = kept, sum(map(record_bytes, kept))
        out += records
        return size_bytes

    def _finish(self) -> None:
        table, rows = self.capture.state.table, f"{self.job.rows:,} rows"
        if self.job.sweep:
            self.site.journal.note("sweep_finished", table, f"The {self.description} is finished: {rows} deleted")
        else:
            self.site.journal.note("backfill_finished", table, f"The {self.description} is finished: {rows} sent")
        if jobs.is_whole_read(self.job):
            self.site.captures.update(self.capture, lacks_rows=None, is_whole=True)
        self.site.captures.end(self.capture, self.job)


def next_page_rows(rows_max: int, lines: list[bytes]) -> int:
    """As many as should fill most of a page, since one that overflows costs a new connection."""
    if not lines:
        return rows_max
    return max(1, min(8 * rows_max, int(0.7 * PAGE_BYTES_MAX * len(lines) / sum(map(len, lines)))))
