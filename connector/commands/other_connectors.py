"""Finds the other connectors that write a topic, so that a table which has moved is neither doubled nor deleted.

Shown by tests/system/commands/test_split.py.
"""

import logging
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from connector.errors import Fatal, Transient
from connector.kafka.cluster import Kafka
from connector.kafka.state_store import StateStore
from connector.state.checkpoint import Checkpoint
from connector.state.tables import CaptureState
from connector.state.topics import of_all_connectors

log = logging.getLogger(__name__)


class OtherCapture(NamedTuple):
    checkpoint: Checkpoint
    state: CaptureState
    is_running: bool


def other_captures(kafka: Kafka, topics: Collection[str]) -> Iterator[OtherCapture]:
    """The tables that other connectors send to these topics, as far as this user may read their state."""
    existing = kafka.topics.partition_counts() if topics else {}
    for names in of_all_connectors(existing):
        if names.tables == kafka.store.names.tables:
            continue
        store = StateStore(kafka.topics, kafka.reader, names)
        try:
            states = [s for s in store.states(to_log_end=False).values() if s.captured and s.topic in topics]
            if states and (checkpoint := store.checkpoint(to_log_end=False)):
                is_running = any(status.is_present(time.time()) for status in store.statuses())
                yield from (OtherCapture(checkpoint, state, is_running) for state in states)
        except (Fatal, Transient) as error:
            reason = error.problem if isinstance(error, Fatal) else error
            log.warning("Cannot tell whether the connector with %s writes the same topics: %s", names.tables, reason)
