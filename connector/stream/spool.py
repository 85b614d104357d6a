"""Files that keep the messages of undecided transactions. They have no names, and need not survive us."""

import errno
import marshal
import struct
import tempfile
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from connector.errors import BadSetting

_IN_MEMORY_BYTES = 64 << 10
_HEAD = struct.Struct("=II")  # of a frame: its subtransaction, and its size


def check_directory(directory: str | None) -> None:
    if directory is None:
        return
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise BadSetting(
                ("spool", "directory"), f"cannot be written: {error.strerror}.", "name a writable folder."
            ) from None


class SpoolQuota:
    """The room that all spools share."""

    def __init__(self, directory: str | None, bytes_max: int) -> None:
        self.directory = directory
        self.bytes_max = bytes_max
        self.used_bytes = 0


class Spool:
    """One transaction's messages, in frames. One that finds no room forgets them all, and says why in `overflow`."""

    def __init__(self, quota: SpoolQuota, xid: int) -> None:
        self._quota = quota
        self.xid = xid
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=quota.directory)  # noqa: SIM115 - until `close`
        self._size = 0
        # Where each subtransaction began that is younger than all before it. Ids count from the top one, as they wrap.
        self._subxids, self._offsets = array("I"), array("Q")
        self.overflow: str | None = None

    def write(self, subxid: int, messages: list[bytes]) -> None:
        if self.overflow or not messages:
            return
        if (age := (subxid - self.xid) % 2**32) > (self._subxids[-1] if self._subxids else 0):
            self._subxids.append(age)
            self._offsets.append(self._size)
        frame = marshal.dumps(messages)
        frame = _HEAD.pack(subxid, len(frame)) + frame
        if self._quota.used_bytes + len(frame) > self._quota.bytes_max:
            self._give_up("`spool.max_bytes` is reached")
            return
        try:
            self._file.write(frame)
            self._file.flush()  # so that a full disk shows now, and never in the middle of a replay
        except OSError as error:
            self._give_up(str(error))
        else:
            self._resize(self._size + len(frame))

    def roll_back(self, subxid: int) -> None:
        """All from its first message on goes: whatever is younger and came before its end was inside it."""
        at = bisect_left(self._subxids, (subxid - self.xid) % 2**32)
        if self.overflow or at == len(self._subxids):
            return
        self._resize(self._offsets[at])
        del self._subxids[at:], self._offsets[at:]
        try:
            self._file.seek(self._size)
            self._file.truncate()
        except OSError as error:
            self._give_up(str(error))

    def subxids(self) -> Iterator[int]:
        """Those that have frames, some more than once."""
        at = 0 if self._subxids else self._size
        while at < self._size:
            self._file.seek(at)
            subxid, size = _HEAD.unpack(self._file.read(_HEAD.size))
            at += _HEAD.size + size
            if subxid != self.xid:
                yield subxid

    def frames(self) -> Iterator[tuple[int, list[bytes]]]:
        self._file.seek(0)
        left = self._size
        while left:
            subxid, size = _HEAD.unpack(self._file.read(_HEAD.size))
            yield subxid, marshal.loads(self._file.read(size))
            left -= _HEAD.size + size

    def close(self) -> None:
        self._resize(0)
        del self._subxids[:], self._offsets[:]
        with suppress(OSError):
            self._file.close()

    def _resize(self, size: int) -> None:
        self._quota.used_bytes += size - self._size
        self._size = size

    def _give_up(self, reason: str) -> None:
        self.overflow = reason
        self.close()
