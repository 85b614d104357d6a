"""Maps PostgreSQL types to the native format's schemas and codecs in Avro, for values and for keys."""

from dataclasses import replace
from typing import NamedTuple

from connector.events.plan import Codec, Kind
from connector.events.schema import (
    BOOLEAN,
    BYTES,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    STRING,
    Schema,
    array,
    named,
    optional,
)
from connector.model.tables import ColumnType

MONEY_DIGITS = 19


class TypeMapping(NamedTuple):
    schema: Schema
    codec: Codec


def logical(base: Schema, name: str, **parameters: int) -> Schema:
    return named(base, name, None, **parameters)


TEXT = TypeMapping(STRING, Codec(Kind.STRING))
_VECTOR = TypeMapping(array(FLOAT32), Codec(Kind.VECTOR, element=Codec(Kind.FLOAT)))

_VALUES = {
    "bool": TypeMapping(BOOLEAN, Codec(Kind.BOOLEAN)),
    "int2": TypeMapping(INT32, Codec(Kind.INT)),
    "int4": TypeMapping(INT32, Codec(Kind.INT)),
    "int8": TypeMapping(INT64, Codec(Kind.LONG)),
    "oid": TypeMapping(INT64, Codec(Kind.LONG)),
    "float4": TypeMapping(FLOAT32, Codec(Kind.FLOAT)),
    "float8": TypeMapping(FLOAT64, Codec(Kind.DOUBLE)),
    "date": TypeMapping(logical(INT32, "date"), Codec(Kind.DATE)),
    "time": TypeMapping(logical(INT64, "time-micros"), Codec(Kind.TIME)),
    "timestamp": TypeMapping(logical(INT64, "local-timestamp-micros"), Codec(Kind.TIMESTAMP)),
    "timestamptz": TypeMapping(logical(INT64, "timestamp-micros"), Codec(Kind.TIMESTAMPTZ)),
    "uuid": TypeMapping(logical(STRING, "uuid"), Codec(Kind.STRING)),
    "bytea": TypeMapping(BYTES, Codec(Kind.BYTES)),
    "vector": _VECTOR,
    "halfvec": _VECTOR,
}

_COUNTS = {
    "money": Kind.MONEY,
    "date": Kind.DATE,
    "time": Kind.TIME,
    "timestamp": Kind.TIMESTAMP,
    "timestamptz": Kind.TIMESTAMPTZ,
}
_KEYS = {
    **{base: _VALUES[base] for base in ("bool", "float4", "float8", "bytea")},
    **dict.fromkeys(("int2", "int4", "int8", "oid"), _VALUES["int8"]),
    **{base: TypeMapping(INT64, Codec(kind, is_count=True)) for base, kind in _COUNTS.items()},
}
_FAMILIES = {
    "bool": "boolean",
    **dict.fromkeys(("int2", "int4", "int8", "oid"), "integer"),
    "float4": "real",
    "float8": "double precision",
}


def value_mapping(type_: ColumnType) -> TypeMapping:
    if type_.element:
        return array_mapping(type_.element, value_mapping(type_.element))
    if type_.base == "money":
        return _decimal(Kind.MONEY, MONEY_DIGITS, type_.modifier)
    if limits := numeric_limits(type_):
        return _decimal(Kind.DECIMAL, *avro_limits(*limits))
    return _VALUES.get(type_.base, TEXT)


def array_mapping(element: ColumnType, items: TypeMapping, *, keeps_dimensions: bool = False) -> TypeMapping:
    codec = Codec(Kind.ARRAY, element=items.codec, delimiter=element.delimiter, keeps_dimensions=keeps_dimensions)
    return TypeMapping(array(optional(items.schema)), codec)


def millis_mapping(type_: ColumnType) -> TypeMapping | None:
    """None for anything but a timestamp."""
    if type_.base not in ("timestamp", "timestamptz"):
        return None
    schema, codec = _VALUES[type_.base]
    name = (schema.name or "").replace("micros", "millis")
    return TypeMapping(replace(schema, name=name), Codec(codec.kind, unit_us=1000))


def mask_mapping(secret: bytes) -> TypeMapping:
    return TypeMapping(STRING, Codec(Kind.MASK, secret=secret))


def key_mapping(type_: ColumnType) -> TypeMapping:
    """A key has no logical types, so a type that would need one is written as a long or as PostgreSQL's text."""
    return _KEYS.get(type_.base, TEXT)


def key_family(type_: ColumnType) -> str:
    """Types of one family give equal keys the same bytes."""
    if limits := numeric_limits(type_):
        return f"numeric with scale {max(limits[1], 0)}"
    if type_.base == "bpchar":
        return f"character({type_.modifier - 4})"  # the padding is part of the key
    if type_.base in ("", "text", "varchar") and not type_.element:
        return "text"
    return _FAMILIES.get(type_.base) or type_.base or type_.declared


def numeric_limits(type_: ColumnType) -> tuple[int, int] | None:
    if type_.base != "numeric" or type_.modifier < 4:
        return None
    packed = type_.modifier - 4
    # The scale is the low 11 bits, signed.
    return packed >> 16 & 0xFFFF, ((packed & 0x7FF) ^ 0x400) - 0x400


def avro_limits(precision: int, scale: int) -> tuple[int, int]:
    """Avro requires 0 <= scale <= precision."""
    return max(precision, precision - scale, scale), max(scale, 0)


def _decimal(kind: Kind, precision: int, scale: int) -> TypeMapping:
    return TypeMapping(logical(BYTES, "decimal", precision=precision, scale=scale), Codec(kind, precision, scale))
