"""Maps PostgreSQL types to the native format's Avro types and codecs, for values and for keys."""

from typing import Any, NamedTuple

from connector.events.plan import Codec, Kind
from connector.model.tables import ColumnType

MONEY_DIGITS = 19


class TypeMapping(NamedTuple):
    avro: Any
    codec: Codec


class KeyMapping(NamedTuple):
    avro: str
    codec: Codec
    family: str  # types of one family give equal keys the same bytes


def _logical(physical: str, logical: str) -> dict[str, Any]:
    return {"type": physical, "logicalType": logical}


TEXT = TypeMapping("string", Codec(Kind.STRING))

_VALUES = {
    "bool": TypeMapping("boolean", Codec(Kind.BOOLEAN)),
    "int2": TypeMapping("int", Codec(Kind.INT)),
    "int4": TypeMapping("int", Codec(Kind.INT)),
    "int8": TypeMapping("long", Codec(Kind.LONG)),
    "oid": TypeMapping("long", Codec(Kind.LONG)),
    "float4": TypeMapping("float", Codec(Kind.FLOAT)),
    "float8": TypeMapping("double", Codec(Kind.DOUBLE)),
    "date": TypeMapping(_logical("int", "date"), Codec(Kind.DATE)),
    "time": TypeMapping(_logical("long", "time-micros"), Codec(Kind.TIME)),
    "timestamp": TypeMapping(_logical("long", "local-timestamp-micros"), Codec(Kind.TIMESTAMP)),
    "timestamptz": TypeMapping(_logical("long", "timestamp-micros"), Codec(Kind.TIMESTAMPTZ)),
    "uuid": TypeMapping(_logical("string", "uuid"), Codec(Kind.STRING)),
    "bytea": TypeMapping("bytes", Codec(Kind.BYTES)),
    "vector": TypeMapping({"type": "array", "items": "float"}, Codec(Kind.VECTOR)),
    "halfvec": TypeMapping({"type": "array", "items": "float"}, Codec(Kind.VECTOR)),
}

_KEYS = {
    "bool": KeyMapping("boolean", Codec(Kind.BOOLEAN), "boolean"),
    **dict.fromkeys(("int2", "int4", "int8", "oid"), KeyMapping("long", Codec(Kind.LONG), "integer")),
    "float4": KeyMapping("float", Codec(Kind.FLOAT), "real"),
    "float8": KeyMapping("double", Codec(Kind.DOUBLE), "double precision"),
    "money": KeyMapping("long", Codec(Kind.MONEY), "money"),
    "date": KeyMapping("long", Codec(Kind.DATE), "date"),
    "time": KeyMapping("long", Codec(Kind.TIME), "time"),
    "timestamp": KeyMapping("long", Codec(Kind.TIMESTAMP), "timestamp"),
    "timestamptz": KeyMapping("long", Codec(Kind.TIMESTAMPTZ), "timestamptz"),
    "bytea": KeyMapping("bytes", Codec(Kind.BYTES), "bytea"),
}


def value_mapping(type_: ColumnType) -> TypeMapping:
    if type_.element:
        element = value_mapping(type_.element)
        codec = Codec(Kind.ARRAY, element=element.codec, delimiter=type_.element.delimiter)
        return TypeMapping({"type": "array", "items": ["null", element.avro]}, codec)
    if type_.base == "money":
        return _decimal(Kind.MONEY, MONEY_DIGITS, type_.modifier)
    if limits := numeric_limits(type_):
        return _decimal(Kind.DECIMAL, *avro_limits(*limits))
    return _VALUES.get(type_.base, TEXT)


def millis_mapping(type_: ColumnType) -> TypeMapping | None:
    """None for anything but a timestamp."""
    if type_.base not in ("timestamp", "timestamptz"):
        return None
    avro, codec = _VALUES[type_.base]
    return TypeMapping(
        _logical("long", avro["logicalType"].replace("micros", "millis")), Codec(codec.kind, unit_us=1000)
    )


def mask_mapping(secret: bytes) -> TypeMapping:
    return TypeMapping("string", Codec(Kind.MASK, secret=secret))


def key_mapping(type_: ColumnType) -> KeyMapping:
    """A key has no logical types, so a type that would need one is written as a long or as PostgreSQL's text."""
    if type_.base in _KEYS:
        return _KEYS[type_.base]
    if limits := numeric_limits(type_):
        family = f"numeric with scale {max(limits[1], 0)}"
    elif type_.base == "bpchar":
        family = f"character({type_.modifier - 4})"  # the padding is part of the key
    elif type_.base in ("", "text", "varchar") and not type_.element:
        family = "text"
    else:
        family = type_.base or type_.declared
    return KeyMapping("string", TEXT.codec, family)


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
    avro = {**_logical("bytes", "decimal"), "precision": precision, "scale": scale}
    return TypeMapping(avro, Codec(kind, precision, scale))
