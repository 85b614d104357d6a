"""Waits without a limit, logs what for, and ends on a stop."""

import logging
import threading
import time
from collections.abc import Callable

from connector.errors import Stopped
from connector.model.timing import Interval

log = logging.getLogger(__name__)

POLL_S = 0.1
REMINDER_S = 30.0


class Waiter:
    def __init__(self, stop: threading.Event, report: Callable[[str], None] = lambda _: None) -> None:
        """`report` gets what is logged, for the status."""
        self._stop = stop
        self._report = report
        self._reminder = Interval(REMINDER_S)

    def wait_while(self, blocked_by: Callable[[], str | bool | None]) -> None:
        """`blocked_by` describes what is waited for. A plain True is waited for in silence."""
        while what := blocked_by():
            self.still_waiting(what if isinstance(what, str) else None)
            self._stop.wait(POLL_S)

    def still_waiting(self, what: str | None) -> None:
        if self._stop.is_set():
            raise Stopped
        if what and self._reminder.has_passed(time.monotonic()):
            log.info("Waiting for %s", what)
            self._report(what)
