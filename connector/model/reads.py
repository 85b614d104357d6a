"""Reads of a table: what is asked for, what comes back, and how far a read is."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Cursor(NamedTuple):
    """A place in a table: the key of the last row read, as PostgreSQL's text."""

    order: str  # names the sort order that the cursor is valid for
    values: tuple[str, ...]


class KeyRange(NamedTuple):
    """The rows after one key, up to and with another. None stands for the table's start or its end."""

    after: Cursor | None = None
    until: Cursor | None = None


class RowQuery(NamedTuple):
    """Some rows of a table, under the publication's row filter."""

    columns: Sequence[str | None]  # None is a placeholder, and is read as NULL
    key: Sequence[str] = ()  # the key's columns
    where: str | None = None
    partition: int | None = None
    keys: Sequence[Sequence[str]] = ()  # only the rows with these keys


class Page(NamedTuple):
    lines: list[bytes]  # in COPY's text format
    cursor: Cursor | None  # where the next page begins; None after the range's last
    cursor_of: Callable[[bytes], Cursor] | None = None  # of any of the lines


class JobProgress(NamedTuple):
    """How far a backfill or a sweep is."""

    description: str
    rows: int
    estimate: int | None  # of the total rows
    rows_per_second: float
    blocked_by: str | None
    table: str = ""

    @property
    def seconds_left(self) -> float | None:
        return (self.estimate - self.rows) / self.rows_per_second if self.estimate and self.rows_per_second else None


class ProgressMeter:
    def __init__(self, description: str) -> None:
        self._description = description
        self._start: tuple[float, int] | None = None  # the time and the rows when measuring began
        self._estimate: int | None = None

    @property
    def has_begun(self) -> bool:
        return self._start is not None

    def begin(self, now: float, rows: int, rows_left: int) -> None:
        self._estimate = rows + rows_left
        self._start = now, rows

    def progress(self, now: float, rows: int) -> JobProgress:
        began_at, first_rows = self._start or (now, rows)
        rate = (rows - first_rows) / (now - began_at) if now > began_at else 0.0
        estimate = None if self._estimate is None else max(self._estimate, rows)
        return JobProgress(self._description, rows, estimate, rate, None)
