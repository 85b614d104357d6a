"""Compares two discoveries of a table, to find DDL that changed its rows without any change in the stream.

DDL that was made and undone between two discoveries is found from the stream itself (tables/relation_changes.py). What
the stream showed is kept in the table's state for the next discovery. docs/migrations.md has each form of DDL.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from connector.events.plan import Field, Kind, RecordLayout
from connector.model.publication import PublicationMember
from connector.model.tables import ALTERED, LABEL, Attribute, Table
from connector.state.journal import JournalEvent
from connector.state.tables import CaptureState, Job, Seen, SeenColumn, SeenColumns, SeenPartition
from connector.tables.columns import Binding
from connector.tables.jobs import BACKFILL, SWEEP

PARTITIONS_NAMED_MAX = 20
EARLIER_COLUMNS_MAX = 8
_MASKS = {Kind.MASK: "hash", Kind.NULL: "nullify"}


class CatalogChange(NamedTuple):
    event: JournalEvent
    message: str
    jobs: tuple[Job, ...] = ()
    truncated: bool = False  # rows may have been removed in a way that `on_truncate` applies to


def field_names(layout: RecordLayout) -> dict[str, str]:
    """By column. The name is empty if the format has no place for the column."""
    return {field.column: field.name for field in layout.fields} | dict.fromkeys(layout.left_out, "")


def snapshot(
    table: Table,
    layout: RecordLayout,
    key: Collection[str],
    member: PublicationMember,
    where: str | None,
    state: CaptureState,
    lsn: int,
) -> Seen:
    """What to store about `table`, for comparison with the next discovery.

    `lsn` is where WAL stood after `table` was read. It is recorded for whatever differs from the last discovery.
    """
    names = field_names(layout)
    fields = {field.column: field for field in layout.fields}
    was = state.seen
    columns = {
        a.number: _column_snapshot(a, names.get(a.name), fields.get(a.name)) for a in table.attributes if a.streamed
    }
    key_indexes = table.key_index_oids(key)
    same_table = was if state.oid == table.oid else None
    leaf_key = key if table.is_keyed_by_partitions else None  # no partition can drop an index of its root
    columns_lsn = lsn
    if same_table and same_table.columns_lsn is not None:
        then = _versions(same_table.columns), same_table.column_count, same_table.key_indexes
        columns_lsn = same_table.columns_lsn if then == (_versions(columns), table.column_count, key_indexes) else lsn
    return Seen(
        name=table.name,
        storage=table.storage,
        columns=columns,
        partitions={leaf.oid: _partition_snapshot(leaf, leaf_key, same_table, lsn) for leaf in table.partitions},
        membership=member.version,
        where=where,
        former_fields=tuple(sorted(_fields_ever(was) - {field.name for field in layout.fields})),
        column_count=table.column_count,
        key_indexes=key_indexes,
        columns_lsn=columns_lsn,
        schema_version=table.schema_version,
        label_edits=table.label_edits,
    )


def earlier_columns(state: CaptureState, now: Seen, stream_lsn: int) -> tuple[SeenColumns, ...]:
    """The earlier versions of the columns to keep besides `now`, for the changes that commit from `stream_lsn` on."""
    assert now.columns_lsn is not None
    if now.columns_lsn <= stream_lsn:
        return ()
    is_new = not state.seen or state.seen.columns_lsn != now.columns_lsn
    history = state.column_history if is_new else state.earlier_columns
    passed = [at for at, seen in enumerate(history) if (seen.lsn or 0) <= stream_lsn]
    history = history[max(passed, default=0) :]
    return history if len(history) <= EARLIER_COLUMNS_MAX else (history[0], *history[1 - EARLIER_COLUMNS_MAX :])


def columns_during_fault(state: CaptureState, binding: Binding) -> dict[str, Any]:
    """The state fields that follow hidden columns through renames, while a fault keeps `seen` as it was."""
    table = binding.table
    if state.seen and state.oid == table.oid:
        return {"numbers": binding.numbers, "withheld": binding.withheld}
    columns = {a.number: _column_snapshot(a, "", None) for a in table.attributes if a.streamed}
    now = SeenColumns(
        oid=table.oid,
        lsn=None,
        count=table.column_count,
        columns=columns,
        numbers=binding.numbers,
        withheld=binding.withheld,
        key_indexes=None,
    )
    others = (seen for seen in state.earlier_columns if (seen.oid, seen.lsn) != (table.oid, None))
    return {"earlier_columns": (*others, now)}


def changes_since(state: CaptureState, now: Seen, table: Table, member: PublicationMember) -> Iterator[CatalogChange]:
    """What has changed between `state`, which is from before this discovery, and `now`."""
    name = state.table
    was = state.seen
    if was is None:
        yield CatalogChange("table_added", f"{name} goes to {state.topic}", (BACKFILL,))
        return
    truncated = was.storage != now.storage or bool(_lost(was, now) or _with_new_storage(was, now))
    if state.oid != table.oid:
        yield CatalogChange("table_swapped", f"Another table has taken the place of {name}", (BACKFILL, SWEEP))
    elif not state.captured or state.absence:
        yield CatalogChange("table_added", f"{name} goes to {state.topic} again", (BACKFILL, SWEEP), truncated)
    elif was.membership != now.membership:
        how = "has another row filter" if was.where != now.where else "was edited, so changes may be missing"
        yield CatalogChange("publication_changed", f"For {name}, the publication {how}", (BACKFILL, SWEEP), truncated)
    else:
        if was.name != now.name:
            yield CatalogChange(
                "table_renamed", f"{was.name} is now called {now.name}, and still goes to {state.topic}"
            )
        if not member.listed:
            yield from _unlisted_changes(state, was, now, member)
        yield from _column_changes(state, was, now, table)
        yield from _partition_changes(was, now, table, keyed=bool(state.key))


def settings_changed(was: Seen | None, now: Seen) -> bool:
    """Whether the table is new to us, or a column that was not renamed now maps to another field."""
    return was is None or any(
        (was.columns[number].field or "") != (column.field or "")
        for number, column in now.columns.items()
        if number in was.columns and was.columns[number].name == column.name
    )


def newly_hidden(was: Seen, now: Seen) -> list[str]:
    """The columns whose values were published as they are, and no longer are."""
    published = {number for number, column in was.columns.items() if column.field and not column.mask}
    return [column.name for number, column in now.columns.items() if column.is_hidden and number in published]


def _column_snapshot(attribute: Attribute, field_name: str | None, field: Field | None) -> SeenColumn:
    mask = _MASKS.get(field.codec.kind) if field else None
    return SeenColumn(
        name=attribute.name,
        version=attribute.version,
        labels=attribute.labels,
        field=field_name,
        field_schema=field.stored_type if field and not mask else None,
        mask=mask,
        type=attribute.type.spelling,
        type_parts=attribute.type_parts,
    )


def _versions(columns: Mapping[int, SeenColumn]) -> dict[int, str]:
    return {number: column.version for number, column in columns.items()}


def _fields_ever(seen: Seen | None) -> set[str]:
    return {*seen.former_fields, *(c.field for c in seen.columns.values() if c.field)} if seen else set()


def _partition_snapshot(leaf: Table, key: Collection[str] | None, was: Seen | None, lsn: int) -> SeenPartition:
    known = was.partitions.get(leaf.oid) if was else None
    is_same = known and (known.storage, known.attachment) == (leaf.storage, leaf.attachment)
    return SeenPartition(
        name=leaf.name,
        storage=leaf.storage,
        attachment=leaf.attachment,
        since_lsn=known.since_lsn if known and is_same else lsn if was else 0,
        key_indexes=leaf.key_index_oids(key) if key else None,
    )


def _unlisted_changes(state: CaptureState, was: Seen, now: Seen, member: PublicationMember) -> Iterator[CatalogChange]:
    """A table that is published with its schema or database can leave the publication, and come back, unseen."""
    if was.storage != now.storage:
        message = f"{state.table} has new storage, and may have been unlogged for a while"
        yield CatalogChange("table_rewritten", message, (BACKFILL, SWEEP), truncated=True)
    if member.by_schema and was.schema_version not in ("", now.schema_version):
        yield CatalogChange(
            "publication_changed", f"{state.table} was in another schema for a while", (BACKFILL, SWEEP)
        )


def _column_changes(state: CaptureState, was: Seen, now: Seen, table: Table) -> Iterator[CatalogChange]:
    name = state.table
    rewritten = was.storage != now.storage or bool(_with_new_storage(was, now))
    altered = {
        n for n, column in now.columns.items() if n not in was.columns or was.columns[n].version != column.version
    }
    key = {column.number for column in state.key_columns}
    if rewritten and altered:
        sweeps = key & altered or now.where or any(_type_change(was, now, number) for number in key)
        message = f"ALTER TABLE rewrote {name}, which can change every row"
        yield CatalogChange("table_rewritten", message, (BACKFILL, SWEEP) if sweeps else (BACKFILL,))
        return
    if was.storage != now.storage:
        yield CatalogChange("table_rewritten", f"{name} has new storage, as after TRUNCATE or VACUUM FULL")
    if not state.key and any(field and number not in now.columns for number, field in state.streamed_fields):
        yield CatalogChange("columns_changed", f"{name} has no key, and had another column for a while", (BACKFILL,))
    filled = {a.name for part in (table, *table.partitions) for a in part.attributes if a.filled}
    for attribute in table.attributes:
        if attribute.number not in now.columns:
            continue
        if change := _column_change(state, was, now, attribute, filled=attribute.name in filled):
            moves_keys = attribute.number in key and _type_change(was, now, attribute.number)
            message = f'The column "{attribute.name}" of {name} {change}'
            yield CatalogChange("columns_changed", message, (BACKFILL, SWEEP) if moves_keys else (BACKFILL,))


def _column_change(state: CaptureState, was: Seen, now: Seen, attribute: Attribute, *, filled: bool) -> str | None:
    """Why this column's values in the topic no longer match those in the table. None if they still do."""
    number = attribute.number
    before = was.columns.get(number)
    column = now.columns[number]
    if before and (before.field, before.field_schema, before.mask) != (column.field, column.field_schema, column.mask):
        if not column.field:
            return "is now left out"
        return "is now masked" if column.mask and column.mask != before.mask else "is now another field"
    if not column.field:
        return None
    if change := _type_change(was, now, number):
        return change
    if not before and filled:
        return "is new, and has a default"
    if not before and number <= max([was.column_count, *was.columns]):
        return "is no longer generated, so the stream now carries it"
    if not before and column.field in _fields_ever(was):
        return "is new, and has the name of a dropped column"
    for streamed_number, field in state.streamed_fields:
        if (streamed_number == number) != (field == column.field):
            return "had another name in events for a while"
    return None


