"""Facts about the server as a whole: its settings, slots, WAL and running transactions."""

import re

from connector.errors import Fatal, Standby
from connector.model import Slot, Wal
from connector.postgres.connect import Connection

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
    FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
    LEFT JOIN pg_prepared_xacts p ON transaction = transactionid
    WHERE locktype = 'transactionid' AND granted AND mode = 'ExclusiveLock'
      AND (%s OR coalesce(a.datname, p.database, current_database()) = current_database())
    ORDER BY age(transactionid) DESC
"""


class ServerFacts:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def check(self) -> None:
        """Also fails once the server is shutting down, since that ends this connection first."""
        ((wal_level, standbys, our_name, in_recovery),) = self._connection.rows(
            "SELECT current_setting('wal_level'), current_setting('synchronous_standby_names'),"
            " current_setting('application_name'), pg_is_in_recovery()"
        )
        if wal_level != "logical":
            raise Fatal(
                f"The server's wal_level is {wal_level}.",
                "ALTER SYSTEM SET wal_level = logical; and restart the server.",
            )
        if in_recovery:
            raise Standby
        names = {name.strip('"').lower() for name in re.findall(r'"[^"]*"|[^\s,()]+', standbys)}
        if names & {"*", our_name.lower()}:
            raise Fatal(
                f"synchronous_standby_names is '{standbys}', which takes Walferry for a synchronous standby: "
                "the application's commits would wait for Kafka.",
                "name the real standbys there.",
            )

    def slot(self, name: str) -> Slot | None:
        return next((Slot(*row) for row in self._connection.rows(_SLOT, name)), None)

    def wal(self) -> Wal:
        return Wal(
            *self._connection.rows(
                "SELECT (pg_current_wal_insert_lsn() - '0/0')::int8, (pg_current_wal_flush_lsn() - '0/0')::int8,"
                " current_setting('wal_block_size')::int, pg_size_bytes(current_setting('wal_segment_size'))"
            )[0]
        )

    def present_lsn(self) -> int:
        """An LSN past every commit so far, which the stream will reach even if nothing more is written."""
        wal = self.wal()
        return wal.reachable(wal.insert_lsn)

    def hasten_flush(self) -> None:
        """An idle server leaves an open transaction's WAL unflushed for up to 15 s. An empty commit ends that."""
        self._connection.rows("SELECT pg_current_xact_id()")

    def writers(self, *, in_any_database: bool = False) -> dict[str, str]:
        """The transactions that have written and not ended, oldest first: their ids, and words for each."""
        return dict(self._connection.rows(_WRITERS, in_any_database))
