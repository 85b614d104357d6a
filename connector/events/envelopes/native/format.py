"""Builds the native format's names, schemas and record layouts from a table's row type."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from connector.errors import TableError
from connector.events import metadata
from connector.events.encodings import Encoding, Encodings
from connector.events.envelopes.fields import (
    FieldCache,
    avro_name,
    check_unused,
    frozen_key_fields,
    included_columns,
    key_columns,
    key_schema,
)
from connector.events.envelopes.native import json_types, types
from connector.events.envelopes.native.envelope import TEMPLATE, envelope
from connector.events.plan import PLAIN, Codec, ColumnOptions, Field, Kind, OptionsByColumn, RecordLayout, Shape
from connector.events.schema import Schema, optional
from connector.model.tables import Column, ColumnType, RowType


class Native:
    shows_constraints = False
    transaction = metadata.TRANSACTION
    message = metadata.MESSAGE
    heartbeat = metadata.HEARTBEAT

    def __init__(self, encodings: Encodings) -> None:
        self.encodings = self.own_encodings = encodings
        self._cache = FieldCache()

    def value_layout(self, topic: str, row_type: RowType, column_options: OptionsByColumn) -> RecordLayout:
        encoding = self.encodings.value
        fields = self.fields(encoding, row_type, column_options)
        schema = envelope(self.namespace(topic), {field.name: field.schema for field in fields})
        return RecordLayout(tuple(fields), schema, encoding.describe(schema), encoding, TEMPLATE)

    def fields(self, encoding: Encoding, row_type: RowType, column_options: OptionsByColumn) -> list[Field]:
        fields: dict[str, Field] = {}
        for at, column, options in included_columns(row_type, column_options):
            make = partial(self._field, encoding, row_type, at, column, options)
            if field := self._cache.get(encoding, at, column, options, make):
                check_unused(field.name, column, row_type, fields)
                fields[field.name] = field
        return list(fields.values())

    def _field(self, encoding: Encoding, row_type: RowType, at: int, column: Column, options: ColumnOptions) -> Field:
        mapping = self._value_mapping(encoding, row_type, column, options)
        properties = {"pg.name": column.name, "pg.type": column.type.declared}
        schema = replace(optional(mapping.schema), properties=properties)
        return Field(at, column.name, _field_name(encoding, column, options), mapping.codec, schema)

    def namespace(self, topic: str) -> str:
        return ".".join(map(avro_name, topic.split(".")))

    def first_key_schema(
        self, topic: str, row_type: RowType, key: Sequence[str], column_options: OptionsByColumn, shape: Shape = PLAIN
    ) -> str:
        """Returns the key schema to freeze. It decides every key's bytes, so it must hold nothing that could change."""
        encoding = self.encodings.key
        fields: dict[str, Field] = {}
        for column, options in key_columns(row_type, key, column_options):
            name = _field_name(encoding, column, options)
            check_unused(name, column, row_type, fields)
            mapping = self._key_mapping(column.type)
            fields[name] = Field(0, column.name, name, mapping.codec, mapping.schema)
        return encoding.describe(key_schema(f"{self.namespace(topic)}.Key", [*fields.values()], shape, row_type.name))

    def key_layout(
        self, frozen_schema: str, row_type: RowType, key: Sequence[str], shape: Shape = PLAIN
    ) -> RecordLayout:
        """Maps the fields of the frozen key schema to the columns that `key` names in this row type."""
        frozen = self.encodings.key.parse(frozen_schema)
        fields = (
            Field(at, column.name, name, self._key_codec(column.type, schema), schema)
            for at, column, name, schema in frozen_key_fields(frozen, row_type, key, shape)
        )
        return RecordLayout(tuple(fields), frozen, frozen_schema, self.encodings.key, shape=shape)

    def _key_codec(self, type_: ColumnType, frozen: Schema) -> Codec:
        if type_.base == "money" and "scale" in frozen.parameters:  # a change of lc_monetary must move no key
            return json_types.money(int(frozen.parameters["scale"])).codec
        return self._key_mapping(type_).codec

    def _key_mapping(self, type_: ColumnType) -> types.TypeMapping:
        return types.key_mapping(type_) if self.encodings.key.name == "avro" else json_types.key_mapping(type_)

    def _value_mapping(
        self, encoding: Encoding, row_type: RowType, column: Column, options: ColumnOptions
    ) -> types.TypeMapping:
        own = types.value_mapping if encoding.name == "avro" else json_types.value_mapping
        if options.nullified:
            return own(column.type)._replace(codec=Codec(Kind.NULL))
        if options.mask_secret is not None:
            return types.mask_mapping(options.mask_secret)
        if options.as_ != "millis":
            return types.TEXT if options.as_ else own(column.type)
        if mapping := types.millis_mapping(column.type):
            return mapping
        raise TableError(
            f'The column "{column.name}" of {row_type.name} is {column.type.declared}, and `as: millis` is for '
            "timestamps.",
            "remove it.",
        )


def _field_name(encoding: Encoding, column: Column, options: ColumnOptions) -> str:
    return options.rename or (avro_name(column.name) if encoding.name == "avro" else column.name)
