"""The same messages go through the slow path, the reference stream encoder and the compiled one."""

import gc
import random
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from connector._native import transcoder as compiled
from connector.backfill.keyless import KeylessBackfill
from connector.backfill.waiting_changes import WaitingChanges
from connector.backfill.window import DedupWindow
from connector.config.table_settings import FlattenSettings
from connector.delivery.batcher import Batcher, Flush
from connector.delivery.position import PositionTracker
from connector.events import _reference, _stream_encoder, metadata
from connector.events.encodings import Encodings
from connector.events.envelopes.flat import flattened
from connector.events.plan import ColumnOptions
from connector.events.runs import ALL_PASS, ALL_WAIT, Admission, WaitingRows
from connector.model.names import TableName
from connector.model.tables import ColumnType
from connector.model.wal import Snapshot
from connector.state.tables import Job
from connector.state.topics import InternalTopics
from connector.stream import fast_path
from connector.stream.changes import ChangeHandler
from connector.stream.dispatcher import Dispatcher, StopReason
from connector.stream.spool import SpoolQuota
from connector.stream.transaction_events import TransactionEvents
from connector.stream.transactions import TransactionAssembler
from connector.tables.counts import TableCounts
from tests.support import twins, wire
from tests.support.values import checkpoint

COMPILED = compiled.Transcoder, compiled.StreamEncoder
REFERENCE = _reference.Transcoder, _stream_encoder.StreamEncoder
FORMATS = [
    *(("native", name) for name in twins.NATIVE_ENCODINGS),
    *(("debezium", name) for name in twins.CONNECT_ENCODINGS),
]
TEXT = ColumnType("text", "text")
PLAIN, MASKED, OBSERVED, KEYLESS, UNCAPTURED = 1, 2, 3, 4, 5
FLAT = {6: "tombstone", 7: "rewrite-with-tombstone", 8: "drop"}
OIDS = PLAIN, MASKED, OBSERVED, KEYLESS, UNCAPTURED, *FLAT
INSERTS_PASS = Admission(b"I")
ROW_BYTES_MAX = 20_000


def plan_of(oid, format_, encoding):
    options = {"c1": ColumnOptions(mask_secret=b"secret" * 20)} if oid == MASKED else {}
    if format_ == "native":
        plan = twins.plan_for([ColumnType("integer", "int4"), TEXT], int(oid != KEYLESS), 3, options, False, encoding)
    else:
        plan = twins.debezium_plan([TEXT], keyed=True, column_options=options, encoding=encoding)
    if deletes := FLAT.get(oid):
        plan = replace(plan, value=flattened(plan.value, FlattenSettings(deletes=deletes, headers=["op"]), plan.table))
    return replace(plan, topic=f"t{oid}", table=TableName("sché", f'T"{oid}'))


def event_encoder(format_, encoding):
    if format_ == "native":
        encodings = Encodings(*[twins.NATIVE_ENCODINGS[encoding]] * 2)
        return metadata.MetadataEncoder("tx", metadata.TRANSACTION_WITH_HOLDS, encodings, 8, 9)
    debezium = twins.debezium(encoding)
    return metadata.MetadataEncoder("tx", debezium.transaction, debezium.encodings, 8, 9)


