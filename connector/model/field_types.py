"""The type of an event's field in Kafka Connect's data model, which depends on no encoding."""

import json
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar, cast

T = TypeVar("T")

_FROM_AVRO = {"int": "int32", "long": "int64", "float": "float32", "double": "float64", "record": "struct"}


@dataclass(frozen=True, slots=True)
class FieldSchema:
    type: str  # int8 to int64, float32, float64, boolean, string, bytes, array, map or struct
    optional: bool = False
    name: str | None = None  # of a logical type, such as a date
    parameters: dict[str, str] = field(default_factory=dict)
    parts: dict[str, "FieldSchema"] = field(default_factory=dict)  # `items`, `values`, or a struct's fields

    def __hash__(self) -> int:
        return hash((self.type, self.optional, self.name, frozenset(self.parameters.items())))

    def __str__(self) -> str:
        details = [*self.parameters.values(), *map(str, self.parts.values())]
        name = self.name or self.type
        return f"{name}({', '.join(details)})" if details else name


@lru_cache(4096)
def _first(value: Any) -> Any:
    return value


def shared(value: T) -> T:
    """An equal value that is in use already. Thousands of tables have few types among them."""
    return cast(T, _first(value))


@lru_cache(1024)
def from_avro(text: str) -> FieldSchema:
    """`text` is an Avro type as JSON, with each record written out."""
    return _from_avro(json.loads(text))


def _from_avro(avro: Any) -> FieldSchema:
    if isinstance(avro, list):
        return replace(_from_avro(next(branch for branch in avro if branch != "null")), optional=True)
    if isinstance(avro, str):
        return FieldSchema(_FROM_AVRO.get(avro, avro))
    parameters = avro.get("connect.parameters", {}) | {
        key: str(avro[key]) for key in ("precision", "scale") if key in avro
    }
    parts = {key: avro[key] for key in ("items", "values") if key in avro}
    parts |= {each["name"]: each["type"] for each in avro.get("fields", ())}
    return FieldSchema(
        type=avro.get("connect.type") or _FROM_AVRO.get(avro["type"], avro["type"]),
        name=avro.get("connect.name") or avro.get("logicalType"),
        parameters=parameters,
        parts={name: _from_avro(part) for name, part in parts.items()},
    )
