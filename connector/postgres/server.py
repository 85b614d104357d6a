"""Facts about the server as a whole: its settings, slots, WAL and running transactions."""

import re
from collections.abc import Collection, Iterator
from functools import cached_property

from connector.errors import Fatal, MayPass, ServerIsStandby, StandbysAreMissing, StreamingFailed, collecting, raise_all
from connector.model.names import sql_name
from connector.model.server import Slot
from connector.model.wal import Wal
from connector.postgres import instance_lock, services
from connector.postgres.connect import Connection
from connector.postgres.sessions import xid_status
from connector.postgres.standby import StreamStandby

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


class ServerQueries:
    def __init__(self, connection: Connection, standby: StreamStandby | None = None) -> None:
        """`standby` is given if it has the slot."""
        self._connection = connection
        self._standby = standby
        self._with_slot = standby.connection if standby else connection

    @cached_property
    def service(self) -> services.Service:
        return services.recognised(self._connection)

    @property
    def may_take_us_for_a_standby(self) -> bool:
        """At any moment, with no one having asked for it."""
        return self.service is services.PATRONI and not self._standby

    def check(self) -> None:
        """Checks the server's settings. It also fails during a shutdown, which ends this connection first."""
        ((wal_level, standbys, our_name, in_recovery),) = self._connection.rows(
            "SELECT current_setting('wal_level'), current_setting('synchronous_standby_names'),"
            " current_setting('application_name'), pg_is_in_recovery()"
        )
        problems: list[Fatal] = [ServerIsStandby()] if in_recovery else []
        if wal_level != "logical":
            problems.append(Fatal(f"The server's wal_level is {wal_level}.", self.service.wal_level_fix))
        names = {name.strip('"').lower() for name in re.findall(r'"[^"]*"|[^\s,()]+', standbys)}
        if self._standby:
            with collecting(problems):
                self._standby.check()
        elif names & {"*", our_name.lower()}:
            problem = (
                f"synchronous_standby_names is '{standbys}', which takes Walferry for a synchronous standby: "
                "the application's commits would wait for Kafka."
            )
            if "*" in names and self.may_take_us_for_a_standby and not problems:
                fix = (
                    "bring a standby back. If that is your own setting and not Patroni's, name the real standbys there."
                )
                raise StandbysAreMissing(f"{problem} Waiting for Patroni to name a standby", fix)
            wrong = MayPass(problem, "name the real standbys there.")
            if not problems:
                raise wrong
            problems.append(wrong.as_mistake)
        raise_all(problems)

    def is_locked_elsewhere(self, name: str, *, by_any_standby: bool) -> bool:
        """Whether the connector runs from the primary while we use a standby, or the other way round."""
        if self._standby and instance_lock.is_held(self._connection, name):
            return True
        return (by_any_standby or not self._standby) and instance_lock.is_marked(self._connection, name)

    def mark_as_running(self, name: str) -> None:
        if self._standby:
            instance_lock.mark_on_primary(self._connection, name)

    def slot_left_behind(self, name: str) -> str | None:
        if not (self._standby and self._connection.rows(_SLOT, name)):
            return None
        return (
            f"The primary has a slot {name} too, which keeps WAL. To go on from it, remove `postgres.stream_dsn`. "
            f"Once the standby's slot is in use: SELECT pg_drop_replication_slot('{name}');"
        )

    def check_timeline(self) -> None:
        """Call before a checkpoint is made of what the stream has sent so far."""
        if self._standby:
            self._standby.check_timeline()

    def stream_lacks(self, lsn: int) -> bool:
        """Whether the standby that has the slot is yet to replay up to there."""
        return bool(self._standby and self._standby.replay_lsn() < lsn)

    def hasten_slot(self) -> None:
        """A slot on a standby waits for a list of the running transactions, which the primary logs every 15 s."""
        if not self._standby:
            return
        if self._connection.value("SELECT has_function_privilege('pg_log_standby_snapshot()', 'EXECUTE')"):
            self._connection.rows("SELECT pg_log_standby_snapshot()")
        self._connection.rows("SELECT pg_current_xact_id()")  # an idle server neither logs that list nor flushes it

    def check_room_for_slot(self) -> None:
        ((used, limit),) = self._with_slot.rows(
            "SELECT count(*), current_setting('max_replication_slots')::int FROM pg_replication_slots"
        )
        if used >= limit:
            more = self.service.setting_fix("max_replication_slots", str(limit + 5))
            raise Fatal(f"All {limit} replication slots are taken.", f"drop a slot that nothing needs, or {more}")

    def role(self) -> str:
        return sql_name(self._connection.value("SELECT current_user::text"))

    def replication_grant(self) -> str:
        return self.service.replication_grant.format(role=self.role())

    def remarks(self, slot: str) -> Iterator[str]:
        """Remarks on the server's setup. None of them prevents a start."""
        connection, service = self._connection, self.service
        if service is not services.PLAIN:
            yield f"The server is run by {service.name}."
        advice = services.slot_advice(service, connection.version, slot, connection.value("SELECT current_database()"))
        yield from filter(None, (service.remark, None if self._standby else advice))
        if self._standby:
            yield from self._standby.remarks()
            yield from filter(None, [self.slot_left_behind(slot)])
        ((limit, free_senders),) = self._with_slot.rows(
            "SELECT current_setting('max_slot_wal_keep_size'),"
            " current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication)"
        )
        if limit == "-1":
            yield "max_slot_wal_keep_size has no limit, so the slot of a stopped connector can fill the server's disk."
        else:
            yield f"max_slot_wal_keep_size is {limit}. If the connector falls further behind, its slot is lost."
        if self._with_slot.value("SELECT current_setting('idle_replication_slot_timeout', true)") not in (None, "0"):
            yield "idle_replication_slot_timeout is set. If the connector is stopped for longer, its slot is lost."
        if free_senders < 2:
            yield "max_wal_senders leaves no room for a second instance, which needs a sender of its own."
        if connection.pid != connection.info.backend_pid:
            yield "A proxy stands before the server. It must not share one server session among several clients."

    def slot(self, name: str) -> Slot | None:
        return next((Slot(*row) for row in self._with_slot.rows(_SLOT, name)), None)

    def has_streamed(self, slot: str) -> bool:
        """Whether the slot has sent a transaction. After a crash, the server no longer knows."""
        return bool(
            self._with_slot.rows(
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
