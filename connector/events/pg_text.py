"""Parses PostgreSQL's text for one value into a datum, and prints such values as text again.
_native/pg_text.pxi is the compiled version of the parsers.

Sessions pin DateStyle, TimeZone, bytea_output and lc_monetary, so each type has one text form.
Dates are counted with integers, because `datetime` has no year 0 or 10000.
"""

import hmac
import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, timedelta
from decimal import Context, Decimal
from typing import Any

from connector.events.encodings.json.text import EMBEDDED_DEPTH_MAX, is_valid
from connector.events.plan import Codec, Conversion, Kind, Value
from connector.events.schema import Verbatim

LONG_MIN = -(2**63)
LONG_MAX = 2**63 - 1
DAY_US = 86_400_000_000
FIRST_DAY = -719_162  # 0001-01-01
LAST_DAY = 2_932_896  # 9999-12-31
FIRST_YEAR_BC = 4714
DIMENSIONS_MAX = 6
FLOAT_TEXT_MAX = 40
EXACTLY = Context(prec=200_000)  # more digits than a numeric has

_DATE = rb"(\d{4,7})-(\d\d)-(\d\d)"
_TIME = rb"(\d\d):([0-5]\d):([0-5]\d)(?:\.(\d{1,6}))?"
_INFINITE = {b"infinity": LONG_MAX, b"-infinity": LONG_MIN}


class Unreadable(Exception):
    """The text is not one that PostgreSQL writes for this type."""


def read_value(codec: Codec, text: bytes) -> Value:
    if not codec.conversion:
        return _by_kind(codec, text)
    with suppress(Unreadable):
        if codec.kind is not Kind.CONVERTED and (value := _by_kind(codec, text)).exact:
            return value
    return _converted(codec.conversion, text)


def masked(secret: bytes, text: bytes) -> str:
    return hmac.digest(secret, text, "sha256").hex()


def converted_bytes(conversion: Conversion, encode: Callable[[Any], bytes], text: bytes) -> Value | None:
    """Converts for the compiled transcoder, so the datum comes encoded. Returns None for unreadable text."""
    try:
        datum, exact = _converted(conversion, text)
    except Unreadable:
        return None
    return Value(None if datum is None else encode(datum), exact)


def _converted(conversion: Conversion, text: bytes) -> Value:
    try:
        datum, exact = conversion.read(text.decode(errors="replace"))
    except (ValueError, ArithmeticError, LookupError, struct.error):
        raise Unreadable from None
    return Value(datum, exact and datum is not None and _is_utf8(text))


