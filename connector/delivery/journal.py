"""Tells the operator, in the log and in the journal topic. An entry commits with the stream."""

import logging

from connector.delivery.batcher import Outbox
from connector.delivery.position import Progress
from connector.model.names import TableName
from connector.ports import Clock
from connector.state.journal import JournalEntry, JournalEvent
from connector.state.topics import InternalTopics

log = logging.getLogger(__name__)

_ALARMING = (
    *("table_skipped", "table_dropped", "table_suspended", "table_swapped", "partition_identity"),
    *("publication_changed", "topic_recreated", "backfill_failed", "backfill_needed", "rows_set_aside", "repair"),
    *("overlap", "records_foreign", "topic_purged", "schema_lost", "sweep_skipped"),
)


class Journal:
    def __init__(self, outbox: Outbox, progress: Progress, topics: InternalTopics, clock: Clock) -> None:
        self._outbox = outbox
        self._progress = progress
        self._topics = topics
        self._clock = clock

    def note(self, event: JournalEvent, table: TableName | None, message: str) -> None:
        log.log(logging.WARNING if event in _ALARMING else logging.INFO, "%s", message)
        entry = JournalEntry(
            ts_ms=int(self._clock.time() * 1000),
            event=event,
            message=message,
            table=str(table) if table else None,
            epoch=self._progress.epoch,
            lsn=self._progress.confirm_lsn,
        )
        self._outbox.add([entry.record(self._topics)])
