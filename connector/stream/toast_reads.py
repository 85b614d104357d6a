"""One read of the TOAST values that some updates lack. It changes no state, so any thread may make it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from connector import pgoutput, ports
from connector.errors import BadCondition
from connector.events.transcoder import Transcoder
from connector.model import key_values
from connector.model.reads import RowQuery
from connector.model.tables import Column, Table
from connector.model.wal import Snapshot
from connector.pgoutput import Row, Toast
from connector.tables.encoder_factory import TableEncoder

FETCH_BYTES_MAX = 4 << 20  # of one fetch, plus its last row
FETCH_ROWS_MAX = 1000

Key = tuple[str, ...]
Values = dict[int, bytes | None]  # by the index in the row


@dataclass
class Fetched:
    encoder: TableEncoder
    snapshot: Snapshot
    next_rows: int  # how many messages the next fetch should be for
    values: dict[bytes, Values] = field(default_factory=dict)  # by message
    size_bytes: int = 0
    keys_to_backfill: tuple[Key, ...] = ()  # the table no longer has their columns as they were
    is_durable: bool = False


def read_values(
    encoder: TableEncoder,
    transcoder: Transcoder,
    reading: ports.TableSnapshot,
    messages: Sequence[bytes],
    rows_max: int,
) -> Fetched:
    """It may leave messages out, but not if there is only one. `rows_max` is how many there could have been.

    `transcoder` has the encoder's plan, and no other thread uses it.
    """
    table = reading.table
    fetched = Fetched(encoder, reading.snapshot, min(FETCH_ROWS_MAX, 4 * rows_max))
    lacking = map(transcoder.lacking, messages)
    wants = {message: (_texts(key), places) for message, (key, places) in zip(messages, lacking, strict=True)}
    keys = list(dict.fromkeys(key for key, places in wants.values() if places and key_values.NULL not in key))
    wanted_places = frozenset().union(*(places for _, places in wants.values()))
    places = sorted(wanted_places & _unchanged_columns(encoder, table))
    key_names = _key_names(encoder, table)
    if len(places) < len(wanted_places) or not key_names:
        fetched.keys_to_backfill = tuple(keys)
    rows: dict[Key, Values] = {}
    complete = True
    if keys and places and key_names:
        names = [*key_names, *(encoder.row_type.columns[at].name for at in places)]
        try:
            rows, complete = _rows(fetched, reading, RowQuery(names, key_names, keys=keys), places)
        except BadCondition:
            # No row has such a key, as after an enum's label was renamed. The other keys are tried one by one.
            fetched.next_rows = 1
            complete = len(keys) == 1
    fetched.values = {
        message: rows.get(key, {}) for message, (key, places) in wants.items() if complete or key in rows or not places
    }
    return fetched


def _rows(
    fetched: Fetched, reading: ports.TableSnapshot, row_query: RowQuery, places: list[int]
) -> tuple[dict[Key, Values], bool]:
    """Also returns False if FETCH_BYTES_MAX may have left some unread."""
    batches = reading.everything(row_query, FETCH_BYTES_MAX)
    lines = next(batches)
    fetched.size_bytes = size_bytes = sum(map(len, lines))
    complete = size_bytes < FETCH_BYTES_MAX or (len(row_query.keys) == 1 and not any(batches))
    if lines:
        fetched.next_rows = max(1, min(fetched.next_rows, len(lines) * FETCH_BYTES_MAX * 3 // (4 * size_bytes)))
    key_width = len(row_query.key)
    rows = {}
    while lines:  # each line is freed as its values are made
        row = pgoutput.copy_row(lines.pop(), len(row_query.columns))
        rows[_texts(row[:key_width])] = dict(zip(places, row[key_width:], strict=True))
    return rows, complete


def key_of(encoder: TableEncoder, row: Row) -> Key:
    assert encoder.plan.key
    return _texts([row[field.at] for field in encoder.plan.key.fields])


def _texts(values: Sequence[bytes | Toast | None]) -> Key:
    return tuple([key_values.to_text(value if isinstance(value, bytes) else None) for value in values])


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
