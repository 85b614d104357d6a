"""Follows a table's records through the steps of a chain, and gives the settings of an entry that writes the same."""

import re
from copy import deepcopy
from typing import Any

from connector.commands.import_debezium import routes
from connector.commands.import_debezium.properties import Properties
from connector.commands.import_debezium.transforms import Kind, Step, passes
from connector.config.added_fields import DELETED, added_field
from connector.config.table_settings import TopicRoute
from connector.config.topic_names import default_topic, routed
from connector.model.names import TableName

Entry = dict[str, Any]

_ENVELOPE = {"before", "after", "source", "transaction", "op", "ts_ms", "ts_us", "ts_ns"}
_ROUTERS = Kind.ROUTE, Kind.LOGICAL_ROUTE
_WITHOUT_TOMBSTONES = {"rewrite": "rewrite", "rewrite-with-tombstone": "rewrite"}  # all others become `drop`


class _Refused(Exception):
    """The step cannot be honoured for this table. The message says why."""


class Chain:
    def __init__(self, properties: Properties, steps: list[Step], prefix: str) -> None:
        self._properties = properties
        self._prefix = prefix
        self.steps = [step for step in steps if self._fits_its_place(step, steps[: steps.index(step)])]
        for step in self.steps:
            if step.kind is Kind.OUTBOX:  # its route is for its events alone
                for suffix in ("transaction", "message"):
                    step.routes = [routes.sparing(route, f"{prefix}.{suffix}") for route in step.routes]
        self.routes: list[TopicRoute] = [routes.joining(route) for step in self.steps for route in step.routes]
        self.entries: list[Entry] = []  # the distinct ones that it has given
        self.has_key_schemas = True  # set once the converters are known, and so is the next
        self.has_raw_values = False
        if "${" in prefix and (self.routes or self.gates):
            properties.assume(
                "transforms", "its expressions are taken to fit the prefix. `walferry check` shows the topics"
            )

    @property
    def gates(self) -> list[str]:
        """The expressions that choose tables for a step."""
        gates = (
            step.gate.regex for step in self.steps if step.gate and step.kind not in (*_ROUTERS, Kind.DECODE_MESSAGES)
        )
        return list(dict.fromkeys(filter(None, gates)))

    @property
    def drops_tombstones(self) -> bool:
        return any(step.kind is Kind.FILTER and step.gate == (None, False) for step in self.steps)

    def of_table(self, table: TableName) -> Entry | None:
        """None if its records are dropped."""
        return self.of_topic(default_topic(self._prefix, table))

    def of_topic(self, topic: str) -> Entry | None:
        chosen: list[Step] = []
        for step in self.steps:
            follows_outbox = any(each.kind is Kind.OUTBOX for each in chosen)  # so only each row knows the topic
            if step.kind in _ROUTERS:
                if routed(topic, step.routes) != topic:
                    chosen.append(step)
                topic = routed(topic, step.routes)
            elif follows_outbox or passes(step.gate, topic) or (step.gate and step.gate.regex is None):
                chosen.append(step)
        return self._entry(chosen)

    def of_pattern(self, matching: str | None) -> Entry | None:
        """For the tables that match that one of `gates`, and no other."""
        chosen = []
        is_routed = False
        for step in self.steps:
            regex = step.gate and step.gate.regex
            if regex and is_routed and step.kind not in _ROUTERS:
                step.refuse(self._properties, "its predicate follows a route, so list the tables by their names")
            elif step.kind in _ROUTERS or not (step.gate and regex) or (regex == matching) != step.gate.is_negated:
                chosen.append(step)
            is_routed |= step.kind in _ROUTERS
        return self._entry(chosen)

    def of_messages(self) -> Entry | None:
        """The outbox that messages become, if they do."""
        topic = f"{self._prefix}.message"
        steps = [step for step in self.steps if passes(step.gate, topic)]
        decoding = next((step for step in steps if step.kind is Kind.DECODE_MESSAGES), None)
        following = steps[steps.index(decoding) + 1 :] if decoding else []
        if following and following[0].kind is Kind.OUTBOX:
            return self._outbox(following[0])
        if decoding:
            decoding.refuse(self._properties, "Walferry decodes messages only for an EventRouter that comes next")
        return None

    def _fits_its_place(self, step: Step, earlier: list[Step]) -> bool:
        has_routed = any(each.routes for each in earlier)
        reason = None
        if step.kind is Kind.OUTBOX and has_routed:
            reason = "a route comes before it, and `topic_routes` would rename the outbox's topics too"
        elif step.kind is Kind.OUTBOX and step.routes and step.gate:
            reason = "with a predicate, its `route.topic.regex` would rename the other tables' topics too"
        elif (
            step.kind is Kind.LOGICAL_ROUTE and has_routed and any(r.shared and r.shared.key_field for r in step.routes)
        ):
            reason = "it follows another route, so its key field would have that route's name"
        elif step.gate and step.gate.regex is None:
            spares_tombstones = step.gate.is_negated and step.kind in (Kind.CAST, Kind.REPLACE_FIELDS, Kind.OUTBOX)
            if not (spares_tombstones or (step.kind is Kind.FILTER and not step.gate.is_negated)):
                reason = "Walferry treats a tombstone as it does its delete"
        if reason:
            step.refuse(self._properties, reason)
        return not reason

    def _entry(self, steps: list[Step]) -> Entry | None:
        shaping = _Shaping()
        for step in steps:
            drops_all = step.kind is Kind.FILTER and not (step.gate and step.gate.regex is None)
            if drops_all and "outbox" not in shaping.entry:
                return None
            if step.kind is Kind.UNWRAP and "outbox" in shaping.entry:
                self._properties.assume(
                    f"{step.start}type", "it may drop an outbox event without a payload. Walferry sends that too"
                )
            try:
                if step.kind is Kind.OUTBOX and not shaping.is_extracted:
                    shaping.set_outbox(self._outbox(step))
                else:
                    shaping.apply(step)
            except _Refused as refusal:
                step.refuse(self._properties, str(refusal))
        entry = shaping.entry
        if "record_key" in entry and not entry.get("bare_key") and self.has_key_schemas:
            step = next(step for step in steps if step.kind is Kind.VALUE_TO_KEY)
            step.refuse(self._properties, "its key's schema has no name, and that of `record_key` has one")
        elif "record_key" in entry:
            self._properties.assume(
                "transforms", "`record_key` makes a log. If that is the primary key, remove it to have `verify`"
            )
        if entry not in self.entries:
            self.entries.append(entry)
        return entry

    def _outbox(self, step: Step) -> Entry:
        return step.options | ({"payload_format": "raw"} if self.has_raw_values else {})


