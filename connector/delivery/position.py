"""Tracks each change's position, and after a restart drops (dedupes) the changes that are already delivered.

PostgreSQL sends whole transactions in commit order, and starting at an LSN resends every transaction
whose commit record starts at or after it. So one LSN says which transactions are done: `confirm_lsn`.

A Kafka transaction may end inside a source transaction. After a restart, PostgreSQL sends that source
transaction again from its first row, and the rows up to the checkpoint's position are dropped. WALStart alone
cannot identify those rows: the rows of a COPY share it, and it can go backwards from one transaction to the next.
So a position is the commit LSN, the WALStart and an ordinal among the rows of that WALStart. Positions are unique,
rising, and the same in every replay, as long as every row is counted, including those that we then leave out.

A prepared transaction's rows come at its PREPARE, and only to a stream that starts at or before it. So until it
commits or rolls back, the slot is held there. A start from a held slot receives transactions below `confirm_lsn`
again, and drops them. It keeps the hold until the server has passed `confirm_lsn`, because by then the server has
sent each undecided prepared transaction again.

If we die here: nothing is lost, because this is memory only. The next start reads the last checkpoint
that Kafka committed, which covers exactly the records that Kafka committed.

Shown by tests/unit/delivery/test_position.py, tests/system/delivery/test_exactly_once.py and
tests/system/stream/test_prepared.py.
"""

from connector.errors import Gap, MalformedMessage
from connector.model.wal import EndedTransaction, Lsn, Position
from connector.state.checkpoint import Checkpoint, Cut

ALREADY_DELIVERED = -1


