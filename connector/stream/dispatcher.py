"""Turns the stream's messages into records in the outbox. This is the hot loop.

Each row is counted by `PositionTracker` before anything decides whether it is sent, so positions are the same in every
replay. Room in the outbox is made before a row is counted, so a checkpoint never covers a row that it lacks.

If we die here: this is memory only, and the next start has the same messages from the checkpoint on.
Shown by tests/simulation and tests/system/delivery/test_exactly_once.py.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Protocol

from connector import pgoutput, ports
from connector.backfill.scheduler import BackfillScheduler
from connector.backfill.task import Site
from connector.delivery.position import ALREADY_DELIVERED
from connector.errors import BadKey, Fatal, MalformedMessage, TableBusy
from connector.events.transcoder import NEEDS_TOAST
from connector.model import key_values
from connector.model.records import Record
from connector.model.wal import Lsn, TransactionInfo
from connector.pgoutput import BEGIN, COMMIT, DELETE, INSERT, ROW_HEAD, TAG_AT, TUPLES_AT, UPDATE, XLOG_DATA
from connector.state.tables import Job
from connector.stream.logical_messages import SOURCE, LogicalMessages
from connector.stream.toast import QUIET_TRIES, ToastFetcher, key_of
from connector.stream.transaction_events import TransactionEvents
from connector.tables.encoders import TableEncoder
from connector.tables.jobs import SWEEP
from connector.takeover.dedup import TakeoverDedup

log = logging.getLogger(__name__)

BACKLOG_US = 250_000


class Host(Protocol):
    """What the dispatcher asks of the pipeline in the middle of a batch."""

    def between_transactions(self) -> None: ...
    def pause(self, waits_for: str) -> None: ...
    def wait_for_room(self) -> None: ...
    def may_end(self) -> bool: ...


class Dispatcher:
    def __init__(
        self,
        stream: ports.Stream,
        site: Site,
        backfills: BackfillScheduler,
        toast: ToastFetcher,
        dedup: TakeoverDedup,
        transaction_events: TransactionEvents | None,
        messages: LogicalMessages | None,
        until_lsn: int | None,
    ) -> None:
        self._stream = stream
        self._tracker, self._batcher, self._encoders, self._clock = (
            site.tracker,
            site.batcher,
            site.encoders,
            site.clock,
        )
        self._site = site
        self._harmless_bytes = site.bad_rows.harmless_bytes
        self._backfills = backfills
        self._toast = toast
        self._dedup = dedup
        self._transaction_events = transaction_events
        self._messages = messages
        self._prepared: pgoutput.TransactionEnd | None = (
            None  # the commit of the next or open transaction, if it was prepared
        )
        self._until_lsn = 1 << 64 if until_lsn is None else until_lsn
        self._transaction = TransactionInfo(None, 0, site.tracker.epoch, 0)
        self._now_ms = self._begin_sent_us = 0
        self._ended = False
        self.in_backlog = False

    @property
    def commit_us(self) -> int | None:
        """Of the last transaction, if that came late or is still in hand."""
        return self._transaction.ts_us if self.in_backlog or self._tracker.in_transaction else None

    @property
    def withheld_since(self) -> TransactionInfo | None:
        """Of the oldest change that waits for its table's backfill."""
        return self._backfills.withheld_since

    def arrived(self, host: Host) -> bool:
        """Whether each transaction that committed before `--until` has been dispatched, and nothing else is to do."""
        past = self._tracker.confirm_lsn >= self._until_lsn and not self._tracker.in_transaction
        if arrived := self._ended or (past and host.may_end()):
            self._dedup.tick(self._clock.monotonic())  # or its report would wait for the next start
        return arrived

    def dispatch(self, messages: list[bytes], host: Host) -> None:
        """The host gets one turn between transactions, if the batch has such a place."""
        now, self._now_ms = self._clock.monotonic(), int(self._clock.time() * 1000)
        at, host_is_due = 0, True
        while at < len(messages):
            message = messages[at]
            tag = message[TAG_AT] if len(message) >= TUPLES_AT and message[0] == XLOG_DATA else None
            if tag in (INSERT, UPDATE, DELETE):
                at = self._rows(messages, at, now, host)
                continue
            if tag == BEGIN:
                self._begin(message, host)
            elif tag == COMMIT:
                self._commit(message, now)
                if host_is_due:
                    host_is_due = False
                    host.between_transactions()
            else:
                self._rare(tag, message, now, host)
            if self._ended:
                return
            at += 1
        self._toast.forget()
        if host_is_due and not self._tracker.in_transaction:
            host.between_transactions()

    def _begin(self, message: bytes, host: Host) -> None:
        tracker, (sent_us, commit_lsn, commit_us, xid) = self._tracker, pgoutput.begin(message)
        if commit_lsn >= self._until_lsn and host.may_end():
            if commit_lsn > tracker.confirm_lsn:  # a detour's transaction comes ahead of its place
                tracker.advance_idle(commit_lsn)
            self._ended = True
            return
        is_new = tracker.begin(commit_lsn, commit_us)
        self._transaction = TransactionInfo(xid, commit_us, tracker.epoch, commit_lsn, tracker.previous_lsn)
        if self._transaction_events:
            self._transaction_events.begin(
                self._transaction, self._prepared.gid if self._prepared else None, is_new=is_new
            )
        self._begin_sent_us = sent_us
        self.in_backlog = sent_us - commit_us > BACKLOG_US  # both by the server's clock

    def _commit(self, message: bytes, now: float) -> None:
        end_lsn = pgoutput.commit_end_lsn(message)
        if self._transaction_events:
            self._transaction_events.end(end_lsn)
        self._tracker.commit(end_lsn)
        if self._prepared:
            self._tracker.release(self._prepared.xid)
            self._prepared = None
        self._batcher.end_transaction(now)

    def _rows(self, messages: list[bytes], at: int, now: float, host: Host) -> int:
        """Takes the row at `at`, and with it the plain ones of its table that follow. Returns the next place."""
        batcher = self._batcher
        if batcher.full:
            batcher.make_room(now)
            host.wait_for_room()  # values that are fetched can make one batch of messages any size
        lsn, oid = ROW_HEAD.unpack_from(messages[at])
        if (ordinal := self._tracker.change(lsn)) == ALREADY_DELIVERED:
            return at + 1
        if not (encoder := self._encoders.by_oid.get(oid) or self._encoder(oid, host)):
            return at + 1
        if not (self._transaction_events or self._dedup.is_possible or encoder.topic in self._backfills.runs):
            transaction, limit = self._transaction, self._harmless_bytes
            stop, size_bytes, lsn, last_ordinal = encoder.transcoder.encode_run(
                messages, at, transaction, ordinal, self._now_ms, batcher.records, batcher.records_max, limit
            )
            if stop > at:
                self._tracker.advance_to(lsn, last_ordinal)
                batcher.grew(size_bytes)
                return stop
        self._change_with_care(encoder, messages, at, ordinal, host)
        return at + 1

    def _encoder(self, oid: int, host: Host) -> TableEncoder | None:
        """A commit is streamed before it is visible: for a moment, or while a synchronous standby is away."""
        for tries in count():
            with suppress(TableBusy):
                return self._encoders.for_change(oid, self._transaction)
            if tries == QUIET_TRIES:
                log.warning("The stream waits for a transaction with DDL to become visible, as when a standby is away")
            host.pause("a transaction with DDL to become visible, as when a synchronous standby is away")
        raise AssertionError

    def _change_with_care(
        self, encoder: TableEncoder, messages: list[bytes], at: int, ordinal: int, host: Host
    ) -> None:
        """For a row that lacks values or may be bad, whose table is being read, or that is to be counted."""
        message, xid, bad_rows = messages[at], self._transaction.xid or 0, self._site.bad_rows
        records: list[Record] = []
        lsn = pgoutput.wal_start(message)
        arguments = message, self._stamp_for(encoder.row_type.name), lsn, ordinal, self._now_ms, records
        try:
            if (size_bytes := encoder.transcoder.change(*arguments)) == NEEDS_TOAST:
                fetched = self._toast.fetch(
                    encoder, xid, message, _later_rows(messages, at, encoder.row_type.oid), host.pause
                )
                size_bytes = encoder.transcoder.change(*arguments, fetched)
        except MalformedMessage as error:
            raise Fatal(f"{encoder.capture.state.table}, at {Lsn(lsn)}: {error.problem}", error.fix) from None
        except BadKey as error:
            self._bad_key(encoder, message, error, ordinal)
            return
        if size_bytes > bad_rows.harmless_bytes:
            records = bad_rows.without_large(encoder, records, self._transaction, lsn, ordinal)
        self._add(encoder, records, lsn, ordinal, is_insert=message[TAG_AT] == INSERT)

    def _stamp_for(self, source: object) -> TransactionInfo:
        return (
            self._transaction._replace(orders=self._transaction_events.orders(str(source)))
            if self._transaction_events
            else self._transaction
        )

    def _bad_key(self, encoder: TableEncoder, message: bytes, error: BadKey, ordinal: int) -> None:
        old, _, new = pgoutput.rows(message, encoder.plan.width)
        self._site.bad_rows.bad_key(
            encoder, new or old or (), error, self._transaction, pgoutput.wal_start(message), ordinal
        )
        if old and new and key_of(encoder, old) != key_of(encoder, new):  # one of the two keys may be sound
            key = key_of(encoder, new)
            repairs = [] if key_values.NULL in key else [Job(keys=(key,), requested=True)]
            self._site.captures.plan_jobs(encoder.capture, *repairs, SWEEP)

    def _add(
        self, encoder: TableEncoder, records: list[Record], lsn: int, ordinal: int, *, is_insert: bool = False
    ) -> None:
        if self._backfills.admit(encoder, self._transaction, records, is_insert=is_insert):
            if self._dedup.is_possible:
                records = self._dedup.unsent(encoder.capture, records, self._transaction, lsn, ordinal)
            if self._transaction_events:
                self._transaction_events.count(
                    str(encoder.row_type.name), sum(record[1] is not None for record in records), lsn
                )
            self._batcher.add(records)

    def _rare(self, tag: int | None, message: bytes, now: float, host: Host) -> None:
        if message[0] == pgoutput.KEEPALIVE:
            keepalive = pgoutput.keepalive(message)
            self._tracker.advance_idle(keepalive.wal_end)
            self._stream.answer(keepalive)
        elif tag == pgoutput.RELATION:
            self._encoders.announce_relation(pgoutput.relation(message), message[pgoutput.SPARE_FIELD])
        elif tag == pgoutput.TYPE:
            self._encoders.announce_type(pgoutput.type_(message))
        elif tag == pgoutput.TRUNCATE:
            if self._batcher.full:
                self._batcher.make_room(now)
            truncate = pgoutput.truncate(message)
            if (ordinal := self._tracker.change(truncate.lsn)) != ALREADY_DELIVERED:
                # All waiting comes first, since a Kafka transaction can end while we wait, and must have all or none.
                by_oid = {oid: self._encoder(oid, host) for oid in truncate.oids if self._gets_truncate_event(oid)}
                for oid in truncate.oids:
                    self._truncate(oid, by_oid.get(oid), truncate.lsn, ordinal)
        elif tag == pgoutput.MESSAGE and self._messages:
            self._message(self._messages, pgoutput.logical_message(message), now, host)
        elif tag in (pgoutput.PREPARE, pgoutput.STREAM_PREPARE):
            prepare = pgoutput.ending(message)
            self._tracker.hold(prepare.xid, prepare.lsn)
            self._mark("PREPARE", prepare, host)
        elif tag == pgoutput.COMMIT_PREPARED:
            self._prepared = pgoutput.ending(message)
        elif tag == pgoutput.ROLLBACK_PREPARED:
            rollback = pgoutput.ending(message)
            if not self._ends_before(rollback.end_lsn, host) and self._tracker.release(rollback.xid):
                self._mark("ROLLBACK", rollback, host)
        elif tag == pgoutput.ORIGIN:
            self._origin(pgoutput.origin(message))
        else:
            raise MalformedMessage(f"it has the unknown tag {message[TAG_AT : TAG_AT + 1]!r}")

    def _origin(self, origin: tuple[str, int]) -> None:
        """An origin that gives no LSN gives no time either. The commit then has that of its session's first one."""
        self._transaction = self._transaction._replace(origin=origin)
        if not origin[1]:
            self._transaction = self._transaction._replace(ts_us=self._begin_sent_us)
            self._tracker.retime(self._begin_sent_us)
            if self._transaction_events:
                self._transaction_events.retime(self._begin_sent_us)

    def _ends_before(self, end_lsn: int, host: Host) -> bool:
        """Whether `--until` ends the run before a WAL record that stands outside transactions."""
        self._ended = end_lsn > self._until_lsn and host.may_end()
        return self._ended

    def _mark(self, status: str, ending: pgoutput.TransactionEnd, host: Host) -> None:
        if self._transaction_events and not self._ends_before(ending.end_lsn, host):
            self._transaction_events.alone(status, ending)

    def _message(self, messages: LogicalMessages, message: pgoutput.Message, now: float, host: Host) -> None:
        if not message.transactional and self._ends_before(message.lsn, host):
            return
        if self._batcher.full:
            self._batcher.make_room(now)
        records = messages.records(message, self._stamp_for(SOURCE), self._now_ms)
        if not message.transactional:
            if records:
                self._tracker.published_alone(message.lsn)
            else:
                self._tracker.advance_idle(message.lsn)
        elif self._transaction_events:
            self._transaction_events.count(SOURCE, len(records), message.lsn)
        if records:
            self._batcher.add(records)

    def _gets_truncate_event(self, oid: int) -> bool:
        capture = self._encoders.capture(oid)
        return bool(capture and not capture.state.key and self._site.settings.on_truncate == "delete")

    def _truncate(self, oid: int, encoder: TableEncoder | None, lsn: int, ordinal: int) -> None:
        if not (capture := self._encoders.capture(oid)):
            return
        state, deletes = capture.state, self._site.settings.on_truncate == "delete"
        outcome = "" if deletes else f", and {state.topic} keeps its rows, since `on_truncate` is `ignore`"
        self._site.journal.note("truncate", state.table, f"{state.table} was truncated{outcome}")
        if encoder:
            records: list[Record] = []
            encoder.transcoder.truncate(self._stamp_for(encoder.row_type.name), lsn, ordinal, self._now_ms, records)
            self._add(encoder, records, lsn, ordinal)
            for sweep in [job for job in state.jobs if job.sweep]:  # the `t` has done its work
                self._site.captures.end(capture, sweep)
        else:
            self._encoders.note_truncate(capture, oid)
            self._site.captures.truncated(capture, spared=self._backfills.discard_reads(state.topic))


def _later_rows(messages: list[bytes], at: int, oid: int) -> Iterator[bytes]:
    """The batch's further updates of this relation, for as long as they are sure to have the same shape."""
    for message in messages[at + 1 :]:
        if len(message) < TUPLES_AT or message[0] != XLOG_DATA:
            continue
        if message[TAG_AT] in (UPDATE, pgoutput.RELATION) and ROW_HEAD.unpack_from(message)[1] == oid:
            if message[TAG_AT] != UPDATE:
                return
            yield message
