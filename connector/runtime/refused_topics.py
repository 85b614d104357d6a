"""Carries Kafka's refusal to write a table's topic over to the next session, which starts with that table held.

A refused record aborts its whole Kafka transaction, and librdkafka often does not say which topic it was for. So
Kafka is asked about each.

Shown by tests/system/tables/test_holds.py and tests/slow/test_security.py.
"""

from collections import Counter
from collections.abc import Sequence

from connector import ports
from connector.errors import Fatal, TopicRefused, collecting
from connector.model.records import WantedTopic
from connector.tables.captures import Captures
from connector.tables.holds import RETRY_S, Holds

RETRY_S_MAX = 300.0


class RefusedTopics:
    def __init__(self) -> None:
        self._refusals: dict[str, TopicRefused] = {}
        self._times = Counter[str]()
        self._has_tried_again = False

    def note(
        self, error: Fatal, topics: ports.Topics, internal: Sequence[WantedTopic], captures: Captures, holds: Holds
    ) -> bool:
        """Whether another session may go on: tables' topics alone explain the writer's error, or its cause is gone."""
        known = {
            capture.state.topic
            for capture, queue in holds.tables()
            if capture.fault or isinstance(holds.causes.get(queue.id), TopicRefused)
        }
        written = {topic: capture.wanted_topic for topic, capture in captures.active.items() if topic not in known}
        problems: list[Fatal] = []
        with collecting(problems):
            topics.check([*internal, *written.values()])
        if not (problems or isinstance(error, TopicRefused) or self._has_tried_again):
            self._has_tried_again = True  # only once, since there are refusals that no check shows
            return True
        problems = problems or [error]
        refusals = {each.topic: each for each in problems if isinstance(each, TopicRefused) and each.topic in written}
        if not all(isinstance(each, TopicRefused) and each.topic in refusals for each in problems):
            return False
        self._refusals |= refusals
        self._times.update(refusals.keys())
        return True

    def hold(self, captures: Captures, holds: Holds) -> None:
        """Each try that fails costs all tables a reconnect, so the tries become rarer."""
        for topic, refusal in self._refusals.items():
            if capture := captures.active.get(topic):
                holds.hold(
                    capture, refusal, retry_in_s=min(RETRY_S * 2 ** min(self._times[topic] - 1, 10), RETRY_S_MAX)
                )

    def forget(self) -> None:
        """Call once those holds are committed."""
        self._refusals = {}
