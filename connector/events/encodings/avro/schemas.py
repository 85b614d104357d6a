"""Spells a schema as Avro, in the native format's way or in that of Kafka Connect's converters, and reads it back.

A registry gives another id to the same schema in another spelling, and that id is part of each key. So the order of
all members here is fixed for good.
"""

from dataclasses import replace
from typing import Any

from connector.events.schema import CONNECT, DECIMAL, DECIMAL_PRECISION, UNSTATED_PRECISION, Schema

_TYPES = {"int8": "int", "int16": "int", "int32": "int", "int64": "long", "float32": "float", "float64": "double"}
_FROM_AVRO = {"int": "int32", "long": "int64", "float": "float32", "double": "float64", "record": "struct"}
_LOGICAL = {f"{CONNECT}Date": "date", f"{CONNECT}Time": "time-millis", f"{CONNECT}Timestamp": "timestamp-millis"}
_MAP_ENTRY = {"type": "record", "name": "MapEntry", "namespace": "io.confluent.connect.avro"}


def native(schema: Schema) -> Any:
    """A name is a logical type, and its parameters are numbers."""
    defined = set()

    def spelt(node: Schema) -> Any:
        return ["null", required(node)] if node.optional else required(node)

    def required(node: Schema) -> Any:
        if node.items:
            return {"type": node.type, "items" if node.type == "array" else "values": spelt(node.items)}
        if node.type != "struct":
            parameters = {name: int(text) for name, text in node.parameters.items()}
            plain = _TYPES.get(node.type, node.type)
            return {"type": plain, "logicalType": node.name, **parameters} if node.name else plain
        if node.name in defined:
            return node.name
        defined.add(node.name)
        namespace, _, name = (node.name or "").rpartition(".")
        fields = [_field(each, spelt(its), its) | dict(its.properties) for each, its in node.fields.items()]
        return {"type": "record", "name": name, **({"namespace": namespace} if namespace else {}), "fields": fields}

    return spelt(schema)


def connect(schema: Schema) -> Any:
    """As Java writes it: each record is defined once, and an enclosing namespace is not repeated."""
    defined = set()

    def spelt(node: Schema, enclosing: str) -> Any:
        avro = _record(node, enclosing) if node.type == "struct" else _other(node, enclosing)
        if node.default is not None:
            avro = ({"type": avro} if isinstance(avro, str) else avro) | {"connect.default": _default(node)}
            return [avro, "null"] if node.optional else avro
        return ["null", avro] if node.optional else avro

    def _record(node: Schema, enclosing: str) -> Any:
        namespace, _, name = (node.name or "").rpartition(".")
        if node.name in defined:
            return name if namespace == enclosing else node.name
        defined.add(node.name)
        fields = [_field(each, spelt(its, namespace), its) for each, its in node.fields.items()]
        place = {} if namespace == enclosing else {"namespace": namespace}
        extras = {"connect.doc": node.doc, "connect.version": node.version, "connect.name": node.name}
        return {"type": "record", "name": name, **place, "fields": fields} | {k: v for k, v in extras.items() if v}

    def _other(node: Schema, enclosing: str) -> Any:
        avro = _named(node)
        if node.keys and node.items:
            entry = {"key": node.keys, "value": node.items}
            fields = [_field(each, spelt(its, enclosing), its) for each, its in entry.items()]
            is_defined = "MapEntry" in defined
            defined.add("MapEntry")
            items = "{namespace}.{name}".format_map(_MAP_ENTRY) if is_defined else _MAP_ENTRY | {"fields": fields}
            return {"type": "array", "items": items}
        if node.items:
            avro["items" if node.type == "array" else "values"] = spelt(node.items, enclosing)
        return avro if len(avro) > 1 else avro["type"]

    return spelt(schema, "")


def parsed(avro: Any) -> Schema:
    """Reads either spelling, without defaults and docs. Raises LookupError, TypeError or ValueError."""
    records: dict[str, Schema] = {}

    def read(node: Any) -> Schema:
        if isinstance(node, list):
            (branch,) = (each for each in node if each != "null")
            return replace(read(branch), optional=True)
        if isinstance(node, str):
            return records.get(node.rpartition(".")[2]) or Schema(_FROM_AVRO.get(node, node))
        items = node.get("items") or node.get("values")
        schema = Schema(
            node.get("connect.type") or _FROM_AVRO.get(node["type"], node["type"]),
            name=node.get("connect.name"),
            parameters=node.get("connect.parameters", {}) | ({"scale": str(node["scale"])} if "scale" in node else {}),
            fields={each["name"]: read(each["type"]) for each in node.get("fields", ())},
            items=items and read(items),
        )
        if schema.type == "struct":
            schema = replace(schema, name=schema.name or f"{node.get('namespace', 'walferry')}.{node['name']}")
            records[node["name"].rpartition(".")[2]] = schema
        return schema

    return read(avro)


def _named(node: Schema) -> dict[str, Any]:
    avro: dict[str, Any] = {"type": _TYPES.get(node.type, node.type)}
    extras = {
        "connect.type": node.type if node.type in ("int8", "int16") else None,
        "connect.version": node.version,
        "connect.parameters": dict(node.parameters),
        "connect.name": node.name,
    }
    avro |= {key: value for key, value in extras.items() if value}
    if node.name == DECIMAL:
        precision = int(node.parameters.get(DECIMAL_PRECISION, UNSTATED_PRECISION))
        avro |= {"scale": int(node.parameters["scale"]), "precision": precision, "logicalType": "decimal"}
    elif node.name in _LOGICAL:
        avro["logicalType"] = _LOGICAL[node.name]
    return avro


def _field(name: str, avro: Any, schema: Schema) -> dict[str, Any]:
    has_default = schema.optional or schema.default is not None
    return {"name": name, "type": avro, **({"default": _default(schema)} if has_default else {})}


def _default(schema: Schema) -> Any:
    return schema.default.decode("latin-1") if isinstance(schema.default, bytes) else schema.default
