"""Kafka's records and topics."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, cast

# topic, value, key, partition: the order in which the producer takes them. `with_headers` adds its further arguments.
Record = tuple[str, bytes | None, bytes | None, int, *tuple[Any, ...]]

RecordsByXid = dict[int, list[Record]]  # in the order in which those transactions committed

Headers = list[tuple[str, bytes | None]]

# Compiled code holds the GIL until it returns. It gets this many records at a time, so that other threads can run.
RECORDS_PER_CALL = 250


def with_headers(record: Record, headers: Headers, time_ms: int = 0) -> Record:
    return (*record[:4], None, None, time_ms, headers) if headers else record


def headers_of(record: Record) -> Headers:
    return cast(Headers, record[-1]) if len(record) > 4 else []


def record_bytes(record: Record) -> int:
    return len(record[1] or b"") + len(record[2] or b"") + header_bytes(headers_of(record))


def header_bytes(headers: Headers) -> int:
    return sum(len(name) + len(value or b"") + 4 for name, value in headers)


@dataclass(frozen=True, slots=True)
class RecordBatch:
    """Records for the open Kafka transaction. One with a checkpoint ends that transaction."""

    records: list[Record]
    size_bytes: int
    checkpoint: Record | None = None
    slot_lsn: int = 0
    confirm_lsn: int = 0


class FetchedRecords(NamedTuple):
    """Records that were read from one partition."""

    partition: int
    offsets: range
    keys: list[bytes | None]
    values: list[bytes | None]
    headers: Callable[[], Iterable[Any]] = tuple  # each record's Headers or None. Only flat rows pay for them.


class TopicKind(Enum):
    KEYED = auto()
    KEYLESS = auto()
    LOG = auto()  # it has keys, and does not equal a table
    STATE = auto()
    JOURNAL = auto()
    EVENTS = auto()
    STATUS = auto()
    HELD = auto()


class WantedTopic(NamedTuple):
    name: str
    kind: TopicKind
    pinned_partitions: int | None = None  # its keys are spread over so many already
    # From its table's entry in the config:
    partitions: int | None = None
    replication_factor: int | None = None
    config: Mapping[str, str] = {}


_NO_ID = "A" * 22  # from a broker that gives topics none


class TopicLog(NamedTuple):
    """A topic's id and offsets, which show whether it still holds what was written to it."""

    id: str
    starts: int  # the sum of its partitions' first offsets
    ends: int

    @property
    def has_id(self) -> bool:
        return self.id != _NO_ID

    def is_another(self, earlier_id: str | None) -> bool:
        """Whether the ids show that the topic was made again."""
        return self.has_id and earlier_id not in (None, _NO_ID, self.id)
