"""Maps PostgreSQL types to the native format's schemas and codecs in JSON, where nothing need be rounded.

No consumer sees these schemas. They decide which changes of a type are breaking.
"""

from decimal import Decimal

from connector.events import pg_text
from connector.events.envelopes.native import types
from connector.events.envelopes.native.types import TEXT, TypeMapping, logical
from connector.events.plan import Codec, Conversion, Kind, Value
from connector.events.schema import FLOAT32, FLOAT64, STRING, array
from connector.model.tables import ColumnType

_AS_IN_AVRO = ("bool", "int2", "int4", "int8", "oid", "uuid", "bytea")
_INFINITIES = ("infinity", "-infinity")
_NUMERIC = logical(STRING, "numeric")
_NUMBER = Codec(Kind.NUMBER)


def _iso(base: str, zone: str) -> TypeMapping:
    def read(text: str) -> Value:
        if text in _INFINITIES:
            return Value(text)
        return Value(pg_text.iso_text(text.replace("+00", "")) + ("Z" if zone else ""))

    def text(iso: str) -> str:
        return iso if iso in _INFINITIES else pg_text.text_of_iso(iso, zone)

    return TypeMapping(logical(STRING, base), Codec(Kind.ISO, conversion=Conversion(read, text)))


def money(places: int) -> TypeMapping:
    def read(text: str) -> Value:
        return Value(f"{Decimal(pg_text.units_of_money(text.encode())).scaleb(-places):f}")

    def text(amount: str) -> str:
        return pg_text.money_text(int(Decimal(amount).scaleb(places)))

    return TypeMapping(
        logical(STRING, "numeric", scale=places), Codec(Kind.CONVERTED, conversion=Conversion(read, text))
    )


_SCALARS = {
    "float4": TypeMapping(FLOAT32, _NUMBER),
    "float8": TypeMapping(FLOAT64, _NUMBER),
    "numeric": TypeMapping(_NUMERIC, TEXT.codec),
    "date": _iso("date", ""),
    "time": TypeMapping(logical(STRING, "time"), TEXT.codec),
    "timestamp": _iso("timestamp", ""),
    "timestamptz": _iso("timestamptz", "+00"),
}
_NEVER_IN_KEYS = {
    **dict.fromkeys(("json", "jsonb"), TypeMapping(logical(STRING, "json"), Codec(Kind.EMBEDDED))),
    **dict.fromkeys(("vector", "halfvec"), TypeMapping(array(FLOAT32), Codec(Kind.VECTOR, element=_NUMBER))),
}


def value_mapping(type_: ColumnType) -> TypeMapping:
    if type_.element:
        items = value_mapping(type_.element)
        # A further dimension of JSON values would look like values that are lists.
        return types.array_mapping(type_.element, items, keeps_dimensions=items.codec.kind is not Kind.EMBEDDED)
    if type_.base in _AS_IN_AVRO:
        return types.value_mapping(type_)
    if type_.base == "money":
        return money(type_.modifier)
    return _SCALARS.get(type_.base) or _NEVER_IN_KEYS.get(type_.base, TEXT)


def key_mapping(type_: ColumnType) -> TypeMapping:
    """As in a value. But what is not a scalar there is PostgreSQL's text."""
    return TEXT if type_.element or type_.base in _NEVER_IN_KEYS else value_mapping(type_)
