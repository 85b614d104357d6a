"""Publishes held changes, in their order and with their own positions, through the same encoders as the stream.

It works between source transactions. A held table's cause is tried again by replaying its first change. Each change
that is published is counted, and the count commits with its events, so none comes twice. New changes queue behind the
replay in the held topic. When none is left, the table rejoins the stream.

One scan of the held topic serves all tables that are due. It ends after a while, so that others can join the next.

If we die here: the next scan begins at the stored offset, and passes over the changes that are counted already.

Shown by tests/system/tables/test_holds.py and tests/simulation.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import islice

from connector import pgoutput, ports
from connector.delivery.batcher import Batcher
from connector.delivery.position import PositionTracker
from connector.errors import TableBusy, TableError, TableLocked
from connector.events.runs import RunStart
from connector.model.timing import Clock
from connector.pgoutput import ROW_HEAD, TAG_AT, TRUNCATE, UPDATE
from connector.state.held_records import EntryReader, HeldChanges
from connector.state.holds import HeldRelation
from connector.stream.changes import ChangeHandler, ChangePosition
from connector.stream.fast_path import FastPath
from connector.stream.hold_mover import HoldMover
from connector.stream.hold_writer import RecentChanges
from connector.tables.captures import Capture
from connector.tables.encoder_factory import TableEncoder
from connector.tables.encoders import EncoderCache
from connector.tables.held_topic import HeldQueue
from connector.tables.holds import Holds
from connector.tables.losses import offsets_of

ROUND_INTERVAL_S = 0.25
STEP_S = 0.05
SCAN_S = 2.0
BUSY_RETRY_S = 0.2


@dataclass(eq=False)
class _Reading:
    capture: Capture
    queue: HeldQueue
    relation: HeldRelation | None
    entries: EntryReader

    @property
    def may_go_on(self) -> bool:
        """Its table may have been paused, discarded or removed while the pipeline had its turn."""
        state = self.capture.state
        is_its_hold = state.hold is not None and state.hold.id == self.queue.id
        return is_its_hold and state.phase != "paused" and not self.capture.fault and self.queue.is_open


class _Stuck(Exception):
    """The table's next change cannot be published now."""


