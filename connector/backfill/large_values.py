"""Completes a row whose update left a large value alone, which PostgreSQL then does not send.

The value is read from the table, and only once the change's transaction is visible: before that, the table
would give an older one. It may be newer, which the event's remark says, and the change that made it so follows.
If the row is gone, a later event deletes the key. If the column is no longer what it was, the row is read again
as a whole. So the last event of a live key is complete.

Shown by tests/system/test_large_values.py.
"""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count, islice

from connector import pgoutput, ports
from connector.captures import Captures
from connector.core.progress import Progress
from connector.errors import Busy, Gone
from connector.model import Selection, Snapshot, Table
from connector.pgoutput import Row, Unsent
from connector.routing import Route
from connector.state import Job

log = logging.getLogger(__name__)

FETCH_BYTES_MAX = 8 << 20
FETCH_ROWS_FIRST, FETCH_ROWS_MAX = 16, 1000
QUIET_TRIES = 3

Key = tuple[str, ...]


@dataclass
class _Fetched:
    route: Route
    snapshot: Snapshot
    places: frozenset[int]  # that were asked for
    rows: dict[Key, dict[int, bytes | None]] = field(default_factory=dict)


class LargeValues:
    def __init__(self, rows: ports.Rows, captures: Captures, progress: Progress) -> None:
        self._progress = progress
        self._rows = rows
        self._captures = captures
        self._fetched: _Fetched | None = None
        self._rows_max = FETCH_ROWS_FIRST
        self._durable_lsn = 0

    def forget(self) -> None:
        self._fetched = None

    def fetch(
        self, route: Route, xid: int, message: bytes, later: Iterable[bytes], pause: Callable[[str], None]
    ) -> dict[int, bytes | None]:
        """The values that the message lacks, by their places. Those of `later` messages are read with them."""
        if not route.plan.key:
            return {}
        key, places = _wants(route, message)
        for tries in count():
            known = self._fetched
            usable = known and known.route is route and known.snapshot.sees(xid) and places <= known.places
            if known and usable and key in known.rows:
                while known.snapshot.high_lsn > self._durable_lsn:  # a crash can undo a commit that is visible
                    if self._rows.is_durable(known.snapshot.high_lsn):
                        self._durable_lsn = known.snapshot.high_lsn
                    else:
                        pause("the WAL to be flushed")
                return known.rows[key]
            try:
                with self._rows.reading(route.shape.oid) as reading:
                    if reading.snapshot.sees(xid):
                        ahead = islice((_wants(route, other) for other in later), self._rows_max - 1)
                        self._fetched = self._read(route, reading, [(key, places), *(w for w in ahead if w[1])])
                        continue
                obstacle = "its transaction to become visible, as when a synchronous standby is away"
            except Gone:
                return {}
            except Busy:
                obstacle = "a lock"
            if tries == QUIET_TRIES:
                log.warning("To complete a row of %s, the stream waits for %s", route.capture.state.table, obstacle)
            pause(obstacle)
        raise AssertionError

    def _read(self, route: Route, reading: ports.Reading, wants: list[tuple[Key, frozenset[int]]]) -> _Fetched:
        table, capture = reading.table, route.capture
        self._progress.fetched(route.topic, reading.snapshot.high_lsn)
        keys = list(dict.fromkeys(key for key, _ in wants))
        fetched = _Fetched(route, reading.snapshot, frozenset().union(*(places for _, places in wants)))
        places = sorted(fetched.places & _as_they_were(route, table))
        key_names = _key_names(route, table)
        if len(places) < len(fetched.places) or not key_names:
            self._captures.plan(capture, Job(keys=tuple(keys), requested=True))
        complete = True
        if places and key_names:
            names = [*key_names, *(route.shape.columns[at].name for at in places)]
            lines = next(batches := reading.everything(Selection(names, key_names, keys=keys), FETCH_BYTES_MAX))
            size_bytes = sum(map(len, lines))
            complete = size_bytes < FETCH_BYTES_MAX or (len(keys) == 1 and not any(batches))
            fitting = len(lines) * FETCH_BYTES_MAX // (2 * size_bytes) if lines else self._rows_max
            self._rows_max = max(1, min(FETCH_ROWS_MAX, 4 * self._rows_max, fitting))
            for line in lines:
                row = pgoutput.copy_row(line, len(names))
                fetched.rows[_texts(row[: len(key_names)])] = dict(zip(places, row[len(key_names) :], strict=True))
        if complete:
            fetched.rows = {key: {} for key in keys} | fetched.rows
        return fetched


def _wants(route: Route, message: bytes) -> tuple[Key, frozenset[int]]:
    _, _, new = pgoutput.rows(message, route.plan.width)
    assert new is not None
    places = frozenset(field.at for field in route.plan.value.fields if new[field.at] is Unsent.UNCHANGED)
    return key_of(route, new), places


def key_of(route: Route, row: Row) -> Key:
    assert route.plan.key
    return _texts([row[field.at] for field in route.plan.key.fields])


def _texts(values: Row) -> Key:
    return tuple(value.decode(errors="replace") if isinstance(value, bytes) else "" for value in values)


def _as_they_were(route: Route, table: Table) -> set[int]:
    """The places in the route's rows whose columns the table still has, by name, type and treatment."""
    then, now = route.shape, table.shape
    types = {column.name: column.type for column in now.columns}
    if [name for name in then.column_names if name in types] != [n for n in now.column_names if n in then.column_names]:
        return set()  # columns keep their order, so some have traded names
    treatments = route.capture.treatments(now, table)
    return {
        at
        for at, column in enumerate(then.columns)
        if types.get(column.name) == column.type and treatments.get(column.name) == route.treatments.get(column.name)
    }


def _key_names(route: Route, table: Table) -> list[str]:
    """What the key's columns are called now. Empty if the table has lost that key."""
    frozen = route.capture.state.key
    assert route.plan.key and frozen
    names = [field.column for field in route.plan.key.fields]
    if table.oid == route.capture.state.oid:
        names = [table.streamed_names.get(column.number, "") for column in frozen.columns]
    indexed = any(index.immediate and set(index.columns) <= set(names) for index in table.indexes)
    return names if indexed and set(names) <= set(table.shape.column_names) else []
