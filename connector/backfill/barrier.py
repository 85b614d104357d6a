"""Waits for the end of each transaction that is running when the wait begins.

Such a transaction may have written before its table was published, or have been streamed before its keys were noted,
and still be invisible. A read that did not wait would lack its rows, and so would the stream.
"""

import logging
import threading
from collections.abc import Generator

from connector import ports
from connector.model.timing import Clock, Interval
from connector.model.wal import Snapshot

log = logging.getLogger(__name__)

POLL_S = 0.1
QUIET_S = 1.0  # a shorter wait is not logged
REMINDER_S = 30.0


class TransactionBarrier:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._running: dict[str, str] | None = None
        self._poll_interval = Interval(POLL_S)
        self._reminder = Interval(REMINDER_S, first_at=clock.monotonic() + QUIET_S)
        self._polling = threading.Lock()
        self._passed: Snapshot | None = None
        self.blocked_by: str | None = None

    def poll(self, server: ports.RunningTransactions) -> str | None:
        """Describes the oldest of those transactions that still runs. The wait begins with the first call."""
        writers = server.writers()
        earlier = writers if self._running is None else self._running
        self._running = {xid: description for xid, description in writers.items() if xid in earlier}
        self.blocked_by = next(iter(self._running.values()), None)
        return self.blocked_by

    def wait(self, server: ports.TableReader) -> Generator[bool, None, Snapshot]:
        """Returns a snapshot that sees those transactions. Many tasks and workers can share one barrier."""
        while not self._passed:
            if self._polling.acquire(blocking=False):
                try:
                    self._poll_if_due(server)
                finally:
                    self._polling.release()
            if not self._passed:
                yield False
        return self._passed

    def _poll_if_due(self, server: ports.TableReader) -> None:
        now = self._clock.monotonic()
        if self._passed or not self._poll_interval.has_passed(now):
            return
        if not self.poll(server):
            self._passed = server.snapshot()
        elif self._reminder.has_passed(now):
            log.info("Waiting for %s, before tables can be read", self.blocked_by)
