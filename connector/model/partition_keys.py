"""The key of a partitioned table that has no primary key of its own, while each of its partitions has one."""

from collections.abc import Sequence
from dataclasses import replace

from connector.errors import Fatal
from connector.model.names import sql_name
from connector.model.tables import ReplicaIdentity, Table, UniqueIndex

_NAMED_MAX = 50


def with_partitions_key(root: Table, below: Sequence[Table]) -> Table:
    """`root` with its leaves, and with their common primary key if that is unique across all of them.

    That is so if the key includes the partition key's columns at every level.
    """
    leaves = tuple(table for table in below if table.info.kind != "p")
    root = replace(root, partitions=leaves)
    if root.identity is not ReplicaIdentity.DEFAULT or root.identity_columns or not (key := _common_key(leaves)):
        return root
    if not all(set(table.partition_key) <= set(key) for table in (root, *below)):
        return root
    index = UniqueIndex("", key, primary=True, immediate=True, is_identity=False)
    return replace(root, indexes=(*root.indexes, index))


def no_key_across_partitions(root: Table, by_own_index: str | None) -> Fatal:
    """The error for a root that lacks a replica identity while its partitions have one.

    `by_own_index` is a simpler fix to offer, if there is one.
    """
    if by_own_index:
        return Fatal(f"{root.name} has no replica identity of its own, so its changes have no key.", by_own_index)
    wider = [*_common_key(root.partitions), *root.partition_key]
    full = " ".join(f"ALTER TABLE {t.name} REPLICA IDENTITY FULL;" for t in (root, *root.partitions[:_NAMED_MAX]))
    if len(root.partitions) > _NAMED_MAX:
        full += " and the same for each other partition."
    fix = f"capture it without a key: {full}"
    if len(wider) > len(root.partition_key) and all(wider):
        columns = ", ".join(map(sql_name, dict.fromkeys(wider)))
        fix = f"drop the partitions' primary keys and ALTER TABLE {root.name} ADD PRIMARY KEY ({columns}); Or {fix}"
    return Fatal(
        f"{root.name} has no replica identity of its own, and its partitions have no primary key in common that "
        "includes the columns that it is partitioned by. So rows of two partitions could have the same key.",
        fix,
    )


def _common_key(leaves: Sequence[Table]) -> tuple[str, ...]:
    keys = [next((i.columns for i in leaf.indexes if i.primary and i.immediate), ()) for leaf in leaves]
    return keys[0] if keys and all(set(key) == set(keys[0]) for key in keys) else ()
