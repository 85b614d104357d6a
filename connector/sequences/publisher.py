"""Publishes sequences, which the stream does not carry.

They are polled as each Kafka transaction ends, and so after its rows were committed in PostgreSQL. What is published
with those rows is therefore at least every id that a sequence gave them. A locked sequence is left for later.
A name that no chosen sequence has any more gets a tombstone, since its value would go stale.

If we die here: values and rows commit together or not at all, and the next start reads the values from their topic.

Shown by tests/system/sequences/test_sequences.py.
"""

import json
import logging
from collections.abc import Iterable, Mapping, Sequence

from connector import ports
from connector.config.patterns import pattern
from connector.delivery.batcher import Batcher
from connector.delivery.position import PositionTracker
from connector.errors import BadSetting, Fatal, raise_all
from connector.events import metadata
from connector.events.encodings.avro.wire import decode
from connector.model.names import TableName, nearest
from connector.model.records import Record
from connector.model.sequences import ListedSequence, SequenceValue
from connector.model.tables import Table
from connector.sequences.high_water import HighWaterMarks, Published
from connector.state.status import TableProblem
from connector.tables.captures import Captures

log = logging.getLogger(__name__)

OWNED = "owned"
IDLE_POLL_S, LISTING_S = 1.0, 3.0
TRIES = 3


def published_values(contents: Iterable[bytes]) -> dict[TableName, Published]:
    """Needs no registry: a later release may add fields to this schema only at its end."""
    schema = json.dumps(metadata.SEQUENCE.value)
    events = (decode(schema, content) for content in contents)
    return {TableName(e["schema"], e["name"]): Published(e["last_value"], e["increment"], e["reset"]) for e in events}


class Sequences:
    def __init__(
        self, entries: Sequence[str], reader: ports.SequenceReader, server: ports.WalEnd, published: Iterable[bytes]
    ) -> None:
        self._entries = entries
        self._reader = reader
        self._server = server
        self._published = published_values(published)
        self._chosen: list[ListedSequence] = []
        self._listed_for: object = None
        self._waiting: list[tuple[TableName, str]] = []
        self._unmatched: list[str] = []
        self._listed_at = self._polled_at = float("-inf")

    def check(self, tables: Iterable[Table], *, strictly: bool) -> None:
        """Before anything is made. `strictly`: a name that neither the database nor the topic has is a mistake."""
        names = [sequence.name for sequence in self._list(tables)]
        for at, entry in enumerate(self._entries):
            name = pattern(entry).name if strictly and entry in self._unmatched else None
            if name and name not in self._published:
                near = nearest(entry, [OWNED]) or nearest(str(name), map(str, names))
                fix = f"did you mean {near}?" if near else "create it, or remove the entry."
                raise BadSetting(("sequences", at), f"the database has no sequence {name}.", fix)
        for entry in self._unmatched:
            log.warning("No sequence matches %s", entry)

    @property
    def chosen(self) -> list[TableName]:
        return [sequence.name for sequence in self._chosen]

    @property
    def problems(self) -> list[TableProblem]:
        """Any thread may ask."""
        return [
            TableProblem(table=str(name), kind="waiting", message=f"The sequence {name} waits for {obstacle}")
            for name, obstacle in self._waiting
        ]

    @property
    def waits_for_a_lock(self) -> bool:
        return bool(self._waiting)

    @property
    def warnings(self) -> list[str]:
        """Any thread may ask."""
        return [f"No sequence matches {entry}" for entry in self._unmatched]

    def start(
        self, captures: Captures, batcher: Batcher, tracker: PositionTracker, encoder: metadata.MetadataEncoder
    ) -> None:
        self._captures, self._batcher, self._tracker, self._encoder = captures, batcher, tracker, encoder
        self._marks = HighWaterMarks(self._published, tracker.sequence_floors)
        batcher.last_records = self._poll

    def tick(self, now: float) -> None:
        """Call between source transactions."""
        if now - self._listed_at >= LISTING_S:
            self._listed_at, self._listed_for = now, None
        if now - max(self._polled_at, self._batcher.checkpointed_at) >= IDLE_POLL_S:
            self._polled_at, floors = now, self._tracker.sequence_floors
            if records := self._poll():
                self._batcher.add(records)
            if records or floors != self._tracker.sequence_floors:
                self._batcher.commit(now)

    def _poll(self) -> list[Record]:
        marks = self._marks
        news = marks.take(values := self._values())
        self._note_withheld(values)
        marks.settle(self._tracker.confirm_lsn)
        if marks.wants_mark:
            marks.mark(self._server.present_lsn())
            marks.settle(self._tracker.confirm_lsn)
        self._tracker.sequence_floors = marks.floors()
        return [self._record(name, value) for name, value in news.items()]

    def _record(self, name: TableName, value: Published | None) -> Record:
        if value is None:
            return self._encoder.tombstone(schema=name.schema, name=name.table)
        return self._encoder.record(schema=name.schema, name=name.table, **value._asdict())

    def _note_withheld(self, values: Mapping[TableName, SequenceValue]) -> None:
        waiting = [
            (sequence.name, self._reader.locks.get(sequence.oid, "the end of a migration that changes sequences"))
            for sequence in self._chosen
            if sequence.name not in values
        ]
        if waiting and not self._waiting:
            log.info("The sequence %s is locked, and waits for %s", *waiting[0])
        self._waiting = waiting

    def _values(self) -> dict[TableName, SequenceValue]:
        for _ in range(TRIES):
            if (listed_for := (self._captures.activations, self._reader.digest())) != self._listed_for:
                self._follow_catalog()
                self._listed_for = listed_for
            if (values := self._reader.values(self._chosen)) is not None:
                return {sequence.name: values[sequence.oid] for sequence in self._chosen if sequence.oid in values}
            self._listed_for = None
        return {}

    def _follow_catalog(self) -> None:
        were_unmatched = self._unmatched
        self._list(capture.table for capture in self._captures.active.values() if capture.table)
        self._marks.follow({sequence.name: sequence.oid for sequence in self._chosen})
        for entry in self._unmatched:
            if entry not in were_unmatched:
                log.warning("No sequence matches %s any more", entry)

    def _list(self, tables: Iterable[Table]) -> list[ListedSequence]:
        """Chooses anew, and returns all that there are."""
        listing = self._reader.listing([each.oid for table in tables for each in (table, *table.partitions)])
        patterns = [pattern(entry) for entry in self._entries if entry != OWNED]
        self._chosen = [
            sequence
            for sequence in listing
            if (sequence.owned and OWNED in self._entries) or any(each.matches(sequence.name) for each in patterns)
        ]
        names = self.chosen
        self._unmatched = [
            entry for entry in self._entries if entry != OWNED and not any(map(pattern(entry).matches, names))
        ]
        raise_all([_unreadable(sequence.name) for sequence in self._chosen if not sequence.may_read])
        return listing


def _unreadable(name: TableName) -> Fatal:
    return Fatal(
        f"This role may not read the sequence {name}.",
        f"GRANT SELECT ON SEQUENCE {name} TO the role, which also needs USAGE on its schema.",
    )
