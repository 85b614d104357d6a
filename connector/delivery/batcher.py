"""Collects records, and decides where one Kafka transaction ends and the next begins. The pipeline carries that out.

A checkpoint leaves here in the same batch as the last of the records that it covers, and batches are written in
order. So whatever Kafka commits, the checkpoint and the records agree.

Records of source transactions that have ended come first, and can be committed at any time. Those of the open one
come after them, and are committed only if it is too large or too slow for one Kafka transaction: then it is cut. To
bound memory, they may be sent ahead uncommitted, and then nothing commits until that transaction ends or is cut.
Room is made only between messages, so the records of one message are never apart.

If we die here: what was not committed is aborted by the next start, and sent again by PostgreSQL.

Shown by tests/unit/delivery/test_batcher.py.
"""

from collections.abc import Sequence
from enum import Enum, auto

from connector.delivery.position import PositionTracker
from connector.model.records import Record, RecordBatch, record_bytes
from connector.state.snapshots import LatestValues
from connector.state.topics import InternalTopics

BATCH_BYTES = 1 << 20  # small, so that its records are still in the processor's cache when the writer takes them
BATCH_BYTES_MAX = 4 << 20  # for one source transaction, which is sent ahead if it is larger
RECORD_OVERHEAD_BYTES = 150  # what Python and librdkafka add to a record in memory
IDLE_CHECKPOINT_INTERVAL_S = 10.0


class Flush(Enum):
    """Which records leave, and with which checkpoint."""

    COMMIT = auto()  # those of the source transactions that have ended
    CUT = auto()  # all, with a checkpoint inside the open source transaction
    CUT_BEFORE_LAST = auto()  # the same, while the last change is counted and has no records yet
    SEND_AHEAD = auto()  # all, with no checkpoint: the Kafka transaction stays open


class Batcher:
    def __init__(
        self, tracker: PositionTracker, topics: InternalTopics, *, records_max: int, open_s_max: float
    ) -> None:
        self._tracker = tracker
        self._topics = topics
        self._records_max = records_max
        self._open_s_max = open_s_max
        self.records: list[Record] = []  # always the same list, since the fast path appends to it
        self._bytes = 0
        # The first so many of those records belong to transactions that have ended.
        self._whole_count = 0
        self._whole_bytes = 0
        self._ahead_count = 0  # of the records that were sent ahead
        self._ahead_since = 0.0
        self._checkpointed_lsns = tracker.confirm_lsn, tracker.slot_lsn
        self.checkpointed_at = float("-inf")
        self.commits = 0
        self.commit_is_due = False
        self.compacted: dict[str, LatestValues] = {}  # the topics that get snapshots

    @property
    def records_max(self) -> int:
        """With so many in `records`, the Kafka transaction is full."""
        return self._records_max - self._ahead_count

    @property
    def room_bytes(self) -> int:
        used_bytes = self._bytes + len(self.records) * RECORD_OVERHEAD_BYTES
        is_one_large_transaction = used_bytes >= BATCH_BYTES and not self._whole_count
        return (BATCH_BYTES_MAX if is_one_large_transaction else BATCH_BYTES) - used_bytes

    @property
    def full(self) -> bool:
        return self.room_bytes <= 0 or len(self.records) >= self.records_max

    @property
    def has_whole_transactions(self) -> bool:
        return self._whole_count > 0

    @property
    def has_sent_ahead(self) -> bool:
        return self._ahead_count > 0

    @property
    def can_commit(self) -> bool:
        """Not while part of the open source transaction is in the open Kafka transaction."""
        return not (self._ahead_count and self._tracker.in_transaction)

    def grew(self, size_bytes: int) -> None:
        """Accounts for the records that the fast path has appended."""
        self._bytes += size_bytes

    def add(self, records: Sequence[Record], size_bytes: int | None = None) -> None:
        """They commit with the open source transaction, or else with those that have ended."""
        self.records.extend(records)
        self.grew(sum(map(record_bytes, records)) if size_bytes is None else size_bytes)
        if not self._tracker.in_transaction:
            self._whole_count = len(self.records)
            self._whole_bytes = self._bytes

    def end_transaction(self, later_records: int = 0, later_bytes: int = 0) -> None:
        """The later records are the next one's. If part of it was sent ahead, a commit is due before that begins."""
        self._whole_count = len(self.records) - later_records
        self._whole_bytes = self._bytes - later_bytes
        if self._ahead_count:
            self.commit_is_due = True

    def request_commit(self) -> int:
        """Call between source transactions. Returns the number of the commit that will cover all records so far."""
        self.commit_is_due = True
        return self.commits + 1

    def flush_for_room(self) -> Flush | None:
        """Ask before a change is counted, and again after each flush."""
        if not self.full:
            return None
        if self._whole_count:
            return Flush.COMMIT
        return Flush.CUT if len(self.records) >= self.records_max else Flush.SEND_AHEAD

    def flush_for_time(self, now: float) -> Flush | None:
        """Cuts a transaction that Kafka would time out, and checkpoints an idle advance."""
        if self._ahead_count:
            return Flush.CUT if now - self._ahead_since >= self._open_s_max else None
        has_advanced = (self._tracker.confirm_lsn, self._tracker.slot_lsn) != self._checkpointed_lsns
        return Flush.COMMIT if has_advanced and now - self.checkpointed_at >= IDLE_CHECKPOINT_INTERVAL_S else None

    def take(self, flush: Flush, now: float, last_records: Sequence[Record] = ()) -> RecordBatch:
        """The batch for the writer. `last_records` go in just before its checkpoint."""
        if flush is Flush.SEND_AHEAD:
            if not self._ahead_count:
                self._ahead_since = now
            self._ahead_count += len(self.records)
            return RecordBatch(*self._take(len(self.records), self._bytes))
        if flush is Flush.COMMIT:
            if not self.can_commit:
                raise RuntimeError("this commit would include records that its checkpoint does not cover")
            checkpoint = self._tracker.whole_transactions()
            count, size_bytes = self._whole_count, self._whole_bytes
        else:
            checkpoint = self._tracker.cut() if flush is Flush.CUT else self._tracker.cut_before_last()
            count, size_bytes = len(self.records), self._bytes
        self._ahead_count = 0
        self.commits += 1
        self.commit_is_due = False
        self._checkpointed_lsns = checkpoint.confirm_lsn, checkpoint.slot_lsn
        self.checkpointed_at = now
        records, size_bytes = self._take(count, size_bytes)
        self._note_compacted(last_records)
        records += last_records
        records += (each for topic, latest in self.compacted.items() for each in latest.take_snapshot(topic))
        record = checkpoint.record(self._topics)
        return RecordBatch(records, size_bytes, record, checkpoint.slot_lsn, checkpoint.confirm_lsn)

    def _note_compacted(self, records: Sequence[Record]) -> None:
        """Only here is their order that of the topic, and does it have none that the next checkpoint lacks."""
        compacted = self.compacted
        for topic, value, key, *_ in [record for record in records if record[0] in compacted]:
            compacted[topic].update([(key, value)])

    def _take(self, count: int, size_bytes: int) -> tuple[list[Record], int]:
        records = self.records[:count]
        del self.records[:count]
        self._note_compacted(records)
        self._whole_count = 0
        self._whole_bytes = 0
        self.grew(-size_bytes)
        return records, size_bytes + count * RECORD_OVERHEAD_BYTES
