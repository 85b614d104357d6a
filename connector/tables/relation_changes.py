"""What a Relation message shows of a table that the catalog no longer does.

After a migration is undone, the catalog looks as before, but the events for rows written in between are wrong.

Shown by tests/system/tables/test_undone_migrations.py.
"""

from collections.abc import Collection, Mapping, Sequence

from connector.model.tables import ReplicaIdentity, RowType, Table
from connector.model.wal import xid_precedes
from connector.pgoutput import Relation
from connector.state.tables import CaptureState, Seen, SeenColumns, SeenPartition


def columns_before(state: CaptureState, oid: int, commit_lsn: int) -> SeenColumns | None:
    """The latest stored version of the table's columns that is known to be from before this commit."""
    earlier = [s for s in state.column_history if s.oid == oid and s.lsn is not None and s.lsn <= commit_lsn]
    return earlier[-1] if earlier else None


def rows_differ(
    row_type: RowType, fields: Mapping[str, str], numbers: Sequence[set[int]], table: Table, present: Mapping[str, str]
) -> bool:
    """Whether events with these `fields` describe a row differently from events with the table's `present` fields.

    `numbers` has the possible numbers of each column of `row_type`. The catalog watcher handles columns added since.
    """
    live = {a.number: (present[a.name], a.type.spelling) for a in table.attributes if present.get(a.name)}
    live_names = {name for name, _ in live.values()}
    for column, candidates in zip(row_type.columns, numbers, strict=True):
        field = fields.get(column.name, ""), column.type.spelling
        for number in candidates:
            differs = (live[number] != field) if number in live else (field[0] in live_names)
            if differs:
                return True
    return False


def has_passing_column(
    row_type: RowType,
    fields: Mapping[str, str],
    numbers: Sequence[set[int]],
    table: Table,
    seen_numbers: Collection[int],
) -> bool:
    """Whether events have a column that was added and dropped between two discoveries.

    Without a key, their `before` then matches no earlier event's row, if the column came with values.
    """
    known = {*table.streamed_names, *seen_numbers}
    return any(
        fields.get(name) and not candidates <= known
        for name, candidates in zip(row_type.column_names, numbers, strict=True)
    )


def unseen_fields(
    row_type: RowType, fields: Mapping[str, str], numbers: Sequence[set[int]], table: Table, seen: Seen
) -> set[tuple[int, str]]:
    """The fields of live columns that the last discovery did not show."""
    live = table.streamed_names
    found = set()
    for name, candidates in zip(row_type.column_names, numbers, strict=True):
        field = fields.get(name, "")
        for number in candidates & live.keys():
            known = seen.columns.get(number)
            if not known or (known.field or "") != field:
                found.add((number, field))
    return found


def key_was_away(row_type: RowType, key: Sequence[str], table: Table, earlier: SeenColumns | None) -> bool:
    """Whether the key's unique index was dropped for a while, so that two rows may have had the same key.

    That can go unseen only if the replica identity is FULL or missing. Otherwise the Relation message shows the index.
    """
    has_index = row_type.identity is not ReplicaIdentity.FULL and any(column.in_identity for column in row_type.columns)
    if not key or has_index or not earlier or earlier.key_indexes is None:
        return False
    return not set(earlier.key_indexes) & set(table.key_index_oids(key))


def as_streamed(leaf: Table, lsn: int) -> SeenPartition:
    """What to remember of a partition that has had rows before the catalog watcher saw it."""
    attachment = leaf.attachment if leaf.is_as_created else ""
    return SeenPartition(name=leaf.name, storage=leaf.storage, attachment=attachment, since_lsn=lsn)


def was_made_by(leaf: Table, xid: int) -> bool:
    """Whether the transaction `xid` may have created the partition.

    A TRUNCATE in that transaction keeps the partition's storage, and so leaves no trace. Later ids count too, since a
    subtransaction has a later id than its transaction.
    """
    return any(not xid_precedes(int(maker), xid) for maker in leaf.attachment.split())


def shows_its_index(relation: Relation) -> bool:
    """Whether a unique index kept the table's identity unique."""
    return relation.identity is not ReplicaIdentity.FULL and any(in_identity for in_identity, *_ in relation.columns)


def lacks_key(leaf: Relation, key: set[str]) -> bool:
    """Whether an update of the key in this partition would come without the old key."""
    identity = {name for in_identity, name, *_ in leaf.columns if in_identity}
    return shows_its_index(leaf) and bool(key & {name for _, name, *_ in leaf.columns} - identity)
