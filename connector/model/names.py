"""Names of tables, and how messages write names and counts."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple


class TableName(NamedTuple):
    schema: str
    table: str

    def __str__(self) -> str:
        return ".".join(map(sql_name, self))


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def sql_name(name: str) -> str:
    """The name as SQL in a message needs it. Queries do their own quoting."""
    plain = re.fullmatch(r"[a-z_][a-z0-9_]*", name) and name not in _RESERVED
    return name if plain else '"' + name.replace('"', '""') + '"'


# Those reserved words that people do use as names.
_RESERVED = frozenset({"check", "column", "default", "end", "from", "group", "limit", "order", "table", "user"})


def nearest(name: str, valid: Iterable[str], likeness: float = 0.5) -> str | None:
    """The valid name that a mistyped one most likely means."""
    by_folded = {each.lower(): each for each in valid}
    matches = get_close_matches(name.lower(), by_folded, n=1, cutoff=likeness)
    return by_folded[matches[0]] if matches else None
