"""The backfill of a table without a key: a `t` event, and then all rows of one snapshot.

The `t` is merged after the changes that the snapshot saw, and before all others. An update or a delete names
its row by value, so it waits in a file while the topic lacks rows, and later changes wait behind it. Inserts wait only
between the snapshot and its `t`. Of those that waited, the ones that the snapshot saw are in its rows, and are dropped.

If we die here: the job still stands, and begins again with a `t` and a snapshot that has all that waited. From the
first change that waits, or the `t`, the job can no longer be cancelled. If it ends all the same, as when the table is
dropped, the scheduler sends what waited.

A log gets no `t`, and none of its changes waits or is dropped. So its backfill may repeat rows.

Shown by tests/system/backfill/test_keyed.py and tests/system/backfill/test_keyless.py.
"""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat

from connector import ports
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.task import BackfillTask, ReadRows
from connector.backfill.waiting_changes import WaitingChanges
from connector.backfill.window import DedupWindow
from connector.backfill.workers import Chunk, Steps
from connector.events.runs import ALL_PASS, Admission
from connector.model.tables import Table
from connector.model.wal import KeysByXid, Snapshot
from connector.pgoutput import INSERT

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class KeylessBackfill(BackfillTask):
    window: DedupWindow
    waiting: WaitingChanges
    truncates_empty_topic: bool  # the consumers of Debezium's format expect no `t` there

    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_reading = False  # from just before the snapshot until its last row is merged
        self._snapshot: Snapshot | None = None
        self._has_begun = False  # that snapshot's `t` is merged
        self._has_all_rows = False
        if self.waiting.since:
            self.make_mandatory()

    def steps(self, reader: ChunkReader) -> Steps:
        yield from self.barrier.wait(reader.primary)
        # The stream catches up first, so that the scan does not hold its lock meanwhile.
        yield from self._in_pipeline(reader, lambda: None, after=reader.primary.snapshot())
        while True:
            while reader.is_scanning or self._is_reading:
                yield False
            self._is_reading = True
            error = yield from self._try_scan(reader, partial(self._read_all, reader))
            if not error:
                break
            reader.put(Chunk(self, self._give_up_read))
            yield from self._wait_for_lock(error)
        reader.put(Chunk(self, self._end_read))

    def _read_all(self, reader: ChunkReader, reading: ports.TableSnapshot) -> Steps:
        read_at = self.clock.time()
        table, snapshot = reading.table, reading.snapshot
        query = self._row_query(table)
        self._snapshot = snapshot
        begin = partial(self._begin, table, snapshot, read_at, reading.estimate(query, None))
        reader.put(Chunk(self, begin, snapshot))
        for lines in reader.all_rows(reading, query):
            if lines:
                transcoder, size = self._own_transcoder(table), reader.chunk_rows(lines)
                for at in range(0, len(lines), size):
                    rows = self._encoded(transcoder, table, query, lines[at : at + size], read_at)
                    reader.put(Chunk(self, partial(self._merge, rows), snapshot, rows.size_bytes))
            yield lines is not None

    # In the pipeline's thread

    @property
    def admission(self) -> Admission:
        """The streamed changes that pass, as long as none waits."""
        if self.capture.state.log_reason:
            return ALL_PASS
        tags = ALL_PASS.tags if self.capture.state.is_whole else bytes([INSERT])
        if self._has_begun or not self._is_reading:
            return Admission(tags)
        snapshot = self._snapshot  # what it did not see must follow the `t`
        return Admission(tags, snapshot) if snapshot else Admission(b"")

    @property
    def may_release(self) -> bool:
        if self._is_reading:
            return self._has_begun and self.waiting.are_inserts
        return self._has_all_rows or self.waiting.are_inserts or self.capture.state.is_whole

    def release(self) -> None:
        """Sends a batch of the changes that need wait no longer."""
        for records, size_bytes in self.waiting.take():
            xids = list(records)
            if self._has_begun and self._snapshot:
                xids = list(filter(set(self._snapshot.unseen(records)).__contains__, xids))
            if xids:
                self.merger.send(list(chain.from_iterable(map(records.__getitem__, xids))), size_bytes)
                self.note_sent(dict(zip(xids, repeat([b""]))))
        if self._has_all_rows and not (self.waiting.since or self.cancelled):
            self._has_all_rows = False
            self.captures.finish_job(self.capture, self.job)

    def note_sent(self, keys: KeysByXid) -> None:
        """A later snapshot must see these changes, or its `t` would take them away."""
        if not (self.capture.state.log_reason or self.window.note(self.destination, keys) or self._has_begun):
            self.cancel()

    def make_mandatory(self) -> None:
        """A requested job is kept even if `backfill` is turned off."""
        if not (self.job.requested or self.cancelled):
            self.job = self.job.model_copy(update={"requested": True})
            self.captures.advance_job(self.capture, self.job)

    def _begin(self, table: Table, snapshot: Snapshot, read_at: float, estimate: int) -> None:
        if self.window.unseen_by(snapshot, self.destination):
            self.cancel()  # the next task waits for those transactions
            return
        if self.job.rows:
            log.warning(
                "The %s begins again at its first row. The table has no key, so Walferry cannot tell which rows the "
                "interrupted read has sent. With a primary key, a backfill resumes where it stopped",
                self.description,
            )
        self._has_begun = True
        self.job = self.job.model_copy(update={"rows": 0})
        self.make_mandatory()
        self._begin_measuring(estimate)
        self.captures.update(self.capture, is_whole=False)
        if (self.truncates_empty_topic or self.capture.state.written) and not self.capture.state.log_reason:
            encoder = self.merger.encoder(self.capture, table)
            self.merger.send([self.merger.truncate_event(encoder, read_at)])

    def _merge(self, rows: ReadRows) -> None:
        is_first = not self.job.rows
        self._send_rows(rows)
        if is_first and not self.cancelled:  # so that a later task knows of this read
            self.captures.advance_job(self.capture, self.job)

    def _give_up_read(self) -> None:
        self._is_reading = False
        self._has_begun = False
        self._snapshot = None

    def _end_read(self) -> None:
        self._is_reading = False
        self._has_all_rows = True
        self.release()
