"""Builds Debezium's names, schemas and record layouts from a table's row type."""

import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from connector.errors import TableError
from connector.events import metadata
from connector.events.encodings import Encoding, Encodings
from connector.events.envelopes.debezium import types
from connector.events.envelopes.debezium.connect_type import ConnectType, converted
from connector.events.envelopes.debezium.defaults import schema_default
from connector.events.envelopes.debezium.envelope import BLOCK, POSTGRESQL, SOURCE, envelope, template
from connector.events.envelopes.fields import (
    FieldCache,
    avro_name,
    check_unused,
    frozen_key_fields,
    included_columns,
    key_columns,
    key_schema,
)
from connector.events.plan import (
    PLAIN,
    Codec,
    ColumnOptions,
    DebeziumEnvelope,
    Field,
    Kind,
    OptionsByColumn,
    RecordLayout,
    Shape,
    Value,
)
from connector.events.schema import (
    BYTES,
    CONNECT,
    DECIMAL,
    INT16,
    INT32,
    INT64,
    STRING,
    Schema,
    array,
    meaning,
    optional,
    stored_type,
    struct,
)
from connector.events.template import EventPosition, Fact, Image, event_facts, filled, table_facts
from connector.model.names import TableName
from connector.model.records import Headers
from connector.model.tables import Column, RowType

_RUN_ID = str(uuid.uuid4())
_COMMON = "io.debezium.connector.common."
_COLLECTION = struct("event.collection", {"data_collection": STRING, "event_count": INT64}, 1)
_TRANSACTION = {
    "status": STRING,
    "id": STRING,
    "event_count": optional(INT64),
    "data_collections": optional(array(optional(_COLLECTION))),
    "ts_ms": INT64,
}


