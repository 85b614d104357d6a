"""Counts, in a temporary file, how often each row of a keyless table is in the topic and in the table."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from connector.events.encodings import Encoding, SchemaOf
from connector.events.encodings.summary import UNREADABLE
from connector.tempfiles import on_disk, temporary_database


class Event(NamedTuple):
    op: int
    xid: int | None
    before: bytes  # a hash of the row
    after: bytes
    is_readable: bool


class RowHashes:
    """Hashes the rows in events.

    A summary has four bytes for each column, too few to tell millions of rows apart. So events are read with two seeds.
    """

    def __init__(self, encoding: Encoding, fields: Sequence[str]) -> None:
        self._encoding = encoding
        self._fields = fields
        self._seeds = secrets.randbits(32), secrets.randbits(32)

    def reader(self, schema_of: SchemaOf) -> Callable[[Sequence[bytes | None]], list[Event]]:
        first, second = (self._encoding.summarizer(schema_of, self._fields, seed) for seed in self._seeds)

        def read(values: Sequence[bytes | None]) -> list[Event]:
            return [
                Event(op, xid, _hash(before + other[2]), _hash(after + other[3]), other is not UNREADABLE)
                for (op, xid, before, after), other in zip(first.of(values), second.of(values), strict=True)
            ]

        return read


class RowCounts:
    """Serves one thread."""

    def __init__(self, directory: str | None) -> None:
        self._database = temporary_database(
            directory,
            "CREATE TABLE counts (row BLOB PRIMARY KEY, in_table INT NOT NULL, in_topic INT NOT NULL) WITHOUT ROWID",
        )

    def add(self, rows: Iterable[tuple[bytes, int, int]]) -> None:
        """Each item is a row's hash, and what to add to its counts for the table and for the topic."""
        with on_disk():
            self._database.executemany(
                "INSERT INTO counts VALUES (?, ?, ?) ON CONFLICT (row) DO UPDATE"
                " SET in_table = in_table + excluded.in_table, in_topic = in_topic + excluded.in_topic",
                sorted(rows),
            )

    def clear_topic(self) -> None:
        with on_disk():
            self._database.execute("UPDATE counts SET in_topic = 0 WHERE in_topic <> 0")

    def differences(self) -> tuple[int, int]:
        """How many rows only the topic has, and how many only the table."""
        extra, missing = self._database.execute(
            "SELECT total(max(in_topic - in_table, 0)), total(max(in_table - max(in_topic, 0), 0)) FROM counts"
        ).fetchone()
        return int(extra), int(missing)

    def take_extra(self, row: bytes) -> bool:
        """Whether the topic has this row more often than the table. If so, lowers the topic's count by one."""
        with on_disk():
            query = "UPDATE counts SET in_topic = in_topic - 1 WHERE row = ? AND in_topic > in_table"
            return bool(self._database.execute(query, [row]).rowcount)

    def close(self) -> None:
        self._database.close()


def _hash(fingerprint: bytes) -> bytes:
    return hashlib.blake2b(fingerprint, digest_size=16).digest()