def _type_change(was: Seen, now: Seen, number: int) -> str | None:
    """A change in how stored values are written, which needs no rewrite of the table."""
    before = was.columns.get(number)
    column = now.columns.get(number)
    if not column:
        return None
    if before and before.type not in ("", column.type):
        return "has a type that writes its values differently"
    if before and any(column.labels.get(oid, label) != label for oid, label in before.labels.items()):
        return "has an enum whose label was renamed"
    if before and not before.type:  # stored by an earlier release, which did not record the type
        return None
    parts = before.type_parts if before else {}
    labels_were_edited = was.label_edits not in ("", now.label_edits)
    for part, version in column.type_parts.items():
        is_label = part.startswith(LABEL)
        if part in parts and parts[part].removesuffix(ALTERED) != version.removesuffix(ALTERED):
            return "has an enum whose label was renamed" if is_label else "has a composite type that was altered"
        if part not in parts and is_label and labels_were_edited:
            return "has an enum whose new label may have been renamed"
        if part not in parts and version.endswith(ALTERED):
            return "has a composite type that may have been altered"
    return None


def _partition_changes(was: Seen, now: Seen, table: Table, *, keyed: bool) -> Iterator[CatalogChange]:
    lost = [was.partitions[oid] for oid in _lost(was, now)]
    for names in _partition_names(lost):
        yield CatalogChange("partition_detached", f"{names} was detached from {now.name}, or dropped", truncated=True)

    # A partition with new storage may also have been unlogged for a while.
    # For a keyless table, the sweep finds out whether rows are missing.
    rewritten = _with_new_storage(was, now)
    jobs = tuple(Job(partition=oid, sweep=not keyed) for oid in rewritten)
    for names in _partition_names([now.partitions[oid] for oid in rewritten]):
        yield CatalogChange("partition_truncated", f"{names} was truncated or rewritten", jobs, truncated=True)

    attached = []
    for part in table.partitions:
        known = was.partitions.get(part.oid)
        seen = now.partitions[part.oid]
        if known.attachment != part.attachment if known else not part.is_as_created:
            attached.append(part.oid)
        elif known and known.key_indexes and not set(known.key_indexes) & set(seen.key_indexes or known.key_indexes):
            message = f"The key of {part.name} was dropped for a while"
            yield CatalogChange("partition_identity", message, (Job(partition=part.oid),))
    was_streamed = any(oid in was.partitions for oid in attached)
    jobs = tuple(Job(partition=oid) for oid in attached)
    for names in _partition_names([now.partitions[oid] for oid in attached]):
        yield CatalogChange("partition_attached", f"{names} was attached to {now.name}", jobs, truncated=was_streamed)


def _lost(was: Seen, now: Seen) -> list[int]:
    """The partitions that are gone, or were detached and attached again."""
    return [
        oid
        for oid, leaf in was.partitions.items()
        if oid not in now.partitions or leaf.attachment not in ("", now.partitions[oid].attachment)
    ]


def _with_new_storage(was: Seen, now: Seen) -> list[int]:
    known = was.partitions
    return [oid for oid, leaf in now.partitions.items() if oid in known and known[oid].storage != leaf.storage]


def _partition_names(partitions: list[SeenPartition]) -> list[str]:
    if len(partitions) <= PARTITIONS_NAMED_MAX:
        return [str(partition.name) for partition in partitions]
    return [f"Each of {len(partitions):,} partitions, such as {partitions[0].name},"]
