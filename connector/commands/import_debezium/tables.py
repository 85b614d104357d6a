"""Debezium's lists of regular expressions become `tables` and `exclude_tables`.

Nothing that Debezium hides may be published. If a list or a column setting cannot be carried over, `tables` is
written as a comment, so the config does not load until someone has completed it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml.comments import CommentedMap

from connector.commands.import_debezium import columns
from connector.commands.import_debezium.columns import TABLE, WORD, plain_name
from connector.commands.import_debezium.properties import ENVIRONMENT, Properties
from connector.commands.import_debezium.topic_creation import TopicCreation
from connector.config.limits import COMPARISONS_MAX
from connector.config.patterns import PatternBudget, pattern
from connector.config.regex import BadRegex
from connector.config.writing import WithReferences, add_comment, dump, scalar
from connector.errors import BadUsage
from connector.model.names import TableName


@dataclass
class _Columns:
    key: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)


def table_settings(
    properties: Properties, topics: TopicCreation, *, backfill: bool
) -> tuple[str, list[TableName | None]]:
    """`tables`, `exclude_tables` and `include_descendants`, as YAML. And each entry's table, unless it is a pattern."""
    included, placeholders, excluded = _lists(properties)
    listed = _entries(properties, included, excluded, has_placeholders=bool(placeholders))
    entries = [
        _entry(scalar(table), settings, topics.for_entry(pattern(table).name), backfill=backfill)
        for table, settings in listed.items()
    ]
    entries += (_entry(scalar(each), _Columns(), topics.for_entry(None), backfill=backfill) for each in placeholders)
    tables = "tables:\n" + "".join(entries)
    if properties.exposing:
        tables = _commented_out(tables, sorted(properties.exposing))

    rest = CommentedMap()
    if excluded:
        rest["exclude_tables"] = excluded
    rest["include_descendants"] = False
    add_comment(rest, "include_descendants", "Debezium captures only the tables that it lists")
    return tables + dump(rest), [pattern(table).name for table in listed] + [None] * len(placeholders)


def _commented_out(tables: str, exposing: list[str]) -> str:
    lines = [
        "# This list could publish what Debezium hides, since these properties could not be carried over:",
        *(f"#   {line.removeprefix('  - ')}" for line in dump(exposing).splitlines()),
        "# Complete it as the notes at the end say. Then remove the # before each of its lines.",
        *(f"#{line}" for line in tables.splitlines()),
    ]
    return "\n".join(lines) + "\n"


def _lists(properties: Properties) -> tuple[list[str], list[WithReferences], list[str]]:
    """The patterns to include, the names to include that have a reference, and the patterns to exclude."""
    budget = PatternBudget()

    def converted(name: str, regexes: list[str], convert: Callable[[str], str]) -> list[str]:
        texts = []
        for regex in regexes:
            try:
                _check_means_the_same(regex)
                text = convert(regex)
                budget.compile(text)
            except BadRegex as error:
                properties.refuse_as_exposing(name, f"{error}. That entry and those after it are left out")
                break
            texts.append(text)
        return texts

    schemas = properties.take_list("schema.include.list", "schema.whitelist")
    tables = properties.take_list("table.include.list", "table.whitelist")
    unwanted_tables = properties.take_list("table.exclude.list", "table.blacklist")
    unwanted_schemas = properties.take_list("schema.exclude.list", "schema.blacklist")
    placeholders = _placeholders(properties, tables)
    if tables:
        included = converted(
            "table.include.list", [each for each in tables if each not in placeholders], _name_or_regex
        )
    elif schemas:
        included = converted("schema.include.list", schemas, _whole_schema)
    else:
        included = ["*.*"]
    excluded = converted("table.exclude.list", unwanted_tables, "/{}/".format)
    excluded += converted("schema.exclude.list", unwanted_schemas, _whole_schema)
    if schemas and tables:
        excluded += converted("schema.include.list", ["|".join(map(_unanchored, schemas))], _other_schemas)
    return included, list(dict.fromkeys(placeholders.values())), excluded


def _placeholders(properties: Properties, entries: list[str]) -> dict[str, WithReferences]:
    """Each entry that is a plain name but for references to the environment.

    It becomes a name and no regular expression, so that a variable which holds a whole list is refused at the start.
    """
    found = {
        entry: WithReferences(ENVIRONMENT.sub(r"${\1}", entry).replace("\\.", "."))
        for entry in entries
        if ENVIRONMENT.search(entry) and re.fullmatch(r"(?:\w++|\\?\.|-)++", ENVIRONMENT.sub("_", entry))
    }
    if found:
        properties.remark("table.include.list", "its references stay, and each entry must give one table's plain name")
    return found


