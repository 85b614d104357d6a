"""Writes notes for the operator to the log and the journal topic. An entry commits with the stream's records."""

import logging

from connector.delivery.batcher import Batcher
from connector.delivery.position import PositionTracker
from connector.model.names import TableName
from connector.model.timing import Clock
from connector.state.journal import JournalEntry, JournalEvent
from connector.state.topics import InternalTopics

log = logging.getLogger(__name__)

_WARNING_EVENTS = (
    *("table_skipped", "table_dropped", "table_suspended", "table_swapped", "partition_identity"),
    *("publication_changed", "topic_recreated", "backfill_failed", "backfill_needed", "rows_set_aside", "repair"),
    *("overlap", "records_foreign", "topic_purged", "schema_lost", "sweep_skipped"),
    *("held_discarded", "request_refused", "hidden_values_remain"),
)
_LEVELS = dict.fromkeys(_WARNING_EVENTS, logging.WARNING) | {"table_held": logging.ERROR}


class Journal:
    def __init__(self, batcher: Batcher, tracker: PositionTracker, topics: InternalTopics, clock: Clock) -> None:
        self._batcher = batcher
        self._tracker = tracker
        self._topics = topics
        self._clock = clock
        self._noted: set[str] = set()

    def note_once(self, event: JournalEvent, table: TableName | None, message: str) -> None:
        """Notes a message once in each session. For messages that repeat while their cause lasts."""
        if message not in self._noted:
            self._noted.add(message)
            self.note(event, table, message)

    def note(self, event: JournalEvent, table: TableName | None, message: str, request: str | None = None) -> None:
        log.log(_LEVELS.get(event, logging.INFO), "%s", message)
        entry = JournalEntry(
            ts_ms=int(self._clock.time() * 1000),
            event=event,
            message=message,
            table=str(table) if table else None,
            epoch=self._tracker.epoch,
            lsn=self._tracker.confirm_lsn,
            request=request,
        )
        self._batcher.add([entry.record(self._topics)])
