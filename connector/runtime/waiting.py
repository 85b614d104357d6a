"""Waits for as long as it takes, says for what, and gives way to a stop."""

import logging
import threading
import time
from collections.abc import Callable

from connector.errors import Stopped

log = logging.getLogger(__name__)

POLL_S = 0.1
REMINDER_S = 30.0


class Patience:
    def __init__(self, stop: threading.Event, tell: Callable[[str], None] = lambda _: None) -> None:
        self._stop = stop
        self._tell = tell
        self._reminded_at = float("-inf")

    def wait(self, blocked_by: Callable[[], str | bool]) -> None:
        """An obstacle that is just True is not worth a word."""
        while what := blocked_by():
            self.still_waiting(what if isinstance(what, str) else None)
            self._stop.wait(POLL_S)

    def still_waiting(self, what: str | None) -> None:
        if self._stop.is_set():
            raise Stopped
        if what and time.monotonic() - self._reminded_at >= REMINDER_S:
            self._reminded_at = time.monotonic()
            log.info("Waiting for %s", what)
            self._tell(what)
