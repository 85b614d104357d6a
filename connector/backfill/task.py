"""What every backfill and sweep has in common while it runs. A job is what is stored, and a task carries it out.

A task's `steps` run in a worker's thread. `observe`, and the methods that it queues with its chunks, run in the
pipeline's.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from connector import ports
from connector.backfill.barrier import TransactionBarrier
from connector.backfill.chunk_merger import ChunkMerger
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.standby_reader import REPLAY
from connector.backfill.workers import Cancellable, Chunk, Steps
from connector.errors import MalformedMessage, TableBusy, TableDropped, TableError
from connector.events.copy_rows import UnpositionedRows, encode_unpositioned
from connector.events.plan import EncodingPlan
from connector.events.transcoder import Transcoder
from connector.model.reads import JobProgress, ProgressMeter, RowQuery
from connector.model.tables import Table
from connector.model.timing import Clock, Interval
from connector.model.wal import KeysByXid, Snapshot
from connector.state.tables import Job
from connector.tables import jobs
from connector.tables.captures import Capture, Captures
from connector.tables.encoder_factory import TableEncoder

log = logging.getLogger(__name__)

T = TypeVar("T")

LOCK_RETRY_S = 1.0
REPLAY_POLL_S = 0.1


class ReadRows(NamedTuple):
    table: Table
    query: RowQuery
    lines: list[bytes]
    read_at: float
    encoded: UnpositionedRows | None  # None until the pipeline has shown the worker how

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.lines))


@dataclass(eq=False, kw_only=True)
class BackfillTask(Cancellable, ABC):
    capture: Capture
    job: Job
    barrier: TransactionBarrier
    merger: ChunkMerger
    captures: Captures
    clock: Clock

    def __post_init__(self) -> None:
        state = self.capture.state
        self.topic = state.topic
        self.destination = state.destination
        self.oid = state.oid
        self.description = jobs.description(self.job, state.table)
        self.is_parked = False
        self.worker_count = 1
        self._meter = ProgressMeter(self.description)
        self._awaited_lock: str | None = None
        self._waits_for_replay = False
        self._last_encoding: tuple[Table, EncodingPlan] | None = None

    @abstractmethod
    def steps(self, reader: ChunkReader) -> Steps: ...

    @property
    def waits_for_lock(self) -> bool:
        return bool(self._awaited_lock)

    def observe(self, encoder: TableEncoder, keys: KeysByXid) -> None:
        """Sees the keys of the streamed changes of its table."""

    def cancel(self) -> None:
        """If its job still stands, the scheduler starts a new task, which goes on from what is stored."""
        self.cancelled = True

    def close(self) -> None:
        self.cancelled = True

    def progress(self) -> JobProgress:
        progress = self._meter.progress(self.clock.monotonic(), self.job.rows)
        blocked_by = self.barrier.blocked_by or self._awaited_lock or (REPLAY if self._waits_for_replay else None)
        return progress._replace(blocked_by=blocked_by, table=str(self.capture.state.table))

    # In a worker's thread

    def _wait_for_source(self, reader: ChunkReader) -> Steps:
        """Waits at the barrier, and then until a standby shows the transactions that it waited for."""
        passed = yield from self.barrier.wait(reader.primary)
        interval = Interval(REPLAY_POLL_S)
        while not (interval.has_passed(self.clock.monotonic()) and reader.source.has_caught_up(passed)):
            self._waits_for_replay = True
            yield False
        self._waits_for_replay = False

    def _read(self, reader: ChunkReader, read: Callable[[ports.TableSnapshot], T]) -> Generator[bool, None, T]:
        """One short read. Nothing is yielded after its snapshot, so no later snapshot can overtake it."""
        while True:
            yield from reader.wait_for_turn()
            try:
                with reader.reading(self.oid) as reading:
                    result = read(reading)
            except (TableBusy, TableDropped) as error:  # the catalog watcher ends the job of a table that is gone
                yield from self._wait_for_lock(error)
            else:
                self._awaited_lock = None
                return result

    def _try_scan(
        self, reader: ChunkReader, scan: Callable[[ports.TableSnapshot], Steps]
    ) -> Generator[bool, None, Exception | None]:
        """One read of all rows. Call only while no other scan runs. Returns what made it give up, if anything did."""
        try:
            with reader.scanning(self.oid) as reading:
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

    def _in_pipeline(
        self, reader: ChunkReader, action: Callable[[], T], after: Snapshot | None = None
    ) -> Generator[bool, None, T]:
        """Waits until the pipeline has called `action`, which it does once it has streamed all that `after` saw."""
        results: list[T] = []
        reader.put(Chunk(self, lambda: results.append(action()), after))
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

    def _own_transcoder(self, table: Table) -> tuple[EncodingPlan, Transcoder] | None:
        """By the plan of the last chunk that was merged. Only the pipeline can make one, since it registers schemas."""
        last = self._last_encoding
        if not last or (last[0].row_type, last[0].attributes) != (table.row_type, table.attributes):
            return None
        return last[1], Transcoder(last[1])

    def _encoded(
        self,
        by: tuple[EncodingPlan, Transcoder] | None,
        table: Table,
        query: RowQuery,
        lines: list[bytes],
        read_at: float,
    ) -> ReadRows:
        encoded = None
        if by:
            with suppress(MalformedMessage):  # the pipeline meets it again, and reports it
                encoded = encode_unpositioned(*by, lines)
        return ReadRows(table, query, lines, read_at, encoded)

    # In the pipeline's thread

    def _send_rows(self, rows: ReadRows, skipped_keys: Container[bytes] = ()) -> None:
        if not rows.lines:
            return
        encoder = self.merger.encoder(self.capture, rows.table)
        self._last_encoding = None if encoder.outbox else (rows.table, encoder.plan)
        if any(rows.query.columns[field.at] is None for field in encoder.plan.value.fields):
            self.cancel()  # a column that was excluded for the read no longer is
            return
        try:
            self._count(self.merger.send_rows(encoder, rows.lines, rows.encoded, rows.read_at, skipped_keys))
        except MalformedMessage as error:
            raise TableError(f"In the {self.description}: {error.problem}", error.fix) from None

    def _count(self, rows: int) -> None:
        self.job = self.job.model_copy(update={"rows": self.job.rows + rows})
