"""Dates, times and intervals, in each of Debezium's modes."""

import re
from decimal import Decimal
from typing import Any

from connector.events import pg_text
from connector.events.envelopes.debezium.connect_type import ConnectType, converted
from connector.events.pg_text import (
    DAY_US,
    LONG_MAX,
    LONG_MIN,
    clamped,
    date_text,
    iso_text,
    text_of_iso,
    time_text,
    timestamp_text,
)
from connector.events.plan import Kind, Value
from connector.events.schema import (
    CONNECT,
    INT32,
    INT64,
    STRING,
    named,
)

_TIME = "io.debezium.time."
_MONTH_US = 2_629_800_000_000
# The values that Debezium writes for infinity. No finite PostgreSQL value maps to them.
_INFINITE_DAYS = {"infinity": 2146033979, "-infinity": -2147472691}
_INFINITE_MILLIS = {"infinity": 9223372036825200000, "-infinity": -9223372036832400000}
_INFINITE_LONGS = {"infinity": LONG_MAX, "-infinity": LONG_MIN}
_INFINITE_ISO = {"infinity": "+292278994-08-16T23:00:00Z", "-infinity": "-292275055-05-16T23:00:00Z"}
_INFINITE_ISO_DAYS = {"infinity": "+5877611-06-21Z", "-infinity": "-5877611-06-22Z"}
_INTERVAL = re.compile(r"P(?:(-?\d+)Y)?(?:(-?\d+)M)?(?:(-?\d+)D)?(?:T(?:(-?\d+)H)?(?:(-?\d+)M)?(?:(-?[\d.]+)S)?)?")


def date(mode: str) -> ConnectType:
    def read(text: str) -> Value:
        return clamped(_INFINITE_DAYS.get(text) or pg_text.days_of_date(text.encode()), -(2**31), 2**31 - 1)

    if mode == "isostring":
        return _iso("IsoDate", _INFINITE_ISO_DAYS, "1970-01-01Z")
    schema = named(INT32, f"{CONNECT if mode == 'connect' else _TIME}Date")
    return converted(
        schema, read, 0, lambda days: _infinity_text(_INFINITE_DAYS, days) or date_text(days), kind=Kind.DATE
    )


def time(mode: str, precision: int) -> ConnectType:
    if mode == "isostring":
        return _iso("IsoTime", {}, "00:00:00Z")
    unit_ns, prefix = _unit(mode, in_millis=mode == "adaptive" and precision <= 3)
    schema = named(INT32 if unit_ns > 1000 else INT64, f"{prefix}Time")

    def read(text: str) -> Value:
        units, rest = divmod(1000 * pg_text.micros_of_time(text.encode()), unit_ns)
        return Value(units, not rest)

    fast = {"kind": Kind.TIME} if unit_ns == 1000 else {}
    return converted(schema, read, 0, lambda units: time_text(units * unit_ns // 1000), **fast)


def timestamp(mode: str, precision: int) -> ConnectType:
    if mode == "isostring":
        return _iso("IsoTimestamp", _INFINITE_ISO, "1970-01-01T00:00:00Z")
    unit_ns, prefix = _unit(mode, in_millis=mode.startswith("adaptive") and precision <= 3)
    infinite = _INFINITE_MILLIS if unit_ns > 1000 else _INFINITE_LONGS

    def read(text: str) -> Value:
        if text in infinite:
            return Value(infinite[text])
        units, rest = divmod(1000 * pg_text.micros_of_timestamp(text.encode(), zoned=False), unit_ns)
        return Value(min(max(units, LONG_MIN), LONG_MAX), LONG_MIN < units < LONG_MAX and not rest)

    def text(units: int) -> str:
        return _infinity_text(infinite, units) or timestamp_text(units * unit_ns // 1000, "")

    schema = named(INT64, f"{prefix}Timestamp")
    return converted(
        schema, read, 0, text, **({"kind": Kind.TIMESTAMP, "unit_us": unit_ns // 1000} if unit_ns > 1 else {})
    )


def timestamptz(precision: int) -> ConnectType:
    def read(text: str) -> Value:
        if text in _INFINITE_LONGS:
            return Value(text)
        pg_text.micros_of_timestamp(text.encode(), zoned=True)
        whole, _, fraction = iso_text(text.replace("+00", "")).partition(".")
        return Value(f"{whole}.{fraction:0<{precision}}".rstrip(".") + "Z")

    def text(iso: str) -> str:
        return iso if iso in _INFINITE_LONGS else text_of_iso(iso, "+00")

    schema = named(STRING, f"{_TIME}ZonedTimestamp")
    return converted(schema, read, "1970-01-01T00:00:00Z", text, kind=Kind.ZONED, precision=precision)


def timetz() -> ConnectType:
    def read(text: str) -> Value:
        local, sign, offset = re.split("([+-])", text)
        east_s = sum(int(part) * unit for part, unit in zip(offset.split(":"), (3600, 60, 1), strict=False))
        micros = pg_text.micros_of_time(local.encode()) - int(f"{sign}{east_s}") * 1_000_000
        return Value(time_text(micros % DAY_US if east_s else micros) + "Z")

    return converted(named(STRING, f"{_TIME}ZonedTime"), read, "00:00:00Z")


def interval(mode: str) -> ConnectType:
    zero = "P0Y0M0DT0H0M0S" if mode == "string" else 0

    def read(text: str) -> Value:
        if text in _INFINITE_LONGS:
            return Value(zero, exact=False)
        if not (parts := _INTERVAL.fullmatch(text)):
            raise ValueError(text)
        if mode == "string":
            return Value("P{}Y{}M{}DT{}H{}M{}S".format(*parts.groups("0")))
        units_us = 12 * _MONTH_US, _MONTH_US, DAY_US, 3_600_000_000, 60_000_000, 1_000_000
        micros = sum(Decimal(count) * unit for count, unit in zip(parts.groups("0"), units_us, strict=True))
        return clamped(int(micros), LONG_MIN, LONG_MAX)

    schema = named(STRING, f"{_TIME}Interval") if mode == "string" else named(INT64, f"{_TIME}MicroDuration")
    return converted(schema, read, zero)


def _unit(mode: str, *, in_millis: bool) -> tuple[int, str]:
    """Returns the unit in nanoseconds, and the prefix of the type's name."""
    if mode == "connect" or in_millis:
        return 1_000_000, CONNECT if mode == "connect" else _TIME
    return (1, f"{_TIME}Nano") if mode == "nanoseconds" else (1000, f"{_TIME}Micro")


def _infinity_text(marks: dict[str, Any], datum: Any) -> str | None:
    return next((text for text, mark in marks.items() if mark == datum), None)


def _iso(name: str, infinite: dict[str, str], zero: str) -> ConnectType:
    return converted(
        named(STRING, f"{_TIME}{name}"),
        lambda text: (
            Value(zero, exact=False) if text == "24:00:00" else Value(infinite.get(text) or f"{iso_text(text)}Z")
        ),
        zero,
        lambda iso: _infinity_text(infinite, iso) or text_of_iso(iso, ""),
    )
