"""Builds the native format's Avro names, schemas and record layouts from a table's row type."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from connector.errors import Fatal
from connector.events.envelopes.native import types
from connector.events.plan import ColumnOptions, Field, RecordLayout
from connector.model.names import TableName
from connector.model.tables import Column, RowType
from connector.model.wal import TransactionInfo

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


def native_source(
    database: str, table: TableName, transaction: TransactionInfo, lsn: int, ordinal: int
) -> dict[str, Any]:
    position = {"epoch": transaction.epoch, "commit_lsn": transaction.commit_lsn, "lsn": lsn, "ordinal": ordinal}
    return {"db": database, **table._asdict(), "txId": transaction.xid, "ts_us": transaction.ts_us, **position}


def avro_name(name: str) -> str:
    def escape(offender: re.Match[str]) -> str:
        units = offender[0].encode("utf-16-be").hex()
        return "".join(f"_u{units[at : at + 4]}" for at in range(0, len(units), 4))

    return re.sub(r"^[0-9]|[^A-Za-z0-9_]", escape, name) or "_"


def value_layout(topic: str, row_type: RowType, column_options: Mapping[str, ColumnOptions]) -> RecordLayout:
    fields: dict[str, Field] = {}
    row = []
    for at, column in enumerate(row_type.columns):
        options = column_options.get(column.name, ColumnOptions())
        if options.excluded:
            continue
        name = options.rename or avro_name(column.name)
        check_unused(name, column, row_type, fields)
        mapping = _mapping(row_type, column, options)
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
    return RecordLayout(tuple(fields.values()), _record(topic, "Envelope", envelope))


def check_unused(name: str, column: Column, row_type: RowType, fields: Mapping[str, Field]) -> None:
    if name in fields:
        raise Fatal(
            f'The columns "{fields[name].column}" and "{column.name}" of {row_type.name} would both be the '
            f"Avro field {name}.",
            f"in the table's entry, add `columns: {{{json.dumps(column.name)}: {{rename: other_name}}}}`.",
        )


def first_key_schema(
    topic: str, row_type: RowType, key: Sequence[str], column_options: Mapping[str, ColumnOptions]
) -> str:
    """Returns the key schema to freeze. Its id is part of every key, so it must hold nothing that could change."""
    by_name = {column.name: column for column in row_type.columns}
    fields = [
        {
            "name": column_options.get(name, ColumnOptions()).rename or avro_name(name),
            "type": types.key_mapping(by_name[name].type).avro,
        }
        for name in key
    ]
    return _record(topic, "Key", fields)


def key_layout(frozen_schema: str, row_type: RowType, key: Sequence[str]) -> RecordLayout:
    """Maps the fields of the frozen key schema to the columns that `key` names in this row type."""
    fields = []
    for name, frozen in zip(key, json.loads(frozen_schema)["fields"], strict=True):
        at = row_type.column_names.index(name)
        fields.append(Field(at, name, frozen["name"], types.key_mapping(row_type.columns[at].type).codec))
    return RecordLayout(tuple(fields), frozen_schema)


def _mapping(row_type: RowType, column: Column, options: ColumnOptions) -> types.TypeMapping:
    if options.mask_secret is not None:
        return types.mask_mapping(options.mask_secret)
    if options.as_ != "millis":
        return types.TEXT if options.as_ else types.value_mapping(column.type)
    if mapping := types.millis_mapping(column.type):
        return mapping
    raise Fatal(
        f'The column "{column.name}" of {row_type.name} is {column.type.declared}, and `as: millis` is for timestamps.',
        "remove it.",
    )


def _nullable(name: str, avro: Any) -> dict[str, Any]:
    return {"name": name, "type": ["null", avro], "default": None}


def _record(topic: str, name: str, fields: list[dict[str, Any]]) -> str:
    namespace = ".".join(map(avro_name, topic.split(".")))
    # A registry gives another id to the same schema with other white space.
    return json.dumps({"type": "record", "name": name, "namespace": namespace, "fields": fields}, separators=(",", ":"))
