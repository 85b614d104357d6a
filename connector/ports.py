"""What the parts below runtime/ need from the adapters in postgres/ and kafka/. The simulation has its own."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from connector import pgoutput
from connector.config import Settings
from connector.model.publication import PublicationMember, Unpublished
from connector.model.reads import Cursor, KeyRange, Page, RowQuery
from connector.model.records import FetchedRecords, RecordBatch, TopicLog, WantedTopic
from connector.model.sequences import ListedSequence, SequenceValue
from connector.model.server import FailoverFacts
from connector.model.tables import CatalogVersions, ColumnType, RelationInfo, Table
from connector.model.wal import Snapshot
from connector.state.status import (
    PreparedTransaction,
    SlotStatus,
    Status,
)


class Stream(Protocol):
    is_trickling: bool

    def receive(self) -> list[bytes]: ...
    def wait(self, timeout_s: float, *, for_messages: bool) -> None: ...
    def answer(self, keepalive: pgoutput.Keepalive) -> None: ...
    def confirm(self, lsn: int) -> None: ...


class WalEnd(Protocol):
    def present_lsn(self) -> int: ...


class Server(WalEnd, Protocol):
    @property
    def may_take_us_for_a_standby(self) -> bool: ...

    def check(self) -> None: ...
    def check_timeline(self) -> None: ...
    def has_streamed(self, slot: str) -> bool: ...
    def aborted(self, xids: Collection[int]) -> set[int]: ...


class Catalog(Protocol):
    def listing(self) -> list[RelationInfo]: ...
    def digest(self, oids: Collection[int]) -> object: ...
    def versions(self, oids: Collection[int], composites: Collection[int]) -> CatalogVersions: ...
    def tables(self, oids: Collection[int], *, with_partitions: bool) -> dict[int, Table]: ...
    def is_altered_invisibly(self, oid: int, xid: int) -> bool: ...

    def column_type(
        self, oid: int, modifier: int, remembered: Mapping[str, ColumnType], announced: pgoutput.Type | None
    ) -> ColumnType: ...


class PublicationReader(Protocol):
    def read(self) -> bool: ...
    @property
    def goes_via_root(self) -> bool: ...

    def member(self, oid: int) -> PublicationMember | None: ...
    def check(self, *, first_start: bool) -> None: ...
    def check_table(self, table: Table, where: str | None) -> None: ...
    def try_where(self, table: Table, where: str) -> None: ...


class Publication(PublicationReader, Protocol):
    def set_tables(
        self,
        tables: Mapping[int, tuple[Table, str | None]],
        unchanged: set[int],
        optional: Collection[int],
        *,
        long_wait: bool,
    ) -> Unpublished: ...


class TableSnapshot(Protocol):
    table: Table
    snapshot: Snapshot

    def page(self, row_query: RowQuery, key_range: KeyRange, rows_max: int, bytes_max: int) -> Page: ...
    def everything(self, row_query: RowQuery, bytes_max: int) -> Iterator[list[bytes]]: ...
    def estimate(self, row_query: RowQuery, after: Cursor | None) -> int: ...
    def dividers(self, row_query: RowQuery, key_range: KeyRange, parts: int) -> list[Cursor]: ...


class RunningTransactions(Protocol):
    def writers(self) -> dict[str, str]: ...


class RowSource(Protocol):
    @property
    def response_s(self) -> float:
        """How long the server took for a trivial query before the last read."""

    def reading(self, oid: int) -> AbstractContextManager[TableSnapshot]: ...
    def abort_if_blocking(self) -> None: ...
    def close(self) -> None: ...


class OrderedSource(RowSource, Protocol):
    def low_watermark(self) -> Snapshot:
        """A snapshot of the primary. Each later read sees all that it does."""

    def has_caught_up(self, snapshot: Snapshot) -> bool:
        """Whether each later read sees all that this earlier snapshot of the primary does."""


class TableReader(RunningTransactions, OrderedSource, Protocol):
    """Of the primary."""

    def is_durable(self, lsn: int) -> bool: ...
    def flush_lsn(self) -> int: ...
    def snapshot(self) -> Snapshot: ...


class Standby(RowSource, Protocol):
    """The snapshots of its reads say nothing. It raises TableBusy while it is away, and for a recovery conflict."""

    is_in_recovery: bool

    def replay_lsn(self) -> int: ...


class SequenceReader(Protocol):
    locks: dict[int, str]

    def digest(self) -> object: ...
    def listing(self, table_oids: Collection[int]) -> list[ListedSequence]: ...
    def values(self, sequences: Collection[ListedSequence]) -> dict[int, SequenceValue] | None: ...


class Writer(Protocol):
    committed_lsn: int
    delivered_lsn: int
    records: int
    commits: int
    queued_bytes: int
    batch_bytes: int
    record_bytes_max: int
    timeout_s: float
    delay_s: float

    @property
    def idle(self) -> bool: ...
    @property
    def waiting_s(self) -> float: ...
    def send(self, batch: RecordBatch) -> None: ...
    def check(self) -> None: ...


class TopicList(Protocol):
    def partition_counts(self) -> dict[str, int]: ...
    def exists(self, name: str) -> bool: ...


class Topics(TopicList, Protocol):
    def check(self, wanted: Sequence[WantedTopic]) -> None: ...
    def delete_records(self, topic: str, below: Mapping[int, int]) -> None: ...
    def ensure(self, wanted: Sequence[WantedTopic]) -> dict[str, int]: ...
    def logs(self, names: Collection[str]) -> dict[str, TopicLog]: ...
    def only_compacted(self, names: Collection[str]) -> set[str]: ...
    def smallest_batch_limit(self, names: Collection[str]) -> int | None: ...


class TopicUse(Protocol):
    def with_records(self, names: Collection[str]) -> list[str]: ...
    def ever_written(self, names: Collection[str]) -> list[str]: ...


class RecordReader(Protocol):
    def spans(self, topic: str, *, to_log_end: bool) -> dict[int, range]: ...
    def batches(self, topic: str, spans: Iterable[tuple[int, range]]) -> Generator[FetchedRecords]: ...


class Reader(RecordReader, TopicUse, Protocol):
    def ends(self, topic: str) -> list[FetchedRecords]: ...


class CommandConsumer(Protocol):
    def take(self) -> dict[bytes, bytes]: ...


class CompatibilityCheck(Protocol):
    def would_take(self, subject: str, schema: str) -> bool: ...


class SchemaRegistry(CompatibilityCheck, Protocol):
    registers: bool  # False if `register` only looks a schema up

    def register(self, subject: str, schema: str) -> int: ...
    def latest(self, subject: str) -> tuple[int, str] | None: ...
    def schema(self, schema_id: int) -> str | None: ...
    def forget(self) -> None: ...


class Probe(NamedTuple):
    """PostgreSQL at one moment."""

    flush_lsn: int
    slot: SlotStatus | None
    prepared: tuple[PreparedTransaction, ...]
    failover: FailoverFacts | None
    stream_waits_for: str | None  # a standby, in words


class Prober(Protocol):
    def probe(self, settings: Settings) -> Probe | None: ...


class StatusWriter(Protocol):
    def send(self, settings: Settings, status: Status) -> None: ...
