"""What a backfill or a sweep cannot keep in memory. The files have no names, so they go when the process does."""

import marshal
import os
import sqlite3
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from connector.errors import Fatal
from connector.model import Record

_HELD = struct.Struct("=II")  # xid, size
_IN_MEMORY_BYTES = 64 << 10


class KeySet:
    """Serves one thread."""

    def __init__(self, directory: str | None) -> None:
        with on_disk():
            descriptor, path = tempfile.mkstemp(prefix="walferry-", dir=directory)
            os.close(descriptor)
            try:
                self._database = sqlite3.connect(path, isolation_level=None)
                self._database.executescript(
                    "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -8000;"
                    " BEGIN; CREATE TABLE keys (key BLOB PRIMARY KEY) WITHOUT ROWID"
                )
            finally:
                Path(path).unlink()

    def add(self, keys: Iterable[bytes]) -> None:
        with on_disk():
            self._database.executemany("INSERT OR IGNORE INTO keys VALUES (?)", zip(sorted(keys)))

    def remove(self, keys: Iterable[bytes]) -> None:
        with on_disk():
            self._database.executemany("DELETE FROM keys WHERE key = ?", zip(sorted(keys)))

    def __contains__(self, key: bytes) -> bool:
        return bool(self._database.execute("SELECT 1 FROM keys WHERE key = ?", [key]).fetchone())

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM keys").fetchone()[0])

    @property
    def is_empty(self) -> bool:
        return not self._database.execute("SELECT 1 FROM keys LIMIT 1").fetchone()

    def batches(self, size: int) -> Iterator[list[bytes]]:
        rows = self._database.execute("SELECT key FROM keys")
        while batch := rows.fetchmany(size):
            yield [key for (key,) in batch]

    def close(self) -> None:
        self._database.close()


class HeldRecords:
    """A queue of records, each with its transaction's id."""

    def __init__(self, directory: str | None) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=directory)  # noqa: SIM115 - until `close`
        self._read_at = self._end = 0

    def extend(self, xid: int, records: Iterable[Record]) -> None:
        with on_disk():
            for content in map(marshal.dumps, records):
                self._end += self._file.write(_HELD.pack(xid, len(content)) + content)

    def take(self, bytes_max: int) -> list[tuple[int, Record]]:
        taken, stop = [], min(self._end, self._read_at + bytes_max)
        with on_disk():
            self._file.seek(self._read_at)
            while self._read_at < stop:
                xid, size = _HELD.unpack(self._file.read(_HELD.size))
                taken.append((xid, marshal.loads(self._file.read(size))))
                self._read_at += _HELD.size + size
            self._file.seek(self._end)
        return taken

    @property
    def is_empty(self) -> bool:
        return self._read_at == self._end

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()


@contextmanager
def on_disk() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise Fatal(
            f"Cannot write a temporary file: {error}.", "point `spool.directory` at a writable folder with room."
        ) from None
