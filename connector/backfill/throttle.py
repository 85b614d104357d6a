"""Decides how fast backfills and sweeps go: at most `rows_per_second`, and slower while they harm anyone.

Two delays are watched: that of streamed changes on their way to Kafka, and the source's response time. While either is
well above its usual value, the backfills' share of full speed is halved again and again. Otherwise it grows by steps.

Shown by tests/unit/backfill/test_throttle.py.
"""

import logging
import threading
from collections import deque
from statistics import median

from connector.model.timing import Interval

log = logging.getLogger(__name__)

BURST_S = 0.25  # under `rows_per_second`, this much time's rows may be read at once
ADJUST_S = 0.25
SHARE_MIN = 1 / 16  # also the step by which it grows
LIVE_S = 2.0  # the stream counts as live for so long after a change
COMMIT_BYTES_MAX = 2 << 20
REST_RATIO_MAX = 4  # of a worker's rest to its read
REST_S_MAX = 5.0
TOLERATED_S = 0.02
USUAL_S_MAX = 0.5  # a longer delay is never taken as usual
USUAL_SAMPLES = 2400
LOG_INTERVAL_S = 300.0


class _Delay:
    def __init__(self, recent: int) -> None:
        self._recent: deque[float] = deque(maxlen=recent)
        self._medians: deque[float] = deque(maxlen=USUAL_SAMPLES)
        self._is_new = False

    @property
    def is_known(self) -> bool:
        return bool(self._recent)

    def note(self, delay_s: float) -> None:
        self._recent.append(delay_s)
        self._is_new = True

    def has_risen(self) -> bool:
        """Whether it is over twice the lowest of the last minutes. Each measurement is judged only once."""
        if not self._is_new:
            return False
        self._is_new = False
        self._medians.append(present_s := median(self._recent))
        usual_s = min(USUAL_S_MAX, min(self._medians))
        return present_s > max(2 * usual_s, usual_s + TOLERATED_S)


class Throttle:
    """All workers and the pipeline share it."""

    def __init__(self, rows_per_second: int | None) -> None:
        self._rows_per_second = rows_per_second
        self._lock = threading.Lock()
        self._paced_until = 0.0
        self._lag = _Delay(recent=3)
        self._response = _Delay(recent=5)
        self._adjusted_at = self._streamed_at = float("-inf")
        self._log_interval = Interval(LOG_INTERVAL_S)
        self.share = 1.0

    @property
    def burst_rows(self) -> int | None:
        return int(self._rows_per_second * BURST_S) + 1 if self._rows_per_second else None

    def may_read(self, now: float) -> bool:
        return now >= self._paced_until

    def note_rows(self, now: float, rows: int) -> None:
        if self._rows_per_second:
            with self._lock:
                self._paced_until = max(self._paced_until, now - BURST_S) + rows / self._rows_per_second

    def note_lag(self, now: float, lag_s: float) -> None:
        """For each Kafka transaction with streamed changes, also while no backfill runs."""
        with self._lock:
            if not self._lag.is_known:  # the usual lag shows only while the backfills are slow
                self.share = SHARE_MIN
                self._adjusted_at = now
            self._streamed_at = now
            self._lag.note(lag_s)
            self._adjust(now)

    def rest_s(self, now: float, read_s: float, response_s: float) -> float:
        """How long a worker rests after a read."""
        with self._lock:
            self._response.note(response_s)
            if (cause := self._adjust(now)) and self.share == SHARE_MIN and self._log_interval.has_passed(now):
                log.info("Backfills and sweeps slow down, since %s has risen", cause)
            return min(REST_S_MAX, read_s * min(REST_RATIO_MAX, 1 / self.share - 1))

    def commit_bytes(self, now: float) -> float:
        """How much of the backfills one Kafka transaction may carry. Streamed changes wait for all of it."""
        return self.share * COMMIT_BYTES_MAX if now - self._streamed_at < LIVE_S else float("inf")

    def _adjust(self, now: float) -> str | None:
        """Returns the delay that has risen, if one has."""
        if (passed_s := now - self._adjusted_at) < ADJUST_S:
            return None
        self._adjusted_at = now
        risen = {"the stream's lag": self._lag.has_risen(), "PostgreSQL's response time": self._response.has_risen()}
        if cause := next((name for name, has_risen in risen.items() if has_risen), None):
            self.share = max(SHARE_MIN, self.share / 2)
        else:
            self.share = min(1.0, self.share + SHARE_MIN * min(passed_s, LIVE_S) / ADJUST_S)
        return cause
