"""Runs a task for each job in the tables' state, and merges their chunks into the stream.

A task is only memory: its job is what is stored, and each chunk commits in the Kafka transaction that advances the job.
A chunk is merged between source transactions, in its worker's order, once the stream has all that its snapshot saw.

If we die here: the next start makes a new task for each job.

Shown by tests/unit/backfill/test_merging.py and tests/simulation.
"""

import logging
from collections import deque
from collections.abc import Sequence
from itertools import chain

from connector import ports
from connector.backfill.barrier import TransactionBarrier
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.failures import JobFailures
from connector.backfill.keyless import KeylessBackfill
from connector.backfill.task import BackfillTask
from connector.backfill.task_factory import TaskFactory
from connector.backfill.task_queue import TaskQueue
from connector.backfill.throttle import Throttle
from connector.backfill.waiting_changes import WaitingChanges
from connector.backfill.window import DedupWindow
from connector.backfill.workers import Cancellable, Chunk, Worker
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.errors import BadCondition, TableError
from connector.events.runs import ALL_PASS, ALL_WAIT, Admission, WaitingRows
from connector.model.reads import JobProgress
from connector.model.records import Record
from connector.model.timing import Clock
from connector.model.wal import KeysByXid, TransactionInfo
from connector.pgoutput import INSERT
from connector.state.tables import Job
from connector.tables.captures import Capture, Captures
from connector.tables.encoder_factory import TableEncoder
from connector.tables.jobs import BACKFILL, SWEEP

log = logging.getLogger(__name__)


