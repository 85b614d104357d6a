"""Files that keep the messages of undecided transactions. They have no names, and need not survive us."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator

from connector.tempfiles import FrameFile, frame


class SpoolQuota:
    """The disk space that all spools share."""

    def __init__(self, directory: str | None, bytes_max: int) -> None:
        self.directory = directory
        self.bytes_max = bytes_max
        self.used_bytes = 0


class Spool:
    """One transaction's messages, in frames that are tagged with their subtransactions.

    A spool that runs out of space drops all its messages, and says why in `overflow`.
    """

    def __init__(self, quota: SpoolQuota, xid: int) -> None:
        self._quota = quota
        self.xid = xid
        self._file = FrameFile(quota.directory)
        self._counted_bytes = 0  # against the quota
        # Each subtransaction that is younger than all before it, and where it begins in the file.
        # Ids wrap around, so they are stored as distances from the top transaction's.
        self._subxids = array("I")
        self._offsets = array("Q")
        self.overflow: str | None = None

    def write(self, subxid: int, messages: list[bytes]) -> None:
        if self.overflow or not messages:
            return
        distance = (subxid - self.xid) % 2**32
        if distance > (self._subxids[-1] if self._subxids else 0):
            self._subxids.append(distance)
            self._offsets.append(self._file.size)
        framed = frame(subxid, messages)
        if self._quota.used_bytes + len(framed) > self._quota.bytes_max:
            self._give_up("`spool.max_bytes` is reached")
            return
        try:
            self._file.append(framed)
            self._file.flush()  # so that a full disk shows now, and never in the middle of a replay
        except OSError as error:
            self._give_up(str(error))
        self._update_quota()

    def roll_back(self, subxid: int) -> None:
        """Drops all from the subtransaction's first message on. Any younger one since then was nested in it."""
        at = bisect_left(self._subxids, (subxid - self.xid) % 2**32)
        if self.overflow or at == len(self._subxids):
            return
        offset = self._offsets[at]
        del self._subxids[at:], self._offsets[at:]
        try:
            self._file.truncate(offset)
        except OSError as error:
            self._give_up(str(error))
        self._update_quota()

    def subxids(self) -> Iterator[int]:
        """The subtransactions that have frames, some more than once."""
        offset = 0 if self._subxids else self._file.size
        while offset < self._file.size:
            subxid, offset = self._file.tag_at(offset)
            if subxid != self.xid:
                yield subxid

    def frames(self) -> Iterator[tuple[int, list[bytes]]]:
        offset = 0
        while offset < self._file.size:
            subxid, messages, offset = self._file.read(offset)
            yield subxid, messages

    def close(self) -> None:
        del self._subxids[:], self._offsets[:]
        self._file.close()
        self._update_quota()

    def _update_quota(self) -> None:
        self._quota.used_bytes += self._file.size - self._counted_bytes
        self._counted_bytes = self._file.size

    def _give_up(self, reason: str) -> None:
        self.overflow = reason
        self.close()
