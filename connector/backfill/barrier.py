"""Waits for the end of each transaction that is running when the wait begins.

Such a transaction may have written before its table was published, or have been streamed before its keys were noted,
and still be invisible. A read that did not wait would lack its rows, and so would the stream.
"""

import logging

from connector import ports
from connector.backfill.workers import Steps
from connector.model.timing import Clock, Interval

log = logging.getLogger(__name__)

POLL_S = 0.1
QUIET_S = 1.0  # a shorter wait is not logged
REMINDER_S = 30.0


class TransactionBarrier:
    def __init__(self, server: ports.RunningTransactions, clock: Clock) -> None:
        self._server = server
        self._clock = clock
        self._running: dict[str, str] | None = None
        self._poll_interval = Interval(POLL_S)
        self._reminder = Interval(REMINDER_S, first_at=clock.monotonic() + QUIET_S)
        self.blocked_by: str | None = None

    def poll(self) -> str | None:
        """Describes the oldest of those transactions that still runs. The wait begins with the first call."""
        writers = self._server.writers()
        earlier = writers if self._running is None else self._running
        self._running = {xid: description for xid, description in writers.items() if xid in earlier}
        self.blocked_by = next(iter(self._running.values()), None)
        return self.blocked_by

    def wait(self) -> Steps:
        """For tasks, of which many can share one barrier."""
        while self._running != {}:
            now = self._clock.monotonic()
            if not self._poll_interval.has_passed(now):
                yield False
            elif self.poll() and self._reminder.has_passed(now):
                log.info("Waiting for %s, before tables can be read", self.blocked_by)
