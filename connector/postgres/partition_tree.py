"""Builds the conditions that select a partition's rows through the root, since the role may have rights only there.

`tableoid` picks the rows exactly. The partition's constraint only lets the planner skip the other partitions, and is
used only where it is sure to mean the same as text in a query.
"""

from collections.abc import Iterator
from typing import NamedTuple

from psycopg import sql

from connector.postgres.connect import Connection

# `pruned` is the lowest table on the path to a leaf whose partition constraint is usable in a query. No constraint is
# usable below a partition key that is hashed, or that has a domain, its own collation, or anything else that the role
# might not be allowed to name or run.
_TREE = """
    WITH RECURSIVE prunable (oid) AS (
        SELECT partrelid FROM pg_partitioned_table
        WHERE partstrat <> 'h'
          AND NOT EXISTS (
            SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = partrelid AND objsubid = 0
              AND refclassid::regclass::text IN ('pg_proc', 'pg_operator', 'pg_opclass', 'pg_collation', 'pg_type'))
          AND NOT EXISTS (
            SELECT FROM unnest(partattrs::int2[], partcollation::oid[]) part (number, collation_id)
            LEFT JOIN pg_attribute ON attrelid = partrelid AND attnum = number
            LEFT JOIN pg_type t ON t.oid = atttypid
            WHERE collation_id <> coalesce(attcollation, 0)
               OR typnamespace <> 'pg_catalog'::regnamespace
                  AND NOT (typtype = 'e' AND has_schema_privilege(typnamespace, 'USAGE')))
    ), tree (oid, path, pruned) AS (
        SELECT oid, ARRAY[oid], oid FROM CAST(%s AS oid) oid
        UNION ALL
        SELECT inhrelid, path || inhrelid,
            CASE WHEN pruned = tree.oid AND tree.oid IN (SELECT oid FROM prunable) THEN inhrelid ELSE pruned END
        FROM tree JOIN pg_inherits ON inhparent = tree.oid AND NOT inhdetachpending
        JOIN pg_class child ON child.oid = inhrelid AND child.relispartition
    )
    SELECT tree.oid, path, pruned, pg_relation_size(tree.oid) / current_setting('block_size')::int,
        coalesce(amhandler = 'heap_tableam_handler'::regproc, false)
    FROM tree JOIN pg_class c ON c.oid = tree.oid AND relkind <> 'p' LEFT JOIN pg_am am ON am.oid = relam
    WHERE %s::oid = ANY (path)
    ORDER BY path
"""
_CONSTRAINT = """
    SELECT convert_to(pg_get_partition_constraintdef(%s::oid),
        CASE getdatabaseencoding() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)
"""


class _Leaf(NamedTuple):
    oid: int
    path: list[int]
    pruned: int
    blocks: int | None
    is_heap: bool


class Branch(NamedTuple):
    """A plain table, or partitions that are best read together."""

    pruning: list[sql.Composable]
    exact: list[sql.Composable]
    blocks: int | None  # of the largest partition; None if the storage is not a heap, and so has no ctid ranges


def branches(connection: Connection, root: int) -> Iterator[Branch]:
    """Branches that together have each row of the table once. Empty partitions are left out."""
    groups: dict[int, list[_Leaf]] = {}
    for leaf in _leaves(connection, root, root):
        if leaf.blocks or not leaf.is_heap:
            groups.setdefault(leaf.pruned, []).append(leaf)
    for pruned, leaves in groups.items():
        yield _branch(connection, root, pruned, leaves)


def branch_of(connection: Connection, root: int, partition: int) -> Branch | None:
    """None for a partition that has left the table, or has no partitions of its own to hold rows."""
    if not (leaves := _leaves(connection, root, partition)):
        return None
    path, pruned = leaves[0].path, leaves[0].pruned
    return _branch(connection, root, min(partition, pruned, key=path.index), leaves)


def _leaves(connection: Connection, root: int, under: int) -> list[_Leaf]:
    return [_Leaf(*row) for row in connection.rows(_TREE, root, under)]


def _branch(connection: Connection, root: int, pruned: int, leaves: list[_Leaf]) -> Branch:
    oids = [leaf.oid for leaf in leaves]
    exact = sql.SQL("tableoid = ANY ({}::oid[])").format(oids)
    blocks = max(leaf.blocks or 0 for leaf in leaves) if all(leaf.is_heap for leaf in leaves) else None
    pruning = [] if pruned == root else _constraint(connection, pruned)
    return Branch(pruning, [] if oids == [root] else [exact], blocks)


def _constraint(connection: Connection, partition: int) -> list[sql.Composable]:
    text = connection.value(_CONSTRAINT, partition)
    try:
        return [sql.SQL(f"({text.decode()})")] if text else []  # a lone default partition has none
    except UnicodeDecodeError:
        return []
