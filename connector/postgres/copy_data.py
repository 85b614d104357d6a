"""Takes the COPY or replication messages that libpq has already buffered. It never waits."""

import ctypes
import sys
from collections.abc import Callable

import psycopg
from psycopg import pq

# Appends messages until they have so many bytes. Returns their size, and whether the COPY has ended.
Take = Callable[[pq.abc.PGconn, list[bytes], int], tuple[int, bool]]

# What PQgetCopyData returns in place of a size.
_ENDED = -1
_FAILED = -2


def _one_by_one(pgconn: pq.abc.PGconn, out: list[bytes], bytes_max: int) -> tuple[int, bool]:
    total_bytes = 0
    size = 0
    while total_bytes < bytes_max:
        size, data = pgconn.get_copy_data(1)
        if size <= 0:
            break
        out.append(bytes(data))
        total_bytes += size
    return total_bytes, size == _ENDED


def _compiled() -> Take | None:
    """The compiled version, if there is one.

    It must call the same libpq that made the connections, so it finds the functions through psycopg's extension.
    """
    try:
        from connector._native.transcoder import take_copy_data

        libpq = ctypes.CDLL(sys.modules[pq.PGconn.__module__].__file__)
        get, free = (ctypes.cast(f, ctypes.c_void_p).value for f in (libpq.PQgetCopyData, libpq.PQfreemem))
    except (ImportError, AttributeError, OSError):
        return None

    def at_once(pgconn: pq.abc.PGconn, out: list[bytes], bytes_max: int) -> tuple[int, bool]:
        # For the null pointer of a closed connection, libpq reports a failure.
        total_bytes, size = take_copy_data(getattr(pgconn, "pgconn_ptr", None) or 0, get, free, out, bytes_max)
        if size == _FAILED:
            raise psycopg.OperationalError(f"receiving copy data failed: {pgconn.get_error_message()}")
        return total_bytes, size == _ENDED

    return at_once


take_copy_data: Take = _compiled() or _one_by_one
