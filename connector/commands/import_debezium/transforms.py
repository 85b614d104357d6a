"""Reads a chain of transforms into steps. Each step that Walferry has nothing for gets a note of its own."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from connector.commands.import_debezium import routes
from connector.commands.import_debezium.outbox import outbox_of
from connector.commands.import_debezium.properties import Properties
from connector.commands.import_debezium.unwrap import Version, flatten_of
from connector.config import topic_names
from connector.config.table_settings import TopicRoute

STEPS_MAX = 50


class Kind(Enum):
    UNWRAP = auto()
    OUTBOX = auto()
    DECODE_MESSAGES = auto()
    ROUTE = auto()
    LOGICAL_ROUTE = auto()
    CAST = auto()
    REPLACE_FIELDS = auto()
    VALUE_TO_KEY = auto()
    BARE_KEY = auto()
    PARTITION = auto()
    FILTER = auto()


_CONNECT = "org.apache.kafka.connect.transforms."
_DEBEZIUM = "io.debezium.transforms."
_KINDS = {
    f"{_DEBEZIUM}ExtractNewRecordState": Kind.UNWRAP,
    f"{_DEBEZIUM}UnwrapFromEnvelope": Kind.UNWRAP,
    f"{_DEBEZIUM}outbox.EventRouter": Kind.OUTBOX,
    "io.debezium.connector.postgresql.transforms.DecodeLogicalDecodingMessageContent": Kind.DECODE_MESSAGES,
    f"{_CONNECT}RegexRouter": Kind.ROUTE,
    f"{_DEBEZIUM}ByLogicalTableRouter": Kind.LOGICAL_ROUTE,
    f"{_DEBEZIUM}ToLogicalTopicRouter": Kind.LOGICAL_ROUTE,
    f"{_CONNECT}Cast$Value": Kind.CAST,
    f"{_CONNECT}ReplaceField$Value": Kind.REPLACE_FIELDS,
    f"{_CONNECT}ValueToKey": Kind.VALUE_TO_KEY,
    f"{_CONNECT}ExtractField$Key": Kind.BARE_KEY,
    f"{_DEBEZIUM}partitions.PartitionRouting": Kind.PARTITION,
    f"{_CONNECT}Filter": Kind.FILTER,
}
_MAY_HIDE = Kind.OUTBOX, Kind.REPLACE_FIELDS, Kind.FILTER
# Any other transform, such as a user's own, may be there to hide something.
_OTHERS_THAT_HIDE_NOTHING = {
    "Cast",
    "ExtractChangedRecordState",
    "Flatten",
    "InsertField",
    "InsertHeader",
    "SetSchemaMetadata",
    "TimestampConverter",
    "TimestampRouter",
    "TimezoneConverter",
}


class Gate(NamedTuple):
    """A step's predicate."""

    regex: str | None  # of the topic's name. None stands for RecordIsTombstone.
    is_negated: bool


@dataclass
class Step:
    start: str  # of its properties' names
    class_name: str
    kind: Kind
    gate: Gate | None
    options: dict[str, Any] = field(default_factory=dict)
    routes: list[TopicRoute] = field(default_factory=list)

    def refuse(self, properties: Properties, reason: str) -> None:
        refuse = properties.refuse_as_exposing if self.kind in _MAY_HIDE else properties.refuse
        refuse(f"{self.start}type", reason)


def steps(properties: Properties, version: Version | None, *, has_tombstones: bool) -> list[Step]:
    """`has_tombstones` is whether the connector itself makes them."""
    aliases = list(dict.fromkeys(properties.take_list("transforms")))
    starts = tuple(f"transforms.{alias}." for alias in aliases)
    predicates = _predicates(properties)
    for name in properties.names(r"transforms\..*"):
        if not name.startswith(starts):
            properties.take(name)
            properties.remark(name, "Connect ignores a step that `transforms` does not list")
    found: list[Step] = []
    for start in starts:
        class_name = properties.take(f"{start}type").strip()
        if not (kind := _KINDS.get(class_name)) or len(found) == STEPS_MAX:
            _refuse_other(properties, start, class_name)
            continue
        step = Step(start, class_name, kind, None)
        is_negated = properties.take_flag(f"{start}negate")
        if predicate := properties.take(f"{start}predicate").strip():
            if predicate not in predicates:
                step.refuse(
                    properties, "its predicate is neither TopicNameMatches in RE2's syntax nor RecordIsTombstone"
                )
                continue
            step.gate = Gate(predicates[predicate], is_negated)
        _read_options(properties, step, found, version, has_tombstones=has_tombstones)
        properties.remark_on(re.escape(f"{start}replace.null.with.default"), "Walferry always writes a NULL as null")
        properties.remark_on(
            re.escape(start) + ".*", f"{class_name.rpartition('.')[2]} has no such option, and ignores it"
        )
        has_tombstones &= not (kind is Kind.FILTER and step.gate == (None, False))
        found.append(step)
    return found


