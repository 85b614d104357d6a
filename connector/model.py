"""Immutable values that the layers pass to each other."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, Self

from connector.errors import Fatal

# topic, value, key, partition: the order in which the producer takes them. `with_headers` adds its further arguments.
Record = tuple[str, bytes | None, bytes | None, int, *tuple[Any, ...]]
Headers = list[tuple[str, bytes]]


# Compiled code keeps the interpreter until it returns. Given this many at a time, it lets other threads have turns.
UNBROKEN_RECORDS = 250

FAILOVER_SINCE, TWO_PHASE_SINCE = 17, 15  # versions of PostgreSQL

# The parts of a type are named by one of these words and an OID. A composite's version may end in ALTERED.
LABEL, COMPOSITE, ALTERED = "label", "composite", "altered"


def with_headers(record: Record, headers: Headers) -> Record:
    return (*record[:4], None, None, 0, headers) if headers else record


def record_bytes(record: Record) -> int:
    headers: Any = record[-1] if len(record) > 4 else []
    return len(record[1] or b"") + len(record[2] or b"") + header_bytes(headers)


def header_bytes(headers: Headers) -> int:
    return sum(len(name) + len(value) + 4 for name, value in headers)


class Lsn(int):
    """A place in the WAL, written as PostgreSQL writes it. Hot paths carry plain integers."""

    @classmethod
    def parse(cls, text: str) -> Self:
        halves = re.fullmatch(r"([0-9a-fA-F]{1,8})/([0-9a-fA-F]{1,8})", text)
        if not halves:
            raise ValueError(f"{text!r} is not an LSN")
        return cls(int(halves[1], 16) << 32 | int(halves[2], 16))

    def __str__(self) -> str:
        return f"{self >> 32:X}/{self & 0xFFFFFFFF:X}"


class Position(NamedTuple):
    """A change's place within an epoch. `lsn` is WALStart, and `ordinal` counts the rows that share it."""

    commit_lsn: int
    lsn: int
    ordinal: int


class Stamp(NamedTuple):
    """What all events of one source transaction share."""

    xid: int | None
    ts_us: int
    epoch: int
    commit_lsn: int
    # Only Debezium's format has these:
    previous_lsn: int = 0  # the end of the commit before
    origin: tuple[str, int] | None = None  # of a replicated transaction: its name, and the commit's LSN there
    orders: tuple[int, int] | None = None  # the transaction's events so far: of all tables, and of this one


class TableName(NamedTuple):
    schema: str
    table: str

    def __str__(self) -> str:
        return ".".join(map(sql_name, self))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def sql_name(name: str) -> str:
    """The name as SQL in a message needs it. Queries do their own quoting."""
    plain = re.fullmatch(r"[a-z_][a-z0-9_]*", name) and name not in _RESERVED
    return name if plain else '"' + name.replace('"', '""') + '"'


# Those reserved words that people do use as names.
_RESERVED = frozenset({"check", "column", "default", "end", "from", "group", "limit", "order", "table", "user"})


class Identity(StrEnum):
    """REPLICA IDENTITY, in the catalog's letters."""

    DEFAULT = "d"
    NOTHING = "n"
    FULL = "f"
    INDEX = "i"


@dataclass(frozen=True, slots=True)
class ColumnType:
    """A type with its domains peeled off."""

    declared: str  # as in CREATE TABLE
    base: str  # the name of a built-in or pgvector type; empty for any other
    modifier: int = -1  # PostgreSQL's typmod; for money, the digits after the point
    element: "ColumnType | None" = None
    delimiter: str = ","
    source: str = ""  # for a user-defined type: its OID and modifier
    own_base: str = ""  # for a user-defined type: `enum`, or the name of an extension's type
    is_domain: bool = False

    def __eq__(self, other: object) -> bool:
        """A user-defined type stays itself through a rename."""
        return isinstance(other, ColumnType) and self._essence == other._essence

    def __hash__(self) -> int:
        return hash(self._essence)

    @property
    def spelling(self) -> str:
        """Types with the same spelling write a stored value as the same text."""
        if self.element:
            return f"{self.element.spelling}[]"
        name = self.base or self.own_base
        if name in ("varchar", "citext"):
            return "text"
        return name if name and name != "enum" else self.source.partition("/")[0] or self.declared

    @property
    def _essence(self) -> object:
        return self.source or self.declared, self.base, self.modifier, self.element, self.delimiter


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: ColumnType
    in_identity: bool = False
    # The stream does not tell these, so they are the catalog's, from then or later.
    not_null: bool = field(default=False, compare=False)
    default: str | None = field(default=None, compare=False)
    labels: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Shape:
    """A table's name and columns at the time of some rows, in the order of their values."""

    oid: int
    name: TableName
    identity: Identity
    columns: tuple[Column, ...]

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def completed_by(self, later: "Shape") -> "Shape":
        known = {(column.name, column.type): column for column in later.columns}
        columns = (replace(known.get((c.name, c.type), c), in_identity=c.in_identity) for c in self.columns)
        return replace(self, columns=tuple(columns))


