"""Temporary files, for what does not fit in memory. They have no names, so they go when the process does."""

import errno
import marshal
import os
import sqlite3
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from connector.errors import BadSetting, Fatal

_IN_MEMORY_BYTES = 64 << 10
_FRAME_HEAD = struct.Struct("=QI")  # the tag, and the size of the value
_MARSHAL_VERSION = 2  # the last one that spends no time on finding shared objects


def frame(tag: int, value: Any) -> bytes:
    content = marshal.dumps(value, _MARSHAL_VERSION)
    return _FRAME_HEAD.pack(tag, len(content)) + content


class FrameFile:
    """A sequence of frames, each a value with a number as its tag. Any method may raise OSError."""

    def __init__(self, directory: str | None) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=directory)  # noqa: SIM115 - until `close`
        self._is_at_end = True  # a seek would flush the buffer, so appends avoid it
        self.size = 0

    def append(self, framed: bytes) -> None:
        if not self._is_at_end:
            self._file.seek(self.size)
            self._is_at_end = True
        self._file.write(framed)
        self.size += len(framed)

    def flush(self) -> None:
        self._file.flush()

    def truncate(self, size: int) -> None:
        self._is_at_end = False
        self.size = size
        self._file.truncate(size)

    def tag_at(self, offset: int) -> tuple[int, int]:
        """The tag of the frame that begins there, and where that frame ends."""
        self._is_at_end = False
        self._file.seek(offset)
        tag, size = _FRAME_HEAD.unpack(self._file.read(_FRAME_HEAD.size))
        return tag, offset + _FRAME_HEAD.size + size

    def read(self, offset: int) -> tuple[int, Any, int]:
        """The tag and the value of the frame that begins there, and where that frame ends."""
        tag, end = self.tag_at(offset)
        return tag, marshal.loads(self._file.read(end - offset - _FRAME_HEAD.size)), end

    def close(self) -> None:
        self.size = 0
        with suppress(OSError):
            self._file.close()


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


def temporary_database(directory: str | None, tables: str) -> sqlite3.Connection:
    with on_disk():
        descriptor, path = tempfile.mkstemp(prefix="walferry-", dir=directory)
        os.close(descriptor)
        try:
            database = sqlite3.connect(path, isolation_level=None)
            database.executescript(
                f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -8000; BEGIN; {tables}"
            )
            return database
        finally:
            Path(path).unlink()


@contextmanager
def on_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise Fatal(
            f"Cannot write a temporary file: {error}.", "point `spool.directory` at a writable folder with room."
        ) from None
