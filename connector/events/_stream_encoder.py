"""The reference stream encoder. It is the specification of _native/stream_encoder.pxi.

It takes only what is ordinary, and stops before any other message, which the dispatcher then handles or refuses. So
it raises nothing about the stream. It counts rows as delivery/position.py does, and makes transaction events as
stream/transaction_events.py does.

Shown by tests/unit/stream/test_fast_path.py.
"""

from collections.abc import Container
from typing import Any

from connector import pgoutput
from connector.errors import BadRow, MalformedMessage
from connector.events._reference import NEEDS_TOAST
from connector.events.metadata import MetadataEncoder, transaction_fields
from connector.events.runs import ALL_PASS, Batch, Encoders, FetchedValues, Observer, Run, RunStart, WaitingRows
from connector.model.records import Record, record_bytes
from connector.model.wal import LSN_END, EndedTransaction, KeysByXid, TransactionInfo

TIME_END_US = 2**53  # in nanoseconds, a later time would not fit a long


class StreamEncoder:
    def __init__(
        self,
        batch: Batch,
        observer: Observer,
        fetched: FetchedValues,
        events: MetadataEncoder | None,
        epoch: int,
        row_bytes_max: int,
    ) -> None:
        """`events` is for the transaction events, if they are on."""
        self._batch = batch
        self._observer = observer
        self._fetched = fetched
        self._events = events
        self._epoch = epoch
        self._row_bytes_max = row_bytes_max

    def run(
        self,
        messages: list[bytes],
        at: int,
        start: RunStart,
        encoders: Encoders,
        uncaptured: Container[int],
        until_lsn: int,
        now_ms: int,
    ) -> Run:
        """Adds records to the batch, and counts them for their tables. Rows of `uncaptured` tables give none."""
        self._transaction, self._lsn, self._ordinal, self._counts, self._confirm_lsn, self._previous_lsn = start
        self._ordinal -= 1
        self._size_bytes = self._waiting_bytes = self._open_records = self._open_bytes = 0
        self._observed: dict[int, tuple[Any, KeysByXid]] = {}
        self._waiting: dict[str, WaitingRows] = {}
        self._ended: list[EndedTransaction] = []
        first, begin_at = at, -1
        room_bytes = self._batch.room_bytes
        while at < len(messages):
            message = messages[at]
            tag = pgoutput.tag(message)
            has_no_room = self._size_bytes + self._waiting_bytes >= room_bytes
            is_full = has_no_room or len(self._batch.records) >= self._batch.records_max
            if not self._transaction:
                if not (tag == pgoutput.BEGIN and self._begin(message, until_lsn)):
                    break
                begin_at = at
            elif tag == pgoutput.COMMIT:
                if begin_at < 0 or not self._commit(message, self._transaction):
                    break
            elif (is_full and at > first) or not self._row(message, self._transaction, encoders, uncaptured, now_ms):
                break
            at += 1
        observed, waiting = list(self._observed.values()), list(self._waiting.values())
        so_far = at, self._size_bytes, observed, waiting, self._ended, begin_at
        if not self._transaction:
            return Run(*so_far, False, 0, 0, None, 0, 0)
        return Run(*so_far, True, self._lsn, self._ordinal, self._counts, self._open_records, self._open_bytes)

    def _begin(self, message: bytes, until_lsn: int) -> bool:
        try:
            _, commit_lsn, commit_us, xid = pgoutput.begin(message)
        except MalformedMessage:
            return False
        if not (self._confirm_lsn <= commit_lsn < until_lsn and 0 <= commit_us < TIME_END_US):
            return False
        self._transaction = TransactionInfo(xid, commit_us, self._epoch, commit_lsn, self._previous_lsn)
        self._lsn = self._ordinal = 0
        self._counts = None
        return True

    def _commit(self, message: bytes, transaction: TransactionInfo) -> bool:
        try:
            end_lsn = pgoutput.commit_end_lsn(message)
        except MalformedMessage:
            return False
        if not transaction.commit_lsn < end_lsn <= LSN_END:
            return False
        if self._counts is not None:
            self._add_event("END", transaction, end_lsn)
        ended = EndedTransaction(transaction.commit_lsn, transaction.ts_us, self._lsn, self._ordinal, end_lsn)
        self._ended = [ended] if ended.lsn else [*(each for each in self._ended if each.lsn), ended]
        self._confirm_lsn = self._previous_lsn = end_lsn
        self._transaction = None
        self._open_records = self._open_bytes = 0
        return True

    def _row(
        self, message: bytes, transaction: TransactionInfo, encoders: Encoders, uncaptured: Container[int], now_ms: int
    ) -> bool:
        if not pgoutput.is_row(message):
            return False
        lsn, oid = pgoutput.ROW_HEAD.unpack_from(message)
        if lsn < max(self._lsn, 1):
            return False
        ordinal = self._ordinal + 1 if lsn == self._lsn else 0
        if oid in encoders:
            if not self._encode(message, transaction, oid, encoders[oid], lsn, ordinal, now_ms):
                return False
        elif oid not in uncaptured:
            return False
        self._lsn, self._ordinal = lsn, ordinal
        return True

    def _encode(
        self, message: bytes, transaction: TransactionInfo, oid: int, encoder: Any, lsn: int, ordinal: int, now_ms: int
    ) -> bool:
        tag = message[pgoutput.TAG_AT]
        is_observed = encoder.destination in self._observer.tasks
        admission = self._observer.admission(encoder.destination) if is_observed else ALL_PASS
        xid = transaction.xid or 0
        if len(message) > self._row_bytes_max or not (admission.all_wait or admission.passes(tag, xid)):
            return False
        table = str(encoder.plan.table)
        if self._events:
            counts = self._counts or {}
            transaction = transaction._replace(orders=(sum(counts.values()), counts.get(table, 0)))
        records: list[Record] = []
        try:
            size_bytes = encoder.transcoder.change(message, transaction, lsn, ordinal, now_ms, records)
            if size_bytes == NEEDS_TOAST and (values := self._fetched(encoder, xid, message)) is not None:
                size_bytes = encoder.transcoder.change(message, transaction, lsn, ordinal, now_ms, records, values)
        except (BadRow, MalformedMessage):
            return False
        if not 0 <= size_bytes <= self._row_bytes_max:
            return False
        if not records:  # an operation that is skipped
            return True
        encoder.capture.counts.add(tag, 1, size_bytes, transaction.ts_us)
        keys = encoder.transcoder.row_keys(records)
        if admission.all_wait:
            waiting = self._waiting.setdefault(encoder.destination, WaitingRows(encoder, {}, {}, are_inserts=True))
            waiting.encoder = encoder
            waiting.records.setdefault(xid, []).extend(records)
            waiting.keys.setdefault(xid, []).extend(keys)
            waiting.are_inserts &= tag == pgoutput.INSERT
            self._waiting_bytes += size_bytes
            return True
        if self._events:
            if self._counts is None:
                self._add_event("BEGIN", transaction, lsn)
                self._counts = {}
            self._counts[table] = self._counts.get(table, 0) + encoder.plan.event_count(records)
        if is_observed:
            _, keys_by_xid = self._observed.setdefault(oid, (encoder, {}))
            keys_by_xid.setdefault(xid, []).extend(keys)
        self._add(records)
        return True

    def _add_event(self, status: str, transaction: TransactionInfo, lsn: int) -> None:
        assert self._events
        self._add([self._events.record(**transaction_fields(status, transaction, lsn, self._counts))])

    def _add(self, records: list[Record]) -> None:
        size_bytes = sum(map(record_bytes, records))
        self._batch.records += records
        self._size_bytes += size_bytes
        self._open_bytes += size_bytes
        self._open_records += len(records)
