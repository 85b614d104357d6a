"""The captured tables and their stored state. Each change to that state commits with the stream."""

import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from connector.config import TableSettings
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.errors import Fatal
from connector.events.plan import ColumnOptions
from connector.model.names import TableName, counted
from connector.model.records import WantedTopic
from connector.model.tables import RowType, Table
from connector.state.journal import JournalEvent
from connector.state.status import TableProblem, TableProblemKind
from connector.state.stored_tables import StoredTables
from connector.state.tables import CaptureState, Job, KeyColumn
from connector.state.topics import InternalTopics
from connector.tables import columns, jobs, keys, lifecycle, logs, relation_changes
from connector.tables.counts import TableCounts
from connector.tables.jobs import SWEEP


@dataclass(eq=False)
class Capture:
    """A captured table: its config entry, its definition in the catalog, and the stored state of its topic."""

    entry: TableSettings
    wanted: dict[str, ColumnOptions]
    state: CaptureState
    table: Table | None  # None once it is dropped
    published: bool  # it is in the publication as the config asks, so a backfill may begin
    discovered_lsn: int = 0  # `table` was read after every commit below this LSN
    fault: Fatal | None = None  # what the last discovery found against it. While there is one, it stays held.
    counts: TableCounts = field(default_factory=TableCounts)

    @property
    def hides(self) -> bool:
        return any(options.hides for options in self.wanted.values())

    @property
    def wanted_topics(self) -> list[WantedTopic]:
        return logs.wanted_topics(self.entry, self.state)

    def column_options(self, table: Table) -> dict[str, ColumnOptions]:
        """The options by column name, for rows that are read from the table as it is now."""
        return columns.present_options(self.wanted, self._bind(table)) if self.wanted else {}

    def streamed_options(
        self, row_type: RowType, table: Table | None, commit_lsn: int, numbers: Sequence[set[int]] | None = None
    ) -> dict[str, ColumnOptions]:
        """The options by column name, for streamed rows of `row_type`.

        `table` is the catalog's view of their table, from their time or later. It is None if the table was dropped.
        `numbers` are those that each column can have, if they are known already.
        """
        if not self.wanted:
            return {}
        history = self.state.column_history
        of_table = [seen for seen in history if seen.oid == row_type.oid]
        if table:
            earlier = relation_changes.columns_before(self.state, row_type.oid, commit_lsn)
            ever_seen = {number for seen in of_table for number in seen.columns}
            return columns.streamed_options(row_type, self.wanted, self._bind(table), earlier, ever_seen, numbers)
        guesses = [
            columns.options_by_likeness(row_type, self.entry, self.wanted, seen, self.state.key_names)
            for seen in of_table or history
        ]
        by_name = {name: self.wanted[name] for name in row_type.column_names if name in self.wanted}
        return min(guesses, key=lambda guess: sum(each.excluded for each in guess.values()), default=by_name)

    def key(self, row_type: RowType, table: Table | None) -> tuple[KeyColumn, ...]:
        """The frozen key's columns, as `row_type` calls them. Raises if the key has changed."""
        numbers = self.state.numbers if row_type.oid == self.state.oid else {}
        return keys.follow_key(self.state, row_type, table, columns.chosen_key(self.entry, table, numbers))

    def _bind(self, table: Table) -> columns.Binding:
        return columns.bind(self.entry, table, self.state.column_history, self.state.key_names)


