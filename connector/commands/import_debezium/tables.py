"""Debezium's lists of regular expressions become `tables` and `exclude_tables`.

Nothing that Debezium hides may be published. If a list or a column setting cannot be carried over, `tables` is
written as a comment, so the config does not load until someone has completed it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ruamel.yaml.comments import CommentedMap

from connector.commands.import_debezium import columns
from connector.commands.import_debezium.chain import Chain, Entry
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
    table: TableName | None = None  # of a pattern that is for one table, in any case


class Tables(NamedTuple):
    entries: dict[str, Entry]  # by the name or the pattern, in order
    excluded: list[str]
    names: list[TableName | None]  # None stands for a pattern


def table_settings(properties: Properties, topics: TopicCreation, chain: Chain, prefix: str) -> Tables:
    included, placeholders, excluded = _lists(properties)
    listed = _entries(properties, included, excluded, has_placeholders=bool(placeholders))
    wildcards = [table for table in listed if not pattern(table).name]
    of_gates = _gate_patterns(properties, chain, prefix, wildcards, has_others=bool(placeholders))
    entries: dict[str, Entry] = {}
    # The first pattern that matches wins, so those that hide one table's columns stay first.
    for table in sorted(
        listed | dict.fromkeys(of_gates), key=lambda each: each in wildcards and not listed[each].table
    ):
        name, columns_ = pattern(table).name, listed.get(table, _Columns())
        own = name or columns_.table
        shaped = chain.of_table(own) if own else chain.of_pattern(of_gates.get(table))
        if shaped is not None:
            entries[table] = topics.for_entry(None if "outbox" in shaped else name) | _joined(
                properties, columns_, shaped
            )
        elif table in of_gates or (own and wildcards):
            excluded.append(table)
    for table in placeholders:
        entries[table] = topics.for_entry(None) | (chain.of_pattern(None) or {})
    names = [None if isinstance(table, WithReferences) else pattern(table).name for table in entries]
    if len(entries) > 1:  # such a step is for whichever tables have those columns, and an entry by name insists on them
        dropped = {column for each in chain.entries for column in each.get("exclude", ())}
        entries = {
            _as_pattern(table) if dropped & {*each.get("exclude", ())} else table: each
            for table, each in entries.items()
        }
    return Tables(entries, excluded, names)


def in_yaml(properties: Properties, tables: Tables) -> str:
    """`tables`, `exclude_tables` and `include_descendants`."""
    text = "tables:\n" + "".join(_entry(scalar(table), settings) for table, settings in tables.entries.items())
    if properties.exposing:
        text = _commented_out(text, sorted(properties.exposing))
    rest = CommentedMap()
    if tables.excluded:
        rest["exclude_tables"] = tables.excluded
    rest["include_descendants"] = False
    add_comment(rest, "include_descendants", "Debezium captures only the tables that it lists")
    return text + dump(rest)


def _gate_patterns(
    properties: Properties, chain: Chain, prefix: str, wildcards: list[str], *, has_others: bool
) -> dict[str, str]:
    """For each predicate that can match some of the wildcards' tables: an entry's pattern for those, and its regex."""
    if not (wildcards or has_others):
        return {}
    found = {}
    dot = r"\\?\."
    for regex in chain.gates:
        start = re.match(rf"\^?(?:{dot.join(map(re.escape, prefix.split('.')))}|\.[*+]|\[\^\.\][*+]){dot}", regex)
        rest = regex[start.end() :] if start else regex
        plain = re.fullmatch(rf"{TABLE}\$?", rest) if start else None
        is_of_heartbeats = regex.lstrip("^").startswith("__debezium") and "|" not in regex
        if is_of_heartbeats or (plain and not has_others and not _any_matches(wildcards, plain_name(plain))):
            continue
        is_only_one = wildcards == ["*.*"] and len(chain.gates) == 1 and "|" not in regex
        if has_others or not (plain or (is_only_one and start and not start[0].lstrip("^").startswith("."))):
            reason = "Walferry cannot tell which of the listed tables a predicate matches. List them by their names"
            properties.refuse_as_exposing("predicates", reason)
        else:
            found[f"/{rest}/"] = regex
    return found


def _joined(properties: Properties, listed: _Columns, shaped: Entry) -> Entry:
    entry = {"key": listed.key, **shaped, "exclude": [*listed.exclude, *shaped.get("exclude", ())]}
    if "outbox" in shaped:  # its events have a key of their own
        del entry["key"]
    elif listed.key and entry["key"] != listed.key:
        properties.refuse("message.key.columns", "a step takes one of those columns out of the key. See `record_key`")
    return {
        name: list(dict.fromkeys(value)) if isinstance(value, list) else value
        for name, value in entry.items()
        if value != []
    }


def _as_pattern(table: str) -> str:
    name = None if isinstance(table, WithReferences) else pattern(table).name
    return rf"/{re.escape(name.schema)}\.{re.escape(name.table)}/" if name else table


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
            entries[rf"/{re.escape(name.schema)}\.{re.escape(name.table)}/"] = _Columns(exclude=exclude, table=name)
    for text in wildcards:
        entries.setdefault(text, _Columns())
    return entries


def _entry(table: str, settings: Entry) -> str:
    """Its lines of YAML. A connector can have 100,000 entries, which is too many for `dump`."""
    options = [
        f"    {setting}: {json.dumps(value, ensure_ascii=setting == 'topic_config')}\n"
        for setting, value in settings.items()
    ]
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
        raise BadRegex("a comma splits one of its counts into two entries", r"write that comma as `\,`")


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
