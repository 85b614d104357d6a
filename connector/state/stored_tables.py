"""Puts the tables topic's records together."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from connector.state.holds import HOLD_KEY, HoldProgress
from connector.state.snapshots import LatestValues
from connector.state.tables import TABLE_KEY, TOPIC_KEY, CaptureState, TableState, TopicState, destination_of


@dataclass(frozen=True)
class StoredTables:
    states: dict[str, CaptureState] = field(default_factory=dict)  # by destination
    holds: dict[str, HoldProgress] = field(default_factory=dict)  # by id
    old_keys: list[bytes] = field(default_factory=list)  # of records to delete. Their states must be stored anew.
    keys: list[bytes] = field(default_factory=list)  # of all records
    latest: LatestValues | None = field(default=None, compare=False)  # the records, if they were read from Kafka

    @classmethod
    def parse(cls, records: Mapping[bytes, bytes], topic: str) -> Self:
        """A table whose topic has no state is left out, and so counts as lost."""
        found = cls(keys=list(records))
        tables = []
        topics = {}
        for key, content in records.items():
            if key.startswith(TABLE_KEY):
                tables.append(TableState.parse(content, topic))
            elif key.startswith(TOPIC_KEY):
                topic_state = TopicState.parse(content, topic)
                topics[destination_of(topic_state.topic, topic_state.share)] = topic_state
            elif key.startswith(HOLD_KEY):
                progress = HoldProgress.parse(content, topic)
                found.holds[progress.id] = progress
            else:  # version 1, whose keys were topics' names. Those have no slash.
                state = CaptureState.parse(content, topic)
                found.states[state.topic] = state
                found.old_keys.append(key)
        for table in tables:
            if table.destination in topics:
                found.states[table.destination] = CaptureState.joined(table, topics[table.destination])
        return found

    def discarded(self) -> "StoredTables":
        """No state, and all records to be deleted."""
        return StoredTables(old_keys=self.keys, latest=self.latest)

    def held_changes(self) -> list[tuple[CaptureState, int]]:
        """The tables that have changes in the held topic, and how many."""
        holding = ((state, self.holds.get(state.hold.id)) for state in self.states.values() if state.hold)
        return [(state, progress.changes) for state, progress in holding if progress and progress.changes]
