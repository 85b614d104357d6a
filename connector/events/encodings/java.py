"""Spells numbers and orders maps as Java does, since Kafka Connect's converters leave that to it.

_native/writers.pxi has the numbers compiled.
"""

import math
import struct
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

from connector.events import pg_text

_SMALLEST_NORMAL = 1e-300  # or a little more


def float_text(number: float, *, single: bool) -> str:
    """The fewest digits that give the same number, as since Java 19. An older one prints more for some numbers."""
    if not math.isfinite(number):
        return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
    sign = "-" if math.copysign(1, number) < 0 else ""
    if not number:
        return f"{sign}0.0"
    shortest = Decimal(_shortest_single(abs(number)) if single else _shortest_double(abs(number)))
    digits = "".join(map(str, shortest.as_tuple().digits)).rstrip("0")
    exponent = shortest.adjusted()
    if not -3 <= exponent < 7:
        return f"{sign}{digits[0]}.{digits[1:] or 0}E{exponent}"
    if exponent < 0:
        return f"{sign}0.{'0' * (-exponent - 1)}{digits}"
    return f"{sign}{digits[: exponent + 1]:0<{exponent + 1}}.{digits[exponent + 1 :] or 0}"


def read_float(text: str, *, single: bool) -> float:
    """Raises ValueError or ArithmeticError."""
    if not (single and math.isfinite(float(text))):
        return float(text)
    try:
        return pg_text.float32(f"{Decimal(text):e}".encode())  # by way of a double, it would be rounded twice
    except pg_text.Unreadable:
        raise ValueError(f"{text} is no float") from None


def decimal_text(unscaled: bytes, scale: int) -> str:
    """BigDecimal's `toString` follows the same specification as Python's."""
    sign, digits, _ = Decimal(int.from_bytes(unscaled, signed=True)).as_tuple()
    return str(Decimal((sign, digits, -scale)))


def in_hash_map_order(keys: Iterable[str]) -> list[str]:
    """As a HashMap gives them back after they were put in this order."""
    keys = list(keys)
    buckets = 16
    while len(keys) > buckets * 3 // 4:
        buckets *= 2

    def bucket(key: str) -> int:
        code = hash_code(key)
        return (code ^ code >> 16) % buckets

    return sorted(keys, key=bucket)


def hash_code(text: str) -> int:
    """Of a String, without its sign."""
    code = 0
    for (unit,) in struct.iter_unpack(">H", text.encode("utf-16-be")):
        code = (31 * code + unit) % 2**32
    return code


def _shortest_double(number: float) -> str:
    """Java gives at least two digits, which shows only in the very smallest numbers."""
    text = repr(number)
    return f"{number:.1e}" if number < _SMALLEST_NORMAL and "." not in text else text


def _shortest_single(number: float) -> str:
    (number,) = struct.unpack("f", struct.pack("f", number))
    for places in range(1, 8):
        with suppress(pg_text.Unreadable):  # it was rounded up past the largest float
            if pg_text.float32(text := f"{number:.{places}e}".encode()) == number:
                return text.decode()
    return f"{number:.8e}"
