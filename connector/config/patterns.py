"""Table names and patterns as the config writes them: `sales.orders`, `sales.*`, `"odd.name".t`."""

import re
from dataclasses import dataclass
from functools import cache

from connector.model import TableName

_PART = r'"(?:[^"]|"")+"|[^".]+'


@dataclass(frozen=True)
class Pattern:
    _schema: re.Pattern[str]
    _table: re.Pattern[str]
    name: TableName | None  # set if there is no wildcard

    def matches(self, name: TableName) -> bool:
        return bool(self._schema.fullmatch(name.schema) and self._table.fullmatch(name.table))


@cache
def pattern(text: str) -> Pattern:
    """Case counts, and a name with no schema is in `public`."""
    parts = re.fullmatch(rf"(?:({_PART})\.)?({_PART})", text.strip())
    if not parts or "," in re.sub(r'"[^"]*"', "", text):
        raise ValueError(
            f"{text!r} is not a table name. Write one `schema.table` for each entry, with `*` for any "
            "characters, and double quotes around a part that holds a dot or a comma"
        )
    schema, table = (_literal_runs(part) for part in parts.groups("public"))
    regexes = (re.compile(".*".join(map(re.escape, runs)), re.DOTALL) for runs in (schema, table))
    exact = TableName(schema[0], table[0]) if len(schema) == len(table) == 1 else None
    return Pattern(next(regexes), next(regexes), exact)


def _literal_runs(part: str) -> list[str]:
    return [part[1:-1].replace('""', '"')] if part.startswith('"') else re.split(r"\*+", part)
