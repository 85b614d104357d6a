"""A sweep deletes the keys that a topic still has, and its table no longer does. So a TRUNCATE becomes deletes here.

1. The stream catches up with the present, and Kafka commits that. From then on, touched keys are noted.
2. Running transactions end, so that the table shows all that the topic does.
3. The topic's live keys go into a file, and the table's keys are subtracted, page by page.
4. Once the stream has all that the last page saw, the rest are deleted, unless they were touched since step 1.
   The stream's own event is the truth for those.
5. Once Kafka has the deletes, the topic is read on to its end. Where its live keys are is stored with the end of
   the job (live_keys.py), so that the next sweep can pass over all the rest.

If we die here: the deletes that were committed are in the topic, so the next task finds only the others. It reads
from the offsets that the last finished sweep stored.

Shown by tests/system/backfill/test_sweep.py.
"""

import logging
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from connector import pgoutput, ports
from connector.backfill.chunk_reader import PAGE_BYTES_MAX, PAGE_ROWS_FIRST, ChunkReader, next_page_rows
from connector.backfill.live_keys import LiveOffsets, TopicScan
from connector.backfill.spill import KeySet, LiveKeys
from connector.backfill.task import BackfillTask
from connector.backfill.workers import Chunk, Steps
from connector.delivery.journal import Journal
from connector.errors import BadKey, MalformedMessage
from connector.events.copy_rows import comparison_plan, encode_rows
from connector.events.flat_summary import FlatSummarizer
from connector.events.formats import Format
from connector.events.key_reader import KeyReader
from connector.events.transcoder import Transcoder
from connector.model.names import counted
from connector.model.reads import Cursor, KeyRange, Page, RowQuery
from connector.model.records import Record, record_bytes
from connector.model.tables import Table
from connector.model.wal import KeysByXid, Snapshot
from connector.state.tables import CaptureState
from connector.tables.encoder_factory import TableEncoder
from connector.tables.layouts import Layouts

log = logging.getLogger(__name__)

KEYS_AT_ONCE = 2000
DELETE_BYTES = 200  # about what a key's delete and tombstone take besides the key


@dataclass(eq=False, kw_only=True)
class Sweep(BackfillTask):
    """Unlike a backfill, it reads the topic too."""

    topic_reader: ports.RecordReader
    registry: ports.SchemaRegistry
    format: Format
    journal: Journal
    directory: str | None  # for temporary files
    reader: ChunkReader = field(init=False)  # of the one worker that runs it


