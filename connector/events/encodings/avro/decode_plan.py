"""An envelope's schema, reduced to what it takes to walk an event's bytes and to tell its columns apart."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any


class Step(IntEnum):
    """How to read one value. The compiled module uses the same numbers."""

    NOTHING = 0
    FIXED = 1
    NUMBER = 2
    SIZED = 3
    RECORD = 4
    UNION = 5
    ARRAY = 6
    MAP = 7
    XID = 8
    OP = 9
    REMARK = 10


@dataclass(frozen=True)
class Node:
    step: Step
    children: tuple["Node", ...] = ()
    size: int = 0  # in bytes, for FIXED
    slot: int = -1  # for a column: its index in `DecodePlan.fields`, plus the number of fields if it is in `after`
    names: tuple[str, ...] = field(default=(), compare=False)  # of a record's fields


@dataclass(frozen=True)
class DecodePlan:
    root: Node
    fields: tuple[str, ...]  # the columns that a fingerprint covers, in its order


_PLAIN = {
    "null": Node(Step.NOTHING),
    "boolean": Node(Step.FIXED, size=1),
    "float": Node(Step.FIXED, size=4),
    "double": Node(Step.FIXED, size=8),
    **dict.fromkeys(("int", "long", "enum"), Node(Step.NUMBER)),
    **dict.fromkeys(("bytes", "string"), Node(Step.SIZED)),
}


def decode_plan(schema: str, fields: Sequence[str]) -> DecodePlan:
    """Raises ValueError unless the schema is that of a change event."""
    envelope = _root(schema)
    if not {"before", "after", "op"} <= set(envelope.names):
        raise ValueError("it is not an envelope")
    slots = {name: at for at, name in enumerate(fields)}

    def marked(name: str, node: Node) -> Node:
        if node.step is Step.UNION:
            return replace(node, children=tuple(marked(name, branch) for branch in node.children))
        members = zip(node.names, node.children, strict=False)
        match name, node.step:
            case (("before" | "after"), Step.RECORD):
                offset = len(fields) if name == "after" else 0
                columns = (replace(each, slot=offset + slots[n]) if n in slots else each for n, each in members)
                return replace(node, children=tuple(columns))
            case "source", Step.RECORD:
                return replace(node, children=tuple(marked(f"source.{n}", each) for n, each in members))
            case "source.txId", Step.NUMBER:
                return Node(Step.XID)
            case "op", Step.SIZED:
                return Node(Step.OP)
            case "remarks", Step.ARRAY:
                return replace(node, children=(Node(Step.REMARK),))
        return node

    return DecodePlan(replace(envelope, children=tuple(map(marked, envelope.names, envelope.children))), tuple(fields))


def flat_decode_plan(schema: str, fields: Sequence[str]) -> DecodePlan:
    """The record's own fields count as `after`. Raises ValueError."""
    row = _root(schema)
    if row.step is not Step.RECORD:
        raise ValueError("it is not a row")
    slots = {name: len(fields) + at for at, name in enumerate(fields)}
    columns = (replace(each, slot=slots.get(name, -1)) for name, each in zip(row.names, row.children, strict=True))
    return DecodePlan(replace(row, children=tuple(columns)), tuple(fields))


def _root(schema: str) -> Node:
    try:
        return _node(json.loads(schema), "", {})
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{error} is not a type") from None


def _node(avro: Any, namespace: str, named: dict[str, Node]) -> Node:
    if isinstance(avro, list):
        return Node(Step.UNION, tuple(_node(branch, namespace, named) for branch in avro))
    if isinstance(avro, str):
        return _PLAIN.get(avro) or named.get(f"{namespace}.{avro}") or named[avro]
    kind = avro["type"]
    if kind == "array":
        return Node(Step.ARRAY, (_node(avro["items"], namespace, named),))
    if kind == "map":
        return Node(Step.MAP, (_node(avro["values"], namespace, named),))
    if kind not in ("record", "enum", "fixed"):
        return _node(kind, namespace, named)
    outer, _, name = avro["name"].rpartition(".")
    namespace = outer or avro.get("namespace", namespace)
    if kind == "record":
        children = tuple(_node(each["type"], namespace, named) for each in avro["fields"])
        node = Node(Step.RECORD, children, names=tuple(each["name"] for each in avro["fields"]))
    else:
        node = Node(Step.FIXED, size=avro["size"]) if kind == "fixed" else _PLAIN[kind]
    named[f"{namespace}.{name}"] = node
    return node
