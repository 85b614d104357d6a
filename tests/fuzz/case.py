from collections.abc import Callable
from typing import NamedTuple

# One of each form that PostgreSQL prints.
VALUES = [
    *(b"t", b"-12", b"1.5e+10", b"-$1,234.50", b"0044-03-15 BC", b"01:02:03.04", b"2020-01-02 03:04:05.6+00"),
    *(b"2020-01-02 03:04:05", b"\\x00ff", b"[1,2.5]", b"-12.30", b"NaN", b"infinity", b'{"a":[1e5,"\\n"]}'),
    "größe 😀".encode(),
]


class Case(NamedTuple):
    """A target is a list of these. An input's first two bytes pick one, and `check` gets the rest."""

    check: Callable[[bytes], object]
    examples: list[bytes]
