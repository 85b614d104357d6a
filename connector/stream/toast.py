"""Fetches the TOAST values that an update left unchanged, which PostgreSQL does not send.

The value is read from the table, and only once the change's transaction is visible: before that, the table
would give an older value. The value may be newer than the change. The event's remark says so, and the newer change
follows in the stream. If the row is gone, a later event deletes the key. If the column has changed, or might be a
hidden column under another name, the whole row is backfilled. So the last event of a live key is complete.

Shown by tests/system/stream/test_toast.py.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from connector import pgoutput, ports
from connector.delivery.position import PositionTracker
from connector.errors import BadCondition, TableBusy, TableDropped, TableLocked
from connector.model import key_values
from connector.model.reads import RowQuery
from connector.model.tables import Column, Table
from connector.model.wal import Snapshot
from connector.pgoutput import Row, Toast
from connector.state.tables import Job
from connector.tables.captures import Captures
from connector.tables.encoder_factory import TableEncoder

log = logging.getLogger(__name__)

FETCH_BYTES_MAX = 4 << 20  # of one fetch, plus its last row. Only the latest fetch is kept.
FETCH_ROWS_FIRST = 16
FETCH_ROWS_MAX = 1000
QUIET_TRIES = 3

Key = tuple[str, ...]


@dataclass
class _Fetched:
    encoder: TableEncoder
    snapshot: Snapshot
    places: frozenset[int]  # the indexes in the row of the columns that were asked for
    rows: dict[Key, dict[int, bytes | None]] = field(default_factory=dict)


class ToastFetcher:
    def __init__(self, rows: ports.TableReader, captures: Captures, tracker: PositionTracker) -> None:
        self._tracker = tracker
        self._rows = rows
        self._captures = captures
        self._fetched: _Fetched | None = None
        self._rows_max = FETCH_ROWS_FIRST
        self._durable_lsn = 0
        self._waits = 0  # how often the current row has had to wait

    def forget(self) -> None:
        self._fetched = None

    def fetch(self, encoder: TableEncoder, xid: int, message: bytes, later: Iterable[bytes]) -> dict[int, bytes | None]:
        """The values that the message lacks, by column index. The same query reads ahead for `later` messages.

        Raises TableBusy, with what it waits for, if the values cannot be read yet.
        """
        if not (encoder.plan.key and encoder.may_fetch):
            return {}
        key, places = _missing_values(encoder, message)
        while not (fetched := self._fetched_with(encoder, xid, key, places)):
            self.forget()  # so that two fetches are never in memory at once
            try:
                with self._rows.reading(encoder.row_type.oid) as reading:
                    if reading.snapshot.sees_however_old(xid):
                        ahead = islice((_missing_values(encoder, other) for other in later), self._rows_max - 1)
                        self._fetched = self._read(encoder, reading, [(key, places), *(w for w in ahead if w[1])])
                        continue
                busy = TableBusy("its transaction to become visible, as when a synchronous standby is away")
            except TableDropped:
                self._waits = 0
                return {}
            except TableBusy as lock:
                busy = TableLocked(str(lock) or f"a lock on {encoder.capture.state.table}")
            if self._waits == QUIET_TRIES:
                log.warning("To complete a row of %s, the stream waits for %s", encoder.capture.state.table, busy)
            self._waits += 1
            raise busy
        self._waits = 0
        self._check_durable(fetched.snapshot.high_lsn)
        return fetched.rows[key]

    def _fetched_with(self, encoder: TableEncoder, xid: int, key: Key, places: frozenset[int]) -> _Fetched | None:
        """The last fetch, if it has these values and saw their transaction."""
        last = self._fetched
        if not (last and last.encoder is encoder and last.snapshot.sees_however_old(xid)):
            return None
        return last if places <= last.places and key in last.rows else None

    def _check_durable(self, lsn: int) -> None:
        """Raises TableBusy until the WAL is flushed up to `lsn`, since a crash can undo a commit that is visible."""
        if lsn > self._durable_lsn:
            if not self._rows.is_durable(lsn):
                raise TableBusy("the WAL to be flushed")
            self._durable_lsn = lsn

    def _read(
        self, encoder: TableEncoder, reading: ports.TableSnapshot, wants: list[tuple[Key, frozenset[int]]]
    ) -> _Fetched:
        table = reading.table
        capture = encoder.capture
        self._tracker.fetched(capture.state.id, reading.snapshot.high_lsn)
        keys = list(dict.fromkeys(key for key, _ in wants))
        fetched = _Fetched(encoder, reading.snapshot, frozenset().union(*(places for _, places in wants)))
        places = sorted(fetched.places & _unchanged_columns(encoder, table))
        key_names = _key_names(encoder, table)
        non_null_keys = [key for key in keys if key_values.NULL not in key]
        if non_null_keys and (len(places) < len(fetched.places) or not key_names):
            self._captures.plan_jobs(capture, Job(keys=tuple(non_null_keys), requested=True))
        complete = True
        if non_null_keys and places and key_names:
            names = [*key_names, *(encoder.row_type.columns[at].name for at in places)]
            try:
                complete = self._fill(fetched, reading, RowQuery(names, key_names, keys=non_null_keys), places)
            except BadCondition:
                # No row has such a key, as after an enum's label was renamed. The other keys are tried one by one.
                self._rows_max = 1
                complete = len(keys) == 1
        if complete:
            fetched.rows = {key: {} for key in keys} | fetched.rows
        return fetched

    def _fill(self, fetched: _Fetched, reading: ports.TableSnapshot, row_query: RowQuery, places: list[int]) -> bool:
        """Reads the rows into `fetched`. False if FETCH_BYTES_MAX may have left some unread."""
        batches = reading.everything(row_query, FETCH_BYTES_MAX)
        lines = next(batches)
        size_bytes = sum(map(len, lines))
        complete = size_bytes < FETCH_BYTES_MAX or (len(row_query.keys) == 1 and not any(batches))
        fitting = len(lines) * FETCH_BYTES_MAX * 3 // (4 * size_bytes) if lines else self._rows_max
        self._rows_max = max(1, min(FETCH_ROWS_MAX, 4 * self._rows_max, fitting))
        key_width = len(row_query.key)
        while lines:  # each line is freed as its values are made
            row = pgoutput.copy_row(lines.pop(), len(row_query.columns))
            fetched.rows[_texts(row[:key_width])] = dict(zip(places, row[key_width:], strict=True))
        return complete


def _missing_values(encoder: TableEncoder, message: bytes) -> tuple[Key, frozenset[int]]:
    _, _, new = pgoutput.rows(message, encoder.plan.width)
    assert new is not None
    places = frozenset(field.at for field in encoder.plan.value.read_fields if new[field.at] is Toast.UNCHANGED)
    return key_of(encoder, new), places


def key_of(encoder: TableEncoder, row: Row) -> Key:
    assert encoder.plan.key
    return _texts([row[field.at] for field in encoder.plan.key.fields])


def _texts(values: Row) -> Key:
    return tuple(key_values.to_text(value if isinstance(value, bytes) else None) for value in values)


def _unchanged_columns(encoder: TableEncoder, table: Table) -> set[int]:
    """The indexes of the encoder's columns that the table still has, with the same name, type and column options.

    The stream gives no attnums, and columns can swap names. But columns keep their order, so a column can only have
    moved forward, by at most the number of dropped columns before it.
    """
    then = encoder.row_type
    now = table.row_type
    capture = encoder.capture
    names = set(now.column_names)
    if [name for name in then.column_names if name in names] != [n for n in now.column_names if n in then.column_names]:
        return set()
    column_options = capture.column_options(table)
    hides = any(
        each.hides for known in (capture.wanted, encoder.column_options, column_options) for each in known.values()
    )
    # Column options follow attnums only in the captured table, and not in the other side of a swap.
    undisturbed = table.oid == capture.state.oid and now.column_names[: len(then.columns)] == then.column_names
    dropped_before = {each.name: each.number - place for place, each in enumerate(table.attributes, start=1)}
    places_now = {(column.name, column.type): at for at, column in enumerate(now.columns)}

    def is_the_same(at: int, column: Column) -> bool:
        at_now = places_now.get((column.name, column.type))
        if at_now is None or column_options.get(column.name) != encoder.column_options.get(column.name):
            return False
        if dropped_before[column.name] and hides:
            return undisturbed  # otherwise a hidden column may have taken the name and the place of a dropped one
        return 0 <= at - at_now <= dropped_before[column.name]

    return {at for at, column in enumerate(then.columns) if is_the_same(at, column)}


def _key_names(encoder: TableEncoder, table: Table) -> list[str]:
    """What the key's columns are called now. Empty if the table has lost that key."""
    assert encoder.plan.key
    names = [field.column for field in encoder.plan.key.fields]
    if table.oid == encoder.capture.state.oid:
        names = [table.streamed_names.get(column.number, "") for column in encoder.capture.state.key_columns]
    return names if table.key_indexes(names) and set(names) <= set(table.row_type.column_names) else []
