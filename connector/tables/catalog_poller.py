"""Asks the catalog which tables have changed, on a thread and a connection of its own.

So DDL on other tables costs the stream nothing. What has changed is then read and acted on by catalog_watcher.py.

Shown by tests/system/tables/test_catalog_watcher.py.
"""

import threading
from collections.abc import Collection, Iterable

from connector import ports
from connector.config import Settings
from connector.model.tables import COMPOSITE, CatalogVersions
from connector.model.timing import Clock
from connector.state.tables import CaptureState
from connector.tables import selection
from connector.tables.captures import Captures

INTERVAL_S = 3.0
INTERVAL_S_MAX = 15.0
MANY_TABLES = 1000
BUSY_SHARE_MAX = 0.02  # of the time, which matters with thousands of tables


def composites(states: Iterable[CaptureState]) -> set[int]:
    """The relations behind the composite types in these tables' columns."""
    columns = (column for state in states if state.seen for column in state.seen.columns.values())
    parts = {part for column in columns for part in column.type_parts}
    return {int(part.removeprefix(COMPOSITE)) for part in parts if part.startswith(COMPOSITE)}


def read_versions(catalog: ports.Catalog, settings: Settings, states: Collection[CaptureState]) -> CatalogVersions:
    """Of the tables that the config matches now. While they stay the same, so does the outcome of a discovery."""
    matches = selection.match_tables(settings, catalog.listing(), states)
    return catalog.versions([match.info.oid for match in matches if match.info], composites(states))


class CatalogPoller:
    def __init__(self, settings: Settings, catalog: ports.Catalog, captures: Captures, clock: Clock) -> None:
        self._settings = settings
        self._catalog = catalog
        self._captures = captures
        self._clock = clock
        self._digest: object = None
        self._watched: tuple[int, set[int]] = -1, set()  # the OIDs, by the count of activations
        self._interval_s = INTERVAL_S
        self._polled_at = clock.monotonic()
        self._closed = threading.Event()
        self._polling = threading.Lock()
        self._failure: Exception | None = None
        self._latest: CatalogVersions | None = None
        self._taken: CatalogVersions | None = None

    def start(self) -> None:
        threading.Thread(target=self._work, name="catalog poller", daemon=True).start()

    def close(self) -> None:
        """The connection must not be closed in the middle of a query."""
        self._closed.set()
        self._polling.acquire(timeout=1)

    def take(self) -> CatalogVersions | None:
        """The latest versions, if they are new since the last call. Raises what has ended the polling."""
        if self._failure:
            raise self._failure
        latest = self._latest
        if latest is self._taken:
            return None
        self._taken = latest
        return latest

    def step(self) -> bool:
        if self._failure or self._clock.monotonic() - self._polled_at < self._interval_s:
            return False
        try:
            activations = self._captures.activations
            states = list(self._captures.states.values())
            # One number for the whole catalog is far cheaper than one for each table.
            if self._watched[0] != activations:
                self._watched = activations, {*(state.oid for state in states), *composites(states)}
            began = self._clock.monotonic()
            # A discovery may have seen a table that came and went between two polls.
            digest = (
                activations,
                self._catalog.digest(self._watched[1].union(self._latest.tables if self._latest else ())),
            )
            if len(states) > MANY_TABLES:
                self._interval_s = min(
                    INTERVAL_S_MAX, max(INTERVAL_S, (self._clock.monotonic() - began) / BUSY_SHARE_MAX)
                )
            if digest != self._digest:
                self._latest = read_versions(self._catalog, self._settings, states)
                self._digest = digest
        except Exception as error:  # noqa: BLE001 - `take` raises it
            self._failure = error
        self._polled_at = self._clock.monotonic()
        return True

    def _work(self) -> None:
        while not self._closed.wait(self._interval_s) and self._polling.acquire(blocking=False):
            try:
                self.step()
            finally:
                self._polling.release()
