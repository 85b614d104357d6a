"""Reads tables with COPY, for backfills, sweeps and missing TOAST values. It writes nothing.

Each read is a REPEATABLE READ transaction that locks the table before it takes its snapshot. The other way round,
a rewrite or a TRUNCATE in between would make the table look empty.

If we freeze or vanish here: the server ends the session, and with it the locks (SILENCE_S_MAX in connect.py).

Shown by tests/system/postgres/test_table_reader.py.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg import pq, sql

from connector import pgoutput
from connector.config import Settings
from connector.errors import BadCondition, Fatal, TableBusy, TableDropped, TableError, Transient
from connector.model.reads import Cursor, KeyRange, Page, RowQuery
from connector.model.tables import Table
from connector.model.wal import Snapshot
from connector.postgres.catalog import Catalog
from connector.postgres.connect import IDLE_TOO_LONG, LOCKED_OR_RENAMED, Connection, connect, passes, sqlstate_of
from connector.postgres.copy_out import CANCELLED, copy_batches, planned_rows
from connector.postgres.key_order import KeyOrder
from connector.postgres.partition_tree import Branch, branch_of
from connector.postgres.read_locks import begin_locked, blocking_lock
from connector.postgres.row_filter import check_condition
from connector.postgres.server import ServerQueries
from connector.postgres.table_scan import all_of, scan

SEARCH_TIMEOUT = "2s"
WAITERS_INTERVAL_S = 0.2
SAMPLE_ROWS = 10_000

_NAME = "SELECT oid::regclass::text, relkind FROM pg_class WHERE oid = %s::oid"
_ROW_FILTER = """
    SELECT pg_get_expr(prqual, prrelid) FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
    JOIN pg_class c ON c.oid = prrelid WHERE pubname = %s AND prrelid = %s::oid
      AND NOT EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid AND pnnspid = c.relnamespace)
