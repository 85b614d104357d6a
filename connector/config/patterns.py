"""Table names and patterns as the config writes them: `sales.orders`, `sales.*`, `"odd.name".t`, `/regex/`."""

import re
from dataclasses import dataclass, field
from functools import cache

from connector.config.limits import COMPARISONS_MAX, PATTERN_CHARACTERS_MAX, PATTERN_INSTRUCTIONS_MAX, PATTERNS_MAX
from connector.config.regex import BadRegex, Regex, glob, regex
from connector.errors import BadSetting, SettingPath
from connector.model.names import TableName

_PART = r'"(?:[^"]|"")++"|[^".]++'
_GLOB_SEPARATOR = "\0"  # no name contains NUL, so a `*` cannot match across the schema and the table


@dataclass(frozen=True)
class Pattern:
    name: TableName | None  # set if there is no wildcard
    _source: str | tuple[str, ...] = ""  # equal for equal patterns, however they are quoted
    _regex: Regex | None = field(default=None, compare=False)
    _separator: str = "."  # between the schema and the table
    wild_parts: tuple[str, ...] = ()  # "schema" and "table", as far as they have a `*`

    def matches(self, name: TableName) -> bool:
        if self._regex is None:
            return name == self.name
        return self._regex.matches(self._separator.join(name))

    def matches_text(self, text: str) -> bool:
        """For a regular expression that is about something else than tables."""
        return self._regex is not None and self._regex.matches(text)

    @property
    def size(self) -> int:
        return self._regex.size if self._regex else 0


@cache
def pattern(text: str) -> Pattern:
    """Names are case-sensitive, and the default schema is `public`. A `/regex/` is read as Debezium reads it."""
    try:
        return _parsed(text.strip())
    except BadRegex as error:
        shown = text if len(text) <= 100 else f"{text[:100]}..."
        raise BadRegex(f"`{shown}` {error.problem}", error.fix) from None


def _parsed(text: str) -> Pattern:
    if slashed := re.fullmatch("/(.+)/", text, re.DOTALL):
        return Pattern(None, slashed[1], regex(slashed[1]))
    if len(text) > PATTERN_CHARACTERS_MAX:
        raise BadRegex(f"is longer than {PATTERN_CHARACTERS_MAX:,} characters", "write one table for each entry")
    parts = re.fullmatch(rf"(?:({_PART})\.)?({_PART})", text)
    if not parts or "," in re.sub(r'"[^"]*"', "", text):
        raise ValueError(
            f"{text[:200]!r} is not a table name. Write one `schema.table` for each entry, with `*` for any "
            "characters, and double quotes around a part that holds a dot or a comma"
        )
    schema, table = (_literal_runs(part) for part in parts.groups("public"))
    if len(schema) == len(table) == 1:
        return Pattern(TableName(schema[0], table[0]))
    runs = [*schema[:-1], schema[-1] + _GLOB_SEPARATOR + table[0], *table[1:]]
    wild_parts = tuple(name for name, part in (("schema", schema), ("table", table)) if len(part) > 1)
    return Pattern(None, tuple(runs), glob(runs), _GLOB_SEPARATOR, wild_parts)


def _literal_runs(part: str) -> list[str]:
    return [part[1:-1].replace('""', '"')] if part.startswith('"') else re.split(r"\*+", part)


class PatternBudget:
    """Compiles a config's patterns one by one, and stops before they take much time or memory together."""

    def __init__(self) -> None:
        self._texts: set[str] = set()
        self._size = 0

    def compile(self, text: str) -> Pattern:
        compiled = pattern(text)
        if text not in self._texts:
            self._texts.add(text)
            self._size += compiled.size
        if self._size > PATTERN_INSTRUCTIONS_MAX:
            raise BadRegex(
                f"the patterns together compile to more than {PATTERN_INSTRUCTIONS_MAX:,} instructions",
                r"use fewer patterns and smaller counts, and `[a-z0-9_]` for `\w`",
            )
        return compiled


def check_cost(texts: dict[SettingPath, str]) -> None:
    """Refuses a config's patterns if they are too much to compile, or to compare with each other."""
    if len(texts) > PATTERNS_MAX:
        raise BadSetting(
            list(texts)[PATTERNS_MAX],
            f"takes the config past {PATTERNS_MAX:,} names and patterns.",
            "replace some of the names with a pattern.",
        )
    budget = PatternBudget()
    names = 0
    for path, text in texts.items():
        try:
            if budget.compile(text).name and path[0] == "tables":
                names += 1
        except BadRegex as error:
            # A failure may have cost as much as the whole budget, so the first one ends the check.
            raise BadSetting(path, f"{error.problem}.", f"{error.fix}.") from None
        except ValueError:
            continue  # the settings' own validation reports it, with all other mistakes
    exclusions = sum(path[0] == "exclude_tables" for path in texts)
    if names * exclusions > COMPARISONS_MAX:
        raise BadSetting(
            ("exclude_tables",),
            f"has {exclusions:,} entries for {names:,} names in `tables`, which is over {COMPARISONS_MAX:,} pairs.",
            "replace some of the entries with a pattern.",
        )
