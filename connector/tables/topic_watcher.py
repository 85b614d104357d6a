"""Notices a topic that was deleted or purged, and schemas that the registry has lost, while the connector runs.

It only reads, on a thread of its own. A loss that it finds ends the session, and the next start repairs it.

Shown by tests/system/tables/test_lost_topics.py.
"""

import threading
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache

from connector import ports
from connector.errors import Fatal, SchemasLost, TopicRefused, Transient
from connector.state.tables import CaptureState
from connector.tables import losses
from connector.tables.captures import Captures

INTERVAL_S = 2.0
REGISTRY_EVERY = 3  # rounds
TOPICS_A_ROUND = 50


class TopicWatcher:
    def __init__(
        self,
        captures: Captures,
        other_topics: Callable[[], Collection[str]],
        topics: ports.Topics,
        open_registry: Callable[[], ports.SchemaRegistry],
    ) -> None:
        """The watcher opens its own registry client, since it clears that client's cache before each check.

        `other_topics` are those that must only exist: the internal ones, and those that outboxes have opened.
        """
        self._captures = captures
        self._other_topics = other_topics
        self._topics = topics
        self._open_registry = cache(open_registry)
        # The destinations whose turn is next:
        self._next_topics: deque[str] = deque()
        self._next_schemas: deque[str] = deque()
        self._closed = threading.Event()
        self._failure: Exception | None = None

    def start(self) -> None:
        threading.Thread(target=self._work, name="topic watch", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def check(self) -> None:
        """Raises what was found, in the caller's thread."""
        if self._failure:
            raise self._failure

    def _work(self) -> None:
        rounds = 0
        while not (self._closed.wait(INTERVAL_S) or self._failure):
            rounds += 1
            try:
                # The pipeline reports an outage itself, when it next needs that server.
                with suppress(Transient, Fatal):
                    self._failure = self._check_topics()
                    if not self._failure and rounds % REGISTRY_EVERY == 0:
                        self._failure = self._check_registry()
            except Exception as error:  # noqa: BLE001 - `check` raises it
                self._failure = error

    def _check_topics(self) -> Transient | None:
        states = self._states(self._next_topics, TOPICS_A_ROUND, lambda fault: isinstance(fault, TopicRefused))
        others = self._other_topics()
        try:
            logs = self._topics.logs([*(state.topic for state in states.values()), *others])
        except TopicRefused as refusal:  # it would keep us from seeing the others. The next start holds its table.
            return Transient(refusal.problem)
        for loss in losses.of_topics(states.values(), logs, self._topics, are_committed=False).values():
            return Transient(loss.message)
        return next((Transient(f"The topic {t} was deleted") for t in others if t not in logs), None)

    def _check_registry(self) -> SchemasLost | None:
        states = self._states(self._next_schemas, losses.SAMPLE_TOPICS, lambda _: True)
        registry = self._open_registry()
        registry.forget()
        lost = losses.in_registry(states.values(), registry)
        return SchemasLost(str(lost[0])) if lost else None

    def _states(self, turns: deque[str], count: int, is_known: Callable[[Fatal], bool]) -> dict[str, CaptureState]:
        """Of the next tables, without those that are held for a fault that this check would only find again."""
        active = self._captures.active
        if not turns:
            turns += active
        chosen = [turns.popleft() for _ in range(min(count, len(turns)))]
        return {
            destination: capture.state
            for destination in chosen
            if (capture := active.get(destination))
            and not (capture.state.is_outbox or (capture.fault and any(map(is_known, capture.fault.each))))
        }
