"""Sweep after sweep over a random log, each from the offsets that the last one stored."""

import random
from contextlib import closing
from types import SimpleNamespace

import pytest

from connector.backfill import live_keys
from connector.backfill.live_keys import TopicScan
from connector.backfill.spill import LiveKeys
from connector.errors import Transient
from connector.events.encodings.avro.encoding import NATIVE_AVRO
from connector.model.records import FetchedRecords

ROW = b"a row whose schema is lost"


class Log:
    """One partition, with a hole for each commit marker. It is also its reader."""

    def __init__(self, batch_offsets=7):
        self.records, self.start, self.end, self.read_count = {}, 0, 0, 0
        self._batch_offsets = batch_offsets

    def commit(self, ids, value):
        for id_ in ids:
            self.records[self.end] = b"\0\0\0\0\1%d" % id_, value
            self.end += 1
        self.end += 1

    def compact(self, below):
        last = {key: at for at, (key, _) in self.records.items()}
        self.records = {at: (k, v) for at, (k, v) in self.records.items() if at >= below or (last[k] == at and v)}

    def expire(self, below):
        self.start = max(self.start, below)
        self.records = {at: record for at, record in self.records.items() if at >= below}

    def live_ids(self):
        return {int(key[5:]) for key, value in dict(self.records.values()).items() if value}

    def spans(self, topic, *, to_log_end):
        return {0: range(self.start, self.end)}

    def batches(self, topic, spans):
        for number, span in spans:
            assert self.start <= span.start < span.stop <= self.end
            for first in range(0, len(span), self._batch_offsets):
                offsets = span[first : first + self._batch_offsets]
                records = [self.records[at] for at in offsets if at in self.records]
                self.read_count += len(records)
                yield FetchedRecords(number, offsets, [key for key, _ in records], [value for _, value in records])


def outcome(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def sweep(log, stored, deleted=()):
    """Returns the ids that it found live, and the offsets to store."""
    with closing(LiveKeys(None)) as live:
        scan = TopicScan(log, NATIVE_AVRO.summarizer(lambda _: None), "t", 1, b"\0\0\0\0\1", live)
        outcome(scan.read(stored))
        found = {int(key[5:]) for keys in live.remaining(100) for key in keys}
        log.commit(sorted(found.intersection(deleted)), None)
        outcome(scan.read_on())
        return found, outcome(scan.live_offsets())


def test_a_topic_that_kafka_does_not_list_is_not_swept_as_an_empty_one():
    with pytest.raises(Transient, match="does not list the topic t"):
        sweep(SimpleNamespace(spans=lambda *_, **__: {}), {})


@pytest.mark.parametrize("spans_max", [1, 3, 256])
def test_the_stored_offsets_give_the_same_keys_as_the_whole_log(monkeypatch, spans_max):
    monkeypatch.setattr(live_keys, "SPANS_MAX", spans_max)
    monkeypatch.setattr(live_keys, "PARTS_MAX", 3)
    for seed in range(15):
        chance, log, stored = random.Random(seed), Log(), {}
        for _ in range(15):
            for _ in range(chance.randrange(6)):
                log.commit(chance.sample(range(40), chance.randrange(12)), chance.choice([ROW, ROW, None]))
            if chance.random() < 0.2:
                chance.choice([log.compact, log.compact, log.expire])(chance.randint(0, log.end))
            expected = log.live_ids()
            found, stored = sweep(log, stored, chance.sample(range(40), chance.randrange(40)))
            assert found == expected, seed
            assert len(stored[0]) <= 2 * spans_max + 1


def test_a_few_old_rows_among_dead_ones_are_all_that_is_read_again():
    log, old = Log(batch_offsets=500), {0, 700, 701, 2999}
    log.commit(range(3000), ROW)
    _, stored = sweep(log, {}, set(range(3000)) - old)
    log.read_count = 0
    assert sweep(log, stored)[0] == old
    assert log.read_count == len(old)


def test_old_versions_of_a_live_row_are_not_read_again():
    log = Log()
    for _ in range(1000):
        log.commit([1], ROW)
    _, stored = sweep(log, {})
    log.read_count = 0
    assert sweep(log, stored)[0] == {1}
    assert log.read_count < 10


def test_offsets_beyond_the_end_are_of_another_topic():
    log = Log()
    log.commit([1, 2, 3], ROW)
    assert sweep(log, {0: (1, 2, 50)})[0] == {1, 2, 3}


def test_a_batch_that_compaction_left_sparse_is_not_read_an_offset_at_a_time():
    log = Log(batch_offsets=10**6)
    log.commit([1, 2], ROW)
    log.end += 500_000
    log.commit([3], ROW)
    asked, batches = [], log.batches
    log.batches = lambda topic, spans: asked.extend(spans) or batches(topic, spans)
    _, stored = sweep(log, {}, {2})
    assert len(asked) < 10_000
    assert sweep(log, stored)[0] == {1, 3}
