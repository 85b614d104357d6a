"""Whether a table can be published without harm to the application, and without silently losing changes."""

from collections.abc import Mapping, Sequence

from connector.errors import Fatal, TableError, Unlogged, UnsafeToPublish, raise_all
from connector.model.names import TableName, nearest, sql_name
from connector.model.partition_keys import no_key_across_partitions
from connector.model.tables import ReplicaIdentity, Table, UniqueIndex

_OR_LEAVE_OUT = "Or leave the table out, with `exclude_tables` if it is captured by a pattern or by inheritance."
_KEPT_ELSEWHERE = {
    "TimescaleDB": "is a hypertable of TimescaleDB, which keeps and compresses its rows in other tables",
    "Citus": "is a table of Citus, which keeps its rows in shards",
}


def check_publishable(table: Table, captured: Mapping[int, TableName]) -> None:
    if table.row_keeper:
        raise Fatal(
            f"{table.name} {_KEPT_ELSEWHERE[table.row_keeper]}, so its topic would lack its changes.",
            "leave it out, with `exclude_tables` if a pattern matches it.",
        )
    for ancestor in table.info.ancestors:
        if ancestor in captured:
            raise Fatal(
                f"{table.name} is a partition of {captured[ancestor]}, whose topic gets its changes.",
                "capture only one of the two.",
            )
    # If no partition has a replica identity, check the root first: a key on the root fixes them all.
    leaves_first = any(leaf.identity_columns for leaf in table.partitions)
    parts = (*table.partitions, table) if leaves_first else (table, *table.partitions)
    for part in parts:
        _check_part(part, table)
        virtual = [a.name for a in part.attributes if a.generated == "v" and a.name in part.identity_columns]
        if virtual:
            raise UnsafeToPublish(
                f'The replica identity of {part.name} includes the virtual column "{virtual[0]}". Publishing '
                "it would make the application's updates and deletes fail.",
                f"use a primary key and ALTER TABLE {part.name} REPLICA IDENTITY DEFAULT; {_OR_LEAVE_OUT}",
            )


def narrow_partition(table: Table, key: Sequence[str], *, filtered: bool) -> Fatal | None:
    """Describes a partition whose replica identity is narrower than its root's, so that its old rows are incomplete.

    Raises the problem instead, unless remarks in the events can make up for it.
    """
    narrow = [part for part in table.partitions if table.identity_columns - part.identity_columns]
    if not narrow:
        return None
    part = next((part for part in narrow if not part.identity_columns.issuperset(key)), narrow[0])
    unsent = ", ".join(sorted(table.identity_columns - part.identity_columns))
    lack = f"The replica identity of {part.name}, a partition of {table.name}, lacks some of its root's ({unsent})"
    fix = f"ALTER TABLE {part.name} REPLICA IDENTITY FULL;"
    if filtered:
        raise UnsafeToPublish(
            f"{lack}. Under a `where`, that can make the application's updates and deletes fail.", fix
        )
    problem = Fatal(f"{lack}, so its old rows are incomplete.", fix)
    if not key or not part.identity_columns.issuperset(key) or table.identity is not ReplicaIdentity.FULL:
        raise problem
    return problem


def check_readable(table: Table) -> None:
    problems = []
    if not table.may_select:
        fix = f"GRANT SELECT ON {table.name} to the connector's role, and USAGE on its schema."
        problems.append(Fatal(f"This role may not read {table.name}.", fix))
    if table.row_security:
        problem = f"Row-level security would hide rows of {table.name} from this role, though the stream has them all."
        problems.append(Fatal(problem, "give the connector's role BYPASSRLS, with ALTER ROLE."))
    raise_all(problems)


def no_such_column(table: Table, name: str) -> TableError:
    near = nearest(name, [attribute.name for attribute in table.attributes])
    return TableError(
        f'The config names the column "{name}", and {table.name} has no such column.',
        f'did you mean "{near}"?' if near else "remove it from the table's entry.",
    )


def _check_part(part: Table, root: Table) -> None:
    name = f"{part.name}" if part is root else f"{part.name}, a partition of {root.name},"
    if not part.info.is_table:
        raise Fatal(f"{name} is a foreign table, so its changes are not in WAL.", f"detach it. {_OR_LEAVE_OUT}")
    if not part.info.logged:
        error_type = Unlogged if part is root else Fatal
        raise error_type(
            f"{name} is unlogged, so its changes are not in WAL.",
            f"ALTER TABLE {part.name} SET LOGGED; {_OR_LEAVE_OUT}",
        )
    writes_would_work = bool(part.partitions) and all(leaf.identity_columns for leaf in part.partitions)
    if not part.identity_columns and writes_would_work:
        raise no_key_across_partitions(part, _identity_fix(part) if _usable_index(part) else None)
    if not part.identity_columns:
        raise UnsafeToPublish(
            f"{name} has no replica identity{_why_no_identity(part)}. Publishing it would make the "
            "application's updates and deletes fail.",
            f"{_identity_fix(part)} {_OR_LEAVE_OUT}",
        )


def _usable_index(table: Table) -> UniqueIndex | None:
    not_null = {attribute.name for attribute in table.attributes if attribute.not_null}
    return next((index for index in table.indexes if index.immediate and not_null.issuperset(index.columns)), None)


def _why_no_identity(table: Table) -> str:
    if table.identity is ReplicaIdentity.NOTHING:
        return " (it is set to NOTHING)"
    if any(index.primary and not index.immediate for index in table.indexes):
        return " (a deferrable primary key is none)"
    return ""


def _identity_fix(table: Table) -> str:
    alter = f"ALTER TABLE {table.name} REPLICA IDENTITY"
    if index := _usable_index(table):
        return f"{alter} DEFAULT;" if index.primary else f"{alter} USING INDEX {sql_name(index.name)};"
    if virtual := [f"DROP {sql_name(a.name)}" for a in table.attributes if a.generated == "v"]:
        return (
            "give it a primary key that is not deferrable. Without a key, it can be captured only if it has no "
            f"virtual column: ALTER TABLE {table.name} {', '.join(virtual)}, REPLICA IDENTITY FULL;"
        )
    return f"give it a primary key that is not deferrable, or capture it without a key: {alter} FULL;"


def check_no_leaf_topics(root: Table, leaves: Sequence[TableName]) -> None:
    """`leaves` are the root's partitions, if Debezium has given any a topic of its own."""
    if leaves:
        raise Fatal(
            f"Debezium sends the changes of {root.name} to its partitions' topics, and those would fall silent.",
            f"add {root.name} to `exclude_tables`, and list each partition in `tables`: {', '.join(map(str, leaves))}.",
        )
