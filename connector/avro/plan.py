"""All that a transcoder knows of a table. It is decided once, so that no row needs a look-up."""

from dataclasses import dataclass, field
from enum import IntEnum

from connector.model import TableName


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


@dataclass(frozen=True, slots=True)
class Codec:
    kind: Kind
    precision: int = 0
    scale: int = 0
    element: "Codec | None" = None
    delimiter: str = ","
    unit_us: int = 1  # of a timestamp
    secret: bytes = field(default=b"", repr=False)  # of a mask


@dataclass(frozen=True, slots=True)
class Field:
    at: int  # the value's place in a row
    column: str
    name: str
    codec: Codec
    avro: str = ""  # the type of a row's field, as JSON


@dataclass(frozen=True, slots=True)
class Layout:
    """A record's fields and its schema, as the text that is registered."""

    fields: tuple[Field, ...]
    schema: str


@dataclass(frozen=True, slots=True)
class Plan:
    topic: str
    partitions: int
    database: str
    table: TableName
    width: int  # the number of values in a row
    value: Layout
    value_schema_id: int
    key: Layout | None
    key_schema_id: int
    doubts_old_nulls: bool = False  # a partition sends less of an old row than its root claims
