"""Reads a whole table within one snapshot, as ranges of ctids.

Each range is received in full before it is handed on. So however slow the consumer is, the server is never left
waiting to send. If it does have to wait, it may conclude that its client is frozen or gone, and end the session.

Shown by tests/system/postgres/test_table_reader.py.
"""

from collections.abc import Iterator

from psycopg import sql

from connector.postgres.connect import Connection
from connector.postgres.copy_out import copy_all, copy_batches, copy_if_small
from connector.postgres.partition_tree import branches

# Ranges are counted in line pointers, since the TOAST values of one block's rows can fill many batches.
_SLOTS_PER_BLOCK = 2048  # more than the largest block has
_FIRST_SPAN = 16 * _SLOTS_PER_BLOCK
_SPAN_MAX = 16384 * _SLOTS_PER_BLOCK  # keeps each statement short, even if a filter passes no row
_GROWTH_MAX = 4
_SHRINKAGE = 8

# The savepoint comes last, so that a rollback to it keeps the settings.
_ONLY_TID_SCANS = """
    SET LOCAL enable_tidscan = on; SET LOCAL enable_seqscan = off;
    SET LOCAL enable_indexscan = off; SET LOCAL enable_bitmapscan = off;
    SAVEPOINT scan
"""


def scan(
    connection: Connection, oid: int, select: sql.Composable, filters: list[sql.Composable], bytes_max: int
) -> Iterator[list[bytes]]:
    """`select` is a query up to its WHERE. Batches have under twice `bytes_max`, unless single rows are larger."""
    connection.start_heartbeat()
    span = _FIRST_SPAN
    for number, branch in enumerate(branches(connection, oid)):
        if number == 0:
            connection.rows(_ONLY_TID_SCANS)
        conditions = all_of([*branch.pruning, *branch.exact, *filters])
        query = sql.SQL("{} WHERE {}").format(select, conditions)
        if branch.blocks is None:
            yield from copy_batches(connection, query, bytes_max)
            continue
        start = 0
        end = branch.blocks * _SLOTS_PER_BLOCK
        while start < end:
            stop = min(start + span, end)
            ranged = sql.SQL("{} AND ctid >= {} AND ctid < {}").format(query, _ctid(start), _ctid(stop))
            lines = copy_if_small(connection, ranged, 2 * bytes_max) if span > 1 else copy_all(connection, ranged)
            if lines is None:
                connection.rows("ROLLBACK TO scan")
                span = max(1, (stop - start) // _SHRINKAGE)
                continue
            if stop - start == span:
                span = _next_span(span, sum(map(len, lines)), bytes_max)
            start = stop
            yield lines  # also if empty, so that the consumer can abort a read that blocks someone


def all_of(conditions: list[sql.Composable]) -> sql.Composable:
    return sql.SQL(" AND ").join([sql.SQL("true"), *conditions])


def _next_span(span: int, size_bytes: int, bytes_max: int) -> int:
    fitting = span * bytes_max // max(size_bytes, 1)
    return max(1, min(fitting, _GROWTH_MAX * span, _SPAN_MAX))


def _ctid(slot: int) -> str:
    block, offset = divmod(slot, _SLOTS_PER_BLOCK)
    return f"({block},{offset})"
