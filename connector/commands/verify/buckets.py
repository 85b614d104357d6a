"""Pairs that are hashed into buckets on disk, so that one bucket at a time fits in memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from connector.tempfiles import FrameFile, frame, on_disk

PENDING_BYTES_MAX = 32 << 20
PAIR_OVERHEAD_BYTES = 120

BucketId = tuple[int, int]  # the partition, and the bucket's number within it

# Each frame is tagged with the offset of its bucket's previous frame, so memory holds only the last offset.
_NO_FRAME = 2**64 - 1


class HashBuckets:
    """Pairs with the same first element and partition end up in one bucket, in the order in which they came."""

    def __init__(self, directory: str | None, per_partition: int) -> None:
        self._file = FrameFile(directory)
        self._per_partition = per_partition
        self._pending: dict[int, list[list[Any]]] = {}
        self._pending_bytes = 0
        self._last_frames: dict[BucketId, int] = {}

    def add(self, partition: int, pairs: Iterable[tuple[bytes, Any]], size_bytes: int) -> None:
        """`size_bytes` is about what they take in memory."""
        count = self._per_partition
        buckets = self._pending.get(partition) or self._pending.setdefault(partition, [[] for _ in range(count)])
        for pair in pairs:
            buckets[hash(pair[0]) % count] += pair
        self._pending_bytes += size_bytes
        if self._pending_bytes >= PENDING_BYTES_MAX:
            self._write()

    def clear(self) -> None:
        self._pending = {}
        self._pending_bytes = 0
        self._last_frames = {}

    def filled(self) -> set[BucketId]:
        """The buckets that have pairs."""
        self._write()
        return set(self._last_frames)

    def bucket(self, bucket_id: BucketId) -> Iterator[tuple[bytes, Any]]:
        """Call `filled` first."""
        offsets = []
        offset = self._last_frames.get(bucket_id, _NO_FRAME)
        while offset != _NO_FRAME:
            offsets.append(offset)
            offset, _ = self._file.tag_at(offset)
        return chain.from_iterable(map(self._pairs_at, reversed(offsets)))

    def close(self) -> None:
        self._file.close()

    def _pairs_at(self, offset: int) -> Iterator[tuple[bytes, Any]]:
        _, values, _ = self._file.read(offset)
        flat = iter(values)
        return zip(flat, flat, strict=True)

    def _write(self) -> None:
        with on_disk():
            for partition, buckets in self._pending.items():
                for number, bucket in enumerate(buckets):
                    if bucket:
                        previous = self._last_frames.get((partition, number), _NO_FRAME)
                        self._last_frames[partition, number] = self._file.size
                        self._file.append(frame(previous, bucket))
            self._file.flush()
        self._pending = {}
        self._pending_bytes = 0
