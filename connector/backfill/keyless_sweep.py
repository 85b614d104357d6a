"""The sweep of a table without a key: a `d` for each row that the topic has more often than the table.

1. The topic's end is noted, and all transactions that are running then end. So the snapshot sees all up to there.
2. The table's rows are counted, in one snapshot.
3. Once the topic has all that the snapshot saw, its rows are counted, without the changes that it did not see.
4. The topic is read again, and each extra row's own event gives the `before` of its delete.

Later changes are of rows that the table had, so the deletes need no place among them. If the counts cannot be
trusted, or the topic lacks rows, a backfill takes the sweep's place.

If we die here: the deletes that were committed are in the topic, so the next run finds only the others.

Shown by tests/system/backfill/test_keyless.py.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial

from connector import ports
from connector.backfill.long_read import FullScanTask
from connector.backfill.row_counts import Event, RowCounts, RowHashes
from connector.backfill.workers import Chunk, Steps
from connector.errors import TableBusy
from connector.events.encodings.avro import wire
from connector.events.encodings.avro.summary import DELETE, INSERT, READ, TRUNCATE, UPDATE
from connector.events.plan import EncodingPlan
from connector.events.transcoder import Transcoder
from connector.model.records import RECORDS_PER_CALL, FetchedRecords, Record
from connector.model.wal import TransactionInfo
from connector.tables.encoders import TableEncoder
from connector.tables.jobs import BACKFILL


class KeylessSweep(FullScanTask):
    _is_comparable = True  # each event that counts was written by us, for the table's present settings
    _has_all_events = True

    def steps(self) -> Steps:
        site = self.site
        yield from self._meet_topic()
        self._seen_until = self._span().stop
        yield from self.barrier.wait()
        with ExitStack() as self._files:
            while True:
                while site.long_read:
                    yield False
                if not (blocked_by := (yield from self._try_long_read(self._count_table))):
                    break
                yield from self._wait_for_lock(blocked_by)
            yield from self._meet_topic()
            span = yield from self._count_topic(self._span())
            extra, missing = self._counts.differences()
            # After a rewrite, a partition may have been unlogged. Otherwise rows may just have expired.
            lacks_rows = bool(missing) and (self._has_all_events or self.job.partition is not None)
            if self._is_comparable and not (lacks_rows and self.capture.entry.backfill):
                self._begin_measuring(extra)
                yield from self._queue_deletes(span, extra)
        needs_backfill = not self._is_comparable or (lacks_rows and (self.capture.entry.backfill or self.job.partition))
        site.worker.put(Chunk(self, partial(self._end, needs_backfill=bool(needs_backfill))))

    def admit(self, encoder: TableEncoder, xid: int, records: list[Record]) -> bool:
        return True

    def _meet_topic(self) -> Steps:
        """Waits until Kafka has all that is committed now."""
        batcher, commits = self.site.batcher, []

        def commit() -> None:
            batcher.commit(self.site.clock.monotonic())
            commits.append(batcher.commits)

        yield from self._meet_stream(commit)
        while self.site.writer.commits < commits[0]:
            yield False

    def _span(self) -> range:
        return self.site.reader.spans(self.topic, to_log_end=True).get(0, range(0))

    def _count_table(self, reading: ports.TableSnapshot) -> Steps:
        table, known = reading.table, self.capture.table
        if not known or known.row_type != table.row_type:
            raise TableBusy("the catalog watch to take in a migration")
        self._table, self._snapshot = table, reading.snapshot
        layout = self.site.encoders.format.value_layout(self.topic, table.row_type, self.capture.column_options(table))
        transcoder = Transcoder(
            EncodingPlan(self.topic, 1, "", table.name, len(table.row_type.columns), layout, 0, None, 0)
        )
        self._files.close()  # of an earlier try
        self._counts = self._files.enter_context(closing(RowCounts(self.site.settings.spool.directory)))
        hashes = RowHashes([field.name for field in layout.fields])
        read_rows, self._read_events = hashes.reader(lambda _: layout.schema), hashes.reader(self.site.registry.schema)
        for lines in self._all_rows(reading, self._row_query(table)):
            for at in range(0, len(lines or ()), RECORDS_PER_CALL):
                assert lines
                records: list[Record] = []
                transcoder.rows(lines[at : at + RECORDS_PER_CALL], TransactionInfo(None, 0, 0, 0), 0, 0, records, ())
                self._counts.add((row.after, 1, 0) for row in read_rows([record[1] for record in records]))
            yield lines is not None

    def _count_topic(self, span: range) -> Generator[bool, None, range]:
        """Returns the offsets that count: from about the last `t` on."""
        start, self._has_all_events = span.start, span.start == 0
        for batch, events in self._events(span):
            changes: list[tuple[bytes, int, int]] = []
            for value, event in events:
                if event.op == TRUNCATE:
                    self._counts.clear_topic()
                    start, changes, self._has_all_events, self._is_comparable = batch.offsets.start, [], True, True
                self._is_comparable &= wire.schema_id_of(value) in self.capture.state.value_schemas
                if event.op in (UPDATE, DELETE):
                    changes.append((event.before, 0, -1))
                if event.op in (INSERT, UPDATE, READ):
                    changes.append((event.after, 0, 1))
            self._counts.add(changes)
            yield bool(events)
        self._is_comparable &= not self.capture.state.lacks_rows
        return range(start, span.stop)

    def _events(self, span: range) -> Iterator[tuple[FetchedRecords, list[tuple[bytes, Event]]]]:
        """Those that the snapshot saw."""
        cut = min(max(span.start, self._seen_until), span.stop)
        spans = [(0, range(span.start, cut)), (0, range(cut, span.stop))]
        with closing(self.site.reader.batches(self.topic, spans)) as batches:
            for batch in batches:
                values = [value for value in batch.values if value]
                events = list(zip(values, self._read_events(values), strict=True))
                if batch.offsets.start >= cut:
                    events = [(value, e) for value, e in events if e.xid is None or self._snapshot.sees(e.xid)]
                yield batch, events

    def _queue_deletes(self, span: range, count: int) -> Steps:
        site, read_at = self.site, self.site.clock.time()
        for _, events in self._events(span if count else range(0)):
            rows = (each for each in events if each[1].op in (INSERT, UPDATE, READ))
            values = [value for value, event in rows if self._counts.take_extra(event.after)]
            for at in range(0, len(values), size := min(RECORDS_PER_CALL, site.page_rows_max())):
                while not site.may_read():
                    yield False
                some = values[at : at + size]
                site.worker.put(Chunk(self, partial(self._delete, some, read_at), None, sum(map(len, some))))
                site.pace(len(some))
            yield bool(events)
            if not (count := count - len(values)):
                return

    # In the pipeline's thread

    def _delete(self, values: list[bytes], read_at: float) -> None:
        site = self.site
        encoder, (transaction, ordinal, now_ms) = (
            site.encoders.for_read(self.capture, self._table),
            self._transaction(read_at),
        )
        # An event without a row has all the rest that a delete needs.
        blank: list[Record] = []
        encoder.transcoder.truncate(transaction, 0, ordinal, now_ms, blank)
        topic, template, *rest = blank[0]
        schema, fields = encoder.plan.value.schema, [field.name for field in encoder.plan.value.fields]
        envelope = wire.decode(schema, template or b"") | {"op": "d"}
        records = []
        for value in values:
            event = wire.decode(site.registry.schema(wire.schema_id_of(value)) or schema, value)
            envelope["before"] = {name: event["after"].get(name) for name in fields}
            if "remarks" in envelope:
                remarks = (each for each in event["remarks"] if each["row"] == "after" and each["column"] in fields)
                envelope["remarks"] = [each | {"row": "before"} for each in remarks]
            records.append((topic, wire.frame(encoder.plan.value_schema_id) + wire.encode(schema, envelope), *rest))
        site.batcher.add(records)  # type: ignore[arg-type]
        self.job = self.job.model_copy(update={"rows": self.job.rows + len(records)})

    def _end(self, *, needs_backfill: bool) -> None:
        site, state = self.site, self.capture.state
        self._finish()
        if needs_backfill:
            site.captures.plan_jobs(self.capture, BACKFILL)
        elif not self._has_all_events:
            message = (
                f"Old events of {state.topic} have expired, so their rows could get no `d`. To have consumers drop "
                f"those that {state.table} has lost: walferry backfill {state.table}"
            )
            site.journal.note("sweep_skipped", state.table, message)
