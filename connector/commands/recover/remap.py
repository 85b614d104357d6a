"""Carries table state over to a server on which OIDs, column numbers and LSNs may all be different.

Shown by tests/system/commands/test_recover.py.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from connector.model.tables import RelationInfo, Table
from connector.state.tables import CaptureState, Job, Seen, Withheld
from connector.tables import hidden_columns

_OF_THE_FIELD = ("field", "field_schema", "mask")


def oids_by_name(states: Iterable[CaptureState], listing: Sequence[RelationInfo]) -> dict[str, int]:
    """Returns an OID for each destination, found by the name that its table last had."""
    by_name = {relation.name: relation.oid for relation in listing if relation.is_table}
    found = {s.destination: (s.seen and by_name.get(s.seen.name)) or by_name.get(s.table) for s in states}
    return {destination: oid for destination, oid in found.items() if oid}


def remapped(state: CaptureState, table: Table | None, present_lsn: int, *, same_cluster: bool) -> CaptureState:
    state = _without_old_lsns(state, present_lsn)
    if not same_cluster:
        jobs = tuple(_from_the_start(job) for job in state.jobs)
        state = state.model_copy(update={"own_types": {}, "jobs": jobs, "oid": state.oid if table else 0})
    if not table or not state.seen:
        return state
    present = {attribute.name: attribute.number for attribute in table.attributes}
    moved = {number: present[c.name] for number, c in state.seen.columns.items() if c.name in present}
    if table.oid == state.oid and (same_cluster or len(moved) < len(state.seen.columns)):
        return state  # it is the same table, so its column numbers still hold, even for a renamed column
    key = tuple(column.model_copy(update={"number": moved.get(column.number, 0)}) for column in state.key_columns)
    last = state.column_history[-1]
    hidden = last.withheld | {
        number: Withheld(why="suspect", hidden=(name,), name=last.columns[number].name)
        for name, number in state.numbers.items()
        if number in last.columns and last.columns[number].name in state.seen.hidden
    }
    seen_columns = {moved[number]: column for number, column in state.seen.columns.items() if number in moved}
    return state.model_copy(
        update={
            "oid": table.oid,
            "key_columns": key,
            "numbers": {name: moved[number] for name, number in state.numbers.items() if number in moved},
            "withheld": hidden_columns.in_copy(table, last, hidden, state.key_names),
            "earlier_columns": (),
            "seen": state.seen.model_copy(update={"columns": seen_columns}),
            "jobs": tuple(_from_the_start(job) for job in state.jobs),
        }
    )


def baseline(was: Seen | None, now: Seen) -> Seen:
    """Returns the `Seen` to store, so that the catalog watcher finds only new columns and changes of the config."""
    if was is None:
        return now
    columns = {
        number: replace(column, **{name: getattr(was.columns[number], name) for name in _OF_THE_FIELD})
        for number, column in now.columns.items()
        if number in was.columns
    }
    filter_ = {} if was.where == now.where else {"where": was.where, "membership": ""}
    return now.model_copy(update={"columns": columns, "column_count": max(columns, default=0), **filter_})


def highest_serial(states: Mapping[str, CaptureState]) -> int:
    return max((job.serial for state in states.values() for job in state.jobs), default=0)


def _without_old_lsns(state: CaptureState, present_lsn: int) -> CaptureState:
    """Clears or caps the state's LSNs, since they may belong to another server's WAL history."""
    seen = state.seen
    if seen:
        partitions = {oid: each.model_copy(update={"since_lsn": 0}) for oid, each in seen.partitions.items()}
        seen = seen.model_copy(update={"columns_lsn": None, "partitions": partitions})
    earlier = tuple(each.model_copy(update={"lsn": None}) for each in state.earlier_columns)
    hold = state.hold and state.hold.model_copy(update={"lsn": min(state.hold.lsn, present_lsn)})
    return state.model_copy(
        update={"since_lsn": min(state.since_lsn, present_lsn), "seen": seen, "earlier_columns": earlier, "hold": hold}
    )


def _from_the_start(job: Job) -> Job:
    return job.model_copy(update={"ranges": Job().ranges, "rows": 0, "partition": None})