class Bench:
    """It is also the backfills: two tables are observed, and of one of them only what `passing` says passes."""

    tasks = f"t{OBSERVED}", f"t{KEYLESS}"

    def __init__(
        self,
        twin,
        format_,
        encoding,
        *,
        has_events,
        is_fast=True,
        records_max=10**6,
        start=None,
        until=None,
        passing=INSERTS_PASS,
    ):
        self.passing = passing
        transcoder, stream_encoder = twin
        self.tracker = PositionTracker(start or checkpoint())
        self.batcher = Batcher(self.tracker, InternalTopics.under("p"), records_max=records_max, open_s_max=60)
        self.batches, self.sent_keys, self.waiting, self.by_oid = [], [], [], {}
        for oid in set(OIDS) - {UNCAPTURED}:
            plan = plan_of(oid, format_, encoding)
            self.by_oid[oid] = SimpleNamespace(
                destination=plan.topic,
                outbox=None,
                transcoder=transcoder(plan),
                plan=plan,
                row_type=SimpleNamespace(name=plan.table),
                capture=SimpleNamespace(counts=TableCounts()),
            )
        encoder = event_encoder(format_, encoding) if has_events else None
        events = encoder and TransactionEvents(encoder, self.batcher, self.tracker, shows_prepared=False)
        dedup = SimpleNamespace(is_possible=False)
        with patch.object(fast_path, "StreamEncoder", stream_encoder):
            fast = fast_path.FastPath(
                fetched=lambda _, xid, message: {1: b"fetched"} if (xid + len(message)) % 2 else None,
                batcher=self.batcher,
                backfills=self,
                dedup=dedup,
                events=encoder,
                epoch=self.tracker.epoch,
                harmless_bytes=ROW_BYTES_MAX,
            )
        changes = ChangeHandler(
            encoders=None,
            captures=None,
            batcher=self.batcher,
            journal=None,
            bad_rows=SimpleNamespace(
                harmless_bytes=ROW_BYTES_MAX, without_large=lambda *_: [], bad_row=lambda *_: None
            ),
            outbox_topics=None,
            toast=SimpleNamespace(fetch=lambda *_: {1: b"fetched"}, forget=lambda: None),
            backfills=self,
            dedup=dedup,
            transaction_events=events,
        )
        self.dispatcher = Dispatcher(
            stream=SimpleNamespace(answer=lambda _: None),
            tracker=self.tracker,
            batcher=self.batcher,
            encoders=SimpleNamespace(by_oid=self.by_oid, uncaptured={UNCAPTURED}, for_change=lambda *_: None),
            fast_path=fast if is_fast else SimpleNamespace(run=lambda *_: None),
            changes=changes,
            hold_writer=SimpleNamespace(held_capture=lambda _: None),
            transaction_events=events,
            logical_messages=None,
            until_lsn=until,
        )

    def admission(self, topic):
        if topic != f"t{KEYLESS}":
            return ALL_PASS
        return ALL_WAIT if self.waiting else self.passing

    def admit(self, encoder, transaction, records, tag):
        keys = {transaction.xid: [record[2] or b"" for record in records]}
        if not self.admission(encoder.destination).passes(tag, transaction.xid):
            self.keep_back(WaitingRows(encoder, {transaction.xid: records}, keys, tag == ord("I")))
            return False
        if encoder.destination in self.tasks:
            self.note_sent(encoder, keys)
        return True

    def keep_back(self, rows):
        self.waiting.append(rows)

    def note_sent(self, encoder, keys):
        self.sent_keys.append((encoder.destination, keys))

    def dispatch(self, messages):
        """False at `--until`."""
        self.dispatcher.load(messages, 1.5)
        for reason in iter(self.dispatcher.run, StopReason.DONE):
            if reason is StopReason.UNTIL:
                return False
            while reason is StopReason.BATCH_FULL and (flush := self.batcher.flush_for_room()):
                self.batches.append(self.batcher.take(flush, 0))
        return True

    def outcome(self, loads):
        for messages in loads:
            goes_on = self.dispatch(messages)
            self.batches.append((self.dispatcher.commit_us, self.dispatcher.in_backlog, self.tracker.previous_lsn))
            self.batches.append(self.batcher.take(Flush.COMMIT, 0))
            if not goes_on:
                break
        self.batches.append(self.batcher.take(Flush.CUT, 0))
        counts = [(it.rows, it.size_bytes, it.last_us) for it in (each.capture.counts for each in self.by_oid.values())]
        keys = sorted((topic, xid, key) for topic, by_xid in self.sent_keys for xid in by_xid for key in by_xid[xid])
        waiting = [
            (xid, record, key)
            for rows in self.waiting
            for xid, records in rows.records.items()
            for record, key in zip(records, rows.keys[xid], strict=True)
        ]
        return self.batches, counts, keys, waiting, all(rows.are_inserts for rows in self.waiting)