class Replay:
    def __init__(
        self,
        *,
        holds: Holds,
        mover: HoldMover,
        recent: Iterable[RecentChanges],
        reader: ports.Reader,
        encoders: EncoderCache,
        changes: ChangeHandler,
        batcher: Batcher,
        tracker: PositionTracker,
        fast_path: FastPath,
        clock: Clock,
    ) -> None:
        self._holds = holds
        self._mover = mover
        self._topic = holds.topic
        self._recent = recent
        self._reader = reader
        self._encoders = encoders
        self._changes = changes
        self._batcher = batcher
        self._tracker = tracker
        self._fast_path = fast_path
        self._clock = clock
        self._round: Generator[None] | None = None  # it yields wherever the pipeline may have a turn
        self._next_round_at = float("-inf")
        self._turn_ends_at = 0.0
        self._now_ms = 0
        self._replayed = 0

    @property
    def has_work(self) -> bool:
        return self._round is not None and not self._tracker.in_transaction

    def advance(self) -> None:
        """Call between two source transactions. It stops adding records once the batcher is full."""
        now = self._clock.monotonic()
        if not self._round and self._topic.queues and now >= self._next_round_at:
            self._round = self._rounds()
        if not self._round:
            return
        self._turn_ends_at = now + STEP_S
        self._now_ms = int(self._clock.time() * 1000)
        try:
            next(self._round)
        except StopIteration:
            self._round = None
            self._next_round_at = self._clock.monotonic() + ROUND_INTERVAL_S
        self._changes.end_of_messages()

    def close(self) -> None:
        if self._round:
            self._round.close()

    def _rounds(self) -> Generator[None]:
        """Goes on for as long as changes are replayed."""
        while True:
            yield from self._mover.move_all()
            replayed = self._replayed
            to_scan = []
            recent = defaultdict(list)
            for each in self._recent:
                recent[each.hold_id].append(each)
            for capture, queue in self._holds.due():
                reading = self._reading(capture, queue)
                if (yield from self._from_memory(reading, recent[queue.id])):
                    to_scan.append(reading)
            while to_scan := [self._reading(each.capture, each.queue) for each in to_scan if each.may_go_on]:
                to_scan = yield from self._scan({each.queue.id.encode(): each for each in to_scan})
            if self._replayed == replayed:
                return
            yield

    def _reading(self, capture: Capture, queue: HeldQueue) -> _Reading:
        return _Reading(capture, queue, queue.relation, EntryReader(self._topic.name))

    def _from_memory(self, reading: _Reading, recent: list[RecentChanges]) -> Generator[None, None, bool]:
        """Returns whether the table needs a scan."""
        queue = reading.queue
        try:
            for each in recent:
                if each.changes.number <= queue.replayed:
                    yield from self._replay(reading, each.relation, each.changes)
        except _Stuck:
            return False
        return reading.may_go_on and not self._end_if_done(reading)

    def _scan(self, readings: dict[bytes, _Reading]) -> Generator[None, None, list[_Reading]]:
        """Returns those whose changes lie further on than the scan had to go for the others."""
        name = self._topic.name
        start = min(reading.queue.offset for reading in readings.values())
        log = offsets_of(name, self._reader)[0]
        self._topic.check_has(start, log)
        ends_at = self._clock.monotonic() + SCAN_S
        batches = self._reader.batches(name, [(0, range(start, log.stop))])
        try:
            for batch in batches:
                for key, value in zip(batch.keys, batch.values, strict=True):
                    if (reading := readings.get(key or b"")) and not (yield from self._take(reading, value or b"")):
                        del readings[key or b""]
                for key in set(batch.keys):
                    if reading := readings.get(key or b""):
                        self._note_offset(reading, batch.offsets.stop)
                is_needed = any(reading.queue.offset <= batch.offsets.stop for reading in readings.values())
                is_late = self._clock.monotonic() > ends_at
                if not is_needed or (is_late and not any(r.entries.is_within_an_entry for r in readings.values())):
                    for reading in readings.values():
                        self._note_offset(reading, batch.offsets.stop)
                    return [] if is_needed else list(readings.values())
                if not batch.keys or self._clock.monotonic() > self._turn_ends_at:
                    yield
        finally:
            batches.close()
        for reading in readings.values():
            if reading.may_go_on and reading.queue.replayed < reading.queue.held_at_start:
                raise self._topic.gap(f"{name} ends before the held changes of {reading.capture.state.table} do.")
        return []

    def _note_offset(self, reading: _Reading, offset: int) -> None:
        if reading.may_go_on and not reading.entries.is_within_an_entry:
            self._topic.passed(reading.queue, offset, reading.relation)

    def _take(self, reading: _Reading, value: bytes) -> Generator[None, None, bool]:
        """Returns whether the table stays in the scan."""
        entry = reading.entries.take(value)
        if not isinstance(entry, HeldChanges):
            reading.relation = entry or reading.relation
            return True
        if entry.number + len(entry.messages) <= reading.queue.replayed:
            return True
        if entry.number > reading.queue.replayed or not reading.relation:
            raise self._topic.gap(f"{self._topic.name} lacks held changes of {reading.capture.state.table}.")
        try:
            yield from self._replay(reading, reading.relation, entry)
        except _Stuck:
            return False
        return not self._end_if_done(reading)

    def _end_if_done(self, reading: _Reading) -> bool:
        if reading.queue.changes:
            return False
        self._holds.end(reading.capture)
        return True

    def _replay(self, reading: _Reading, relation: HeldRelation, changes: HeldChanges) -> Generator[None]:
        """Publishes those of the changes that are not counted yet. Raises _Stuck at one that it cannot."""
        capture, queue = reading.capture, reading.queue
        messages = changes.messages
        at = queue.replayed - changes.number
        known_at = 0  # the ordinal is known of the message at this index
        ordinal = changes.ordinal
        while at < len(messages):
            while self._batcher.full:
                yield
            if not reading.may_go_on:
                raise _Stuck
            if at > known_at:
                ordinal = _ordinal(messages, known_at, ordinal, at)
            queue.oldest_us = changes.transaction.ts_us
            position = ChangePosition(changes.transaction, pgoutput.wal_start(messages[at]), ordinal, self._now_ms)
            try:
                encoder = self._encoders.for_replay(capture, relation, changes.transaction, self._tracker.epoch)
                stop, ordinal = self._publish(encoder, messages, at, position) if encoder else (at + 1, ordinal)
            except TableBusy as busy:
                self._wait(reading, busy)
                raise _Stuck from None
            except TableError as error:
                self._holds.hold(capture, error)
                raise _Stuck from None
            if capture.state.phase == "held":
                self._holds.begin_replay(capture)
            self._topic.replayed(queue, stop - at, sum(map(len, messages[at:stop])))
            self._replayed += stop - at
            known_at = stop - 1
            at = stop

    def _publish(
        self, encoder: TableEncoder, messages: list[bytes], at: int, position: ChangePosition
    ) -> tuple[int, int]:
        """Publishes one change or more. Returns the index after the last of them, and that one's ordinal."""
        transaction, lsn, ordinal, now_ms = position
        if messages[at][TAG_AT] == TRUNCATE:
            self._changes.replay_truncate(encoder, position)
            return at + 1, ordinal
        _, oid = ROW_HEAD.unpack_from(messages[at])
        if run := self._fast_path.run(messages, at, RunStart(transaction, lsn, ordinal), now_ms, {oid: encoder}):
            self._batcher.end_transaction()
            return run.stop, run.ordinal
        later = (message for message in islice(messages, at + 1, None) if message[TAG_AT] == UPDATE)
        self._changes.row(encoder, messages[at], later, position)
        return at + 1, ordinal

    def _wait(self, reading: _Reading, busy: TableBusy) -> None:
        queue = reading.queue
        change = queue.id, queue.replayed
        if not (isinstance(busy, TableLocked) and self._holds.hold_if_locked_for_long(reading.capture, busy, change)):
            self._holds.retry_at[queue.id] = self._clock.monotonic() + BUSY_RETRY_S


def _ordinal(messages: list[bytes], known_at: int, ordinal: int, at: int) -> int:
    """Counts on from one message's ordinal to a later one's, as delivery/position.py does."""
    for index in range(known_at + 1, at + 1):
        shares_its_lsn = pgoutput.wal_start(messages[index]) == pgoutput.wal_start(messages[index - 1])
        ordinal = ordinal + 1 if shares_its_lsn else 0
    return ordinal
