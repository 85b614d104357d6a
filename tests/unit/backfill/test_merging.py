"""When a chunk may be merged into the stream. On real servers these moments are too short to meet at will."""

import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from connector.backfill import window
from connector.backfill.chunk_merger import ChunkMerger
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.failures import JobFailures
from connector.backfill.scheduler import BackfillScheduler
from connector.backfill.task_factory import TaskFactory
from connector.backfill.throttle import Throttle
from connector.backfill.workers import Worker
from connector.config import TableSettings
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.events.encodings import Encodings
from connector.events.encodings.avro.encoding import NATIVE_AVRO
from connector.events.envelopes.native.format import Native
from connector.model.names import TableName
from connector.model.reads import Page
from connector.model.tables import Attribute, ColumnType, RelationInfo, ReplicaIdentity, Table, UniqueIndex
from connector.model.wal import Snapshot
from connector.state.stored_tables import StoredTables
from connector.state.tables import CaptureState, FrozenKey
from connector.state.topics import InternalTopics
from connector.stream.changes import ChangeHandler
from connector.stream.dispatcher import Dispatcher, StopReason
from connector.stream.fast_path import FastPath
from connector.tables import keys
from connector.tables.captures import Capture, Captures
from connector.tables.encoder_factory import EncoderFactory
from connector.tables.encoders import EncoderCache
from connector.tables.jobs import BACKFILL, SWEEP
from connector.takeover.dedup import TakeoverDedup
from tests.support import wire
from tests.support.values import checkpoint

FORMAT = Native(Encodings(NATIVE_AVRO, NATIVE_AVRO))
NAME, INT = TableName("public", "t"), ColumnType("integer", "int4")
ID = Attribute(1, "id", INT, True, "", True, "1", False, {})
PRIMARY = UniqueIndex("t_pkey", ("id",), True, True, False)
TABLE = Table(
    RelationInfo(1, NAME, "r", True, ()), ReplicaIdentity.DEFAULT, (ID,), (PRIMARY,), 1, "", True, True, True, False
)
READ_AT = 500


