"""The native envelope: what stands around the rows."""

from dataclasses import replace
from typing import Any

from connector.events.schema import INT64, STRING, Schema, array, optional, struct
from connector.events.template import EventPosition, Fact, Image, Template, event_facts, filled, table_facts
from connector.model.names import TableName
from connector.model.wal import TransactionInfo

SOURCE_FIELDS = {
    "db": (STRING, Fact.DATABASE),
    "schema": (STRING, Fact.SCHEMA),
    "table": (STRING, Fact.TABLE),
    "txId": (optional(INT64), Fact.XID),
    "ts_us": (INT64, Fact.COMMIT_US),
    "epoch": (INT64, Fact.EPOCH),
    "commit_lsn": (INT64, Fact.COMMIT_LSN),
    "lsn": (INT64, Fact.LSN),
    "ordinal": (INT64, Fact.ORDINAL),
}
SOURCE = struct("walferry.Source", {name: schema for name, (schema, _) in SOURCE_FIELDS.items()})
REMARK = struct("walferry.Remark", {"row": STRING, "column": STRING, "kind": STRING, "text": optional(STRING)})
_SOURCE_TEMPLATE = {name: fact for name, (_, fact) in SOURCE_FIELDS.items()}
TEMPLATE: Template = {
    "before": Image.BEFORE,
    "after": Image.AFTER,
    "source": _SOURCE_TEMPLATE,
    "op": Fact.OP,
    "ts_ms": Fact.NOW_MS,
    "remarks": Fact.REMARKS,
}


def envelope(namespace: str, row: dict[str, Schema]) -> Schema:
    image = optional(struct("Value", row))
    fields = {"before": image, "after": image, "source": SOURCE, "op": STRING, "ts_ms": INT64}
    return struct(f"{namespace}.Envelope", fields | {"remarks": replace(array(REMARK), default=[])})


def message_source(database: str, transaction: TransactionInfo, lsn: int) -> dict[str, Any]:
    facts = table_facts(database, TableName("", "")) | event_facts("m", transaction, EventPosition(lsn, 0, 0))
    return filled(_SOURCE_TEMPLATE, facts)
