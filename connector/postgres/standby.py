"""Connections to a standby, and the checks that it is one of this very primary.

Shown by tests/system/postgres/test_standby.py.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from psycopg.conninfo import make_conninfo
from pydantic import SecretStr

from connector.config import Settings
from connector.config.settings import PostgresSettings
from connector.errors import BadSetting, Fatal, SettingPath, Transient
from connector.model.server import STANDBY_STREAM_SINCE, ServerIdentity
from connector.postgres.connect import Connection, parse_dsn

FOR_BACKFILLS: SettingPath = "backfill", "dsn"
FOR_THE_STREAM: SettingPath = "postgres", "stream_dsn"

# A standby that was promoted in a failover is the primary now, and serves as well.
_REPLAYED = """
    SELECT pg_is_in_recovery(),
        (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END - '0/0')::int8
"""


def standby_settings(primary: PostgresSettings, dsn: SecretStr, path: SettingPath) -> PostgresSettings:
    try:
        options = parse_dsn(primary.model_copy(update={"dsn": dsn, "password": None}))
    except BadSetting as error:
        raise BadSetting(path, error.problem, error.fix) from None
    text = make_conninfo("", **{"target_session_attrs": "prefer-standby", **options})
    password = None if "password" in options else primary.password
    return primary.model_copy(update={"dsn": SecretStr(text), "password": password})


@contextmanager
def about_standby(path: SettingPath) -> Iterator[None]:
    """Has errors name the standby's setting, and not the primary's."""
    name = f"`{'.'.join(map(str, path))}`"
    try:
        yield
    except BadSetting:
        raise
    except Fatal as error:
        raise Fatal(f"The standby of {name}: {error.problem}", error.fix.replace("`postgres.dsn`", name)) from None
    except Transient as error:
        raise Transient(f"The standby of {name}: {error}") from None


def check_follows(replication: Connection, primary: ServerIdentity) -> None:
    """On another timeline, the same LSNs are of another history."""
    ((system_id, timeline, _, database),) = replication.rows("IDENTIFY_SYSTEM")
    if (system_id, database) != (primary.system_id, primary.database):
        raise Fatal(
            f"It has the database {database} in the cluster {system_id}, and the primary has {primary.database} in "
            f"{primary.system_id}.",
            "name a physical standby of the primary, and the same database.",
        )
    if int(timeline) != primary.timeline.number:
        raise Transient(f"it is on timeline {timeline}, and the primary on {primary.timeline.number}")


def replayed(connection: Connection) -> tuple[bool, int]:
    """Whether the server is in recovery, and the LSN up to which its reads see each commit."""
    ((is_in_recovery, lsn),) = connection.rows(_REPLAYED)
    return is_in_recovery, lsn


def check_dsns(settings: Settings) -> None:
    """Refuses a DSN that cannot be read, without connecting."""
    parse_dsn(settings.postgres)
    for path, dsn in ((FOR_THE_STREAM, settings.postgres.stream_dsn), (FOR_BACKFILLS, settings.backfill.dsn)):
        if dsn:
            standby_settings(settings.postgres, dsn, path)


class StreamStandby:
    """The standby that has the slot, through a second replication connection, which never streams."""

    def __init__(self, connection: Connection, primary: ServerIdentity) -> None:
        self.connection = connection
        self._primary = primary

    def check(self) -> None:
        connection = self.connection
        with about_standby(FOR_THE_STREAM):
            if connection.version < STANDBY_STREAM_SINCE:
                raise Fatal(
                    f"It is PostgreSQL {connection.version}, and decoding on a standby needs {STANDBY_STREAM_SINCE}.",
                    "remove that setting. `backfill.dsn` works with any version.",
                )
            if not connection.value("SELECT current_setting('hot_standby_feedback')::bool"):
                raise Fatal(
                    "Its hot_standby_feedback is off, so a vacuum on the primary would invalidate the slot.",
                    "turn it on there.",
                )
        self.check_timeline()

    def check_timeline(self) -> None:
        """A stream from a standby goes on through a promotion, into WAL that the checkpoint's timeline lacks."""
        with about_standby(FOR_THE_STREAM):
            check_follows(self.connection, self._primary)

    def replay_lsn(self) -> int:
        return replayed(self.connection)[1]

    def remarks(self) -> Iterator[str]:
        yield "The slot is on the standby of `postgres.stream_dsn`. If that server is lost, so is the slot."
        if not self.connection.value("SELECT current_setting('primary_slot_name')"):
            yield "That standby has no primary_slot_name, so the slot can be invalidated while it is disconnected."
