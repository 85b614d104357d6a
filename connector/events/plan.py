"""The encoding plan: all that a transcoder knows of a table. It is built once, so that no row needs a look-up."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from connector.events.encodings import Encoding
from connector.events.schema import Schema, required, stored_type
from connector.events.template import Constant, Fact, Template
from connector.model.field_types import FieldSchema, shared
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
    EXPANDED = 22  # an outbox's payload. Only compiled code has it: the codec's `conversion` gives the same.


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


@dataclass(frozen=True)
class Field:
    at: int  # the value's index in a row
    column: str
    name: str
    codec: Codec
    schema: Schema
    filler: Any = None  # stands in for a null, if the schema is not optional

    @cached_property
    def stored_type(self) -> FieldSchema:
        return shared(stored_type(required(self.schema)))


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


class Shape(NamedTuple):
    """How a record of columns differs from a struct of them."""

    is_bare: bool = False  # it is the value of its one column
    constants: Mapping[str, str] = {}  # fields after the columns: the one that names the table in a shared topic
    null_text: bytes | None = None  # of a bare null. None gives a record no key, or no value.


PLAIN = Shape()
Frame = tuple[bytes, bytes]  # what a record has before and after its datum


@dataclass(frozen=True)
class RecordLayout:
    """Of a record of `fields`, such as a key. Or of a value, whose `template` has rows of them."""

    fields: tuple[Field, ...]
    schema: Schema
    schema_text: str  # as it is registered or frozen
    encoding: Encoding
    template: Template = field(default_factory=dict)
    debezium: DebeziumEnvelope | None = None
    left_out: tuple[str, ...] = ()  # columns whose types the format does not support
    flat: FlatRows | None = None
    shape: Shape = PLAIN

    @property
    def added_fields(self) -> list[str]:
        """Those of a flat row that follow its columns."""
        return list(self.schema.fields)[len(self.fields) :]

    @property
    def read_fields(self) -> list[Field]:
        """Those that need their columns' values."""
        return [each for each in self.fields if each.codec.kind is not Kind.NULL]

    def encode(self, datum: Any, schema_id: int) -> bytes:
        head, tail = self.encoding.framing(self.schema_text, schema_id)
        return head + self.unframed(datum) + tail

    def unframed(self, datum: Any) -> bytes:
        if self.shape.is_bare:
            return self._encoder(datum[self.fields[0].name])
        return self._encoder(datum | self.shape.constants)

    def decode(self, key: bytes) -> dict[str, Any]:
        """By field. Raises ValueError for a key that does not fit."""
        datum = self._decoder(key)
        return {self.fields[0].name: datum} if self.shape.is_bare else dict(datum)

    @cached_property
    def _decoder(self) -> Callable[[bytes], Any]:
        return self.encoding.decoder(self.schema)

    @cached_property
    def _encoder(self) -> Callable[[Any], bytes]:
        return self.encoding.encoder(self.schema)


class OutboxTopic(NamedTuple):
    name: str
    partitions: int
    key_frame: Frame
    value_frame: Frame


@dataclass(frozen=True, slots=True)
class OutboxPlan:
    route: Field
    key: RecordLayout
    value: RecordLayout  # its first field is the payload
    headers: tuple[RecordLayout, ...]  # each is bare, and its field has the header's name
    timestamp: Field | None
    partition: Field | None
    empty_as_tombstone: bool
    # By the text of `route`. A transcoder only reads it: tables/outbox_topics.py adds a value before its first row.
    topics: dict[bytes, OutboxTopic] = field(default_factory=dict)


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
    skipped: str = ""  # the ops, of c, u and d, that give no record
    record_key: RecordLayout | None = None  # records have it in place of `key`, which still tells rows apart
    record_key_schema_id: int = 0
    partition_by: tuple[Field, ...] = ()
    table_header: Headers = field(default_factory=list)  # names a table without a key in a shared topic
    outbox: OutboxPlan | None = None

    @property
    def headers(self) -> Headers:
        """Of every record."""
        return (self.value.debezium.headers if self.value.debezium else []) + self.table_header

    def sends(self, op: str) -> bool:
        is_dropped = op == "d" and self.value.flat is not None and not self.value.flat.sends_deletes
        return op not in self.skipped and not is_dropped

    def event_count(self, records: list[Record]) -> int:
        """A tombstone that only follows its delete is no event."""
        if self.outbox:
            return len(records)
        if not self.value.flat:
            return sum(record[1] is not None for record in records)
        last_header = self.value.flat.headers[-1].name
        return sum(name == last_header for record in records for name, _ in headers_of(record)[-1:])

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
