"""What a table has sent since the process started. _native/stream_encoder.pxi adds to these fields too."""

from connector.pgoutput import DELETE, INSERT, TRUNCATE, UPDATE

READ = ord("r")
_OPERATIONS = {INSERT: "insert", UPDATE: "update", DELETE: "delete", TRUNCATE: "truncate", READ: "read"}


class TableCounts:
    __slots__ = ("last_us", "rows", "size_bytes")

    def __init__(self) -> None:
        self.rows = dict.fromkeys(_OPERATIONS, 0)  # by pgoutput's tag
        self.size_bytes = 0
        self.last_us: int | None = None  # when the last event's change committed, or its row was read

    def add(self, tag: int, rows: int, size_bytes: int, ts_us: int) -> None:
        self.rows[tag] += rows
        self.size_bytes += size_bytes
        self.last_us = ts_us

    def by_operation(self) -> dict[str, int]:
        return {name: self.rows[tag] for tag, name in _OPERATIONS.items()}
