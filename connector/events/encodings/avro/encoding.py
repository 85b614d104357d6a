"""Avro with Confluent's framing."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from connector.events.encodings import Notation, Punctuation, SchemaOf
from connector.events.encodings.avro import schemas, wire
from connector.events.encodings.avro.decode_plan import decode_plan, flat_decode_plan
from connector.events.encodings.summary import READ, UNREADABLE, EventSummarizer, Summarize
from connector.events.schema import Schema
from connector.events.transcoder import AvroFingerprinter

_FIRST_BRANCH = b"\0"
_SECOND_BRANCH = b"\2"


class Avro:
    name = "avro"
    notation = Notation.AVRO
    uses_registry = True
    carries_schema = True
    decimals_are_numbers = False
    brackets = b"", b""

    def __init__(self, spell: Callable[[Schema], Any]) -> None:
        self._spell = spell

    def describe(self, schema: Schema) -> str:
        return json.dumps(self._spell(schema), separators=(",", ":"))

    def parse(self, schema_text: str) -> Schema:
        with _as_value_error():
            return schemas.parsed(json.loads(schema_text))

    def framing(self, schema_text: str, schema_id: int) -> tuple[bytes, bytes]:
        return wire.frame(schema_id), b""

    def punctuation(self, name: str, schema: Schema, *, is_first: bool) -> Punctuation:
        if not schema.optional:
            return Punctuation(b"", b"", b"")
        if schema.default is None:
            return Punctuation(_SECOND_BRANCH, b"", _FIRST_BRANCH)
        return Punctuation(_FIRST_BRANCH, b"", _SECOND_BRANCH)

    def encoder(self, schema: Schema) -> Callable[[Any], bytes]:
        text = cache(lambda: self.describe(schema))  # most columns never need it
        return lambda datum: wire.encode(text(), datum)

    def decoder(self, schema: Schema) -> Callable[[bytes], Any]:
        text = self.describe(schema)

        def decode(record: bytes) -> Any:
            with _as_value_error():
                return wire.decode(_schema_text(record, lambda _: text), record)

        return decode

    def read(self, record: bytes, schema_of: SchemaOf) -> Any:
        with _as_value_error():
            return wire.decode(_schema_text(record, schema_of), record, logical_types=True)

    def read_event(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any]:
        with _as_value_error():
            return dict(wire.decode(_schema_text(record, schema_of), record))

    def read_row(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any] | None:
        return self.read_event(record, schema_of)

    def summarizer(
        self, schema_of: SchemaOf, fields: Sequence[str] = (), seed: int = 0, added: Sequence[str] | None = None
    ) -> EventSummarizer:
        flat = added is not None

        def for_frame(frame: bytes) -> Summarize:
            if len(frame) < wire.FRAME_BYTES or frame[0]:
                raise ValueError("it has no frame")
            if not (text := schema_of(wire.schema_id_of(frame))):
                summarizer.lost_ids.add(wire.schema_id_of(frame))
            try:
                read = AvroFingerprinter((flat_decode_plan if flat else decode_plan)(text or "", fields), seed).read
            except ValueError:
                return lambda _: UNREADABLE
            return (lambda value: (READ, *read(value)[1:])) if flat else read

        summarizer = EventSummarizer(for_frame, wire.FRAME_BYTES)
        return summarizer


NATIVE_AVRO = Avro(schemas.native)
CONNECT_AVRO = Avro(schemas.connect)


def _schema_text(record: bytes, schema_of: SchemaOf) -> str:
    if len(record) < wire.FRAME_BYTES or record[0] or not (text := schema_of(wire.schema_id_of(record))):
        raise ValueError("it has no frame, or one with an unknown schema")
    return text


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except (EOFError, LookupError, TypeError, AttributeError, ArithmeticError, MemoryError) as error:
        raise ValueError(f"it is not Avro: {error!r}") from None
