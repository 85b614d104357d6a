"""Reads tables with COPY, for backfills, sweeps and missing large values. It writes nothing.

Each read is a short REPEATABLE READ transaction that locks the table before it takes its snapshot. The
other way round, a rewrite or a TRUNCATE in between would make the table look empty.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import pq, sql

from connector import pgoutput
from connector.config import Settings
from connector.errors import BadCondition, Busy, Fatal, Gone, Transient
from connector.model import Cursor, Page, Selection, Snapshot, Table
from connector.postgres.catalog import Catalog
from connector.postgres.conditions import check_condition
from connector.postgres.connect import LOCKED_OR_RENAMED, Connection, classified, connect, passes, sqlstate_of
from connector.postgres.copy_data import take_copy_data
from connector.postgres.key_order import KeyOrder
from connector.postgres.server import ServerFacts

LOCK_TIMEOUT = "1s"
SEARCH_TIMEOUT = "2s"
SILENCE_S_MAX = 300.0

_NAME = "SELECT oid::regclass::text, relkind FROM pg_class WHERE oid = %s::oid"
_ROW_FILTER = """
    SELECT pg_get_expr(prqual, prrelid) FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
    JOIN pg_class c ON c.oid = prrelid WHERE pubname = %s AND prrelid = %s::oid
      AND NOT EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid AND pnnspid = c.relnamespace)
"""
_IS_BLOCKING = "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND %s = ANY (pg_blocking_pids(pid)))"
_NO_PRIVILEGE = "42501"


class Rows:
    """Serves one thread. It connects when it is first needed."""

    def __init__(self, settings: Settings, place: dict[str, Any]) -> None:
        self._settings = settings
        self._place = place
        self._connection: Connection | None = None
        self._lookout: Connection | None = None
        self._last: Snapshot | None = None

    def writers(self) -> dict[str, str]:
        return ServerFacts(self._connected()).writers()

    def is_durable(self, lsn: int) -> bool:
        """If not, it soon will be."""
        return ServerFacts(self._connected()).hasten_flush(lsn)

    def snapshot(self) -> Snapshot:
        connection = self._connected()
        _, xmax, running = connection.value("SELECT pg_current_snapshot()::text").split(":")
        seen = int(xmax), frozenset(int(xid) for xid in running.split(",") if xid)
        # If nothing has ended since the last one, its LSN will do, and the stream is there already.
        if not self._last or (self._last.xmax, self._last.running) != seen:
            self._last = Snapshot(*seen, ServerFacts(connection).present_lsn())
        return self._last

    @contextmanager
    def reading(self, oid: int) -> Iterator["Reading"]:
        connection = self._connected()
        if not (found := connection.rows(_NAME, oid)):
            raise Gone
        name, kind = found[0]
        source = sql.SQL(name if kind == "p" else f"ONLY {name}")
        try:
            connection.rows(
                sql.SQL(
                    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL lock_timeout = {};"
                    " LOCK TABLE {} IN ACCESS SHARE MODE"
                ).format(LOCK_TIMEOUT, source)
            )
            snapshot = self.snapshot()
            if connection.value("SELECT to_regclass(%s)::oid", name) != oid:
                raise Busy
            filters = connection.rows(_ROW_FILTER, self._settings.publication, oid) if connection.version >= 15 else []
            table = self._catalog.tables([oid], with_partitions=False)[oid]
            yield Reading(connection, table, snapshot, source, filters[0][0] if filters else None)
        except Exception as error:
            if (state := sqlstate_of(error)) in LOCKED_OR_RENAMED:
                raise Busy from None
            if state == _NO_PRIVILEGE and isinstance(error, Fatal):
                fix = f"GRANT SELECT ON {name} to the connector's role. Row-level security also needs BYPASSRLS."
                raise Fatal(f"Cannot read {name}. {error.problem}", fix) from None
            raise
        finally:
            if connection.pgconn.transaction_status in (pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR):
                connection.rows("COMMIT")  # unlike a rollback, it has the WAL of our hint bits flushed
            else:
                self.close()  # the only sure way to end a COPY early

    def give_way(self) -> None:
        """Raises Busy if someone's DDL is waiting for the long read."""
        connection = self._connection
        if connection:
            self._lookout = self._lookout or connect(self._settings.postgres, place=self._place)
            if self._lookout.value(_IS_BLOCKING, connection.info.backend_pid):
                raise Busy

    def close(self) -> None:
        for connection in (self._connection, self._lookout):
            if connection:
                connection.close()
        self._connection = self._lookout = None

    def _connected(self) -> Connection:
        if self._connection is None:
            self._connection = connect(self._settings.postgres, place=self._place)
            self._connection.widen_buffer()
            self._catalog = Catalog(self._connection)
        return self._connection


