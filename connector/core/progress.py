"""Gives each change its position, and knows how far the stream is delivered.

PostgreSQL sends whole transactions in commit order, and starting at an LSN resends every transaction
whose commit record starts at or after it. So one LSN says which transactions are done: `confirm_lsn`.

A Kafka transaction may end inside a source transaction. That one is sent again from its first row, and
the rows up to the checkpoint's position are dropped. WALStart alone cannot say which those are: the
rows of a COPY share it, and it runs backwards from one transaction to the next. The commit LSN, the
WALStart and an ordinal among the rows of that WALStart together are unique, rising, and the same in
every replay, as long as every row is counted, also those that we then leave out.

If we die here: nothing is lost, because this is memory only. The next start reads the last checkpoint
that Kafka committed, which covers exactly the records that Kafka committed.

Shown by tests/unit/test_progress.py and tests/system/test_exactly_once.py.
"""

from connector.errors import Gap, MalformedMessage
from connector.model import Lsn, Position
from connector.state import Checkpoint

ALREADY_DELIVERED = -1


class Progress:
    def __init__(self, start: Checkpoint) -> None:
        self._start = start
        self.epoch = start.epoch
        self.confirm_lsn = start.confirm_lsn
        self.state_count = start.state_count
        self._serial = start.serial
        self.in_transaction = False
        self._published_lsn = start.published_lsn
        self._position: tuple[int, int, int] | None = start.position
        self._cut = start.position if start.position and start.position.commit_lsn >= start.confirm_lsn else None
        self._commit_lsn = self._lsn = self._ordinal = 0

    def begin(self, commit_lsn: int) -> None:
        if self.in_transaction or commit_lsn < self.confirm_lsn:
            raise MalformedMessage(f"the transaction that commits at {Lsn(commit_lsn)} is out of order")
        if self._cut and commit_lsn != self._cut.commit_lsn:
            raise self._not_resent(self._cut)
        self.in_transaction = True
        self._commit_lsn, self._lsn = commit_lsn, 0

    def change(self, lsn: int) -> int:
        """Counts a change, and returns its ordinal or ALREADY_DELIVERED."""
        if lsn < self._lsn or not self.in_transaction:
            raise MalformedMessage(f"the change at {Lsn(lsn)} is out of order")
        self._ordinal = ordinal = self._ordinal + 1 if lsn == self._lsn else 0
        self._lsn = lsn
        if self._cut:
            if (lsn, ordinal) == self._cut[1:]:
                self._cut = None
            return ALREADY_DELIVERED
        return ordinal

    def commit(self, end_lsn: int) -> None:
        if not self.in_transaction or end_lsn <= self._commit_lsn:
            raise MalformedMessage(f"the commit that ends at {Lsn(end_lsn)} is out of order")
        if self._cut:
            raise self._not_resent(self._cut)
        self.in_transaction = False
        self.confirm_lsn = end_lsn
        if self._lsn:
            self._position = self._commit_lsn, self._lsn, self._ordinal
            self._published_lsn = end_lsn

    def passed(self, lsn: int) -> None:
        """The server has sent every transaction that commits below `lsn`."""
        if self.in_transaction:
            return
        if self._cut and lsn > self._cut.commit_lsn:
            raise self._not_resent(self._cut)
        # After a reconnect the server reports where it reads old WAL again, far behind us.
        self.confirm_lsn = max(self.confirm_lsn, lsn)

    def next_serial(self) -> int:
        """A number that no committed record has yet."""
        self._serial += 1
        return self._serial

    def join(self) -> int:
        """Counts rows that were read from a table and join the stream where it stands. Returns their ordinal."""
        self._published_lsn = max(self._published_lsn, self.confirm_lsn)
        return self.next_serial()

    def whole_transactions(self) -> Checkpoint:
        """Covers each transaction that has ended, and nothing more of an open one."""
        return self._start.model_copy(
            update={
                "position": Position(*self._position) if self._position else None,
                "published_lsn": self._published_lsn,
                "confirm_lsn": self.confirm_lsn,
                "serial": self._serial,
                "state_count": self.state_count,
            }
        )

    def cut(self) -> Checkpoint:
        """Also covers the open transaction up to its last change."""
        if self.in_transaction and self._lsn and not self._cut:
            self._position = self._commit_lsn, self._lsn, self._ordinal
            self._published_lsn = self._commit_lsn
        return self.whole_transactions()

    @staticmethod
    def _not_resent(cut: Position) -> Gap:
        return Gap(
            f"The transaction that commits at {Lsn(cut.commit_lsn)} is partly delivered, and PostgreSQL did "
            "not send it again as it was."
        )
