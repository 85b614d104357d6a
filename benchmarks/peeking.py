"""A trial, and no part of Walferry: `walferry run`, with a backlog fetched by SQL instead of a walsender.

It is the best case for that way. Changes are taken from a temporary copy of the slot, so that no batch waits for
Kafka's acknowledgement of the one before, and the real slot is never advanced.
"""

import os
from collections.abc import Iterator
from typing import Any

from connector.__main__ import main
from connector.config.settings import PostgresSettings
from connector.postgres.connect import connect
from connector.postgres.copy_data import take_copy_data
from connector.postgres.replication import RECEIVE_BYTES_MAX, Replication

# As XLogData, so that all else is as ever.
_BATCH = """COPY (
    SELECT 'w' || int8send((lsn - '0/0')::int8) || int8send(0) || int8send(0) || data
    FROM pg_logical_slot_get_binary_changes('peeking', NULL, {}, 'proto_version', '2', 'publication_names', '{}')
) TO STDOUT (FORMAT binary)"""
_FILE_HEAD_BYTES, _ROW_HEAD_BYTES = 19, 6


class Peeking(Replication):
    def __init__(self, settings: PostgresSettings) -> None:
        super().__init__(settings)
        self._plain = connect(settings)
        self._plain.widen_buffer()

    def start(self, slot: str, publication: str, *_: Any) -> None:
        self._plain.rows("SET work_mem = '256MB'")
        self._plain.rows("SELECT pg_copy_logical_replication_slot(%s, 'peeking', true)", slot)
        self._batches = self._fetch(_BATCH.format(os.environ["BATCH_MESSAGES"], publication).encode())

    def receive(self) -> list[bytes]:
        return next(self._batches)

    def confirm(self, lsn: int) -> None:
        """A real one would advance the slot here, which reads the WAL once more."""

    def _fetch(self, query: bytes) -> Iterator[list[bytes]]:
        while True:
            self._plain.pgconn.send_query(query)
            self._plain.next_result(lambda: None)
            skipped, ended = _FILE_HEAD_BYTES, False
            while not ended:
                rows: list[bytes] = []
                _, ended = take_copy_data(self._plain.pgconn, rows, RECEIVE_BYTES_MAX)
                if rows:
                    rows[0], skipped = rows[0][skipped:], 0
                    yield [row[_ROW_HEAD_BYTES:] for row in rows if len(row) > _ROW_HEAD_BYTES]
                elif not ended:
                    self._plain.pump(0.5)
            self._plain.last_result()


if __name__ == "__main__":
    from connector.runtime import connections

    vars(connections)["Replication"] = Peeking
    main()
