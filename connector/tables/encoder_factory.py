"""Makes the encoder for one row type: checks its key and its types against the topic's, and registers its schema.

A schema is registered just before its first row is encoded, so schemas are registered in the stream's order.

If we die here: a schema may be registered that no event has yet, and the next start gets the same id for it.
Shown by tests/system/tables/test_migrations.py.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from connector import ports
from connector.delivery.journal import Journal
from connector.errors import Incompatible, Undeliverable
from connector.events.encodings.avro.wire import fingerprint
from connector.events.envelopes.flat import flattened
from connector.events.formats import Format
from connector.events.plan import Codec, ColumnOptions, EncodingPlan, Kind, RecordLayout
from connector.events.transcoder import Transcoder
from connector.model.tables import RowType, Table
from connector.state.tables import CaptureState, FieldType
from connector.tables import columns, evolution, keys
from connector.tables.captures import Capture, Captures


@dataclass(frozen=True, slots=True)
class TableEncoder:
    """Encodes the rows of one row type for their topic."""

    topic: str
    transcoder: Transcoder
    capture: Capture
    row_type: RowType
    column_options: Mapping[str, ColumnOptions]
    plan: EncodingPlan
    may_fetch: bool = True  # False for rows from another server, where the table's OID may be another's


@dataclass(frozen=True)
class EncoderFactory:
    captures: Captures
    format: Format
    database: str
    registry: ports.SchemaRegistry
    journal: Journal

    def encoder(
        self,
        capture: Capture,
        row_type: RowType,
        table: Table | None,
        column_options: Mapping[str, ColumnOptions],
        *,
        doubts_old_nulls: bool = False,
    ) -> TableEncoder:
        """Raises TableError if such rows do not fit the table's topic."""
        state = capture.state
        key = capture.key(row_type, table)
        keys.check_shown(state.table, key, column_options)
        value = self.format.value_layout(state.unrouted or state.topic, row_type, column_options)
        evolution.check_flatness(state, capture.entry)
        if capture.entry.flatten:
            value = flattened(value, capture.entry.flatten, row_type.name)
        types = self._next_types(state, row_type, value, column_options)
        key_names = [column.name for column in key]
        key_layout = self.format.key_layout(state.key.schema_text, row_type, key_names) if state.key else None
        changes: dict[str, Any] = {"own_types": state.own_types | columns.user_defined_types(row_type)}
        if value.encoding.uses_registry:
            changes |= self._registered(state, row_type, value)
        if row_type.oid == state.oid:
            changes["key_columns"] = key
        self.captures.update(capture, types=types, written=True, **changes)
        plan = EncodingPlan(
            topic=state.topic,
            partitions=state.partitions,
            database=self.database,
            table=row_type.name,
            width=len(row_type.columns),
            value=_without_second_hash(value, column_options),
            value_schema_id=capture.state.value_schema_id or 0,
            key=key_layout,
            key_schema_id=state.key.schema_id if state.key else 0,
            doubts_old_nulls=doubts_old_nulls,
        )
        return TableEncoder(state.topic, Transcoder(plan), capture, row_type, column_options, plan)

    def _next_types(
        self, state: CaptureState, row_type: RowType, value: RecordLayout, column_options: Mapping[str, ColumnOptions]
    ) -> dict[str, FieldType]:
        try:
            return evolution.next_types(state, row_type, value, column_options)
        except Undeliverable:
            if not value.encoding.uses_registry or self.registry.would_take(f"{state.topic}-value", value.schema_text):
                raise
            raise evolution.refused(state, row_type, value) from None  # `accept_type` would be no way on

    def _registered(self, state: CaptureState, row_type: RowType, value: RecordLayout) -> dict[str, Any]:
        """The state's fields once the schema has an id."""
        schema_hash = hashlib.sha256(value.schema_text.encode()).hexdigest()[:16]
        schema_id = state.value_schema_id
        if schema_id is None or schema_hash != state.value_schema_hash:
            schema_id = self._register(state, row_type, value)
        known = state.value_schemas
        if schema_id not in known:
            known = known | {schema_id: fingerprint(value.schema_text)}
        return {"value_schema_id": schema_id, "value_schema_hash": schema_hash, "value_schemas": known}

    def _register(self, state: CaptureState, row_type: RowType, value: RecordLayout) -> int:
        try:
            schema_id = self.registry.register(f"{state.topic}-value", value.schema_text)
        except Incompatible:
            raise evolution.refused(state, row_type, value) from None
        if schema_id != state.value_schema_id:
            self.journal.note("schema", state.table, f"Events in {state.topic} now have the schema {schema_id}")
        return schema_id


def _without_second_hash(layout: RecordLayout, column_options: Mapping[str, ColumnOptions]) -> RecordLayout:
    hashed = {name for name, options in column_options.items() if options.is_hashed}
    fields = (replace(field, codec=Codec(Kind.STRING)) if field.column in hashed else field for field in layout.fields)
    return replace(layout, fields=tuple(fields))