"""
_NO_PRIVILEGE = "42501"
_SYSTEM_ERROR = "58"


class TableReader:
    """Serves one thread. It connects when it is first needed."""

    def __init__(self, settings: Settings, endpoint: dict[str, Any]) -> None:
        self._settings = settings
        self._endpoint = endpoint
        self._connection: Connection | None = None
        self._lock_monitor: Connection | None = None
        self._last: Snapshot | None = None
        self._table_name = ""  # of the latest read
        self._waiters_checked_at = 0.0
        self.response_s = 0.0

    def writers(self) -> dict[str, str]:
        return ServerQueries(self._connected()).writers()

    def is_durable(self, lsn: int) -> bool:
        """Whether the WAL is flushed up to `lsn`. If not, this makes the server flush it soon."""
        return ServerQueries(self._connected()).hasten_flush(lsn)

    def flush_lsn(self) -> int:
        wal = ServerQueries(self._connected()).wal()
        return wal.reachable(wal.flush_lsn)

    def low_watermark(self) -> Snapshot:
        return self.snapshot()

    def has_caught_up(self, snapshot: Snapshot) -> bool:
        return True

    def snapshot(self) -> Snapshot:
        connection = self._connected()
        _, xmax, running = connection.value("SELECT pg_current_snapshot()::text").split(":")
        seen = int(xmax), frozenset(int(xid) for xid in running.split(",") if xid)
        # If no transaction has ended since the last snapshot, keep its LSN, which the stream reaches sooner.
        if not self._last or (self._last.xmax, self._last.running) != seen:
            self._last = Snapshot(*seen, ServerQueries(connection).present_lsn())
        return self._last

    @contextmanager
    def reading(self, oid: int) -> Iterator["TableSnapshot"]:
        """Locks the table and takes a snapshot. Raises TableBusy with a phrase for what the read waits for."""
        connection = self._connected()
        asked_at = time.monotonic()
        found = connection.rows(_NAME, oid)
        self.response_s = time.monotonic() - asked_at
        if not found:
            raise TableDropped
        name, kind = found[0]
        self._table_name = name
        self._waiters_checked_at = time.monotonic()
        try:
            try:
                yield self._begin(connection, oid, name, kind)
            finally:
                self._end(connection)
        except (Transient, Fatal) as error:
            state = sqlstate_of(error)
            if state in LOCKED_OR_RENAMED:
                raise TableBusy(blocking_lock(self._connected(), oid, name)) from None
            if state == IDLE_TOO_LONG:
                raise TableBusy(f"another read of {name}, since PostgreSQL ended one that stood still") from None
            if state and state.startswith(_SYSTEM_ERROR):  # such as a file of the table that cannot be read
                raise TableError(f"Cannot read {name}. {error}.", "see PostgreSQL's log.") from None
            if state and isinstance(error, Fatal):
                grant = (
                    f"GRANT SELECT ON {name} to the connector's role, and USAGE on its schema. Row-level security "
                    "also needs BYPASSRLS."
                )
                fix = grant if state == _NO_PRIVILEGE else error.fix
                raise TableError(f"Cannot read {name}. {error.problem}", fix) from None
            raise

    def _begin(self, connection: Connection, oid: int, name: str, kind: str) -> "TableSnapshot":
        source = sql.SQL(name if kind == "p" else f"ONLY {name}")
        begin_locked(connection, name, source)
        snapshot = self.snapshot()
        if connection.value("SELECT to_regclass(%s)::oid", name) != oid:
            raise TableBusy(f"a lock on {name}, which was renamed or replaced meanwhile")
        filters = connection.rows(_ROW_FILTER, self._settings.publication, oid) if connection.version >= 15 else []
        table = self._catalog.tables([oid], with_partitions=False)[oid]
        return TableSnapshot(connection, table, snapshot, source, filters[0][0] if filters else None)

    def _end(self, connection: Connection) -> None:
        connection.stop_heartbeat()
        if connection.pgconn.transaction_status in (pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR):
            with suppress(Transient):  # the rows that were read stay valid if the server has ended the session since
                connection.rows("COMMIT")  # unlike a rollback, a commit gets the WAL of our hint bits flushed
        if connection.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            self.close()  # the only sure way to end a COPY early

    def abort_if_blocking(self) -> None:
        """Raises TableBusy if someone's DDL is waiting for the open read. It asks the server only now and then."""
        connection = self._connection
        now = time.monotonic()
        if not connection or now - self._waiters_checked_at < WAITERS_INTERVAL_S:
            return
        self._waiters_checked_at = now
        with connection.lock:  # without the lock, a running heartbeat query would look like a COPY
            in_copy = connection.pgconn.transaction_status == pq.TransactionStatus.ACTIVE
        asker = connection
        if in_copy:
            asker = self._lock_monitor = self._lock_monitor or self._connect(connection.endpoint)
        if waiters := asker.waiters_for(connection):
            raise TableBusy(f"a lock on {self._table_name}, to let process {waiters[0]} go first")

    def close(self) -> None:
        for connection in (self._connection, self._lock_monitor):
            if connection:
                connection.close()
        self._connection = self._lock_monitor = None

    def _connected(self) -> Connection:
        if self._connection is None:
            self._connection = self._connect(self._endpoint)
            self._connection.widen_buffer()
            self._catalog = Catalog(self._connection)
        return self._connection

    def _connect(self, endpoint: dict[str, Any]) -> Connection:
        return connect(self._settings.postgres, endpoint=endpoint)