def random_row(chance):
    oid, key, other_key = chance.choice(OIDS), b"%d" % chance.randrange(9), b"%d" % chance.randrange(9)
    ordinary = [
        wire.insert(oid, [key, b"value"]),
        wire.update(oid, [key, None]),
        wire.update(oid, [key, b"moved"], [other_key, None]),
        wire.delete(oid, [key, None]),
    ]
    odd = [
        wire.update(oid, [key, wire.UNCHANGED]),
        wire.insert(oid, [None, b"no key"]),
        wire.insert(oid, [key, b"x" * ROW_BYTES_MAX]),
        wire.insert(oid, [key, b"x" * (ROW_BYTES_MAX - 50)]),
    ]
    return chance.choice(odd if chance.random() < 0.08 else ordinary)


def random_loads(chance):
    messages, lsn = [], 1000
    for xid in range(1, 25):
        payloads = [random_row(chance) for _ in range(chance.choice([0, 1, 1, 1, 2, 9]))]
        rows = [wire.xlog(lsn := lsn + chance.choice([0, 8]), payload) for payload in payloads]
        lsn += 10
        messages += wire.xlog(1, wire.begin(lsn, xid, chance.choice([0, xid, -(10**6)]))), *rows
        messages.append(wire.xlog(lsn + 5, wire.commit(lsn, lsn := lsn + 5)))
        if chance.random() < 0.1:
            messages.insert(chance.choice([len(messages), -1]), wire.keepalive(lsn))
    stops = sorted(chance.sample(range(len(messages)), 4))
    return [messages[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


@pytest.mark.parametrize(("format_", "encoding"), FORMATS)
@pytest.mark.parametrize("has_events", [False, True])
def test_all_paths_give_the_same_records_checkpoints_counts_and_keys(format_, encoding, has_events):
    for seed in range(12):
        chance = random.Random(seed)
        loads = random_loads(chance)
        options = {"records_max": chance.choice([4, 15, 10**6]), "until": chance.choice([None, None, 1300])}
        seen = Snapshot(2**32 + chance.randrange(25), frozenset({2**32 + chance.randrange(25)}), 0)
        options["passing"] = chance.choice([INSERTS_PASS, Admission(b"IUD", seen), Admission(b"")])
        for _ in range(2):  # the second time from a checkpoint on the way
            slow, reference, fast = (
                Bench(twin, format_, encoding, has_events=has_events, is_fast=is_fast, **options).outcome(loads)
                for twin, is_fast in ((COMPILED, False), (REFERENCE, True), (COMPILED, True))
            )
            assert slow == reference == fast
            stored = chance.choice([batch.checkpoint[1] for batch in slow[0] if hasattr(batch, "checkpoint")])
            options["start"] = start = type(checkpoint()).model_validate_json(stored)
            options["start"] = start.model_copy(update={"held_lsn": 1})  # so that all before it comes again


@pytest.mark.parametrize("garbled_at", range(3))
def test_the_twins_stop_at_the_same_garbled_message(garbled_at):
    pair, events, chance = (
        twins.Twins(plan_of(PLAIN, "debezium", "json")),
        event_encoder("debezium", "json"),
        random.Random(1),
    )
    whole = [wire.xlog(5, each) for each in (wire.begin(9, 7, 3), wire.insert(1, [b"1", b"v"]), wire.commit(9, 10))]
    stops = set()
    for at in range(len(whole[garbled_at]) + 1):
        for replacement in (b"", b"\0", b"\x7f", b"\xff", chance.randbytes(1), b"\0\0"):
            messages = list(whole)
            messages[garbled_at] = whole[garbled_at][:at] + replacement + whole[garbled_at][at + 1 :]
            stops.add(pair.agree_on_stream(messages, events)[0].stop)
    assert {garbled_at, 3} <= stops


def python_calls(action):
    calls = []
    gc.disable()  # a collection calls Hypothesis, and the finalizers of other tests' objects
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls


@pytest.mark.parametrize(("format_", "encoding"), FORMATS)
def test_python_runs_no_more_for_more_transactions(format_, encoding):
    def calls_for(transactions):
        messages = []
        for xid in range(1, transactions + 1):
            lsn = 1000 * xid
            row = wire.insert(OIDS[xid % len(OIDS)], [b"1", b"value"])
            messages += (wire.xlog(lsn, each) for each in (wire.begin(lsn, xid), row, wire.commit(lsn, lsn + 1)))
        bench = Bench(COMPILED, format_, encoding, has_events=True)
        calls = python_calls(lambda: bench.dispatch(messages))
        assert len(bench.batcher.records) == transactions // 8 * 7 * 3
        return len(calls)

    calls_for(16)  # fills the caches of schemas
    assert calls_for(16) == calls_for(200)


@pytest.mark.parametrize("rows_each", [1, 1000])
@pytest.mark.parametrize("passing", [INSERTS_PASS, Admission(b"IUD", Snapshot(10**6, frozenset(), 0))])
def test_python_runs_no_more_for_more_changes_of_a_keyless_table_in_its_backfill(rows_each, passing):
    changes = [wire.update(KEYLESS, [b"1", b"new"], [b"1", b"old"]), wire.delete(KEYLESS, [b"1", b"new"])]

    def calls_for(rows):
        messages = []
        for xid, first in enumerate(range(0, rows, rows_each), 1):
            payloads = [changes[at % 2] for at in range(first, min(first + rows_each, rows))]
            lsn = 1000 * xid
            messages += (wire.xlog(lsn, each) for each in (wire.begin(lsn, xid), *payloads, wire.commit(lsn, lsn + 1)))
        bench = Bench(COMPILED, "native", "avro", has_events=True, passing=passing)
        calls = python_calls(lambda: bench.dispatch(messages))
        waiting = [record for each in bench.waiting for records in each.records.values() for record in records]
        sent = [record for record in bench.batcher.records if record[0] != "tx"]
        assert (len(waiting), len(sent)) == ((0, rows) if passing.snapshot else (rows, 0))
        return len(calls)

    calls_for(10)
    assert calls_for(10) == calls_for(200)


def test_changes_that_waited_are_sent_in_order_with_no_python_for_each(tmp_path):
    def calls_for(transactions):
        waiting, sent = WaitingChanges(str(tmp_path)), []
        state = SimpleNamespace(topic="t", destination="t", oid=1, table="t", log_reason=None)
        backfill = KeylessBackfill(
            **dict.fromkeys(["barrier", "captures", "clock"]),
            capture=SimpleNamespace(state=state),
            job=Job(),
            merger=SimpleNamespace(send=lambda records, _: sent.extend(records)),
            window=DedupWindow(),
            waiting=waiting,
            truncates_empty_topic=True,
        )
        backfill._has_begun, backfill._snapshot = True, Snapshot(5, frozenset({2}), 0)
        xids = [*range(transactions, 0, -1), transactions]  # the last is another server's, with the same id
        waiting.begin(None)
        waiting.add({xid: [("t", b"%d" % xid, None, 0)] for xid in xids[:-1]}, are_inserts=False)
        waiting.add({xids[-1]: [("t", b"%d" % xids[-1], None, 0)]}, are_inserts=False)
        calls = python_calls(backfill.release)
        assert [int(record[1]) for record in sent] == [xid for xid in xids if xid not in (1, 3, 4)]
        return len(calls)

    assert calls_for(10) == calls_for(200)


def test_python_runs_no_more_for_more_rows_of_a_streamed_transaction():
    def calls_for(rows):
        changes = [wire.insert(PLAIN, [b"1", b"value"]), wire.update(MASKED, [b"1", b"value"])] * (rows // 2)
        block = [b"S\0\0\0\7\1", *(each[:1] + b"\0\0\0\7" + each[1:] for each in changes), b"E"]
        commit = b"c\0\0\0\7\0" + (1000).to_bytes(8) + (1010).to_bytes(8) + bytes(8)
        stream = SimpleNamespace(receive=lambda: messages, is_trickling=False)
        messages = [wire.xlog(900, payload) for payload in (*block, commit)]
        assembler = TransactionAssembler(stream, None, SpoolQuota(None, 10**9), 0, 18, None, streams_after_retry=True)
        bench = Bench(COMPILED, "native", "avro", has_events=False)
        calls = python_calls(lambda: bench.dispatch(assembler.receive()))
        assert len(bench.batcher.records) == rows
        return len(calls)

    assert calls_for(4) == calls_for(400)
