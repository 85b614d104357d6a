"""Which columns are a table's key, and whether that is still the key that its topic began with.

A key's bytes choose its partition and drive compaction. If they changed, a row's old events would stay
behind under a key that is never deleted. So a key is frozen at first use, and only a change that
leaves the bytes alone passes: a renamed column, or a type of the same family.

Shown by tests/system/tables/test_keys.py.
"""

from collections.abc import Mapping, Sequence

from connector.errors import TableError
from connector.events.envelopes.native.types import key_family
from connector.events.plan import ColumnOptions
from connector.model.names import TableName, sql_name
from connector.model.tables import ReplicaIdentity, RowType, Table
from connector.state.tables import CaptureState, KeyColumn
from connector.tables.eligibility import no_such_column


def key_columns(table: Table, chosen: Sequence[str] | None) -> tuple[KeyColumn, ...]:
    """The key by the catalog as it is now. It is empty for a keyless table."""
    primary = next((index for index in table.indexes if index.primary and index.immediate), None)
    index = table.identity_index or primary
    default_names = index.columns if index else ()
    names = chosen if chosen is not None else default_names
    by_name = {attribute.name: attribute for attribute in table.attributes}
    if missing := [name for name in names if name not in by_name]:
        raise no_such_column(table, missing[0])
    attributes = [by_name[name] for name in names]
    return tuple(KeyColumn(name=a.name, number=a.number, family=key_family(a.type)) for a in attributes)


def check_key(table: Table, key: Sequence[KeyColumn]) -> None:
    names = [column.name for column in key]
    alter = f"ALTER TABLE {table.name}"
    if not names and table.identity is not ReplicaIdentity.FULL:
        raise TableError(
            f"{table.name} is captured without a key, so its events need whole old rows.",
            f"{alter} REPLICA IDENTITY FULL;",
        )
    for attribute in table.attributes:
        if attribute.name not in names:
            continue
        column = f'The key column "{attribute.name}" of {table.name}'
        if not attribute.streamed:
            raise TableError(f"{column} is generated, and this server does not send it.", "choose another `key`.")
        if not (attribute.not_null or any(i.primary and attribute.name in i.columns for i in table.indexes)):
            raise TableError(f"{column} may be null.", f"{alter} ALTER {sql_name(attribute.name)} SET NOT NULL;")
        if attribute.name not in table.identity_columns:
            raise TableError(
                f"{column} is outside the replica identity, so a delete would not carry it.",
                f"choose a `key` inside the identity, or {alter} REPLICA IDENTITY FULL;",
            )
    # With a deferrable index, `SET id = id + 1` passes through duplicates, and would delete live rows.
    if names and not table.key_indexes(names):
        listed = ", ".join(map(sql_name, names))
        raise TableError(
            f"The key ({listed}) of {table.name} has no unique index that is immediate and covers the whole table.",
            f"CREATE UNIQUE INDEX CONCURRENTLY ON {table.name} ({listed}); If they are not unique, write them as "
            "`record_key` in place of `key`.",
        )


def check_deletes_have(table: Table, names: Sequence[str]) -> None:
    for name in names:
        if name not in table.identity_columns:
            raise TableError(
                f'The column "{name}" of {table.name} decides where its records go, and a delete would not carry it.',
                f"ALTER TABLE {table.name} REPLICA IDENTITY FULL; or set `skipped_operations: [delete]`.",
            )


def check_shown(table: TableName, key: Sequence[KeyColumn], column_options: Mapping[str, ColumnOptions]) -> None:
    for column in key:
        if column_options.get(column.name, ColumnOptions()).hides:
            raise TableError(
                f'The key column "{column.name}" of {table} is masked or excluded, or could show a column that is. '
                "Every key would show it.",
                "choose another `key`, or `key: []` under REPLICA IDENTITY FULL.",
            )


def follow_key(
    state: CaptureState, row_type: RowType, table: Table | None, chosen: Sequence[str] | None
) -> tuple[KeyColumn, ...]:
    """The frozen key's columns as they are called in `row_type`. `table` is the catalog's later view of it."""
    frozen = state.key_columns
    same_table = table is not None and table.oid == state.oid
    if table is not None and _alike(table.row_type, row_type) and table.identity_columns:
        now = key_columns(table, chosen)
        by_number = {column.number: column for column in now} if same_table else {}
        by_name = {column.name: column for column in now}
        if by_number.keys() == {column.number for column in frozen} and same_table:
            found = [by_number[column.number] for column in frozen]
        elif by_name.keys() == {column.name for column in frozen}:
            found = [by_name[column.name] for column in frozen]
        else:
            raise key_changed(state, f"is now {_listed([column.name for column in now])}")
    else:
        later_names = {a.number: a.name for a in table.attributes} if table and same_table else {}
        found = _in_earlier_row_type(state, frozen, row_type, later_names, by_default=chosen is None)
    types = {column.name: column.type for column in row_type.columns}
    identity = [column.name for column in row_type.columns if column.in_identity]
    for was, column in zip(frozen, found, strict=True):
        if column.name not in types:
            raise key_changed(state, f'has lost the column "{column.name}"')
        if identity and column.name not in identity:
            raise key_changed(state, f'has "{column.name}" outside the replica identity')
        if key_family(types[column.name]) != was.family:
            raise key_changed(state, f'now has "{column.name}" as {types[column.name].declared}, not {was.family}')
    return tuple(
        was.model_copy(update={"name": c.name, "number": c.number}) for was, c in zip(frozen, found, strict=True)
    )


def key_changed(state: CaptureState, how: str) -> TableError:
    began = _listed(state.key_names)
    return TableError(
        f"The key of {state.table} {how}, but {state.topic} began with the key {began}. Rows would move to "
        "other keys, and their old events would stay behind.",
        f"give the table a new `topic`. Or, if the old columns still qualify, keep them with `key: {began}`.",
    )


def _in_earlier_row_type(
    state: CaptureState,
    frozen: Sequence[KeyColumn],
    row_type: RowType,
    later_names: dict[int, str],
    *,
    by_default: bool,
) -> list[KeyColumn]:
    """Finds the key's columns by name, since the table has changed again and a Relation message has no numbers."""
    identity = [column.name for column in row_type.columns if column.in_identity]
    # Without an identity only inserts come, and those have every column.
    candidates = identity or row_type.column_names
    is_the_key = by_default and bool(identity) and row_type.identity is not ReplicaIdentity.FULL
    ranks = sorted(column.number for column in frozen)
    found = []
    for column in frozen:
        known = [name for name in (column.name, later_names.get(column.number)) if name in row_type.column_names]
        name = next((name for name in known if name in candidates), None)
        if not known and is_the_key and len(identity) == len(frozen) and column.number in later_names:
            name = identity[ranks.index(column.number)]  # renamed twice; columns never change their order
        if name is None:
            raise key_changed(state, f'no longer includes "{column.name}"')
        found.append(column.model_copy(update={"name": name}))
    if is_the_key and len(identity) != len(frozen):
        raise key_changed(state, f"is now {_listed(identity)}")
    if not frozen and identity and row_type.identity is not ReplicaIdentity.FULL:
        raise key_changed(state, f"is now {_listed(identity)}")
    return found


def _alike(one: RowType, other: RowType) -> bool:
    return [(c.name, c.in_identity) for c in one.columns] == [(c.name, c.in_identity) for c in other.columns]


def _listed(names: Sequence[str]) -> str:
    return f"[{', '.join(names)}]"
