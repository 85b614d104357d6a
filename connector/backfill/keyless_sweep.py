"""The sweep of a table without a key: a `d` for each row that the topic has more often than the table.

1. The topic's end is noted, and all transactions that are running then end. So the snapshot sees all up to there.
2. The table's rows are counted, in one snapshot.
3. Once the topic has all that the snapshot saw, its rows are counted, without the changes that it did not see.
4. The topic is read again, and each extra row's own event gives the `before` of its delete.

Later changes are of rows that the table had, so the deletes need no place among them. If the counts cannot be
trusted, or the topic lacks rows, a backfill takes the sweep's place.

If we die here: the deletes that were committed are in the topic, so the next task finds only the others.

Shown by tests/system/backfill/test_keyless.py.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial

from connector import ports
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.row_counts import Event, RowCounts, RowHashes
from connector.backfill.sweep import Sweep
from connector.backfill.workers import Chunk, Steps
from connector.errors import TableBusy
from connector.events.copy_rows import comparison_plan, encode_rows
from connector.events.encodings.avro import wire
from connector.events.encodings.summary import DELETE, INSERT, READ, TRUNCATE, UPDATE
from connector.events.transcoder import Transcoder
from connector.model.records import RECORDS_PER_CALL, FetchedRecords
from connector.tables.jobs import BACKFILL
from connector.tables.losses import offsets_of


class KeylessSweep(Sweep):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._is_comparable = True  # each event that counts was written by us, for the table's present settings
        self._has_all_events = True
        self._seen_until = 0  # the snapshot saw each event below this offset
        self._files = ExitStack()

    def steps(self, reader: ChunkReader) -> Steps:
        self.reader = reader
        yield from self._wait_for_topic()
        self._seen_until = self._span().stop
        yield from self.barrier.wait(reader.primary)
        may_backfill = self.capture.entry.backfill
        with self._files:
            while True:
                while self.reader.is_scanning:
                    yield False
                error = yield from self._try_scan(reader, self._count_table)
                if not error:
                    break
                yield from self._wait_for_lock(error)
            yield from self._wait_for_topic()
            span = yield from self._count_topic(self._span())
            extra, missing = self._counts.differences()
            # After a rewrite, a partition may have been unlogged. Otherwise rows may just have expired.
            is_of_partition = self.job.partition is not None
            lacks_rows = bool(missing) and (self._has_all_events or is_of_partition)
            if self._is_comparable and not (lacks_rows and may_backfill):
                self._begin_measuring(extra)
                yield from self._queue_deletes(span, extra)
        needs_backfill = not self._is_comparable or (lacks_rows and (may_backfill or is_of_partition))
        self.reader.put(Chunk(self, partial(self._finish, needs_backfill=needs_backfill)))

    def _wait_for_topic(self) -> Steps:
        """Waits until Kafka has all that is committed in PostgreSQL now."""
        now = self.reader.primary.snapshot()
        commit = yield from self._in_pipeline(self.reader, self.merger.request_commit, after=now)
        yield from self._wait_for_commit(commit)

    def _span(self) -> range:
        return offsets_of(self.topic, self.topic_reader)[0]

    def _count_table(self, reading: ports.TableSnapshot) -> Steps:
        table = reading.table
        known = self.capture.table
        if not known or known.row_type != table.row_type:
            raise TableBusy("the catalog watcher to notice a migration")
        self._table = table
        self._snapshot = reading.snapshot
        layout = self.format.value_layout(self.topic, table.row_type, self.capture.column_options(table))
        transcoder = Transcoder(comparison_plan(table.row_type, layout))
        self._files.close()  # those of an earlier try
        self._counts = self._files.enter_context(closing(RowCounts(self.directory)))
        hashes = RowHashes(layout.encoding, [field.name for field in layout.fields])
        read_rows = hashes.reader(lambda _: layout.schema_text)
        self._read_events = hashes.reader(self.registry.schema)
        for lines in self.reader.all_rows(reading, self._row_query(table)):
            if lines:
                for at in range(0, len(lines), RECORDS_PER_CALL):
                    records = encode_rows(transcoder, lines[at : at + RECORDS_PER_CALL]).records
                    self._counts.add((row.after, 1, 0) for row in read_rows([record[1] for record in records]))
            yield lines is not None

    def _count_topic(self, span: range) -> Generator[bool, None, range]:
        """Returns the offsets that count: from about the last `t` on."""
        start = span.start
        self._has_all_events = span.start == 0
        has_truncate = False
        for fetched, events in self._events(span):
            changes: list[tuple[bytes, int, int]] = []
            for value, event in events:
                if event.op == TRUNCATE:  # nothing before it counts
                    self._counts.clear_topic()
                    changes = []
                    start = fetched.offsets.start
                    has_truncate = True
                    self._has_all_events = True
                    self._is_comparable = True
                self._is_comparable &= self._is_ours(value, event, after_truncate=has_truncate)
                if event.op in (UPDATE, DELETE):
                    changes.append((event.before, 0, -1))
                if event.op in (INSERT, UPDATE, READ):
                    changes.append((event.after, 0, 1))
            self._counts.add(changes)
            yield bool(events)
        self._is_comparable &= not self.capture.state.lacks_rows
        return range(start, span.stop)

    def _is_ours(self, value: bytes, event: Event, *, after_truncate: bool) -> bool:
        state = self.capture.state
        if self.format.encodings.value.uses_registry:
            return wire.schema_id_of(value) in state.value_schemas
        # In a string, a field that the table has lost would be taken for a part of the value before it.
        lost = state.seen.former_fields if state.seen and self.format.encodings.value.name == "string" else ()
        if any(f"{name}=".encode() in value for name in lost):
            return False
        return event.is_readable and (after_truncate or not state.is_adopted)

    def _events(self, span: range) -> Iterator[tuple[FetchedRecords, list[tuple[bytes, Event]]]]:
        """The events that the snapshot saw."""
        border = min(max(span.start, self._seen_until), span.stop)
        spans = [(0, range(span.start, border)), (0, range(border, span.stop))]
        with closing(self.topic_reader.batches(self.topic, spans)) as batches:
            for fetched in batches:
                values = [value for value in fetched.values if value]
                events = list(zip(values, self._read_events(values), strict=True))
                if fetched.offsets.start >= border:
                    events = [(value, e) for value, e in events if e.xid is None or self._snapshot.sees(e.xid)]
                yield fetched, events

    def _queue_deletes(self, span: range, count: int) -> Steps:
        read_at = self.clock.time()
        size = min(RECORDS_PER_CALL, self.reader.rows_max)
        for _, events in self._events(span if count else range(0)):
            rows = ((value, event) for value, event in events if event.op in (INSERT, UPDATE, READ))
            values = [value for value, event in rows if self._counts.take_extra(event.after)]
            for at in range(0, len(values), size):
                yield from self.reader.wait_for_turn()
                some = values[at : at + size]
                self.reader.put(Chunk(self, partial(self._delete, some, read_at), size_bytes=sum(map(len, some))))
                self.reader.pace(len(some))
            yield bool(events)
            count -= len(values)
            if not count:
                return

    # In the pipeline's thread

    def _delete(self, values: list[bytes], read_at: float) -> None:
        encoder = self.merger.encoder(self.capture, self._table)
        # A `t` event has all that a delete needs, except for the row.
        topic, template, *rest = self.merger.truncate_event(encoder, read_at)
        layout = encoder.plan.value
        fields = [field.name for field in layout.fields]
        envelope = layout.encoding.read_event(template or b"", lambda _: layout.schema_text) | {"op": "d"}
        records = []
        for value in values:
            event = layout.encoding.read_event(
                value, lambda id_: self.registry.schema(id_) or layout.schema_text, fields
            )
            envelope["before"] = {name: event["after"].get(name) for name in fields}
            if "remarks" in envelope:
                remarks = (each for each in event["remarks"] if each["row"] == "after" and each["column"] in fields)
                envelope["remarks"] = [each | {"row": "before"} for each in remarks]
            records.append((topic, layout.encode(envelope, encoder.plan.value_schema_id), *rest))
        self.merger.send(records)  # type: ignore[arg-type]
        self._count(len(records))

    def _finish(self, *, needs_backfill: bool) -> None:
        state = self.capture.state
        self.captures.finish_job(self.capture, self.job)
        if needs_backfill:
            self.captures.plan_jobs(self.capture, BACKFILL)
        elif not self._has_all_events:
            message = (
                f"Old events of {state.topic} have expired, so their rows could get no `d`. To have consumers drop "
                f"those that {state.table} has lost: walferry backfill {state.table}"
            )
            self.journal.note("sweep_skipped", state.table, message)
