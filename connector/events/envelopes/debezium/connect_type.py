from collections.abc import Callable
from typing import Any, NamedTuple

from connector.events.plan import Codec, Conversion, Kind, Value
from connector.events.schema import Schema


class ConnectType(NamedTuple):
    """What one PostgreSQL type becomes in Debezium's format."""

    schema: Schema
    codec: Codec
    zero: Any  # stands in for a null in a NOT NULL column. None makes the field nullable even there.


def converted(
    schema: Schema, read: Callable[[str], Value], zero: Any, text: Callable[[Any], str] | None = None, **fast: Any
) -> ConnectType:
    """A type that `read` converts in Python. `fast` holds the Codec fields of a kind to try before `read`."""
    return ConnectType(schema, Codec(**{"kind": Kind.CONVERTED, **fast}, conversion=Conversion(read, text)), zero)