class TableSnapshot:
    """One table, locked, as one snapshot sees it."""

    def __init__(
        self, connection: Connection, table: Table, snapshot: Snapshot, source: sql.SQL, row_filter: str | None
    ) -> None:
        self._connection = connection
        self._source = source
        self._row_filter = row_filter
        self.table = table
        self.snapshot = snapshot

    def page(self, row_query: RowQuery, key_range: KeyRange, rows_max: int, bytes_max: int) -> Page:
        """The next rows in the key's order, as the server has it. It ends early at `bytes_max`."""
        if not (branch := self._branch(row_query)):
            return Page([], None)
        source = self._source
        order = KeyOrder(self._connection, self.table, row_query.key)
        filters = branch.exact + self._filters(row_query, order)
        beyond = branch.pruning + order.within(key_range)
        columns = _select_list(row_query.columns)
        query = sql.SQL("SELECT {} FROM {} WHERE {} ORDER BY {} LIMIT {}")

        def first(conditions: list[sql.Composable]) -> list[bytes]:
            chunk = query.format(columns, source, all_of(conditions), order.by, rows_max)
            return next(copy_batches(self._connection, chunk, bytes_max))

        bound = None
        with self._as_bad_condition(row_query.where):
            if not filters:
                lines = first(beyond)
            else:
                self._connection.rows("SAVEPOINT search; SET LOCAL statement_timeout = %s", SEARCH_TIMEOUT)
                try:
                    lines = first(beyond + filters)
                except Transient as error:
                    if sqlstate_of(error) != CANCELLED:
                        raise
                    # Few rows match, and no index finds them. Read a bounded key range, to keep the lock short.
                    self._connection.rows("ROLLBACK TO search")
                    bound = order.key_after(source, all_of(beyond), 100 * max(rows_max, 10_000))
                    lines = first(beyond + filters + order.up_to(bound))

        def cursor_of(line: bytes) -> Cursor:
            row = dict(zip(row_query.columns, pgoutput.copy_row(line, len(row_query.columns)), strict=True))
            return order.cursor([row[name] for name in order.columns])

        is_cut_short = len(lines) >= rows_max or sum(map(len, lines)) >= bytes_max
        return Page(lines, cursor_of(lines[-1]) if is_cut_short else bound, cursor_of)

    def dividers(self, row_query: RowQuery, key_range: KeyRange, parts: int) -> list[Cursor]:
        """Keys that divide the range into at most so many parts, of about the same size."""
        if not (branch := self._branch(row_query)):
            return []
        order = KeyOrder(self._connection, self.table, row_query.key)
        rows = planned_rows(
            self._connection, sql.SQL("SELECT FROM {} WHERE {}").format(self._source, all_of(branch.pruning))
        )
        # The keys are stored in Kafka, so none may be of a row that the publication leaves out.
        published = self._filters(RowQuery(()), order)
        condition = all_of([*branch.pruning, *branch.exact, *order.within(key_range), *published])
        return order.dividers(self._source, condition, min(100.0, 100 * SAMPLE_ROWS / max(rows, 1)), parts)

    def everything(self, row_query: RowQuery, bytes_max: int) -> Iterator[list[bytes]]:
        """All rows of the query, in no order, in batches of about `bytes_max`."""
        order = KeyOrder(self._connection, self.table, row_query.key) if row_query.keys else None
        filters = self._filters(row_query, order)
        select = sql.SQL("SELECT {} FROM {}").format(_select_list(row_query.columns), self._source)
        if row_query.keys:
            return copy_batches(self._connection, sql.SQL("{} WHERE {}").format(select, all_of(filters)), bytes_max)
        return scan(self._connection, self.table.oid, select, filters, bytes_max)

    def estimate(self, row_query: RowQuery, after: Cursor | None) -> int:
        """The planner's guess at the rows that are left."""
        if not (branch := self._branch(row_query)):
            return 0
        order = KeyOrder(self._connection, self.table, row_query.key) if row_query.key else None
        conditions = all_of(
            [*branch.pruning, *(order.beyond(after) if order else ()), *self._filters(row_query, order)]
        )
        with self._as_bad_condition(row_query.where):
            return planned_rows(self._connection, sql.SQL("SELECT FROM {} WHERE {}").format(self._source, conditions))

    def _branch(self, row_query: RowQuery) -> Branch | None:
        """None for a partition that has left the table again."""
        if row_query.partition is None:
            return Branch([], [], None)
        return branch_of(self._connection, self.table.oid, row_query.partition)

    def _filters(self, row_query: RowQuery, order: KeyOrder | None) -> list[sql.Composable]:
        if row_query.where:
            check_condition(self._connection, self._source, row_query.where)
        conditions: list[sql.Composable] = [
            sql.SQL(f"({text}\n)") for text in (self._row_filter, row_query.where) if text
        ]
        if order and row_query.keys:
            conditions.append(order.among(row_query.key, row_query.keys))
        return conditions

    @staticmethod
    @contextmanager
    def _as_bad_condition(where: str | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error.__cause__
            if where and isinstance(cause, psycopg.Error) and not passes(cause):
                # The server's message could quote a value that is excluded or masked.
                problem = f"it fails on a row, with {type(cause).__name__} (SQLSTATE {cause.sqlstate})."
                raise BadCondition(problem, "try the condition in a SELECT on the table.") from None
            raise


def _select_list(columns: Sequence[str | None]) -> sql.Composable:
    return sql.SQL(", ").join(sql.NULL if name is None else sql.Identifier(name) for name in columns)
