"""Compares one table, as one snapshot sees it, with its topic at that position.

An event belongs to that position if the snapshot saw its transaction, which only the transaction's id can tell
(backfill/window.py explains why). An event of a backfill or a sweep has no such id. It belongs to the position if it
was written before the snapshot was taken.

If table and topic agree, that is final. A difference may only mean that the connector is behind, so it is reported only
if it is still there once the connector has caught up, and has finished any backfill or sweep. A TOAST value in an event
may be newer than the event, so the connector must then also deliver what was committed until that event was sent.

A standby's rows may be newer than the snapshot that comes with them. Their keys then have later events, and are not
judged.

Shown by tests/system/commands/test_verify.py.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import compress, groupby
from operator import itemgetter

from connector import ports
from connector.backfill.standby_reader import REPLAY
from connector.commands.verify.buckets import PAIR_OVERHEAD_BYTES, HashBuckets
from connector.commands.verify.diff import Differences, KeyedDiff, KeylessDiff
from connector.commands.verify.wait import ConnectorWaiter, Inconclusive
from connector.errors import TableBusy, TableDropped
from connector.events import column_records
from connector.events.copy_rows import comparison_plan, encode_rows
from connector.events.encodings import SchemaOf
from connector.events.encodings.summary import EventSummary
from connector.events.flat_summary import FlatSummarizer, Summarizer
from connector.events.formats import Format
from connector.events.plan import EncodingPlan
from connector.events.transcoder import Transcoder
from connector.model.reads import JobProgress, ProgressMeter, RowQuery
from connector.model.records import FetchedRecords
from connector.model.timing import Interval
from connector.state.tables import CaptureState
from connector.tables import keys, losses
from connector.tables.discovered import DiscoveredTable
from connector.tables.layouts import Layouts
from connector.tables.shares import ShareReader

READ_BYTES = 1 << 20
BUCKET_BYTES = 24 << 20
SHOW_INTERVAL_S = 0.2
SILENCE_S_MAX = 30.0


class Comparison:
    def __init__(
        self,
        state: CaptureState,
        *,
        format_: Format,
        primary: ports.TableReader,
        source: ports.OrderedSource,
        topic_reader: ports.RecordReader,
        registry: ports.SchemaRegistry,
        waiter: ConnectorWaiter,
        directory: str | None,
        show: Callable[[list[JobProgress]], None],
    ) -> None:
        self._format = format_
        self._primary = primary
        self._source = source
        self._topic_reader = ShareReader(topic_reader, state, format_.encodings.key)
        self._registry = registry
        self._directory = directory
        self._waiter = waiter
        self._topic = state.topic
        self._destination = state.destination
        self._show = show
        self._seed = secrets.randbits(32)  # so that a hash collision does not repeat in the next comparison
        self.rows = self.unwritable_rows = 0

    def run(self) -> Differences:
        with ExitStack() as self._opened:
            self._waiter.until(self._read_table)
            self._read_topic(to_log_end=False)
            found = self._diff.differences()
            may_change = True
            while found and may_change:
                self._waiter.catch_up(self._destination)
                may_change = self._read_topic(to_log_end=True) > 0
                if self._diff.is_void:
                    raise Inconclusive("the table was backfilled meanwhile")
                found = self._diff.differences()
            return found

    @property
    def has_lost_its_start(self) -> bool:
        return any(span.start for span in self._before.values())

    @property
    def lost_schema_ids(self) -> set[int]:
        return self._summarizer.lost_ids

    @property
    def topic_is_gone(self) -> bool:
        return not self._before

    def _read_table(self) -> str | None:
        """Reads the table into the diff. Returns the reason if it could not."""
        discovered = self._waiter.wait_idle(self._destination, anew=False)
        assert discovered.table
        self.plan = self._plan(discovered)
        self.entry = discovered.match.entry
        self._before = self._topic_reader.spans(self._topic, to_log_end=True)
        self._read_to = {number: span.start for number, span in self._before.items()}
        # Of the events already in the topic, only those of running transactions can be invisible to the snapshot.
        # The others are not tested against it, since an old 32-bit transaction id may have wrapped around.
        try:
            with closing(self._source) as source:
                self._running = {int(xid) for xid in self._primary.writers()}
                now = self._primary.snapshot()
                self._waiter.until(lambda: None if source.has_caught_up(now) else f"the read waits for {REPLAY}")
                with source.reading(discovered.table.oid) as reading:
                    if reading.table.row_type != discovered.table.row_type:
                        return "the table is being altered"
                    self.snapshot = reading.snapshot
                    self._read_rows(reading)
        except (TableBusy, TableDropped) as blocked_by:
            return f"the read waits for {str(blocked_by) or 'a lock on the table'}"
        return None

    def _plan(self, discovered: DiscoveredTable) -> EncodingPlan:
        state = self._waiter.states[self._destination]
        table, mapping = discovered.table, discovered.mapping
        assert table and mapping
        frozen, entry = state.key, discovered.match.entry
        row_type = table.row_type
        key = None
        if frozen:
            columns = keys.follow_key(state, row_type, table, [column.name for column in mapping.key])
            key = Layouts.of(self._format, entry, state).key(
                frozen.schema_text, row_type, [column.name for column in columns]
            )
        key_schema_id = frozen.schema_id if frozen else 0
        partition_by = column_records.partition_fields(row_type, entry.partition_by, mapping.column_options)
        return comparison_plan(row_type, mapping.layout, key, key_schema_id, state.partitions, partition_by)

    def _read_rows(self, reading: ports.TableSnapshot) -> None:
        plan = self.plan
        carried = {field.column for field in plan.value.fields}
        row_query = RowQuery([name if name in carried else None for name in reading.table.row_type.column_names])
        estimate = reading.estimate(row_query, None)
        self._begin_diff(max(estimate, sum(map(len, self._before.values()))))
        transcoder = Transcoder(plan)
        summarizer = self._new_summarizer(lambda _: plan.value.schema_text)
        progress = _Progress(self._show, f"read of {plan.table}", estimate)
        self.rows = self.unwritable_rows = 0
        for lines in reading.everything(row_query, READ_BYTES):
            encoded = encode_rows(transcoder, lines)
            self.unwritable_rows += len(encoded.bad_rows)
            records = sorted(encoded.records, key=itemgetter(3))
            for partition, group in groupby(records, itemgetter(3)):
                _, values, keys_, *_ = zip(*group, strict=False)
                self._diff.add_rows(partition, keys_, summarizer.of(values))
            self.rows += len(lines)
            progress.advance(len(lines))
            self._source.abort_if_blocking()

    def _begin_diff(self, pairs: int) -> None:
        self._opened.close()  # frees the buckets of an earlier attempt
        self._fields = [field.name for field in self.plan.value.fields]
        self._summarizer = self._new_summarizer(self._schema)
        size_bytes = pairs * (4 * len(self._fields) + 2 * PAIR_OVERHEAD_BYTES)
        count = size_bytes // BUCKET_BYTES // self.plan.partitions + 1
        kind = KeyedDiff if self.plan.key else KeylessDiff
        self._diff = kind(lambda: self._opened.enter_context(closing(HashBuckets(self._directory, count))))

    def _new_summarizer(self, schema_of: SchemaOf) -> Summarizer:
        layout = self.plan.value
        if layout.flat:
            return FlatSummarizer(layout.encoding, schema_of, self._fields, self._seed, layout.added_fields)
        return layout.encoding.summarizer(schema_of, self._fields, self._seed)

    def _schema(self, schema_id: int) -> str | None:
        """Returns None if the registry lacks the id, or now has another schema under it."""
        text = self._registry.schema(schema_id)
        return text if text and losses.is_as_written(self._waiter.states[self._destination], schema_id, text) else None

    def _read_topic(self, *, to_log_end: bool) -> int:
        """Reads on to the topic's end. Returns how many of those events belong to the snapshot."""
        spans = list(self._unread(self._topic_reader.spans(self._topic, to_log_end=to_log_end)))
        progress = _Progress(self._show, f"read of the topic {self._topic}", sum(len(span) for _, span in spans))
        seen = 0
        heard_at = time.monotonic()
        with closing(self._topic_reader.batches(self._topic, spans)) as batches:
            for batch in batches:
                if batch.offsets or batch.keys:
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > SILENCE_S_MAX:
                    raise Inconclusive("a Kafka transaction stays open in its topic")
                seen += self._add(batch, self._summarizer.of_records(batch))
                progress.advance(len(batch.offsets))
        return seen

    def _unread(self, spans: dict[int, range]) -> Iterator[tuple[int, range]]:
        """Yields each partition's unread offsets, split where the snapshot was taken.

        Partition 0 comes last, since it holds a keyless table's `t` event, which must be applied after the others.
        """
        for number in sorted(spans, reverse=True):
            start = self._read_to.get(number, 0)
            stop = spans[number].stop
            cut = min(max(start, self._before.get(number, range(0)).stop), stop)
            yield from ((number, range(start, cut)), (number, range(max(start, cut), stop)))
            self._read_to[number] = max(start, stop)

    def _add(self, batch: FetchedRecords, events: list[EventSummary]) -> int:
        sees = self.snapshot.sees
        running = self._running
        is_old = batch.offsets.start < self._before.get(batch.partition, range(0)).stop
        if is_old and running.isdisjoint(map(itemgetter(1), events)):
            self._diff.add_events(batch.partition, batch.keys, events)
            return len(events)
        seen = [(is_old and xid not in running) or (xid is not None and sees(xid)) for _, xid, _, _ in events]
        # A tombstone has no transaction id. It only repeats the delete before it, so it is never a later event.
        later = [not is_seen and op != 0 for is_seen, (op, _, _, _) in zip(seen, events, strict=True)]
        for chosen, add in ((seen, self._diff.add_events), (later, self._diff.add_later_events)):
            add(batch.partition, list(compress(batch.keys, chosen)), list(compress(events, chosen)))
        return sum(seen)


class _Progress:
    def __init__(self, show: Callable[[list[JobProgress]], None], description: str, estimate: int) -> None:
        self._show = show
        self._meter = ProgressMeter(description)
        now = time.monotonic()
        self._show_interval = Interval(SHOW_INTERVAL_S, first_at=now + SHOW_INTERVAL_S)
        self._done = 0
        self._meter.begin(now, 0, estimate)
        show([JobProgress(description, 0, estimate or None, 0.0, None)])

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        if self._show_interval.has_passed(now):
            self._show([self._meter.progress(now, self._done)])
