"""Runs a query as COPY, and gives its rows in the text format."""

import json
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

import psycopg
from psycopg import pq, sql

from connector.errors import Transient
from connector.postgres.connect import QUERY_DEADLINE_S, Connection, classified, sqlstate_of
from connector.postgres.copy_data import take_copy_data

ANSWER_S_MAX = 300.0
CANCELLED = "57014"

_DRAIN_BYTES = 1 << 20


def copy_batches(connection: Connection, query: sql.Composable, bytes_max: int) -> Generator[list[bytes]]:
    """Each batch but the last has at least `bytes_max`, and comes while the server may still be sending."""
    pgconn = connection.pgconn
    lines: list[bytes] = []
    with _unconverted(connection), classified():
        with connection.lock:
            pgconn.send_query_params(sql.SQL("COPY ({}) TO STDOUT").format(query).as_string().encode(), None)
        result = connection.next_result(connection.deadline(ANSWER_S_MAX))
        if result and result.status == pq.ExecStatus.COPY_OUT:
            total_bytes = 0
            ended = False
            while not ended:
                size_bytes, ended = take_copy_data(pgconn, lines, bytes_max - total_bytes)
                total_bytes += size_bytes
                if total_bytes >= bytes_max:
                    yield lines
                    lines = []
                    total_bytes = 0
                elif not ended:
                    deadline = connection.deadline(ANSWER_S_MAX)
                    while not connection.pump(0.5):
                        deadline()
        with connection.lock:
            result = connection.last_result() or result
        if result and result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
    yield lines


def copy_all(connection: Connection, query: sql.Composable) -> list[bytes]:
    return [line for batch in copy_batches(connection, query, _DRAIN_BYTES) for line in batch]


def copy_if_small(connection: Connection, query: sql.Composable, bytes_max: int) -> list[bytes] | None:
    """None if the rows have `bytes_max` or more. The transaction must then be rolled back to a savepoint."""
    batches = copy_batches(connection, query, bytes_max)
    lines = next(batches)
    if sum(map(len, lines)) < bytes_max:
        return lines
    lines.clear()
    with suppress(psycopg.Error):  # if the cancel fails, discarding the other rows only takes longer
        connection.cancel_safe(timeout=QUERY_DEADLINE_S)
    try:
        for unwanted in batches:
            unwanted.clear()
    except Transient as error:
        if sqlstate_of(error) != CANCELLED:
            raise
    return None


def planned_rows(connection: Connection, query: sql.Composable) -> int:
    explain = sql.SQL("EXPLAIN (FORMAT JSON) {}").format(query).as_string().encode()
    with _unconverted(connection), classified():
        result = connection.execute(explain).pgresult
    assert result
    plan = json.loads((result.get_value(0, 0) or b"").decode(errors="replace"))
    return int(plan[0]["Plan"]["Plan Rows"])


@contextmanager
def _unconverted(connection: Connection) -> Iterator[None]:
    """Turns off the conversion to UTF-8 in a SQL_ASCII database, which would refuse to send invalid bytes.

    After an error, the rollback resets the encoding.
    """
    if connection.info.parameter_status("server_encoding") != "SQL_ASCII":
        yield
        return
    connection.rows("SET LOCAL client_encoding = 'SQL_ASCII'")
    yield
    connection.rows("SET LOCAL client_encoding = 'UTF8'")
