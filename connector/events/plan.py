"""The encoding plan: all that a transcoder knows of a table. It is built once, so that no row needs a look-up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from connector.events.encodings import Encoding
from connector.events.schema import Schema, required, stored_type
from connector.events.template import Template
from connector.model.field_types import FieldSchema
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
    # These are for the native JSON:
    NUMBER = 19  # a float with PostgreSQL's own digits
    ISO = 20  # a date or a timestamp as ISO 8601's text
    EMBEDDED = 21  # JSON as it is


class Value(NamedTuple):
    datum: Any  # None if the type holds nothing near the value
    exact: bool = True


class Conversion(NamedTuple):
    """Reads a value in Python: for a rare type, or when the codec's kind cannot give the value exactly."""

    read: Callable[[str], Value]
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
    is_count: bool = False  # for a key: money, a date or a time as its true count of units, with no limits
    keeps_dimensions: bool = False  # of an array
    conversion: Conversion | None = None


@dataclass(frozen=True, slots=True)
class Field:
    at: int  # the value's index in a row
    column: str
    name: str
    codec: Codec
    schema: Schema
    filler: Any = None  # stands in for a null, if the schema is not optional

    @property
    def stored_type(self) -> FieldSchema:
        return stored_type(required(self.schema))


@dataclass(frozen=True, slots=True)
class DebeziumEnvelope:
    tombstones: bool
    headers: Headers  # of every record


@dataclass(frozen=True)
class RecordLayout:
    """Of a key, which is a struct of `fields`, or of a value, whose `template` has rows of them."""

    fields: tuple[Field, ...]
    schema: Schema
    schema_text: str  # as it is registered or frozen
    encoding: Encoding
    template: Template = field(default_factory=dict)
    debezium: DebeziumEnvelope | None = None
    left_out: tuple[str, ...] = ()  # columns whose types the format does not support

    @property
    def read_fields(self) -> list[Field]:
        """Those that need their columns' values."""
        return [each for each in self.fields if each.codec.kind is not Kind.NULL]

    def encode(self, datum: Any, schema_id: int) -> bytes:
        head, tail = self.encoding.framing(self.schema_text, schema_id)
        return head + self._encoder(datum) + tail

    @cached_property
    def decode(self) -> Callable[[bytes], Any]:
        """For a key. Raises ValueError for one that does not fit."""
        return self.encoding.decoder(self.schema)

    @cached_property
    def _encoder(self) -> Callable[[Any], bytes]:
        return self.encoding.encoder(self.schema)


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
