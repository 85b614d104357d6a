"""Makes the encoder for one row type: checks its key and its types against the topic's, and registers its schema.

A schema is registered just before its first row is encoded, so schemas are registered in the stream's order.

If we die here: a schema may be registered that no event has yet, and the next start gets the same id for it.
Shown by tests/system/tables/test_migrations.py.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from connector import ports
from connector.config import Settings
from connector.delivery.journal import Journal
from connector.errors import Incompatible, Undeliverable
from connector.events import column_records
from connector.events.encodings.avro.wire import fingerprint
from connector.events.envelopes.outbox import OutboxLayout
from connector.events.formats import Format
from connector.events.plan import Codec, ColumnOptions, EncodingPlan, Kind, RecordLayout
from connector.events.transcoder import Transcoder
from connector.model.tables import RowType, Table
from connector.state.tables import CaptureState, FieldType
from connector.tables import columns, evolution, keys, schemas
from connector.tables.captures import Capture, Captures
from connector.tables.layouts import Layouts

_OPS = {"insert": "c", "update": "u", "delete": "d"}


@dataclass(frozen=True, slots=True)
class TableEncoder:
    """Encodes the rows of one row type for their topic."""

    destination: str
    transcoder: Transcoder
    capture: Capture
    row_type: RowType
    column_options: Mapping[str, ColumnOptions]
    plan: EncodingPlan
    may_fetch: bool = True  # False for rows from another server, where the table's OID may be another's
    outbox: OutboxLayout | None = None


@dataclass(frozen=True)
class EncoderFactory:
    settings: Settings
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
        numbers: Sequence[set[int]] | None = None,
    ) -> TableEncoder:
        """Raises TableError if such rows do not fit the table's topic. Each column can have its `numbers`."""
        state, entry = capture.state, capture.entry
        layouts = Layouts.of(self.format, entry, state)
        named = row_type, column_options  # for the settings that go by a column's present name
        if table and numbers:
            named = columns.under_present_names(row_type, column_options, table, numbers)
        if outbox := layouts.outbox(self.settings, *named):
            return self._of_outbox(capture, outbox)
        key = capture.key(row_type, table)
        keys.check_shown(state.table, key, column_options)
        evolution.check_shape(state, entry)
        value = layouts.value(row_type, column_options)
        record_key = layouts.record_key(*named)
        partition_by = column_records.partition_fields(named[0], entry.partition_by, named[1])
        record_key_schema_id = 0
        if record_key:
            record_key_schema_id, _ = schemas.key_schema_to_freeze(
                self.settings, self.registry, state.destination, record_key.schema_text
            )
        types = self._next_types(state, row_type, value, column_options)
        key_names = [column.name for column in key]
        key_layout = layouts.key(state.key.schema_text, row_type, key_names) if state.key else None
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
            skipped="".join(_OPS[each] for each in entry.skipped_operations),
            record_key=record_key,
            record_key_schema_id=record_key_schema_id,
            partition_by=partition_by,
            table_header=[] if key_layout or record_key else layouts.table_header,
        )
        return TableEncoder(state.destination, Transcoder(plan), capture, row_type, column_options, plan)

    def _of_outbox(self, capture: Capture, outbox: OutboxLayout) -> TableEncoder:
        """Its rows need no key, and each of its topics has schemas of its own."""
        row_type, column_options = outbox.row_type, outbox.column_options
        no_value = self.format.value_layout(outbox.namespace, replace(row_type, columns=()), {})
        width = len(row_type.columns)
        plan = EncodingPlan("", 1, self.database, row_type.name, width, no_value, 0, None, 0, outbox=outbox.plan())
        own_types = capture.state.own_types | columns.user_defined_types(row_type)
        self.captures.update(capture, written=True, own_types=own_types)
        destination = capture.state.destination
        return TableEncoder(destination, Transcoder(plan), capture, row_type, column_options, plan, outbox=outbox)

    def _next_types(
        self, state: CaptureState, row_type: RowType, value: RecordLayout, column_options: Mapping[str, ColumnOptions]
    ) -> dict[str, FieldType]:
        try:
            return evolution.next_types(state, row_type, value, column_options)
        except Undeliverable:
            subject = schemas.subject(state.destination, "value")
            if not value.encoding.uses_registry or self.registry.would_take(subject, value.schema_text):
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
            schema_id = schemas.register(self.registry, state.destination, "value", value.schema_text)
        except Incompatible:
            raise evolution.refused(state, row_type, value) from None
        if schema_id != state.value_schema_id:
            self.journal.note("schema", state.table, f"Events in {state.topic} now have the schema {schema_id}")
        return schema_id


def _without_second_hash(layout: RecordLayout, column_options: Mapping[str, ColumnOptions]) -> RecordLayout:
    hashed = {name for name, options in column_options.items() if options.is_hashed}
    fields = (replace(field, codec=Codec(Kind.STRING)) if field.column in hashed else field for field in layout.fields)
    return replace(layout, fields=tuple(fields))
