"""Flat rows: a row's columns with no envelope around them, as Debezium's ExtractNewRecordState makes them.

The operation and the position go into one header, so that sweeps and `verify` lose nothing.

Shown by tests/system/events/test_flat_rows.py and tests/slow/events/test_debezium_flat.py.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from connector.config.added_fields import DELETED, added_field
from connector.config.table_settings import FlattenSettings
from connector.errors import TableError
from connector.events.encodings.json.encoding import Json
from connector.events.encodings.string import JavaText
from connector.events.envelopes.debezium.casts import cast
from connector.events.envelopes.native.envelope import SOURCE_FIELDS
from connector.events.plan import AddedHeader, Field, FlatRows, RecordLayout
from connector.events.schema import STRING, Schema, optional, required, struct
from connector.events.template import Constant, Fact, Image, Provided
from connector.model.names import TableName

_POSITION = "txId", "ts_us", "epoch", "commit_lsn", "lsn", "ordinal"
_EVENT = {"op": (STRING, Fact.OP)} | {name: SOURCE_FIELDS[name] for name in _POSITION}
EVENT_HEADER = AddedHeader(
    "walferry.event",
    struct("walferry.Event", {name: schema for name, (schema, _) in _EVENT.items()}),
    {name: fact for name, (_, fact) in _EVENT.items()},
    Json(),
)
_HEADER_TEXT = JavaText()  # as Connect's converter for headers writes strings and numbers


def flattened(envelope: RecordLayout, settings: FlattenSettings, table: TableName) -> RecordLayout:
    """Raises TableError if a column has the name of an added field."""
    rewrites = settings.deletes.startswith("rewrite")
    added: dict[str, tuple[Schema, Fact | Constant]] = {DELETED: (optional(STRING), Fact.DELETED)} if rewrites else {}
    added |= _parts(envelope, settings.fields)
    fields = [_reshaped(field, settings, table) for field in envelope.fields]
    taken = set(added)
    for field in fields:
        if field.name in taken:
            raise TableError(
                f'The column "{field.column}" of {table} would be the field {field.name}, which `flatten` gives '
                "to something else.",
                f"in the table's entry, add `columns: {{{json.dumps(field.column)}: {{rename: other_name}}}}`.",
            )
        taken.add(field.name)
    name = (envelope.schema.name or "").removesuffix("Envelope") + "Value"
    columns = {field.name: field.schema for field in fields}
    schema = struct(name, columns | {each: its_schema for each, (its_schema, _) in added.items()})
    headers = [AddedHeader(each, *part, _HEADER_TEXT) for each, part in _parts(envelope, settings.headers).items()]
    encoding = envelope.encoding
    delete_value = None
    # The other converters write a tombstone. Connect's casts and renames pass over a null.
    if settings.deletes.startswith("null-value") and isinstance(encoding, Json):
        row = struct(name, {field.name: field.schema for field in envelope.fields})
        head, tail = encoding.framing(encoding.describe(optional(row)), 0)
        delete_value = head + b"null" + tail
    flat = FlatRows(
        headers=(*headers, EVENT_HEADER),
        sends_deletes=settings.deletes != "drop",
        rewrites_deletes=rewrites,
        delete_value=delete_value,
        tombstones=settings.deletes.endswith("-with-tombstone"),
        tombstone_headers=[(header.name, b"d") for header in headers if header.source is Fact.OP and envelope.debezium],
    )
    template = {"": Image.FLAT} | {each: source for each, (_, source) in added.items()}
    text = encoding.describe(schema)
    return replace(envelope, fields=tuple(fields), schema=schema, schema_text=text, template=template, flat=flat)


def _reshaped(field: Field, settings: FlattenSettings, table: TableName) -> Field:
    if type_ := settings.cast.get(field.name):
        field = cast(field, type_, table)
    return replace(field, name=settings.rename.get(field.name, field.name))


def _parts(envelope: RecordLayout, texts: Sequence[str]) -> dict[str, tuple[Schema, Fact | Constant]]:
    """By the name that each gets."""
    parts = {}
    for text in texts:
        name, path = added_field(text, "debezium" if envelope.debezium else "native")
        assert path
        schema = envelope.schema
        source: Any = envelope.template
        for step in path.split("."):
            schema = schema.fields[step]
            source = (source.template if isinstance(source, Provided) else source)[step]
        # Debezium leaves `snapshot` of a streamed change null, and an added field has no default to replace that.
        parts[name] = optional(required(schema)), Fact.SNAPSHOT_OR_NULL if source is Fact.SNAPSHOT else source
    return parts
