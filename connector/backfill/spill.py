"""What a backfill or a sweep cannot keep in memory. The files have no names, so they go when the process does."""

import marshal
import os
import sqlite3
import struct
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from connector.errors import Fatal
from connector.model.records import Record

_HELD = struct.Struct("=II")  # xid, size
_IN_MEMORY_BYTES = 64 << 10


class KeySet:
    """Serves one thread."""

    def __init__(self, directory: str | None) -> None:
        self._database = temporary_database(directory, "CREATE TABLE keys (key BLOB PRIMARY KEY) WITHOUT ROWID")

    def add(self, keys: Iterable[bytes]) -> None:
        with on_disk():
            self._database.executemany("INSERT OR IGNORE INTO keys VALUES (?)", zip(sorted(keys)))

    def __contains__(self, key: bytes) -> bool:
        with on_disk():
            return bool(self._database.execute("SELECT 1 FROM keys WHERE key = ?", [key]).fetchone())

    def close(self) -> None:
        self._database.close()


class LiveKeys:
    """A topic's live keys, each with the batch that has its last record. Serves one thread."""

    def __init__(self, directory: str | None) -> None:
        self._database = temporary_database(
            directory,
            "CREATE TABLE keys (key BLOB PRIMARY KEY, batch INT, in_table INT) WITHOUT ROWID;"
            "CREATE TABLE batches (id INTEGER PRIMARY KEY, part INT, start INT, stop INT, row_count INT, live INT)",
        )
        self._is_counted = False

    def take_in(self, partition: int, offsets: range, is_live: Mapping[bytes, bool], row_count: int) -> None:
        """One batch, of whose records `row_count` are rows and not deletes."""
        keys, database = sorted(is_live), self._database
        with on_disk():
            described = partition, offsets.start, offsets.stop, row_count
            batch = database.execute("INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, 0)", described).lastrowid
            live = ((key, batch) for key in keys if is_live[key])
            database.executemany("INSERT OR REPLACE INTO keys VALUES (?, ?, 0)", live)
            database.executemany("DELETE FROM keys WHERE key = ?", ((key,) for key in keys if not is_live[key]))
        self._is_counted = False

    def subtract(self, keys: Iterable[bytes]) -> int:
        """Marks keys that the table has too. Returns how many of them were live and unmarked."""
        with on_disk():
            statement = "UPDATE keys SET in_table = 1 WHERE key = ? AND NOT in_table"
            return self._database.executemany(statement, zip(sorted(keys))).rowcount

    def __contains__(self, key: bytes) -> bool:
        with on_disk():
            return bool(self._database.execute("SELECT 1 FROM keys WHERE key = ?", [key]).fetchone())

    def __len__(self) -> int:
        with on_disk():
            return int(self._database.execute("SELECT count(*) FROM keys").fetchone()[0])

    def remaining(self, size: int) -> Iterator[list[bytes]]:
        with on_disk():
            rows = self._database.execute("SELECT key FROM keys WHERE NOT in_table")
            while some := rows.fetchmany(size):
                yield [key for (key,) in some]

    def batches_with_live_keys(self, partition: int) -> Iterator[tuple[range, bool]]:
        """In order: each one's offsets, and whether each of its rows is the last record of its key."""
        with on_disk():
            if not self._is_counted:
                self._count_by_batch()
            query = "SELECT start, stop, live = row_count FROM batches WHERE part = ? AND live > 0 ORDER BY id"
            for start, stop, is_all_live in self._database.execute(query, [partition]):
                yield range(start, stop), bool(is_all_live)

    def close(self) -> None:
        self._database.close()

    def _count_by_batch(self) -> None:
        # GROUP BY would sort all keys, in a file outside `spool.directory`.
        self._database.execute("UPDATE batches SET live = 0")
        self._database.execute(
            "INSERT INTO batches (id) SELECT batch FROM keys WHERE true ON CONFLICT (id) DO UPDATE SET live = live + 1"
        )
        self._is_counted = True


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
