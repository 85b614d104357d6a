"""Debezium's lists of regular expressions become `tables` and `exclude_tables`."""

import json
import re
from collections.abc import Iterator

from connector.commands.importing.properties import Properties
from connector.config.patterns import pattern
from connector.config.writing import scalar
from connector.model import TableName

_WORD = r"(?:\w|\\\$|-)+"
_DOT = r"\\?\."


def table_lines(properties: Properties, *, backfill: bool) -> Iterator[str]:
    schemas = _valid(properties, "schema.include.list", "schema.whitelist")
    tables = _valid(properties, "table.include.list", "table.whitelist")
    included = [_name_or_regex(each) for each in tables] or [_whole_schema(each) for each in schemas] or ["*.*"]
    excluded = [f"/{each}/" for each in _valid(properties, "table.exclude.list", "table.blacklist")]
    excluded += map(_whole_schema, _valid(properties, "schema.exclude.list", "schema.blacklist"))
    if schemas and tables:
        excluded.append(f"/(?!(?:{'|'.join(schemas)})\\.).*/")

    def is_captured(name: TableName) -> bool:
        return any(pattern(each).matches(name) for each in included) and not any(
            pattern(each).matches(name) for each in excluded
        )

    entries: dict[str, dict[str, list[str]]] = {each: {} for each in included}
    for table, setting, columns in _column_settings(properties):
        table = next((each for each in entries if each.lower() == table.lower()), table)
        entries.setdefault(table, {}).setdefault(setting, []).extend(columns)
    yield "tables:"
    for table, settings in entries.items():
        if (name := pattern(table).name) and not is_captured(name):
            continue
        lines = [f"{setting}: {json.dumps(columns, ensure_ascii=False)}" for setting, columns in settings.items()]
        lines += [] if backfill else ["backfill: false"]
        yield f"  - {'table: ' * bool(lines)}{scalar(table)}"
        yield from (f"    {line}" for line in lines)
    if excluded:
        yield from ("exclude_tables:", *(f"  - {scalar(each)}" for each in excluded))


def _column_settings(properties: Properties) -> Iterator[tuple[str, str, list[str]]]:
    by_hand = "it has a regular expression. Write `{}` in each table's entry instead"
    for entry in filter(str.strip, properties.take("message.key.columns").split(";")):
        table, _, columns = (part.strip() for part in entry.partition(":"))
        names = [name.strip() for name in columns.split(",")]
        if re.fullmatch(f"{_WORD}{_DOT}{_WORD}", table) and all(re.fullmatch(_WORD, name) for name in names):
            yield _name_or_regex(table), "key", names
        else:
            properties.refuse("message.key.columns", by_hand.format("key"))
    for entry in properties.take_list("column.exclude.list", "column.blacklist"):
        if parts := re.fullmatch(f"({_WORD}{_DOT}{_WORD}){_DOT}({_WORD})", entry):
            yield _name_or_regex(parts[1]), "exclude", [parts[2].replace("\\", "")]
        else:
            properties.refuse("column.exclude.list", by_hand.format("exclude"))


def _valid(properties: Properties, *names: str) -> list[str]:
    valid = []
    for regex in properties.take_list(*names):
        try:
            re.compile(f"(?:{regex})")
            valid.append(regex)
        except re.error:
            properties.refuse(names[0], f"Python cannot read the regular expression {regex}")
    return valid


def _whole_schema(regex: str) -> str:
    return rf"/{regex if re.fullmatch(_WORD, regex) else f'(?:{regex})'}\..*/"


def _name_or_regex(regex: str) -> str:
    """A plain name stays one, so that its absence is noticed, also if its case is wrong. Its dot is seldom escaped."""
    if parts := re.fullmatch(rf"\^?({_WORD}){_DOT}({_WORD})\$?", regex):
        return f"{parts[1]}.{parts[2]}".replace("\\", "")
    return f"/{regex}/"
