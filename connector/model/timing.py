"""The two ways to repeat something in time: poll until a deadline, and act now and then within another loop."""

from collections.abc import Iterator
from typing import Protocol


class Clock(Protocol):
    """The `time` module is one."""

    def monotonic(self) -> float: ...
    def time(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


def polls(clock: Clock, timeout_s: float, every_s: float) -> Iterator[None]:
    """Yields at once, and then after each pause. The last time is at or after the deadline."""
    deadline = clock.monotonic() + timeout_s
    while True:
        is_last = clock.monotonic() >= deadline
        yield
        if is_last:
            return
        clock.sleep(every_s)


class Interval:
    def __init__(self, seconds: float, *, first_at: float = float("-inf")) -> None:
        self._seconds = seconds
        self._due_at = first_at

    def has_passed(self, now: float) -> bool:
        """If so, the next interval begins."""
        if now < self._due_at:
            return False
        self._due_at = now + self._seconds
        return True
