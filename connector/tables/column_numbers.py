"""Which of a table's columns the values of a streamed row belong to.

A Relation message has names and no column numbers, and the catalog is read later, perhaps after more migrations. A
name may have passed to another column by then. But columns always keep their order, a new one comes last, and a
dropped one's number is never used again. These rules, and what an earlier discovery saw, give the set of column
numbers that each position in the row can have.

Shown by tests/unit/tables/test_columns.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

from connector.model.tables import Table
from connector.model.wal import xid_precedes
from connector.state.tables import SeenColumns


class _Column(NamedTuple):
    number: int
    may_be_present: bool
    may_be_absent: bool  # while a later column is present
    name: str | None  # the name that it must have had at the row's time, if that is known


def possible_numbers(names: Sequence[str], table: Table, earlier: SeenColumns | None) -> list[set[int]]:
    """Every number that each name can stand for. `table` is from the row's time or later."""
    return _matched(names, table, earlier, table.slots_xmin, guess_drops=False) or _unconstrained(names, table)


def likely_numbers(names: Sequence[str], table: Table, earlier: SeenColumns | None, xid: int) -> list[set[int]]:
    """Like `possible_numbers`, but assumes that transactions worked on the table in the order of their ids.

    That is only a guess, so it must not decide that a value is safe to publish.
    """
    return _matched(names, table, earlier, xid, guess_drops=True) or possible_numbers(names, table, earlier)


def is_unchanged(number: int, table: Table, earlier: SeenColumns | None, cutoff_xid: int | None) -> bool:
    """Whether the column had its present definition at the row's time. DDL older than `cutoff_xid` came before it."""
    version = next(attribute.version for attribute in table.attributes if attribute.number == number)
    return _is_unchanged(number, version, earlier, cutoff_xid)


def _is_unchanged(number: int, version: str, earlier: SeenColumns | None, cutoff_xid: int | None) -> bool:
    known = earlier.columns.get(number) if earlier else None
    return (known is not None and known.version == version) or _precedes(version, cutoff_xid)


def _precedes(version: str, xid: int | None) -> bool:
    return xid is not None and xid_precedes(int(version), xid)


def _matched(
    names: Sequence[str], table: Table, earlier: SeenColumns | None, cutoff_xid: int | None, *, guess_drops: bool
) -> list[set[int]] | None:
    count_then = earlier.count if earlier else 0
    streamed_then = earlier.columns if earlier else {}
    columns = []
    for attribute in table.attributes:
        number = attribute.number
        unchanged = _is_unchanged(number, attribute.version, earlier, cutoff_xid)
        was_generated = number <= count_then and number not in streamed_then and not unchanged
        may_be_absent = was_generated or not attribute.streamed
        columns.append(_Column(number, attribute.streamed, may_be_absent, attribute.name if unchanged else None))
    for number, version in table.dropped.items():
        gone = _precedes(version, cutoff_xid) or (number <= count_then and number not in streamed_then)
        still_there = guess_drops and not gone and number in streamed_then and int(version) != cutoff_xid
        columns.append(_Column(number, not gone, not still_there, None))
    existed = max([count_then, *(column.number for column in columns if column.name is not None)])
    return _assignments(names, sorted(columns), existed)


def _unconstrained(names: Sequence[str], table: Table) -> list[set[int]]:
    """The fallback for a row that fits no known columns, as when someone has given the publication a column list."""
    spare = max(0, table.column_count - len(names))
    return [set(range(place + 1, place + spare + 2)) for place in range(len(names))]


def _assignments(names: Sequence[str], columns: Sequence[_Column], existed: int) -> list[set[int]] | None:
    """The column numbers that each name can be assigned to, or None if no assignment fits.

    Columns up to the number `existed` had been added by the row's time.
    """

    def fits(column: _Column, place: int) -> bool:
        return column.may_be_present and place < len(names) and column.name in (None, names[place])

    # For each column, how many of the row's places the columns before it can have filled.
    reachable = [{0}]
    for column in columns:
        filled = reachable[-1]
        reachable.append(
            {place + 1 for place in filled if fits(column, place)} | (filled if column.may_be_absent else set())
        )

    # Walk the columns backwards, keeping only the counts from which the row can be completed.
    numbers: list[set[int]] = [set() for _ in names]
    completable = reachable.pop() & {len(names)}
    for column, filled in zip(reversed(columns), reversed(reachable), strict=True):
        places = {place for place in filled if place + 1 in completable and fits(column, place)}
        for place in places:
            numbers[place].add(column.number)
        completable = places | (filled & completable if column.may_be_absent else set())
        if column.number > existed:
            completable |= filled & {len(names)}
    return numbers if completable else None