class Reading:
    """One table, locked, as one snapshot sees it."""

    def __init__(
        self, connection: Connection, table: Table, snapshot: Snapshot, source: sql.SQL, row_filter: str | None
    ) -> None:
        self._connection = connection
        self._source = source
        self._row_filter = row_filter
        self.table = table
        self.snapshot = snapshot

    def page(self, selection: Selection, after: Cursor | None, rows_max: int, bytes_max: int) -> Page:
        """The next rows in the key's order, as the server has it. It ends early at `bytes_max`."""
        if not (source := self._source_of(selection)):
            return Page([], None)
        order = KeyOrder(self._connection, self.table, selection.key)
        filters, beyond = self._filters(selection, order), order.beyond(after)
        columns = _select_list(selection.columns)
        query = sql.SQL("SELECT {} FROM {} WHERE {} ORDER BY {} LIMIT {}")

        def first(conditions: list[sql.Composable]) -> list[bytes]:
            lines: list[bytes] = []
            for batch in self._copy(query.format(columns, source, _all(conditions), order.by, rows_max), bytes_max):
                lines = batch
                if sum(map(len, batch)) >= bytes_max:
                    break
            return lines

        bound = None
        with self._blaming(selection.where):
            if not filters:
                lines = first(beyond)
            else:
                self._connection.rows("SAVEPOINT search; SET LOCAL statement_timeout = %s", SEARCH_TIMEOUT)
                try:
                    lines = first(beyond + filters)
                except Transient as error:
                    if sqlstate_of(error) != "57014":
                        raise
                    # Few rows match, and no index finds them. A bounded stretch keeps the lock short.
                    self._connection.rows("ROLLBACK TO search")
                    bound = order.key_after(source, _all(beyond), 100 * max(rows_max, 10_000))
                    lines = first(beyond + filters + order.up_to(bound))
        if len(lines) < rows_max and sum(map(len, lines)) < bytes_max:
            return Page(lines, bound)
        last = dict(zip(selection.columns, pgoutput.copy_row(lines[-1], len(selection.columns)), strict=True))
        return Page(lines, order.cursor([(last[name] or b"").decode(errors="replace") for name in order.columns]))

    def everything(self, selection: Selection, bytes_max: int) -> Iterator[list[bytes]]:
        """In no order, in batches of about `bytes_max`."""
        order = KeyOrder(self._connection, self.table, selection.key) if selection.keys else None
        columns, filters = _select_list(selection.columns), _all(self._filters(selection, order))
        return self._copy(sql.SQL("SELECT {} FROM {} WHERE {}").format(columns, self._source, filters), bytes_max)

    def estimate(self, selection: Selection, after: Cursor | None) -> int:
        """The planner's guess at the rows that are left."""
        order = KeyOrder(self._connection, self.table, selection.key) if selection.key else None
        conditions = _all([*(order.beyond(after) if order else ()), *self._filters(selection, order)])
        query = sql.SQL("EXPLAIN (FORMAT JSON) SELECT FROM {} WHERE {}")
        with self._blaming(selection.where):
            plan = self._connection.value(query.format(self._source_of(selection) or self._source, conditions))
        return int(plan[0]["Plan"]["Plan Rows"])

    def _source_of(self, selection: Selection) -> sql.SQL | None:
        """None for a partition that has left the table again."""
        if selection.partition is None:
            return self._source
        query = "SELECT relid::text FROM pg_partition_tree(%s::oid) WHERE relid = %s::oid"
        return next(
            (sql.SQL(name) for (name,) in self._connection.rows(query, self.table.oid, selection.partition)), None
        )

    def _filters(self, selection: Selection, order: KeyOrder | None) -> list[sql.Composable]:
        if selection.where:
            check_condition(self._connection, self._source, selection.where)
        conditions: list[sql.Composable] = [
            sql.SQL(f"({text}\n)") for text in (self._row_filter, selection.where) if text
        ]
        if order and selection.keys:
            conditions.append(order.among(selection.key, selection.keys))
        return conditions

    def _copy(self, query: sql.Composable, bytes_max: int) -> Iterator[list[bytes]]:
        connection, pgconn = self._connection, self._connection.pgconn
        raw = connection.info.parameter_status("server_encoding") == "SQL_ASCII"
        if raw:
            connection.rows("SET LOCAL client_encoding = 'SQL_ASCII'")
        lines: list[bytes] = []
        with classified():
            pgconn.send_query_params(sql.SQL("COPY ({}) TO STDOUT").format(query).as_string().encode(), None)
            result = connection.next_result(connection.deadline(SILENCE_S_MAX))
            if result and result.status == pq.ExecStatus.COPY_OUT:
                total_bytes, ended = 0, False
                while not ended:
                    size_bytes, ended = take_copy_data(pgconn, lines, bytes_max - total_bytes)
                    if (total_bytes := total_bytes + size_bytes) >= bytes_max:
                        yield lines
                        lines, total_bytes = [], 0
                    elif not ended:
                        deadline = connection.deadline(SILENCE_S_MAX)
                        while not connection.pump(0.5):
                            deadline()
            if (result := connection.last_result() or result) and result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
        yield lines

    @staticmethod
    @contextmanager
    def _blaming(where: str | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error.__cause__
            if where and isinstance(cause, psycopg.Error) and not passes(cause):
                # The server's own words could quote a value that is excluded or masked.
                problem = f"it fails on a row, with {type(cause).__name__} (SQLSTATE {cause.sqlstate})."
                raise BadCondition(problem, "try the condition in a SELECT on the table.") from None
            raise


def _select_list(columns: Sequence[str | None]) -> sql.Composable:
    return sql.SQL(", ").join(sql.NULL if name is None else sql.Identifier(name) for name in columns)


def _all(conditions: Sequence[sql.Composable]) -> sql.Composable:
    return sql.SQL(" AND ").join([sql.SQL("true"), *conditions])
