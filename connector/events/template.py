"""A template says where each field of an event gets its value. So an envelope is data, and needs no compiled code."""

import json
from collections.abc import Mapping
from enum import Enum, IntEnum
from typing import Any, NamedTuple

from connector.model.names import TableName
from connector.model.wal import TransactionInfo


class Fact(IntEnum):
    """What is known of an event besides its rows. _native/program.pxi has the same numbers."""

    OP = 0
    XID = 1
    EPOCH = 2
    COMMIT_LSN = 3
    LSN = 4
    ORDINAL = 5
    COMMIT_MS = 6
    COMMIT_US = 7
    COMMIT_NS = 8
    NOW_MS = 9
    NOW_US = 10
    NOW_NS = 11
    STREAMED_LSN = 12  # null for an event that a read of the table has made
    SNAPSHOT = 13
    SEQUENCE = 14
    ORIGIN = 15
    ORIGIN_LSN = 16
    EVENT_ID = 17  # this and the next two are null unless transaction events are on
    TOTAL_ORDER = 18
    TABLE_ORDER = 19
    REMARKS = 20
    SNAPSHOT_OR_NULL = 21
    # Only a transaction's END has these:
    EVENT_COUNT = 22
    TABLE_COUNTS = 23
    DELETED = 24  # of a flat row
    # These are the same for all events of a plan:
    DATABASE = 25
    SCHEMA = 26
    TABLE = 27


class Image(Enum):
    BEFORE = "before"
    AFTER = "after"
    FLAT = "flat"  # `after`, or `before` in a delete. Its columns are the first fields of the struct itself.


class Constant(NamedTuple):
    datum: Any


class Provided(NamedTuple):
    """A struct that is null if the fact is."""

    fact: Fact
    template: "Template"


Template = Mapping[str, "Fact | Image | Constant | Provided | Template"]


class EventPosition(NamedTuple):
    lsn: int
    ordinal: int
    now_ms: int
    earlier_events: int = 0  # how many events the same change has already produced


def table_facts(database: str, table: TableName) -> dict[Fact | Image, Any]:
    return {Fact.DATABASE: database, Fact.SCHEMA: table.schema, Fact.TABLE: table.table}


def event_facts(op: str, transaction: TransactionInfo, position: EventPosition) -> dict[Fact | Image, Any]:
    lsn = position.lsn
    origin, origin_lsn = transaction.origin or (None, None)
    orders = [count + position.earlier_events + 1 for count in transaction.orders or ()]
    sequence = [str(each) if each else None for each in (transaction.previous_lsn, lsn)]
    return {
        Fact.OP: op,
        Fact.DELETED: "true" if op == "d" else "false",
        Fact.XID: transaction.xid,
        Fact.EPOCH: transaction.epoch,
        Fact.COMMIT_LSN: transaction.commit_lsn,
        Fact.LSN: lsn,
        Fact.ORDINAL: position.ordinal,
        Fact.COMMIT_MS: transaction.ts_us // 1000,
        Fact.COMMIT_US: transaction.ts_us,
        Fact.COMMIT_NS: transaction.ts_us * 1000,
        Fact.NOW_MS: position.now_ms,
        Fact.NOW_US: position.now_ms * 1000,
        Fact.NOW_NS: position.now_ms * 1_000_000,
        Fact.STREAMED_LSN: lsn or None,
        Fact.SNAPSHOT: "incremental" if op == "r" else "false",
        Fact.SNAPSHOT_OR_NULL: "incremental" if op == "r" else None,
        Fact.SEQUENCE: json.dumps(sequence, separators=(",", ":")),
        Fact.ORIGIN: origin,
        Fact.ORIGIN_LSN: origin_lsn,
        Fact.EVENT_ID: f"{transaction.xid}:{lsn}" if orders else None,
        Fact.TOTAL_ORDER: orders[0] if orders else None,
        Fact.TABLE_ORDER: orders[1] if orders else None,
    }


def filled(template: Template, values: Mapping[Fact | Image, Any]) -> dict[str, Any]:
    datum: dict[str, Any] = {}
    for name, source in template.items():
        match source:
            case Image.FLAT:
                datum |= values[source]
            case Fact() | Image():
                datum[name] = values[source]
            case Constant():
                datum[name] = source.datum
            case Provided():
                datum[name] = None if values[source.fact] is None else filled(source.template, values)
            case _:
                datum[name] = filled(source, values)
    return datum
