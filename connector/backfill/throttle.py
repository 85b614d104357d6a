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
USUAL_S_MAX = 0.5  # a longer delay is never taken as usual
RECENT_SAMPLES = 5
USUAL_SAMPLES = 2400
LOG_INTERVAL_S = 300.0


class _Share:
    """The share of full speed that one delay allows."""

    def __init__(self, cause: str, tolerated_s: float) -> None:
        self._cause = cause
        self._tolerated_s = tolerated_s
        self._recent: deque[float] = deque(maxlen=RECENT_SAMPLES)
        self._medians: deque[float] = deque(maxlen=USUAL_SAMPLES)
        self._adjust_interval = Interval(ADJUST_S)
        self._log_interval = Interval(LOG_INTERVAL_S)
        self.value = 1.0

    def note(self, now: float, delay_s: float, *, is_reading: bool) -> None:
        """The delay has risen if it is over twice the lowest of the last minutes."""
        self._recent.append(delay_s)
        if not self._adjust_interval.has_passed(now):
            return
        self._medians.append(present_s := median(self._recent))
        if not is_reading:
            return
        usual_s = min(USUAL_S_MAX, min(self._medians))
        if present_s <= max(2 * usual_s, usual_s + self._tolerated_s):
            self.value = min(1.0, self.value + SHARE_MIN)
            return
        if self.value == SHARE_MIN and self._log_interval.has_passed(now):
            log.info("Backfills and sweeps slow down, since %s has risen", self._cause)
        self.value = max(SHARE_MIN, self.value / 2)


class Throttle:
    """All workers and the pipeline share it."""

    def __init__(self, rows_per_second: int | None) -> None:
        self._rows_per_second = rows_per_second
        self._lock = threading.Lock()
        self._paced_until = 0.0
        self._by_lag = _Share("the stream's lag", tolerated_s=0.005)
        self._by_lag.value = SHARE_MIN  # the usual lag shows only while the backfills are slow
        self._by_response = _Share("PostgreSQL's response time", tolerated_s=0.02)
        self._reads_until = self._streamed_at = float("-inf")

    @property
    def burst_rows(self) -> int | None:
        return int(self._rows_per_second * BURST_S) + 1 if self._rows_per_second else None

    def is_stream_live(self, now: float) -> bool:
        return now - self._streamed_at < LIVE_S

    def share(self, now: float) -> float:
        return min(self._by_response.value, self._by_lag.value if self.is_stream_live(now) else 1.0)

    def may_read(self, now: float) -> bool:
        return now >= self._paced_until

    def note_rows(self, now: float, rows: int) -> None:
        if self._rows_per_second:
            with self._lock:
                self._paced_until = max(self._paced_until, now - BURST_S) + rows / self._rows_per_second

    def note_lag(self, now: float, lag_s: float) -> None:
        """For each Kafka transaction with streamed changes, also while no backfill runs."""
        with self._lock:
            self._streamed_at = now
            is_reading = now < self._reads_until
            if not is_reading:  # so that the next backfill begins slowly
                self._by_lag.value = SHARE_MIN
            self._by_lag.note(now, lag_s, is_reading=is_reading)

    def rest_s(self, now: float, read_s: float, response_s: float) -> float:
        """How long a worker rests after a read."""
        with self._lock:
            self._by_response.note(now, response_s, is_reading=True)
            rest_s = min(REST_S_MAX, read_s * min(REST_RATIO_MAX, 1 / self.share(now) - 1))
            self._reads_until = max(self._reads_until, now + rest_s + 2 * read_s + LIVE_S)
            return rest_s

    def commit_bytes(self, now: float) -> float:
        """How much of the backfills one Kafka transaction may carry. Streamed changes wait for all of it."""
        return self.share(now) * COMMIT_BYTES_MAX if self.is_stream_live(now) else float("inf")