class BackfillScheduler:
    def __init__(
        self,
        *,
        factory: TaskFactory,
        readers: Sequence[ChunkReader],
        throttle: Throttle,
        window: DedupWindow,
        captures: Captures,
        batcher: Batcher,
        tracker: PositionTracker,
        journal: Journal,
        writer: ports.Writer,
        clock: Clock,
        failures: JobFailures,
    ) -> None:
        self._failures = failures
        self._factory = factory
        self._readers = readers
        self._workers = deque(reader.worker for reader in readers)
        self._queue = TaskQueue(readers)
        self.throttle = throttle
        self._window = window
        self._captures = captures
        self._batcher = batcher
        self._tracker = tracker
        self._journal = journal
        self._writer = writer
        self._clock = clock
        self._outdated: dict[str, None] = {}  # the destinations whose tasks no longer fit their jobs, in order
        self._last_commit = 0  # the number of the commit that ends the last job
        self._watermarks: Cancellable | None = None
        self._merged = 0, 0  # the number of a commit, and the bytes of chunks that it has so far
        self._ready_sweeps: dict[int, str] = {}  # those that may run: their destinations, by their serials
        self._running_sweep: int | None = None
        self._waiting: dict[str, WaitingChanges] = {}  # by destination, which is then in `tasks` too
        self.tasks: dict[str, list[BackfillTask]] = {}  # by destination

    @property
    def pending(self) -> int:
        return sum(len(self._jobs(destination)) for destination in self._captures.active)

    @property
    def is_done(self) -> bool:
        return not (self.pending or any(not self._is_parked(destination) for destination in self.tasks))

    @property
    def oldest_waiting(self) -> TransactionInfo | None:
        """The transaction of the oldest change that waits for its table's backfill. Any thread may ask."""
        transactions = filter(
            None, (each.since for destination, each in list(self._waiting.items()) if not self._is_held(destination))
        )
        return min(transactions, key=lambda transaction: transaction.commit_lsn, default=None)

    @property
    def has_work(self) -> bool:
        """Whether `advance` has something to merge right now."""
        is_ready = any(self._is_ready(worker.next_chunk) for worker in self._workers) or self._releasable()
        return bool(is_ready and not self._tracker.in_transaction)

    def progress(self) -> list[JobProgress]:
        """Of the tasks that have started."""
        return [task.progress() for task in self._queue.running]

    def admit(self, encoder: TableEncoder, transaction: TransactionInfo, records: list[Record], tag: int) -> bool:
        """Shows a streamed change to the tasks of its table. False if the change now waits."""
        destination, xid = encoder.destination, transaction.xid or 0
        if destination not in self.tasks:
            return True
        keys = {xid: encoder.transcoder.row_keys(records)}
        if self.admission(destination).passes(tag, xid):
            self.note_sent(encoder, keys)
            return True
        self._waiting[destination].begin(transaction)
        if backfill := self._keyless_backfill(destination):
            backfill.make_mandatory()
        self.keep_back(WaitingRows(encoder, {xid: records}, keys, are_inserts=tag == INSERT))
        return False

    def admission(self, destination: str) -> Admission:
        """The fast path goes by this too, and then calls `note_sent` or `keep_back`."""
        waiting = self._waiting.get(destination)
        if waiting and waiting.since:
            return ALL_WAIT
        if backfill := self._keyless_backfill(destination):
            return backfill.admission
        return Admission(b"") if waiting else ALL_PASS

    def keep_back(self, rows: WaitingRows) -> None:
        self._waiting[rows.encoder.destination].add(rows.records, are_inserts=rows.are_inserts)
        self._show(rows.encoder, rows.keys)

    def note_sent(self, encoder: TableEncoder, keys: KeysByXid) -> None:
        if backfill := self._keyless_backfill(encoder.destination):
            backfill.note_sent(keys)
        self._show(encoder, keys)

    def _show(self, encoder: TableEncoder, keys: KeysByXid) -> None:
        for task in self.tasks[encoder.destination]:
            task.observe(encoder, keys)
            self._restart_if_cancelled(task)

    def discard_reads(self, destination: str) -> list[int]:
        """Returns the serials of running sweeps. Those go on, or a table that is often truncated would see none end."""
        tasks = self.tasks.get(destination, ())
        for task in tasks:
            if not task.job.sweep:
                task.cancel()
                self._restart_if_cancelled(task)
        return [task.job.serial for task in tasks if task.job.sweep]

    def advance(self) -> None:
        """Call between two source transactions. It stops adding records once the batcher is full."""
        self._outdated |= dict.fromkeys(self._failures.take_due())
        self.update_tasks()
        while not self._batcher.full and (chunk := self._take_chunk()):
            self._merge(chunk)
            self.update_tasks()
        self._release_waiting_changes()
        self.update_tasks()
        self._queue.start_next()
        if self._last_commit and self._writer.commits >= self._last_commit:
            self._last_commit = 0
            if not self.tasks:
                waiting = any(capture.state.jobs for capture in self._captures.active.values())
                log.info(
                    "No backfill or sweep %s",
                    "can go on now. The others wait for a hold to end, or to be tried again" if waiting else "is left",
                )

    def close(self) -> None:
        for tasks in self.tasks.values():
            for task in tasks:
                task.close()
        for waiting in self._waiting.values():
            waiting.close()

    def _take_chunk(self) -> Chunk | None:
        """The workers take turns."""
        for _ in range(len(self._workers)):
            self._workers.rotate()
            worker = self._workers[0]
            if not (chunk := worker.next_chunk):
                continue
            self._note_watermark(worker, chunk)
            if self._is_ready(chunk):
                worker.take()
                self._merged = self._batcher.commits, self._merged_bytes + chunk.size_bytes
                return chunk
        return None

    def _note_watermark(self, worker: Worker, chunk: Chunk) -> None:
        if chunk.low_watermark and not chunk.task.cancelled:
            worker.low_watermark = chunk.low_watermark
            self._window.advance(*(each.low_watermark for each in self._workers))

    @property
    def _merged_bytes(self) -> int:
        """Of the chunks that wait in the batcher."""
        commit, size_bytes = self._merged
        return size_bytes if commit == self._batcher.commits and self._batcher.has_whole_transactions else 0

    def _is_ready(self, chunk: Chunk | None) -> bool:
        if not chunk or chunk.task.cancelled:
            return bool(chunk)
        if chunk.size_bytes and self._merged_bytes >= self.throttle.commit_bytes(self._clock.monotonic()):
            return False
        return not chunk.snapshot or self._tracker.confirm_lsn >= chunk.snapshot.high_lsn

    def _merge(self, chunk: Chunk) -> None:
        task = chunk.task
        if task.cancelled:
            return
        try:
            chunk.merge()
        except BadCondition as error:
            assert isinstance(task, BackfillTask)
            message = f"The {task.description} is given up: {error}"
            self._journal.note("backfill_failed", task.capture.state.table, message)
            self._captures.end_job(task.capture, task.job)
            if task.job.keys:  # those rows are still wanted, and a read of all rows needs no keys
                self._captures.plan_jobs(task.capture, BACKFILL, SWEEP)
        except TableError as error:
            if not isinstance(task, BackfillTask) or self._failures.must_stop(error):
                raise
            self._failures.add(task.capture, task.job.serial, error)
            task.cancel()
        if isinstance(task, BackfillTask):
            self._restart_if_cancelled(task)

    def _keyless_backfill(self, destination: str) -> KeylessBackfill | None:
        return next((task for task in self.tasks.get(destination, ()) if isinstance(task, KeylessBackfill)), None)

    def _releasable(self) -> list[str]:
        """The destinations whose changes need wait no longer."""
        backfills = {
            destination: self._keyless_backfill(destination)
            for destination, each in self._waiting.items()
            if each.since
        }
        return [
            destination
            for destination, task in backfills.items()
            if not task or (task.may_release and not task.cancelled)
        ]

    def _release_waiting_changes(self) -> None:
        for destination in self._releasable():
            if self._batcher.full:
                break
            if backfill := self._keyless_backfill(destination):
                backfill.release()
                self._restart_if_cancelled(backfill)
            else:
                for records, size_bytes in self._waiting[destination].take():
                    self._batcher.add(list(chain.from_iterable(records.values())), size_bytes)
                self._outdated[destination] = None

    def _restart_if_cancelled(self, task: BackfillTask) -> None:
        if task.cancelled:
            self._outdated[task.destination] = None

    def update_tasks(self) -> None:
        """Ends the tasks whose jobs are gone, and starts one for each job that may run."""
        destinations = self._outdated | self._captures.take_changed_destinations()
        if not destinations:
            return
        self._outdated = {}
        had_tasks = bool(self.tasks)
        barrier = self._new_barrier()
        for destination in destinations | self._choose_sweep(destinations):
            self._update_tasks_of(destination, barrier)
        if self.tasks and not self._watermarks:
            self._watermarks = Cancellable()
            for reader in self._readers:
                reader.worker.low_watermark = None
                reader.worker.add(self._watermarks, reader.send_watermarks(self._watermarks))
        elif self._watermarks and not self.tasks:
            self._watermarks.cancelled = True
            self._watermarks = None
            self._window.reset()
        self._queue.start_next()
        if had_tasks and not self.tasks:
            self._last_commit = self._batcher.commits + 1

    def _choose_sweep(self, changed: dict[str, None]) -> dict[str, None]:
        """Returns the destination of the one sweep that runs. A sweep waits for its table's backfills."""
        self._ready_sweeps = {
            serial: destination for serial, destination in self._ready_sweeps.items() if destination not in changed
        }
        for destination in changed:
            waiting = self._waiting.get(destination)
            if all(job.sweep for job in self._jobs(destination)) and not (waiting and waiting.since):
                self._ready_sweeps |= {job.serial: destination for job in self._jobs(destination)}
        if self._running_sweep not in self._ready_sweeps:
            self._running_sweep = min(self._ready_sweeps, default=None)
        return {} if self._running_sweep is None else {self._ready_sweeps[self._running_sweep]: None}

    def _update_tasks_of(self, destination: str, barrier: TransactionBarrier) -> None:
        unwanted = {task.job.serial: task for task in self.tasks.pop(destination, ())}
        is_parked = self._is_parked(destination)
        for job in self._parked_jobs(destination) if is_parked else self._jobs(destination):
            if job.sweep and job.serial != self._running_sweep:
                continue
            task = unwanted.get(job.serial)
            if task and not task.cancelled and task.is_parked == is_parked:
                del unwanted[job.serial]
            else:
                task = self._new_task(self._captures.active[destination], job, barrier)
                task.is_parked = is_parked
                if not is_parked:
                    self._queue.add(task)
            self.tasks.setdefault(destination, []).append(task)
        for task in unwanted.values():
            task.close()
        # Backfills that all begin behind the new barrier need none of the keys that were noted before it.
        if unwanted and all(task.barrier is barrier or task.job.sweep for task in self.tasks.get(destination, ())):
            self._window.forget(destination)
        waiting = self._waiting.get(destination)
        if waiting and waiting.since:
            self.tasks.setdefault(destination, [])
        elif not self._keyless_backfill(destination):
            self._waiting.pop(destination, None)

    def _new_task(self, capture: Capture, job: Job, barrier: TransactionBarrier) -> BackfillTask:
        if job.sweep:  # it notes changes only from a later moment on, so it needs a later barrier
            return self._factory.sweep(capture, job, self._new_barrier())
        if capture.state.key:
            return self._factory.keyed_backfill(capture, job, barrier)
        waiting = self._waiting.setdefault(capture.state.destination, self._factory.waiting_changes())
        return self._factory.keyless_backfill(capture, job, barrier, waiting)

    def _new_barrier(self) -> TransactionBarrier:
        return TransactionBarrier(self._clock)

    def _jobs(self, destination: str) -> tuple[Job, ...]:
        """Those that may run."""
        capture = self._captures.active.get(destination)
        if not capture or not capture.published or capture.state.hold:
            return ()
        return tuple(job for job in capture.state.jobs if not self._failures.is_resting(job))

    def _is_held(self, destination: str) -> bool:
        capture = self._captures.active.get(destination)
        return bool(capture and capture.state.hold)

    def _is_parked(self, destination: str) -> bool:
        """Whether the table has a hold, or has no key and a backfill that has failed."""
        if not (capture := self._captures.active.get(destination)):
            return False
        return bool(capture.state.hold) or any(map(self._failures.is_resting, self._parked_jobs(destination)))

    def _parked_jobs(self, destination: str) -> tuple[Job, ...]:
        """A keyless backfill keeps a task that never starts, to keep back changes of rows that the topic lacks."""
        state = self._captures.active[destination].state
        return () if state.key else tuple(job for job in state.jobs if not job.sweep)
