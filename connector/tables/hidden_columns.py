"""Which columns are left out although the config does not name them, since they could show a hidden value.

Such a column is *withheld*: it is computed from a hidden column, or it may be one. That is stored, since the catalog
forgets it: DROP EXPRESSION leaves a plain column with the computed values. A column stays withheld until the config
no longer hides the column that it could show, or says `publish: true`.

Shown by tests/unit/tables/test_columns.py and tests/system/tables/test_hidden_columns.py.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from connector.config import TableSettings
from connector.errors import Fatal
from connector.model.names import TableName
from connector.model.tables import Column, Table
from connector.state.tables import CaptureState, SeenColumns, Withheld


class HiddenTable(NamedTuple):
    """What is needed to recognise a copy of a table that has hidden columns."""

    name: TableName
    hidden_names: set[str]
    column_names: set[str]
    oids: set[int]  # of tables that are known to hold its values


def hidden_names(entry: TableSettings) -> list[str]:
    return [*entry.exclude, *(name for name, column in entry.columns.items() if column.mask)]


def hidden_numbers(hidden: Collection[str], numbers: Mapping[str, int], names: Mapping[int, str]) -> dict[int, str]:
    """The columns that the config hides, with its name for each: those that have such a name, or first had it."""
    by_name = {number: name for number, name in names.items() if name in hidden}
    return by_name | {number: name for name, number in numbers.items() if name in hidden}


def withheld(
    entry: TableSettings,
    table: Table,
    numbers: Mapping[str, int],
    earlier: SeenColumns | None,
    inherited: Mapping[str, Withheld],
    key: Collection[str],
) -> dict[int, Withheld]:
    """The table's withheld columns, by number.

    `earlier` describes this table, or the one whose place it has taken. `inherited` is keyed by present column names.
    """
    names = {attribute.number: attribute.name for attribute in table.attributes}
    hidden = hidden_numbers(hidden_names(entry), numbers, names)
    found = {number: inherited[name] for number, name in names.items() if name in inherited}
    if earlier and earlier.oid == table.oid:
        found |= revealing(entry, earlier, hidden)
    elif earlier:
        found |= in_copy(table, earlier, revealing(entry, earlier, {}), key)
    published = {numbers.get(name) for name, column in entry.columns.items() if column.publish}
    found = {number: each for number, each in found.items() if number not in published}

    causes = {names[number]: each.hidden for number, each in found.items() if number in names}
    causes |= {names[number]: (name,) for number, name in hidden.items() if number in names}
    for attribute in table.attributes:
        sources = tuple(sorted({name for source in attribute.sources for name in causes.get(source, ())}))
        was = found.get(attribute.number)
        if sources and attribute.number not in published:
            found[attribute.number] = Withheld(why="derived", hidden=sources)
        elif attribute.generated and was and was.why == "derived":
            del found[attribute.number]  # SET EXPRESSION has computed its values anew
    return {
        number: each.model_copy(update={"name": names.get(number, each.name)})
        for number, each in sorted(found.items())
        if number not in hidden
    }


def revealing(entry: TableSettings, seen: SeenColumns, hidden_now: Mapping[int, str]) -> dict[int, Withheld]:
    """The columns of `seen` that hold, or could show, what the config hides today."""
    hidden = hidden_names(entry)
    # The config may have caught up with a rename, and have another name for the same column.
    renamed = {name: hidden_now[number] for name, number in seen.numbers.items() if number in hidden_now}
    found = {}
    for number, each in seen.withheld.items():
        if causes := tuple(renamed.get(name, name) for name in each.hidden if name in hidden or name in renamed):
            found[number] = each.model_copy(update={"hidden": causes})
    names = {number: column.name for number, column in seen.columns.items()}
    for number, name in hidden_numbers(hidden, seen.numbers, names).items():
        found[number] = Withheld(why="suspect", hidden=(name,), name=names.get(number, ""))
    return found


def in_copy(
    table: Table, original: SeenColumns, hidden: Mapping[int, Withheld], key: Collection[str]
) -> dict[int, Withheld]:
    """The columns of another table that may hold the `hidden` ones of `original`."""
    by_name = by_likeness(table.row_type.columns, original, hidden, key)
    return {attribute.number: by_name[attribute.name] for attribute in table.attributes if attribute.name in by_name}


def by_likeness(
    columns: Sequence[Column], original: SeenColumns, hidden: Mapping[int, Withheld], key: Collection[str]
) -> dict[str, Withheld]:
    """The names of the `columns` that may hold the `hidden` ones of `original`.

    Used where column numbers cannot be compared: for a copy of a table, or for rows of one that has been dropped.
    """
    found: dict[str, Withheld] = {}
    for number, each in hidden.items():
        # A generated column that the server did not stream may be a plain one in a copy.
        was_generated = [each.name] if each.why == "derived" else []
        names = _may_be(number, columns, original, key) if number in original.columns else was_generated
        for name in names:
            why = each.why if name == each.name else "suspect"
            causes = {*each.hidden, *(found[name].hidden if name in found else ())}
            found[name] = Withheld(why=why, hidden=tuple(sorted(causes)))
    return found


def _may_be(number: int, columns: Sequence[Column], original: SeenColumns, key: Collection[str]) -> Iterator[str]:
    """The names that the column `number` may have now. It can be renamed, and moves forward as others are dropped."""
    known = [column for _, column in sorted(original.columns.items())]
    hidden = original.columns[number]
    last_place = known.index(hidden)
    front = [column.name for column in columns[: last_place + 1]]
    if hidden.name in front and _is_subsequence(front, [column.name for column in known]):
        yield hidden.name
        return
    types = {column.name: column.type for column in known}
    has_its_name = any(column.name == hidden.name for column in columns)
    unmoved = len(list(takewhile(lambda place: front[place] == known[place].name, range(len(front)))))
    for place, column in enumerate(columns):
        is_as_it_was = types.get(column.name) in ("", column.type.spelling)
        is_elsewhere = place > last_place or (has_its_name and place < unmoved)
        has_another_type = hidden.type not in ("", column.type.spelling)
        then = known[place] if place < len(known) else None
        is_the_key = column.name in key or (then and then.name in key and then.type == column.type.spelling)
        is_another = is_the_key or (is_as_it_was and (is_elsewhere or has_another_type))
        if column.name == hidden.name or not is_another:
            yield column.name


def _is_subsequence(part: Iterable[str], whole: Iterable[str]) -> bool:
    rest = iter(whole)
    return all(name in rest for name in part)


def hidden_table(state: CaptureState | None, name: TableName, now: Table | None, hidden: Iterable[str]) -> HiddenTable:
    """`hidden` are the present names of the hidden columns of `now`."""
    found = HiddenTable(name, set(hidden), set(now.row_type.column_names if now else ()), set())
    if state and state.seen and (state.seen.hidden or state.hidden_names):
        found.hidden_names.update(state.seen.hidden, state.hidden_names)
        found.column_names.update((column.name for column in state.seen.columns.values()), state.hidden_names)
        found.oids.update([state.oid], state.copies, state.seen.partitions)
    return found


def is_copy_of(table: Table, hidden: Collection[str], original: HiddenTable) -> bool:
    """A swap, a detached partition or a backup makes a copy. `hidden` are the columns that `table` hides itself."""
    names = set(table.row_type.column_names)
    shows_a_hidden_name = bool(names & original.hidden_names - set(hidden))
    if table.oid in original.oids:
        return shows_a_hidden_name or not hidden
    return shows_a_hidden_name and 2 * len(names & original.column_names) > len(names)


def as_a_problem(table: Table, original: HiddenTable) -> Fatal:
    column = min(original.hidden_names & set(table.row_type.column_names) or original.hidden_names)
    return Fatal(
        f'{table.name} looks like a copy or a part of {original.name}, whose column "{column}" is hidden.',
        "give it an entry of its own in `tables`, or list it in `exclude_tables`.",
    )


def in_words(table: TableName, each: Withheld) -> str:
    column = each.name
    hidden = " and ".join(f'"{name}"' for name in each.hidden)
    publish = f"`columns: {{{json.dumps(column)}: {{publish: true}}}}`"
    if each.why == "derived":
        left_out = f'The column "{column}" of {table} is left out, since it is computed from {hidden}'
        return f"{left_out}. To publish it: {publish}"
    return (
        f'Cannot tell which column of {table} holds the hidden {hidden}, so "{column}" is left out. '
        f"Write the hidden column's present name in the table's entry, or if this is another: {publish}"
    )