def _by_kind(codec: Codec, text: bytes) -> Value:
    if codec.is_count:
        return _count(codec, text)
    match codec.kind:
        case Kind.DECIMAL if text == b"NaN":
            return Value(None, exact=False)
        case Kind.DECIMAL:
            return Value(twos_complement(_unscaled(codec, text)))
        case Kind.MONEY:
            return Value(twos_complement(units_of_money(text)))
        case Kind.DATE:
            return clamped(days_of_date(text), FIRST_DAY, LAST_DAY)
        case Kind.TIME:
            return clamped(micros_of_time(text), 0, DAY_US - 1)
        case Kind.TIMESTAMP | Kind.TIMESTAMPTZ:
            micros = _INFINITE.get(text) or micros_of_timestamp(text, zoned=codec.kind is Kind.TIMESTAMPTZ)
            micros, in_range = clamped(micros, FIRST_DAY * DAY_US, (LAST_DAY + 1) * DAY_US - 1)
            return Value(micros // codec.unit_us, exact=in_range and micros % codec.unit_us == 0)
        case Kind.ZONED:
            micros_of_timestamp(text, zoned=True)
            day, time, fraction = _match(rb"(\d{4}-\d\d-\d\d) ([\d:]+)(?:\.(\d+))?\+00", text).groups(b"")
            _require(len(fraction) <= codec.precision)
            return Value(f"{day.decode()}T{time.decode()}.{fraction.decode():0<{codec.precision}}".rstrip(".") + "Z")
        case Kind.MASK:
            return Value(masked(codec.secret, text))
        case Kind.STRING:
            return Value(text.decode(errors="replace"), exact=_is_utf8(text))
        case Kind.ISO:
            return Value(re.sub(r"\+00\Z", "Z", _match(rb"\d{4}-[-\d :.+]{5,30}", text)[0].decode().replace(" ", "T")))
        case Kind.EMBEDDED:
            # A JSON null would look like SQL's, so it gets a remark too.
            fits = _is_utf8(text) and text.strip() != b"null" and is_valid(text.decode(), EMBEDDED_DEPTH_MAX)
            return Value(Verbatim(text.decode())) if fits else Value(None, exact=False)
        case Kind.EXPANDED:
            raise Unreadable
        case Kind.VECTOR:
            assert codec.element
            return Value([_plain(codec.element, item) for item in _match(rb"\[(.*)\]", text)[1].split(b",")])
        case Kind.ARRAY:
            return _array(codec, text)
    return Value(_plain(codec, text))


def _count(codec: Codec, text: bytes) -> Value:
    match codec.kind:
        case Kind.MONEY:
            return Value(units_of_money(text))
        case Kind.DATE:
            return Value(days_of_date(text))
        case Kind.TIME:
            return Value(micros_of_time(text))
    if text in _INFINITE:
        return Value(_INFINITE[text])
    micros = micros_of_timestamp(text, zoned=codec.kind is Kind.TIMESTAMPTZ)
    return Value(min(micros, LONG_MAX), exact=micros < LONG_MAX)


def remark_text(text: bytes) -> str:
    return text.decode() if _is_utf8(text) else text.hex()


def _plain(codec: Codec, text: bytes) -> Any:
    match codec.kind:
        case Kind.BOOLEAN:
            return _match(rb"[tf]", text)[0] == b"t"
        case Kind.INT:
            return _integer(text, bits=32)
        case Kind.LONG:
            return _integer(text, bits=64)
        case Kind.FLOAT:
            return float32(text)
        case Kind.DOUBLE:
            return _double(text)
        case Kind.NUMBER if text in (b"NaN", b"Infinity", b"-Infinity"):
            return text.decode()
        case Kind.NUMBER:
            number = _match(rb"-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d{1,3})?", text)[0].decode()
            return Verbatim("-0.0" if number == "-0" else number)  # or a parser would make it an integer's 0
        case Kind.BYTES:
            digits = _match(rb"\\x([0-9a-f]*)", text)[1]
            _require(len(digits) % 2 == 0)
            return bytes.fromhex(digits.decode())
    raise AssertionError(codec)


def _require(condition: object) -> None:
    if not condition:
        raise Unreadable


def _match(pattern: bytes, text: bytes) -> re.Match[bytes]:
    if match := re.fullmatch(pattern, text, re.DOTALL):
        return match
    raise Unreadable


def _is_utf8(text: bytes) -> bool:
    try:
        text.decode()
    except UnicodeDecodeError:
        return False
    return True


def clamped(number: int, low: int, high: int) -> Value:
    return Value(min(max(number, low), high), exact=low <= number <= high)


def _integer(text: bytes, bits: int) -> int:
    number = int(_match(rb"-?\d{1,19}", text)[0])
    _require(-(2 ** (bits - 1)) <= number < 2 ** (bits - 1))
    return number


def _double(text: bytes) -> float:
    if text in (b"NaN", b"Infinity", b"-Infinity"):
        return float(text)
    _require(len(text) <= FLOAT_TEXT_MAX)
    number = float(_match(rb"-?\d+(\.\d+)?(e[+-]\d{1,3})?", text)[0])
    _require(math.isfinite(number))
    return number


def float32(text: bytes) -> float:
    number = _double(text)
    if not math.isfinite(number):
        return number
    # Rounding to a double and then to a float gets 7.038531e-26 wrong. Rounding to an odd double never does.
    exact = Decimal(text.decode())
    rounded = Decimal(number)
    if exact != rounded and struct.pack("<d", number)[0] % 2 == 0:
        number = math.nextafter(number, math.inf if exact > rounded else -math.inf)
    try:
        single: float = struct.unpack("<f", struct.pack("<f", number))[0]
    except OverflowError:
        raise Unreadable from None
    return single


def _unscaled(codec: Codec, text: bytes) -> int:
    sign, whole, fraction = _match(rb"(-?)(\d+)(?:\.(\d+))?", text).groups(b"")
    whole = whole.lstrip(b"0")
    _require(len(fraction) <= codec.scale and len(whole) + codec.scale <= codec.precision)
    return int(sign + b"0" + whole + fraction.ljust(codec.scale, b"0"))


def units_of_money(text: bytes) -> int:
    """Returns the amount as PostgreSQL stores it, in the currency's smallest unit. The C locale prints every digit."""
    sign, whole, cents = _match(rb"(-?)\$([\d,]+)\.(\d\d)", text).groups()
    return _integer(sign + whole.replace(b",", b"") + cents, bits=64)


def twos_complement(number: int) -> bytes:
    magnitude = ~number if number < 0 else number
    return number.to_bytes(magnitude.bit_length() // 8 + 1, signed=True)


def unscaled_bytes(number: Decimal, scale: int) -> bytes:
    return twos_complement(int(number.scaleb(scale, EXACTLY)))


def days_of_date(text: bytes) -> int:
    return _INFINITE.get(text) or _days(*_match(_DATE + rb"( BC)?", text).groups(b""))


def micros_of_time(text: bytes) -> int:
    return _micros(*_match(_TIME, text).groups(b""))


def micros_of_timestamp(text: bytes, *, zoned: bool) -> int:
    zone = rb"\+00" if zoned else b""
    year, month, day, *time, era = _match(_DATE + b" " + _TIME + zone + rb"( BC)?", text).groups(b"")
    return _days(year, month, day, era) * DAY_US + _micros(*time)


def _days(year_digits: bytes, month_digits: bytes, day_digits: bytes, era: bytes) -> int:
    year, month, day = int(year_digits), int(month_digits), int(day_digits)
    _require(year >= 1 and 1 <= month <= 12 and 1 <= day <= 31 and not (era and year > FIRST_YEAR_BC))
    if era:
        year = 1 - year
    # With years that begin in March, the leap day comes last.
    year, month = (year, month - 3) if month > 2 else (year - 1, month + 9)
    return year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469


def _micros(hours: bytes, minutes: bytes, seconds: bytes, fraction: bytes) -> int:
    micros = ((int(hours) * 60 + int(minutes)) * 60 + int(seconds)) * 1_000_000 + int(fraction.ljust(6, b"0"))
    _require(micros <= DAY_US)
    return micros


def _array(codec: Codec, text: bytes) -> Value:
    assert codec.element
    bounds, body = _match(rb"(\[[^=]*=)?(\{.*)", text).groups()
    outermost: list[Any] = []
    lists = [outermost]  # those that are open
    flat = []
    exact = not bounds
    for opened, element, closed in list(_elements(body, codec.delimiter.encode())):
        for _ in range(opened):
            lists[-1].append([])
            lists.append(lists[-1][-1])
        value = Value(None) if element is None else read_value(codec.element, element)
        lists[-1].append(value.datum)
        flat.append(value.datum)
        exact = exact and value.exact and (codec.keeps_dimensions or len(lists) == 2)
        del lists[len(lists) - closed :]
    return Value(outermost[0] if flat and codec.keeps_dimensions else flat, exact)


def _elements(body: bytes, delimiter: bytes) -> Iterator[tuple[int, bytes | None, int]]:
    """Each element in order, between the numbers of braces that open before it and that close after it."""
    if body == b"{}":
        return
    bare = rb'[^{}"\\%s]+' % re.escape(delimiter)
    item = re.compile(rb'(\{*)(?:"((?:[^"\\]|\\.)*)"|(%s))(\}*)' % bare, re.DOTALL)
    at = depth = 0
    while True:
        if not (match := item.match(body, at)):
            raise Unreadable
        opened, quoted, word, closed = match.groups()
        depth += len(opened)
        _require(depth <= DIMENSIONS_MAX)
        if quoted is not None:
            yield len(opened), re.sub(rb"\\(.)", rb"\1", quoted, flags=re.DOTALL), len(closed)
        else:
            yield len(opened), None if word == b"NULL" else word, len(closed)
        depth -= len(closed)
        at = match.end()
        if depth <= 0:
            _require(depth == 0 and at == len(body))
            return
        _require(body.startswith(delimiter, at))
        at += 1


# The calendar repeats after this long.
_CYCLE_DAYS = 146_097
_CYCLE_YEARS = 400


def money_text(units: int) -> str:
    sign = "-" if units < 0 else ""
    return f"{sign}${abs(units) // 100:,}.{abs(units) % 100:02}"


def timestamp_text(micros: int, zone: str) -> str:
    return date_text(micros // DAY_US, f" {time_text(micros % DAY_US)}{zone}")


def date_text(days: int, time: str = "") -> str:
    cycles, days = divmod(days, _CYCLE_DAYS)
    day = date(1970, 1, 1) + timedelta(days)
    year = day.year + cycles * _CYCLE_YEARS
    return f"{year:04}-{day:%m-%d}{time}" if year > 0 else f"{1 - year:04}-{day:%m-%d}{time} BC"


def time_text(micros: int) -> str:
    seconds, fraction = divmod(micros, 1_000_000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" + f".{fraction:06}".rstrip("0").rstrip(".")


def iso_text(text: str) -> str:
    """A date, a time or a timestamp in ISO 8601, where the year before 1 is 0, and one outside 0 to 9999 has a sign."""
    year, dash, rest = text.removesuffix(" BC").replace(" ", "T").partition("-")
    if dash:
        number = 1 - int(year) if text.endswith(" BC") else int(year)
        year = f"{number:04}" if 0 <= number <= 9999 else f"{number:+05}"
    return f"{year}{dash}{rest}"


def text_of_iso(iso: str, zone: str) -> str:
    """The way back. `zone` takes the place of a Z."""
    text = iso.removesuffix("Z").replace("T", " ")
    if not (dated := re.fullmatch(r"([+-]?\d+)(-.*)", text)):
        return text
    year = int(dated[1])
    return f"{year:04}{dated[2]}{zone}" if year > 0 else f"{1 - year:04}{dated[2]}{zone} BC"