class KeyedSweep(Sweep):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._touched: KeySet | None = None
        self._met_a_foreign_key = False

    def steps(self, reader: ChunkReader) -> Steps:
        self.reader = reader
        state = self.capture.state
        assert state.key
        commit = yield from self._in_pipeline(reader, self._begin, after=reader.primary.snapshot())
        yield from self._wait_for_commit(commit)
        yield from self._wait_for_source(reader)
        with closing(LiveKeys(self.directory)) as live:
            encoding, schema_of = self.format.encodings.value, self.registry.schema
            summarizer = FlatSummarizer(encoding, schema_of) if state.is_flat else encoding.summarizer(schema_of)
            key_head, _ = self.format.encodings.key.framing(state.key.schema_text, state.key.schema_id)
            scan = TopicScan(self.topic_reader, summarizer, self.topic, state.partitions, key_head, live)
            # A repair follows damage, which may lie anywhere in the topic.
            yield from scan.read({} if self.job.requested else state.live_offsets)
            table, snapshot, stale_count = yield from self._subtract_table(live)
            self._begin_measuring(stale_count)
            if stale_count:
                yield from self._queue_deletes(live, table, snapshot)
                commit = yield from self._in_pipeline(reader, self.merger.request_commit)
                yield from self._wait_for_commit(commit)
                yield from scan.read_on()
            live_offsets = {} if scan.log_shrank else (yield from scan.live_offsets())
        log.info("The %s read %s of its topic", self.description, counted(scan.records_read, "record"))
        self.reader.put(Chunk(self, partial(self._finish, live_offsets, state)))

    def _subtract_table(self, live: LiveKeys) -> Generator[bool, None, tuple[Table, Snapshot, int]]:
        """Returns the table and the snapshot of the last page, and how many live keys the table lacks."""
        stale_count = len(live)
        cursor = None
        rows_max = PAGE_ROWS_FIRST
        while True:
            table, snapshot, page = yield from self._read(self.reader, partial(self._read_keys, cursor, rows_max))
            stale_count -= live.subtract(self._key_bytes(table, page.lines))
            self.reader.pace(len(page.lines))
            cursor = page.cursor
            rows_max = min(next_page_rows(rows_max, page.lines), self.reader.rows_max)
            yield True
            if cursor is None or not stale_count:
                return table, snapshot, stale_count

    def _queue_deletes(self, live: LiveKeys, table: Table, snapshot: Snapshot) -> Steps:
        read_at = self.clock.time()
        for keys in live.remaining(min(KEYS_AT_ONCE, self.reader.rows_max)):
            yield from self.reader.wait_for_turn()
            size_bytes = sum(map(len, keys)) + DELETE_BYTES * len(keys)
            self.reader.put(Chunk(self, partial(self._delete, table, keys, read_at), snapshot, size_bytes))
            self.reader.pace(len(keys))
            yield True

    def _read_keys(
        self, cursor: Cursor | None, rows_max: int, reading: ports.TableSnapshot
    ) -> tuple[Table, Snapshot, Page]:
        key = self._row_query(reading.table).key
        return (
            reading.table,
            reading.snapshot,
            reading.page(RowQuery(key, key), KeyRange(cursor), rows_max, PAGE_BYTES_MAX),
        )

    def _key_bytes(self, table: Table, lines: list[bytes]) -> list[bytes]:
        """A key that cannot be written is left out, since no topic has it."""
        frozen = self.capture.state.key
        assert frozen
        names = self._row_query(table).key
        by_name = {column.name: column for column in table.row_type.columns}
        row_type = replace(table.row_type, columns=tuple(by_name[name] for name in names))
        no_value = self.format.value_layout(self.topic, replace(row_type, columns=()), {})
        key = Layouts.of(self.format, self.capture.entry, self.capture.state).key(frozen.schema_text, row_type, names)
        transcoder = Transcoder(comparison_plan(row_type, no_value, key, frozen.schema_id))
        return [record[2] or b"" for record in encode_rows(transcoder, lines).records]

    # In the pipeline's thread

    def observe(self, encoder: TableEncoder, keys: KeysByXid) -> None:
        if self._touched is not None:
            self._touched.add(chain.from_iterable(keys.values()))

    def close(self) -> None:
        super().close()
        if self._touched is not None:
            self._touched.close()

    def _begin(self) -> int:
        self._touched = KeySet(self.directory)
        return self.merger.request_commit()

    def _delete(self, table: Table, keys: list[bytes], read_at: float) -> None:
        assert self._touched is not None
        encoder = self.merger.encoder(self.capture, table)
        assert encoder.plan.key
        key_reader = KeyReader(encoder.plan.key, encoder.plan.key_schema_id)
        transaction, ordinal, now_ms = self.merger.next_position(read_at)
        records: list[Record] = []
        deleted = 0
        for key in (key for key in keys if key not in self._touched):
            of_key: list[Record] = []
            if row := key_reader.row(key, encoder.plan.width):
                with suppress(BadKey, MalformedMessage):
                    encoder.transcoder.change(pgoutput.delete(self.oid, row), transaction, 0, ordinal, now_ms, of_key)
            if of_key and of_key[0][2] == key:
                records += of_key
                deleted += 1
            elif not self._met_a_foreign_key:
                self._met_a_foreign_key = True
                message = f"{self.topic} holds keys that Walferry did not write, and the sweep leaves them"
                self.journal.note("records_foreign", self.capture.state.table, message)
        self.merger.send(records)
        self.capture.counts.add(pgoutput.DELETE, deleted, sum(map(record_bytes, records)), transaction.ts_us)
        self._count(deleted)
        self.captures.advance_job(self.capture, self.job)

    def _finish(self, live_offsets: LiveOffsets, was: CaptureState) -> None:
        now = self.capture.state
        # These two change when the topic is found to be purged or made again, which voids the offsets that were read.
        is_same_topic = (now.topic_id, now.live_offsets) == (was.topic_id, was.live_offsets)
        self.captures.update(self.capture, live_offsets=live_offsets if is_same_topic else {})
        self.captures.finish_job(self.capture, self.job)
