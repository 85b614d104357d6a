"""The advisory lock that admits one instance, and its reservation from one session of that instance to the next.

The lock goes with the replication connection, and a session cannot pass that on. So before a reload, the instance takes
a second lock on another connection. While that is held, no other instance tries for the first.

A lock holds only on its own server. So an instance that streams from a standby also leaves a mark on the primary, and
each kind of instance looks there for the other.

Shown by tests/system/runtime/test_reload.py.
"""

import hashlib
from typing import Any

from connector.config.settings import PostgresSettings
from connector.postgres.connect import Connection, connect

RESERVED_FOR = "30s"  # PostgreSQL then ends the reservation of an instance that has frozen
_UNLESS_RESERVED = """
    SELECT CASE WHEN pg_try_advisory_xact_lock_shared(%s::bigint) THEN pg_try_advisory_lock(%s::bigint) END
"""


def try_lock(connection: Connection, name: str, *, has_reserved: bool) -> bool:
    """It never waits, since a waiting backend holds back vacuum."""
    if has_reserved:
        return bool(connection.value("SELECT pg_try_advisory_lock(%s::bigint)", _key(name)))
    return bool(connection.value(_UNLESS_RESERVED, _reservation_key(name), _key(name)))


def mark_on_primary(primary: Connection, name: str) -> None:
    """Shared, so that a frozen instance keeps no other on its standby from taking over."""
    primary.rows("SELECT pg_advisory_lock_shared(%s::bigint)", _mark_key(name))


def is_marked(primary: Connection, name: str) -> bool:
    return not primary.value("SELECT pg_try_advisory_xact_lock(%s::bigint)", _mark_key(name))


def is_held(primary: Connection, name: str) -> bool:
    return not primary.value("SELECT pg_try_advisory_xact_lock_shared(%s::bigint)", _key(name))


def reserve(name: str, server: PostgresSettings, endpoint: dict[str, Any]) -> Connection:
    """Call while holding the lock. Closing the connection ends the reservation."""
    connection = connect(server, endpoint=endpoint)
    try:
        connection.rows("SET idle_session_timeout = %s; SET lock_timeout = '2s'", RESERVED_FOR)
        connection.rows("SELECT pg_advisory_lock(%s::bigint)", _reservation_key(name))
    except BaseException:
        connection.close()
        raise
    return connection


def _reservation_key(name: str) -> int:
    return _key(f"{name} reserved")  # a connector's name has no space


def _mark_key(name: str) -> int:
    return _key(f"{name} on a standby")


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"walferry {name}".encode()).digest()[:8], signed=True)
