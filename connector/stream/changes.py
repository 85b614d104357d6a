"""The slow path, one change at a time: a TRUNCATE, and each row that the fast path cannot take.

Those are rows that lack TOAST values, may be bad, or are the first to wait for the backfill of a table without a key,
and all rows while the dedup after a takeover goes on.

A TRUNCATE has no rows. A table without a key gets one `t` event. For a table with a key, a sweep is planned, which
sends a delete for each key that is gone (backfill/sweep.py).

Shown by tests/system/stream/test_toast.py and tests/system/backfill/test_sweep.py.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from connector import pgoutput
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.errors import BadRow, Fatal, MalformedMessage, TableError
from connector.events.transcoder import NEEDS_TOAST
from connector.model import key_values
from connector.model.records import Record, record_bytes
from connector.model.wal import Lsn, TransactionInfo
from connector.pgoutput import INSERT, TAG_AT, TRUNCATE
from connector.state.tables import Job
from connector.stream.toast import ToastFetcher
from connector.stream.toast_reads import key_of
from connector.stream.transaction_events import TransactionEvents
from connector.tables.captures import Capture, Captures
from connector.tables.dead_letters import BadRowHandler
from connector.tables.encoder_factory import TableEncoder
from connector.tables.encoders import EncoderCache
from connector.tables.jobs import SWEEP
from connector.tables.outbox_topics import OutboxTopics


class Backfills(Protocol):
    """backfill/scheduler.py"""

    def admit(self, encoder: TableEncoder, transaction: TransactionInfo, records: list[Record], tag: int) -> bool: ...

    def discard_reads(self, destination: str) -> Collection[int]: ...


class Dedup(Protocol):
    """takeover/dedup.py"""

    is_possible: bool

    def unsent(
        self, capture: Capture, records: list[Record], transaction: TransactionInfo, lsn: int, ordinal: int
    ) -> list[Record]: ...


class ChangePosition(NamedTuple):
    transaction: TransactionInfo
    lsn: int
    ordinal: int
    now_ms: int


@dataclass(frozen=True, kw_only=True)
class ChangeHandler:
    encoders: EncoderCache
    captures: Captures
    batcher: Batcher
    journal: Journal
    bad_rows: BadRowHandler
    toast: ToastFetcher
    outbox_topics: OutboxTopics
    backfills: Backfills
    dedup: Dedup
    transaction_events: TransactionEvents | None

    def row(self, encoder: TableEncoder, message: bytes, later: Iterator[bytes], position: ChangePosition) -> None:
        """Raises TableBusy, having added nothing, while a TOAST value cannot be read. `later` are fetched with it."""
        transaction, lsn, ordinal, now_ms = position
        records: list[Record] = []
        arguments = message, self._with_orders(transaction, encoder), lsn, ordinal, now_ms, records
        try:
            if encoder.outbox and message[TAG_AT] == INSERT:
                self.outbox_topics.forget_routes(encoder)
                self.outbox_topics.open_for(encoder, pgoutput.rows(message, encoder.plan.width)[2] or ())
            size_bytes = encoder.transcoder.change(*arguments)
            if size_bytes == NEEDS_TOAST:
                fetched = self.toast.fetch(encoder, transaction.xid or 0, message, later)
                size_bytes = encoder.transcoder.change(*arguments, fetched)
        except MalformedMessage as error:
            raise _unreadable(encoder, message, lsn, error) from None
        except BadRow as error:
            self._bad_row(encoder, message, error, position)
            return
        if size_bytes > self.bad_rows.harmless_bytes:
            records = self.bad_rows.without_large(encoder, records, transaction, lsn, ordinal)
        elif not records:  # an operation that is skipped
            return
        self._add(encoder, records, position, message[TAG_AT])

    def end_of_messages(self) -> None:
        self.toast.forget()

    def gets_truncate_event(self, oid: int) -> bool:
        capture = self.encoders.capture(oid)
        return bool(capture and self._gets_truncate_event(capture))

    def truncate(self, oid: int, encoder: TableEncoder | None, position: ChangePosition) -> None:
        """`encoder` is given for a table that gets a `t` event."""
        if not (capture := self.encoders.capture(oid)):
            return
        state = capture.state
        self.note_truncate(capture)
        if encoder:
            self._truncate_event(encoder, position)
        else:
            capture.counts.add(TRUNCATE, 1, 0, position.transaction.ts_us)
        if encoder and not state.key:
            for sweep in [job for job in state.jobs if job.sweep]:  # the `t` has done its work
                self.captures.end_job(capture, sweep)
        else:
            self.encoders.note_truncate(capture, oid)
            self.captures.truncated(capture, spared=self.backfills.discard_reads(state.destination))

    def note_truncate(self, capture: Capture) -> None:
        state = capture.state
        message = f"{state.table} was truncated"
        if why := self.captures.why_rows_are_kept(capture):
            message += f", and {state.topic} keeps its rows, since {why}"
        self.journal.note("truncate", state.table, message)

    def replay_truncate(self, encoder: TableEncoder, position: ChangePosition) -> None:
        """It ends no sweep, since one may have been planned for a later change. The table may have a key by now."""
        capture = encoder.capture
        if has_event := self._gets_truncate_event(capture):
            self._truncate_event(encoder, position)
        if capture.state.key or not has_event:
            self.captures.truncated(capture)

    def _gets_truncate_event(self, capture: Capture) -> bool:
        return capture.entry.on_truncate == "event" or not (
            capture.state.key or self.captures.ignores_truncate(capture)
        )

    def _truncate_event(self, encoder: TableEncoder, position: ChangePosition) -> None:
        transaction, lsn, ordinal, now_ms = position
        records: list[Record] = []
        encoder.transcoder.truncate(self._with_orders(transaction, encoder), lsn, ordinal, now_ms, records)
        self._add(encoder, records, position, TRUNCATE)

    def _with_orders(self, transaction: TransactionInfo, encoder: TableEncoder) -> TransactionInfo:
        if not self.transaction_events:
            return transaction
        return self.transaction_events.with_orders(transaction, str(encoder.row_type.name))

    def _bad_row(self, encoder: TableEncoder, message: bytes, error: BadRow, position: ChangePosition) -> None:
        old, _, new = pgoutput.rows(message, encoder.plan.width)
        self.bad_rows.bad_row(encoder, new or old or (), error, position.transaction, position.lsn, position.ordinal)
        if (
            old and new and encoder.plan.key and key_of(encoder, old) != key_of(encoder, new)
        ):  # one of the two keys may be sound
            key = key_of(encoder, new)
            repairs = [] if key_values.NULL in key else [Job(keys=(key,), requested=True)]
            self.captures.plan_jobs(encoder.capture, *repairs, SWEEP)

    def _add(self, encoder: TableEncoder, records: list[Record], position: ChangePosition, tag: int) -> None:
        transaction, lsn, ordinal, _ = position
        size_bytes = sum(map(record_bytes, records))
        encoder.capture.counts.add(tag, 1 if records else 0, size_bytes, transaction.ts_us)
        if not self.backfills.admit(encoder, transaction, records, tag):
            return
        if self.dedup.is_possible:
            records = self.dedup.unsent(encoder.capture, records, transaction, lsn, ordinal)
            size_bytes = sum(map(record_bytes, records))
        if self.transaction_events:
            events = encoder.plan.event_count(records)
            self.transaction_events.count(str(encoder.row_type.name), events, lsn)
        self.batcher.add(records, size_bytes)


def _unreadable(encoder: TableEncoder, message: bytes, lsn: int, error: MalformedMessage) -> Fatal:
    """A value that does not fit its type is its table's fault. A message that is broken as a whole is the stream's."""
    problem = f"{encoder.capture.state.table}, at {Lsn(lsn)}: {error.problem}"
    try:
        pgoutput.rows(message, encoder.plan.width)
    except MalformedMessage:
        return Fatal(problem, error.fix)
    return TableError(problem, "carry that column `as: text`, or `exclude` it. Please report this too.")
