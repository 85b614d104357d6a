"""Facts about the server as a whole: its settings, slots, WAL and running transactions."""

import re
from collections.abc import Collection, Iterator

from connector.errors import Fatal, ServerIsStandby, StreamingFailed, raise_all
from connector.model.names import sql_name
from connector.model.server import Slot
from connector.model.wal import Wal
from connector.postgres.connect import Connection
from connector.postgres.sessions import xid_status

_SLOT = """
    SELECT plugin, database, coalesce(confirmed_flush_lsn - '0/0', 0)::int8,
        wal_status IS NOT DISTINCT FROM 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL,
        two_phase, coalesce((to_jsonb(s) -> 'failover')::bool, false), active_pid
    FROM pg_replication_slots s WHERE slot_name = %s
"""

# A transaction holds a lock on its id from its first write until it ends, prepared or not.
_WRITERS = """
    SELECT transactionid::text,
        coalesce('the prepared transaction ' || quote_literal(gid), 'the transaction of process ' || l.pid, 'a writer')
        || coalesce(', open for ' || extract(epoch FROM now() - coalesce(prepared, xact_start))::int || ' s', '')
        || coalesce(' in the database ' || nullif(coalesce(a.datname, p.database), current_database()), '')
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    LEFT JOIN pg_prepared_xacts p ON transaction = transactionid
    WHERE locktype = 'transactionid' AND granted AND mode = 'ExclusiveLock'
      AND (%s OR coalesce(a.datname, p.database, current_database()) = current_database())
    ORDER BY age(transactionid) DESC
"""


# A subtransaction that is still "in progress" belongs to a commit that is not yet visible.
_NOT_COMMITTED = f"""
    SELECT xid, status FROM unnest(%s::int8[]) xid, LATERAL {xid_status("xid")} AS outcome (status)
    WHERE status IS NULL OR status = 'aborted'
"""
# Managed services allow no ALTER SYSTEM. Each is recognised by a setting that only it has.
_WAL_LEVEL_FIXES = {
    "rds.logical_replication": "set rds.logical_replication to 1 in the parameter group, and reboot the instance.",
    "cloudsql.logical_decoding": "set the database flag cloudsql.logical_decoding to on, and restart the instance.",
    "alloydb.logical_decoding": "set the database flag alloydb.logical_decoding to on, and restart the instance.",
    "azure.extensions": "set the server parameter wal_level to logical, and restart the server.",
    "neon.tenant_id": "enable logical replication in the project's settings.",
}


class ServerQueries:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def check(self) -> None:
        """Checks the server's settings. It also fails during a shutdown, which ends this connection first."""
        ((wal_level, standbys, our_name, in_recovery),) = self._connection.rows(
            "SELECT current_setting('wal_level'), current_setting('synchronous_standby_names'),"
            " current_setting('application_name'), pg_is_in_recovery()"
        )
        problems: list[Fatal] = [ServerIsStandby()] if in_recovery else []
        if wal_level != "logical":
            fixes = (fix for setting, fix in _WAL_LEVEL_FIXES.items() if self._has_setting(setting))
            fix = next(fixes, "ALTER SYSTEM SET wal_level = logical; and restart the server.")
            problems.append(Fatal(f"The server's wal_level is {wal_level}.", fix))
        names = {name.strip('"').lower() for name in re.findall(r'"[^"]*"|[^\s,()]+', standbys)}
        if names & {"*", our_name.lower()}:
            problem = (
                f"synchronous_standby_names is '{standbys}', which takes Walferry for a synchronous standby: "
                "the application's commits would wait for Kafka."
            )
            problems.append(Fatal(problem, "name the real standbys there."))
        raise_all(problems)

    def check_room_for_slot(self) -> None:
        ((used, limit),) = self._connection.rows(
            "SELECT count(*), current_setting('max_replication_slots')::int FROM pg_replication_slots"
        )
        if used >= limit:
            raise Fatal(
                f"All {limit} replication slots are taken.",
                "raise max_replication_slots and restart the server, or drop a slot that nothing needs.",
            )

    def role(self) -> str:
        return sql_name(self._connection.value("SELECT current_user::text"))

    def replication_grant(self) -> str:
        on_rds = self._has_setting("rds.logical_replication")
        return f"GRANT rds_replication TO {self.role()};" if on_rds else f"ALTER ROLE {self.role()} REPLICATION;"

    def remarks(self) -> Iterator[str]:
        """Remarks on the server's setup. None of them prevents a start."""
        ((limit, free_senders, pid),) = self._connection.rows(
            "SELECT current_setting('max_slot_wal_keep_size'),"
            " current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication), pg_backend_pid()"
        )
        if limit == "-1":
            yield "max_slot_wal_keep_size has no limit, so the slot of a stopped connector can fill the server's disk."
        else:
            yield f"max_slot_wal_keep_size is {limit}. If the connector falls further behind, its slot is lost."
        if self._connection.value("SELECT current_setting('idle_replication_slot_timeout', true)") not in (None, "0"):
            yield "idle_replication_slot_timeout is set. If the connector is stopped for longer, its slot is lost."
        if free_senders < 2:
            yield "max_wal_senders leaves no room for a second instance, which needs a sender of its own."
        if pid != self._connection.info.backend_pid:
            yield "A proxy stands before the server. It must not share one server session among several clients."

    def _has_setting(self, name: str) -> bool:
        return bool(self._connection.value("SELECT current_setting(%s, true) IS NOT NULL", name))

    def slot(self, name: str) -> Slot | None:
        return next((Slot(*row) for row in self._connection.rows(_SLOT, name)), None)

    def has_streamed(self, slot: str) -> bool:
        """Whether the slot has sent a transaction. After a crash, the server no longer knows."""
        return bool(
            self._connection.rows(
                "SELECT 1 FROM pg_stat_replication_slots WHERE slot_name = %s AND total_txns > 0", slot
            )
        )

    def wal(self) -> Wal:
        return Wal(
            *self._connection.rows(
                "SELECT (pg_current_wal_insert_lsn() - '0/0')::int8, (pg_current_wal_flush_lsn() - '0/0')::int8,"
                " current_setting('wal_block_size')::int, pg_size_bytes(current_setting('wal_segment_size'))"
            )[0]
        )

    def present_lsn(self, *, hasten: bool = False) -> int:
        """An LSN past every commit so far, which the stream will reach even if nothing more is written."""
        wal = self.wal()
        lsn = wal.reachable(wal.insert_lsn)
        if hasten:
            self.hasten_flush(lsn)
        return lsn

    def hasten_flush(self, lsn: int) -> bool:
        """Whether the WAL is flushed that far. If not, an empty commit ends a wait of up to 15 s on an idle server."""
        if not (flushed := self.wal().flush_lsn >= lsn):
            self._connection.rows("SELECT pg_current_xact_id()")
        return flushed

    def aborted(self, xids: Collection[int]) -> set[int]:
        """Which of these recent (sub)transactions were rolled back. `xids` are the stream's 32-bit ids."""
        statuses = dict(self._connection.rows(_NOT_COMMITTED, list(xids)))
        if None in statuses.values():
            raise StreamingFailed("it has forgotten whether a savepoint was rolled back")
        return set(statuses)

    def writers(self, *, in_any_database: bool = False) -> dict[str, str]:
        """The transactions that have written and not ended, oldest first: a description of each, by its id."""
        return dict(self._connection.rows(_WRITERS, in_any_database))