class Debezium:
    shows_constraints = True

    def __init__(self, modes: types.Modes, prefix: str, encodings: Encodings, own_encodings: Encodings) -> None:
        self._modes = modes._replace(in_avro=encodings.value.name == "avro")
        self.encodings = encodings
        self.own_encodings = own_encodings
        context = {"connectorLogicalName": prefix, "taskId": "0", "connectorName": "postgresql", "runId": _RUN_ID}
        headers: Headers = [(f"__debezium.context.{name}", text.encode()) for name, text in context.items()]
        self._envelope = DebeziumEnvelope(modes.tombstones, headers if modes.extended_headers else [])
        self._cache = FieldCache()
        self._template = template(prefix, shows_defaults=encodings.value.name != "string")
        self.transaction = metadata.Schemas(
            struct(f"{_COMMON}TransactionMetadataKey", {"id": STRING}, 1),
            struct(f"{_COMMON}TransactionMetadataValue", _TRANSACTION, 1),
            _transaction,
            {
                "id": Fact.EVENT_ID,
                "event_count": Fact.EVENT_COUNT,
                "data_collections": Fact.TABLE_COUNTS,
                "ts_ms": Fact.COMMIT_MS,
            },
        )
        self.heartbeat = metadata.Schemas(
            struct(f"{_COMMON}ServerNameKey", {"serverName": STRING}, 1),
            struct(f"{_COMMON}Heartbeat", {"ts_ms": INT64}, 1),
            lambda event: event | {"serverName": prefix},
        )
        self._content = BYTES if modes.binary == "bytes" or self._modes.in_avro else STRING
        content = struct(f"{POSTGRESQL}Message", {"prefix": optional(STRING), "content": optional(self._content)}, 1)
        message = {"op": STRING, "ts_ms": optional(INT64), "source": SOURCE, "transaction": BLOCK, "message": content}
        self.message = metadata.Schemas(
            struct(f"{POSTGRESQL}MessageKey", {"prefix": optional(STRING)}, 1),
            struct(f"{POSTGRESQL}MessageValue", message, 1),
            self._message,
        )

    def value_layout(self, topic: str, row_type: RowType, column_options: OptionsByColumn) -> RecordLayout:
        encoding = self.encodings.value
        fields = self.fields(encoding, row_type, column_options)
        carried = {field.column for field in fields}
        left_out = [each.name for _, each, _ in included_columns(row_type, column_options) if each.name not in carried]
        schema = envelope(self.namespace(topic), {field.name: field.schema for field in fields})
        text = encoding.describe(schema)
        return RecordLayout(tuple(fields), schema, text, encoding, self._template, self._envelope, tuple(left_out))

    def fields(self, encoding: Encoding, row_type: RowType, column_options: OptionsByColumn) -> list[Field]:
        fields: dict[str, Field] = {}
        for at, column, options in included_columns(row_type, column_options):
            make = partial(self._field, encoding, at, column, options)
            if field := self._cache.get(encoding, at, column, options, make):
                check_unused(field.name, column, row_type, fields)
                fields[field.name] = field
        return list(fields.values())

    def _field(self, encoding: Encoding, at: int, column: Column, options: ColumnOptions) -> Field | None:
        if not (mapping := self._mapping(column, options)):
            return None
        name = options.rename or self._field_name(encoding, column.name)
        default = None if options.hides or options.as_ else schema_default(column, mapping)
        is_required = column.not_null and mapping.zero is not None
        schema = replace(mapping.schema, optional=not is_required, default=default)
        filler = (mapping.zero if default is None else default) if is_required else None
        return Field(at, column.name, name, mapping.codec, schema, filler)

    def first_key_schema(
        self, topic: str, row_type: RowType, key: Sequence[str], column_options: OptionsByColumn, shape: Shape = PLAIN
    ) -> str:
        encoding = self.encodings.key
        fields: dict[str, Field] = {}
        for column, options in key_columns(row_type, key, column_options):
            name = options.rename or self._field_name(encoding, column.name)
            check_unused(name, column, row_type, fields)
            mapping = self._key_mapping(column, row_type.name)
            schema = replace(mapping.schema, default=schema_default(column, mapping))
            fields[name] = Field(0, column.name, name, mapping.codec, schema)
        return encoding.describe(key_schema(f"{self.namespace(topic)}.Key", [*fields.values()], shape, row_type.name))

    def key_layout(
        self, frozen_schema: str, row_type: RowType, key: Sequence[str], shape: Shape = PLAIN
    ) -> RecordLayout:
        encoding = self.encodings.key
        frozen = encoding.parse(frozen_schema)
        fields = []
        for at, column, name, schema in frozen_key_fields(frozen, row_type, key, shape):
            mapping = self._key_mapping(column, row_type.name)
            was = meaning(schema)
            now = meaning(mapping.schema)
            is_widened = mapping.schema.type in ("int32", "int64") and not mapping.schema.name
            if is_widened and schema.type == "int16" and encoding.name == "json-with-schema":
                mapping = converted(INT16, partial(_narrowed, 16), 0, str)
            elif (was, now) == (meaning(INT32), meaning(INT64)):
                mapping = _NARROWED if encoding.carries_schema else mapping
            elif was != now and (was, mapping.codec.kind) != (meaning(INT64), Kind.INT):
                raise TableError(
                    f'The key column "{column.name}" of {row_type.name} would now be written as '
                    f"{stored_type(mapping.schema)}, and its topic has it as {stored_type(schema)}. "
                    "Rows would move to other keys.",
                    "set the modes under `debezium` back, or give the table a new `topic`.",
                )
            if encoding.name == "string" and mapping.codec.kind is Kind.STRING and len(frozen.fields) > 1:
                mapping = _text_without(frozen.fields)
            fields.append(Field(at, column.name, name, mapping.codec, schema))
        return RecordLayout(tuple(fields), frozen, frozen_schema, encoding, shape=shape)

    def _mapping(self, column: Column, options: ColumnOptions) -> ConnectType | None:
        if options.nullified:
            own = types.mapping(column.type, column.labels, self._modes)
            return own and ConnectType(own.schema, Codec(Kind.NULL), None)
        if options.mask_secret is not None:
            return ConnectType(STRING, Codec(Kind.MASK, secret=options.mask_secret), "")
        return types.TEXT if options.as_ else types.mapping(column.type, column.labels, self._modes)

    def _key_mapping(self, column: Column, table: TableName) -> ConnectType:
        mapping = self._mapping(column, ColumnOptions())
        if not mapping or column.type.element or (mapping.codec.conversion and not mapping.codec.conversion.text):
            raise TableError(
                f'The key column "{column.name}" of {table} is {column.type.declared}, which this format leaves out or '
                "rounds. Two rows could get one key.",
                "choose another `key`, or `decimal.handling.mode` or `include.unknown.datatypes` under `debezium`.",
            )
        if self.encodings.key.name == "string" and not _has_its_own_text(mapping.schema):
            raise TableError(
                f'The key column "{column.name}" of {table} is {column.type.declared}, whose text in Java depends on '
                "the process or on its time zone.",
                "choose another `key`, another mode under `debezium`, or another `encoding` for keys.",
            )
        return mapping

    def _field_name(self, encoding: Encoding, name: str) -> str:
        mode = self._modes.field_names
        return _adjusted(name, "avro" if mode == "none" and encoding.name == "avro" else mode, kept="")

    def namespace(self, topic: str) -> str:
        return _adjusted(topic, self._modes.schema_names, kept=".")

    def _message(self, event: dict[str, Any]) -> dict[str, Any]:
        facts = table_facts(event["source"]["db"], TableName("", "")) | dict.fromkeys(Image)
        facts |= event_facts("m", event["transaction"], EventPosition(event["lsn"], 0, event["now_ms"]))
        encoded = types.encoded(event["content"], self._modes.binary)
        content = {"prefix": event["prefix"], "content": encoded if self._content is BYTES else encoded.decode()}
        return filled(self._template, facts) | content | {"message": content}


def _narrowed(bits: int, text: str) -> Value:
    number = int(text)
    return Value(number if -(2 ** (bits - 1)) <= number < 2 ** (bits - 1) else None)


# A key that was widened to bigint keeps its bytes, for as long as its values fit.
_NARROWED = converted(INT32, partial(_narrowed, 32), 0, str, kind=Kind.INT)


def _has_its_own_text(schema: Schema) -> bool:
    return schema.name == DECIMAL or not (schema.type in ("bytes", "struct") or (schema.name or "").startswith(CONNECT))


def _text_without(names: Collection[str]) -> ConnectType:
    """`Struct{a=1,b=2}` quotes nothing, so two keys could get the same bytes if a text held a field's name."""
    return converted(STRING, lambda text: Value(text, not any(f",{name}=" in text for name in names)), "", str)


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


def _adjusted(name: str, mode: str, *, kept: str) -> str:
    if mode == "avro_unicode":
        return re.sub(rf"^[0-9]|[^A-Za-z0-9{kept}]", lambda it: "_u005f" if it[0] == "_" else avro_name(it[0]), name)
    if mode == "avro":
        units = re.sub("[\U00010000-\U0010ffff]", "__", name)  # Java counts in UTF-16
        return re.sub(r"^(?=[0-9])", "_", re.sub(rf"[^A-Za-z0-9_{kept}]", "_", units))
    return name
