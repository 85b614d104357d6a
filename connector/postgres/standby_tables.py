"""Reads tables from `backfill.dsn`. No fault of that server ends the stream: a read waits, or its job fails.

Shown by tests/system/postgres/test_standby.py.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from connector.config import Settings
from connector.errors import Fatal, TableBusy, TableError, Transient
from connector.model.server import ServerIdentity
from connector.model.wal import Snapshot
from connector.postgres.connect import Connection, connect
from connector.postgres.standby import FOR_BACKFILLS, about_standby, check_follows, replayed, standby_settings
from connector.postgres.table_reader import TableReader, TableSnapshot

PAUSE_RATIO = 5  # of the pause after a failed try to that try


class StandbyTables(TableReader):
    def __init__(self, settings: Settings, primary: ServerIdentity) -> None:
        assert settings.backfill.dsn
        super().__init__(settings, {})
        self._server = standby_settings(settings.postgres, settings.backfill.dsn, FOR_BACKFILLS)
        self._primary = primary
        self._outage: tuple[float, str] | None = None  # until when it counts as away, and why
        self.is_in_recovery = False

    def replay_lsn(self) -> int:
        began = time.monotonic()
        if self._outage and began < self._outage[0]:
            raise TableBusy(self._outage[1])
        try:
            return self._replay_lsn()
        except TableBusy as away:
            # A server that does not answer blocks the worker, which also reads the primary for other tables.
            now = time.monotonic()
            self._outage = now + PAUSE_RATIO * min(now - began, 10), str(away)
            raise

    def _replay_lsn(self) -> int:
        with self._apart_from_the_stream():
            is_in_recovery, lsn = replayed(self._connected())
            if is_in_recovery != self.is_in_recovery:
                raise Transient("it was promoted")
        return lsn

    def check(self) -> None:
        self._connected()

    def snapshot(self) -> Snapshot:
        """It only makes the transaction take one. A standby's own would call running transactions visible."""
        self._connected().rows("SELECT 1")
        return Snapshot(0, frozenset(), 0)

    @contextmanager
    def reading(self, oid: int) -> Iterator[TableSnapshot]:
        with self._apart_from_the_stream(), super().reading(oid) as reading:
            yield reading

    def _connect(self, endpoint: dict[str, Any]) -> Connection:
        with about_standby(FOR_BACKFILLS):
            connection = connect(self._server, endpoint=endpoint)
            try:
                if not self._connection:
                    self.is_in_recovery = connection.value("SELECT pg_is_in_recovery()")
                    with closing(connect(self._server, replication=True, endpoint=connection.endpoint)) as replication:
                        check_follows(replication, self._primary)
            except BaseException:
                connection.close()
                raise
        return connection

    @contextmanager
    def _apart_from_the_stream(self) -> Iterator[None]:
        try:
            yield
        except Transient as error:
            self.close()
            raise TableBusy(f"the standby ({error})") from None
        except Fatal as error:
            if self._connection or isinstance(error, TableError):
                raise
            raise TableError(error.problem, error.fix) from None
