"""ExtractNewRecordState becomes `flatten`."""

import re
from typing import Any

from connector.commands.import_debezium.properties import Properties
from connector.config.added_fields import added_field
from connector.config.section import FIELD_NAME
from connector.errors import BadUsage

Version = tuple[int, int]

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


def version_of(text: str | None) -> Version | None:
    if text is None:
        return None
    if not (parts := re.fullmatch(r"v?([0-9]{1,3})\.([0-9]{1,3})(?:\.[0-9A-Za-z.-]+)?", text.strip())):
        raise BadUsage(f"--debezium-version: {text[:100]!r} is not a version.", "write it as 2.7 or 3.2.1.Final.")
    return int(parts[1]), int(parts[2])


def flatten_of(properties: Properties, start: str, version: Version | None, *, has_tombstones: bool) -> dict[str, Any]:
    flatten: dict[str, Any] = {"deletes": _deletes(properties, start, version, has_tombstones=has_tombstones)}
    for setting in ("fields", "headers"):
        if added := _added(properties, f"{start}add.{setting}"):
            flatten[setting] = added
    if properties.take(name := f"{start}drop.fields.header.name"):
        properties.refuse_as_exposing(name, "it drops fields. See `exclude`")
    for option, reason in (
        ("route.by.field", "Walferry does not choose a topic by a column"),
        ("add.source.fields", "it ended with Debezium 1.1. See `fields` under `flatten`"),
    ):
        if properties.take(start + option):
            properties.refuse(start + option, reason)
    properties.insist(f"{start}operation.header", "false", "it ended with Debezium 1.1. See `headers` under `flatten`")
    properties.take(f"{start}drop.fields.from.key", f"{start}drop.fields.keep.schema.compatible")
    properties.remark_on(re.escape(f"{start}replace.null.with.default"), "Walferry always writes a NULL as null")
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
        elif (
            whole in added or whole == "__deleted" or not (name.endswith("headers") or re.fullmatch(FIELD_NAME, whole))
        ):
            properties.refuse(name, "one of its entries would get a name that is taken, or is not plain")
        else:
            asked = text.partition(":")[0].strip()
            added[whole] = asked if added_field(asked, "debezium").name == whole else f"{asked}:{whole}"
    return list(added.values())
