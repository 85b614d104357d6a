"""Shared SQL and message text about other sessions and their transactions."""

# The stream carries 32 bits of a transaction's id. This takes the nearest 64-bit id that ends in them.
_XID_STATUS = """(
    SELECT pg_xact_status((now + (({xid} - now + 2147483648) & 4294967295) - 2147483648)::text::xid8)
    FROM CAST(pg_snapshot_xmax(pg_current_snapshot())::text AS int8) now
)"""


def xid_status(xid: str) -> str:
    """SQL for the status of a recent transaction. `xid` is an SQL expression for the id that the stream gave it."""
    return _XID_STATUS.format(xid=xid)


def lock_owner(pid: int | None) -> str:
    """Names a lock's owner for a message. In pg_locks, a prepared transaction has no pid."""
    return f"process {pid}" if pid else "a prepared transaction"
