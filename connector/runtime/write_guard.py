"""Takes a table out of the publication as soon as being there makes the application's updates and deletes fail.

It has a thread and a connection of its own, so it waits neither for Kafka nor for the stream. It stores nothing: the
catalog watcher finds the table missing from the publication, and has it backfilled and swept once it is back.

Shown by tests/system/postgres/test_no_harm.py.
"""

import logging
import threading
import time
from contextlib import closing, suppress

from connector.config.current import CurrentSettings
from connector.errors import Fatal, Transient
from connector.monitoring.metrics import ProcessMetrics
from connector.postgres.connect import connect
from connector.postgres.publication import Publication
from connector.state.status import TableProblem

log = logging.getLogger(__name__)

INTERVAL_S = 0.5
RECONNECT_S = 2.0
BUSY_SHARE_MAX = 0.05  # the share of time spent in the query, which is slow with thousands of tables


class WriteGuard:
    def __init__(self, settings: CurrentSettings, metrics: ProcessMetrics) -> None:
        self._settings = settings
        self._metrics = metrics

    def start(self) -> None:
        threading.Thread(target=self._work, name="write guard", daemon=True).start()

    def _work(self) -> None:
        self._metrics.reached_postgres.wait()
        while True:
            settings = self._settings.value
            with suppress(Transient, Fatal), closing(connect(settings.postgres)) as connection:
                self._guard(Publication(connection, settings))
            time.sleep(RECONNECT_S)

    def _guard(self, publication: Publication) -> None:
        while True:
            began = time.monotonic()
            blocking = publication.blocking_writes()
            pause_s = max(INTERVAL_S, min(5.0, (time.monotonic() - began) / BUSY_SHARE_MAX))
            problems = [problem for oid, name in blocking.items() if (problem := _withdraw(publication, oid, name))]
            for problem in problems:
                if problem not in self._metrics.blocked_writes:
                    log.error("%s", problem.message)
            if problems != self._metrics.blocked_writes:
                self._metrics.blocked_writes = problems
                self._metrics.changed.set()
            time.sleep(INTERVAL_S / 10 if problems else pause_s)


def _withdraw(publication: Publication, oid: int, name: str) -> TableProblem | None:
    try:
        if not (holder := publication.withdraw(oid, name)):
            log.warning("%s has left the publication, since its updates and deletes were failing there", name)
            return None
        blocked_by = f"while {holder} holds a lock on it, as CREATE INDEX CONCURRENTLY does. It leaves when that ends"
    except Fatal as refusal:
        blocked_by = f"by itself. {refusal.problem}"
    message = (
        f"Updates and deletes on {name} fail: it is published without a usable replica identity, and cannot leave "
        f"the publication {blocked_by}"
    )
    return TableProblem(table=name, kind="blocks_writes", message=message)
