"""Checks that the server and the slot suit the config. These checks do not depend on a checkpoint."""

from connector.config import Settings
from connector.errors import BadSetting, Fatal
from connector.model.server import FAILOVER_SINCE, TWO_PHASE_SINCE, ServerIdentity, Slot
from connector.model.wal import Lsn, Wal

UNFLUSHED_BYTES_MAX = 4 << 30  # the largest wal_buffers and two of the largest segments


def check_features(settings: Settings, server: ServerIdentity) -> None:
    if settings.postgres.two_phase and server.version < TWO_PHASE_SINCE:
        raise BadSetting(
            ("postgres", "two_phase"),
            f"needs PostgreSQL {TWO_PHASE_SINCE} or later, and this is {server.version}.",
            "remove it. Prepared transactions are delivered without it too.",
        )


def check_lsns(before: Wal, server: ServerIdentity, after: Wal) -> None:
    """Backfills and `--until` wait for the stream to reach an LSN that SQL has given. So both must count alike."""
    for lsn, source in ((before.insert_lsn, "pg_current_wal_insert_lsn()"), (server.flush_lsn, "the stream")):
        if not before.flush_lsn - UNFLUSHED_BYTES_MAX <= lsn <= after.flush_lsn + UNFLUSHED_BYTES_MAX:
            raise Fatal(
                f"pg_current_wal_flush_lsn() gives {Lsn(after.flush_lsn)}, and {source} gives {Lsn(lsn)}. They cannot "
                "be of the same WAL, so Walferry could wait for ever.",
                "connect straight to the primary. If that is done, Walferry cannot read this kind of server.",
            )


def check_two_phase(settings: Settings, server: ServerIdentity, slot: Slot) -> None:
    """On PostgreSQL 17, a standby does not learn the LSN from which a slot decodes two-phase commits."""
    if settings.postgres.two_phase and not slot.two_phase and slot.failover and server.version == FAILOVER_SINCE:
        raise BadSetting(
            ("postgres", "two_phase"),
            f"cannot be turned on later for the failover slot {settings.slot}: on PostgreSQL 17, a promoted standby "
            "would then leave out the rows of transactions that were prepared before.",
            "remove it, since prepared transactions are delivered without it too. Or, with writes frozen: "
            "`walferry run --until now` without it, and then `walferry recover --no-backfill` with it.",
        )


def may_become_failover_slot(settings: Settings, server: ServerIdentity, slot: Slot) -> bool:
    risky = server.version == FAILOVER_SINCE and (slot.two_phase or settings.postgres.two_phase)
    return server.version >= FAILOVER_SINCE and not (slot.failover or slot.active_pid or risky)


def check_usable(name: str, slot: Slot, database: str) -> None:
    if slot.database and slot.database != database:
        raise Fatal(
            f"The slot {name} belongs to the database {slot.database}, and this is {database}.",
            "correct `postgres.dsn`, or choose another `postgres.slot`.",
        )
    faults = {
        "is not a pgoutput slot": slot.plugin != "pgoutput",
        "was invalidated": slot.lost,
    }
    for fault, found in faults.items():
        if found:
            raise Fatal(
                f"The slot {name} {fault}.",
                f"choose another `postgres.slot`, or if nothing needs it: SELECT pg_drop_replication_slot('{name}');",
            )


def check_free(name: str, slot: Slot, server: ServerIdentity) -> None:
    check_usable(name, slot, server.database)
    if slot.active_pid:
        raise Fatal(
            f"The slot {name} is in use by process {slot.active_pid}.",
            "stop what reads it, such as Debezium before a takeover. If it is for something else, choose another "
            "`postgres.slot`.",
        )
