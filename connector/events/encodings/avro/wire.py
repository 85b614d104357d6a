"""Confluent's framing: a zero byte, the schema's id, and Avro."""

import hashlib
import io
import json
from functools import lru_cache
from typing import Any

import fastavro
from fastavro.schema import SchemaParseException, to_parsing_canonical_form

FRAME_BYTES = 5


def frame(schema_id: int) -> bytes:
    return b"\0" + schema_id.to_bytes(4)


def schema_id_of(framed: bytes | None) -> int:
    """Returns 0 if the bytes have no frame."""
    return int.from_bytes(framed[1:FRAME_BYTES]) if framed and len(framed) >= FRAME_BYTES and not framed[0] else 0


def encode(schema: str, datum: Any) -> bytes:
    """Returns the Avro bytes, without a frame."""
    fastavro.schemaless_writer(body := io.BytesIO(), _parsed(schema), datum)
    return body.getvalue()


def decode(schema: str, framed: bytes, *, logical_types: bool = False) -> Any:
    """Logical types are not converted by default, since Python's dates end at the year 9999."""
    stream = io.BytesIO(framed)
    stream.seek(FRAME_BYTES)
    return fastavro.schemaless_reader(stream, _parsed(schema, logical_types), None)


@lru_cache(256)
def _parsed(schema: str, logical_types: bool = False) -> Any:
    def plain(node: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in node.items() if name != "logicalType"}

    return fastavro.parse_schema(json.loads(schema, object_hook=None if logical_types else plain))


def fingerprint(schema: str) -> str:
    """Hashes the schema's canonical form, since a registry may rewrite its text. Returns "" if it is not Avro."""
    try:
        canonical = to_parsing_canonical_form(_parsed(schema))
    except (ValueError, KeyError, TypeError, SchemaParseException):
        return ""
    return hashlib.sha256(canonical.encode()).hexdigest()[:16]
