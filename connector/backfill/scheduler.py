"""Runs the jobs that the tables' state holds, and lets what they read join the stream.

A run is only memory: its job is what is stored, and each piece joins in the Kafka transaction that advances the job.
A piece joins between source transactions, in the order of the snapshots, once the stream has all that its own saw.

If we die here: the next start makes a new run of each job. Shown by tests/unit/backfill/test_merging.py and
tests/simulation.
"""

import logging
from collections.abc import Callable

from connector import ports
from connector.backfill.keyed import KeyedBackfill
from connector.backfill.keyless import KeylessBackfill
from connector.backfill.keyless_sweep import KeylessSweep
from connector.backfill.sweep import KeyedSweep
from connector.backfill.task import BackfillTask, Site, TransactionBarrier
from connector.backfill.waiting_changes import WaitingChanges
from connector.backfill.workers import Cancellable, Chunk, Steps
from connector.errors import BadCondition, Fatal
from connector.model.reads import JobProgress
from connector.model.records import Record
from connector.model.wal import TransactionInfo
from connector.state.commands import Command
from connector.state.tables import Job
from connector.state.topics import InternalTopics
from connector.tables.captures import Capture
from connector.tables.encoders import TableEncoder
from connector.tables.jobs import BACKFILL, SWEEP

log = logging.getLogger(__name__)

WATERMARK_S = TICK_S = 0.25


