"""What all formats share in turning a table's columns into an event's fields."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

from connector.errors import TableError
from connector.events.encodings import Encoding
from connector.events.plan import ColumnOptions, Field, OptionsByColumn, Shape
from connector.events.schema import STRING, Schema, struct
from connector.model.names import TableName
from connector.model.tables import Column, RowType

CACHED_FIELDS_MAX = 4096


def avro_name(name: str) -> str:
    def escape(offender: re.Match[str]) -> str:
        units = offender[0].encode("utf-16-be").hex()
        return "".join(f"_u{units[at : at + 4]}" for at in range(0, len(units), 4))

    return re.sub(r"^[0-9]|[^A-Za-z0-9_]", escape, name) or "_"


def check_unused(name: str, column: Column, row_type: RowType, fields: Mapping[str, Field]) -> None:
    if name in fields:
        raise TableError(
            f'The columns "{fields[name].column}" and "{column.name}" of {row_type.name} would both be the '
            f"field {name}.",
            f"in the table's entry, add `columns: {{{json.dumps(column.name)}: {{rename: other_name}}}}`.",
        )


def included_columns(row_type: RowType, column_options: OptionsByColumn) -> Iterator[tuple[int, Column, ColumnOptions]]:
    """Each column that is not excluded, with its index in a row."""
    for at, column in enumerate(row_type.columns):
        options = column_options.get(column.name, ColumnOptions())
        if not options.excluded:
            yield at, column, options


def key_columns(
    row_type: RowType, key: Sequence[str], column_options: OptionsByColumn
) -> Iterator[tuple[Column, ColumnOptions]]:
    for name in key:
        yield row_type.columns[row_type.column_names.index(name)], column_options.get(name, ColumnOptions())


def key_schema(name: str, fields: Sequence[Field], shape: Shape, table: TableName) -> Schema:
    if shape.is_bare and (len(fields) > 1 or shape.constants):
        raise TableError(
            f"The key of {table} has several fields, so it cannot be bare.",
            "remove `bare_key`, or name one column in `record_key`, in a topic of its own.",
        )
    if taken := [field for field in fields if field.name in shape.constants]:
        raise TableError(
            f'The key column "{taken[0].column}" of {table} has the name of the field that says which table it is.',
            "choose another `key_field` under `shared`.",
        )
    if shape.is_bare:
        return replace(fields[0].schema, properties={})
    return struct(name, {field.name: field.schema for field in fields} | dict.fromkeys(shape.constants, STRING))


def frozen_key_fields(
    frozen: Schema, row_type: RowType, key: Sequence[str], shape: Shape
) -> Iterator[tuple[int, Column, str, Schema]]:
    """For each column of the frozen key: its index in a row, that column, and its field's name and schema."""
    fields = {key[0]: frozen} if shape.is_bare else frozen.fields
    of_columns = [(name, schema) for name, schema in fields.items() if name not in shape.constants]
    for column, (name, schema) in zip(key, of_columns, strict=True):
        at = row_type.column_names.index(column)
        yield at, row_type.columns[at], name, schema


class FieldCache:
    """Keeps one field for all tables that have the same column in the same place, which saves most of their memory."""

    def __init__(self) -> None:
        self._fields: dict[object, Field | None] = {}

    def get(
        self, encoding: Encoding, at: int, column: Column, options: ColumnOptions, make: Callable[[], Field | None]
    ) -> Field | None:
        # Equal columns can still differ in what the stream does not carry, and equal types in their names.
        key = encoding, at, column, column.type.declared, column.not_null, column.default, column.labels, options
        if (found := self._fields.get(key, self)) is self:
            if len(self._fields) >= CACHED_FIELDS_MAX:
                self._fields.clear()
            found = self._fields[key] = make()
        return cast(Field | None, found)
