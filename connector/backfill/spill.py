"""The sets of keys that a sweep keeps on disk, since they may not fit in memory."""

from collections.abc import Iterable, Iterator, Mapping

from connector.tempfiles import on_disk, temporary_database


class KeySet:
    """A set of keys in a temporary database. Serves one thread."""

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
        """Applies one batch of the topic. `row_count` is how many of its records are rows and not deletes."""
        keys = sorted(is_live)
        database = self._database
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
        """In order: each batch's offsets, and whether each of its rows is the last record of its key."""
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
