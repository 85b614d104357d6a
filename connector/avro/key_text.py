"""A key's bytes, read back into PostgreSQL's text, for a row that only the topic still knows."""

import io
import json
import math
from datetime import date, timedelta
from typing import Any

import fastavro

from connector.avro.plan import Kind, Layout

_FRAME_BYTES = 5
_DAY_US = 86_400_000_000
_CYCLE_DAYS, _CYCLE_YEARS = 146_097, 400  # after which the calendar repeats
_INFINITE = {2**63 - 1: "infinity", -(2**63): "-infinity"}


class KeyReader:
    def __init__(self, layout: Layout) -> None:
        self._fields = layout.fields
        self._schema = fastavro.parse_schema(json.loads(layout.schema))

    def row(self, key: bytes, width: int) -> list[bytes | None]:
        """A row that has the key's columns, and nulls."""
        values: Any = fastavro.schemaless_reader(io.BytesIO(key[_FRAME_BYTES:]), self._schema, None)
        row: list[bytes | None] = [None] * width
        for field in self._fields:
            row[field.at] = _text(field.codec.kind, values[field.name]).encode()
        return row


def _text(kind: Kind, value: Any) -> str:
    match kind:
        case Kind.BOOLEAN:
            return "t" if value else "f"
        case Kind.FLOAT | Kind.DOUBLE if not math.isfinite(value):
            return "NaN" if math.isnan(value) else str(value).replace("inf", "Infinity")
        case Kind.MONEY:
            return f"{'-' * (value < 0)}${abs(value) // 100:,}.{abs(value) % 100:02}"
        case Kind.BYTES:
            return f"\\x{value.hex()}"
        case Kind.TIME:
            return _time(value)
        case Kind.DATE:
            return _INFINITE.get(value) or _dated(value, "")
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            days, micros = divmod(value, _DAY_US)
            return _INFINITE.get(value) or _dated(days, f" {_time(micros)}{'+00' * (kind is Kind.TIMESTAMPTZ)}")
    return str(value)


def _dated(days: int, time: str) -> str:
    cycles, days = divmod(days, _CYCLE_DAYS)
    day = date(1970, 1, 1) + timedelta(days)
    year = day.year + cycles * _CYCLE_YEARS
    return f"{year:04}-{day:%m-%d}{time}" if year > 0 else f"{1 - year:04}-{day:%m-%d}{time} BC"


def _time(micros: int) -> str:
    seconds, fraction = divmod(micros, 1_000_000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" + f".{fraction:06}".rstrip("0").rstrip(".")
