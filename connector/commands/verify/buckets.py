"""Pairs that are sorted into piles on disk, so that one pile at a time fits in memory."""

import marshal
import os
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from connector.backfill.spill import on_disk

PENDING_BYTES_MAX = 32 << 20
PAIR_OVERHEAD_BYTES = 120

# Each chunk begins with the place and size of its pile's chunk before, so memory holds only the last.
_LINK = struct.Struct("=QQ")


class HashBuckets:
    """Pairs with the same name and partition end up in one pile, in the order in which they came."""

    def __init__(self, directory: str | None, per_partition: int) -> None:
        with on_disk():
            self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 - until `close`
        self._per_partition = per_partition
        self._pending: dict[int, list[list[Any]]] = {}
        self._pending_bytes = 0
        self._last: dict[tuple[int, int], tuple[int, int]] = {}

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
        self._pending, self._pending_bytes, self._last = {}, 0, {}

    def places(self) -> set[tuple[int, int]]:
        """The partition and number of each pile that has pairs."""
        self._write()
        return set(self._last)

    def bucket(self, place: tuple[int, int]) -> Iterator[tuple[bytes, Any]]:
        """Call `places` first."""
        descriptor, chunks, (at, size) = self._file.fileno(), [], self._last.get(place, (0, 0))
        while size:
            chunks.append((at + _LINK.size, size))
            at, size = _LINK.unpack(os.pread(descriptor, _LINK.size, at))
        return chain.from_iterable(_pairs(os.pread(descriptor, size, at)) for at, size in reversed(chunks))

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()

    def _write(self) -> None:
        with on_disk():
            for partition, buckets in self._pending.items():
                for number, bucket in enumerate(buckets):
                    if bucket:
                        at, chunk = self._file.tell(), marshal.dumps(bucket, 2)  # the last version without references
                        self._file.write(_LINK.pack(*self._last.get((partition, number), (0, 0))) + chunk)
                        self._last[partition, number] = at, len(chunk)
            self._file.flush()
        self._pending, self._pending_bytes = {}, 0


def _pairs(chunk: bytes) -> Iterator[tuple[bytes, Any]]:
    flat = iter(marshal.loads(chunk))
    return zip(flat, flat, strict=True)
