"""Makes sure that a user's SQL is one condition on a table, before it becomes part of a statement."""

import psycopg
from psycopg import pq, sql

from connector.errors import BadCondition
from connector.postgres.connect import Connection, classified, passes


def check_condition(connection: Connection, table: sql.Composable, condition: str) -> None:
    """Parses the condition without running it. Text that parses with and without brackets cannot break out of them."""
    for form in (f"({condition}\n)", condition):
        query = sql.SQL("SELECT FROM {} WHERE {}").format(table, sql.SQL(form))
        with classified(), connection.lock:
            connection.pgconn.send_prepare(b"", query.as_string().encode())
            if (result := connection.last_result()) and result.status == pq.ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(result)
                if passes(error):
                    raise error
                raise BadCondition(
                    f"{error.diag.message_primary}.",
                    "write one SQL condition on the table's columns. Names outside pg_catalog need their schema.",
                )