@dataclass(frozen=True, slots=True)
class Listed:
    """One line in the list of a database's tables and table-like relations."""

    oid: int
    name: TableName
    kind: str  # pg_class.relkind
    logged: bool
    ancestors: tuple[int, ...]  # the partitioned tables above it
    parents: tuple[int, ...] = ()  # the tables that it INHERITS from

    @property
    def is_table(self) -> bool:
        return self.kind in "rp"


@dataclass(frozen=True, slots=True)
class Attribute:
    number: int
    name: str
    type: ColumnType
    not_null: bool
    generated: str  # "", "s" for stored or "v" for virtual
    streamed: bool
    version: str  # the id of the transaction that last changed the column's definition
    filled: bool  # added with a default, which rows from before have without any event
    labels: dict[int, str]  # of its enum, in their order, by their OIDs
    default: str | None = None  # as SQL
    sources: tuple[str, ...] = ()  # the columns that a generated one is computed from, in any partition
    type_parts: dict[str, str] = field(default_factory=dict)  # versions of the labels and composites in its type


@dataclass(frozen=True, slots=True)
class UniqueIndex:
    """A valid unique index on plain columns of the whole table."""

    name: str  # empty where the primary keys of all partitions together stand in for their root's
    columns: tuple[str, ...]
    primary: bool
    immediate: bool
    is_identity: bool
    oid: int = 0  # of its constraint if it has one, which outlives REINDEX CONCURRENTLY


@dataclass(frozen=True, slots=True)
class Table:
    """A table as the catalog has it now, which may be later than the change in hand."""

    listed: Listed
    identity: Identity
    attributes: tuple[Attribute, ...]
    indexes: tuple[UniqueIndex, ...]
    storage: int  # relfilenode, which a rewrite or a truncate changes
    attachment: str  # of a partition: changes when it, or one above it, is attached again
    born_attached: bool  # a partition that never held rows outside its parent
    may_publish: bool
    may_select: bool
    row_security: bool  # whether it would hide rows from us
    partitions: tuple["Table", ...] = ()  # the leaves
    dropped: dict[int, str] = field(default_factory=dict)  # columns by number: the transactions that dropped them
    partition_key: tuple[str, ...] = ()  # of a partitioned table; an expression is an empty name
    owner: str = ""
    schema_version: str = ""  # changes with each SET SCHEMA
    # No slot of the database can still stream a change from before the DDL of a transaction older than this.
    slots_xmin: int | None = field(default=None, compare=False)
    label_edits: str = field(default="", compare=False)  # changes when any enum's label is renamed

    @property
    def oid(self) -> int:
        return self.listed.oid

    @property
    def name(self) -> TableName:
        return self.listed.name

    @property
    def identity_index(self) -> UniqueIndex | None:
        for index in self.indexes:
            chosen = {Identity.DEFAULT: index.primary, Identity.INDEX: index.is_identity}.get(self.identity)
            if chosen and index.immediate:
                return index
        return None

    @property
    def identity_columns(self) -> frozenset[str]:
        """The columns that a delete carries. With none, a published table refuses updates and deletes."""
        if self.identity is Identity.FULL:
            return frozenset(attribute.name for attribute in self.attributes)
        return frozenset(self.identity_index.columns if self.identity_index else ())

    @property
    def is_keyed_by_partitions(self) -> bool:
        return self.identity_index is not None and not self.identity_index.name

    @property
    def column_count(self) -> int:
        """With those that were dropped, whose numbers are never used again."""
        return len(self.attributes) + len(self.dropped)

    @property
    def is_as_created(self) -> bool:
        """For a partition: it was never detached, truncated or rewritten, so the stream has told all about it."""
        return self.born_attached and self.storage == self.oid and len(self.listed.ancestors) == 1

    def indexes_within(self, key: Collection[str]) -> tuple[int, ...]:
        """The OIDs of the indexes that keep these columns unique."""
        return tuple(index.oid for index in self.indexes if index.immediate and set(index.columns) <= set(key))

    @property
    def streamed_names(self) -> dict[int, str]:
        return {attribute.number: attribute.name for attribute in self.attributes if attribute.streamed}

    @property
    def shape(self) -> Shape:
        """What a Relation message would say now."""
        identity = frozenset() if self.is_keyed_by_partitions else self.identity_columns
        columns = (
            Column(a.name, a.type, a.name in identity, a.not_null, a.default, tuple(a.labels.values()))
            for a in self.attributes
            if a.streamed
        )
        return Shape(self.oid, self.name, self.identity, tuple(columns))


