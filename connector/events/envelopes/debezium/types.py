"""Maps PostgreSQL types to Kafka Connect types, as Debezium does."""

import base64
import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from connector.events import pg_text
from connector.events.encodings.avro.kafka_connect import ConnectType, converted, named, optional, record
from connector.events.envelopes.debezium import times
from connector.events.envelopes.debezium.envelope import EXACTLY, compact, decimal_text
from connector.events.envelopes.debezium.geometry import GEOMETRY
from connector.events.envelopes.native.types import avro_limits, numeric_limits
from connector.events.pg_text import money_text
from connector.events.plan import Codec, Kind, Value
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


_DATA = "io.debezium.data."
_DOUBLE_DIGITS = 15  # the decimal digits that a double always preserves
TEXT = ConnectType("string", Codec(Kind.STRING), "")
_NAMED_TEXTS = {"json": "Json", "jsonb": "Json", "xml": "Xml", "uuid": "Uuid", "ltree": "Ltree", "tsvector": "Tsvector"}
_TEXTS = ("text", "varchar", "bpchar", "char", "name", "citext", "inet", "cidr", "macaddr", "macaddr8", "isbn")
_RANGES = ("int4range", "int8range", "numrange", "daterange", "tsrange", "tstzrange")
_FIXED = {
    "bool": ConnectType("boolean", Codec(Kind.BOOLEAN), False),
    "int2": ConnectType({"type": "int", "connect.type": "int16"}, Codec(Kind.INT), 0),
    "int4": ConnectType("int", Codec(Kind.INT), 0),
    **dict.fromkeys(("int8", "oid"), ConnectType("long", Codec(Kind.LONG), 0)),
    "float4": ConnectType("float", Codec(Kind.FLOAT), 0.0),
    "float8": ConnectType("double", Codec(Kind.DOUBLE), 0.0),
    **dict.fromkeys((*_TEXTS, *_RANGES), TEXT),
    **{base: TEXT._replace(avro=named("string", f"{_DATA}{name}")) for base, name in _NAMED_TEXTS.items()},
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
            return _hstore(modes.hstore)
        case "enum":
            return TEXT._replace(avro=named("string", f"{_DATA}Enum", allowed=",".join(labels)))
    return _FIXED.get(base)


def _unknown(modes: Modes) -> ConnectType | None:
    if not modes.unknown_types:
        return None
    if modes.binary == "bytes":
        return converted("bytes", lambda text: Value(text.encode()), b"", bytes.decode)
    encode, decode = _ENCODINGS[modes.binary]
    return converted(
        "string", lambda text: Value(encode(text.encode()).decode()), "", lambda text: decode(text).decode()
    )


def _array(element: ColumnType, labels: tuple[str, ...], modes: Modes) -> ConnectType | None:
    base = "" if element.is_domain else element.base or element.own_base
    if base in _NEVER_IN_ARRAYS:
        return None
    if base == "bit":  # Debezium gives it the type of one element, which holds no array
        scalar = _bits(element)
        return scalar._replace(codec=converted(scalar.avro, lambda _: Value(None), None).codec)
    items = _known(element, labels, modes) if base in _IN_ARRAYS else _unknown(modes)
    if not items:
        return None
    codec = Codec(Kind.ARRAY, element=items.codec, delimiter=element.delimiter)
    if base in _IN_ARRAYS - {"enum"}:
        return ConnectType({"type": "array", "items": optional(items.avro)}, codec, [])

    def without_nulls(text: str) -> Value:
        found, exact = pg_text.read_value(codec, text.encode())
        return Value(None if None in found else found, exact)

    return converted({"type": "array", "items": items.avro}, without_nulls, [])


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

    limits = (64, type_.modifier) if is_money else numeric_limits(type_)
    if mode == "double":
        back_from_double = f"{{:.{max(limits[1], 0)}f}}" if limits and limits[0] <= _DOUBLE_DIGITS else None
        fast_kind = Kind.CONVERTED if is_money else Kind.DOUBLE
        return converted(
            "double", as_double, 0.0, back_from_double.format if back_from_double else None, kind=fast_kind
        )
    if mode == "string":
        return converted("string", as_string, as_string("$0.00" if is_money else "0").datum, back)
    if not limits:
        avro = record(f"{_DATA}VariableScaleDecimal", {"scale": "int", "value": "bytes"}, doc="Variable scaled decimal")
        return converted(avro, _variable_decimal, {"scale": 0, "value": b"\0"}, lambda it: decimal_text(**it))
    precision, scale = avro_limits(*limits)
    parameters = {"scale": scale} | ({} if is_money else {"connect.decimal.precision": precision})
    avro = named("bytes", "org.apache.kafka.connect.data.Decimal", **parameters)
    avro |= {"scale": scale, "precision": precision, "logicalType": "decimal"}

    def read(text: str) -> Value:
        number = Decimal(plain(text)).scaleb(scale, EXACTLY)
        return Value(pg_text.twos_complement(int(number)) if number.is_finite() else None)

    fast = {"kind": Kind.MONEY if is_money else Kind.DECIMAL, "precision": precision, "scale": scale}
    return converted(avro, read, b"\0", lambda value: back(decimal_text(scale, value)), **fast)


def _variable_decimal(text: str) -> Value:
    if not (number := Decimal(text).normalize(EXACTLY)).is_finite():
        return Value(None)
    scale = max(0, -int(number.as_tuple().exponent))
    return Value({"scale": scale, "value": pg_text.twos_complement(int(number.scaleb(scale, EXACTLY)))})


def _bits(type_: ColumnType) -> ConnectType:
    def read(text: str) -> Value:
        number = int(text or "0", 2)
        keeps_its_length = type_.base == "bit" or not text.startswith("0")
        return Value(number.to_bytes((number.bit_length() + 7) // 8, "little"), keeps_its_length)

    if (type_.base, type_.modifier) == ("bit", 1):
        return converted("boolean", lambda text: Value(text == "1"), False, lambda bit: str(int(bit)))
    return converted(named("bytes", f"{_DATA}Bits", length=type_.modifier % 2**31), read, b"")


def _binary(mode: str) -> ConnectType:
    if mode == "bytes":
        return ConnectType("bytes", Codec(Kind.BYTES), b"")
    encode, decode = _ENCODINGS[mode]
    return converted(
        "string", lambda text: Value(encode(bytes.fromhex(text[2:])).decode()), "", lambda it: f"\\x{decode(it).hex()}"
    )


def _hstore(mode: str) -> ConnectType:
    def unescaped(part: str | None) -> str | None:
        return part and re.sub(r"(?s)\\(.)", r"\1", part)

    def pairs(text: str) -> dict[str | None, str | None]:
        return {unescaped(pair[1]): unescaped(pair[2]) for pair in _HSTORE_PAIR.finditer(text)}

    if mode == "map":
        return converted({"type": "map", "values": optional("string")}, lambda text: Value(pairs(text)), {})
    return converted(named("string", f"{_DATA}Json"), lambda text: Value(compact(pairs(text))), "{}")
