"""What all formats share in turning a table's columns into an event's fields."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from connector.errors import TableError
from connector.events.plan import ColumnOptions, Field, OptionsByColumn
from connector.events.schema import Schema
from connector.model.tables import Column, RowType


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


def frozen_key_fields(
    frozen: Schema, row_type: RowType, key: Sequence[str]
) -> Iterator[tuple[int, Column, str, Schema]]:
    """For each field of the frozen key: its column's index in a row, that column, and the field's name and schema."""
    for column, (name, schema) in zip(key, frozen.fields.items(), strict=True):
        at = row_type.column_names.index(column)
        yield at, row_type.columns[at], name, schema
