"""The status of each table, and which tables a status record or a scrape has room for."""

from collections.abc import Sequence

from connector.state.status import TableStatus
from connector.tables.captures import Captures
from connector.tables.holds import Holds
from connector.tables.lifecycle import FLOWING

IN_A_RECORD_MAX = 100
IN_METRICS_MAX = 1000
WAITS_FOR_CHARACTERS_MAX = 300


def table_statuses(captures: Captures, holds: Holds, now_s: float) -> list[TableStatus]:
    """For the monitor's thread. Those that do not flow come first. Only a table with held changes has its lag yet."""
    queues = {capture.state.id: queue for capture, queue in holds.tables()}
    statuses = []
    for capture in captures.active.values():
        state, counts = capture.state, capture.counts
        queue = queues.get(state.id)
        oldest_us = queue.oldest_us if queue and queue.changes else None
        reason = "`walferry resume`" if state.phase == "paused" else state.reason
        status = TableStatus(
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
        statuses.append(status)
    return sorted(statuses, key=lambda each: (each.phase != "held", each.phase in FLOWING, each.table))


class Rotation:
    """Chooses the tables of each status record, so that all have their turn."""

    def __init__(self) -> None:
        self._next = 0

    def take(self, tables: Sequence[TableStatus]) -> tuple[TableStatus, ...]:
        if len(tables) <= IN_A_RECORD_MAX:
            return tuple(tables)
        always = [each for each in tables[: IN_A_RECORD_MAX // 2] if each.phase not in FLOWING]
        others = tables[len(always) :]
        start = self._next % len(others)
        self._next = start + IN_A_RECORD_MAX - len(always)
        return *always, *(others[at % len(others)] for at in range(start, self._next))
