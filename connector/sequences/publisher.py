"""Publishes sequences, which the stream does not carry.

The pipeline polls them as each Kafka transaction ends, and so after its rows were committed in PostgreSQL. What is
published with those rows is therefore at least every id that a sequence gave them. A locked one is left for later.
A name that no chosen sequence has any more gets a tombstone, since its value would go stale.

If we die here: values and rows commit together or not at all, and the next start reads the values from their topic.

Shown by tests/system/sequences/test_sequences.py.
"""

import logging
from collections.abc import Mapping

from connector import ports
from connector.config import Settings
from connector.delivery.batcher import Batcher
from connector.delivery.position import PositionTracker
from connector.errors import Fatal
from connector.events import metadata
from connector.events.formats import format_of
from connector.model.names import TableName
from connector.model.records import Record
from connector.model.sequences import SequenceValue
from connector.model.timing import Interval
from connector.sequences.high_water import HighWaterMarks, Published
from connector.sequences.selection import SequenceSelection
from connector.state.base import own_record
from connector.state.snapshots import LatestValues
from connector.state.status import TableProblem
from connector.state.topics import InternalTopics
from connector.tables.captures import Captures

log = logging.getLogger(__name__)

IDLE_POLL_S = 1.0
LISTING_INTERVAL_S = 3.0
TRIES = 3


def published_values(settings: Settings, stored: LatestValues) -> dict[TableName, Published]:
    """Needs no registry: a later release may add fields to this schema only at its end."""
    decode = format_of(settings).own_encodings.value.decoder(metadata.SEQUENCE.value)
    with own_record(InternalTopics.under(settings.topic_prefix).sequences):
        events = list(map(decode, stored.by_key.values()))
    return {TableName(e["schema"], e["name"]): Published(e["last_value"], e["increment"], e["reset"]) for e in events}


class SequencePublisher:
    def __init__(
        self,
        *,
        selection: SequenceSelection,
        published: Mapping[TableName, Published],
        reader: ports.SequenceReader,
        server: ports.WalEnd,
        captures: Captures,
        batcher: Batcher,
        tracker: PositionTracker,
        encoder: metadata.MetadataEncoder,
    ) -> None:
        self._selection = selection
        self._reader = reader
        self._server = server
        self._captures = captures
        self._batcher = batcher
        self._tracker = tracker
        self._encoder = encoder
        self._marks = HighWaterMarks(published, tracker.sequence_floors)
        self._chosen_for: object = None  # the state of the captures and of the catalog at the last choice
        self._logged: set[TableName] = set()  # as unreadable
        self._waiting: list[tuple[TableName, str]] = []
        self._listing_interval = Interval(LISTING_INTERVAL_S)
        self._polled_at = float("-inf")

    @property
    def problems(self) -> list[TableProblem]:
        """Any thread may ask."""
        locked = [
            TableProblem(table=str(name), kind="waiting", message=f"The sequence {name} waits for {lock}")
            for name, lock in self._waiting
        ]
        unreadable = self._selection.unreadable.items()
        return locked + [TableProblem(table=str(name), kind="failed", message=str(error)) for name, error in unreadable]

    @property
    def errors(self) -> list[Fatal]:
        return list(self._selection.unreadable.values())

    @property
    def warnings(self) -> list[str]:
        """Any thread may ask."""
        return [f"No sequence matches {entry}" for entry in self._selection.unmatched]

    @property
    def waits_for_a_lock(self) -> bool:
        return bool(self._waiting)

    def tick(self, now: float) -> None:
        """Call between source transactions. It polls while nothing else commits."""
        if self._listing_interval.has_passed(now):
            self._chosen_for = None
        if now - max(self._polled_at, self._batcher.checkpointed_at) < IDLE_POLL_S:
            return
        self._polled_at = now
        floors = self._tracker.sequence_floors
        if records := self.poll():
            self._batcher.add(records)
        if records or floors != self._tracker.sequence_floors:
            self._batcher.request_commit()

    def poll(self) -> list[Record]:
        """The records of the values that have changed. They must commit with the next checkpoint."""
        marks = self._marks
        values = self._values()
        changed = marks.take(values)
        self._note_locked(values)
        marks.settle(self._tracker.confirm_lsn)
        if marks.wants_mark:
            marks.mark(self._server.present_lsn())
            marks.settle(self._tracker.confirm_lsn)
        self._tracker.sequence_floors = marks.floors()
        return self.records(changed)

    def records(self, values: Mapping[TableName, Published | None]) -> list[Record]:
        return [self._record(name, value) for name, value in values.items()]

    def _record(self, name: TableName, value: Published | None) -> Record:
        if value is None:
            return self._encoder.tombstone(schema=name.schema, name=name.table)
        return self._encoder.record(schema=name.schema, name=name.table, **value._asdict())

    def _note_locked(self, values: Mapping[TableName, SequenceValue]) -> None:
        waiting = [
            (sequence.name, self._reader.locks.get(sequence.oid, "the end of a migration that changes sequences"))
            for sequence in self._selection.chosen
            if sequence.may_read and sequence.name not in values
        ]
        if waiting and not self._waiting:
            log.info("The sequence %s is locked, and waits for %s", *waiting[0])
        self._waiting = waiting

    def _values(self) -> dict[TableName, SequenceValue]:
        for _ in range(TRIES):
            present = self._captures.activations, self._reader.digest()
            if present != self._chosen_for:
                self._choose_again()
                self._chosen_for = present
            chosen = [sequence for sequence in self._selection.chosen if sequence.may_read]
            values = self._reader.values(chosen)
            if values is not None:
                return {sequence.name: values[sequence.oid] for sequence in chosen if sequence.oid in values}
            self._chosen_for = None
        return {}

    def _choose_again(self) -> None:
        selection = self._selection
        were_unmatched = selection.unmatched
        selection.choose(capture.table for capture in self._captures.active.values() if capture.table)
        for name in selection.unreadable.keys() - self._logged:
            log.error("The sequence %s is published late. %s", name, selection.unreadable[name])
        self._logged = set(selection.unreadable)
        self._marks.follow({sequence.name: sequence.oid for sequence in selection.chosen})
        for entry in selection.unmatched:
            if entry not in were_unmatched:
                log.warning("No sequence matches %s any more", entry)
