"""Immutable values that the layers pass to each other."""

import re
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple, Self

# topic, value, key, partition: the order in which the producer takes them.
Record = tuple[str, bytes | None, bytes | None, int]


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


class TableName(NamedTuple):
    schema: str
    table: str

    def __str__(self) -> str:
        return ".".join(map(sql_name, self))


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


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: ColumnType
    in_identity: bool = False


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


@dataclass(frozen=True, slots=True)
class Listed:
    """One line in the list of a database's tables and table-like relations."""

    oid: int
    name: TableName
    kind: str  # pg_class.relkind
    logged: bool
    ancestors: tuple[int, ...]  # the partitioned tables above it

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


@dataclass(frozen=True, slots=True)
class UniqueIndex:
    """A valid unique index on plain columns of the whole table."""

    name: str
    columns: tuple[str, ...]
    primary: bool
    immediate: bool
    is_identity: bool


@dataclass(frozen=True, slots=True)
class Table:
    """A table as the catalog has it now, which may be later than the change in hand."""

    listed: Listed
    identity: Identity
    attributes: tuple[Attribute, ...]
    indexes: tuple[UniqueIndex, ...]
    partitions: tuple["Table", ...] = ()  # the leaves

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
    def shape(self) -> Shape:
        """What a Relation message would say now."""
        identity = self.identity_columns
        columns = (Column(a.name, a.type, a.name in identity) for a in self.attributes if a.streamed)
        return Shape(self.oid, self.name, self.identity, tuple(columns))


@dataclass(frozen=True, slots=True)
class Server:
    system_id: str
    timeline: int
    database: str
    flush_lsn: int


@dataclass(frozen=True, slots=True)
class Slot:
    plugin: str | None
    database: str | None
    confirmed_lsn: int
    lost: bool
    two_phase: bool
    active_pid: int | None


@dataclass(frozen=True, slots=True)
class Parcel:
    """Records for the open Kafka transaction. One with a checkpoint ends that transaction."""

    records: list[Record]
    size_bytes: int
    checkpoint: Record | None = None
    confirm_lsn: int = 0


class TopicKind(Enum):
    KEYED = auto()
    KEYLESS = auto()
    STATE = auto()
    JOURNAL = auto()


class WantedTopic(NamedTuple):
    name: str
    kind: TopicKind
    pinned_partitions: int | None = None
