"""A sweep deletes the keys that a topic still has, and its table no longer does.

1. The stream catches up with the present, and Kafka commits that. From then on, touched keys are noted.
2. Running transactions end, so that the table shows all that the topic does.
3. The topic's live keys go into a file, and the table's keys are struck out, page by page.
4. Once the stream has all that the last page saw, the rest are deleted, unless they were touched since step 1.
   The stream's own event is the truth for those.
5. Once Kafka has the deletes, the topic is read on to its end. Where its live keys are is stored with the end of
   the job (live_keys.py), so that the next sweep can pass over all the rest.

If we die here: the deletes that were committed are in the topic, so the next run finds only the others. It reads
from the offsets that the last finished sweep stored.

Shown by tests/system/backfill/test_sweep.py.
"""

import logging
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from connector import pgoutput, ports
from connector.backfill.live_keys import LiveOffsets, TopicScan
from connector.backfill.spill import KeySet, LiveKeys
from connector.backfill.task import PAGE_BYTES_MAX, PAGE_ROWS_FIRST, PAGE_ROWS_MAX, BackfillTask, next_page_rows
from connector.backfill.workers import Chunk, Steps
from connector.errors import BadKey, MalformedMessage
from connector.events.copy_rows import comparison_plan, encode_rows
from connector.events.encodings.avro.decode import KeyReader
from connector.events.encodings.avro.summary import EventSummarizer
from connector.events.transcoder import Transcoder
from connector.model.names import counted
from connector.model.reads import Cursor, Page, RowQuery
from connector.model.records import Record
from connector.model.tables import Table
from connector.model.wal import Snapshot
from connector.state.tables import TopicState
from connector.tables.encoders import TableEncoder

log = logging.getLogger(__name__)

KEYS_AT_ONCE = 2000


class KeyedSweep(BackfillTask):
    _touched: KeySet | None = None
    _commit_number: int | None = None
    _met_a_foreign_key = False

    def steps(self) -> Steps:
        site, state = self.site, self.capture.state
        assert state.key
        yield from self._meet_stream(self._begin)
        yield from self._await_commit()
        yield from self.barrier.wait()
        with closing(LiveKeys(site.settings.spool.directory)) as live:
            summarizer = EventSummarizer(site.registry.schema)
            scan = TopicScan(site.reader, summarizer, self.topic, state.partitions, state.key.schema_id, live)
            # A repair follows damage, which may lie anywhere.
            yield from scan.read({} if self.job.requested else state.live_offsets)
            table, snapshot, stale_count = yield from self._subtract_table(live)
            self._begin_measuring(stale_count)
            if stale_count:
                yield from self._queue_deletes(live, table, snapshot)
                site.worker.put(Chunk(self, self._commit))
                yield from self._await_commit()
                yield from scan.read_on()
            live_offsets = {} if scan.log_shrank else (yield from scan.live_offsets())
        log.info("The %s read %s of its topic", self.description, counted(scan.records_read, "record"))
        site.worker.put(Chunk(self, partial(self._finish_with, live_offsets, state)))

    def admit(self, encoder: TableEncoder, xid: int, records: list[Record]) -> bool:
        if self._touched is not None:
            self._touched.add(record[2] or b"" for record in records)
        return True

    def close(self) -> None:
        super().close()
        if self._touched is not None:
            self._touched.close()

    def _begin(self) -> None:
        self._touched = KeySet(self.site.settings.spool.directory)
        self._commit()

    def _commit(self) -> None:
        self.site.batcher.commit(self.site.clock.monotonic())
        self._commit_number = self.site.batcher.commits

    def _await_commit(self) -> Steps:
        while self._commit_number is None or self.site.writer.commits < self._commit_number:
            yield False
        self._commit_number = None

    def _subtract_table(self, live: LiveKeys) -> Generator[bool, None, tuple[Table, Snapshot, int]]:
        """Also returns how many live keys the table lacks."""
        stale_count = len(live)
        cursor, rows_max = None, PAGE_ROWS_FIRST
        while True:
            table, snapshot, page = yield from self._read(partial(self._read_keys, cursor, rows_max))
            stale_count -= live.subtract(self._key_bytes(table, page.lines))
            self.site.pace(len(page.lines))
            cursor, rows_max = (
                page.cursor,
                min(next_page_rows(rows_max, page.lines), PAGE_ROWS_MAX, self.site.page_rows_max()),
            )
            yield True
            if cursor is None or not stale_count:
                return table, snapshot, stale_count

    def _queue_deletes(self, live: LiveKeys, table: Table, snapshot: Snapshot) -> Steps:
        site, read_at = self.site, self.site.clock.time()
        for keys in live.remaining(min(KEYS_AT_ONCE, site.page_rows_max())):
            while not site.may_read():
                yield False
            size_bytes = sum(map(len, keys)) + 200 * len(keys)
            site.worker.put(Chunk(self, partial(self._delete, table, keys, read_at), snapshot, size_bytes))
            site.pace(len(keys))
            yield True

    def _read_keys(
        self, cursor: Cursor | None, rows_max: int, reading: ports.TableSnapshot
    ) -> tuple[Table, Snapshot, Page]:
        key = self._row_query(reading.table).key
        return reading.table, reading.snapshot, reading.page(RowQuery(key, key), cursor, rows_max, PAGE_BYTES_MAX)

    def _key_bytes(self, table: Table, lines: list[bytes]) -> list[bytes]:
        frozen, names = self.capture.state.key, self._row_query(table).key
        assert frozen
        by_name = {column.name: column for column in table.row_type.columns}
        row_type = replace(table.row_type, columns=tuple(by_name[name] for name in names))
        no_value = self.site.encoders.format.value_layout(self.topic, replace(row_type, columns=()), {})
        key = self.site.encoders.format.key_layout(frozen.avro_schema, row_type, names)
        transcoder = Transcoder(comparison_plan(row_type, no_value, key, frozen.schema_id))
        return [record[2] or b"" for record in encode_rows(transcoder, lines).records]

    def _delete(self, table: Table, keys: list[bytes], read_at: float) -> None:
        assert self._touched is not None
        encoder = self.site.encoders.for_read(self.capture, table)
        assert encoder.plan.key
        reader, (transaction, ordinal, now_ms) = KeyReader(encoder.plan.key), self._transaction(read_at)
        records: list[Record] = []
        deleted = 0
        for key in (key for key in keys if key not in self._touched):
            own: list[Record] = []
            if row := reader.row(key, encoder.plan.width):
                with suppress(BadKey, MalformedMessage):
                    encoder.transcoder.change(pgoutput.delete(self.oid, row), transaction, 0, ordinal, now_ms, own)
            if own and own[0][2] == key:
                records += own
                deleted += 1
            elif not self._met_a_foreign_key:
                self._met_a_foreign_key = True
                message = f"{self.topic} holds keys that Walferry did not write, and the sweep leaves them"
                self.site.journal.note("records_foreign", self.capture.state.table, message)
        self.site.batcher.add(records)
        self.job = self.job.model_copy(update={"rows": self.job.rows + deleted})
        self.site.captures.advance(self.capture, self.job)

    def _finish_with(self, live_offsets: LiveOffsets, was: TopicState) -> None:
        now = self.capture.state
        # Whoever changed one of these has learnt that the topic is no longer the one that was read.
        is_same_topic = (now.topic_id, now.live_offsets) == (was.topic_id, was.live_offsets)
        self.site.captures.update(self.capture, live_offsets=live_offsets if is_same_topic else {})
        self._finish()
