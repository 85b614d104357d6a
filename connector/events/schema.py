"""The schema of a key or an event in Kafka Connect's data model. Each encoding is a function of it.

A value of such a schema is a *datum*: a bool, an int, a float, bytes, a str, a list or a dict. A decimal is the bytes
of its unscaled number. A map whose keys are not strings is a list of dicts with a `key` and a `value`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from connector.model.field_types import FieldSchema

CONNECT = "org.apache.kafka.connect.data."
DECIMAL = f"{CONNECT}Decimal"
DECIMAL_PRECISION = "connect.decimal.precision"
UNSTATED_PRECISION = 64  # as Connect's Avro converters assume


@dataclass(frozen=True, slots=True)
class Schema:
    type: str  # int16 to int64, float32, float64, boolean, string, bytes, array, map or struct
    optional: bool = False
    default: Any = None
    name: str | None = None  # of a struct, or of a logical type such as a date
    version: int | None = None
    doc: str | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, "Schema"] = field(default_factory=dict)
    items: "Schema | None" = None  # of an array, or the values of a map
    keys: "Schema | None" = None  # of a map, unless they are strings
    properties: Mapping[str, str] = field(default_factory=dict)  # of the struct's field that has this schema


class Verbatim(str):
    """A datum that is in its encoding already."""


BOOLEAN = Schema("boolean")
INT16 = Schema("int16")
INT32 = Schema("int32")
INT64 = Schema("int64")
FLOAT32 = Schema("float32")
FLOAT64 = Schema("float64")
BYTES = Schema("bytes")
STRING = Schema("string")


def optional(schema: Schema) -> Schema:
    return replace(schema, optional=True)


def required(schema: Schema) -> Schema:
    return replace(schema, optional=False, default=None)


def array(items: Schema) -> Schema:
    return Schema("array", items=items)


def map_of(values: Schema, keys: Schema | None = None) -> Schema:
    return Schema("map", items=values, keys=keys)


def struct(name: str, fields: Mapping[str, Schema], version: int | None = None, doc: str | None = None) -> Schema:
    return Schema("struct", name=name, version=version, doc=doc, fields=fields)


def named(base: Schema, name: str, version: int | None = 1, /, **parameters: object) -> Schema:
    return replace(base, name=name, version=version, parameters={key: str(value) for key, value in parameters.items()})


def meaning(schema: Schema) -> object:
    """What decides a value's bytes and how they are understood, without defaults, docs and the like."""
    if schema.type == "struct":
        return schema.optional, [(name, meaning(each)) for name, each in schema.fields.items()]
    return schema.optional, schema.type.replace("int16", "int32"), schema.name, schema.parameters.get("scale")


def stored_type(schema: Schema) -> FieldSchema:
    """The type as the table's state has it. It lacks an enum's labels, since a new one changes no existing row."""
    parameters = {name: text for name, text in schema.parameters.items() if name != "allowed"}
    if schema.name == DECIMAL:
        parameters["precision"] = parameters.get(DECIMAL_PRECISION, str(UNSTATED_PRECISION))
    if schema.keys and schema.items:
        entry = Schema("struct", fields={"key": schema.keys, "value": schema.items})
        return stored_type(replace(array(entry), optional=schema.optional))
    parts = {"items" if schema.type == "array" else "values": schema.items} if schema.items else schema.fields
    stored_parts = {name: stored_type(part) for name, part in parts.items()}
    return FieldSchema(schema.type, schema.optional, schema.name, parameters, stored_parts)
