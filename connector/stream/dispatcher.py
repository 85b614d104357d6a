"""Turns the stream's messages into records in the batcher.

It hands rows and whole transactions to the fast path, and handles each message at which that stops.

`run` goes through the messages until it needs the pipeline, and returns the reason. The pipeline acts on that, and
calls `run` again, which goes on at the same message.

The position tracker counts each row before anything decides whether it is sent, so positions are the same in every
replay. A row that it finds delivered already is dropped. Room in the batcher is made before a row is counted, so a
checkpoint never covers a row that it lacks.

A change that meets a TableError has no records yet. Its table is held, and the same change is dispatched again.

If we die here: this is memory only, and the next start has the same messages from the checkpoint on.

Shown by tests/simulation and tests/system/delivery/test_exactly_once.py.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import islice

from connector import pgoutput, ports
from connector.delivery.batcher import Batcher
from connector.delivery.position import ALREADY_DELIVERED, PositionTracker
from connector.errors import MalformedMessage, TableBusy, TableError
from connector.events.runs import Encoders, Run, RunStart
from connector.model.wal import LSN_END, TransactionInfo
from connector.pgoutput import BEGIN, COMMIT, DELETE, INSERT, ROW_HEAD, TAG_AT, TUPLES_AT, UPDATE, XLOG_DATA
from connector.state.holds import HeldRelation
from connector.stream.changes import ChangeHandler, ChangePosition
from connector.stream.fast_path import FastPath
from connector.stream.hold_writer import HoldWriter
from connector.stream.logical_messages import SOURCE, LogicalMessages
from connector.stream.toast import QUIET_TRIES
from connector.stream.transaction_events import TransactionEvents
from connector.tables.captures import Capture
from connector.tables.encoder_factory import TableEncoder
from connector.tables.encoders import EncoderCache

log = logging.getLogger(__name__)

BACKLOG_US = 250_000


class StopReason(Enum):
    DONE = auto()  # all messages are dispatched
    BETWEEN_TRANSACTIONS = auto()  # at the first such place among the messages, and wherever a commit is due
    BATCH_FULL = auto()  # the next change is not counted yet
    WAITING = auto()  # the change in hand is counted, and cannot be completed yet: see `waits_for`
    UNTIL = auto()  # the next message is past `--until`: call `end_here` or `go_past_until`


class Dispatcher:
    def __init__(
        self,
        *,
        stream: ports.Stream,
        tracker: PositionTracker,
        batcher: Batcher,
        encoders: EncoderCache,
        fast_path: FastPath,
        changes: ChangeHandler,
        hold_writer: HoldWriter,
        transaction_events: TransactionEvents | None,
        logical_messages: LogicalMessages | None,
        until_lsn: int | None,
    ) -> None:
        self._stream = stream
        self._tracker = tracker
        self._batcher = batcher
        self._encoders = encoders
        self._fast_path = fast_path
        self._changes = changes
        self._hold_writer = hold_writer
        self._transaction_events = transaction_events
        self._logical_messages = logical_messages
        self._until_lsn = LSN_END if until_lsn is None else min(until_lsn, LSN_END)

        self._messages: list[bytes] = []
        self._peek: Callable[[], list[bytes]] = list
        self._has_peeked = False
        self._at = 0
        self._now_ms = 0
        self._was_between_transactions = False
        self._past_until_at = -1  # the message that the pipeline has let pass
        self._waiting_ordinal: int | None = None  # of the change in hand, while it waits
        self._ddl_waits = 0
        self.waits_for = ""

        self._transaction = TransactionInfo(None, 0, tracker.epoch, 0)
        self._prepared: pgoutput.TransactionEnd | None = None  # the next or open transaction's Commit Prepared
        self._begin_sent_us = 0
        self._delay_s: float | None = None
        self.in_backlog = False

    @property
    def commit_us(self) -> int | None:
        """When the last transaction committed, if it came late or is still in hand."""
        return self._transaction.ts_us if self.in_backlog or self._tracker.in_transaction else None

    @property
    def has_reached_until(self) -> bool:
        return self._tracker.confirm_lsn >= self._until_lsn and not self._tracker.in_transaction

    def take_delay_s(self) -> float | None:
        """How long after its commit the server sent the last transaction. None if none came since the last call."""
        delay_s, self._delay_s = self._delay_s, None
        return delay_s

    def load(self, messages: list[bytes], now_s: float, peek: Callable[[], list[bytes]] = list) -> None:
        """`peek` shows the messages of the next call."""
        self._peek = peek
        self._has_peeked = False
        self._messages = messages
        self._at = 0
        self._now_ms = int(now_s * 1000)
        self._was_between_transactions = False
        self._past_until_at = -1

    def run(self) -> StopReason:
        messages = self._messages
        while self._at < len(messages):
            message = messages[self._at]
            tag = message[TAG_AT] if len(message) >= TUPLES_AT and message[0] == XLOG_DATA else None
            if tag in (INSERT, UPDATE, DELETE):
                reason = self._rows(message)
            elif tag == BEGIN:
                reason = None if self._whole_transactions() else self._begin(message)
            elif tag == COMMIT:
                reason = self._commit(message)
            else:
                reason = self._other_message(tag, message)
            if reason:
                return reason
        if not (self._was_between_transactions or self._tracker.in_transaction):
            self._was_between_transactions = True
            return StopReason.BETWEEN_TRANSACTIONS
        if not self._has_peeked:
            self._changes.end_of_messages()
        self._messages = []
        return StopReason.DONE

    def go_past_until(self) -> None:
        self._past_until_at = self._at

    def end_here(self) -> None:
        """A Begin past `--until` proves that the server has sent all that commits before it."""
        message = self._messages[self._at]
        if pgoutput.tag(message) == BEGIN:
            _, commit_lsn, _, _ = pgoutput.begin(message)
            if commit_lsn > self._tracker.confirm_lsn:  # a transaction that overflowed the spool comes out of turn
                self._tracker.advance_idle(commit_lsn)

    # Each handler moves `_at` past the messages that it has finished with.

    def _whole_transactions(self) -> bool:
        """The fast path, from a Begin on. It is open only while no Commit would be a reason to stop."""
        tracker, batcher = self._tracker, self._batcher
        must_stop = batcher.commit_is_due or batcher.has_sent_ahead or not self._was_between_transactions
        if must_stop or self._prepared or tracker.is_resuming or tracker.in_transaction:
            return False
        start = RunStart(None, confirm_lsn=tracker.confirm_lsn, previous_lsn=tracker.previous_lsn)
        if not (run := self._run(start, self._encoders.by_oid)):
            return False
        for transaction in run.ended:
            tracker.advance_over(transaction)
        if run.ended:
            batcher.end_transaction(run.open_records, run.open_bytes)
        if run.is_open:
            self._open(self._messages[run.begin_at])
            tracker.advance_to(run.lsn, run.ordinal)
            tracker.counts = run.counts
        else:
            self._note_begin(self._messages[run.begin_at])
        self._at = run.stop
        return True

    def _begin(self, message: bytes) -> StopReason | None:
        _, commit_lsn, _, _ = pgoutput.begin(message)
        if commit_lsn >= self._until_lsn and self._at != self._past_until_at:
            return StopReason.UNTIL
        self._open(message)
        self._at += 1
        return None

    def _open(self, begin: bytes) -> None:
        transaction = self._note_begin(begin)
        is_new = self._tracker.begin(transaction.commit_lsn, transaction.ts_us)
        if self._transaction_events:
            gid = self._prepared.gid if self._prepared else None
            self._transaction_events.begin(transaction, gid, is_new=is_new)

    def _note_begin(self, begin: bytes) -> TransactionInfo:
        sent_us, commit_lsn, commit_us, xid = pgoutput.begin(begin)
        self._transaction = TransactionInfo(xid, commit_us, self._tracker.epoch, commit_lsn, self._tracker.previous_lsn)
        self._begin_sent_us = sent_us
        self.in_backlog = sent_us - commit_us > BACKLOG_US  # both by the server's clock
        self._delay_s = max(0.0, (sent_us - commit_us) / 1e6)
        return self._transaction

    def _commit(self, message: bytes) -> StopReason | None:
        end_lsn = pgoutput.commit_end_lsn(message)
        if self._transaction_events:
            self._transaction_events.end(end_lsn)
        self._tracker.commit(end_lsn)
        if self._prepared:
            self._tracker.release(self._prepared.xid)
            self._prepared = None
        self._batcher.end_transaction()
        self._at += 1
        if self._was_between_transactions and not self._batcher.commit_is_due:
            return None
        self._was_between_transactions = True
        return StopReason.BETWEEN_TRANSACTIONS

    def _rows(self, message: bytes) -> StopReason | None:
        """Takes one row, and with it those that follow, as far as the fast path goes."""
        lsn, oid = ROW_HEAD.unpack_from(message)
        ordinal = self._count(lsn)
        if ordinal is None:
            return StopReason.BATCH_FULL
        if ordinal == ALREADY_DELIVERED:
            self._at += 1
            return None
        try:
            encoder = self._encoders.by_oid.get(oid) or self._find_encoder(oid)
            if self._encode_rows(oid, encoder, lsn, ordinal):
                return None
            if encoder:
                later = _updates(self._later_messages(), oid)
                self._changes.row(encoder, message, later, self._position(lsn, ordinal))
            elif capture := self._hold_writer.held_capture(oid):
                self._hold_run(capture, oid, self._position(lsn, ordinal))
        except TableBusy as busy:
            if not self._hold_writer.hold_if_locked_for_long(oid, busy, self._position(lsn, ordinal)):
                return self._wait(ordinal, busy)
            self._waiting_ordinal = ordinal
        except TableError as error:
            self._hold_writer.hold(oid, error)
            self._waiting_ordinal = ordinal
        else:
            self._at += 1
        return None

    def _later_messages(self) -> Iterator[bytes]:
        yield from islice(self._messages, self._at + 1, None)
        upcoming = self._peek()
        self._has_peeked = bool(upcoming)
        yield from upcoming

    def _hold_run(self, capture: Capture, oid: int, position: ChangePosition) -> None:
        """Holds the row, and those of its table that follow at once. It leaves `_at` on the last of them."""
        if not (relation := self._describe(capture, oid)):
            return
        messages = self._messages
        stop = self._at + 1
        while stop < len(messages) and pgoutput.is_row(messages[stop]):
            lsn, its_oid = ROW_HEAD.unpack_from(messages[stop])
            if its_oid != oid:
                break
            self._tracker.change(lsn)
            stop += 1
        self._hold_writer.add_rows(capture, relation, messages[self._at : stop], position)
        self._at = stop - 1

    def _encode_rows(self, oid: int, encoder: TableEncoder | None, lsn: int, ordinal: int) -> bool:
        """The fast path, from a row that is counted already. False if that row needs the slow path."""
        events = self._transaction_events
        if events and not events.are_ordinary:
            return False
        counts = self._tracker.counts if events else None
        encoders = self._encoders.by_oid
        if encoder and oid not in encoders:  # it serves this transaction alone
            encoders = {oid: encoder}
        if not (run := self._run(RunStart(self._transaction, lsn, ordinal, counts), encoders)):
            return False
        self._tracker.advance_to(run.lsn, run.ordinal)
        if events:
            self._tracker.counts = run.counts
        self._at = run.stop
        return True

    def _run(self, start: RunStart, encoders: Encoders) -> Run | None:
        uncaptured = self._encoders.uncaptured
        return self._fast_path.run(self._messages, self._at, start, self._now_ms, encoders, uncaptured, self._until_lsn)

    def _count(self, lsn: int) -> int | None:
        """The change's ordinal, or None if room must be made first. A change that has waited is counted only once."""
        if (ordinal := self._waiting_ordinal) is not None:
            self._waiting_ordinal = None
            return ordinal
        return None if self._batcher.full else self._tracker.change(lsn)

    def _wait(self, ordinal: int, busy: TableBusy) -> StopReason:
        self._waiting_ordinal = ordinal
        self.waits_for = str(busy)
        return StopReason.WAITING

    def _position(self, lsn: int, ordinal: int) -> ChangePosition:
        return ChangePosition(self._transaction, lsn, ordinal, self._now_ms)

    def _find_encoder(self, oid: int) -> TableEncoder | None:
        """None also for a table that has a hold."""
        try:
            encoder = self._encoders.for_change(oid, self._transaction)
        except TableBusy:
            raise self._invisible_ddl() from None
        if encoder:
            self._ddl_waits = 0
        return encoder

    def _describe(self, capture: Capture, oid: int) -> HeldRelation | None:
        try:
            return self._encoders.for_hold(capture, oid, self._transaction)
        except TableBusy:
            raise self._invisible_ddl() from None

    def _invisible_ddl(self) -> TableBusy:
        """A commit is streamed before it is visible: for a moment, or while a synchronous standby is away."""
        if self._ddl_waits == QUIET_TRIES:
            log.warning("The stream waits for a transaction with DDL to become visible, as when a standby is away")
        self._ddl_waits += 1
        return TableBusy("a transaction with DDL to become visible, as when a synchronous standby is away")

    def _other_message(self, tag: int | None, message: bytes) -> StopReason | None:
        reason = None
        if message[0] == pgoutput.KEEPALIVE:
            keepalive = pgoutput.keepalive(message)
            self._tracker.advance_idle(keepalive.wal_end)
            self._stream.answer(keepalive)
        elif tag == pgoutput.RELATION:
            self._encoders.announce_relation(pgoutput.relation(message), message[pgoutput.SPARE_FIELD])
        elif tag == pgoutput.TYPE:
            self._encoders.announce_type(pgoutput.type_(message))
        elif tag == pgoutput.TRUNCATE:
            reason = self._truncate(pgoutput.truncate(message))
        elif tag == pgoutput.MESSAGE and self._logical_messages:
            reason = self._logical_message(self._logical_messages, pgoutput.logical_message(message))
        elif tag in (pgoutput.PREPARE, pgoutput.STREAM_PREPARE):
            reason = self._prepare(pgoutput.transaction_end(message))
        elif tag == pgoutput.COMMIT_PREPARED:
            self._prepared = pgoutput.transaction_end(message)
        elif tag == pgoutput.ROLLBACK_PREPARED:
            reason = self._rollback_prepared(pgoutput.transaction_end(message))
        elif tag == pgoutput.ORIGIN:
            self._origin(pgoutput.origin(message))
        else:
            raise MalformedMessage(f"it has the unknown tag {message[TAG_AT : TAG_AT + 1]!r}")
        if not reason:
            self._at += 1
        return reason

    def _truncate(self, truncate: pgoutput.Truncate) -> StopReason | None:
        ordinal = self._count(truncate.lsn)
        if ordinal is None:
            return StopReason.BATCH_FULL
        if ordinal == ALREADY_DELIVERED:
            return None
        # All waiting comes first: a Kafka transaction can end while we wait, and must have all tables or none.
        try:
            found = {oid: self._for_truncate(oid) for oid in truncate.oids if self._changes.gets_truncate_event(oid)}
        except TableBusy as busy:
            return self._wait(ordinal, busy)
        position = self._position(truncate.lsn, ordinal)
        for oid in truncate.oids:
            target = found.get(oid)
            if not isinstance(target, HeldRelation):  # a sweep that is planned waits for its table's hold
                self._changes.truncate(oid, target, position)
            elif capture := self._hold_writer.held_capture(oid):
                self._changes.note_truncate(capture)
                self._hold_writer.add_truncate(capture, target, position)
        return None

    def _for_truncate(self, oid: int) -> TableEncoder | HeldRelation | None:
        try:
            if encoder := self._find_encoder(oid):
                return encoder
        except TableError as error:
            self._hold_writer.hold(oid, error)
        capture = self._hold_writer.held_capture(oid)
        return self._describe(capture, oid) if capture else None

    def _logical_message(self, logical_messages: LogicalMessages, message: pgoutput.Message) -> StopReason | None:
        if not message.transactional and self._is_past_until(message.lsn):
            return StopReason.UNTIL
        if self._batcher.full:
            return StopReason.BATCH_FULL
        events = self._transaction_events
        transaction = events.with_orders(self._transaction, SOURCE) if events else self._transaction
        records = logical_messages.records(message, transaction, self._now_ms)
        if not message.transactional:
            if records:
                self._tracker.published_alone(message.lsn)
            else:
                self._tracker.advance_idle(message.lsn)
        elif events:
            events.count(SOURCE, len(records), message.lsn)
        if records:
            self._batcher.add(records)
        return None

    def _prepare(self, prepare: pgoutput.TransactionEnd) -> StopReason | None:
        self._tracker.hold(prepare.xid, prepare.lsn)
        if self._transaction_events:
            if self._is_past_until(prepare.end_lsn):
                return StopReason.UNTIL
            self._transaction_events.outside_transaction("PREPARE", prepare)
        return None

    def _rollback_prepared(self, rollback: pgoutput.TransactionEnd) -> StopReason | None:
        if self._is_past_until(rollback.end_lsn):
            return StopReason.UNTIL
        if self._tracker.release(rollback.xid) and self._transaction_events:
            self._transaction_events.outside_transaction("ROLLBACK", rollback)
        return None

    def _is_past_until(self, end_lsn: int) -> bool:
        """For a WAL record that stands outside transactions."""
        return end_lsn > self._until_lsn and self._at != self._past_until_at

    def _origin(self, origin: tuple[str, int]) -> None:
        """An origin that gives no LSN gives no time either. The commit then has that of its session's first one."""
        self._transaction = self._transaction._replace(origin=origin)
        if not origin[1]:
            self._transaction = self._transaction._replace(ts_us=self._begin_sent_us)
            self._tracker.retime(self._begin_sent_us)
            if self._transaction_events:
                self._transaction_events.retime(self._begin_sent_us)


def _updates(messages: Iterable[bytes], oid: int) -> Iterator[bytes]:
    """The updates of this relation, for as long as they are sure to have the same row type."""
    for message in messages:
        if len(message) < TUPLES_AT or message[0] != XLOG_DATA:
            continue
        if message[TAG_AT] in (UPDATE, pgoutput.RELATION) and ROW_HEAD.unpack_from(message)[1] == oid:
            if message[TAG_AT] != UPDATE:
                return
            yield message
