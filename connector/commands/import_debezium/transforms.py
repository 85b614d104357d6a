"""A chain of transforms becomes settings. Each step that cannot gets a note of its own."""

import re
from typing import Any, NamedTuple

from connector.commands.import_debezium import routes
from connector.commands.import_debezium.properties import Properties
from connector.config.added_fields import FIELD_NAME, added_field
from connector.config.settings import TopicRoute
from connector.config.topic_names import ROUTES_MAX
from connector.config.writing import flow_list
from connector.errors import BadUsage

Version = tuple[int, int]

# Any other transform, such as a user's own, may be there to hide something.
_TRANSFORMS_THAT_HIDE_NOTHING = {
    "ByLogicalTableRouter",
    "ExtractChangedRecordState",
    "ExtractField$Key",
    "ExtractNewRecordState",
    "Flatten",
    "InsertField",
    "InsertHeader",
    "PartitionRouting",
    "RegexRouter",
    "SetSchemaMetadata",
    "TimestampRouter",
    "TimezoneConverter",
    "ToLogicalTopicRouter",
    "ValueToKey",
}
_UNWRAP = "io.debezium.transforms.ExtractNewRecordState"
_ROUTER = "org.apache.kafka.connect.transforms.RegexRouter"
_NEW_OPTION_SINCE = 2, 5
_OLD_OPTIONS_UNTIL = 3, 1
_DELETES = {
    "drop": "drop",
    "tombstone": "null-value",
    "delete-to-tombstone": "tombstone",
    "rewrite": "rewrite",
    "rewrite-with-tombstone": "rewrite-with-tombstone",
}
# By `delete.handling.mode`, and by whether a tombstone follows.
_OLD_DELETES = {
    ("drop", False): "drop",
    ("drop", True): "tombstone",
    ("none", False): "null-value",
    ("none", True): "null-value-with-tombstone",
    ("rewrite", False): "rewrite",
    ("rewrite", True): "rewrite-with-tombstone",
}


class Chain(NamedTuple):
    flatten: dict[str, Any]
    routes: list[TopicRoute]


def version_of(text: str | None) -> Version | None:
    if text is None:
        return None
    if not (parts := re.fullmatch(r"v?([0-9]{1,3})\.([0-9]{1,3})(?:\.[0-9A-Za-z.-]+)?", text.strip())):
        raise BadUsage(f"--debezium-version: {text[:100]!r} is not a version.", "write it as 2.7 or 3.2.1.Final.")
    return int(parts[1]), int(parts[2])


def chain(properties: Properties, version: Version | None, *, has_tombstones: bool) -> Chain:
    """`has_tombstones` is whether the connector itself makes them."""
    aliases = list(dict.fromkeys(properties.take_list("transforms")))
    starts = tuple(f"transforms.{alias}." for alias in aliases)
    for name in properties.names(r"(transforms|predicates)\..*"):
        if not (aliases and name.startswith("predicates.")) and not name.startswith(starts):
            properties.take(name)
            properties.remark(name, "Connect ignores a step that `transforms` does not list")
    found = Chain({}, [])
    for start in starts:
        class_name = properties.take(f"{start}type").strip()
        transform = class_name.rpartition(".")[2]
        is_for_all = not properties.has(f"{start}predicate")
        if class_name == _UNWRAP and is_for_all and not found.flatten:
            found.flatten.update(_flatten(properties, start, version, has_tombstones=has_tombstones))
        elif class_name == _ROUTER and is_for_all and len(found.routes) < ROUTES_MAX - 1:
            found.routes.extend(routes.of_router(properties, start))
        elif class_name == _ROUTER:
            properties.refuse(f"{start}type", "write the topics that this step is for under `topic_routes`")
        elif class_name == _UNWRAP:
            properties.refuse(f"{start}type", "write `flatten` in the entries of the tables that this step is for")
        elif {transform, transform.partition("$")[0]} & _TRANSFORMS_THAT_HIDE_NOTHING:
            properties.refuse(f"{start}type", "Walferry has nothing like this step")
        elif transform:
            properties.refuse_as_exposing(f"{start}type", "it may hide values. See `exclude`, `mask` and `where`")
        else:
            properties.refuse(f"{start}type", "it is missing")
    return found


