"""The records of the journal topic."""

from typing import Literal

from connector.model.records import Record
from connector.state.base import Stored
from connector.state.topics import InternalTopics

JournalEvent = Literal[
    "start",
    "failover",
    "recovery",
    "takeover",
    "overlap",
    "schema",
    "truncate",
    "repair",
    "rows_set_aside",
    "records_foreign",
    "table_added",
    "table_removed",
    "table_renamed",
    "table_skipped",
    "table_dropped",
    "table_suspended",
    "table_held",
    "table_paused",
    "replay_started",
    "replay_finished",
    "held_discarded",
    "table_swapped",
    "table_rewritten",
    "columns_changed",
    "partition_attached",
    "partition_detached",
    "partition_truncated",
    "partition_identity",
    "publication_changed",
    "outbox_topic",
    "topic_recreated",
    "topic_purged",
    "schema_lost",
    "backfill_planned",
    "backfill_finished",
    "backfill_failed",
    "backfill_needed",
    "sweep_planned",
    "sweep_skipped",
    "sweep_finished",
    "backfill_cancelled",
    "request_accepted",
    "request_refused",
    "config_reloaded",
    "hidden_values_remain",
    "hidden_values_erased",
]


class JournalEntry(Stored):
    """Something that an operator or an auditor may need to know. Later releases may add events."""

    ts_ms: int
    event: JournalEvent
    message: str
    table: str | None
    epoch: int
    lsn: int
    """Where the stream stood."""
    request: str | None = None
    """Of an answer to a command: the request's key in the commands topic."""

    def record(self, topics: InternalTopics) -> Record:
        return topics.journal, self.to_json(), None, 0
