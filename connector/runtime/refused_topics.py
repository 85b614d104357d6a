"""Carries Kafka's refusal to write a table's topic over to the next session, which starts with that table held.

A refused record aborts its whole Kafka transaction, and librdkafka often does not say which topic it was for. So
Kafka is asked about each.

Shown by tests/system/tables/test_holds.py and tests/slow/test_security.py.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from connector import ports
from connector.errors import Fatal, TopicRefused, collecting
from connector.model.records import WantedTopic
from connector.tables.captures import Captures
from connector.tables.holds import RETRY_S, Holds

RETRY_S_MAX = 300.0


class RefusedTopics:
    def __init__(self) -> None:
        self._refusals: dict[str, TopicRefused] = {}  # by destination
        self._times = Counter[str]()
        self._has_tried_again = False

    def note(
        self, error: Fatal, topics: ports.Topics, internal: Sequence[WantedTopic], captures: Captures, holds: Holds
    ) -> bool:
        """Whether another session may go on: tables' topics alone explain the writer's error, or its cause is gone."""
        known = {
            capture.state.destination
            for capture, queue in holds.tables()
            if capture.fault or isinstance(holds.causes.get(queue.id), TopicRefused)
        }
        written = {name: capture.wanted_topics for name, capture in captures.active.items() if name not in known}
        problems: list[Fatal] = []
        with collecting(problems):
            topics.check([*internal, *chain(*written.values())])
        if not (problems or isinstance(error, TopicRefused) or self._has_tried_again):
            self._has_tried_again = True  # only once, since there are refusals that no check shows
            return True
        problems = problems or [error]
        by_topic = {each.topic: each for each in problems if isinstance(each, TopicRefused)}
        refusals = {name: by_topic[t.name] for name, wanted in written.items() for t in wanted if t.name in by_topic}
        explained = {each.topic for each in refusals.values()}
        if not all(isinstance(each, TopicRefused) and each.topic in explained for each in problems):
            return False
        self._refusals |= refusals
        self._times.update(refusals.keys())
        return True

    def hold(self, captures: Captures, holds: Holds) -> None:
        """Each try that fails costs all tables a reconnect, so the tries become rarer."""
        for destination, refusal in self._refusals.items():
            if capture := captures.active.get(destination):
                pause_s = RETRY_S * 2 ** min(self._times[destination] - 1, 10)
                holds.hold(capture, refusal, retry_in_s=min(pause_s, RETRY_S_MAX))

    def forget(self) -> None:
        """Call once those holds are committed."""
        self._refusals = {}