class Bench:
    """A table with the keys 1 to 3, whose chunk has been read at READ_AT. It is also each adapter."""

    def __init__(self, job=BACKFILL):
        self.table, self.seen = TABLE, Snapshot(10, frozenset(), READ_AT)
        own, self.tracker = InternalTopics.under("p"), PositionTracker(checkpoint(confirm_lsn=100))
        self.batcher = Batcher(self.tracker, own, records_max=10**6, open_s_max=60)
        journal = Journal(self.batcher, self.tracker, own, time)
        text = FORMAT.first_key_schema("t", TABLE.row_type, ["id"], {})
        key = {"key": FrozenKey(schema_text=text, schema_id=1), "key_columns": keys.key_columns(TABLE, None)}
        state = CaptureState(
            id="1", topic="t", topic_chosen=True, table=NAME, oid=1, phase="streaming", partitions=1, **key
        )
        captures = Captures(StoredTables({"t": state}), self.batcher, self.tracker, own, journal, on_truncate="delete")
        self.capture = Capture(TableSettings(table="t"), {}, state, TABLE, True)
        captures.activate([self.capture])
        captures.plan_jobs(self.capture, job)
        settings = SimpleNamespace(postgres=SimpleNamespace(manage_publication=True))
        encoders = EncoderCache(EncoderFactory(settings, captures, FORMAT, "db", self, journal), self, self)
        bad_rows, writer = SimpleNamespace(harmless_bytes=10**6), SimpleNamespace(commits=0)
        worker, touched = Worker([], lambda: None), window.DedupWindow()
        throttle, self.response_s = Throttle(None), 0.0
        shared = {"captures": captures, "journal": journal}
        factory = TaskFactory(
            **shared,
            merger=ChunkMerger(encoders, bad_rows, None, self.batcher, self.tracker, writer, time),
            window=touched,
            format=FORMAT,
            topic_reader=None,
            registry=self,
            clock=time,
            directory=None,
        )
        self.backfills = BackfillScheduler(
            **shared,
            factory=factory,
            readers=[ChunkReader(worker, throttle, time, primary=self, source=self, scan_source=self, records_max=100)],
            throttle=throttle,
            window=touched,
            batcher=self.batcher,
            tracker=self.tracker,
            writer=writer,
            clock=time,
            failures=JobFailures(SimpleNamespace(holds_tables=False, on_bad_row=None), journal, time),
        )
        changes = ChangeHandler(
            **shared,
            outbox_topics=None,
            encoders=encoders,
            batcher=self.batcher,
            bad_rows=bad_rows,
            toast=SimpleNamespace(forget=list),
            backfills=self.backfills,
            dedup=TakeoverDedup(captures, journal, self.tracker, None),
            transaction_events=None,
        )
        self._dispatcher = Dispatcher(
            stream=None,
            tracker=self.tracker,
            batcher=self.batcher,
            encoders=encoders,
            changes=changes,
            hold_writer=None,
            transaction_events=None,
            logical_messages=None,
            fast_path=FastPath(
                batcher=self.batcher,
                backfills=self.backfills,
                dedup=changes.dedup,
                fetched=lambda *_: None,
                events=None,
                epoch=self.tracker.epoch,
                harmless_bytes=10**6,
            ),
            until_lsn=None,
        )
        self.backfills.advance()
        worker.step()

    def stream(self, *payloads, xid=10, commit_lsn=READ_AT):
        """One transaction, by default one that the chunk did not see."""
        relation = wire.relation(1, *NAME, [(a.number == 1, a.name, 23, -1) for a in self.table.attributes])
        framed = wire.begin(commit_lsn, xid), relation, *payloads, wire.commit(commit_lsn, commit_lsn + 10)
        self._dispatcher.load([wire.xlog(1, payload) for payload in framed], 0)
        assert self._dispatcher.run() is StopReason.BETWEEN_TRANSACTIONS
        self.backfills.advance()
        assert self._dispatcher.run() is StopReason.DONE

    def published(self):
        return [key[-1] // 2 for topic, value, key, _ in self.batcher.records if topic == "t" and value]

    def schema(self, schema_id):
        return None

    def register(self, subject, text):
        return 1

    def tables(self, oids, with_partitions):
        return {1: self.table}

    def is_altered_invisibly(self, oid, xid):
        return False

    def column_type(self, *_):
        return INT

    def writers(self):
        return {}

    def snapshot(self):
        return self.seen

    low_watermark = snapshot

    def has_caught_up(self, snapshot):
        return True

    @contextmanager
    def reading(self, oid):
        page = Page([b"1\n", b"2\n", b"3\n"], None)
        yield SimpleNamespace(table=TABLE, snapshot=self.seen, estimate=lambda *_: 3, page=lambda *_: page)


def insert(key):
    return wire.insert(1, [b"%d" % key])


def test_it_waits_for_the_changes_that_it_saw_and_leaves_out_keys_that_later_ones_touched():
    bench = Bench()
    bench.stream(insert(1), xid=9, commit_lsn=200)
    assert bench.published() == [1]
    bench.stream(wire.delete(1, [b"2"]))
    assert bench.published() == [1, 2, 1, 3]


def test_a_truncate_discards_it():
    bench = Bench()
    bench.stream(wire.truncate(1))
    assert bench.published() == []


def test_a_later_shape_in_the_stream_discards_it():
    bench = Bench()
    bench.table = replace(TABLE, attributes=(ID, replace(ID, number=2, name="added")))
    bench.stream(wire.insert(1, [b"9", None]))
    assert bench.published() == [9]


@pytest.mark.parametrize(("keys_max", "published"), [(2, [8, 9, 1, 2, 3]), (1, [8, 9])])
def test_more_touched_keys_than_are_remembered_discard_it(monkeypatch, keys_max, published):
    monkeypatch.setattr(window, "KEYS_MAX", keys_max)
    bench = Bench()
    bench.stream(insert(8), insert(9))
    assert bench.published() == published


def test_truncates_let_a_running_sweep_finish_and_queue_one_more():
    bench = Bench(SWEEP)
    (running,) = bench.backfills.tasks["t"]
    for commit_lsn in (200, 300):
        bench.stream(wire.truncate(1), commit_lsn=commit_lsn)
    assert (bench.backfills.tasks["t"], running.cancelled, len(bench.capture.state.jobs)) == ([running], False, 2)
