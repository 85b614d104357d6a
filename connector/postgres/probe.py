"""Reads the slot, prepared transactions and standbys for the status, on connections that the pipeline does not use."""

from contextlib import suppress
from typing import Any

from connector.config import Settings
from connector.errors import Fatal, Transient
from connector.model.server import FAILOVER_SINCE, FailoverFacts, PrimaryFacts, StandbyFacts
from connector.ports import Probe
from connector.postgres.connect import Connection, connect, parse_dsn
from connector.postgres.standby import FOR_THE_STREAM, standby_settings
from connector.state.status import PreparedTransaction, SlotStatus

PREPARED_MAX = 20
_WITH_SLOT = "the standby with the slot"

_SLOT = """
    SELECT coalesce(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END
                    - restart_lsn, 0)::int8, safe_wal_size,
        coalesce((to_jsonb(s) -> 'failover')::bool, false),
        pg_is_in_recovery(),
        CASE WHEN (SELECT wait_event FROM pg_stat_activity WHERE pid = active_pid) = 'WaitForStandbyConfirmation'
                 THEN 'a standby that synchronized_standby_slots names'
             WHEN NOT pg_is_in_recovery() THEN NULL
             WHEN pg_is_wal_replay_paused() THEN 'the standby of `postgres.stream_dsn`, whose replay is paused'
             WHEN NOT EXISTS (SELECT FROM pg_stat_wal_receiver)
                 THEN 'the standby of `postgres.stream_dsn`, which receives no WAL from the primary' END
    FROM pg_replication_slots s WHERE slot_name = %s
"""
_PREPARED = f"""
    SELECT gid, extract(epoch FROM now() - prepared)::float8 FROM pg_prepared_xacts
    WHERE database = current_database() ORDER BY prepared LIMIT {PREPARED_MAX}
"""
_PHYSICAL = "SELECT slot_name, active FROM pg_replication_slots WHERE slot_type = 'physical'"
_STANDBY = """
    SELECT current_setting('sync_replication_slots')::bool, current_setting('hot_standby_feedback')::bool,
        current_setting('primary_slot_name'),
        EXISTS (SELECT FROM pg_replication_slots
                WHERE slot_name = %s AND synced AND NOT temporary AND invalidation_reason IS NULL)
    WHERE pg_is_in_recovery()
"""


class Prober:
    def __init__(self) -> None:
        self._primary: Connection | None = None
        self._others: dict[str, Connection] = {}

    def probe(self, settings: Settings) -> Probe | None:
        """None if the primary does not answer."""
        try:
            self._primary = self._primary or connect(settings.postgres)
            return self._read(self._primary, settings)
        except (Transient, Fatal):
            self.close()
            return None

    def close(self) -> None:
        for connection in (self._primary, *self._others.values()):
            if connection:
                connection.close()
        self._primary = None
        self._others = {}

    def _read(self, primary: Connection, settings: Settings) -> Probe:
        slot = None
        failover = None
        waits_for = None
        for retained, headroom, failover_slot, is_on_standby, standby in self._slot(primary, settings):
            slot = SlotStatus(retained_bytes=retained, headroom_bytes=headroom)
            waits_for = standby
            if not is_on_standby:
                failover = self.failover_facts(primary, settings, failover_slot=failover_slot)
        prepared = tuple(PreparedTransaction(gid=gid, age_s=age) for gid, age in primary.rows(_PREPARED))
        flush_lsn = primary.value("SELECT (pg_current_wal_flush_lsn() - '0/0')::int8")
        return Probe(flush_lsn, slot, prepared, failover, waits_for)

    def _slot(self, primary: Connection, settings: Settings) -> list[tuple[Any, ...]]:
        if not (dsn := settings.postgres.stream_dsn):
            return primary.rows(_SLOT, settings.slot)
        if _WITH_SLOT not in self._others:
            self._others[_WITH_SLOT] = connect(standby_settings(settings.postgres, dsn, FOR_THE_STREAM))
        return self._others[_WITH_SLOT].rows(_SLOT, settings.slot)

    def failover_facts(self, primary: Connection, settings: Settings, *, failover_slot: bool) -> FailoverFacts:
        facts = PrimaryFacts(primary.version, failover_slot, _awaited(primary), dict(primary.rows(_PHYSICAL)))
        endpoints = _other_endpoints(parse_dsn(settings.postgres), primary) if primary.version >= FAILOVER_SINCE else {}
        return FailoverFacts(
            facts, {host: self._standby(settings, host, endpoint) for host, endpoint in endpoints.items()}
        )

    def _standby(self, settings: Settings, host: str, endpoint: dict[str, Any]) -> StandbyFacts | None:
        with suppress(Transient, Fatal):
            connection = self._others[host] = self._others.get(host) or connect(settings.postgres, endpoint=endpoint)
            physical = dict(connection.rows(_PHYSICAL))
            missing = [name for name in _awaited(connection) if name not in physical]
            return next((StandbyFacts._make([*row, missing]) for row in connection.rows(_STANDBY, settings.slot)), None)
        if broken := self._others.pop(host, None):
            broken.close()
        return None


def _awaited(connection: Connection) -> list[str]:
    text = connection.value("SELECT current_setting('synchronized_standby_slots', true)") or ""
    return [name for part in text.split(",") if (name := part.strip().strip('"'))]


def _other_endpoints(options: dict[str, Any], primary: Connection) -> dict[str, dict[str, Any]]:
    lists = {name: str(options.get(name, "")).split(",") for name in ("host", "hostaddr", "port")}
    endpoints = {}
    count = max(map(len, lists.values()))
    for at in range(count):
        host, address, port = (values[at] if len(values) == count else values[0] for values in lists.values())
        if count > 1 and (host or address, int(port or 5432)) != (primary.info.host, primary.info.port):
            endpoint = {"host": host, "hostaddr": address, "port": port, "target_session_attrs": "any"}
            endpoints[f"{host or address}:{port or 5432}"] = endpoint | {"connect_timeout": 2}
    return endpoints
