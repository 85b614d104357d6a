"""The encoding plan: all that a transcoder knows of a table. It is built once, so that no row needs a look-up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from connector.events.encodings import Encoding
from connector.events.schema import Schema, required, stored_type
from connector.events.template import Constant, Fact, Template
from connector.model.field_types import FieldSchema
from connector.model.names import TableName
from connector.model.records import Headers, Record, headers_of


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


class AddedHeader(NamedTuple):
    name: str
    schema: Schema
    source: Fact | Constant | Template
    encoding: Encoding


@dataclass(frozen=True, slots=True)
class FlatRows:
    """What stands in for the envelope."""

    headers: tuple[AddedHeader, ...]  # of each event. A tombstone repeats those of its delete, but for the last.
    sends_deletes: bool
    rewrites_deletes: bool  # as rows
    delete_value: bytes | None  # otherwise
    tombstones: bool  # after either
    tombstone_headers: Headers  # after those: Debezium gives it the operation a second time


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
    flat: FlatRows | None = None

    @property
    def added_fields(self) -> list[str]:
        """Those of a flat row that follow its columns."""
        return list(self.schema.fields)[len(self.fields) :]

    def event_count(self, records: list[Record]) -> int:
        """A tombstone that only follows its delete is no event."""
        if not self.flat:
            return sum(record[1] is not None for record in records)
        last_header = self.flat.headers[-1].name
        return sum(name == last_header for record in records for name, _ in headers_of(record)[-1:])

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

    @property
    def has_tombstones(self) -> bool:
        """Whether one follows each delete."""
        flat, debezium = self.value.flat, self.value.debezium
        return (not flat or flat.tombstones) and (debezium.tombstones if debezium else self.key is not None)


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
