"""Builds the native format's Avro names, schemas and record layouts from a table's row type."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from connector.errors import TableError
from connector.events.envelopes.fields import avro_name, check_unused, frozen_key_fields, included_columns, key_columns
from connector.events.envelopes.native import types
from connector.events.plan import Codec, ColumnOptions, Field, Kind, RecordLayout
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


def value_layout(topic: str, row_type: RowType, column_options: Mapping[str, ColumnOptions]) -> RecordLayout:
    fields: dict[str, Field] = {}
    row = []
    for at, column, options in included_columns(row_type, column_options):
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


def first_key_schema(
    topic: str, row_type: RowType, key: Sequence[str], column_options: Mapping[str, ColumnOptions]
) -> str:
    """Returns the key schema to freeze. Its id is part of every key, so it must hold nothing that could change."""
    fields = [
        {"name": options.rename or avro_name(column.name), "type": types.key_mapping(column.type).avro}
        for column, options in key_columns(row_type, key, column_options)
    ]
    return _record(topic, "Key", fields)


def key_layout(frozen_schema: str, row_type: RowType, key: Sequence[str]) -> RecordLayout:
    """Maps the fields of the frozen key schema to the columns that `key` names in this row type."""
    fields = []
    for at, column, frozen in frozen_key_fields(frozen_schema, row_type, key):
        fields.append(Field(at, column.name, frozen["name"], types.key_mapping(column.type).codec))
    return RecordLayout(tuple(fields), frozen_schema)


def _mapping(row_type: RowType, column: Column, options: ColumnOptions) -> types.TypeMapping:
    if options.nullified:
        return types.value_mapping(column.type)._replace(codec=Codec(Kind.NULL))
    if options.mask_secret is not None:
        return types.mask_mapping(options.mask_secret)
    if options.as_ != "millis":
        return types.TEXT if options.as_ else types.value_mapping(column.type)
    if mapping := types.millis_mapping(column.type):
        return mapping
    raise TableError(
        f'The column "{column.name}" of {row_type.name} is {column.type.declared}, and `as: millis` is for timestamps.',
        "remove it.",
    )


def _nullable(name: str, avro: Any) -> dict[str, Any]:
    return {"name": name, "type": ["null", avro], "default": None}


def _record(topic: str, name: str, fields: list[dict[str, Any]]) -> str:
    namespace = ".".join(map(avro_name, topic.split(".")))
    # A registry gives another id to the same schema with other white space.
    return json.dumps({"type": "record", "name": name, "namespace": namespace, "fields": fields}, separators=(",", ":"))