class Captures:
    def __init__(
        self,
        stored: StoredTables,
        batcher: Batcher,
        tracker: PositionTracker,
        topics: InternalTopics,
        journal: Journal,
        *,
        on_truncate: str,
        counts: dict[str, TableCounts] | None = None,
    ) -> None:
        """`on_truncate` is the top level's. `counts`, by capture id, outlast the session."""
        self._counts = {} if counts is None else counts
        # These four go by destination.
        self.states = dict(stored.states)
        self.active: dict[str, Capture] = {}
        self._with_changed_jobs: dict[str, None] = {}  # in order
        self.to_rediscover: set[str] = set()  # the catalog watcher must read these tables again
        self.activations = 0
        self.any_hides = False
        self._batcher = batcher
        self._tracker = tracker
        self._topics = topics
        self._journal = journal
        self._on_truncate = on_truncate
        self._by_name: dict[TableName, Capture] = {}
        self._by_oid: dict[int, Capture] = {}
        self._by_id: dict[str, Capture] = {}
        if stored.old_keys:  # all of this commits with the next checkpoint, or none does
            batcher.add([(topics.tables, None, key, 0) for key in stored.old_keys])
            batcher.add([record for state in self.states.values() for record in state.records(topics, None)])

    def activate(self, captures: Iterable[Capture]) -> None:
        earlier = self.active
        self.active = {capture.state.destination: capture for capture in captures}
        self._by_name = {capture.state.table: capture for capture in self.active.values()}
        self._by_oid = {c.state.oid: c for c in sorted(self.active.values(), key=lambda c: bool(c.table))}
        self._by_id = {capture.state.id: capture for capture in self.active.values()}
        self.any_hides = any(capture.hides for capture in self.active.values())
        came_or_went = (each for each in earlier | self.active if earlier.get(each) is not self.active.get(each))
        self._with_changed_jobs |= dict.fromkeys(came_or_went)
        for capture in self.active.values():
            capture.counts = self._counts.setdefault(capture.state.id, capture.counts)
        self.activations += 1

    def find(self, name: TableName, oid: int) -> Capture | None:
        return self._by_name.get(name) or self._by_oid.get(oid)

    def with_oid(self, oid: int) -> Capture | None:
        return self._by_oid.get(oid)

    def with_id(self, capture_id: str) -> Capture | None:
        return self._by_id.get(capture_id)

    @property
    def problems(self) -> Iterator[TableProblem]:
        """Safe to read from any thread."""
        for capture in self.active.values():
            state = capture.state
            if not (state.reason or state.hold or state.lacks_rows or state.hidden_values):
                continue
            if state.absence:
                kind: TableProblemKind = "suspended" if capture.table else "dropped"
                yield TableProblem(table=str(state.table), kind=kind, message=state.absence)
            elif state.lacks_rows:
                yield TableProblem(table=str(state.table), kind="incomplete", message=state.lacks_rows)
            if state.hidden_values:
                yield TableProblem(table=str(state.table), kind="unerased", message=hidden_values_remain(state))

    def store(self, state: CaptureState) -> None:
        stored = self.states.get(state.destination)
        lifecycle.check_transition(stored, state)
        if records := state.records(self._topics, stored):
            self.states[state.destination] = state
            self._tracker.state_count = len(self.states)
            self._batcher.add(records)

    def remove(self, state: CaptureState) -> None:
        """For a table that no longer goes to this topic."""
        self.store(state.model_copy(update={"phase": "removed", "reason": None, "hold": None, "jobs": ()}))

    def update(self, capture: Capture, **changes: Any) -> None:
        state = capture.state.model_copy(update=changes)
        if state.phase in lifecycle.FLOWING:
            state = state.model_copy(update={"phase": lifecycle.flowing_phase(state), "reason": None})
        self.store(state)
        capture.state = self.states[state.destination]  # the stored one, if they are equal

    def plan_jobs(self, capture: Capture, *new: Job, spared: Collection[int] = (), for_logs_too: bool = False) -> None:
        """The one place that decides whether a table may be read again, or swept.

        `for_logs_too` is for a first backfill, and for one that a user has asked for by the table's name.
        """
        state = capture.state
        planned = state.jobs
        if state.absence:  # there is nothing to read, and a table that comes back is read and swept
            return
        for job in jobs.without_covered(new):
            if state.log_reason and (job.sweep or not for_logs_too):
                self._leave_log(capture, job)
                continue
            if not self._allows(capture, job):
                continue
            is_news = not (jobs.is_waiting_already(planned, job) or (job.keys and planned))
            job = job.model_copy(update={"serial": self._tracker.next_serial()})
            before = planned
            planned = jobs.with_job(planned, job, keyed=bool(state.key), spared=spared)
            if is_news and (state.key or not jobs.is_waiting_already(before, planned[-1])):
                event: JournalEvent = "sweep_planned" if planned[-1].sweep else "backfill_planned"
                self._journal.note(event, state.table, f"A {jobs.description(planned[-1], state.table)} is planned")
        if planned != state.jobs:
            self.update(capture, jobs=planned)
            self._with_changed_jobs[state.destination] = None

    def truncated(self, capture: Capture, spared: Collection[int] = ()) -> None:
        """Call when rows may have left the table, by TRUNCATE or with a partition."""
        if not self.ignores_truncate(capture):
            self.plan_jobs(capture, SWEEP, spared=spared)
            return
        deleting = [job for job in capture.state.jobs if job.sweep]
        self.update(capture, keeps_rows=True, jobs=tuple(job for job in capture.state.jobs if job not in deleting))
        if deleting:
            self._with_changed_jobs[capture.state.destination] = None
            self._say_sweep_is_skipped(capture.state)

    def may_be_truncated(self, capture: Capture) -> None:
        """Like `truncated`, for a slight doubt. It does not give up sweeps under `on_truncate: ignore`."""
        if not self.ignores_truncate(capture):
            self.truncated(capture)

    def ignores_truncate(self, capture: Capture) -> bool:
        return bool(self.why_rows_are_kept(capture))

    def why_rows_are_kept(self, capture: Capture) -> str | None:
        return logs.why_rows_are_kept(capture.entry, capture.state, self._on_truncate)

    def reschedule(self, capture: Capture) -> None:
        """Call when a hold begins or ends, or the table was discovered anew, since its jobs depend on that."""
        self._with_changed_jobs[capture.state.destination] = None

    def take_changed_destinations(self) -> dict[str, None]:
        """Those whose jobs have changed since the last call, in order."""
        changed = self._with_changed_jobs
        self._with_changed_jobs = {}
        return changed

    def finish_job(self, capture: Capture, job: Job) -> None:
        table = capture.state.table
        finished = f"The {jobs.description(job, table)} is finished: {counted(job.rows, 'row')}"
        if job.sweep:
            self._journal.note("sweep_finished", table, f"{finished} deleted")
        else:
            self._journal.note("backfill_finished", table, f"{finished} sent")
        if jobs.is_whole_read(job):
            self.update(capture, lacks_rows=None, is_whole=True)
        elif capture.state.is_outbox:
            self.update(capture, lacks_rows=None)
        self.end_job(capture, job)

    def advance_job(self, capture: Capture, job: Job) -> None:
        self.update(capture, jobs=tuple(job if other.serial == job.serial else other for other in capture.state.jobs))

    def end_job(self, capture: Capture, job: Job) -> None:
        self.update(capture, jobs=tuple(other for other in capture.state.jobs if other.serial != job.serial))
        self._with_changed_jobs[capture.state.destination] = None

    def say_backfill_is_needed(self, capture: Capture, reason: str = "`backfill` is off") -> None:
        state = capture.state
        message = f"{state.topic} may lack rows, and {reason}. To send them: walferry backfill {state.table}"
        if state.lacks_rows != message:
            self._journal.note("backfill_needed", state.table, message)
            self.update(capture, lacks_rows=message)

    def say_events_may_be_missing(self, capture: Capture, cause: str) -> None:
        """Of an outbox, which is not read unasked."""
        table = shlex.quote(str(capture.state.table))
        message = (
            f"{cause}. Events of {capture.state.table} may be missing. To send those that it still has: "
            f"walferry backfill {table} --where SQL. To go on without them: walferry backfill {table} --cancel"
        )
        if capture.state.lacks_rows != message:
            self._journal.note("backfill_needed", capture.state.table, message)
            self.update(capture, lacks_rows=message)

    def _leave_log(self, capture: Capture, job: Job) -> None:
        """An outbox's events are not outdated by a migration. Where some may be missing, the caller says so."""
        if not (job.sweep or capture.state.is_outbox):
            self.say_backfill_is_needed(capture, f"it is a log, since {capture.state.log_reason}")

    def _allows(self, capture: Capture, job: Job) -> bool:
        state = capture.state
        keeps_rows = self.ignores_truncate(capture) and state.keeps_rows is not False
        if job.sweep:
            if capture.entry.drops_deletes:
                return False
            if keeps_rows:
                self._say_sweep_is_skipped(state)
            return not keeps_rows
        if job.requested:
            return True
        if not capture.entry.backfill:
            self.say_backfill_is_needed(capture)
            return False
        if keeps_rows and not state.key and state.is_whole:
            self.say_backfill_is_needed(capture, "a backfill would clear those that `on_truncate: ignore` has kept")
            return False
        return True

    def _say_sweep_is_skipped(self, state: CaptureState) -> None:
        message = f"{state.topic} is not swept, since that would delete the rows that `on_truncate: ignore` has kept"
        self._journal.note("sweep_skipped", state.table, message)


def hidden_values_remain(state: CaptureState) -> str:
    names = " and ".join(f'"{name}"' for name in state.hidden_values)
    return (
        f"Earlier events in {state.topic} still have the values of {names}, which the config now hides. "
        f"To remove them: walferry erase {shlex.quote(str(state.table))}"
    )
