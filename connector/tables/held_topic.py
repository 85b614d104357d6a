"""Keeps count of each hold's changes in the held topic, and gives back the space of those that are replayed.

A hold's changes are numbered. Its counts and its offset are stored with each checkpoint that passes one of its
changes, or has one of their events. So a replay goes on exactly where the last one ended, and notices a missing record.

Records are deleted only below offsets that Kafka has committed as no longer needed.

If we die here: the counts, the held records and the events commit together or not at all.

Shown by tests/system/tables/test_held_topic.py and tests/simulation.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from connector import ports
from connector.delivery.batcher import Batcher, Flush
from connector.delivery.position import PositionTracker
from connector.errors import Fatal, Gap, Transient
from connector.model.records import Record, TopicLog
from connector.model.timing import Interval
from connector.state.holds import HOLD_KEY, HeldRelation, HoldProgress
from connector.state.stored_tables import StoredTables
from connector.state.topics import InternalTopics

log = logging.getLogger(__name__)

TRIM_INTERVAL_S = 5.0


@dataclass(eq=False)
class HeldQueue:
    """One hold's progress. state/holds.py explains the fields."""

    id: str
    topic_id: str
    offset: int
    held: int = 0
    held_bytes: int = 0
    replayed: int = 0
    replayed_bytes: int = 0
    relation: HeldRelation | None = None
    oldest_us: int | None = None
    # In memory only:
    is_open: bool = True
    is_being_moved: bool = False
    last_relation: HeldRelation | None = None  # the last one that this session has written
    held_at_start: int = field(init=False)  # so many are certain to be in Kafka

    def __post_init__(self) -> None:
        self.held_at_start = self.held

    @property
    def changes(self) -> int:
        return self.held - self.replayed

    @property
    def size_bytes(self) -> int:
        return self.held_bytes - self.replayed_bytes


