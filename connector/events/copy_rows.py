"""Encodes the lines of a COPY as `r` events: for a backfill, or to compare them with a topic."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from connector.errors import BadRow
from connector.events.plan import EncodingPlan, Field, RecordLayout
from connector.events.transcoder import Transcoder
from connector.model.records import RECORDS_PER_CALL, Record
from connector.model.tables import RowType
from connector.model.wal import TransactionInfo


class ReadPosition(NamedTuple):
    """The stream position that is given to events which come from a read of a table."""

    transaction: TransactionInfo
    ordinal: int
    now_ms: int


NOWHERE = ReadPosition(TransactionInfo(None, 0, 0, 0), 0, 0)  # for events that are only compared


@dataclass
class EncodedRows:
    records: list[Record] = field(default_factory=list)
    size_bytes: int = 0
    bad_rows: list[tuple[bytes, BadRow]] = field(default_factory=list)  # the lines that got no record, and why


def encode_rows(
    transcoder: Transcoder, lines: list[bytes], position: ReadPosition = NOWHERE, skipped_keys: Container[bytes] = ()
) -> EncodedRows:
    encoded = EncodedRows()

    def encode(some: list[bytes]) -> None:
        encoded.size_bytes += transcoder.rows(some, *position, encoded.records, skipped_keys)

    encoded.bad_rows = _encode_in_slices(encode, lines)
    return encoded


def _encode_in_slices(encode: Callable[[list[bytes]], None], lines: list[bytes]) -> list[tuple[bytes, BadRow]]:
    """Returns the bad rows. A call that fails adds no record, so its lines are tried again one by one."""
    bad_rows = []
    for at in range(0, len(lines), RECORDS_PER_CALL):
        some = lines[at : at + RECORDS_PER_CALL]
        try:
            encode(some)
        except BadRow:
            for line in some:
                try:
                    encode([line])
                except BadRow as error:
                    bad_rows.append((line, error.with_traceback(None)))
    return bad_rows


@dataclass
class UnpositionedRows:
    """Events that lack only their position, which is not known until they are merged into the stream."""

    plan: EncodingPlan
    rows: list[Any]  # only a transcoder of that plan can read them
    bad_rows: list[tuple[bytes, BadRow]]  # their keys cannot be written, so none can be among the skipped keys


def encode_unpositioned(plan: EncodingPlan, transcoder: Transcoder, lines: list[bytes]) -> UnpositionedRows:
    rows: list[Any] = []
    bad_rows = _encode_in_slices(lambda some: rows.extend(transcoder.unpositioned_rows(some)), lines)
    return UnpositionedRows(plan, rows, bad_rows)


def with_position(
    transcoder: Transcoder, rows: UnpositionedRows, position: ReadPosition, skipped_keys: Container[bytes]
) -> Iterator[EncodedRows]:
    """What `encode_rows` would have given for their lines, in slices."""
    yield EncodedRows(bad_rows=rows.bad_rows)
    for at in range(0, len(rows.rows), RECORDS_PER_CALL):
        records: list[Record] = []
        size_bytes = transcoder.positioned_rows(rows.rows[at : at + RECORDS_PER_CALL], *position, records, skipped_keys)
        yield EncodedRows(records, size_bytes)


def comparison_plan(
    row_type: RowType,
    value: RecordLayout,
    key: RecordLayout | None = None,
    key_schema_id: int = 0,
    partitions: int = 1,
    partition_by: tuple[Field, ...] = (),
) -> EncodingPlan:
    """A plan for events that are compared and never sent. Only their rows, keys and partitions match real events."""
    return EncodingPlan(
        topic="",
        partitions=partitions,
        database="",
        table=row_type.name,
        width=len(row_type.columns),
        value=value,
        value_schema_id=0,
        key=key,
        key_schema_id=key_schema_id,
        partition_by=partition_by,
    )
