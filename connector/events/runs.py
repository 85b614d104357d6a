"""What a stream encoder is given, and what it gives back.

A run is a stretch of the stream's messages that one call encodes: rows of any tables, and whole transactions.
"""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from connector.model.records import Record, RecordsByXid
from connector.model.wal import EndedTransaction, KeysByXid, Snapshot, TransactionInfo


class Batch(Protocol):
    """delivery/batcher.py"""

    records: list[Record]

    @property
    def records_max(self) -> int: ...

    @property
    def room_bytes(self) -> int: ...


class Admission(NamedTuple):
    """Which streamed changes of a table need not wait for its backfill. The first that must wait ends a run."""

    tags: bytes  # pgoutput's, of those that pass
    snapshot: Snapshot | None = None  # if there is one, they pass only if it sees their transaction
    all_wait: bool = False  # an earlier change waits already

    def passes(self, tag: int, xid: int) -> bool:
        return tag in self.tags and (not self.snapshot or self.snapshot.sees(xid))


ALL_PASS = Admission(b"IUDT")
ALL_WAIT = Admission(b"", all_wait=True)


@dataclass
class WaitingRows:
    """The changes of one table that wait for its backfill."""

    encoder: Any  # of the last one
    records: RecordsByXid
    keys: KeysByXid
    are_inserts: bool


class Observer(Protocol):
    """backfill/scheduler.py"""

    @property
    def tasks(self) -> Container[str]:
        """The destinations whose keys it must be shown."""

    def admission(self, destination: str) -> Admission: ...


# The TOAST values that a message lacks, if they are fetched already. It gets the encoder, the xid and the message.
FetchedValues = Callable[[Any, int, bytes], dict[int, bytes | None] | None]


class RunStart(NamedTuple):
    """With a `transaction`, a run takes only rows of that one. Without, it starts at a Begin."""

    transaction: TransactionInfo | None
    lsn: int = 0  # of the first row, which is counted already
    ordinal: int = 0
    counts: dict[str, int] | None = None  # of the transaction's events, if they are kept. The run adds to them.
    confirm_lsn: int = 0
    previous_lsn: int = 0


class Run(NamedTuple):
    stop: int  # the index of the first message that it did not take
    size_bytes: int  # of the records that it added
    observed: list[tuple[Any, KeysByXid]]  # each with its table's encoder
    waiting: list[WaitingRows]  # these records are not in the batch
    ended: list[EndedTransaction]  # the last transaction that had rows, and then the last if it had none
    begin_at: int  # the index of the last Begin that it took, or -1
    # Of the transaction that is still open, if one is:
    is_open: bool
    lsn: int  # of its last row
    ordinal: int
    counts: dict[str, int] | None
    open_records: int
    open_bytes: int


# By OID. The values are the TableEncoders of tables/encoder_factory.py.
Encoders = Mapping[int, Any]
