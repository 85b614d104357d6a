"""Sends the changes of held and paused tables to the held topic, in place of their events.

Excluded values are removed first, and masked ones hashed. The records go through the batcher like any events, so they
commit with the checkpoint that passes their changes, and the slot may then pass those too.

If we die here: what was not committed comes again from PostgreSQL, and is held or published as the stored phase says.

Shown by tests/system/tables/test_holds.py and tests/simulation.
"""

from collections import deque
from typing import NamedTuple

from connector import pgoutput
from connector.config import Settings
from connector.delivery.batcher import Batcher
from connector.errors import Fatal, TableBusy, TableError, TableLocked
from connector.events.pg_text import masked
from connector.pgoutput import Row
from connector.state import held_records
from connector.state.held_records import HeldChanges
from connector.state.holds import HeldRelation
from connector.stream.changes import ChangePosition
from connector.stream.transaction_events import TransactionEvents
from connector.tables.captures import Capture
from connector.tables.encoders import EncoderCache
from connector.tables.holds import Holds

RECENT_BYTES_MAX = 4 << 20
ENTRY_OVERHEAD_BYTES = 400  # what Python adds to a recent entry in memory


class RecentChanges(NamedTuple):
    hold_id: str
    relation: HeldRelation
    changes: HeldChanges
    size_bytes: int


class HoldWriter:
    def __init__(
        self,
        settings: Settings,
        holds: Holds,
        encoders: EncoderCache,
        batcher: Batcher,
        transaction_events: TransactionEvents | None,
        piece_bytes: int,
    ) -> None:
        self._holds = holds
        self._encoders = encoders
        self._batcher = batcher
        self._transaction_events = transaction_events
        self._piece_bytes = piece_bytes
        self._bytes_max = settings.max_held_bytes
        self._secret = settings.mask_secret.get_secret_value().encode() if settings.mask_secret else b""
        # Without its last changes from memory, a replay or a move could never catch up with a busy table.
        self.recent: deque[RecentChanges] = deque()
        self._recent_bytes = 0

    def held_capture(self, oid: int) -> Capture | None:
        capture = self._encoders.capture(oid)
        return capture if capture and capture.state.hold else None

    def hold(self, oid: int, error: TableError) -> None:
        capture = self._encoders.capture(oid)
        assert capture
        self._holds.hold(capture, error)
        self._encoders.forget_held_tables()

    def hold_if_locked_for_long(self, oid: int, busy: TableBusy, position: ChangePosition) -> bool:
        capture = self._encoders.capture(oid)
        if not (capture and isinstance(busy, TableLocked)):
            return False
        change = position.transaction.commit_lsn, position.lsn, position.ordinal
        if is_held := self._holds.hold_if_locked_for_long(capture, busy, change):
            self._encoders.forget_held_tables()
        return is_held

    def add_rows(
        self, capture: Capture, relation: HeldRelation, messages: list[bytes], position: ChangePosition
    ) -> None:
        """`position` is that of the first message."""
        if any(column.values != "plain" for column in relation.columns):
            messages = [self._without_hidden_values(relation, message) for message in messages]
        self._add(capture, relation, messages, position)

    def add_truncate(self, capture: Capture, relation: HeldRelation, position: ChangePosition) -> None:
        self._add(capture, relation, [pgoutput.as_truncate(position.lsn, relation.row_type.oid)], position)

    def _add(self, capture: Capture, relation: HeldRelation, messages: list[bytes], position: ChangePosition) -> None:
        topic = self._holds.topic
        queue = self._holds.queue(capture)
        size_bytes = sum(map(len, messages))
        if topic.size_bytes + size_bytes > self._bytes_max and self._holds.is_settled:
            raise self._full()
        if self._transaction_events:
            self._transaction_events.count_held(str(relation.row_type.name), position.lsn)
        changes = HeldChanges(queue.held, position.transaction, position.ordinal, messages)
        topic.appending(queue, len(messages), size_bytes, position.transaction.ts_us)
        records = []
        if queue.last_relation is not relation and queue.last_relation != relation:
            records = held_records.records(topic.name, queue.id, relation, self._piece_bytes)
        queue.last_relation = relation
        self._batcher.add(records + held_records.records(topic.name, queue.id, changes, self._piece_bytes))
        if capture.state.phase == "replaying" or queue.is_being_moved:
            self._remember(RecentChanges(queue.id, relation, changes, size_bytes + ENTRY_OVERHEAD_BYTES))

    def _remember(self, recent: RecentChanges) -> None:
        self.recent.append(recent)
        self._recent_bytes += recent.size_bytes
        while self._recent_bytes > RECENT_BYTES_MAX:
            self._recent_bytes -= self.recent.popleft().size_bytes

    def _without_hidden_values(self, relation: HeldRelation, message: bytes) -> bytes:
        def scrubbed(row: Row) -> Row:
            values = list(row)
            for at, column in enumerate(relation.columns):
                value = values[at]
                if column.values == "removed":
                    values[at] = None
                elif column.values == "hashed" and isinstance(value, bytes):
                    values[at] = masked(self._secret, value).encode()
            return values

        old, whole, new = pgoutput.rows(message, len(relation.columns))
        return pgoutput.with_rows(message, old and scrubbed(old), new and scrubbed(new), whole=whole)

    def _full(self) -> Fatal:
        capture, queue = max(self._holds.tables(), key=lambda each: each[1].size_bytes)
        return Fatal(
            f"The held changes in {self._holds.topic.name} would pass `max_held_bytes`, which is {self._bytes_max:,}. "
            f"{capture.state.table} has the most, with {queue.size_bytes:,} bytes.",
            "raise `max_held_bytes`, or end that hold: by its own fix, by `walferry resume`, or by `walferry discard`. "
            "Then start again.",
        )
