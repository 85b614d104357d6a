"""The status of each table, and which tables a status record or a scrape has room for."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from connector.state.status import TableStatus
from connector.state.tables import Phase
from connector.tables.captures import Capture, Captures
from connector.tables.held_topic import HeldQueue
from connector.tables.holds import Holds
from connector.tables.lifecycle import FLOWING

IN_A_RECORD_MAX = 100
IN_METRICS_MAX = 1000
WAITS_FOR_CHARACTERS_MAX = 300


class TableStatuses(NamedTuple):
    """With thousands of tables, only a few of their statuses are wanted at a time. So each is made when it is."""

    phases: Sequence[Phase] = ()  # those that do not flow come first
    status: Callable[[int], TableStatus] = list[TableStatus]().__getitem__  # by the index there
    held_changes: int = 0
    held_bytes: int = 0


class TableReporter:
    """For the monitor's thread."""

    def __init__(self, captures: Captures, holds: Holds) -> None:
        self._captures = captures
        self._holds = holds
        self._sorted: tuple[object, list[Capture]] = None, []  # with the captures that they were made of

    def statuses(self, now_s: float) -> TableStatuses:
        """Only a table with held changes has its lag yet."""
        if self._sorted[0] is not (active := self._captures.active):
            self._sorted = active, sorted(active.values(), key=lambda capture: str(capture.state.table))
        queues = {capture.state.id: queue for capture, queue in self._holds.tables()}
        ordered = self._sorted[1]
        phases = [capture.state.phase for capture in ordered]
        if not set(phases).issubset(FLOWING):
            ordered = sorted(ordered, key=lambda each: (each.state.phase != "held", each.state.phase in FLOWING))
            phases = [capture.state.phase for capture in ordered]
        return TableStatuses(
            phases,
            lambda at: _status(ordered[at], queues.get(ordered[at].state.id), now_s),
            sum(queue.changes for queue in queues.values()),
            sum(queue.size_bytes for queue in queues.values()),
        )


def _status(capture: Capture, queue: HeldQueue | None, now_s: float) -> TableStatus:
    state, counts = capture.state, capture.counts
    oldest_us = queue.oldest_us if queue and queue.changes else None
    reason = "`walferry resume`" if state.phase == "paused" else state.reason
    return TableStatus(
        table=str(state.table),
        topic=state.topic,
        phase=state.phase,
        rows=counts.by_operation(),
        bytes=counts.size_bytes,
        last_event_ms=counts.last_us and counts.last_us // 1000,
        lag_seconds=None if oldest_us is None else round(max(0.0, now_s - oldest_us / 1e6), 1),
        held_changes=queue.changes if queue else 0,
        held_bytes=queue.size_bytes if queue else 0,
        waits_for=reason and reason[:WAITS_FOR_CHARACTERS_MAX],
    )


class Rotation:
    """Chooses the tables of each status record, so that all have their turn."""

    def __init__(self) -> None:
        self._next = 0

    def take(self, phases: Sequence[Phase]) -> list[int]:
        """Returns their indexes."""
        if len(phases) <= IN_A_RECORD_MAX:
            return list(range(len(phases)))
        always = sum(phase not in FLOWING for phase in phases[: IN_A_RECORD_MAX // 2])
        others = len(phases) - always
        start = self._next % others
        self._next = start + IN_A_RECORD_MAX - always
        return [*range(always), *(always + at % others for at in range(start, self._next))]
