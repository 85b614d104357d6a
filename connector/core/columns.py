"""Which of the config's column settings apply to which column of a row.

Settings go by name, and also follow the column that first had that name. So renaming an excluded or
masked column, even twice, or giving its name to another, lets no value out.

Shown by tests/unit/test_columns.py and tests/system/test_shaping.py.
"""

from collections.abc import Iterable, Mapping

from connector.avro.schema import Treatment
from connector.config import Settings, TableSettings
from connector.core.fitness import no_such_column
from connector.errors import Fatal, nearest
from connector.model import ColumnType, Shape, Table
from connector.state import TopicState

_TYPING_MISTAKE = 0.65


def configured(settings: Settings, entry: TableSettings) -> dict[str, Treatment]:
    secret = settings.mask_secret.get_secret_value().encode() if settings.mask_secret else None
    treatments = {
        name: Treatment(column.rename, column.as_, secret if column.mask else None, accept_type=column.accept_type)
        for name, column in entry.columns.items()
    }
    return treatments | dict.fromkeys(entry.exclude, Treatment(excluded=True))


def numbers(entry: TableSettings, table: Table, state: TopicState | None) -> dict[str, int]:
    """The attnum behind each name in the entry."""
    present = {attribute.name: attribute.number for attribute in table.attributes}
    known = state.numbers if state else {}
    if state and state.seen and state.oid != table.oid:  # after a swap, by what the columns were last called
        last = {name: state.seen.columns[n].name for name, n in known.items() if n in state.seen.columns}
        known = {name: present[was] for name, was in last.items() if was in present}
    found = {}
    for name in (*entry.columns, *entry.exclude, *(entry.key or ())):
        still_there = known.get(name) in present.values()
        if number := known[name] if still_there else present.get(name, known.get(name)):
            found[name] = number
    return found


def chosen_key(entry: TableSettings, table: Table | None, found: Mapping[str, int]) -> list[str] | None:
    """The entry's `key`, by the names that its columns have in `table`."""
    names = table.streamed_names if table else {}
    return None if entry.key is None else [names.get(found.get(name, 0), name) for name in entry.key]


def own_types(shape: Shape) -> dict[str, ColumnType]:
    return {column.type.source: column.type for column in shape.columns if column.type.source}


def absent(entry: TableSettings, table: Table, found: Mapping[str, int]) -> list[str]:
    """Names that no column ever had. One may be set ahead of its migration, unless it looks mistyped."""
    missing = [name for name in (*entry.columns, *entry.exclude) if name not in found]
    others = [attribute.name for attribute in table.attributes if attribute.number not in found.values()]
    for name in missing:
        if nearest(name, others, _TYPING_MISTAKE):
            raise no_such_column(table, name)
    return missing


def check_not_a_copy(table: Table, treatments: Mapping[str, Treatment], hiding: Iterable[TopicState]) -> None:
    """For a table that is new to a pattern. A swap, a detached partition or a backup makes one with hidden values."""
    names = set(table.shape.column_names)
    for state in hiding:
        assert state.seen
        shown = sorted(name for name in names & state.seen.hidden if not treatments.get(name, Treatment()).hides)
        if shown and 2 * len(names & {column.name for column in state.seen.columns.values()}) > len(names):
            raise Fatal(
                f'{table.name} looks like a copy or a part of {state.table}, whose column "{shown[0]}" is hidden.',
                "give it an entry of its own in `tables`, or list it in `exclude_tables`.",
            )


def check_hidden_are_found(entry: TableSettings, table: Table, found: Mapping[str, int]) -> None:
    """For a table whose state is lost, and with that the memory of which column was renamed."""
    for name in (*entry.exclude, *(name for name, column in entry.columns.items() if column.mask)):
        if name not in found:
            raise Fatal(
                f'The config hides the column "{name}", and {table.name} has none such. It may have been renamed.',
                "write its present name, or remove it from the table's entry.",
            )


def treatments_in(
    shape: Shape, wanted: Mapping[str, Treatment], found: Mapping[str, int], later: Mapping[int, str]
) -> dict[str, Treatment]:
    """By the names in `shape`. `later` has the streamed columns by attnum, at that time or a later one."""
    names = shape.column_names
    treatments = {name: wanted[name] for name in names if name in wanted}
    for name, number in found.items():
        if not (treatment := wanted.get(name)):
            continue
        # Columns keep their order, so only those dropped since can have moved this one.
        places = names[sum(other < number for other in later) : number]
        certain = len(places) == 1 and number in later and all(other in later for other in range(1, number))
        strangers = [place for place in places if place not in later.values()]
        suspects = places if certain else [later[number]] if later.get(number) in places else []
        kept_its_name = name in places and later.get(number, name) == name and (number in later or name in strangers)
        if treatment.hides and not (certain or kept_its_name):
            suspects += strangers
        for suspect in suspects:
            own = treatments.get(suspect)
            if own is None or (treatment.hides and not own.excluded):
                treatments[suspect] = treatment
    return treatments
