"""Collects records, and decides where one Kafka transaction ends and the next begins.

A checkpoint leaves here in the same parcel as the last of the records that it covers, and parcels are
written in order. So whatever Kafka commits, the checkpoint and the records agree.

Records of transactions that have ended come first, and those of the open one after them. The first
kind can be committed at any time. The second is committed only if that transaction is too large or too
slow for one Kafka transaction; to bound memory, it may be sent ahead uncommitted, and then nothing
commits until it ends or is cut. Room is made between messages, so the records of one are never apart.

If we die here: what was not committed is aborted by the next start, and sent again by PostgreSQL.

Shown by tests/unit/delivery/test_batcher.py.
"""

from collections.abc import Callable, Sequence

from connector.delivery.position import PositionTracker
from connector.model.records import Record, RecordBatch, record_bytes
from connector.state.checkpoint import Checkpoint
from connector.state.topics import InternalTopics

BATCH_BYTES_MAX = 4 << 20
RECORD_OVERHEAD_BYTES = 150  # what Python and librdkafka add to a record in memory
IDLE_CHECKPOINT_INTERVAL_S = 10.0


class Batcher:
    def __init__(
        self,
        tracker: PositionTracker,
        topics: InternalTopics,
        send: Callable[[RecordBatch], None],
        *,
        records_max: int,
        open_s_max: float,
    ) -> None:
        self._tracker = tracker
        self._topics = topics
        self._send = send
        self._records_max = records_max
        self._open_s_max = open_s_max
        self.records: list[Record] = []  # the same list for good: transcoders append to it
        self.full = False
        self._bytes = 0
        self._whole_count = self._whole_bytes = 0
        self._ahead_count = 0  # records in the Kafka transaction that is open
        self._ahead_since = 0.0
        self._checkpointed_lsns = tracker.confirm_lsn, tracker.slot_lsn
        self.last_records: Callable[[], list[Record]] = list  # of each Kafka transaction
        self.checkpointed_at = float("-inf")
        self.commits = 0

    def grew(self, size_bytes: int) -> None:
        """Accounts for the records that one message appended."""
        self._bytes += size_bytes
        count = len(self.records)
        self.full = (
            self._bytes + count * RECORD_OVERHEAD_BYTES >= BATCH_BYTES_MAX
            or self._ahead_count + count >= self._records_max
        )

    @property
    def records_max(self) -> int:
        """With so many in `records`, the Kafka transaction is full."""
        return self._records_max - self._ahead_count

    def add(self, records: Sequence[Record], size_bytes: int | None = None) -> None:
        """Adds records from outside the stream, to commit with it as far as it has come."""
        self.records.extend(records)
        self.grew(sum(map(record_bytes, records)) if size_bytes is None else size_bytes)
        if not self._tracker.in_transaction:
            self._whole_count, self._whole_bytes = len(self.records), self._bytes

    def end_transaction(self, now: float) -> None:
        self._whole_count, self._whole_bytes = len(self.records), self._bytes
        if self._ahead_count:
            self.commit(now)

    @property
    def has_whole_transactions(self) -> bool:
        return self._whole_count > 0

    def make_room(self, now: float) -> None:
        """Call when `full`, before the next change is counted."""
        if self._whole_count:
            self.commit(now)
        if self._ahead_count + len(self.records) >= self._records_max:
            self._cut(now)
        elif self.full:
            if not self._ahead_count:
                self._ahead_since = now
            self._ahead_count += len(self.records)
            self._send(RecordBatch(*self._take(len(self.records), self._bytes)))

    def commit(self, now: float) -> None:
        """Commits the transactions that have ended."""
        if not (self._ahead_count and self._tracker.in_transaction):
            self._end(self._whole_count, self._whole_bytes, self._tracker.whole_transactions, now)

    def tick(self, now: float) -> None:
        """Cuts a transaction that Kafka would time out, and checkpoints an idle advance."""
        advanced = (self._tracker.confirm_lsn, self._tracker.slot_lsn) != self._checkpointed_lsns
        if self._ahead_count:
            if now - self._ahead_since >= self._open_s_max:
                self._cut(now)
        elif advanced and now - self.checkpointed_at >= IDLE_CHECKPOINT_INTERVAL_S:
            self.commit(now)

    def end_open_transaction(self, now: float) -> None:
        """While the last counted change waits. Consumers of every topic would wait as long as Kafka's stays open."""
        if self._ahead_count:
            self._end(len(self.records), self._bytes, self._tracker.cut_before_last, now)

    def _cut(self, now: float) -> None:
        self._end(len(self.records), self._bytes, self._tracker.cut, now)

    def _end(self, count: int, size_bytes: int, make_checkpoint: Callable[[], Checkpoint], now: float) -> None:
        last = self.last_records()
        checkpoint = make_checkpoint()
        self._ahead_count = 0
        self.commits += 1
        self._checkpointed_lsns, self.checkpointed_at = (checkpoint.confirm_lsn, checkpoint.slot_lsn), now
        records, size_bytes = self._take(count, size_bytes)
        records += last
        record = checkpoint.record(self._topics)
        self._send(RecordBatch(records, size_bytes, record, checkpoint.slot_lsn, checkpoint.confirm_lsn))

    def _take(self, count: int, size_bytes: int) -> tuple[list[Record], int]:
        records = self.records[:count]
        del self.records[:count]
        self._whole_count = self._whole_bytes = 0
        self.grew(-size_bytes)
        return records, size_bytes + count * RECORD_OVERHEAD_BYTES
