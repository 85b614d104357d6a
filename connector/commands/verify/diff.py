"""Holds a table's rows and its topic's events as fingerprints, and finds where they disagree.

The rows are those of one snapshot. An event counts if that snapshot saw its transaction, and is `later` otherwise.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from connector.commands.verify.buckets import PAIR_OVERHEAD_BYTES, HashBuckets
from connector.events.encodings import summary
from connector.events.encodings.summary import EventSummary
from connector.tables.jobs import KEYS_MAX

Keys = Sequence[bytes | None]


class Example(NamedTuple):
    key: bytes
    partition: int
    places: tuple[int, ...] = ()  # the indexes of the fields that differ


@dataclass
class Faults:
    count: int = 0
    examples: list[Example] = field(default_factory=list)

    def add(self, example: Example) -> None:
        self.count += 1
        if len(self.examples) < KEYS_MAX:
            self.examples.append(example)


@dataclass
class Differences:
    missing: Faults = field(default_factory=Faults)
    extra: Faults = field(default_factory=Faults)
    differing: Faults = field(default_factory=Faults)
    overtaken: int = 0  # keys that disagreed, but that have a later event

    def __bool__(self) -> bool:
        return bool(self.missing.count or self.extra.count or self.differing.count)


class Diff(ABC):
    def __init__(self, new_buckets: Callable[[], HashBuckets]) -> None:
        self._table = new_buckets()
        self._topic = new_buckets()
        self.is_void = False  # a later event has made the comparison meaningless

    @abstractmethod
    def add_rows(self, partition: int, keys: Keys, rows: Sequence[EventSummary]) -> None: ...

    @abstractmethod
    def add_events(self, partition: int, keys: Keys, events: Sequence[EventSummary]) -> None: ...

    @abstractmethod
    def add_later_events(self, partition: int, keys: Keys, events: Sequence[EventSummary]) -> None: ...

    @abstractmethod
    def differences(self) -> Differences: ...


class KeyedDiff(Diff):
    """Compares rows by key.

    A key with a later event is not reported: that event holds the whole row, and compaction may have removed the
    event before it.
    """

    def __init__(self, new_buckets: Callable[[], HashBuckets]) -> None:
        super().__init__(new_buckets)
        self._later = new_buckets()

    def add_rows(self, partition: int, keys: Keys, rows: Sequence[EventSummary]) -> None:
        self._add(self._table, partition, keys, rows)

    def add_events(self, partition: int, keys: Keys, events: Sequence[EventSummary]) -> None:
        self._add(self._topic, partition, keys, events)

    def add_later_events(self, partition: int, keys: Keys, events: Sequence[EventSummary]) -> None:
        self._add(self._later, partition, keys, events)

    def differences(self) -> Differences:
        found = Differences()
        self._later.filled()
        for bucket_id in sorted(self._table.filled() | self._topic.filled()):
            rows = dict(self._table.bucket(bucket_id))
            latest = dict(self._topic.bucket(bucket_id))
            if rows == latest:
                continue
            later = dict(self._later.bucket(bucket_id))
            for key in sorted({key for key, _ in rows.items() ^ latest.items()}):
                row = rows.get(key)
                event = latest.get(key)
                if row == event:
                    continue
                if key in later:
                    found.overtaken += 1
                elif row is None or event is None:
                    (found.extra if row is None else found.missing).add(Example(key, bucket_id[0]))
                else:
                    unequal = (at // 4 for at in range(0, len(event) - 3, 4) if row[at : at + 4] != event[at : at + 4])
                    found.differing.add(Example(key, bucket_id[0], tuple(unequal)))
        return found

    @staticmethod
    def _add(buckets: HashBuckets, partition: int, keys: Keys, events: Sequence[EventSummary]) -> None:
        if None in keys:  # a `t` event or another producer's record, which belongs to no row
            events = [event for key, event in zip(keys, events, strict=True) if key is not None]
            keys = [key for key in keys if key is not None]
        rows = [after if op in b"cur" else None for op, _, _, after in events]
        size_bytes = _size_bytes(events) + sum(map(len, keys))  # type: ignore[arg-type]
        buckets.add(partition, zip(keys, rows, strict=True), size_bytes)  # type: ignore[arg-type]


class KeylessDiff(Diff):
    """Equal rows cannot be told apart, so they are counted."""

    def add_rows(self, partition: int, keys: Keys, rows: Sequence[EventSummary]) -> None:
        self._table.add(0, [(row[3], 1) for row in rows], _size_bytes(rows))

    def add_events(self, partition: int, keys: Keys, events: Sequence[EventSummary]) -> None:
        counted: list[tuple[bytes, int]] = []
        for op, _, before, after in events:
            if op == summary.TRUNCATE:
                self._topic.clear()
                counted = []
            if op in b"ud":
                counted.append((before, -1))
            if op in b"cur":
                counted.append((after, 1))
        self._topic.add(0, counted, _size_bytes(events))

    def add_later_events(self, partition: int, keys: Keys, events: Sequence[EventSummary]) -> None:
        # A backfill takes the place of some streamed changes, which our snapshot may have seen.
        self.is_void |= any(op in b"rtd" and xid is None for op, xid, _, _ in events)

    def differences(self) -> Differences:
        found = Differences()
        for bucket_id in self._table.filled() | self._topic.filled():
            surplus = Counter[bytes]()
            for buckets, sign in ((self._topic, 1), (self._table, -1)):
                for row, count in buckets.bucket(bucket_id):
                    surplus[row] += sign * count
            found.extra.count += sum(count for count in surplus.values() if count > 0)
            found.missing.count -= sum(count for count in surplus.values() if count < 0)
        return found


def _size_bytes(events: Sequence[EventSummary]) -> int:
    return sum([len(event[3]) for event in events]) + len(events) * PAIR_OVERHEAD_BYTES
