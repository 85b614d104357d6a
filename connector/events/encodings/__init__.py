"""How a schema and its data become bytes. Each encoding is a class that fits `Encoding`."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

from connector.events.encodings.summary import EventSummarizer
from connector.events.schema import Schema

SchemaOf = Callable[[int], str | None]  # the text of a registry's schema, by its id


class Notation(IntEnum):
    """How the compiled transcoder writes single values. _native/writers.pxi has the same numbers."""

    AVRO = 0
    JSON = 1
    CONNECT_JSON = 2
    JAVA_TEXT = 3


class Punctuation(NamedTuple):
    """The bytes around one field of a struct."""

    before: bytes
    after: bytes
    null: bytes  # in place of all three parts


class Encoding(Protocol):
    name: str  # as in the config
    notation: Notation
    uses_registry: bool
    carries_schema: bool  # whether consumers learn each field's type
    decimals_are_numbers: bool
    brackets: tuple[bytes, bytes]  # around a struct

    def describe(self, schema: Schema) -> str:
        """The text that is registered, or frozen for a key."""

    def parse(self, schema_text: str) -> Schema:
        """As far as it decides a key's bytes. Raises ValueError."""

    def framing(self, schema_text: str, schema_id: int) -> tuple[bytes, bytes]:
        """What a record has before and after its datum."""

    def punctuation(self, name: str, schema: Schema, *, is_first: bool) -> Punctuation: ...

    def encoder(self, schema: Schema) -> Callable[[Any], bytes]: ...

    # These read a record with its framing, and raise ValueError if it is not one of this encoding.

    def decoder(self, schema: Schema) -> Callable[[bytes], Any]:
        """For a key of a known schema."""

    def read(self, record: bytes, schema_of: SchemaOf) -> Any:
        """For people, from a record of any schema."""

    def read_event(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any]:
        """From an event of any schema. Its columns, `fields` among them, can be encoded again as they are."""

    def read_row(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any] | None:
        """A flat row, with its columns as `read_event` gives them. None for JSON's null."""

    def summarizer(
        self, schema_of: SchemaOf, fields: Sequence[str] = (), seed: int = 0, added: Sequence[str] | None = None
    ) -> EventSummarizer:
        """Its fingerprints cover these fields, with four bytes for each.

        For flat rows, `added` has the fields that follow the columns. Such a row counts as the `after` of a read.
        """


class Encodings(NamedTuple):
    key: Encoding
    value: Encoding