def _flatten(properties: Properties, start: str, version: Version | None, *, has_tombstones: bool) -> dict[str, Any]:
    flatten: dict[str, Any] = {"deletes": _deletes(properties, start, version, has_tombstones=has_tombstones)}
    for setting in ("fields", "headers"):
        if added := _added(properties, f"{start}add.{setting}"):
            flatten[setting] = flow_list(added)
    if properties.take(name := f"{start}drop.fields.header.name"):
        properties.refuse_as_exposing(name, "it drops fields. See `exclude`")
    for option, reason in (
        ("route.by.field", "Walferry does not choose a topic by a column"),
        ("add.source.fields", "it ended with Debezium 1.1. See `fields` under `flatten`"),
    ):
        if properties.take(start + option):
            properties.refuse(start + option, reason)
    properties.insist(f"{start}operation.header", "false", "it ended with Debezium 1.1. See `headers` under `flatten`")
    properties.take(f"{start}drop.fields.from.key", f"{start}drop.fields.keep.schema.compatible", f"{start}negate")
    properties.remark_on(re.escape(f"{start}replace.null.with.default"), "Walferry always writes a NULL as null")
    properties.remark_on(re.escape(start) + ".*", "ExtractNewRecordState has no such option, and ignores it")
    return flatten


def _deletes(properties: Properties, start: str, version: Version | None, *, has_tombstones: bool) -> str:
    new_name, mode_name, drop_name = (
        start + option for option in ("delete.tombstone.handling.mode", "delete.handling.mode", "drop.tombstones")
    )
    has_old_options = properties.has(mode_name) or properties.has(drop_name)
    if version and version < _NEW_OPTION_SINCE:
        properties.remark_on(re.escape(new_name), "Debezium ignores it before 2.5")
    new = properties.take(new_name).strip().lower()
    if not (new or version):
        since = "3.1 or older, since it has the old options" if has_old_options else "3.2 or newer"
        properties.assume(f"{start}type", f"Debezium is taken to be {since}. If it is not, give --debezium-version")
    if new or not (version <= _OLD_OPTIONS_UNTIL if version else has_old_options):
        why = "Debezium ignores it beside `delete.tombstone.handling.mode`, and from 3.2 on"
        properties.remark_on(f"{re.escape(mode_name)}|{re.escape(drop_name)}", why)
        if (new := new or "tombstone") not in _DELETES:
            properties.refuse(new_name, f"it is none of {', '.join(_DELETES)}")
        return _DELETES.get(new, "tombstone")
    mode = properties.take(mode_name, default="drop").strip().lower()
    keeps_tombstones = properties.take(drop_name).strip().lower() == "false" and has_tombstones
    if (mode, keeps_tombstones) not in _OLD_DELETES:
        properties.refuse(mode_name, "it is none of drop, none, rewrite")
    return _OLD_DELETES.get((mode, keeps_tombstones), "tombstone")


def _added(properties: Properties, name: str) -> list[str]:
    """Debezium puts its prefix before a name that is given too."""
    prefix = properties.take_even_if_empty(f"{name}.prefix", default="__")
    added: dict[str, str] = {}
    for text in properties.take_list(name):
        its_name, path = added_field(text, "debezium", prefix="")
        whole = prefix + its_name
        if not path:
            properties.refuse(name, "one of its entries is not a part of the envelope")
        elif whole in added or whole == "__deleted" or not (name.endswith("headers") or FIELD_NAME.fullmatch(whole)):
            properties.refuse(name, "one of its entries would get a name that is taken, or is not plain")
        else:
            asked = text.partition(":")[0].strip()
            added[whole] = asked if added_field(asked, "debezium").name == whole else f"{asked}:{whole}"
    return list(added.values())
