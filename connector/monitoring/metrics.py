"""What the sessions tell the monitor, which runs on threads of its own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from connector.model.reads import JobProgress
from connector.monitoring.health import Condition, Phase, Pulse
from connector.state.status import State, Stop, TableProblem


class Vitals:
    def __init__(self) -> None:
        self.phase = Phase("starting")  # replaced whole, so that a reader sees one or the other
        self.changed = threading.Event()
        self.jobs: list[JobProgress] = []
        self.last_pulse: Pulse | None = None
        self.warnings: Callable[[], list[str]] = list
        self.table_problems: Callable[[], list[TableProblem]] = list
        self.blocked_writes: list[TableProblem] = []
        self.stop: Stop | None = None
        self.restarts = self.dead_letters = 0
        # Directly: until then it may be a pooler, which other threads must leave alone.
        self.reached_postgres = threading.Event()

    def count_dead_letter(self) -> None:
        self.dead_letters += 1

    def condition(self) -> Condition:
        phase = self.phase
        pulse = phase.pulse() if phase.pulse else self.last_pulse
        tables = [*self.blocked_writes, *self.table_problems()]
        return Condition(phase, pulse, self.jobs, self.warnings(), self.restarts, self.dead_letters, tables, self.stop)

    def enter(self, state: State, reason: str | None = None) -> None:
        self.phase = self.phase._replace(state=state, reason=reason, pulse=None)
        self.changed.set()

    @contextmanager
    def running(self, pulse: Callable[[], Pulse]) -> Iterator[None]:
        began = self.phase = self.phase._replace(state="streaming", reason=None, pulse=pulse)
        self.changed.set()
        try:
            yield
        finally:
            last = self.last_pulse = pulse()
            counts = began.earlier_records + last.records, began.earlier_commits + last.commits
            self.phase = Phase("streaming", None, None, *counts)
