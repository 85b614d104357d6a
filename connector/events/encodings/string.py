"""Java's text of a struct, as Kafka Connect's StringConverter writes it: `Struct{id=1,name=a}`.

It quotes nothing and leaves out nulls, so it cannot always be read back. A struct is split at its fields' names. That
may misplace a value which holds such a name, but equal texts give equal parts, and unequal ones do not.
"""

import base64
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from connector.events.encodings import Notation, Punctuation, SchemaOf, java
from connector.events.encodings.json.encoding import Json
from connector.events.encodings.summary import READ, EventSummarizer, EventSummary
from connector.events.partitioner import murmur2
from connector.events.pg_text import unscaled_bytes
from connector.events.schema import DECIMAL, Schema, Verbatim

_ANY_NAME = r"[^=,{}]+"
_SOURCE = "source=Struct{version="
_AFTER_ROWS = re.compile(r"source=(Struct\{.*?\}),(?:transaction=(Struct\{[^}]*\}),)?(op=.*)\}", re.DOTALL)
_NUMBERS = {"ts_ms", "ts_us", "ts_ns", "txId", "lsn", "xmin", "origin_lsn", "total_order", "data_collection_order"}


class JavaText:
    name = "string"
    notation = Notation.JAVA_TEXT
    uses_registry = False
    carries_schema = False
    decimals_are_numbers = True
    brackets = b"Struct{", b"}"

    def describe(self, schema: Schema) -> str:
        return Json(like_connect=True).describe(schema)

    def parse(self, schema_text: str) -> Schema:
        return Json(like_connect=True).parse(schema_text)

    def framing(self, schema_text: str, schema_id: int) -> tuple[bytes, bytes]:
        return b"", b""

    def punctuation(self, name: str, schema: Schema, *, is_first: bool) -> Punctuation:
        """Any field may be the last that is not null, so the end of a struct takes its last comma back."""
        return Punctuation(f"{name}=".encode(), b",", b"")

    def encoder(self, schema: Schema) -> Callable[[Any], bytes]:
        return lambda datum: _text(schema, datum).encode()

    def decoder(self, schema: Schema) -> Callable[[bytes], Any]:
        return partial(_decode, schema)

    def read(self, record: bytes, schema_of: SchemaOf) -> Any:
        if not record.startswith(self.brackets[0]):
            return record.decode()
        return self.read_event(record, schema_of) if _SOURCE.encode() in record else _fields(record.decode())

    def read_event(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any]:
        rows, source, rest = record.decode().rpartition(_SOURCE)
        if not (rows.startswith("Struct{") and (parts := _AFTER_ROWS.fullmatch(source + rest))):
            raise ValueError("it is not an event")
        rest_of_event = _with_numbers(f"Struct{{{parts[3]}}}")
        rows = rows.removeprefix("Struct{").removesuffix(",")
        before = after = ""
        if rows.startswith("after="):
            after = rows.removeprefix("after=")
        elif rows and rest_of_event["op"] == "u":
            before, _, after = rows.partition("},after=Struct{")
            before, after = f"{before}}}", f"Struct{{{after}"
        else:
            before = rows
        return {
            "before": _fields(before.removeprefix("before="), fields) if before else None,
            "after": _fields(after, fields) if after else None,
            "source": _with_numbers(parts[1]),
            "transaction": parts[2] and _with_numbers(parts[2]),
            **rest_of_event,
        }

    def read_row(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any] | None:
        return _fields(record.decode(), fields)

    def summarizer(
        self, schema_of: SchemaOf, fields: Sequence[str] = (), seed: int = 0, added: Sequence[str] | None = None
    ) -> EventSummarizer:
        def fingerprint(row: Mapping[str, str] | None) -> bytes:
            hashes = (murmur2(row[name].encode(), seed) if row and name in row else 0 for name in fields)
            return struct.pack(f"={len(fields)}I", *hashes)

        def summarize(value: bytes) -> EventSummary:
            if added is not None:
                return READ, None, fingerprint(None), fingerprint(_fields(value.decode(), [*fields, *added]))
            event = self.read_event(value, schema_of, fields)
            if len(event["op"]) != 1:
                raise ValueError("it has no op")
            rows = fingerprint(event["before"]), fingerprint(event["after"])
            return ord(event["op"]), event["source"].get("txId"), *rows

        return EventSummarizer(lambda _: summarize)


class Raw(JavaText):
    """For single values of an outbox: text and bytes as they are."""

    def encoder(self, schema: Schema) -> Callable[[Any], bytes]:
        return lambda datum: datum if isinstance(datum, bytes) else datum.encode()


def _text(schema: Schema, datum: Any) -> str:
    match datum:
        case str():
            return datum
        case None | bool():
            return "null" if datum is None else str(datum).lower()
        case int() | float():
            is_float = schema.type.startswith("float")
            return java.float_text(datum, single=schema.type == "float32") if is_float else str(datum)
        case bytes() if schema.name == DECIMAL:
            return java.decimal_text(datum, int(schema.parameters["scale"]))
        case bytes():  # Java prints the object's address
            return base64.b64encode(datum).decode()
        case dict() if schema.type == "struct":
            present = [(name, each) for name, each in schema.fields.items() if datum.get(name) is not None]
            return f"Struct{{{','.join(f'{name}={_text(each, datum[name])}' for name, each in present)}}}"
    assert schema.items
    if schema.type == "array":
        return f"[{', '.join(_text(schema.items, each) for each in datum)}]"
    pairs = ((each["key"], each["value"]) for each in datum) if schema.keys else datum.items()
    return f"{{{', '.join(f'{key}={_text(schema.items, value)}' for key, value in pairs)}}}"


def _fields(text: str, names: Sequence[str] = ()) -> dict[str, Verbatim]:
    """Splits at the given names, each of which counts once and in its turn. Without any, at whatever may be one."""
    if not (text.startswith("Struct{") and text.endswith("}")):
        raise ValueError("it is not a struct")
    body = f",{text[len('Struct{') : -1]}"
    places = {name: place for place, name in enumerate(names)}
    starts: list[re.Match[str]] = []
    for start in re.finditer(f",({'|'.join(map(re.escape, names)) or _ANY_NAME})=", body):
        if not (names and starts) or places[start[1]] > places[starts[-1][1]]:
            starts.append(start)
    stops = [*(each.start() for each in starts[1:]), len(body)]
    return {start[1]: Verbatim(body[start.end() : stop]) for start, stop in zip(starts, stops, strict=False)}


def _with_numbers(text: str) -> dict[str, Any]:
    return {name: int(value) if name in _NUMBERS else value for name, value in _fields(text).items()}


def _decode(schema: Schema, record: bytes) -> Any:
    """For the types of keys."""
    try:
        if schema.type != "struct":
            return _datum(schema, record.decode())
        texts = _fields(record.decode(), list(schema.fields))
        return {name: _datum(each, str(texts[name])) for name, each in schema.fields.items()}
    except (LookupError, ArithmeticError) as error:
        raise ValueError(f"it does not fit its schema: {error!r}") from None


def _datum(schema: Schema, text: str) -> Any:
    if schema.name == DECIMAL:
        return unscaled_bytes(Decimal(text), int(schema.parameters["scale"]))
    if schema.type == "boolean":
        return text == "true"
    if schema.type.startswith("float"):
        return java.read_float(text, single=schema.type == "float32")
    return int(text) if schema.type.startswith("int") else text
