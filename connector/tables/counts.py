"""What a table has sent since the process started. It is counted by runs of rows, to keep Python off the hot path."""

from operator import itemgetter

from connector.pgoutput import DELETE, INSERT, TAG_AT, TRUNCATE, UPDATE

READ = ord("r")
_OPERATIONS = {INSERT: "insert", UPDATE: "update", DELETE: "delete", TRUNCATE: "truncate", READ: "read"}
_tag_of = itemgetter(TAG_AT)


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

    def add_run(self, messages: list[bytes], start: int, stop: int, size_bytes: int, ts_us: int) -> None:
        if stop - start == 1:
            self.rows[messages[start][TAG_AT]] += 1
        else:
            tags = bytes(map(_tag_of, messages[start:stop]))
            for tag in (INSERT, UPDATE, DELETE):
                self.rows[tag] += tags.count(tag)
        self.size_bytes += size_bytes
        self.last_us = ts_us

    def by_operation(self) -> dict[str, int]:
        return {name: self.rows[tag] for tag, name in _OPERATIONS.items()}
