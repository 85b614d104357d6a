"""Tables, columns and types, as the catalog and the stream describe them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

from connector.model.names import TableName

# The parts of a type are named by one of these words and an OID. A composite's version may end in ALTERED.
LABEL = "label"
COMPOSITE = "composite"
ALTERED = "altered"


class ReplicaIdentity(StrEnum):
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
        """A user-defined type is compared by its OID, so a rename does not change it."""
        return isinstance(other, ColumnType) and self._comparison_key == other._comparison_key

    def __hash__(self) -> int:
        return hash(self._comparison_key)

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
    def _comparison_key(self) -> object:
        return self.source or self.declared, self.base, self.modifier, self.element, self.delimiter


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    type: ColumnType
    in_identity: bool = False
    # The stream does not carry these. They come from the catalog, which may be newer than the rows.
    not_null: bool = field(default=False, compare=False)
    default: str | None = field(default=None, compare=False)
    labels: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class RowType:
    """A table's name and columns at the time of some rows, in the order of their values."""

    oid: int
    name: TableName
    identity: ReplicaIdentity
    columns: tuple[Column, ...]

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.columns]

    def completed_by(self, later: "RowType") -> "RowType":
        known = {(column.name, column.type): column for column in later.columns}
        columns = (replace(known.get((c.name, c.type), c), in_identity=c.in_identity) for c in self.columns)
        return replace(self, columns=tuple(columns))


RowKeeper = Literal["TimescaleDB", "Citus"]


@dataclass(frozen=True, slots=True)
class RelationInfo:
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
class CatalogVersions:
    """Numbers that change with any DDL that bears on some tables."""

    tables: dict[int, int]  # by OID, each with its partitions
    shared: int  # of what bears on all of them: types, roles and publications


@dataclass(frozen=True, slots=True)
class Attribute:
    number: int
    name: str
    type: ColumnType
    not_null: bool
    generated: str  # "", "s" for stored or "v" for virtual
    streamed: bool
    version: str  # the id of the transaction that last changed the column's definition
    filled: bool  # added with a default, which the existing rows got without any event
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
    """A table as the catalog has it now, which may be newer than the change that is being handled."""

    info: RelationInfo
    identity: ReplicaIdentity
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
    row_keeper: RowKeeper | None = field(default=None, compare=False)  # an extension that has its rows elsewhere

    @property
    def oid(self) -> int:
        return self.info.oid

    @property
    def name(self) -> TableName:
        return self.info.name

    @property
    def identity_index(self) -> UniqueIndex | None:
        for index in self.indexes:
            chosen_under = {ReplicaIdentity.DEFAULT: index.primary, ReplicaIdentity.INDEX: index.is_identity}
            if chosen_under.get(self.identity) and index.immediate:
                return index
        return None

    @property
    def identity_columns(self) -> frozenset[str]:
        """The columns that a delete carries. With none, a published table refuses updates and deletes."""
        if self.identity is ReplicaIdentity.FULL:
            return frozenset(attribute.name for attribute in self.attributes)
        return frozenset(self.identity_index.columns if self.identity_index else ())

    @property
    def is_keyed_by_partitions(self) -> bool:
        return self.identity_index is not None and not self.identity_index.name

    @property
    def column_count(self) -> int:
        """Includes dropped columns, whose numbers are never used again."""
        return len(self.attributes) + len(self.dropped)

    @property
    def is_as_created(self) -> bool:
        """For a partition: it was never detached, truncated or rewritten, so all its changes were streamed."""
        return self.born_attached and self.storage == self.oid and len(self.info.ancestors) == 1

    def key_indexes(self, key: Collection[str]) -> list[UniqueIndex]:
        """The indexes that keep these columns unique at every moment."""
        return [index for index in self.indexes if index.immediate and set(index.columns) <= set(key)]

    def key_index_oids(self, key: Collection[str]) -> tuple[int, ...]:
        return tuple(index.oid for index in self.key_indexes(key))

    @property
    def streamed_names(self) -> dict[int, str]:
        return {attribute.number: attribute.name for attribute in self.attributes if attribute.streamed}

    @property
    def row_type(self) -> RowType:
        """What a Relation message would say now."""
        identity = frozenset() if self.is_keyed_by_partitions else self.identity_columns
        columns = (
            Column(a.name, a.type, a.name in identity, a.not_null, a.default, tuple(a.labels.values()))
            for a in self.attributes
            if a.streamed
        )
        return RowType(self.oid, self.name, self.identity, tuple(columns))
