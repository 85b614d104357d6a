"""Layouts for a key or a value that is made of chosen columns, any of which may be null."""

from collections.abc import Sequence
from dataclasses import replace

from connector.errors import TableError
from connector.events.encodings import Encoding, Notation
from connector.events.envelopes.fields import key_schema
from connector.events.formats import Format
from connector.events.plan import Codec, ColumnOptions, Field, Kind, OptionsByColumn, RecordLayout, Shape
from connector.events.schema import STRING
from connector.model.names import TableName, nearest
from connector.model.tables import Column, RowType

_HASHED_AS = {"int2": Kind.INT, "int4": Kind.INT, "int8": Kind.LONG, "bool": Kind.BOOLEAN}
_HASHED_AS |= dict.fromkeys(("text", "varchar", "bpchar", "citext", "uuid", "enum"), Kind.STRING)


def find(row_type: RowType, name: str, setting: str, column_options: OptionsByColumn) -> tuple[int, Column]:
    """The column that a setting names, with its index in a row."""
    if name not in row_type.column_names:
        near = nearest(name, row_type.column_names)
        fix = f'did you mean "{near}"?' if near else f"name one of its columns in `{setting}`."
        if setting == "outbox.route_by":
            fix += " If it is no outbox, remove its `outbox`, or put it in `exclude_tables`."
        raise TableError(f'`{setting}` is the column "{name}", and {row_type.name} has no such column.', fix)
    if column_options.get(name, ColumnOptions()).excluded:
        raise TableError(
            f'`{setting}` is the column "{name}" of {row_type.name}, which is excluded or could show one that is.',
            "choose another column.",
        )
    at = row_type.column_names.index(name)
    return at, row_type.columns[at]


def field_of(
    format_: Format, encoding: Encoding, row_type: RowType, name: str, setting: str, column_options: OptionsByColumn
) -> Field:
    """As the format has that column in a row."""
    at, column = find(row_type, name, setting, column_options)
    for field in format_.fields(encoding, replace(row_type, columns=(column,)), column_options):
        is_hashed = column_options.get(name, ColumnOptions()).is_hashed
        return replace(field, at=at, codec=Codec(Kind.STRING) if is_hashed else field.codec)
    raise TableError(
        f'`{setting}` is the column "{name}" of {row_type.name}, whose type this format leaves out.',
        "carry it `as: text`.",
    )


def layout_of(name: str, fields: Sequence[Field], encoding: Encoding, shape: Shape, table: TableName) -> RecordLayout:
    schema = key_schema(name, fields, shape, table)
    if shape.is_bare and encoding.uses_registry and schema.type == "bytes":
        raise TableError(
            f'The column "{fields[0].column}" of {table} would be bare bytes, which Avro\'s converters write in '
            "different ways.",
            "carry it `as: text`, or for an outbox's payload choose `payload_format: raw`.",
        )
    if shape.is_bare and not encoding.uses_registry:  # only Avro has no way to write a null there
        fields = [replace(fields[0], filler=None)]
    if encoding.notation in (Notation.JSON, Notation.CONNECT_JSON):
        shape = shape._replace(null_text=shape.null_text or b"null")
    return RecordLayout(tuple(fields), schema, encoding.describe(schema), encoding, shape=shape)


def record_key(
    format_: Format, topic: str, row_type: RowType, names: Sequence[str], column_options: OptionsByColumn, shape: Shape
) -> RecordLayout:
    encoding = format_.encodings.key
    fields = [field_of(format_, encoding, row_type, name, "record_key", column_options) for name in names]
    return layout_of(f"{format_.namespace(topic)}.Key", fields, encoding, shape, row_type.name)


def partition_fields(row_type: RowType, names: Sequence[str], column_options: OptionsByColumn) -> tuple[Field, ...]:
    fields = []
    for name in names:
        at, column = find(row_type, name, "partition_by", column_options)
        kind = _HASHED_AS.get(column.type.base or column.type.own_base)
        if kind is None or column_options.get(name, ColumnOptions()).hides:
            raise TableError(
                f'The column "{name}" of {row_type.name} cannot choose a partition.',
                "choose integers, booleans, texts or UUIDs that are not masked.",
            )
        fields.append(Field(at, name, name, Codec(kind), STRING))
    return tuple(fields)
