"""Builds Debezium's names, schemas and record layouts from a table's row type."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from connector.errors import TableError
from connector.events import metadata
from connector.events.encodings.avro import kafka_connect
from connector.events.encodings.avro.kafka_connect import ConnectType, named, optional, record
from connector.events.envelopes.debezium import types
from connector.events.envelopes.debezium.defaults import schema_default
from connector.events.envelopes.debezium.envelope import around_rows
from connector.events.envelopes.fields import avro_name, check_unused, frozen_key_fields, included_columns, key_columns
from connector.events.plan import (
    Codec,
    ColumnOptions,
    DebeziumEnvelope,
    Field,
    Kind,
    Nulls,
    OptionsByColumn,
    RecordLayout,
    Value,
)
from connector.model.names import TableName
from connector.model.tables import Column, RowType

VERSION = "3.7.1.Final"  # the Debezium release whose format this is
_RUN_ID = str(uuid.uuid4())
_POSTGRESQL = "io.debezium.connector.postgresql."
_COMMON = "io.debezium.connector.common."
_SNAPSHOTS = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"
_LONG = optional("long")
_STRING = optional("string")
_SOURCE = record(
    f"{_POSTGRESQL}Source",
    {
        **dict.fromkeys(("version", "connector", "name"), "string"),
        "ts_ms": "long",
        "snapshot": kafka_connect.field_with_default(
            "snapshot", named("string", "io.debezium.data.Enum", allowed=_SNAPSHOTS), "false", nullable=True
        ),
        "db": "string",
        "sequence": _STRING,
        "ts_us": _LONG,
        "ts_ns": _LONG,
        "schema": "string",
        "table": "string",
        "txId": _LONG,
        "lsn": _LONG,
        "xmin": _LONG,
        "origin": _STRING,
        "origin_lsn": _LONG,
    },
)
_BLOCK = optional(record("event.block", {"id": "string", "total_order": "long", "data_collection_order": "long"}))
_COLLECTION = record("event.collection", {"data_collection": "string", "event_count": "long"})
_TRANSACTION = {
    "status": "string",
    "id": "string",
    "event_count": _LONG,
    "data_collections": optional({"type": "array", "items": optional(_COLLECTION)}),
    "ts_ms": "long",
}
_CONTENT = record(f"{_POSTGRESQL}Message", {"prefix": _STRING, "content": optional("bytes")})
_MESSAGE = {"op": "string", "ts_ms": _LONG, "source": _SOURCE, "transaction": _BLOCK, "message": _CONTENT}


class Debezium:
    shows_constraints = True

    def __init__(self, modes: types.Modes, prefix: str) -> None:
        self._modes = modes
        context = {"connectorLogicalName": prefix, "taskId": "0", "connectorName": "postgresql", "runId": _RUN_ID}
        headers = [(f"__debezium.context.{name}", text.encode()) for name, text in context.items()]
        self._envelope = DebeziumEnvelope(
            (VERSION, "postgresql", prefix), modes.tombstones, headers if modes.extended_headers else []
        )
        self.transaction = metadata.Schemas(
            record(f"{_COMMON}TransactionMetadataKey", {"id": "string"}),
            record(f"{_COMMON}TransactionMetadataValue", _TRANSACTION),
            _transaction,
        )
        self.message = metadata.Schemas(
            record(f"{_POSTGRESQL}MessageKey", {"prefix": _STRING}),
            json.loads(kafka_connect.as_text(record(f"{_POSTGRESQL}MessageValue", _MESSAGE))),
            self._message,
        )

    def value_layout(self, topic: str, row_type: RowType, column_options: OptionsByColumn) -> RecordLayout:
        fields: dict[str, Field] = {}
        row = {}
        left_out = []
        for at, column, options in included_columns(row_type, column_options):
            if not (mapping := self._mapping(column, options)):
                left_out.append(column.name)
                continue
            name = options.rename or self._field_name(column.name)
            check_unused(name, column, row_type, fields)
            default = None if options.hides or options.as_ else schema_default(column, mapping)
            required = column.not_null and mapping.zero is not None
            row[name] = _field(name, mapping, default, nullable=not required)
            nulls = Nulls.NOWHERE if required else Nulls.FIRST if default is None else Nulls.LAST
            filler = (mapping.zero if default is None else default) if required else None
            fields[name] = Field(at, column.name, name, mapping.codec, _stable_type(mapping.avro), nulls, filler)
        namespace = self._namespace(topic)
        value = optional(record(f"{namespace}.Value", row, version=None))
        envelope = {"before": value, "after": value, "source": _SOURCE, "transaction": _BLOCK, "op": "string"}
        envelope |= dict.fromkeys(("ts_ms", "ts_us", "ts_ns"), _LONG)
        schema = kafka_connect.as_text(record(f"{namespace}.Envelope", envelope, version=2))
        return RecordLayout(tuple(fields.values()), schema, self._envelope, tuple(left_out))

    def first_key_schema(
        self, topic: str, row_type: RowType, key: Sequence[str], column_options: OptionsByColumn
    ) -> str:
        fields = {}
        for column, options in key_columns(row_type, key, column_options):
            name = options.rename or self._field_name(column.name)
            mapping = self._key_mapping(column, row_type.name)
            fields[name] = _field(name, mapping, schema_default(column, mapping), nullable=False)
        return kafka_connect.as_text(record(f"{self._namespace(topic)}.Key", fields, version=None))

    def key_layout(self, frozen_schema: str, row_type: RowType, key: Sequence[str]) -> RecordLayout:
        fields = []
        for at, column, frozen in frozen_key_fields(frozen_schema, row_type, key):
            mapping = self._key_mapping(column, row_type.name)
            was = kafka_connect.wire_type(frozen["type"])
            now = kafka_connect.wire_type(mapping.avro)
            if (was, now) == (kafka_connect.wire_type("int"), _WIDE):
                mapping = _NARROWED
            elif was != now and (was, mapping.codec.kind) != (_WIDE, Kind.INT):
                raise TableError(
                    f'The key column "{column.name}" of {row_type.name} would now be written as '
                    f"{_stable_type(mapping.avro)}, and its topic has it as {_stable_type(frozen['type'])}. "
                    "Rows would move to other keys.",
                    "set the modes under `debezium` back, or give the table a new `topic`.",
                )
            fields.append(Field(at, column.name, frozen["name"], mapping.codec))
        return RecordLayout(tuple(fields), frozen_schema)

    def _mapping(self, column: Column, options: ColumnOptions) -> ConnectType | None:
        if options.nullified:
            own = types.mapping(column.type, column.labels, self._modes)
            return own and ConnectType(own.avro, Codec(Kind.NULL), None)
        if options.mask_secret is not None:
            return ConnectType("string", Codec(Kind.MASK, secret=options.mask_secret), "")
        return types.TEXT if options.as_ else types.mapping(column.type, column.labels, self._modes)

    def _key_mapping(self, column: Column, table: TableName) -> ConnectType:
        mapping = self._mapping(column, ColumnOptions())
        if not mapping or column.type.element or (mapping.codec.conversion and not mapping.codec.conversion.text):
            raise TableError(
                f'The key column "{column.name}" of {table} is {column.type.declared}, which this format leaves out or '
                "rounds. Two rows could get one key.",
                "choose another `key`, or `decimal.handling.mode` or `include.unknown.datatypes` under `debezium`.",
            )
        return mapping

    def _field_name(self, name: str) -> str:
        return _adjusted(name, self._modes.field_names.replace("none", "avro"), kept="")

    def _namespace(self, topic: str) -> str:
        return _adjusted(topic, self._modes.schema_names, kept=".")

    def _message(self, event: dict[str, Any]) -> dict[str, Any]:
        where = self._envelope, event["source"]["db"], TableName("", "")
        content = {"prefix": event["prefix"], "content": types.encoded(event["content"], self._modes.binary)}
        return (
            around_rows(*where, "m", event["transaction"], event["lsn"], event["now_ms"])
            | content
            | {"message": content}
        )


def _narrowed(text: str) -> Value:
    number = int(text)
    return Value(number if -(2**31) <= number < 2**31 else None)


# A key that was widened to bigint keeps its bytes, for as long as its values fit.
_NARROWED = kafka_connect.converted("int", _narrowed, 0, str, kind=Kind.INT)
_WIDE = kafka_connect.wire_type("long")


def _transaction(event: dict[str, Any]) -> dict[str, Any]:
    counts = event["event_counts"]  # empty if all of the transaction's changes are held
    collections = [{"data_collection": _unquoted(table), "event_count": n} for table, n in (counts or {}).items()]
    return {
        "status": event["status"],
        "id": f"{event['txId']}:{event['lsn']}",
        "event_count": None if counts is None else sum(counts.values()),
        "data_collections": None if counts is None else collections,
        "ts_ms": event["ts_us"] // 1000,
    }


def _unquoted(table: str) -> str:
    return re.sub(r'"((?:[^"]|"")*)"', lambda it: it[1].replace('""', '"'), table)


def _field(name: str, mapping: ConnectType, default: Any, *, nullable: bool) -> Any:
    if default is not None:
        return kafka_connect.field_with_default(name, mapping.avro, default, nullable=nullable)
    return optional(mapping.avro) if nullable else mapping.avro


def _stable_type(avro: Any) -> str:
    """Returns the type as JSON, without its default and an enum's labels. A new label changes no existing row."""
    ignored = ("allowed", "connect.default")
    return json.dumps(json.loads(json.dumps(avro), object_hook=lambda it: {k: it[k] for k in it if k not in ignored}))


def _adjusted(name: str, mode: str, *, kept: str) -> str:
    if mode == "avro_unicode":
        return re.sub(rf"^[0-9]|[^A-Za-z0-9{kept}]", lambda it: "_u005f" if it[0] == "_" else avro_name(it[0]), name)
    if mode == "avro":
        units = re.sub("[\U00010000-\U0010ffff]", "__", name)  # Java counts in UTF-16
        return re.sub(r"^(?=[0-9])", "_", re.sub(rf"[^A-Za-z0-9_{kept}]", "_", units))
    return name