def _predicates(properties: Properties) -> dict[str, str | None]:
    """Those that Walferry can follow, by their aliases. A step that names any other is refused."""
    found: dict[str, str | None] = {}
    for alias in properties.take_list("predicates"):
        kind = properties.take(f"predicates.{alias}.type").strip().removeprefix(f"{_CONNECT}predicates.")
        regex = properties.take(f"predicates.{alias}.pattern").strip()
        if kind == "RecordIsTombstone":
            found[alias] = None
        elif kind == "TopicNameMatches" and routes.means_the_same(regex):
            found[alias] = regex
    properties.remark_on(r"predicates\..*", "it counts only for the steps that name it")
    return found


def _refuse_other(properties: Properties, start: str, class_name: str) -> None:
    transform = class_name.rpartition(".")[2].partition("$")[0]
    if transform in _OTHERS_THAT_HIDE_NOTHING:
        properties.refuse(f"{start}type", "Walferry has nothing like this step")
    elif transform:
        properties.refuse_as_exposing(
            f"{start}type",
            "Walferry has nothing like this step, and it may hide values. See `exclude`, `mask` and `where`",
        )
    else:
        properties.refuse(f"{start}type", "it is missing")


def _read_options(
    properties: Properties, step: Step, earlier: list[Step], version: Version | None, *, has_tombstones: bool
) -> None:
    start = step.start
    match step.kind:
        case Kind.UNWRAP:
            step.options = flatten_of(properties, start, version, has_tombstones=has_tombstones)
        case Kind.OUTBOX:
            step.options, step.routes = outbox_of(properties, start, version)
        case Kind.DECODE_MESSAGES:
            properties.insist(f"{start}fields.null.include", "false", "Walferry drops the nulls of a message's payload")
        case Kind.ROUTE:
            regex, replacement = (properties.take(start + option) for option in ("regex", "replacement"))
            step.routes = list(filter(None, [routes.route_of(properties, start, regex, replacement)]))
        case Kind.LOGICAL_ROUTE:
            is_flat = any(each.kind is Kind.UNWRAP for each in earlier)
            step.options["names"] = properties.take(f"{start}schema.name.adjustment.mode", default="none").lower()
            step.routes = routes.of_logical_router(properties, start, step.class_name, is_flat=is_flat)
        case Kind.CAST:
            step.options = _pairs(properties, f"{start}spec")
        case Kind.REPLACE_FIELDS:
            step.options["exclude"] = properties.take_names(f"{start}exclude", f"{start}blacklist", may_hide=True)
            step.options["renames"] = _pairs(properties, f"{start}renames")
            if properties.take(f"{start}include", f"{start}whitelist"):
                properties.refuse_as_exposing(f"{start}include", "list the other columns under each table's `exclude`")
        case Kind.VALUE_TO_KEY:
            step.options["fields"] = properties.take_names(f"{start}fields")
        case Kind.BARE_KEY:
            step.options["fields"] = properties.take_names(f"{start}field")
        case Kind.PARTITION:
            step.options["fields"] = properties.take_names(f"{start}partition.payload.fields")
            step.options["count"] = properties.take(f"{start}partition.topic.num").strip()
            properties.insist(f"{start}partition.hash.function", "java", "Walferry has only Java's hash codes")
    if step.gate and step.gate.regex is not None and step.kind is not Kind.OUTBOX:
        condition = {"unless" if step.gate.is_negated else "when": step.gate.regex}
        step.routes = [route.model_copy(update=condition) for route in step.routes]


def _pairs(properties: Properties, name: str) -> dict[str, str]:
    pairs = [[part.strip() for part in entry.split(":")] for entry in properties.take_names(name)]
    if any(len(pair) != 2 for pair in pairs):
        properties.refuse(name, "each of its entries must have a field's name and a colon")
    return {pair[0]: pair[1] for pair in pairs if len(pair) == 2}


def passes(gate: Gate | None, topic: str) -> bool:
    """For a record that is no tombstone."""
    return not gate or (gate.regex is not None and topic_names.matches(gate.regex, topic)) != gate.is_negated
