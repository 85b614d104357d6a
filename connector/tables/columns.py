"""Which of the config's column settings apply to which column of a row.

Settings go by name, and also follow the column that first had that name. A streamed value is published only if no
column that it can belong to is hidden (tables/column_numbers.py) or withheld (tables/hidden_columns.py).

Shown by tests/unit/tables/test_columns.py and tests/system/tables/test_hidden_columns.py.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from connector.config import Settings, TableSettings
from connector.errors import Fatal
from connector.events.plan import ColumnOptions
from connector.model.names import nearest
from connector.model.tables import ColumnType, RowType, Table
from connector.state.tables import SeenColumns, Withheld
from connector.tables import column_numbers, hidden_columns
from connector.tables.eligibility import no_such_column

_TYPING_MISTAKE = 0.65  # a name that is this similar to a column's counts as a typo
EXCLUDED = ColumnOptions(excluded=True)


class Binding(NamedTuple):
    """A table's config entry, resolved to the table's column numbers."""

    table: Table
    numbers: dict[str, int]  # the column behind each name in the entry
    withheld: dict[int, Withheld]


def configured(settings: Settings, entry: TableSettings) -> dict[str, ColumnOptions]:
    secret = settings.mask_secret.get_secret_value().encode() if settings.mask_secret else None
    column_options = {
        name: ColumnOptions(
            column.rename,
            column.as_,
            secret if column.mask == "hash" else None,
            accept_type=column.accept_type,
            nullified=column.mask == "nullify",
        )
        for name, column in entry.columns.items()
    }
    return column_options | dict.fromkeys(entry.exclude, EXCLUDED)


def bind(
    entry: TableSettings,
    table: Table,
    history: Sequence[SeenColumns],
    key: Collection[str] = (),
    sources: Iterable[Binding] = (),
) -> Binding:
    """`sources` are the tables whose hidden columns this one has too, under the same present names."""
    present = {attribute.name: attribute.number for attribute in table.attributes}
    earlier = next((seen for seen in reversed(history) if seen.oid == table.oid), history[-1] if history else None)
    known: dict[str, int] = {}
    inherited: dict[str, Withheld] = {}
    for source in sources:
        names = {attribute.number: attribute.name for attribute in source.table.attributes}
        known |= {name: present[names[n]] for name, n in source.numbers.items() if names.get(n) in present}
        inherited |= {names[n]: each for n, each in source.withheld.items() if n in names}
        for name in hidden_columns.hidden_names(entry):
            if source.numbers.get(name) in names:
                inherited[names[source.numbers[name]]] = Withheld(why="suspect", hidden=(name,))
    if earlier and earlier.oid == table.oid:
        known |= earlier.numbers
    elif earlier:  # another table has taken its place, so match the columns by their last names
        last_names = {name: earlier.columns[n].name for name, n in earlier.numbers.items() if n in earlier.columns}
        known |= {name: present[last] for name, last in last_names.items() if last in present}
    numbers = {}
    for name in (*entry.columns, *entry.exclude, *(entry.key or ())):
        still_there = known.get(name) in present.values()
        number = known[name] if still_there else present.get(name, known.get(name))
        if number:
            numbers[name] = number
    return Binding(table, numbers, hidden_columns.withheld(entry, table, numbers, earlier, inherited, key))


def hidden_now(entry: TableSettings, binding: Binding) -> set[str]:
    """The present names of the columns that are hidden or withheld."""
    names = {attribute.number: attribute.name for attribute in binding.table.attributes}
    hidden = hidden_columns.hidden_numbers(hidden_columns.hidden_names(entry), binding.numbers, names)
    return {names[number] for number in (*hidden, *binding.withheld) if number in names}


def present_options(wanted: Mapping[str, ColumnOptions], binding: Binding) -> dict[str, ColumnOptions]:
    """The options by column name, for rows that are read from the table as it is now."""
    names = binding.table.streamed_names
    by_number = _by_number(wanted, binding)
    return _renamed_once({name: by_number[number] for number, name in names.items() if number in by_number}, wanted)


def streamed_options(
    row_type: RowType,
    wanted: Mapping[str, ColumnOptions],
    binding: Binding,
    earlier: SeenColumns | None,
    seen: Collection[int],
    possible: Sequence[set[int]] | None = None,
) -> dict[str, ColumnOptions]:
    """The options for streamed rows, by the column names in `row_type`.

    `earlier` is from before those rows, and `seen` has the number of each column that we ever saw.
    """
    table = binding.table
    by_number = _by_number(wanted, binding)
    hides = any(options.hides for options in wanted.values())
    # The `unknown` columns may have been computed from a hidden column when the row was written.
    unknown = set(table.dropped) - set(seen) if hides else set()
    unnamed = (a for a in table.attributes if hides and a.generated and a.number not in binding.numbers.values())
    unknown |= {
        a.number for a in unnamed if not column_numbers.is_unchanged(a.number, table, earlier, table.slots_xmin)
    }

    column_options = {}
    possible = possible or column_numbers.possible_numbers(row_type.column_names, table, earlier)
    for name, numbers in zip(row_type.column_names, possible, strict=True):
        candidates = {by_number.get(number) or (EXCLUDED if number in unknown else None) for number in numbers}
        if options := _strictest(wanted.get(name), candidates):
            column_options[name] = options
    return _renamed_once(column_options, wanted)


def options_by_likeness(
    row_type: RowType,
    entry: TableSettings,
    wanted: Mapping[str, ColumnOptions],
    original: SeenColumns,
    key: Collection[str],
) -> dict[str, ColumnOptions]:
    """The options for rows of a dropped table, whose column numbers the catalog no longer has."""
    followed = {
        original.columns[number].name: wanted[name]
        for name, number in original.numbers.items()
        if number in original.columns and name in wanted
    }
    suspects = hidden_columns.by_likeness(
        row_type.columns, original, hidden_columns.revealing(entry, original, {}), key
    )
    known = {column.name for column in original.columns.values()}
    hides = bool(hidden_columns.hidden_names(entry))
    column_options = {}
    for name in row_type.column_names:
        options = _strictest(wanted.get(name), {followed.get(name)})
        may_be_derived = hides and name not in known and name not in key and not options
        if (name in suspects or may_be_derived) and not (options and options.hides):
            options = EXCLUDED
        if options:
            column_options[name] = options
    return _renamed_once(column_options, wanted)


def _by_number(wanted: Mapping[str, ColumnOptions], binding: Binding) -> dict[int, ColumnOptions]:
    """A column can have the settings of its present name and of a former one. Those that hide more win."""
    by_name = [(attribute.name, attribute.number) for attribute in binding.table.attributes]
    found: dict[int, ColumnOptions] = {}
    for name, number in (*by_name, *binding.numbers.items()):
        options = wanted.get(name)
        other = found.get(number)
        if options and (not other or _strictness(options) > _strictness(other)):
            found[number] = options
    return found | dict.fromkeys(binding.withheld, EXCLUDED)


def _strictness(options: ColumnOptions) -> tuple[bool, bool, bool]:
    return options.excluded, options.nullified, options.hides


def _renamed_once(
    column_options: dict[str, ColumnOptions], wanted: Mapping[str, ColumnOptions]
) -> dict[str, ColumnOptions]:
    """A `rename` follows its column to a new name, and then does not apply to a column that takes the old name."""
    followed = {each.rename for name, each in column_options.items() if each != wanted.get(name)} - {None}
    return {
        name: each._replace(rename=None) if each.rename in followed and each == wanted.get(name) else each
        for name, each in column_options.items()
    }


def _strictest(by_name: ColumnOptions | None, candidates: set[ColumnOptions | None]) -> ColumnOptions | None:
    """`candidates` are the options of the columns that a value can belong to."""
    hiding_ones = {each for each in candidates if each and each.hides}
    only = next(iter(candidates)) if len(candidates) == 1 else None
    if by_name and by_name.excluded:
        return by_name
    if not hiding_ones:
        return by_name or only
    if only:
        return only
    is_masked_anyway = by_name is not None and all(_strictness(by_name) >= _strictness(each) for each in hiding_ones)
    return by_name if is_masked_anyway else EXCLUDED


def under_present_names(
    row_type: RowType, column_options: Mapping[str, ColumnOptions], table: Table, numbers: Sequence[set[int]]
) -> tuple[RowType, dict[str, ColumnOptions]]:
    """An earlier row type with the names that its columns have got since, as far as those are certain and free."""
    present = table.streamed_names
    certain = {
        name: present.get(min(each), name)
        for name, each in zip(row_type.column_names, numbers, strict=True)
        if len(each) == 1
    }
    names = {was: now for was, now in certain.items() if now not in row_type.column_names}
    renamed = tuple(replace(column, name=names.get(column.name, column.name)) for column in row_type.columns)
    options = {names.get(name, name): each for name, each in column_options.items() if name in row_type.column_names}
    return replace(row_type, columns=renamed), options


def chosen_key(entry: TableSettings, table: Table | None, found: Mapping[str, int]) -> list[str] | None:
    """The entry's `key`, by the names that its columns have in `table`."""
    names = table.streamed_names if table else {}
    return None if entry.key is None else [names.get(found.get(name, 0), name) for name in entry.key]


