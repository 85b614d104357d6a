"""The captured tables and their stored state. Each change to that state commits with the stream."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from connector.avro.schema import Treatment
from connector.config import TableSettings
from connector.core import columns, jobs, keys
from connector.core.journal import Journal
from connector.core.outbox import Outbox
from connector.core.progress import Progress
from connector.model import Shape, Table, TableName
from connector.state import Job, JournalEvent, KeyColumn, OwnTopics, TopicState


@dataclass(eq=False)
class Capture:
    """One table on its way to one topic."""

    entry: TableSettings
    wanted: dict[str, Treatment]
    state: TopicState
    table: Table | None  # None once it is dropped
    published: bool  # as the config asks, so that a backfill may begin

    def treatments(self, shape: Shape, table: Table | None) -> dict[str, Treatment]:
        """`table` is the catalog's view of that shape's table, at the same time or later."""
        state = self.state
        seen = {number: column.name for number, column in state.seen.columns.items()} if state.seen else {}
        if shape.oid != state.oid:  # one side of a swap, whose columns have other numbers
            renamed = {
                seen[n]: self.wanted[name] for name, n in state.numbers.items() if n in seen and name in self.wanted
            }
            return columns.treatments_in(shape, renamed | self.wanted, {}, {})
        return columns.treatments_in(shape, self.wanted, state.numbers, table.streamed_names if table else seen)

    def key(self, shape: Shape, table: Table | None) -> tuple[KeyColumn, ...]:
        """The frozen key's columns, as `shape` calls them. Raises if the key has changed."""
        numbers = self.state.numbers if shape.oid == self.state.oid else {}
        return keys.follow_key(self.state, shape, table, columns.chosen_key(self.entry, table, numbers))


class Captures:
    def __init__(
        self, states: Iterable[TopicState], outbox: Outbox, progress: Progress, topics: OwnTopics, journal: Journal
    ) -> None:
        self.states = {state.topic: state for state in states}
        self.active: dict[str, Capture] = {}
        self.with_changed_jobs: dict[str, None] = {}  # topics, in order
        self.activations = 0
        self._outbox = outbox
        self._progress = progress
        self._topics = topics
        self._journal = journal
        self._by_name: dict[TableName, Capture] = {}
        self._by_oid: dict[int, Capture] = {}

    def activate(self, captures: Iterable[Capture]) -> None:
        earlier, self.active = self.active, {capture.state.topic: capture for capture in captures}
        self._by_name = {capture.state.table: capture for capture in self.active.values()}
        self._by_oid = {c.state.oid: c for c in sorted(self.active.values(), key=lambda c: bool(c.table))}
        self.with_changed_jobs |= dict.fromkeys(earlier | self.active)
        self.activations += 1

    def find(self, name: TableName, oid: int) -> Capture | None:
        return self._by_name.get(name) or self._by_oid.get(oid)

    def absences(self) -> list[str]:
        return [capture.state.absence for capture in self.active.values() if capture.state.absence]

    def store(self, state: TopicState) -> None:
        if self.states.get(state.topic) != state:
            self.states[state.topic] = state
            self._progress.state_count = len(self.states)
            self._outbox.add([state.record(self._topics)])

    def update(self, capture: Capture, **changes: Any) -> None:
        capture.state = capture.state.model_copy(update=changes)
        self.store(capture.state)

    def plan(self, capture: Capture, job: Job, spared: Collection[int] = ()) -> None:
        state = capture.state
        reads = not (job.sweep and state.key)
        if reads and not (capture.entry.backfill or job.requested):
            self.say_backfill_is_needed(state)
            return
        planned = jobs.joined(
            state.jobs,
            job.model_copy(update={"serial": self._progress.next_serial()}),
            keyed=bool(state.key),
            spared=spared,
        )
        if not (job.keys and state.jobs):  # those can come by the thousand
            event: JournalEvent = "backfill_planned" if reads else "sweep_planned"
            self._journal.note(event, state.table, f"A {jobs.words(planned[-1], state.table)} is planned")
        self.update(capture, jobs=planned)
        self.with_changed_jobs[capture.state.topic] = None

    def advance(self, capture: Capture, job: Job) -> None:
        self.update(capture, jobs=tuple(job if other.serial == job.serial else other for other in capture.state.jobs))

    def end(self, capture: Capture, job: Job) -> None:
        self.update(capture, jobs=tuple(other for other in capture.state.jobs if other.serial != job.serial))
        self.with_changed_jobs[capture.state.topic] = None

    def say_backfill_is_needed(self, state: TopicState) -> None:
        message = f"{state.topic} may lack rows, and `backfill` is off. To send them: walferry backfill {state.table}"
        self._journal.note("backfill_needed", state.table, message)
