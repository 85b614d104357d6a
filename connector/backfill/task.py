"""What every backfill and sweep has in common while it runs. A job is what is stored, and a task carries it out.

A task's `steps` run in the worker's thread. `observe`, and the methods that it queues with its chunks, run in the
pipeline's.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator
from dataclasses import dataclass
from typing import TypeVar

from connector import ports
from connector.backfill.barrier import TransactionBarrier
from connector.backfill.chunk_merger import ChunkMerger
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.workers import Cancellable, Chunk, Steps
from connector.errors import MalformedMessage, TableBusy, TableDropped, TableError
from connector.model.reads import JobProgress, ProgressMeter, RowQuery
from connector.model.tables import Table
from connector.model.timing import Clock
from connector.model.wal import KeysByXid, Snapshot
from connector.state.tables import Job
from connector.tables import jobs
from connector.tables.captures import Capture, Captures
from connector.tables.encoder_factory import TableEncoder

log = logging.getLogger(__name__)

T = TypeVar("T")

LOCK_RETRY_S = 1.0


@dataclass(eq=False, kw_only=True)
class BackfillTask(Cancellable, ABC):
    capture: Capture
    job: Job
    barrier: TransactionBarrier
    reader: ChunkReader
    merger: ChunkMerger
    captures: Captures
    clock: Clock

    def __post_init__(self) -> None:
        state = self.capture.state
        self.topic = state.topic
        self.destination = state.destination
        self.oid = state.oid
        self.description = jobs.description(self.job, state.table)
        self.is_started = False
        self._meter = ProgressMeter(self.description)
        self._awaited_lock: str | None = None

    @abstractmethod
    def steps(self) -> Steps: ...

    def observe(self, encoder: TableEncoder, keys: KeysByXid) -> None:
        """Sees the keys of the streamed changes of its table."""

    def cancel(self) -> None:
        """If its job still stands, the scheduler starts a new task, which goes on from what is stored."""
        self.cancelled = True

    def close(self) -> None:
        self.cancelled = True

    def progress(self) -> JobProgress:
        progress = self._meter.progress(self.clock.monotonic(), self.job.rows)
        blocked_by = self.barrier.blocked_by or self._awaited_lock
        return progress._replace(blocked_by=blocked_by, table=str(self.capture.state.table))

    # In the worker's thread

    def _read(self, read: Callable[[ports.TableSnapshot], T]) -> Generator[bool, None, T]:
        """One short read. Nothing is yielded after its snapshot, so no later snapshot can overtake it."""
        while True:
            yield from self.reader.wait_for_turn()
            try:
                with self.reader.reading(self.oid) as reading:
                    result = read(reading)
            except (TableBusy, TableDropped) as error:  # the catalog watcher ends the job of a table that is gone
                yield from self._wait_for_lock(error)
            else:
                self._awaited_lock = None
                return result

    def _try_scan(self, scan: Callable[[ports.TableSnapshot], Steps]) -> Generator[bool, None, Exception | None]:
        """One read of all rows. Call only while no other scan runs. Returns what made it give up, if anything did."""
        try:
            with self.reader.scanning(self.oid) as reading:
                self._awaited_lock = None
                yield from scan(reading)
        except (TableBusy, TableDropped) as error:
            return error
        return None

    def _wait_for_lock(self, error: Exception) -> Steps:
        lock = str(error) or "a lock"
        if not self._awaited_lock:
            log.info("The %s waits for %s", self.description, lock)
        self._awaited_lock = lock
        until = self.clock.monotonic() + LOCK_RETRY_S
        while self.clock.monotonic() < until:
            yield False

    def _in_pipeline(self, action: Callable[[], T], after: Snapshot | None = None) -> Generator[bool, None, T]:
        """Waits until the pipeline has called `action`, which it does once it has streamed all that `after` saw."""
        results: list[T] = []
        self.reader.put(Chunk(self, lambda: results.append(action()), after))
        while not results:
            yield False
        return results[0]

    def _wait_for_commit(self, number: int) -> Steps:
        while not self.merger.is_committed(number):
            yield False

    def _row_query(self, table: Table) -> RowQuery:
        row_type, job = table.row_type, self.job
        excluded = {name for name, options in self.capture.column_options(table).items() if options.excluded}
        columns = [None if name in excluded else name for name in row_type.column_names]
        key = [column.name for column in self.capture.key(row_type, table)]
        return RowQuery(columns, key, job.where, job.partition, job.keys)

    def _begin_measuring(self, rows_left: int) -> None:
        self._meter.begin(self.clock.monotonic(), self.job.rows, rows_left)

    # In the pipeline's thread

    def _send_rows(
        self, table: Table, query: RowQuery, lines: list[bytes], read_at: float, skipped_keys: Container[bytes]
    ) -> None:
        if not lines:
            return
        encoder = self.merger.encoder(self.capture, table)
        if any(query.columns[field.at] is None for field in encoder.plan.value.fields):
            self.cancel()  # a column that was excluded for the read no longer is
            return
        try:
            self._count(self.merger.send_rows(encoder, lines, read_at, skipped_keys))
        except MalformedMessage as error:
            raise TableError(f"In the {self.description}: {error.problem}", error.fix) from None

    def _count(self, rows: int) -> None:
        self.job = self.job.model_copy(update={"rows": self.job.rows + rows})
