"""Turns an outbox's JSON into Connect's data with a schema of its own, as Debezium's `table.expand.json.payload` does.

Nulls and empty arrays have no type, so they vanish. A document that has no such schema stays a string.
_native/expanded_json.pxi is the compiled version for ordinary documents.

Shown by tests/unit/events/test_outbox.py and tests/slow/events/test_debezium_outbox.py.
"""

import json
from dataclasses import replace
from functools import reduce
from typing import Any, NoReturn

from connector.events.encodings.json.text import EMBEDDED_DEPTH_MAX
from connector.events.schema import BOOLEAN, BYTES, FLOAT64, INT32, INT64, STRING, Schema, array, optional


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)


_DECODER = json.JSONDecoder(parse_constant=_refuse)


def expanded(text: str, name: str, *, keeps_nulls: bool) -> tuple[Schema, Any] | None:
    if not text.startswith("{"):
        return None
    try:
        document, _ = _DECODER.raw_decode(text)  # Debezium ignores what follows it
        schema = schema_of(document, name, keeps_nulls=keeps_nulls)
        assert schema
        check_empty_arrays(schema, document)
    except (ValueError, RecursionError):
        return None
    return schema, document


def check_empty_arrays(schema: Schema, node: Any) -> None:
    """One that has vanished from its own object's schema may have a field of another type from a neighbour's."""
    if isinstance(node, dict):
        for name in node.keys() & schema.fields.keys():
            check_empty_arrays(schema.fields[name], node[name])
    elif isinstance(node, list):
        if not schema.items:
            _refuse("it has an array of several types")
        for each in node:
            check_empty_arrays(schema.items, each)


def schema_of(node: Any, name: str | None, *, keeps_nulls: bool, depth: int = 0) -> Schema | None:
    """None for what vanishes. Raises ValueError if no schema fits."""
    if depth > EMBEDDED_DEPTH_MAX:
        _refuse("it is nested too deeply")
    match node:
        case None:
            return optional(BYTES) if keeps_nulls else None
        case bool():
            return optional(BOOLEAN)
        case str():
            node.encode()  # half of a surrogate pair cannot be written
            return optional(STRING)
        case float():
            return optional(FLOAT64)
        case int():
            if not -(2**63) <= node < 2**63:
                _refuse("it has an integer beyond 64 bits")
            return optional(INT32 if -(2**31) <= node < 2**31 else INT64)
        case list():
            return _array(node, name, keeps_nulls=keeps_nulls, depth=depth + 1)
    fields = {}
    for key, value in node.items():
        key.encode()
        if schema := schema_of(value, f"{name}.{key}" if name else key, keeps_nulls=keeps_nulls, depth=depth + 1):
            fields[key] = schema
    return Schema("struct", optional=True, name=name, fields=fields)


def _array(nodes: list[Any], name: str | None, *, keeps_nulls: bool, depth: int) -> Schema | None:
    if not nodes:
        return None
    present = [node for node in nodes if node is not None] or [None]
    if len(set(map(type, present))) > 1:
        _refuse("it has an array of several types")
    name = name if isinstance(present[0], dict) else None
    schemas = [schema_of(node, name, keeps_nulls=keeps_nulls, depth=depth) for node in present]
    if not schemas[0]:
        _refuse("it has an array of no type")
    if isinstance(present[0], dict) and None in nodes and any(each != schemas[0] for each in schemas):
        _refuse("it has a null among objects that differ")
    return optional(array(reduce(_merged, filter(None, schemas))))


def _merged(one: Schema, other: Schema) -> Schema:
    if "bytes" in (one.type, other.type):  # a null
        return other if one.type == "bytes" else one
    if one.type != other.type:
        _refuse("it has an array of several types")
    if one.items and other.items:
        return replace(one, items=_merged(one.items, other.items))
    both = {name: _merged(one.fields[name], schema) for name, schema in other.fields.items() if name in one.fields}
    return replace(one, fields={**one.fields, **other.fields, **both})
