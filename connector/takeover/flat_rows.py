"""Whether the flat rows at the end of a topic are like those that Walferry would write there.

Debezium's config alone does not show that: its versions differ in what ExtractNewRecordState does with a delete.

Shown by tests/unit/takeover/test_flat_rows.py.
"""

from collections.abc import Sequence
from typing import Any

from connector.config.added_fields import DELETED
from connector.errors import Fatal
from connector.events.encodings import SchemaOf
from connector.events.plan import RecordLayout
from connector.model.records import FetchedRecords

_ENVELOPE = {"source", "ts_ms"}


def check(topic: str, ends: Sequence[FetchedRecords], layout: RecordLayout, schema_of: SchemaOf) -> None:
    assert layout.flat
    flat = layout.flat
    has_tombstones = flat.tombstones or (flat.sends_deletes and not (flat.rewrites_deletes or flat.delete_value))
    for end in ends:
        rows = [_row(topic, value, layout, schema_of) for value in end.values if value is not None]
        if None in end.values and not has_tombstones:
            raise _other_deletes(topic, "tombstones")
        if None in rows and not flat.delete_value:
            raise _other_deletes(topic, "deletes whose value is JSON's null")
        if not (last := next((row for row in reversed(rows) if row is not None), None)):
            continue
        if last.keys() - layout.schema.fields.keys() >= _ENVELOPE:
            raise Fatal(
                f"{topic} has envelopes, and no flat rows.", "remove `flatten`, or give the table a new `topic`."
            )
        if (DELETED in last) != flat.rewrites_deletes:
            raise _other_deletes(topic, f"rows {'with' if DELETED in last else 'without'} {DELETED}")


def _row(topic: str, value: bytes, layout: RecordLayout, schema_of: SchemaOf) -> dict[str, Any] | None:
    encoding = layout.encoding
    try:
        row = encoding.read_row(value, schema_of)
        if row is not None and list(row) == ["schema", "payload"] != list(layout.schema.fields):
            raise ValueError("it has a schema")
    except ValueError:
        registry = " and `schema_registry.url`" if encoding.uses_registry else ""
        raise Fatal(
            f"The records in {topic} are not rows in the encoding {encoding.name}.", f"check `encoding`{registry}."
        ) from None
    return row


def _other_deletes(topic: str, what: str) -> Fatal:
    return Fatal(
        f"{topic} has {what}, unlike what `deletes` under `flatten` would give.",
        "set `deletes` as the topic has them, or import again with `--debezium-version`. It can be changed afterwards.",
    )
