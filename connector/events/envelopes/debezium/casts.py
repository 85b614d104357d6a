"""Gives a field another type, as Kafka Connect's Cast does.

Where Cast would fail, the field is null. That gets a remark, and so does a whole number that is narrowed to another.

Shown by tests/slow/events/test_debezium_transforms.py.
"""

import base64
import math
import re
import struct
from dataclasses import replace
from decimal import Decimal
from typing import Any

from connector.errors import TableError
from connector.events import pg_text
from connector.events.encodings import java
from connector.events.plan import Codec, Conversion, Field, Kind, Value
from connector.events.schema import CONNECT, DECIMAL, Schema
from connector.model.names import TableName

_BITS = {"int8": 8, "int16": 16, "int32": 32, "int64": 64}
_ZEROS = {"string": "", "boolean": False, "float32": 0.0, "float64": 0.0}
# For the casts that PostgreSQL's text gives at once, by the kind that the column has and the new type.
_COMPILED = {
    **{(kind, "string"): Kind.STRING for kind in (Kind.INT, Kind.LONG, Kind.STRING)},
    **{(kind, "int64"): Kind.LONG for kind in (Kind.INT, Kind.LONG)},
    **{(kind, "int32"): Kind.INT for kind in (Kind.INT, Kind.LONG)},
    **{(kind, "float64"): Kind.DOUBLE for kind in (Kind.INT, Kind.LONG, Kind.DOUBLE, Kind.DECIMAL)},
}


def cast(field: Field, type_: str, table: TableName) -> Field:
    was = field.schema
    is_bytes = was.type == "bytes" and was.name != DECIMAL
    is_date = (was.name or "").startswith(CONNECT) and was.name != DECIMAL
    if was.items or was.fields or (is_bytes and type_ != "string") or (is_date and type_ not in _BITS):
        raise TableError(
            f'The column "{field.column}" of {table} is {was.name or was.type} here, and cannot be cast to {type_}.',
            "remove it from `cast`, or choose another mode under `debezium`.",
        )
    default = None if was.default is None else _cast(was, was.default, type_).datum
    schema = Schema(type_, optional=was.optional, default=default)
    if field.codec.kind is Kind.NULL:
        return replace(field, schema=schema)
    if field.codec.kind is Kind.MASK:
        if type_ != "string":
            raise TableError(
                f'The column "{field.column}" of {table} is masked, and so a string.', "remove its `cast`."
            )
        return field

    def read(text: str) -> Value:
        try:
            datum, exact = pg_text.read_value(field.codec, text.encode())
        except pg_text.Unreadable:
            raise ValueError from None
        value = Value(None) if datum is None else _cast(was, datum, type_)
        return Value(value.datum, exact and value.exact)

    filler = None if was.optional else _ZEROS.get(type_, 0) if default is None else default
    codec = Codec(_COMPILED.get((field.codec.kind, type_), Kind.CONVERTED), conversion=Conversion(read))
    return replace(field, codec=codec, schema=schema, filler=filler)


def _cast(was: Schema, datum: Any, type_: str) -> Value:
    if was.name == DECIMAL:
        datum = Decimal(java.decimal_text(datum, int(was.parameters["scale"])))
    elif was.type == "float32":
        datum = _single(datum)
    if type_ == "string":
        return Value(_text(was, datum))
    if isinstance(datum, str):
        return _parsed(datum, type_)
    if type_ == "boolean":
        return Value(_whole(datum, 64).datum != 0)
    if type_ in _BITS:
        return _whole(datum, _BITS[type_])
    return Value(_single(float(datum)) if type_ == "float32" else float(datum))


def _text(was: Schema, datum: Any) -> str:
    match datum:
        case bool():
            return str(datum).lower()
        case float():
            return java.float_text(datum, single=was.type == "float32")
        case bytes():
            return base64.b64encode(datum).decode()
    return str(datum)


def _parsed(text: str, type_: str) -> Value:
    if type_ == "boolean":
        return Value(text.lower() == "true")
    if type_ in _BITS:
        value = _whole(int(text), _BITS[type_]) if re.fullmatch("[+-]?[0-9]{1,100}", text) else Value(None)
        return value if value.exact else Value(None)
    if not re.fullmatch(r"[+-]?(NaN|Infinity|([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)", text.strip()):
        return Value(None)
    return Value(_single(float(text)) if type_ == "float32" else float(text))


def _whole(number: Any, bits: int) -> Value:
    """Java cuts a float off at the limits of an int or a long, and keeps the lowest bits of any other number."""
    whole = 0 if isinstance(number, float) and not math.isfinite(number) else int(number)
    is_finite = not isinstance(number, float) or math.isfinite(number)
    kept = whole
    if isinstance(number, float) and not math.isnan(number):
        limit = 2 ** (max(bits, 32) - 1)
        kept = int(max(-limit, min(limit - 1, number)))
    kept = (kept + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    return Value(kept, is_finite and kept == whole)


def _single(number: float) -> float:
    try:
        return float(struct.unpack("<f", struct.pack("<f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)
