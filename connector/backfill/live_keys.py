"""Finds the keys that are live in a topic, and the offsets from which a later sweep can find them again.

For each partition, those offsets are a few spans, and then everything from one offset on: the open start. Below it,

- the spans hold the last record of each live key, so none is missed, and
- they hold no row of a dead key, so none seems live because its delete was skipped.

Both are facts about the topic alone. They stay true as records are appended, compacted or expired.
Where live keys are scattered over more spans than may be stored, the open start is at the first span that did not fit.

Shown by tests/unit/backfill/test_live_keys.py.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing

from connector import ports
from connector.backfill.spill import LiveKeys
from connector.backfill.workers import Steps
from connector.events.encodings.summary import DELETE, TOMBSTONE
from connector.events.flat_summary import Summarizer
from connector.model.records import FetchedRecords
from connector.tables.losses import offsets_of

LiveOffsets = dict[int, tuple[int, ...]]

SPANS_MAX = 256  # of a topic; they are stored with the table's state
PARTS_MAX = 4096  # that a batch is split into at once; in a compacted log, a batch can cover millions of offsets


class TopicScan:
    def __init__(
        self,
        reader: ports.RecordReader,
        summarizer: Summarizer,
        topic: str,
        partitions: int,
        key_head: bytes,
        live: LiveKeys,
    ) -> None:
        self._reader = reader
        self._summarizer = summarizer
        self._topic = topic
        self._partitions = partitions
        self._key_head = key_head  # what each of our keys begins with
        self._live = live
        self._ends: dict[int, int] = {}
        self.log_shrank = False
        self.records_read = 0

    def read(self, stored: Mapping[int, Sequence[int]]) -> Steps:
        logs = self._logs()
        if _is_past_the_end(stored, logs):
            stored = {}  # the offsets belong to an earlier topic with this name
        yield from self._read(logs, stored)

    def read_on(self) -> Steps:
        """Reads the records that were written since the last read."""
        logs = self._logs()
        unread = {number: (end,) for number, end in self._ends.items()}
        self.log_shrank = _is_past_the_end(unread, logs)
        yield from self._read(logs, unread)

    def live_offsets(self) -> Generator[bool, None, LiveOffsets]:
        offsets = {}
        for number, end in self._ends.items():
            spans = _Spans(max(1, SPANS_MAX // len(self._ends)))
            for span, is_all_live in self._live.batches_with_live_keys(number):
                if is_all_live:
                    spans.keep(span)
                else:
                    yield from self._keep_live_parts(number, [span], spans)
                if spans.open_start is not None:
                    break
            offsets[number] = (*spans.bounds, end if spans.open_start is None else spans.open_start)
        return offsets

    def _logs(self) -> dict[int, range]:
        logs = offsets_of(self._topic, self._reader)
        return {number: log for number, log in logs.items() if number < self._partitions}

    def _read(self, logs: dict[int, range], offsets: Mapping[int, Sequence[int]]) -> Steps:
        spans = [(number, span) for number, log in logs.items() for span in _within(log, offsets.get(number, (0,)))]
        with closing(self._reader.batches(self._topic, spans)) as batches:
            for batch in batches:
                if batch.keys:
                    records = self._records(batch)
                    rows = sum(is_row for _, is_row in records)
                    self._live.take_in(batch.partition, batch.offsets, dict(records), rows)
                yield bool(batch.offsets)
        self._ends = {number: log.stop for number, log in logs.items()}

    def _keep_live_parts(self, number: int, parts: list[range], spans: "_Spans") -> Steps:
        """Adds the parts that hold only live rows to `spans`.

        A batch does not say which record has which offset. So one with live and dead rows is read again, in smaller
        parts.
        """
        found: list[tuple[range, bool, bool]] = []
        with closing(self._reader.batches(self._topic, [(number, part) for part in parts])) as batches:
            for batch in batches:
                are_live = [key in self._live for key, is_row in self._records(batch) if is_row]
                found.append((batch.offsets, any(are_live), not all(are_live)))
                yield bool(batch.offsets)
        for offsets, has_live, has_dead in found:
            if spans.open_start is not None:
                return
            if has_live and has_dead:
                size = math.ceil(len(offsets) / PARTS_MAX)
                smaller = [offsets[at : at + size] for at in range(0, len(offsets), size)]
                yield from self._keep_live_parts(number, smaller, spans)
            elif has_live:
                spans.keep(offsets)
            elif not has_dead:
                spans.may_keep(offsets)

    def _records(self, batch: FetchedRecords) -> list[tuple[bytes, bool]]:
        """For each record with our key schema: its key, and whether it leaves that key live."""
        self.records_read += len(batch.keys)
        records = []
        for key, summary in zip(batch.keys, self._summarizer.of_records(batch), strict=True):
            if key is not None and key.startswith(self._key_head):
                # A value that cannot be read counts as a row: a second delete does less harm than a key that stays.
                records.append((key, summary is not TOMBSTONE and summary[0] != DELETE))
        return records


class _Spans:
    """Joins rising ranges into spans. An offset that is not mentioned is in none."""

    def __init__(self, count_max: int) -> None:
        self._count_max = count_max
        self._reach: int | None = None  # how far the last span may grow
        self.bounds: list[int] = []
        self.open_start: int | None = None  # where the first range begins that did not fit in `count_max` spans

    def keep(self, offsets: range) -> None:
        if offsets.start == self._reach:
            self.bounds[-1] = offsets.stop
        elif len(self.bounds) < 2 * self._count_max:
            self.bounds += [offsets.start, offsets.stop]
        else:
            self.open_start = offsets.start
        self._reach = offsets.stop

    def may_keep(self, offsets: range) -> None:
        if offsets and offsets.start == self._reach:
            self._reach = offsets.stop


def _is_past_the_end(offsets: Mapping[int, Sequence[int]], logs: dict[int, range]) -> bool:
    return any(number not in logs or bounds[-1] > logs[number].stop for number, bounds in offsets.items())


def _within(log: range, bounds: Iterable[int]) -> Iterator[range]:
    closed = [*bounds, log.stop]
    for start, stop in zip(closed[::2], closed[1::2], strict=True):
        if span := range(max(start, log.start), stop):
            yield span
