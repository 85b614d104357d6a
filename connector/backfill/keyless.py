"""The backfill of a table without a key: a `t` event, and then all rows of one snapshot.

The `t` joins the stream after the changes that the snapshot saw, and before all others. An update or a delete names
its row by value, so it waits in a file while the topic lacks rows, and later changes wait behind it. Inserts wait only
between the snapshot and its `t`. Of those that waited, the ones that the snapshot saw are in its rows, and are dropped.

If we die here: the job still stands, and begins again with a `t` and a snapshot that has all that waited. From the
first change that waits, or the `t`, the job can no longer be called off. If it ends all the same, as when the table is
dropped, the scheduler sends what waited.

Shown by tests/system/backfill/test_keyed.py and tests/system/backfill/test_keyless.py.
"""

from functools import partial

from connector import ports
from connector.backfill.long_read import FullScanTask
from connector.backfill.task import Site, TransactionBarrier
from connector.backfill.waiting_changes import WaitingChanges
from connector.backfill.workers import Chunk, Steps
from connector.model.reads import RowQuery
from connector.model.records import Record
from connector.model.tables import Table
from connector.model.wal import Snapshot, TransactionInfo
from connector.state.tables import Job
from connector.tables.captures import Capture
from connector.tables.encoders import TableEncoder


class KeylessBackfill(FullScanTask):
    def __init__(
        self, site: Site, capture: Capture, job: Job, barrier: TransactionBarrier, waiting: WaitingChanges
    ) -> None:
        super().__init__(site, capture, job, barrier)
        self._waiting = waiting
        self._is_reading = False  # from just before the snapshot until its last row has joined
        self._snapshot: Snapshot | None = None
        self._has_begun = False  # that snapshot's `t` has joined
        self._has_all_rows = False
        if waiting.since:
            self._insist()

    def steps(self) -> Steps:
        yield from self.barrier.wait()
        # So that the long read does not hold its lock while the stream catches up.
        yield from self._meet_stream(lambda: None)
        while True:
            while self.site.long_read or self._is_reading:
                yield False
            self._is_reading = True
            if not (blocked_by := (yield from self._try_long_read(self._read_all))):
                break
            self.site.worker.put(Chunk(self, self._give_up_read))
            yield from self._wait_for_lock(blocked_by)
        self.site.worker.put(Chunk(self, self._end_read))

    def admit(self, encoder: TableEncoder, xid: int, records: list[Record]) -> bool:
        return True

    def keeps_back(self, transaction: TransactionInfo, records: list[Record], *, is_insert: bool) -> bool:
        """Whether this streamed change now waits."""
        xid = transaction.xid or 0
        may_follow_the_t = self._is_reading and not (self._snapshot and self._snapshot.sees(xid))
        lacks_its_row = not (is_insert or self.capture.state.is_whole)
        if self._waiting.since or lacks_its_row or (may_follow_the_t and not self._has_begun):
            self._waiting.add(transaction, records, is_insert=is_insert)
            self._insist()
            return True
        self._note_sent(xid)
        return False

    @property
    def may_release(self) -> bool:
        if self._is_reading:
            return self._has_begun and self._waiting.are_inserts
        return self._has_all_rows or self._waiting.are_inserts or self.capture.state.is_whole

    def release(self) -> None:
        """Sends a batch of the changes that need wait no longer."""
        for xid, record in self._waiting.take():
            if not (self._has_begun and self._snapshot and self._snapshot.sees(xid)):
                self.site.batcher.add([record])
                self._note_sent(xid)
        if self._has_all_rows and not (self._waiting.since or self.cancelled):
            self._has_all_rows = False
            self._finish()

    def _read_all(self, reading: ports.TableSnapshot) -> Steps:
        worker, read_at = self.site.worker, self.site.clock.time()
        table, snapshot, row_query = reading.table, reading.snapshot, self._row_query(reading.table)
        self._snapshot = snapshot
        begin = partial(self._begin, table, snapshot, read_at, reading.estimate(row_query, None))
        worker.put(Chunk(self, begin, snapshot))
        for lines in self._all_rows(reading, row_query):
            if lines:
                join = partial(self._join, table, row_query, lines, read_at)
                worker.put(Chunk(self, join, snapshot, sum(map(len, lines))))
            yield lines is not None

    # In the pipeline's thread

    def _note_sent(self, xid: int) -> None:
        """A later snapshot must see it, or its `t` would take the change away."""
        if not self.site.window.note(self.topic, xid, [b""]) and not self._has_begun:
            self.cancel()

    def _insist(self) -> None:
        if not (self.job.requested or self.cancelled):
            self.job = self.job.model_copy(update={"requested": True})
            self.site.captures.advance(self.capture, self.job)

    def _begin(self, table: Table, snapshot: Snapshot, read_at: float, estimate: int) -> None:
        if self.site.window.unseen_by(snapshot, self.topic):
            self.cancel()  # the next run waits for those transactions
            return
        self._has_begun = True
        self.job = self.job.model_copy(update={"rows": 0})
        self._insist()
        self._begin_measuring(estimate)
        self.site.captures.update(self.capture, is_whole=False)
        if self.site.settings.format == "debezium" and self.capture.state.value_schema_id is None:
            return  # its consumers expect no `t`, and the topic is empty
        transaction, ordinal, now_ms = self._transaction(read_at)
        records: list[Record] = []
        self.site.encoders.for_read(self.capture, table).transcoder.truncate(transaction, 0, ordinal, now_ms, records)
        self.site.batcher.add(records)

    def _join(self, table: Table, row_query: RowQuery, lines: list[bytes], read_at: float) -> None:
        sent = self._send_rows(table, row_query, lines, read_at, set())
        self.job = self.job.model_copy(update={"rows": self.job.rows + sent})

    def _give_up_read(self) -> None:
        self._is_reading, self._has_begun, self._snapshot = False, False, None

    def _end_read(self) -> None:
        self._is_reading, self._has_all_rows = False, True
        self.release()
