"""Reads what Walferry has stored in its internal topics, which may not exist yet.

With `to_log_end`, a read waits for open transactions to end. Its result is final only after the fence, since until
then another instance can still commit.
"""

from dataclasses import replace

from connector.kafka.reader import Reader
from connector.kafka.topics import Topics
from connector.state.checkpoint import Checkpoint
from connector.state.journal import JournalEntry
from connector.state.snapshots import LatestValues
from connector.state.status import Status, TableStatus
from connector.state.stored_tables import StoredTables
from connector.state.tables import CaptureState
from connector.state.topics import InternalTopics

RECENT_STATUSES = 200


class StateStore:
    def __init__(self, topics: Topics, reader: Reader, names: InternalTopics) -> None:
        self._topics = topics
        self._reader = reader
        self.names = names
        self._parsed: tuple[dict[bytes, bytes], StoredTables] | None = None

    def checkpoint(self, *, to_log_end: bool) -> Checkpoint | None:
        topic = self.names.checkpoint
        content = self._reader.last(topic, to_log_end=to_log_end) if self._exists(topic, to_log_end) else None
        return None if content is None else Checkpoint.parse(content, topic)

    def tables(self, *, to_log_end: bool) -> StoredTables:
        latest = self._latest(self.names.tables, to_log_end=to_log_end)
        # A start reads them before and after the fence, and `verify` again and again.
        if not (self._parsed and self._parsed[0] == latest.by_key):
            self._parsed = dict(latest.by_key), StoredTables.parse(latest.by_key, self.names.tables)
        stored = self._parsed[1]
        if to_log_end:  # the states go on from here, and these would stay behind in memory
            self._parsed = None
        return replace(stored, states=dict(stored.states), latest=latest)

    def states(self, *, to_log_end: bool) -> dict[str, CaptureState]:
        """By their destinations."""
        return self.tables(to_log_end=to_log_end).states

    def sequences(self, *, to_log_end: bool) -> LatestValues:
        """The last event of each sequence."""
        return self._latest(self.names.sequences, to_log_end=to_log_end)

    def has_open_command(self, key: bytes) -> bool:
        return key in self._reader.latest(self.names.commands, to_log_end=True)

    def last_journal_entry(self) -> JournalEntry | None:
        topic = self.names.journal
        content = self._reader.last(topic, to_log_end=True) if self._exists(topic, is_final=True) else None
        return JournalEntry.parse(content, topic) if content else None

    def journal_end(self) -> int:
        """Entries that are committed from now on have this offset or a later one."""
        topic = self.names.journal
        return self._topics.offsets([(topic, 0)], to_log_end=False)[topic, 0].stop

    def journal_entries(self, span: range) -> list[JournalEntry]:
        return [
            JournalEntry.parse(content, self.names.journal) for content in self._reader.values(self.names.journal, span)
        ]

    def table_statuses(self, instance: str) -> dict[tuple[str, str], TableStatus]:
        """By table and topic: the latest of each table, among this instance's recent records."""
        topic = self.names.status
        span = self._topics.offsets([(topic, 0)], to_log_end=False)[topic, 0][-RECENT_STATUSES:]
        statuses = (Status.parse(content, topic) for content in self._reader.values(topic, span))
        own = (each for status in statuses if status.instance == instance for each in status.by_table)
        return {(each.table, each.topic): each for each in own}

    def statuses(self) -> list[Status]:
        """The last status of each instance that has written lately, the newest first."""
        topic = self.names.status
        contents = self._reader.recent(topic, RECENT_STATUSES) if self._exists(topic) else {}
        return sorted((Status.parse(content, topic) for content in contents.values()), key=lambda each: -each.ts_ms)

    def _latest(self, topic: str, *, to_log_end: bool) -> LatestValues:
        exists = self._exists(topic, to_log_end)
        return LatestValues(self._reader.since_snapshot(topic, to_log_end=to_log_end) if exists else ())

    def _exists(self, topic: str, is_final: bool = False) -> bool:
        """A start acts on a final read, so that must not take a topic that we may not see for an empty one."""
        return self._topics.exists(topic) if is_final else topic in self._topics.counts_of([topic])
