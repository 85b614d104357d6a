"""Bounds what a start reads of a compacted topic, however seldom the broker compacts it.

Once enough has been written, all live records are written again: a snapshot. Its last record has their count in a
header, and a reader starts that many records back. Compaction can only make that start earlier.

If we die here: a snapshot without its last record has no header, and so only repeats values.

Shown by tests/unit/state/test_snapshots.py and tests/system/kafka/test_checkpoint.py.
"""

from collections.abc import Iterable

from connector.model.records import Record, with_headers

HEADER = "walferry.snapshot"
BYTES_MIN = 4 << 20
GROWTH = 4  # times the live records' bytes, so that snapshots are a small share of all writes
OVERHEAD_BYTES = 200  # reading a record and its transaction's marker costs as much as this many bytes

Entry = tuple[bytes | None, bytes | None]  # a key and its value


class LatestValues:
    """Of a topic with one partition. It must be given all entries from a snapshot or the topic's start on."""

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.by_key: dict[bytes, bytes] = {}
        self._live_bytes = 0
        self._read_bytes = 0  # what a start would read now
        self.update(entries)

    def update(self, entries: Iterable[Entry]) -> None:
        for key, value in entries:
            self._read_bytes += _size(value)
            if key is None:
                continue
            if key in self.by_key:
                self._live_bytes -= _size(self.by_key[key])
            if value is None:
                self.by_key.pop(key, None)
            else:
                self.by_key[key] = value
                self._live_bytes += _size(value)

    def replace(self, records: Iterable[Record]) -> None:
        """For a topic whose records must be encoded anew before they are repeated."""
        self.by_key = {key: value for _, value, key, *_ in records if key is not None and value is not None}
        self._live_bytes = sum(map(_size, self.by_key.values()))

    def take_snapshot(self, topic: str) -> list[Record]:
        """Empty unless one is due."""
        if not self.by_key or self._read_bytes < max(BYTES_MIN, GROWTH * self._live_bytes):
            return []
        self._read_bytes = self._live_bytes
        records: list[Record] = [(topic, value, key, 0) for key, value in self.by_key.items()]
        return [*records[:-1], with_headers(records[-1], [(HEADER, b"%d" % len(records))])]


def _size(value: bytes | None) -> int:
    return OVERHEAD_BYTES + len(value or b"")
