"""Builds Avro schemas as Kafka Connect's converters write them."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from connector.events.plan import Codec, Conversion, Kind, Value


class ConnectType(NamedTuple):
    """What one PostgreSQL type becomes."""

    avro: Any
    codec: Codec
    zero: Any  # stands in for a null in a NOT NULL column. None makes the field nullable even there.


def converted(
    avro: Any, read: Callable[[str], Value], zero: Any, text: Callable[[Any], str] | None = None, **fast: Any
) -> ConnectType:
    """A type that `read` converts in Python. `fast` holds the Codec fields of a kind to try before `read`."""
    conversion = Conversion(read, json.dumps(avro), text)
    return ConnectType(avro, Codec(**{"kind": Kind.CONVERTED, **fast}, conversion=conversion), zero)


def named(physical: str, name: str, **parameters: object) -> dict[str, Any]:
    texts = {key: str(value) for key, value in parameters.items()}
    return {
        "type": physical,
        "connect.version": 1,
        **({"connect.parameters": texts} if texts else {}),
        "connect.name": name,
    }


def record(full_name: str, fields: dict[str, Any], version: int | None = 1, doc: str | None = None) -> dict[str, Any]:
    """Each value of `fields` is the field's type, or a complete field definition with a default."""
    namespace, _, name = full_name.rpartition(".")
    listed = [
        kind if isinstance(kind, dict) and "default" in kind else field(name, kind) for name, kind in fields.items()
    ]
    extras = {"connect.doc": doc, "connect.version": version, "connect.name": full_name}
    head = {"type": "record", "name": name, "namespace": namespace, "fields": listed}
    return head | {key: value for key, value in extras.items() if value}


def optional(avro: Any) -> list[Any]:
    return ["null", avro]


def field(name: str, avro: Any) -> dict[str, Any]:
    return {"name": name, "type": avro, **({"default": None} if isinstance(avro, list) else {})}


def field_with_default(name: str, avro: Any, default: Any, *, nullable: bool) -> dict[str, Any]:
    default = default.decode("latin-1") if isinstance(default, bytes) else default
    typed = ({"type": avro} if isinstance(avro, str) else avro) | {"connect.default": default}
    return {"name": name, "type": [typed, "null"] if nullable else typed, "default": default}


def as_text(schema: dict[str, Any]) -> str:
    """Writes the schema as Java does: each record is defined once, and an enclosing namespace is not repeated."""
    defined = set()

    def spelt(node: Any, enclosing: str) -> Any:
        if isinstance(node, list):
            return [spelt(each, enclosing) for each in node]
        if not isinstance(node, dict):
            return node
        namespace = node.get("namespace", enclosing)
        if node.get("type") == "record":
            if (name := f"{namespace}.{node['name']}") in defined:
                return node["name"] if namespace == enclosing else name
            defined.add(name)
        return {key: spelt(value, namespace) for key, value in node.items() if (key, value) != ("namespace", enclosing)}

    return json.dumps(spelt(schema, ""), separators=(",", ":"))


def wire_type(avro: Any) -> object:
    """What decides a value's bytes and their meaning, without defaults, docs and the like."""
    if isinstance(avro, list):
        return [wire_type(each) for each in avro]
    if isinstance(avro, str):
        return avro, None, None
    if avro["type"] == "record":
        return [(each["name"], wire_type(each["type"])) for each in avro["fields"]]
    return avro["type"], avro.get("connect.name"), avro.get("scale")
