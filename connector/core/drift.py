"""What changed a table's rows without a word in the stream, by two looks at the catalog."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from connector.avro.plan import Kind, Layout
from connector.model import Table
from connector.state import Job, JournalEvent, Seen, SeenColumn, SeenPartition, TopicState

READ, SWEEP = Job(), Job(sweep=True)


class Finding(NamedTuple):
    event: JournalEvent
    message: str
    jobs: tuple[Job, ...] = ()


def see(table: Table, layout: Layout, membership: str, where: str | None, was: Seen | None) -> Seen:
    fields = {
        field.column: f"{field.name} {'masked' if field.codec.kind is Kind.MASK else field.avro}"
        for field in layout.fields
    } | dict.fromkeys(layout.left_out, "")
    return Seen(
        name=table.name,
        storage=table.storage,
        columns={
            a.number: SeenColumn(name=a.name, version=a.version, labels=a.labels, field=fields.get(a.name))
            for a in table.attributes
            if a.streamed
        },
        partitions={
            leaf.oid: SeenPartition(name=leaf.name, storage=leaf.storage, attachment=leaf.attachment)
            for leaf in table.partitions
        },
        membership=membership,
        where=where,
        former_fields=tuple(sorted(_fields_ever(was) - {field.name for field in layout.fields})),
    )


def findings(state: TopicState, now: Seen, table: Table, *, truncates_delete: bool) -> Iterator[Finding]:
    """`state` is from before this look."""
    name, was = state.table, state.seen
    if was is None:
        yield Finding("table_added", f"{name} goes to {state.topic}", (READ,))
    elif state.oid != table.oid:
        yield Finding("table_swapped", f"Another table has taken the place of {name}", (READ, SWEEP))
    elif not state.captured or state.absence:
        yield Finding("table_added", f"{name} goes to {state.topic} again", (READ, SWEEP))
    elif was.membership != now.membership:
        how = "has another row filter" if was.where != now.where else "was edited, so changes may be missing"
        yield Finding("publication_changed", f"For {name}, the publication {how}", (READ, SWEEP))
    else:
        if was.name != now.name:
            yield Finding("table_renamed", f"{was.name} is now called {now.name}, and still goes to {state.topic}")
        yield from _column_findings(state, was, now, table)
        yield from _partition_findings(was, now, table, (SWEEP,) if truncates_delete else (), keyed=bool(state.key))


def settings_changed(was: Seen | None, now: Seen) -> bool:
    """Whether a column that was left alone, or is new to us, now becomes another field."""
    return was is None or any(
        _field_name(was.columns[number]) != _field_name(column)
        for number, column in now.columns.items()
        if number in was.columns and was.columns[number].name == column.name
    )


def _field_name(column: SeenColumn) -> str:
    return (column.field or "").partition(" ")[0]


def _fields_ever(seen: Seen | None) -> set[str]:
    return {*seen.former_fields, *(_field_name(c) for c in seen.columns.values() if c.field)} if seen else set()


def _column_findings(state: TopicState, was: Seen, now: Seen, table: Table) -> Iterator[Finding]:
    name = state.table
    rewritten = was.storage != now.storage or bool(_with_new_storage(was.partitions, now.partitions))
    altered = {
        n for n, column in now.columns.items() if n not in was.columns or was.columns[n].version != column.version
    }
    key = {column.number for column in state.key.columns} if state.key else set()
    if rewritten and altered:
        jobs: tuple[Job, ...] = (READ, SWEEP) if key & altered or now.where else (READ,)
        yield Finding("table_rewritten", f"ALTER TABLE rewrote {name}, which can change every row", jobs)
        return
    if was.storage != now.storage:
        yield Finding("table_rewritten", f"{name} has new storage, as after TRUNCATE or VACUUM FULL")
    for attribute in table.attributes:
        before, column = was.columns.get(attribute.number), now.columns.get(attribute.number)
        if column and before and before.field != column.field:
            yield Finding("columns_changed", f'The column "{column.name}" of {name} is now another field', (READ,))
        elif column and before and any(column.labels.get(oid, label) != label for oid, label in before.labels.items()):
            jobs = (READ, SWEEP) if attribute.number in key else (READ,)
            yield Finding("columns_changed", f'A label of the enum in "{column.name}" of {name} was renamed', jobs)
        elif column and column.field and not before and attribute.filled:
            yield Finding("columns_changed", f'{name} has the new column "{column.name}", with a default', (READ,))
        elif column and column.field and not before and _field_name(column) in _fields_ever(was):
            yield Finding("columns_changed", f'{name} has a new column "{column.name}" in an old one\'s place', (READ,))


def _partition_findings(
    was: Seen, now: Seen, table: Table, on_loss: tuple[Job, ...], *, keyed: bool
) -> Iterator[Finding]:
    for oid, leaf in was.partitions.items():
        if oid not in now.partitions or now.partitions[oid].attachment != leaf.attachment:
            yield Finding("partition_detached", f"{leaf.name} was detached from {now.name}, or dropped", on_loss)
    for oid in _with_new_storage(was.partitions, now.partitions):
        # It may also have been unlogged for a while. Reading it costs nothing after a truncate.
        jobs = (Job(partition=oid), *on_loss) if keyed else on_loss
        yield Finding("partition_truncated", f"{now.partitions[oid].name} was truncated or rewritten", jobs)
    for part in table.partitions:
        known = was.partitions.get(part.oid)
        all_streamed = known is None and part.born_attached and part.listed.ancestors[0] == table.oid
        if not all_streamed and (known is None or known.attachment != part.attachment):
            yield Finding("partition_attached", f"{part.name} was attached to {now.name}", (Job(partition=part.oid),))


def _with_new_storage(was: Mapping[int, SeenPartition], now: Mapping[int, SeenPartition]) -> list[int]:
    return [oid for oid, leaf in now.items() if oid in was and was[oid].storage != leaf.storage]
