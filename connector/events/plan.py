"""The encoding plan: all that a transcoder knows of a table. It is built once, so that no row needs a look-up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from connector.model.names import TableName
from connector.model.records import Headers


class Kind(IntEnum):
    """How PostgreSQL's text is read. The compiled transcoder has the same numbers."""

    BOOLEAN = 0
    INT = 1
    LONG = 2
    FLOAT = 3
    DOUBLE = 4
    DECIMAL = 5
    MONEY = 6
    DATE = 7
    TIME = 8
    TIMESTAMP = 9
    TIMESTAMPTZ = 10
    BYTES = 11
    STRING = 12
    VECTOR = 13
    ARRAY = 14
    MASK = 15
    ZONED = 16  # a timestamptz as ISO 8601's text
    CONVERTED = 17  # read only by the codec's `conversion`
    NULL = 18  # not read at all: the field is always null


class Nulls(IntEnum):
    """Where a field's union has its null."""

    FIRST = 0
    LAST = 1
    NOWHERE = 2


class Value(NamedTuple):
    datum: Any  # as fastavro takes it; None if the type holds nothing near the value
    exact: bool = True


class Conversion(NamedTuple):
    """Reads a value in Python: for a rare type, or when the codec's kind cannot give the value exactly."""

    read: Callable[[str], Value]
    avro: str  # the type, as JSON
    text: Callable[[Any], str] | None = None  # turns a datum back into PostgreSQL's text, which a key needs


@dataclass(frozen=True, slots=True)
class Codec:
    kind: Kind
    precision: int = 0
    scale: int = 0
    element: "Codec | None" = None
    delimiter: str = ","
    unit_us: int = 1  # of a timestamp
    secret: bytes = field(default=b"", repr=False)  # of a mask
    conversion: Conversion | None = None


@dataclass(frozen=True, slots=True)
class Field:
    at: int  # the value's index in a row
    column: str
    name: str
    codec: Codec
    avro: str = ""  # the type of a row's field, as JSON
    nulls: Nulls = Nulls.FIRST
    filler: Any = None  # stands in for a null that the field cannot hold


@dataclass(frozen=True, slots=True)
class DebeziumEnvelope:
    source: tuple[str, str, str]  # its version, connector and name
    tombstones: bool
    headers: Headers  # of every record


@dataclass(frozen=True, slots=True)
class RecordLayout:
    """A record's fields and its schema, as the text that is registered."""

    fields: tuple[Field, ...]
    schema: str
    debezium: DebeziumEnvelope | None = None
    left_out: tuple[str, ...] = ()  # columns whose types the format does not support

    @property
    def read_fields(self) -> list[Field]:
        """Those that need their columns' values."""
        return [each for each in self.fields if each.codec.kind is not Kind.NULL]


@dataclass(frozen=True, slots=True)
class EncodingPlan:
    topic: str
    partitions: int
    database: str
    table: TableName
    width: int  # the number of values in a row
    value: RecordLayout
    value_schema_id: int
    key: RecordLayout | None
    key_schema_id: int
    doubts_old_nulls: bool = False  # a partition's replica identity is narrower, so an old null may be a value not sent


class ColumnOptions(NamedTuple):
    """What the config asks for one column."""

    rename: str | None = None
    as_: str | None = None
    mask_secret: bytes | None = None
    excluded: bool = False
    accept_type: str | None = None
    nullified: bool = False
    is_hashed: bool = False  # the values of a masked column come from the held topic, and are hashed already

    @property
    def hides(self) -> bool:
        return self.excluded or self.nullified or self.mask_secret is not None


OptionsByColumn = Mapping[str, ColumnOptions]  # by column