def user_defined_types(row_type: RowType) -> dict[str, ColumnType]:
    return {column.type.source: column.type for column in row_type.columns if column.type.source}


def absent(entry: TableSettings, binding: Binding) -> list[str]:
    """The entry's names that no column ever had. A later migration may add one, but one that looks mistyped raises."""
    accounted_for = {*binding.numbers, *(name for each in binding.withheld.values() for name in each.hidden)}
    missing = [name for name in (*entry.columns, *entry.exclude) if name not in accounted_for]
    others = [a.name for a in binding.table.attributes if a.number not in binding.numbers.values()]
    for name in missing:
        if nearest(name, others, _TYPING_MISTAKE):
            raise no_such_column(binding.table, name)
    return missing


def mistyped_hidden(entry: TableSettings, known: Collection[str], names: Sequence[str]) -> set[str]:
    """Those of `names` that the entry may mean by a hidden name that is neither there nor `known`."""
    missing = [name for name in hidden_columns.hidden_names(entry) if name not in known and name not in names]
    return {name for name in names if any(nearest(meant, [name], _TYPING_MISTAKE) for meant in missing)}


def check_hidden_are_found(entry: TableSettings, binding: Binding) -> None:
    """Raises unless each hidden column exists. Once a table's state is lost, a renamed column cannot be followed."""
    for name in hidden_columns.hidden_names(entry):
        if name not in binding.numbers:
            raise Fatal(
                f'The config hides the column "{name}", and {binding.table.name} has no such column. It may have been '
                "renamed.",
                "write its present name, or remove it from the table's entry.",
            )
