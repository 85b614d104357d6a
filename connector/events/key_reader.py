"""Decodes a key's bytes back into PostgreSQL's text, for a row that may exist only in the topic."""

import math
from typing import Any

from connector.events.pg_text import Unreadable, date_text, money_text, read_value, time_text, timestamp_text
from connector.events.plan import Kind, RecordLayout

_INFINITE = {2**63 - 1: "infinity", -(2**63): "-infinity"}


class KeyReader:
    def __init__(self, layout: RecordLayout, schema_id: int) -> None:
        self._layout = layout
        self._schema_id = schema_id

    def row(self, key: bytes, width: int) -> list[bytes | None] | None:
        """Returns a row with only the key's columns set, or None for bytes that we would not have written."""
        row: list[bytes | None] = [None] * width
        try:
            values = self._layout.decode(key)
            for field in self._layout.fields:
                value = values[field.name]
                conversion = field.codec.conversion
                text = conversion.text(value) if conversion and conversion.text else _text(field.codec.kind, value)
                row[field.at] = text.encode()
            return row if key == self._layout.encode(values, self._schema_id) else None
        except (ValueError, ArithmeticError):
            return None

    def gives_again(self, key: bytes, width: int) -> bool:
        """Whether the row that this key names would get this very key."""
        if not (row := self.row(key, width)):
            return False
        try:
            values = {field.name: read_value(field.codec, row[field.at] or b"") for field in self._layout.fields}
        except Unreadable:
            return False
        data = {name: value.datum for name, value in values.items() if value.exact}
        return len(data) == len(values) and key == self._layout.encode(data, self._schema_id)


def _text(kind: Kind, value: Any) -> str:
    match kind:
        case Kind.BOOLEAN:
            return "t" if value else "f"
        case Kind.FLOAT | Kind.DOUBLE if not math.isfinite(value):
            return "NaN" if math.isnan(value) else str(value).replace("inf", "Infinity")
        case Kind.MONEY:
            return money_text(value)
        case Kind.BYTES:
            return f"\\x{value.hex()}"
        case Kind.TIME:
            return time_text(value)
        case Kind.DATE:
            return _INFINITE.get(value) or date_text(value)
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            return _INFINITE.get(value) or timestamp_text(value, "+00" if kind is Kind.TIMESTAMPTZ else "")
    return str(value)