class PositionTracker:
    def __init__(self, start: Checkpoint) -> None:
        self._start = start
        self.epoch = start.epoch
        self.confirm_lsn = start.confirm_lsn
        self.previous_lsn = start.confirm_lsn  # the end of the last commit
        self.state_count = start.state_count
        self.sequence_floors = start.sequence_floors
        self._serial = start.serial
        self._published_lsn = start.published_lsn
        self._published_us = start.published_us
        self._position: tuple[int, int, int] | None = start.position
        self._fetched_lsns = dict(start.fetched_lsns)
        self._holds: dict[int, int] = {}  # by xid: the LSN at which a prepared transaction holds the slot
        self._start_hold = start.held_lsn
        self._cut = start.position if start.is_cut else None  # until the stream is past it
        self._cut_details = start.cut

        # Of the open transaction:
        self.in_transaction = False
        self.counts: dict[str, int] | None = None  # of its events, while transaction events keep them
        self.held_tables: tuple[str, ...] = ()  # those with changes in it, while transaction events keep them
        self._repeated = False  # all of it is delivered already
        self._skipping = False  # the next change is delivered already
        self.commit_lsn = 0
        self._commit_us = 0
        self._lsn = 0
        self._ordinal = 0
        self._message_lsn = 0
        self._before_last = 0, 0  # the LSN and ordinal of the change before the last one

    @property
    def slot_lsn(self) -> int:
        return min([self.confirm_lsn, *self._holds.values(), self._start_hold or self.confirm_lsn])

    def begin(self, commit_lsn: int, commit_us: int = 0) -> bool:
        """False if some or all of the transaction is delivered already."""
        self._repeated = self._skipping = commit_lsn < self.confirm_lsn
        if self.in_transaction or (self._repeated and not self._may_repeat(commit_lsn)):
            raise MalformedMessage(f"the transaction that commits at {Lsn(commit_lsn)} is out of order")
        self.in_transaction = True
        self.commit_lsn = commit_lsn
        self._commit_us = commit_us
        self._lsn = self._message_lsn = 0
        self.counts = None
        self.held_tables = ()
        if self._cut and not self._repeated:
            self._resume(self._cut)
            return False
        return not self._repeated

    def retime(self, commit_us: int) -> None:
        self._commit_us = commit_us

    def change(self, lsn: int) -> int:
        """Counts a change, and returns its ordinal or ALREADY_DELIVERED."""
        if lsn < self._lsn or not self.in_transaction:
            raise MalformedMessage(f"the change at {Lsn(lsn)} is out of order")
        self._before_last = self._lsn, self._ordinal
        self._ordinal = ordinal = self._ordinal + 1 if lsn == self._lsn else 0
        self._lsn = lsn
        if self._skipping:
            if (self.commit_lsn, lsn, ordinal) == self._cut:
                self._cut = None
                self._skipping = False
            return ALREADY_DELIVERED
        return ordinal

    def advance_to(self, lsn: int, ordinal: int) -> None:
        """Moves on to the last row that the fast path has counted, as `change` would. All those rows must be new."""
        self._lsn, self._ordinal = lsn, ordinal

    @property
    def is_resuming(self) -> bool:
        """Whether a transaction that is partly delivered is yet to come."""
        return self._cut is not None

    def advance_over(self, transaction: EndedTransaction) -> None:
        """Moves past a whole transaction that the fast path has counted."""
        self.begin(transaction.commit_lsn, transaction.commit_us)
        self.advance_to(transaction.lsn, transaction.ordinal)
        self.commit(transaction.end_lsn)

    def message(self, lsn: int) -> bool:
        """Whether a transactional message is new. Messages are tracked apart, so they shift no row's position."""
        if not self.in_transaction:
            raise MalformedMessage(f"the message at {Lsn(lsn)} is out of order")
        if self._repeated or lsn <= self._message_lsn:
            return False
        self._message_lsn = lsn
        return True

    def commit(self, end_lsn: int) -> None:
        if not self.in_transaction or end_lsn <= self.commit_lsn:
            raise MalformedMessage(f"the commit that ends at {Lsn(end_lsn)} is out of order")
        if self._cut and not self._repeated:
            raise self._not_resent(self._cut)
        self.in_transaction = False
        if self._repeated:
            return
        self.confirm_lsn = end_lsn
        self.previous_lsn = end_lsn
        self._cut_details = None
        if self._lsn or self._message_lsn or self.counts is not None:
            self._position = self.commit_lsn, self._lsn, self._ordinal if self._lsn else 0
            self._published_lsn = end_lsn
            self._published_us = self._commit_us

    def advance_idle(self, lsn: int) -> None:
        """Call when the server has sent every transaction that commits or is prepared below `lsn`."""
        if lsn >= self._start.confirm_lsn:
            self._start_hold = None
        if self.in_transaction:
            return
        if self._cut and lsn > self._cut.commit_lsn:
            raise self._not_resent(self._cut)
        # After a reconnect the server reads old WAL again, and reports LSNs far below ours.
        self.confirm_lsn = max(self.confirm_lsn, lsn)

    def published_alone(self, end_lsn: int) -> bool:
        """Whether a WAL record outside a transaction is new. If so, the caller must add its event at once."""
        if self.in_transaction:
            raise MalformedMessage(f"the record that ends at {Lsn(end_lsn)} is out of order")
        if end_lsn <= self.confirm_lsn:
            return False
        self.advance_idle(end_lsn)
        self._published_lsn = self.previous_lsn = end_lsn
        return True

    def hold(self, xid: int, prepare_lsn: int) -> None:
        # A transaction that was prepared before the slot decoded two-phase commits is sent late, wherever the stream
        # starts. Its PREPARE can lie behind the slot, which must not move back.
        self._holds[xid] = max(prepare_lsn, self.slot_lsn)

    def release(self, xid: int) -> bool:
        return self._holds.pop(xid, None) is not None

    def fetched(self, capture_id: str, lsn: int) -> None:
        """Notes that an event has a value read from the table as of `lsn`. A failover could undo that value."""
        self._fetched_lsns[capture_id] = max(lsn, self._fetched_lsns.get(capture_id, 0))

    def next_serial(self) -> int:
        """A number that no committed record has yet."""
        self._serial += 1
        return self._serial

    def count_read(self) -> int:
        """Counts rows that were read from a table and are merged into the stream here. Returns their ordinal."""
        self._published_lsn = max(self._published_lsn, self.confirm_lsn)
        return self.next_serial()

    def whole_transactions(self) -> Checkpoint:
        """A checkpoint that covers each transaction that has ended, and nothing more of an open one."""
        self._fetched_lsns = {id_: lsn for id_, lsn in self._fetched_lsns.items() if lsn > self._published_lsn}
        return self._start.model_copy(
            update={
                "position": Position(*self._position) if self._position else None,
                "published_lsn": self._published_lsn,
                "published_us": self._published_us,
                "confirm_lsn": self.confirm_lsn,
                "held_lsn": slot_lsn if (slot_lsn := self.slot_lsn) < self.confirm_lsn else None,
                "cut": self._cut_details,
                "fetched_lsns": dict(self._fetched_lsns),
                "sequence_floors": self.sequence_floors,
                "serial": self._serial,
                "state_count": self.state_count,
            }
        )

    def cut(self) -> Checkpoint:
        """A checkpoint that also covers the open transaction up to its last change."""
        if self.in_transaction and not self._repeated and (self._lsn or self._message_lsn):
            if not self._skipping:
                self._position = self.commit_lsn, self._lsn, self._ordinal if self._lsn else 0
            self._published_lsn = self.commit_lsn
            self._published_us = self._commit_us
            # After a restart, the cut transaction must come first. From a lower LSN, an empty transaction could come
            # before it, since the server sends those if it streams them.
            self.confirm_lsn = self.commit_lsn
            self._cut_details = Cut(message_lsn=self._message_lsn, counts=self.counts, held_tables=self.held_tables)
        return self.whole_transactions()

    def cut_before_last(self) -> Checkpoint:
        """As `cut`, without the last change, which is counted and has no records yet."""
        last = self._lsn, self._ordinal
        self._lsn, self._ordinal = self._before_last
        checkpoint = self.cut()
        self._lsn, self._ordinal = last
        return checkpoint

    def _may_repeat(self, commit_lsn: int) -> bool:
        return self._start.slot_lsn <= commit_lsn < self._start.confirm_lsn

    def _resume(self, cut: Position) -> None:
        if self.commit_lsn != cut.commit_lsn:
            raise self._not_resent(cut)
        if details := self._cut_details:
            self._message_lsn = details.message_lsn
            self.counts = None if details.counts is None else dict(details.counts)
            self.held_tables = details.held_tables
        self._skipping = bool(cut.lsn)
        self._cut = cut if self._skipping else None

    @staticmethod
    def _not_resent(cut: Position) -> Gap:
        return Gap(
            f"The transaction that commits at {Lsn(cut.commit_lsn)} is partly delivered, and PostgreSQL did "
            "not send it again as it was."
        )