def _entries(
    properties: Properties, included: list[str], excluded: list[str], *, has_placeholders: bool
) -> dict[str, _Columns]:
    """Debezium ignores case, so a table's column settings go into each entry that could capture it."""
    spellings: dict[TableName, TableName] = {}
    settings: dict[TableName, _Columns] = defaultdict(_Columns)
    for name, key in columns.keys(properties):
        spellings.setdefault(_folded(name), name)
        settings[_folded(name)].key += key
    for name, column in columns.hidden(properties):
        spellings.setdefault(_folded(name), name)
        settings[_folded(name)].exclude.append(column)
    if settings and has_placeholders:
        reason = "a reference hides which table it names, so write the columns' settings in that entry"
        properties.refuse_as_exposing("table.include.list", reason)

    names = [exact for text in included if (exact := pattern(text).name)]
    wildcards = [text for text in included if not pattern(text).name]
    if (len(names) + len(settings)) * (len(wildcards) + len(excluded)) > COMPARISONS_MAX:
        raise BadUsage(
            f"The connector's table names and regular expressions make more than {COMPARISONS_MAX:,} pairs.",
            "join some of the expressions with `|`.",
        )
    listed = set(map(_folded, names))
    by_wildcard = [spellings[name] for name in settings if _any_matches(wildcards, spellings[name])]
    names += [name for name in by_wildcard if _folded(name) not in listed]

    entries = {}
    for name in names:
        if not _any_matches(excluded, name):
            entries[".".join(name)] = settings.get(_folded(name), _Columns())
    # A wildcard also captures a table whose name differs only in case. The first pattern that matches wins.
    for name in by_wildcard:
        if (exclude := settings[_folded(name)].exclude) and not _any_matches(excluded, name):
            entries[rf"/{re.escape(name.schema)}\.{re.escape(name.table)}/"] = _Columns(exclude=exclude)
    for text in wildcards:
        entries.setdefault(text, _Columns())
    return entries


def _entry(table: str, settings: _Columns, topic_settings: dict[str, Any], *, backfill: bool) -> str:
    """Its lines of YAML. A connector can have 100,000 entries, which is too many for `dump`."""
    options = [
        f"    {setting}: {json.dumps(list(dict.fromkeys(names)), ensure_ascii=False)}\n"
        for setting, names in (("key", settings.key), ("exclude", settings.exclude))
        if names
    ]
    options += (f"    {setting}: {json.dumps(value)}\n" for setting, value in topic_settings.items())
    if not backfill:
        options.append("    backfill: false\n")
    return f"  - table: {table}\n{''.join(options)}" if options else f"  - {table}\n"


def _any_matches(patterns: list[str], name: TableName) -> bool:
    return any(pattern(text).matches(name) for text in patterns)


def _folded(name: TableName) -> TableName:
    return TableName(name.schema.lower(), name.table.lower())


def _check_means_the_same(regex: str) -> None:
    """Refuses syntax that RE2 would take as plain text, since an exclusion with it would match nothing."""
    if "${" in regex:
        raise BadRegex("it has a reference that Walferry cannot follow", "write the list itself")
    if "&&" in regex:
        raise BadRegex("it has Java's `&&`", "list the characters instead")
    if re.search(r"(?<!\\)\{[0-9]++$", regex):
        raise BadRegex("a comma parts one of its counts into two entries", r"write that comma as `\,`")


def _name_or_regex(regex: str) -> str:
    """A plain name stays an exact name, so that Walferry reports a table that is missing or differs in case."""
    if parts := re.fullmatch(rf"\^?{TABLE}\$?", regex):
        return ".".join(plain_name(parts))
    return f"/{regex}/"


def _whole_schema(regex: str) -> str:
    regex = _unanchored(regex)
    _check_has_no_end_anchor(regex)
    return rf"/{regex}\..*/" if re.fullmatch(WORD, regex) else rf"/(?:{regex})\..*/"


def _other_schemas(regex: str) -> str:
    _check_has_no_end_anchor(regex)
    return rf"/(?!(?:{regex})\.).*/"


def _unanchored(regex: str) -> str:
    regex = regex.removeprefix("^")
    return regex if regex.endswith(r"\$") else regex.removesuffix("$")


def _check_has_no_end_anchor(regex: str) -> None:
    """The table's name follows the schema's in our pattern, so such an anchor would never match."""
    if re.search(r"(?<!\\)\$|\\[zZ]", regex):
        raise BadRegex("it has `$` inside an expression for schemas", r"write the pattern as `/schema\..*/`")
