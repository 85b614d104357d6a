"""Reads format version 1, which had one record for a table and its topic, and knew a table by its topic's name.

These functions only translate. So every command reads old state in the same way, and the instance that holds the lock
stores the outcome with its first checkpoint.

Shown by tests/unit/state/test_version1.py and tests/slow/state/test_upgrade.py.
"""

import hashlib

from connector.model.field_types import from_avro
from connector.state.base import Document


def capture_id(topic: str) -> str:
    """It depends only on the topic's name, so that a checkpoint can be translated without the table."""
    return hashlib.sha256(topic.encode()).hexdigest()[:12]


def checkpoint(old: Document) -> Document:
    return old | {"fetched_lsns": {capture_id(topic): lsn for topic, lsn in old.get("fetched_lsns", {}).items()}}


def capture(old: Document) -> Document:
    key = old["key"]
    return old | {
        "id": capture_id(old["topic"]),
        "phase": _phase(old),
        "reason": old.get("absence"),
        "key": key and {"schema_text": key["avro_schema"], "schema_id": key["schema_id"]},
        "key_columns": key["columns"] if key else [],
        "seen": old.get("seen") and _with_neutral_columns(old["seen"]),
        "earlier_columns": [_with_neutral_columns(each) for each in old.get("earlier_columns", ())],
        "types": {
            name: {"declared": each["declared"], "field_schema": from_avro(each["avro"])}
            for name, each in old.get("types", {}).items()
        },
        "jobs": [job | {"ranges": [[job.get("cursor"), None]]} for job in old.get("jobs", ())],
        "written": old.get("value_schema_id") is not None,
        "value_schema_id": old.get("value_schema_id") or None,  # 0 stood for an id that was not known
    }


def _phase(old: Document) -> str:
    if not old["captured"]:
        return "removed"
    if absence := old.get("absence"):
        return "dropped" if absence.endswith(" keeps its rows") else "suspended"
    return "backfilling" if old.get("jobs") else "streaming"


def _with_neutral_columns(seen: Document) -> Document:
    return seen | {"columns": {number: _column(column) for number, column in seen["columns"].items()}}


def _column(old: Document) -> Document:
    """`field` was the field's name, a space, and either `masked` or its Avro type."""
    if not old["field"]:
        return old
    name, _, avro = old["field"].partition(" ")
    if avro == "masked":
        return old | {"field": name, "mask": "hash"}
    return old | {"field": name, "field_schema": from_avro(avro)}
