"""Decides which of a table's values may wait in the held topic, and which of those a replay may publish.

Shown by tests/system/tables/test_held_topic.py.
"""

from collections.abc import Collection, Sequence

from connector.config import TableSettings
from connector.events.plan import ColumnOptions, OptionsByColumn
from connector.model.tables import RowType
from connector.state.holds import HeldColumn, HeldRelation
from connector.state.tables import TableState
from connector.tables import hidden_columns
from connector.tables.columns import EXCLUDED


def held_columns(
    row_type: RowType, numbers: Sequence[set[int]] | None, column_options: OptionsByColumn, doubtful: Collection[str]
) -> tuple[HeldColumn, ...]:
    """`doubtful` are the names of further columns that the config may mean to hide."""
    columns = []
    for at, name in enumerate(row_type.column_names):
        options = column_options.get(name, ColumnOptions())
        own_numbers = tuple(sorted(numbers[at])) if numbers else ()
        if options.mask_secret is not None and not options.excluded:
            columns.append(HeldColumn(numbers=own_numbers, values="hashed"))
        elif options.hides or name in doubtful:
            columns.append(HeldColumn(numbers=own_numbers, values="removed"))
        else:
            columns.append(HeldColumn(numbers=own_numbers, values="plain"))
    return tuple(columns)


def column_numbers(relation: HeldRelation) -> list[set[int]] | None:
    """None if the table was dropped before its changes were held."""
    numbers = [set(column.numbers) for column in relation.columns]
    return numbers if all(numbers) else None


def hidden_by_number(
    relation: HeldRelation, present: OptionsByColumn, entry: TableSettings, state: TableState
) -> dict[str, ColumnOptions]:
    """For a table that the catalog cannot be asked about: the columns that are hidden now under another name."""
    names = {number: column.name for number, column in state.seen.columns.items()} if state.seen else {}
    hidden = {*hidden_columns.hidden_numbers(hidden_columns.hidden_names(entry), state.numbers, names), *state.withheld}
    return {
        name: EXCLUDED
        for name, column in zip(relation.row_type.column_names, relation.columns, strict=True)
        if hidden.intersection(column.numbers) and not present.get(name, ColumnOptions()).hides
    }


def replay_options(relation: HeldRelation, present: OptionsByColumn) -> dict[str, ColumnOptions]:
    """The present settings, but a column is left out if the held topic lacks what they would publish of it."""
    column_options = dict(present)
    for name, column in zip(relation.row_type.column_names, relation.columns, strict=True):
        options = present.get(name, ColumnOptions())
        if column.values == "plain" or options.nullified:
            continue
        is_still_masked = column.values == "hashed" and options.mask_secret is not None
        column_options[name] = options._replace(is_hashed=True) if is_still_masked else EXCLUDED
    return column_options
