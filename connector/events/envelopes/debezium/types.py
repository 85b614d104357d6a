"""Maps PostgreSQL types to Kafka Connect types, as Debezium does."""

import base64
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from connector.events import pg_text
from connector.events.encodings import java
from connector.events.envelopes.debezium import times
from connector.events.envelopes.debezium.connect_type import ConnectType, converted
from connector.events.envelopes.debezium.envelope import compact, decimal_text
from connector.events.envelopes.debezium.geometry import GEOMETRY, PATH_IN_AVRO
from connector.events.envelopes.native.types import avro_limits, numeric_limits
from connector.events.pg_text import EXACTLY, money_text
from connector.events.plan import Codec, Kind, Value
from connector.events.schema import (
    BOOLEAN,
    BYTES,
    DECIMAL,
    DECIMAL_PRECISION,
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    STRING,
    UNSTATED_PRECISION,
    array,
    map_of,
    named,
    optional,
    struct,
)
from connector.model.tables import ColumnType


class Modes(NamedTuple):
    decimal: str = "precise"
    time: str = "adaptive"
    interval: str = "numeric"
    binary: str = "bytes"
    hstore: str = "json"
    unknown_types: bool = False
    schema_names: str = "none"
    field_names: str = "none"
    tombstones: bool = True
    extended_headers: bool = True
    in_avro: bool = True  # whose released bytes have other orders of maps than Connect's data, and messages as bytes


_DATA = "io.debezium.data."
_DOUBLE_DIGITS = 15  # the decimal digits that a double always preserves
TEXT = ConnectType(STRING, Codec(Kind.STRING), "")
_NAMED_TEXTS = {"json": "Json", "jsonb": "Json", "xml": "Xml", "uuid": "Uuid", "ltree": "Ltree", "tsvector": "Tsvector"}
_TEXTS = ("text", "varchar", "bpchar", "char", "name", "citext", "inet", "cidr", "macaddr", "macaddr8", "isbn")
_RANGES = ("int4range", "int8range", "numrange", "daterange", "tsrange", "tstzrange")
_FIXED = {
    "bool": ConnectType(BOOLEAN, Codec(Kind.BOOLEAN), False),
    "int2": ConnectType(INT16, Codec(Kind.INT), 0),
    "int4": ConnectType(INT32, Codec(Kind.INT), 0),
    **dict.fromkeys(("int8", "oid"), ConnectType(INT64, Codec(Kind.LONG), 0)),
    "float4": ConnectType(FLOAT32, Codec(Kind.FLOAT), 0.0),
    "float8": ConnectType(FLOAT64, Codec(Kind.DOUBLE), 0.0),
    **dict.fromkeys((*_TEXTS, *_RANGES), TEXT),
    **{base: TEXT._replace(schema=named(STRING, f"{_DATA}{name}")) for base, name in _NAMED_TEXTS.items()},
    "timetz": times.timetz(),
    **GEOMETRY,
}
# Debezium treats an array of any other type as an unknown type.
_IN_ARRAYS = {
    *("bool", "int2", "int4", "int8", "oid", "float4", "float8", "numeric", "text", "varchar", "bpchar", "char"),
    *("inet", "cidr", "macaddr", "macaddr8", "json", "jsonb", "uuid", "bytea", "enum", "citext", "ltree", "hstore"),
    *("date", "time", "timetz", "timestamp", "timestamptz", "geometry", "geography", "box", *_RANGES),
}
_NEVER_IN_ARRAYS = ("money", "interval", "varbit", "name", "xml", "point")
_ENCODINGS: dict[str, tuple[Callable[[bytes], bytes], Callable[[str], bytes]]] = {
    "hex": (lambda raw: raw.hex().encode(), bytes.fromhex),
    "base64": (base64.b64encode, base64.b64decode),
    "base64-url-safe": (base64.urlsafe_b64encode, base64.urlsafe_b64decode),
}
_SPECIAL_NUMBERS = {"NaN": "NAN", "Infinity": "POSITIVE_INFINITY", "-Infinity": "NEGATIVE_INFINITY"}
_HSTORE_PAIR = re.compile(r'"((?:[^"\\]|\\.)*)"=>(?:"((?:[^"\\]|\\.)*)"|NULL)', re.DOTALL)


def mapping(type_: ColumnType, labels: tuple[str, ...], modes: Modes) -> ConnectType | None:
    """None for a column that Debezium leaves out."""
    if type_.element:
        return _array(type_.element, labels, modes)
    return _known(type_, labels, modes) or _unknown(modes)


def encoded(content: bytes, binary_mode: str) -> bytes:
    return content if binary_mode == "bytes" else _ENCODINGS[binary_mode][0](content)


def _known(type_: ColumnType, labels: tuple[str, ...], modes: Modes) -> ConnectType | None:
    precision = 6 if type_.modifier < 0 else type_.modifier
    match base := type_.base or type_.own_base:
        case "numeric" | "money":
            return _number(type_, modes.decimal)
        case "date":
            return times.date(modes.time)
        case "time":
            return times.time(modes.time, precision)
        case "timestamp":
            return times.timestamp(modes.time, precision)
        case "timestamptz":
            return times.timestamptz(precision)
        case "interval":
            return times.interval(modes.interval)
        case "bit" | "varbit":
            return _bits(type_)
        case "bytea":
            return _binary(modes.binary)
        case "hstore":
            return _hstore(modes)
        case "path" if modes.in_avro:
            return PATH_IN_AVRO
        case "enum":
            return TEXT._replace(schema=named(STRING, f"{_DATA}Enum", allowed=",".join(labels)))
    return _FIXED.get(base)


