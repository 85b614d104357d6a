"""Table names and patterns as the config writes them: `sales.orders`, `sales.*`, `"odd.name".t`, `/regex/`."""

import re
from dataclasses import dataclass
from functools import cache

from connector.model import TableName

_PART = r'"(?:[^"]|"")+"|[^".]+'


@dataclass(frozen=True)
class Pattern:
    _regex: re.Pattern[str]
    _separator: str  # between the schema and the table
    name: TableName | None  # set if there is no wildcard

    def matches(self, name: TableName) -> bool:
        return bool(self._regex.fullmatch(self._separator.join(name)))


@cache
def pattern(text: str) -> Pattern:
    """Case counts, and a name with no schema is in `public`. A regular expression is read as Debezium reads it."""
    if slashed := re.fullmatch("/(.+)/", text.strip(), re.DOTALL):
        try:
            return Pattern(re.compile(slashed[1], re.IGNORECASE), ".", None)
        except re.error as error:
            raise ValueError(f"{text!r} is not a regular expression: {error}. Mend it") from None
    parts = re.fullmatch(rf"(?:({_PART})\.)?({_PART})", text.strip())
    if not parts or "," in re.sub(r'"[^"]*"', "", text):
        raise ValueError(
            f"{text!r} is not a table name. Write one `schema.table` for each entry, with `*` for any "
            "characters, and double quotes around a part that holds a dot or a comma"
        )
    schema, table = (_literal_runs(part) for part in parts.groups("public"))
    regex = "\0".join(".*".join(map(re.escape, runs)) for runs in (schema, table))
    exact = TableName(schema[0], table[0]) if len(schema) == len(table) == 1 else None
    return Pattern(re.compile(regex, re.DOTALL), "\0", exact)


def _literal_runs(part: str) -> list[str]:
    return [part[1:-1].replace('""', '"')] if part.startswith('"') else re.split(r"\*+", part)
