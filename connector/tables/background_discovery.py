"""Runs a discovery of many tables on a thread of its own, so that DDL on one does not stop the stream of the others.

A discovery only reads. Its result counts as long as the stream has meanwhile changed nothing that it went by. Otherwise
it is made again, and at last in the pipeline's thread, where nothing can change.

Shown by tests/system/tables/test_many_tables.py.
"""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from connector.state.tables import CaptureState
from connector.tables.discovered import Discovery

TRIES_MAX = 3
# Encoding and backfills change these all the time. A discovery does not read them of a table that is captured.
_UNREAD = {
    *("jobs", "phase", "is_whole", "lacks_rows", "live_offsets", "written", "types", "own_types"),
    *("value_schema_id", "value_schema_hash", "value_schemas"),
}


class Finished(NamedTuple):
    discovery: Discovery
    hand_over: Callable[[], None]  # gives the pipeline's adapters what the thread's have read


class BackgroundDiscovery:
    def __init__(self) -> None:
        self._future: Future[Finished] | None = None
        self._states: Mapping[str, CaptureState] = {}
        self._failed_tries = 0

    @property
    def is_running(self) -> bool:
        return self._future is not None

    @property
    def is_done(self) -> bool:
        return self._future is not None and self._future.done()

    @property
    def was_outdated(self) -> bool:
        return self._failed_tries > 0

    @property
    def may_try(self) -> bool:
        return self._failed_tries < TRIES_MAX

    def forget_tries(self) -> None:
        self._failed_tries = 0

    def start(
        self,
        discover: Callable[[Mapping[str, CaptureState]], Finished],
        states: Mapping[str, CaptureState],
    ) -> None:
        self._states = dict(states)
        future = self._future = Future()

        def work(states: Mapping[str, CaptureState]) -> None:
            try:
                future.set_result(discover(states))
            except Exception as error:  # noqa: BLE001 - `take` raises it
                future.set_exception(error)

        threading.Thread(target=work, args=[self._states], name="discovery", daemon=True).start()

    def take(self, states: Mapping[str, CaptureState]) -> Discovery | None:
        """Call once it `is_done`. None if it is outdated."""
        assert self._future
        future, before = self._future, self._states
        self._future, self._states = None, {}
        discovery, hand_over = future.result()
        changed = {name for name, state in states.items() if state is not before.get(name)}
        if any(_differs(before.get(name), states[name]) for name in changed):
            self._failed_tries += 1
            return None
        for each in discovery.tables:
            if each.state and each.state.destination in changed:
                each.state = states[each.state.destination]
        self.forget_tries()
        hand_over()
        return discovery


def _differs(before: CaptureState | None, now: CaptureState) -> bool:
    if not before or (before.captured, before.absence) != (now.captured, now.absence):
        return True
    return any(value != getattr(before, name) for name, value in vars(now).items() if name not in _UNREAD)
