"""Places in the WAL, transactions, and which of them a snapshot sees."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, Self

LSN_END = 2**63 - 1  # no server gets this far, so an LSN fits a long

KeysByXid = dict[int, list[bytes]]  # the Kafka keys that transactions changed


class Lsn(int):
    """A place in the WAL, written as PostgreSQL writes it. Hot paths carry plain integers."""

    @classmethod
    def parse(cls, text: str) -> Self:
        halves = re.fullmatch(r"([0-9a-fA-F]{1,8})/([0-9a-fA-F]{1,8})", text)
        if not halves:
            raise ValueError(f"{text!r} is not an LSN")
        return cls(int(halves[1], 16) << 32 | int(halves[2], 16))

    def __str__(self) -> str:
        return f"{self >> 32:X}/{self & 0xFFFFFFFF:X}"


class Position(NamedTuple):
    """A change's place within an epoch. `lsn` is WALStart, and `ordinal` counts the rows that share it."""

    commit_lsn: int
    lsn: int
    ordinal: int


class TransactionInfo(NamedTuple):
    """What all events of one source transaction share."""

    xid: int | None
    ts_us: int
    epoch: int
    commit_lsn: int
    # Only Debezium's format has these:
    previous_lsn: int = 0  # the end of the commit before
    origin: tuple[str, int] | None = None  # of a replicated transaction: its name, and the commit's LSN there
    orders: tuple[int, int] | None = None  # the transaction's events so far: of all tables, and of this one


class EndedTransaction(NamedTuple):
    commit_lsn: int
    commit_us: int
    lsn: int  # of its last row; 0 if it had none
    ordinal: int
    end_lsn: int


class Wal(NamedTuple):
    insert_lsn: int
    flush_lsn: int
    page_bytes: int
    segment_bytes: int

    def reachable(self, lsn: int) -> int:
        """Moves an insert LSN just past a page header back to the page's start, where an idle server's stream ends."""
        past_a_header = lsn % self.segment_bytes == 40 or lsn % self.page_bytes == 24
        return lsn - lsn % self.page_bytes if past_a_header else lsn


def xid_precedes(xid: int, other: int) -> bool:
    """Whether a transaction got its id before another. Ids wrap around, so only their low 32 bits count."""
    return 0 < (other - xid) % 2**32 < 2**31


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Which transactions a read saw. All of them have committed by `high_lsn`."""

    xmax: int
    running: frozenset[int]
    high_lsn: int

    def sees(self, xid: int) -> bool:
        """Whether the snapshot sees a committed transaction. `xid` is the stream's 32-bit id."""
        full_xid = self.xmax - (self.xmax - xid) % 2**32
        return xid_precedes(xid, self.xmax) and full_xid not in self.running

    def unseen(self, xids: Collection[int]) -> list[int]:
        """Those that `sees` denies. It runs no Python for each of the others."""
        ordered = sorted(xids)
        unseen = [xid % 2**32 for xid in self.running if xid % 2**32 in xids]
        for first in (self.xmax % 2**32, self.xmax % 2**32 - 2**32):
            unseen += ordered[bisect_left(ordered, first) : bisect_right(ordered, first + 2**31)]
        return unseen

    @property
    def progress(self) -> tuple[int, int]:
        """Orders one server's snapshots by time: a later one sees all that an earlier one does."""
        return self.xmax, -len(self.running)

    def sees_however_old(self, xid: int) -> bool:
        """For a fresh snapshot. A held change can be so old that its id seems to lie far in the future."""
        return self.sees(xid) or 2**30 < (xid - self.xmax) % 2**32 <= 2**31
