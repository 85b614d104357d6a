"""Reads the Debezium properties that choose key columns and hide columns."""

import re
from collections.abc import Iterator

from connector.commands.import_debezium.properties import Properties
from connector.model.names import TableName

# WORD is a literal name within a regular expression. Users seldom escape the dot between two names.
WORD = r"(?:\w|\\\$|-)++"
TABLE = rf"({WORD})\\?\.({WORD})"

_BY_HAND = "it has a regular expression. Write `{}` in each table's entry instead"


def plain_name(match: re.Match[str]) -> TableName:
    """The name in a match that begins with TABLE."""
    return TableName(match[1].replace("\\", ""), match[2].replace("\\", ""))


def keys(properties: Properties) -> Iterator[tuple[TableName, list[str]]]:
    for entry in filter(str.strip, properties.take("message.key.columns").split(";")):
        table, _, columns = (part.strip() for part in entry.partition(":"))
        names = [name.strip() for name in columns.split(",")]
        parts = re.fullmatch(TABLE, table)
        if parts and all(re.fullmatch(WORD, name) for name in names):
            yield plain_name(parts), [name.replace("\\", "") for name in names]
        else:
            properties.refuse("message.key.columns", _BY_HAND.format("key"))


def hidden(properties: Properties) -> Iterator[tuple[TableName, str]]:
    """Yields each column that Debezium excludes, masks or truncates.

    A property whose columns cannot be listed by name is added to `properties.exposing`.
    """
    yield from _listed(properties, "column.exclude.list", "column.exclude.list", "column.blacklist")
    for name in properties.names(r"column\.(mask|truncate)\..*"):
        shown = _without_salt(name)
        properties.refuse(shown, "Walferry cannot give the same values, so it excludes these columns. See `mask`")
        yield from _listed(properties, shown, name)
    if properties.take("column.include.list", "column.whitelist"):
        properties.refuse_as_exposing("column.include.list", "list the other columns under each table's `exclude`")
    for name in properties.names(r"(?i).*(column|table|schema)s?[._](exclude|include|mask|truncate|black|white).*"):
        properties.take(name)
        properties.refuse_as_exposing(_without_salt(name), "it looks meant to hide something. Check its spelling")


def _without_salt(name: str) -> str:
    """The salt of a hash is a secret, and is a part of the property's name."""
    return re.sub(r"(?<=\.salt\.).*", "...", name, flags=re.DOTALL)


def _listed(properties: Properties, shown: str, *names: str) -> Iterator[tuple[TableName, str]]:
    for entry in properties.take_list(*names):
        if parts := re.fullmatch(rf"\^?{TABLE}\\?\.({WORD})\$?", entry):
            yield plain_name(parts), parts[3].replace("\\", "")
        else:
            properties.refuse_as_exposing(shown, _BY_HAND.format("exclude"))
