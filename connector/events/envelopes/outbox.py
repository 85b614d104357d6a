"""The events of an outbox table: a row's columns are the topic, the key, the headers and the value.

In Debezium's format these are the records of its EventRouter. _native/outbox.pxi and events/_reference.py write them.

Shown by tests/system/events/test_outbox.py and tests/slow/events/test_debezium_outbox.py.
"""

from dataclasses import dataclass, replace

from connector.config.table_settings import OutboxSettings, PayloadFormat
from connector.errors import TableError
from connector.events import column_records
from connector.events.encodings import Encoding
from connector.events.encodings.string import JavaText, Raw
from connector.events.envelopes.native.format import Native
from connector.events.expanded_json import expanded
from connector.events.formats import Format
from connector.events.plan import (
    PLAIN,
    Codec,
    ColumnOptions,
    Conversion,
    Field,
    Frame,
    Kind,
    OptionsByColumn,
    OutboxPlan,
    RecordLayout,
    Shape,
    Value,
)
from connector.events.schema import BYTES, STRING, Schema, Verbatim, optional
from connector.model.tables import RowType

RAW = Raw()
_BARE = Shape(is_bare=True)
_BYTES = Codec(Kind.CONVERTED, conversion=Conversion(lambda text: Value(bytes.fromhex(text.removeprefix("\\x")))))
_TIMES = {"timestamp": Kind.TIMESTAMP, "timestamptz": Kind.TIMESTAMPTZ}
_NUMBERS = dict.fromkeys(("int2", "int4", "int8"), Kind.LONG)
_OWN_SCHEMA: Frame = b'{"schema":', b"}"


@dataclass(frozen=True)
class OutboxLayout:
    format: Format
    settings: OutboxSettings
    payload_format: PayloadFormat
    namespace: str  # the topic that the table would have if it were no outbox
    row_type: RowType
    column_options: OptionsByColumn

    def plan(self) -> OutboxPlan:
        """Raises TableError if the table's columns do not fit the settings."""
        settings = self.settings
        is_native = isinstance(self.format, Native)
        key_encoding = RAW if is_native else self.format.encodings.key
        header_encoding = RAW if is_native else JavaText()
        headers = (
            replace(self._field(header_encoding, column, "headers" if at else "id"), name=name)
            for at, (column, name) in enumerate(settings.named_headers)
        )
        return OutboxPlan(
            route=self._shown(settings.route_by, "route_by", None),
            key=self._bare(self._field(key_encoding, settings.key, "key"), key_encoding),
            value=self._value(),
            headers=tuple(self._bare(each, header_encoding) for each in headers),
            timestamp=self._shown(settings.timestamp, "timestamp", _TIMES) if settings.timestamp else None,
            partition=self._shown(settings.partition, "partition", _NUMBERS) if settings.partition else None,
            empty_as_tombstone=settings.empty_as_tombstone,
        )

    def value_schema(self, value: RecordLayout, route: str) -> str:
        """A struct is named after the value that chose its topic."""
        if value.shape.is_bare:
            return value.schema_text
        name = f"{self.format.namespace(f'{self.namespace}.{route}')}.Value"
        return value.encoding.describe(replace(value.schema, name=name))

    def value_frame(self, value: RecordLayout, schema_text: str, schema_id: int) -> Frame:
        has_own_schema = self.payload_format.startswith("expanded") and _expands(value.fields[0])
        is_wrapped = value.encoding.carries_schema and has_own_schema
        return _OWN_SCHEMA if is_wrapped else value.encoding.framing(schema_text, schema_id)

    def _value(self) -> RecordLayout:
        encoding = RAW if self.payload_format == "raw" else self.format.encodings.value
        payload = replace(self._field(encoding, self.settings.payload, "payload"), name="payload")
        shape = _BARE
        if self.payload_format.startswith("expanded") and _expands(payload):
            payload = replace(payload, codec=self._expansion(encoding, payload.schema))
            if encoding.carries_schema:
                shape = shape._replace(null_text=_with_schema(encoding, payload.schema, "null").encode())
        fields = [
            replace(self._field(encoding, each, "fields"), name=name) for each, name in self.settings.named_fields
        ]
        return column_records.layout_of(
            "Value", [payload, *fields], encoding, PLAIN if fields else shape, self.row_type.name
        )

    def _expansion(self, encoding: Encoding, text_schema: Schema) -> Codec:
        keeps_nulls = self.payload_format == "expanded-with-nulls"

        def read(text: str) -> Value:
            schema, datum = expanded(text, self.settings.payload, keeps_nulls=keeps_nulls) or (text_schema, text)
            written = encoding.encoder(schema)(datum).decode()
            return Value(Verbatim(_with_schema(encoding, schema, written) if encoding.carries_schema else written))

        is_compiled = encoding.name == "json" and not keeps_nulls
        return Codec(Kind.EXPANDED if is_compiled else Kind.CONVERTED, conversion=Conversion(read))

    def _bare(self, field: Field, encoding: Encoding) -> RecordLayout:
        return column_records.layout_of("", [field], encoding, _BARE, self.row_type.name)

    def _field(self, encoding: Encoding, name: str, setting: str) -> Field:
        setting = f"outbox.{setting}"
        options = self.column_options.get(name, ColumnOptions())
        at, column = column_records.find(self.row_type, name, setting, self.column_options)
        if encoding is not RAW or options.hides:
            return column_records.field_of(self.format, encoding, self.row_type, name, setting, self.column_options)
        if column.type.base == "bytea" and not options.as_:
            return Field(at, name, name, _BYTES, optional(BYTES))
        return Field(at, name, name, Codec(Kind.STRING), optional(STRING))

    def _shown(self, name: str, setting: str, kinds: dict[str, Kind] | None) -> Field:
        """A column whose value is used as it is."""
        at, column = column_records.find(self.row_type, name, f"outbox.{setting}", self.column_options)
        kind = Kind.STRING if kinds is None else kinds.get(column.type.base)
        if kind is None or self.column_options.get(name, ColumnOptions()).hides:
            wanted = f" of the type {' or '.join(kinds)}" if kinds else ""
            raise TableError(
                f'The column "{name}" of {self.row_type.name} cannot be `outbox.{setting}`.',
                f"choose one{wanted} that is not masked.",
            )
        return Field(at, name, name, Codec(kind), STRING)


def _expands(payload: Field) -> bool:
    return payload.schema.type == "string" and payload.codec.kind not in (Kind.MASK, Kind.NULL)


def _with_schema(encoding: Encoding, schema: Schema, written: str) -> str:
    """What stands inside `_OWN_SCHEMA`."""
    return f'{encoding.describe(schema)},"payload":{written}'
