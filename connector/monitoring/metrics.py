"""What the sessions tell the monitor, which runs on threads of its own."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from connector.model.reads import JobProgress
from connector.monitoring.by_table import TableStatuses
from connector.monitoring.health import Phase, PipelineStats, ProcessStats
from connector.state.status import State, Stop, TableProblem
from connector.tables.counts import TableCounts


class HasWarnings(Protocol):
    @property
    def warnings(self) -> Iterable[str]: ...


class HasProblems(Protocol):
    @property
    def problems(self) -> Iterable[TableProblem]: ...


class ProcessMetrics:
    def __init__(self) -> None:
        self.phase = Phase("starting")  # replaced whole, so that another thread never sees half of an update
        self.changed = threading.Event()
        self.jobs: list[JobProgress] = []
        self.blocked_writes: list[TableProblem] = []
        self.stop: Stop | None = None
        self.restarts = 0
        self.config_error: str | None = None
        self.table_counts: dict[str, TableCounts] = {}  # by capture id
        # Until a session has reached the server directly, the DSN may name a pooler, which other threads must avoid.
        self.reached_postgres = threading.Event()
        self._last_stats: PipelineStats | None = None
        self._with_warnings: Sequence[HasWarnings] = ()
        self._with_problems: Sequence[HasProblems] = ()
        self._by_table: Callable[[float], TableStatuses] = lambda _: TableStatuses()

    def follow(
        self,
        with_warnings: Sequence[HasWarnings],
        with_problems: Sequence[HasProblems],
        by_table: Callable[[float], TableStatuses],
    ) -> None:
        """Registers the parts of a session that each status reads. The next session replaces them with its own."""
        self._with_warnings = with_warnings
        self._with_problems = with_problems
        self._by_table = by_table

    def process_stats(self) -> ProcessStats:
        phase = self.phase
        stats = phase.stats() if phase.stats else self._last_stats
        warnings = [warning for part in self._with_warnings for warning in part.warnings]
        tables = [*self.blocked_writes, *(problem for part in self._with_problems for problem in part.problems)]
        # Another instance speaks for the tables while this one stands by.
        by_table = TableStatuses() if phase.state == "standing_by" else self._by_table(time.time())
        return ProcessStats(
            phase, stats, self.jobs, warnings, self.restarts, tables, self.stop, by_table, self.config_error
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
            last = self._last_stats = stats()
            self.phase = Phase(
                "streaming",
                earlier_records=began.earlier_records + last.records,
                earlier_commits=began.earlier_commits + last.commits,
                earlier_dead_letters=began.earlier_dead_letters + last.dead_letters,
            )
