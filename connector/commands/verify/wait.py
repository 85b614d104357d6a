"""Waits for the connector, for a limited time, and raises Inconclusive with the reason if it gives up."""

import logging
import math
import time
from collections.abc import Callable, Iterator

from connector import ports
from connector.kafka.state_store import StateStore
from connector.model.timing import Interval, polls
from connector.postgres.server import ServerQueries
from connector.tables import jobs
from connector.tables.discovered import DiscoveredTable, Purpose
from connector.tables.discovery import Discoverer
from connector.tables.selection import TableMatch

log = logging.getLogger(__name__)

POLL_S = 0.2
ABSENT_S = 3.0  # a connector that is only restarting is back sooner than this
QUIET_S = 2.0


class Inconclusive(Exception):
    """The table cannot be verified now. The message says why."""


class ConnectorWaiter:
    def __init__(
        self,
        slot_name: str,
        server: ServerQueries,
        publication: ports.PublicationReader,
        store: StateStore,
        discoverer: Discoverer,
        wait_s: float,
    ) -> None:
        self._slot_name = slot_name
        self._server = server
        self._publication = publication
        self._store = store
        self._discoverer = discoverer
        self._wait_s = wait_s
        self._lag_wait_s = wait_s
        self._absent_since: float | None = None
        self._digest: object = None
        self._tables: dict[str, DiscoveredTable] = {}  # by destination
        self.states = store.states(to_log_end=False)

    @property
    def is_running(self) -> bool:
        slot = self._server.slot(self._slot_name)
        return bool(slot and slot.active_pid)

    def wait_idle(self, destination: str, *, anew: bool) -> DiscoveredTable:
        """Waits until the connector knows the table as it is, and has no backfill or sweep of it left."""
        if anew or self._pending_work(destination):
            self.until(lambda: self._pending_work_now(destination))
        return self._tables[destination]

    def catch_up(self, destination: str) -> None:
        """Waits until the topic has all that has happened to its table by now."""
        lsn = self._server.present_lsn(hasten=True)
        now_ms = time.time() * 1000

        def lag() -> str | None:
            checkpoint = self._store.checkpoint(to_log_end=False)
            # While only other tables are written, the status shows the delivered LSN sooner than the checkpoint.
            reported = [status.delivered_lsn or 0 for status in self._store.statuses() if status.ts_ms >= now_ms]
            behind = lsn - max([checkpoint.confirm_lsn if checkpoint else 0, *reported])
            return f"the connector is {behind:,} bytes of WAL behind" if behind > 0 else None

        try:
            self.until(lag, self._lag_wait_s)
        except Inconclusive:
            self._lag_wait_s = 0  # otherwise each further table would wait as long
            raise
        self.wait_idle(destination, anew=True)

    def uncaptured(self) -> Iterator[tuple[TableMatch, str]]:
        """The tables that the config asks for and that have no topic yet, each with the reason."""
        discovery = self._discoverer.discover(self.states, Purpose.RUNNING)
        for each in (*discovery.tables, *discovery.refused):
            if not (each.state and each.state.captured):
                why = " ".join(problem.problem for problem in discovery.skipped.get(each.match.name, ()))
                yield each.match, f"it is not captured. {why}" if why else "it is not captured yet"

    def until(self, blocked_by: Callable[[], str | None], wait_s: float | None = None) -> None:
        reminder = Interval(math.inf, first_at=time.monotonic() + QUIET_S)
        for _ in polls(time, self._wait_s if wait_s is None else wait_s, POLL_S):
            if not (reason := blocked_by()):
                return
            now = time.monotonic()
            self._absent_since = None if self.is_running else self._absent_since or now
            if self._absent_since and now - self._absent_since >= min(ABSENT_S, self._wait_s):
                raise Inconclusive(f"the connector is not running, and {reason.replace('the connector', 'it')}")
            if reminder.has_passed(now):
                log.info("Waiting, since %s", reason)
        raise Inconclusive(f"{reason}. A longer --wait may help")

    def _pending_work_now(self, destination: str) -> str | None:
        self.states = self._store.states(to_log_end=False)
        return self._pending_work(destination)

    def _pending_work(self, destination: str) -> str | None:
        state = self.states[destination]
        if (digest := self._discoverer.versions(self.states)) != self._digest:
            discovery = self._discoverer.discover(self.states, Purpose.RUNNING)
            self._tables = {each.match.destination: each for each in discovery.tables}
            self._digest = digest
        discovered = self._tables.get(destination)
        table = discovered.table if discovered else None
        if state.phase == "replaying":
            return "its held changes are being replayed"
        if state.hold:
            raise Inconclusive(f"it is {state.phase}, so its topic is behind. `walferry status` says more")
        if not (discovered and table and discovered.mapping and state.captured) or state.absence:
            raise Inconclusive(state.absence or "it cannot be captured as it is now, and `walferry check` says why")
        member = self._publication.member(table.oid)
        now = member and discovered.seen(member, state, 0)
        if now != state.seen or table.oid != state.oid or state.streamed_fields:
            return "the connector has not yet noticed a change to the table"
        return next((f"the {jobs.description(job, state.table)} is not finished" for job in state.jobs), None)
