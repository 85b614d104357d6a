"""Debezium's envelope and headers: what stands around the rows."""

import base64
import json
from dataclasses import replace
from decimal import Decimal
from typing import Any

from connector.events.pg_text import EXACTLY
from connector.events.plan import EncodingPlan, RecordLayout
from connector.events.schema import DECIMAL, INT64, STRING, Schema, named, optional, struct
from connector.events.template import Constant, Fact, Image, Provided, Template
from connector.model.records import Headers

VERSION = "3.7.1.Final"  # the Debezium release whose format this is
POSTGRESQL = "io.debezium.connector.postgresql."
NEW_KEY = "__debezium.newkey"
OLD_KEY = "__debezium.oldkey"
REMARKS = "walferry.remarks"
OtherKey = tuple[str, bytes | None] | None  # if an update changes the key: a header's name, and the other key
Remark = dict[str, str | None]

_SNAPSHOTS = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"
_SNAPSHOT = replace(named(STRING, "io.debezium.data.Enum", allowed=_SNAPSHOTS), optional=True, default="false")
_LONG = optional(INT64)
_TEXT = optional(STRING)
_SOURCE: dict[str, tuple[Schema, Fact | Constant]] = {
    "version": (STRING, Constant(VERSION)),
    "connector": (STRING, Constant("postgresql")),
    "name": (STRING, Constant("")),
    "ts_ms": (INT64, Fact.COMMIT_MS),
    "snapshot": (_SNAPSHOT, Fact.SNAPSHOT),
    "db": (STRING, Fact.DATABASE),
    "sequence": (_TEXT, Fact.SEQUENCE),
    "ts_us": (_LONG, Fact.COMMIT_US),
    "ts_ns": (_LONG, Fact.COMMIT_NS),
    "schema": (STRING, Fact.SCHEMA),
    "table": (STRING, Fact.TABLE),
    "txId": (_LONG, Fact.XID),
    "lsn": (_LONG, Fact.STREAMED_LSN),
    "xmin": (_LONG, Constant(None)),
    "origin": (_TEXT, Fact.ORIGIN),
    "origin_lsn": (_LONG, Fact.ORIGIN_LSN),
}
SOURCE = struct(f"{POSTGRESQL}Source", {name: schema for name, (schema, _) in _SOURCE.items()}, 1)
BLOCK = optional(struct("event.block", {"id": STRING, "total_order": INT64, "data_collection_order": INT64}, 1))
_BLOCK = {"id": Fact.EVENT_ID, "total_order": Fact.TOTAL_ORDER, "data_collection_order": Fact.TABLE_ORDER}


def envelope(namespace: str, row: dict[str, Schema]) -> Schema:
    image = optional(struct(f"{namespace}.Value", row))
    fields = {"before": image, "after": image, "source": SOURCE, "transaction": BLOCK, "op": STRING}
    return struct(f"{namespace}.Envelope", fields | dict.fromkeys(("ts_ms", "ts_us", "ts_ns"), _LONG), 2)


def template(prefix: str, *, shows_defaults: bool) -> Template:
    """Debezium leaves `snapshot` of a streamed change null, and most converters write its default instead."""
    source = {name: its_source for name, (_, its_source) in _SOURCE.items()}
    source["name"] = Constant(prefix)
    if not shows_defaults:
        source["snapshot"] = Fact.SNAPSHOT_OR_NULL
    return {
        "before": Image.BEFORE,
        "after": Image.AFTER,
        "source": source,
        "transaction": Provided(Fact.EVENT_ID, _BLOCK),
        "op": Fact.OP,
        "ts_ms": Fact.NOW_MS,
        "ts_us": Fact.NOW_US,
        "ts_ns": Fact.NOW_NS,
    }


def headers(plan: EncodingPlan, remarks: list[Remark] | None, other_key: OtherKey) -> Headers:
    """The native envelope has the remarks in itself."""
    added: Headers = []
    if plan.value.debezium and other_key and other_key[1] is not None and plan.key:
        added.append((other_key[0], _key_as_json(plan.key, other_key[1]).encode()))
    added += plan.headers
    if remarks and (plan.value.debezium or plan.value.flat or plan.outbox):
        added.append((REMARKS, compact(remarks).encode()))
    return added


def _key_as_json(layout: RecordLayout, key: bytes) -> str:
    """Writes the key as Kafka Connect's converter for headers does, with decimals as numbers."""
    members = []
    values = layout.decode(key)
    for field in layout.fields:
        name, value, schema = field.name, values[field.name], field.schema
        text = decimal_text(int(schema.parameters["scale"]), value) if schema.name == DECIMAL else compact(value)
        members.append(f"{compact(name)}:{text}")
    return f"{{{','.join(members)}}}"


def decimal_text(scale: int, value: bytes) -> str:
    return f"{Decimal(int.from_bytes(value, signed=True)).scaleb(-scale, EXACTLY):f}"


def compact(value: Any) -> str:
    return json.dumps(
        value, separators=(",", ":"), ensure_ascii=False, default=lambda raw: base64.b64encode(raw).decode()
    )