def _unknown(modes: Modes) -> ConnectType | None:
    if not modes.unknown_types:
        return None
    if modes.binary == "bytes":
        return converted(BYTES, lambda text: Value(text.encode()), b"", bytes.decode)
    encode, decode = _ENCODINGS[modes.binary]
    return converted(STRING, lambda text: Value(encode(text.encode()).decode()), "", lambda text: decode(text).decode())


def _array(element: ColumnType, labels: tuple[str, ...], modes: Modes) -> ConnectType | None:
    base = "" if element.is_domain else element.base or element.own_base
    if base in _NEVER_IN_ARRAYS:
        return None
    if base == "bit":  # Debezium gives it the type of one element, which holds no array
        scalar = _bits(element)
        return scalar._replace(codec=converted(scalar.schema, lambda _: Value(None), None).codec)
    items = _known(element, labels, modes) if base in _IN_ARRAYS else _unknown(modes)
    if not items:
        return None
    codec = Codec(Kind.ARRAY, element=items.codec, delimiter=element.delimiter)
    if base in _IN_ARRAYS - {"enum"}:
        return ConnectType(array(optional(items.schema)), codec, [])

    def without_nulls(text: str) -> Value:
        found, exact = pg_text.read_value(codec, text.encode())
        return Value(None if None in found else found, exact)

    return converted(array(items.schema), without_nulls, [])


def _number(type_: ColumnType, mode: str) -> ConnectType:
    is_money = type_.base == "money"

    def plain(text: str) -> str:
        return f"{Decimal(pg_text.units_of_money(text.encode())).scaleb(-type_.modifier):f}" if is_money else text

    def back(number: str) -> str:
        special = next((text for text, word in _SPECIAL_NUMBERS.items() if word == number), number)
        return money_text(int(Decimal(number).scaleb(type_.modifier))) if is_money else special

    def as_double(text: str) -> Value:
        number = float(plain(text))
        return Value(number, math.isfinite(number) or text in _SPECIAL_NUMBERS)

    def as_string(text: str) -> Value:
        """A default may have fewer decimal places than its column."""
        places = f".{max(limits[1], 0)}" if limits else ""
        return Value(_SPECIAL_NUMBERS.get(text) or format(Decimal(plain(text)), f"{places}f"))

    limits = (UNSTATED_PRECISION, type_.modifier) if is_money else numeric_limits(type_)
    if mode == "double":
        back_from_double = f"{{:.{max(limits[1], 0)}f}}" if limits and limits[0] <= _DOUBLE_DIGITS else None
        fast_kind = Kind.CONVERTED if is_money else Kind.DOUBLE
        return converted(FLOAT64, as_double, 0.0, back_from_double.format if back_from_double else None, kind=fast_kind)
    if mode == "string":
        return converted(STRING, as_string, as_string("$0.00" if is_money else "0").datum, back)
    if not limits:
        schema = struct(f"{_DATA}VariableScaleDecimal", {"scale": INT32, "value": BYTES}, 1, "Variable scaled decimal")
        return converted(schema, _variable_decimal, {"scale": 0, "value": b"\0"}, lambda it: decimal_text(**it))
    precision, scale = avro_limits(*limits)
    parameters = {"scale": scale} | ({} if is_money else {DECIMAL_PRECISION: precision})
    schema = named(BYTES, DECIMAL, **parameters)

    def read(text: str) -> Value:
        number = Decimal(plain(text))
        return Value(pg_text.unscaled_bytes(number, scale) if number.is_finite() else None)

    fast = {"kind": Kind.MONEY if is_money else Kind.DECIMAL, "precision": precision, "scale": scale}
    return converted(schema, read, b"\0", lambda value: back(decimal_text(scale, value)), **fast)


def _variable_decimal(text: str) -> Value:
    if not (number := Decimal(text).normalize(EXACTLY)).is_finite():
        return Value(None)
    scale = max(0, -int(number.as_tuple().exponent))
    return Value({"scale": scale, "value": pg_text.unscaled_bytes(number, scale)})


def _bits(type_: ColumnType) -> ConnectType:
    def read(text: str) -> Value:
        number = int(text or "0", 2)
        keeps_its_length = type_.base == "bit" or not text.startswith("0")
        return Value(number.to_bytes((number.bit_length() + 7) // 8, "little"), keeps_its_length)

    if (type_.base, type_.modifier) == ("bit", 1):
        return converted(BOOLEAN, lambda text: Value(text == "1"), False, lambda bit: str(int(bit)))
    return converted(named(BYTES, f"{_DATA}Bits", length=type_.modifier % 2**31), read, b"")


def _binary(mode: str) -> ConnectType:
    if mode == "bytes":
        return ConnectType(BYTES, Codec(Kind.BYTES), b"")
    encode, decode = _ENCODINGS[mode]
    return converted(
        STRING, lambda text: Value(encode(bytes.fromhex(text[2:])).decode()), "", lambda it: f"\\x{decode(it).hex()}"
    )


def _hstore(modes: Modes) -> ConnectType:
    def unescaped(part: str | None) -> str | None:
        return part and re.sub(r"(?s)\\(.)", r"\1", part)

    def pairs(text: str) -> dict[str, str | None]:
        found = {unescaped(pair[1]) or "": unescaped(pair[2]) for pair in _HSTORE_PAIR.finditer(text)}
        return found if modes.in_avro else {name: found[name] for name in java.in_hash_map_order(found)}

    if modes.hstore == "map":
        return converted(map_of(optional(STRING)), lambda text: Value(pairs(text)), {})
    return converted(named(STRING, f"{_DATA}Json"), lambda text: Value(compact(pairs(text))), "{}")
