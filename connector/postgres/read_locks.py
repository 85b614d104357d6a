"""Takes the locks for a read of a table.

A read never waits for one lock while it holds another, so it cannot deadlock with the application.

Only the lock on the table itself is waited for. Those on partitions are taken with NOWAIT. Indexes and TOAST relations
cannot be named in LOCK, so they get the shortest timeout that there is.
"""

from psycopg import sql

from connector.postgres.connect import Connection
from connector.postgres.sessions import lock_owner

FIRST_LOCK_TIMEOUT = "1s"

# Locking the root needs no privilege on its partitions.
_BEGIN = """
    BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SET LOCAL lock_timeout = {timeout};
    LOCK TABLE ONLY {name} IN ACCESS SHARE MODE;
    SET LOCAL lock_timeout = '1ms';
    LOCK TABLE {source} IN ACCESS SHARE MODE NOWAIT
"""

# This query takes no lock on the relations that it asks about. A prepared transaction has no pid.
_BLOCKING_LOCK = """
    WITH RECURSIVE tree (oid) AS (
        SELECT %s::oid
        UNION
        SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
        JOIN pg_class child ON child.oid = inhrelid AND child.relispartition
    ), heaps (oid, owner) AS (
        SELECT unnest(ARRAY[oid, reltoastrelid]), oid FROM tree JOIN pg_class USING (oid)
    ), needed (relation, owner) AS (
        SELECT oid, owner FROM heaps
        UNION ALL
        SELECT indexrelid, owner FROM heaps JOIN pg_index ON indrelid = heaps.oid
    )
    SELECT owner::regclass::text, pid, granted, CASE WHEN NOT granted THEN (pg_blocking_pids(pid))[1] END
    FROM pg_locks JOIN needed USING (relation)
    WHERE mode = 'AccessExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    ORDER BY granted DESC, waitstart
    LIMIT 1
"""


def begin_locked(connection: Connection, name: str, source: sql.SQL) -> None:
    """Begins a transaction and locks the table. The transaction has no snapshot yet."""
    connection.rows(sql.SQL(_BEGIN).format(timeout=FIRST_LOCK_TIMEOUT, name=sql.SQL(name), source=source))


def blocking_lock(connection: Connection, oid: int, name: str) -> str:
    """Describes the lock that a read waits for. It leaves out the other session's query, which can contain data."""
    lock = f"a lock on {name}"
    for relation, pid, granted, ahead in connection.rows(_BLOCKING_LOCK, oid):
        where = "" if relation == name else f" on its partition {relation}"
        if granted:
            return f"{lock}, which {lock_owner(pid)} holds{where}"
        behind = "" if ahead is None else f", behind {lock_owner(ahead)}"
        return f"{lock}, which {lock_owner(pid)} waits for{where}{behind}"
    return lock