class _Shaping:
    """One table's records, part of the way through the chain."""

    def __init__(self) -> None:
        self.entry: Entry = {}
        self._has_key_field = False

    @property
    def is_extracted(self) -> bool:
        """Whether the value is no envelope any more."""
        return "flatten" in self.entry or "outbox" in self.entry

    def set_outbox(self, outbox: Entry) -> None:
        if self.entry:
            raise _Refused("an earlier step has changed the records that it reads")
        self.entry["outbox"] = outbox

    def apply(self, step: Step) -> None:
        if step.kind in (Kind.ROUTE, Kind.DECODE_MESSAGES) or (
            step.kind in (Kind.UNWRAP, Kind.OUTBOX) and self.is_extracted
        ):
            return
        if "outbox" in self.entry:
            if (
                step.kind is not Kind.FILTER
                or step.gate != (None, False)
                or "empty_as_tombstone" in self.entry["outbox"]
            ):
                raise _Refused("Walferry does not change an outbox's events")
            return
        match step.kind:
            case Kind.UNWRAP:
                self.entry["flatten"] = deepcopy(step.options)
            case Kind.FILTER if "flatten" in self.entry:
                flatten = self.entry["flatten"]
                flatten["deletes"] = _WITHOUT_TOMBSTONES.get(flatten["deletes"], "drop")
            case Kind.LOGICAL_ROUTE:
                if self.entry.keys() & {"bare_key", "record_key"}:
                    raise _Refused("an earlier step has changed the key")
                self._has_key_field |= any(route.shared and route.shared.key_field for route in step.routes)
            case Kind.CAST:
                self._cast(step.options)
            case Kind.REPLACE_FIELDS:
                self._replace(step.options["exclude"], step.options["renames"])
            case Kind.VALUE_TO_KEY | Kind.BARE_KEY if self._has_key_field or not step.options["fields"]:
                raise _Refused("it names no field, or would drop the one that says which table a key is of")
            case Kind.VALUE_TO_KEY:
                self._value_to_key(step.options["fields"])
            case Kind.BARE_KEY:
                self._bare_key(step.options["fields"][0])
            case Kind.PARTITION:
                self._partition(step.options["fields"], step.options["count"])

    def _flatten(self, names: list[str]) -> Entry | None:
        """None if the value is an envelope, which has no such fields."""
        if "flatten" not in self.entry and _ENVELOPE.intersection(names):
            raise _Refused("Walferry does not change the envelope")
        return self.entry.get("flatten")

    def _column(self, name: str) -> str | None:
        """The column that has that field by now. None if the field was renamed to another."""
        renames = self.entry["flatten"].get("rename", {})
        return next((old for old, new in renames.items() if new == name), None if name in renames else name)

    def _added(self, name: str) -> int | None:
        """The place in `fields` of the entry that gives that field."""
        if name == DELETED and self.entry["flatten"]["deletes"].startswith("rewrite"):
            raise _Refused(f"Walferry does not change {DELETED}")
        names = [added_field(text, "debezium").name for text in self.entry["flatten"].get("fields", ())]
        return names.index(name) if name in names else None

    def _cast(self, types: dict[str, str]) -> None:
        if (flatten := self._flatten(list(types))) is None:
            return
        for name, type_ in types.items():
            column = self._column(name)
            if self._added(name) is not None or column in flatten.get("cast", ()):
                raise _Refused("Walferry casts only columns, and each once")
            if column:
                flatten.setdefault("cast", {})[column] = type_.lower()

    def _replace(self, excluded: list[str], renames: dict[str, str]) -> None:
        if (flatten := self._flatten([*excluded, *renames])) is None:
            return
        for name in excluded:
            if (at := self._added(name)) is not None:
                del flatten["fields"][at]
            elif (column := self._column(name)) in (*self.entry.get("record_key", ()), *self.entry.get("key", ())):
                raise _Refused("a column that is left out cannot be in a key")
            elif column:
                self.entry.setdefault("exclude", []).append(column)
        changes = [(self._added(old), self._column(old), new) for old, new in renames.items() if old not in excluded]
        for at, column, new in changes:
            if at is not None:
                flatten["fields"][at] = f"{flatten['fields'][at].partition(':')[0]}:{new}"
            elif column:
                flatten.setdefault("rename", {})[column] = new

    def _value_to_key(self, names: list[str]) -> None:
        flatten = self.entry.get("flatten")
        changed = {*flatten.get("cast", ()), *flatten.get("rename", {}).values()} if flatten else set()
        if not flatten or any(name in changed or self._added(name) is not None for name in names):
            raise _Refused("`record_key` takes only a flat row's columns, as they are")
        self.entry.pop("bare_key", None)
        self.entry["record_key"] = names

    def _bare_key(self, name: str) -> None:
        if self.entry.get("bare_key") or name not in self.entry.get("record_key", [name]):
            raise _Refused("the key has no such field")
        self.entry["record_key" if "record_key" in self.entry else "key"] = [name]
        self.entry["bare_key"] = True

    def _partition(self, paths: list[str], count: str) -> None:
        if self.is_extracted:  # it passes over any other value than an envelope
            return
        if not (paths and all(re.fullmatch(r"change\.[^.]+", path) for path in paths) and count.isdecimal()):
            raise _Refused("`partition_by` takes only columns, written as `change.column`, and a count of partitions")
        self.entry |= {"partition_by": [path.partition(".")[2] for path in paths], "partitions": int(count[:10])}
