"""A table's shape becomes Avro names, schemas and layouts."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from connector.errors import Fatal
from connector.events.envelopes.native import types
from connector.events.plan import Field, Layout, Treatment
from connector.model.names import TableName
from connector.model.tables import Column, Shape
from connector.model.wal import Stamp

SOURCE: dict[str, Any] = {
    "type": "record",
    "name": "Source",
    "namespace": "walferry",
    "fields": [
        {"name": "db", "type": "string"},
        {"name": "schema", "type": "string"},
        {"name": "table", "type": "string"},
        {"name": "txId", "type": ["null", "long"], "default": None},
        {"name": "ts_us", "type": "long"},
        {"name": "epoch", "type": "long"},
        {"name": "commit_lsn", "type": "long"},
        {"name": "lsn", "type": "long"},
        {"name": "ordinal", "type": "long"},
    ],
}

REMARK: dict[str, Any] = {
    "type": "record",
    "name": "Remark",
    "namespace": "walferry",
    "fields": [
        {"name": "row", "type": "string"},
        {"name": "column", "type": "string"},
        {"name": "kind", "type": "string"},
        {"name": "text", "type": ["null", "string"], "default": None},
    ],
}


def native_source(database: str, table: TableName, stamp: Stamp, lsn: int, ordinal: int) -> dict[str, Any]:
    position = {"epoch": stamp.epoch, "commit_lsn": stamp.commit_lsn, "lsn": lsn, "ordinal": ordinal}
    return {"db": database, **table._asdict(), "txId": stamp.xid, "ts_us": stamp.ts_us, **position}


def avro_name(name: str) -> str:
    def escape(offender: re.Match[str]) -> str:
        units = offender[0].encode("utf-16-be").hex()
        return "".join(f"_u{units[at : at + 4]}" for at in range(0, len(units), 4))

    return re.sub(r"^[0-9]|[^A-Za-z0-9_]", escape, name) or "_"


def value_layout(topic: str, shape: Shape, treatments: Mapping[str, Treatment]) -> Layout:
    fields: dict[str, Field] = {}
    row = []
    for at, column in enumerate(shape.columns):
        treatment = treatments.get(column.name, Treatment())
        if treatment.excluded:
            continue
        name = treatment.rename or avro_name(column.name)
        check_unused(name, column, shape, fields)
        mapping = _mapping(shape, column, treatment)
        fields[name] = Field(at, column.name, name, mapping.codec, json.dumps(mapping.avro))
        properties = {"pg.name": column.name, "pg.type": column.type.declared}
        row.append({**_nullable(name, mapping.avro), **properties})
    envelope = [
        _nullable("before", {"type": "record", "name": "Value", "fields": row}),
        _nullable("after", "Value"),
        {"name": "source", "type": SOURCE},
        {"name": "op", "type": "string"},
        {"name": "ts_ms", "type": "long"},
        {"name": "remarks", "type": {"type": "array", "items": REMARK}, "default": []},
    ]
    return Layout(tuple(fields.values()), _record(topic, "Envelope", envelope))


def check_unused(name: str, column: Column, shape: Shape, fields: Mapping[str, Field]) -> None:
    if name in fields:
        raise Fatal(
            f'The columns "{fields[name].column}" and "{column.name}" of {shape.name} would both be the '
            f"Avro field {name}.",
            f"in the table's entry, add `columns: {{{json.dumps(column.name)}: {{rename: other_name}}}}`.",
        )


def first_key_schema(topic: str, shape: Shape, key: Sequence[str], treatments: Mapping[str, Treatment]) -> str:
    """The schema to freeze. Its id is part of every key, so it says nothing that could change."""
    by_name = {column.name: column for column in shape.columns}
    fields = [
        {
            "name": treatments.get(name, Treatment()).rename or avro_name(name),
            "type": types.key_mapping(by_name[name].type).avro,
        }
        for name in key
    ]
    return _record(topic, "Key", fields)


def key_layout(frozen_schema: str, shape: Shape, key: Sequence[str]) -> Layout:
    """The frozen schema, filled from the columns that `key` names in this shape."""
    fields = []
    for name, frozen in zip(key, json.loads(frozen_schema)["fields"], strict=True):
        at = shape.column_names.index(name)
        fields.append(Field(at, name, frozen["name"], types.key_mapping(shape.columns[at].type).codec))
    return Layout(tuple(fields), frozen_schema)


def _mapping(shape: Shape, column: Column, treatment: Treatment) -> types.Mapping:
    if treatment.mask_secret is not None:
        return types.mask_mapping(treatment.mask_secret)
    if treatment.as_ != "millis":
        return types.TEXT if treatment.as_ else types.value_mapping(column.type)
    if mapping := types.millis_mapping(column.type):
        return mapping
    raise Fatal(
        f'The column "{column.name}" of {shape.name} is {column.type.declared}, and `as: millis` is for timestamps.',
        "remove it.",
    )


def _nullable(name: str, avro: Any) -> dict[str, Any]:
    return {"name": name, "type": ["null", avro], "default": None}


def _record(topic: str, name: str, fields: list[dict[str, Any]]) -> str:
    namespace = ".".join(map(avro_name, topic.split(".")))
    # A registry gives another id to the same schema with other white space.
    return json.dumps({"type": "record", "name": name, "namespace": namespace, "fields": fields}, separators=(",", ":"))