class HeldTopic:
    def __init__(
        self,
        stored: StoredTables,
        names: InternalTopics,
        topics: ports.Topics,
        batcher: Batcher,
        tracker: PositionTracker,
        writer: ports.Writer,
    ) -> None:
        self.name = names.held
        self._names = names
        self._topics = topics
        self._batcher = batcher
        self._tracker = tracker
        self._writer = writer
        self._log = self._read_log()
        in_use = {state.hold.id for state in stored.states.values() if state.hold}
        self.queues = {id_: _queue(progress) for id_, progress in stored.holds.items() if id_ in in_use}
        self.size_bytes = sum(queue.size_bytes for queue in self.queues.values())
        self.warnings: list[str] = []
        self._without_progress = in_use - stored.holds.keys()
        self._unstored = stored.holds.keys() - in_use  # the ids of holds that have changed or ended
        # The counts of changes and bytes from before the source transaction that commits at this LSN, by id.
        self._open_lsn = 0
        self._before_open: dict[str, tuple[int, int]] = {}
        self._trim: tuple[int, int] | None = None  # an offset, and the number of the commit that allows it
        self._trim_interval = Interval(TRIM_INTERVAL_S)
        self._may_have_records = self._log.starts < self._log.ends
        self._unwanted_below = 0

    def check(self) -> None:
        """Call at a start. Raises unless the topic has all changes that are still held."""
        if self._without_progress:
            raise self.gap("The tables topic has lost the count of a table's held changes.")
        if self._lacks_changes():
            raise self.gap(f"Held changes were deleted from {self.name}.")

    def check_has(self, offset: int, log: range) -> None:
        if offset < log.start:
            raise self._deleted_meanwhile()
        if offset > log.stop:
            raise self.gap(f"Held changes were deleted from {self.name}.")

    def _lacks_changes(self) -> bool:
        needed = (queue for queue in self.queues.values() if queue.changes)
        return any(self._log.is_another(queue.topic_id) or queue.offset < self._log.starts for queue in needed)

    def _deleted_meanwhile(self) -> Transient:
        """An instance that has taken over may have replayed them. Only a start can tell that from a gap."""
        return Transient(f"Records of {self.name} were deleted")

    @staticmethod
    def gap(finding: str) -> Gap:
        return Gap(finding, "run `walferry recover --discard-held`, and start again: the tables are then backfilled.")

    def open(self, hold_id: str) -> None:
        self.queues[hold_id] = HeldQueue(hold_id, self._log.id, self._log.ends)
        self._unstored.add(hold_id)

    def close(self, hold_id: str) -> int:
        """Returns how many changes are given up."""
        queue = self.queues.pop(hold_id, None)
        self._unstored.add(hold_id)
        self._without_progress.discard(hold_id)
        if not queue:
            return 0
        queue.is_open = False
        self.size_bytes -= queue.size_bytes
        return queue.changes

    def vacate(self, offset: int) -> None:
        """Asks that the records below this offset be deleted soon, even if some are still needed."""
        self._unwanted_below = max(self._unwanted_below, offset)

    def next_to_move(self) -> HeldQueue | None:
        return next(
            (each for each in self.queues.values() if each.changes and each.offset < self._unwanted_below), None
        )

    def moved(self, queue: HeldQueue, hold_id: str, offset: int) -> None:
        """Call between source transactions, once copies of all its changes are in the batcher or in Kafka."""
        successor = replace(queue, id=hold_id, offset=offset, relation=None, last_relation=None, is_being_moved=False)
        successor.held_at_start = 0
        self.queues[hold_id] = successor
        self.size_bytes += successor.size_bytes
        self._unstored.add(hold_id)
        self.close(queue.id)

    def appending(self, queue: HeldQueue, count: int, size_bytes: int, commit_us: int) -> None:
        """Call before those changes of the open source transaction go to the batcher."""
        if self._open_lsn != self._tracker.commit_lsn:
            self._open_lsn = self._tracker.commit_lsn
            self._before_open = {}
        self._before_open.setdefault(queue.id, (queue.held, queue.held_bytes))
        if not queue.changes:  # it needs no earlier record, and those may be deleted already
            queue.topic_id = self._log.id
            queue.offset = self._log.ends
            queue.relation = queue.last_relation = None
            queue.oldest_us = commit_us
        queue.held += count
        queue.held_bytes += size_bytes
        self.size_bytes += size_bytes
        self._unstored.add(queue.id)
        self._may_have_records = True

    def replayed(self, queue: HeldQueue, count: int, size_bytes: int) -> None:
        """Call between source transactions, once the events of those changes are in the batcher."""
        queue.replayed += count
        queue.replayed_bytes += size_bytes
        self.size_bytes -= size_bytes
        self._unstored.add(queue.id)

    def passed(self, queue: HeldQueue, offset: int, relation: HeldRelation | None) -> None:
        """All of the hold's changes below this offset are replayed."""
        if offset > queue.offset:
            queue.offset = offset
            queue.relation = relation
            self._unstored.add(queue.id)

    def progress_records(self, flush: Flush) -> list[Record]:
        """They must commit with the checkpoint of this flush."""
        if not self._unstored:
            return []
        leaves_some_out = flush is Flush.COMMIT and self._tracker.in_transaction
        if not (leaves_some_out and self._open_lsn == self._tracker.commit_lsn):
            self._before_open = {}
        records = [self._record(hold_id) for hold_id in sorted(self._unstored)]
        self._unstored = set(self._before_open)
        return records

    def tick(self, now: float) -> None:
        """Call between source transactions."""
        if self._trim and self._writer.commits >= self._trim[1]:
            self._delete_below(self._trim[0])
            self._trim = None
        if self._trim or not self._may_have_records or not self._trim_interval.has_passed(now):
            return
        is_all_written = self._writer.idle and not self._batcher.records
        self._log = self._read_log()
        if self._lacks_changes():
            raise self._deleted_meanwhile()
        needed_from = min((queue.offset for queue in self.queues.values() if queue.changes), default=self._log.ends)
        if needed_from > self._log.starts:
            self._trim = needed_from, self._batcher.request_commit()
        elif is_all_written and not self.size_bytes:
            self._may_have_records = False

    def _delete_below(self, offset: int) -> None:
        try:
            self._topics.delete_records(self.name, {0: offset})
        except Fatal as refusal:
            warning = (
                f"{self.name} keeps changes that are replayed, until this user has Delete on it. {refusal.problem}"
            )
            if not self.warnings:
                log.warning("%s", warning)
            self.warnings = [warning]
        else:
            self.warnings = []

    def _read_log(self) -> TopicLog:
        if found := self._topics.logs([self.name]).get(self.name):
            return found
        raise Transient(f"The topic {self.name} was deleted")

    def _record(self, hold_id: str) -> Record:
        if not (queue := self.queues.get(hold_id)):
            return self._names.tables, None, HOLD_KEY + hold_id.encode(), 0
        fields = {name: getattr(queue, name) for name in _STORED_FIELDS}
        fields["held"], fields["held_bytes"] = self._before_open.get(hold_id, (queue.held, queue.held_bytes))
        return HoldProgress.model_construct(**fields).record(self._names)


_STORED_FIELDS: Collection[str] = HoldProgress.model_fields.keys() - {"version"}


def _queue(progress: HoldProgress) -> HeldQueue:
    return HeldQueue(**{name: getattr(progress, name) for name in _STORED_FIELDS})
