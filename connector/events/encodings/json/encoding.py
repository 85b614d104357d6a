"""Writes data as JSON, and reads them back."""

import base64
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from connector.events.encodings import Notation, Punctuation, SchemaOf, java
from connector.events.encodings.json.text import EVENT_DEPTH_MAX, is_valid, members, quoted
from connector.events.encodings.summary import TOMBSTONE, EventSummarizer, EventSummary
from connector.events.pg_text import unscaled_bytes
from connector.events.schema import DECIMAL, STRING, Schema, Verbatim
from connector.events.transcoder import JsonFingerprinter

_TYPES = {"float32": "float", "float64": "double"}
_FROM_JSON = {theirs: ours for ours, theirs in _TYPES.items()}


class Json:
    uses_registry = False
    brackets = b"{", b"}"

    def __init__(
        self, *, like_connect: bool = False, carries_schema: bool = False, decimals_are_numbers: bool = False
    ) -> None:
        """`like_connect` is byte for byte as its JsonConverter."""
        self._like_connect = like_connect
        self.carries_schema = carries_schema
        self.decimals_are_numbers = decimals_are_numbers
        self.name = "json-with-schema" if carries_schema else "json"
        self.notation = Notation.CONNECT_JSON if like_connect else Notation.JSON

    def describe(self, schema: Schema, field: str | None = None) -> str:
        parts: dict[str, str | None] = {"type": self._quoted(_TYPES.get(schema.type, schema.type))}
        if schema.items and schema.type == "map":
            parts |= {"keys": self.describe(schema.keys or STRING), "values": self.describe(schema.items)}
        elif schema.items:
            parts["items"] = self.describe(schema.items)
        elif schema.type == "struct":
            parts["fields"] = f"[{','.join(self.describe(each, name) for name, each in schema.fields.items())}]"
        parameters = {name: self._quoted(text) for name, text in schema.parameters.items()}
        parts |= {
            "optional": "true" if schema.optional else "false",
            "name": schema.name and self._quoted(schema.name),
            "version": str(schema.version) if schema.version else None,
            "doc": schema.doc and self._quoted(schema.doc),
            "parameters": self._object(parameters) if parameters else None,
            "default": None if schema.default is None else self._text(schema, schema.default),
            "field": None if field is None else self._quoted(field),
        }
        return self._object({name: text for name, text in parts.items() if text})

    def parse(self, schema_text: str) -> Schema:
        try:
            return _schema(json.loads(schema_text))
        except (LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"it is no schema: {error!r}") from None

    def framing(self, schema_text: str, schema_id: int) -> tuple[bytes, bytes]:
        return (f'{{"schema":{schema_text},"payload":'.encode(), b"}") if self.carries_schema else (b"", b"")

    def punctuation(self, name: str, schema: Schema, *, is_first: bool) -> Punctuation:
        before = f"{'' if is_first else ','}{self._quoted(name)}:".encode()
        return Punctuation(before, b"", before + b"null")

    def encoder(self, schema: Schema) -> Callable[[Any], bytes]:
        return lambda datum: self._text(schema, datum).encode()

    def decoder(self, schema: Schema) -> Callable[[bytes], Any]:
        return partial(self._decode, schema)

    def read(self, record: bytes, schema_of: SchemaOf) -> Any:
        return json.loads(self._payload(record), parse_float=_exact_float, parse_int=_exact_integer)

    def read_event(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any]:
        event = {}
        for name, text in members(self._payload(record)):
            if name in ('"before"', '"after"') and text != "null":
                event[json.loads(name)] = {json.loads(each): _verbatim(value) for each, value in members(text)}
            else:
                event[json.loads(name)] = json.loads(text)
        return event

    def read_row(self, record: bytes, schema_of: SchemaOf, fields: Sequence[str] = ()) -> dict[str, Any] | None:
        text = self._payload(record)
        return None if text == "null" else {json.loads(name): _verbatim(value) for name, value in members(text)}

    def summarizer(
        self, schema_of: SchemaOf, fields: Sequence[str] = (), seed: int = 0, added: Sequence[str] | None = None
    ) -> EventSummarizer:
        names = [self._quoted(name).encode() for name in fields]
        if added is None:
            return EventSummarizer(lambda _: JsonFingerprinter(names, seed, self.carries_schema).read)
        read = JsonFingerprinter(names, seed, False).read

        def summarize(value: bytes) -> EventSummary:
            # No schema has a member of that name, and a string would have its quotes escaped.
            row = value.partition(b',"payload":')[2][:-1] if self.carries_schema else value
            return TOMBSTONE if row == b"null" else read(b'{"op":"r","after":%s}' % row)

        return EventSummarizer(lambda _: summarize)

    def schema_text_of(self, record: bytes) -> str:
        """For an encoding that `carries_schema`."""
        return self._wrapping(record)['"schema"']

    def _text(self, schema: Schema, datum: Any) -> str:
        match datum:
            case Verbatim():
                return datum
            case None | bool():
                return json.dumps(datum)
            case str():
                return self._quoted(datum)
            case int() | float() if schema.type.startswith("float"):
                text = java.float_text(datum, single=schema.type == "float32")
                return text if math.isfinite(datum) else f'"{text}"'
            case int():
                return str(datum)
            case bytes() if self.decimals_are_numbers and schema.name == DECIMAL:
                return java.decimal_text(datum, int(schema.parameters["scale"]))
            case bytes():
                return f'"{base64.b64encode(datum).decode()}"'
            case dict() if schema.type == "struct":
                fields = schema.fields.items()
                return self._object({name: self._text(each, datum.get(name, each.default)) for name, each in fields})
        items = schema.items or schema  # an array of the native format has as many dimensions as its value
        if isinstance(datum, dict):
            return self._object({name: self._text(items, each) for name, each in datum.items()})
        if schema.keys:
            pairs = ((self._text(schema.keys, each["key"]), self._text(items, each["value"])) for each in datum)
            return f"[{','.join(f'[{key},{value}]' for key, value in pairs)}]"
        return f"[{','.join(self._text(items, each) for each in datum)}]"

    def _object(self, texts: dict[str, str]) -> str:
        return f"{{{','.join(f'{self._quoted(name)}:{text}' for name, text in texts.items())}}}"

    def _quoted(self, text: str) -> str:
        return quoted(text, like_java=self._like_connect)

    def _payload(self, record: bytes) -> str:
        if self.carries_schema:
            return self._wrapping(record)['"payload"']
        return _valid(record)

    def _wrapping(self, record: bytes) -> dict[str, str]:
        parts = dict(members(_valid(record)))
        if list(parts) != ['"schema"', '"payload"']:
            raise ValueError("it has no schema")
        return parts

    def _decode(self, schema: Schema, record: bytes) -> Any:
        try:
            return self._datum(schema, json.loads(self._payload(record), parse_float=Verbatim))
        except (LookupError, TypeError, ArithmeticError) as error:
            raise ValueError(f"it does not fit its schema: {error!r}") from None

    def _datum(self, schema: Schema, node: Any) -> Any:
        """For the types of keys. A float of the native format stays the text that PostgreSQL gave."""
        if schema.type == "struct":
            return {name: self._datum(each, node[name]) for name, each in schema.fields.items()}
        if self.decimals_are_numbers and schema.name == DECIMAL:
            return unscaled_bytes(Decimal(node), int(schema.parameters["scale"]))
        if schema.type == "bytes":
            return base64.b64decode(node, validate=True)
        if schema.type.startswith("float") and self._like_connect:
            return java.read_float(str(node), single=schema.type == "float32")
        if schema.type.startswith("float"):
            return node if isinstance(node, str) else Verbatim(node)
        if type(node) is not {"boolean": bool, "string": str}.get(schema.type, int):
            raise TypeError(f"{node!r} is no {schema.type}")
        return node


def _schema(node: dict[str, Any]) -> Schema:
    items = node.get("items") or node.get("values")
    return Schema(
        _FROM_JSON.get(node["type"], node["type"]),
        optional=node["optional"],
        name=node.get("name"),
        parameters=node.get("parameters", {}),
        fields={each["field"]: _schema(each) for each in node.get("fields", ())},
        items=_schema(items) if items else None,
    )


def _valid(record: bytes) -> str:
    if not is_valid(text := record.decode(), EVENT_DEPTH_MAX):
        raise ValueError("it is not JSON")
    return text


def _verbatim(text: str) -> Verbatim | None:
    return None if text == "null" else Verbatim(text)


def _exact_float(text: str) -> float | str:
    """A number that Python would round or refuse stays text, here and in the next."""
    with suppress(ArithmeticError):
        if Decimal(repr(float(text))) == Decimal(text):
            return float(text)
    return text


def _exact_integer(text: str) -> int | str:
    return int(text) if len(text) < sys.int_info.default_max_str_digits else text