class Timeline(NamedTuple):
    number: int
    begin_lsn: int  # tells apart two promotions that took the same number


@dataclass(frozen=True, slots=True)
class Server:
    system_id: str
    history: tuple[Timeline, ...]  # the oldest first, and the present one last
    database: str
    flush_lsn: int
    version: int

    @property
    def timeline(self) -> Timeline:
        return self.history[-1]


class Wal(NamedTuple):
    insert_lsn: int
    flush_lsn: int
    page_bytes: int
    segment_bytes: int

    def reachable(self, lsn: int) -> int:
        """An insert LSN just past a page's header is one that an idle server's stream never reaches."""
        past_a_header = lsn % self.segment_bytes == 40 or lsn % self.page_bytes == 24
        return lsn - lsn % self.page_bytes if past_a_header else lsn


@dataclass(frozen=True, slots=True)
class Slot:
    plugin: str | None
    database: str | None
    confirmed_lsn: int
    lost: bool
    two_phase: bool
    failover: bool
    active_pid: int | None


class StreamOptions(NamedTuple):
    streaming: bool
    two_phase: bool
    messages: bool


class ListedSequence(NamedTuple):
    oid: int
    name: TableName
    owned: bool  # a captured table owns it, or draws a default from it
    may_read: bool


class SequenceValue(NamedTuple):
    last_value: int
    increment: int
    used: bool  # False while it stands untouched at its start
    logged: bool


@dataclass(frozen=True, slots=True)
class Parcel:
    """Records for the open Kafka transaction. One with a checkpoint ends that transaction."""

    records: list[Record]
    size_bytes: int
    checkpoint: Record | None = None
    slot_lsn: int = 0
    confirm_lsn: int = 0


class Batch(NamedTuple):
    """Records that were read from one partition."""

    partition: int
    offsets: range
    keys: list[bytes | None]
    values: list[bytes | None]


class TopicKind(Enum):
    KEYED = auto()
    KEYLESS = auto()
    STATE = auto()
    JOURNAL = auto()
    EVENTS = auto()
    STATUS = auto()


class WantedTopic(NamedTuple):
    name: str
    kind: TopicKind
    pinned_partitions: int | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Which transactions a read saw. The stream has reached all of those at `high_lsn`."""

    xmax: int
    running: frozenset[int]
    high_lsn: int

    def sees(self, xid: int) -> bool:
        """For a committed transaction, by the 32 bits of its id that the stream carries."""
        behind = (self.xmax - xid) % 2**32
        return 0 < behind < 2**31 and self.xmax - behind not in self.running


class Cursor(NamedTuple):
    """A place in a table: the key of the last row read, as PostgreSQL's text."""

    order: str  # names the index order in which that holds
    values: tuple[str, ...]


class Selection(NamedTuple):
    """Some rows of a table, under the publication's row filter."""

    columns: Sequence[str | None]  # None holds a place, and reads nothing
    key: Sequence[str] = ()  # the key's columns
    where: str | None = None
    partition: int | None = None
    keys: Sequence[Sequence[str]] = ()  # only the rows with these keys


class Page(NamedTuple):
    lines: list[bytes]  # in COPY's text format
    cursor: Cursor | None  # where the next page begins; None after the last


class Member(NamedTuple):
    """A table's place in the publication."""

    token: str  # changes whenever what is published of the table may have
    filtered: bool
    all_columns: bool
    listed: bool = True  # False where it is published with its whole schema or database
    by_schema: bool = False
    filter_columns: frozenset[str] = frozenset()


class Unpublished(NamedTuple):
    """The tables, by their OIDs, that could not be brought in line with the config."""

    locked: dict[int, str]  # and by whom
    refused: dict[int, Fatal]


class TopicLog(NamedTuple):
    """What tells whether a topic still holds what was written to it."""

    id: str
    starts: int  # the sum of its partitions' first offsets
    ends: int


class JobProgress(NamedTuple):
    """How far a backfill or a sweep is."""

    words: str
    rows: int
    estimate: int | None  # of the rows at its end
    rows_per_second: float
    obstacle: str | None
    table: str = ""

    @property
    def seconds_left(self) -> float | None:
        return (self.estimate - self.rows) / self.rows_per_second if self.estimate and self.rows_per_second else None
