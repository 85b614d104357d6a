"""What the sessions tell the monitor, which runs on threads of its own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from connector.model.reads import JobProgress
from connector.monitoring.health import Phase, PipelineStats, ProcessStats
from connector.state.status import State, Stop, TableProblem


class ProcessMetrics:
    def __init__(self) -> None:
        self.phase = Phase("starting")  # replaced whole, so that a reader sees one or the other
        self.changed = threading.Event()
        self.jobs: list[JobProgress] = []
        self.last_stats: PipelineStats | None = None
        self.warnings: Callable[[], list[str]] = list
        self.table_problems: Callable[[], list[TableProblem]] = list
        self.blocked_writes: list[TableProblem] = []
        self.stop: Stop | None = None
        self.restarts = self.dead_letters = 0
        # Directly: until then it may be a pooler, which other threads must leave alone.
        self.reached_postgres = threading.Event()

    def count_dead_letter(self) -> None:
        self.dead_letters += 1

    def process_stats(self) -> ProcessStats:
        phase = self.phase
        stats = phase.stats() if phase.stats else self.last_stats
        tables = [*self.blocked_writes, *self.table_problems()]
        return ProcessStats(
            phase, stats, self.jobs, self.warnings(), self.restarts, self.dead_letters, tables, self.stop
        )

    def enter(self, state: State, reason: str | None = None) -> None:
        self.phase = self.phase._replace(state=state, reason=reason, stats=None)
        self.changed.set()

    @contextmanager
    def running(self, stats: Callable[[], PipelineStats]) -> Iterator[None]:
        began = self.phase = self.phase._replace(state="streaming", reason=None, stats=stats)
        self.changed.set()
        try:
            yield
        finally:
            last = self.last_stats = stats()
            counts = began.earlier_records + last.records, began.earlier_commits + last.commits
            self.phase = Phase("streaming", None, None, *counts)