class BackfillScheduler:
    def __init__(
        self,
        site: Site,
        inbox: ports.CommandConsumer,
        topics: InternalTopics,
        show: Callable[[list[JobProgress]], None],
    ) -> None:
        self._site = site
        self._inbox = inbox
        self._topics = topics
        self._show = show
        self._ticked_at = float("-inf")
        self._last_commit = 0  # the Kafka transaction that ends the last job
        self._watermarks: Cancellable | None = None
        self._sweeps: dict[int, str] = {}  # those that may run: their topics, by their serials
        self._sweep: int | None = None  # the one that does
        self._waiting: dict[str, WaitingChanges] = {}  # by topic, which is then in `runs` too
        self.runs: dict[str, list[BackfillTask]] = {}  # by topic; the same dict for good

    @property
    def pending(self) -> int:
        return sum(len(self._jobs(topic)) for topic in self._site.captures.active)

    @property
    def is_done(self) -> bool:
        return not (self.runs or self.pending)

    @property
    def withheld_since(self) -> TransactionInfo | None:
        """It may be asked from another thread."""
        stamps = filter(None, (waiting.since for waiting in list(self._waiting.values())))
        return min(stamps, key=lambda transaction: transaction.commit_lsn, default=None)

    def admit(
        self, encoder: TableEncoder, transaction: TransactionInfo, records: list[Record], *, is_insert: bool
    ) -> bool:
        """Shows a streamed change to the runs of its table. False if it now waits."""
        for run in self.runs.get(encoder.topic, ()):
            run.admit(encoder, transaction.xid or 0, records)
        if backfill := self._keyless_backfill(encoder.topic):
            return not backfill.keeps_back(transaction, records, is_insert=is_insert)
        if waiting := self._waiting.get(encoder.topic):
            waiting.add(transaction, records, is_insert=is_insert)
        return not waiting

    def discard_reads(self, topic: str) -> list[int]:
        """Returns the serials of running sweeps. Those go on, or a table that is often truncated would see none end."""
        for run in self.runs.get(topic, ()):
            if not run.job.sweep:
                run.cancel()
        return [run.job.serial for run in self.runs.get(topic, ()) if run.job.sweep]

    @property
    def has_chunk_ready(self) -> bool:
        chunk = self._site.worker.head
        is_ready = (chunk and self._is_ready(chunk)) or self._releasable()
        return bool(is_ready and not self._site.tracker.in_transaction)

    def advance(self, now: float) -> None:
        """Call between two source transactions. It adds about one batch to the outbox, at most."""
        site = self._site
        if ticks := now - self._ticked_at >= TICK_S:
            self._ticked_at = now
            self._take_commands()
        self._match_jobs()
        while (chunk := site.worker.head) and not site.batcher.full:
            if chunk.low_watermark and not chunk.task.cancelled:
                site.window.advance(chunk.low_watermark)
            if not self._is_ready(chunk):
                break
            site.worker.take()
            self._join(chunk)
            self._match_jobs()
        self._release()
        if site.batcher.full:
            site.batcher.make_room(now)
        if self._last_commit and site.writer.commits >= self._last_commit:
            self._last_commit = 0
            if not self.runs:
                log.info("No backfill or sweep is left")
        if ticks:
            self._show([run.report() for runs in self.runs.values() for run in runs])

    def close(self) -> None:
        for runs in self.runs.values():
            for run in runs:
                run.close()
        for waiting in self._waiting.values():
            waiting.close()
        self._show([])

    def _keyless_backfill(self, topic: str) -> KeylessBackfill | None:
        return next((run for run in self.runs.get(topic, ()) if isinstance(run, KeylessBackfill)), None)

    def _releasable(self) -> list[str]:
        """The topics whose changes need wait no longer."""
        backfills = {topic: self._keyless_backfill(topic) for topic, each in self._waiting.items() if each.since}
        return [topic for topic, run in backfills.items() if not run or (run.may_release and not run.cancelled)]

    def _release(self) -> None:
        site = self._site
        for topic in self._releasable():
            if site.batcher.full:
                break
            if backfill := self._keyless_backfill(topic):
                backfill.release()
            else:
                site.batcher.add([record for _, record in self._waiting[topic].take()])
                site.captures.with_changed_jobs[topic] = None
        self._match_jobs()

    def _is_ready(self, chunk: Chunk) -> bool:
        return chunk.task.cancelled or not chunk.snapshot or self._site.tracker.confirm_lsn >= chunk.snapshot.high_lsn

    def _join(self, chunk: Chunk) -> None:
        try:
            if not chunk.task.cancelled:
                chunk.join()
        except BadCondition as error:
            run = chunk.task
            assert isinstance(run, BackfillTask)
            self._site.journal.note(
                "backfill_failed", run.capture.state.table, f"The {run.description} is given up: {error}"
            )
            self._site.captures.end(run.capture, run.job)
            if run.job.keys:  # those rows are still wanted, and a read of all rows needs no keys
                self._site.captures.plan_jobs(run.capture, BACKFILL, SWEEP)

    def _take_commands(self) -> None:
        site = self._site
        for key, content in self._inbox.take().items():
            try:
                command = Command.parse(content, self._topics.commands)
            except Fatal as error:
                log.warning("A request is left alone: %s", error.problem)
                continue
            capture = site.captures.active.get(command.topic)
            if not capture or capture.state.absence:
                site.journal.note(
                    "backfill_failed", None, f"No table goes to {command.topic}, so none can be backfilled"
                )
            elif command.command == "repair":
                self._plan_repair(capture, command)
            else:
                site.captures.plan_jobs(capture, Job(where=command.where, requested=True))
            site.batcher.add([(self._topics.commands, None, key, 0)])

    def _plan_repair(self, capture: Capture, command: Command) -> None:
        site = self._site
        site.journal.note("repair", capture.state.table, f"Repairing {command.topic}: {command.finding}")
        if command.keys != ():
            site.captures.plan_jobs(capture, Job(keys=command.keys or (), requested=True))
        if command.sweep:
            site.captures.plan_jobs(capture, Job(sweep=True, requested=True))

    def _match_jobs(self) -> None:
        """Ends the runs whose jobs are gone, and starts one for each job that may run."""
        site = self._site
        if not (topics := site.captures.with_changed_jobs):
            return
        site.captures.with_changed_jobs = {}
        had_runs, barrier = bool(self.runs), TransactionBarrier(site)
        for topic in topics | self._choose_sweep(topics):
            self._match(topic, barrier)
        if self.runs and not self._watermarks:
            self._watermarks = Cancellable()
            site.worker.add(self._watermarks, self._send_watermarks(self._watermarks))
        elif self._watermarks and not self.runs:
            self._watermarks.cancelled, self._watermarks = True, None
            site.window.reset()
        if had_runs and not self.runs:
            self._last_commit = site.batcher.commits + 1

    def _choose_sweep(self, changed: dict[str, None]) -> dict[str, None]:
        """One runs at a time. It waits for its table's reads, whose rows it would not know of. Returns its topic."""
        self._sweeps = {serial: topic for serial, topic in self._sweeps.items() if topic not in changed}
        for topic in changed:
            waiting = self._waiting.get(topic)
            if all(job.sweep for job in self._jobs(topic)) and not (waiting and waiting.since):
                self._sweeps |= {job.serial: topic for job in self._jobs(topic)}
        if self._sweep not in self._sweeps:
            self._sweep = min(self._sweeps, default=None)
        return {} if self._sweep is None else {self._sweeps[self._sweep]: None}

    def _match(self, topic: str, barrier: TransactionBarrier) -> None:
        site, running = self._site, {run.job.serial: run for run in self.runs.pop(topic, ())}
        for job in self._jobs(topic):
            if job.sweep and job.serial != self._sweep:
                continue
            if (run := running.get(job.serial)) and not run.cancelled:
                del running[job.serial]
            else:
                run = self._new_run(site.captures.active[topic], job, barrier)
                site.worker.add(run, run.steps())
            self.runs.setdefault(topic, []).append(run)
        for run in running.values():
            run.close()
        if running and all(run.barrier is barrier or run.job.sweep for run in self.runs.get(topic, ())):
            site.window.forget(topic)
        if (waiting := self._waiting.get(topic)) and waiting.since:
            self.runs.setdefault(topic, [])
        elif not self._keyless_backfill(topic):
            self._waiting.pop(topic, None)

    def _new_run(self, capture: Capture, job: Job, barrier: TransactionBarrier) -> BackfillTask:
        site = self._site
        if job.sweep:  # it notes changes only from a later moment on, so it needs a later gate
            return (KeyedSweep if capture.state.key else KeylessSweep)(site, capture, job, TransactionBarrier(site))
        if capture.state.key:
            return KeyedBackfill(site, capture, job, barrier)
        waiting = self._waiting.setdefault(capture.state.topic, WaitingChanges(site.settings.spool.directory))
        return KeylessBackfill(site, capture, job, barrier, waiting)

    def _jobs(self, topic: str) -> tuple[Job, ...]:
        capture = self._site.captures.active.get(topic)
        return capture.state.jobs if capture and capture.published else ()

    def _send_watermarks(self, task: Cancellable) -> Steps:
        """Snapshots with no rows, so that touched keys can be forgotten while no chunk comes."""
        site, sent_at = self._site, float("-inf")
        while True:
            if not site.worker.head and (now := site.clock.monotonic()) - sent_at >= WATERMARK_S:
                sent_at = now
                site.worker.put(Chunk(task, lambda: None, low_watermark=site.rows.snapshot()))
            yield False
