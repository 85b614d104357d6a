"""The layouts of a table's records, as its entry and its destination shape them. Each raises TableError."""

from collections.abc import Sequence
from typing import NamedTuple

from connector.config import Settings, TableSettings
from connector.events import column_records
from connector.events.envelopes.flat import flattened
from connector.events.envelopes.outbox import OutboxLayout
from connector.events.formats import Format
from connector.events.plan import PLAIN, OptionsByColumn, RecordLayout, Shape
from connector.model.records import Headers
from connector.model.tables import RowType
from connector.state.tables import CaptureState
from connector.tables.destinations import Destination

TABLE_HEADER = "walferry.table"


class Layouts(NamedTuple):
    format: Format
    entry: TableSettings
    to: Destination

    @classmethod
    def of(cls, format_: Format, entry: TableSettings, state: CaptureState) -> "Layouts":
        """Its schemas keep the names that they had first."""
        namespace = state.unrouted
        to = Destination(state.topic, state.share, state.key_field, key_namespace=namespace, value_namespace=namespace)
        return cls(format_, entry, to)

    def value(self, row_type: RowType, column_options: OptionsByColumn) -> RecordLayout:
        layout = self.format.value_layout(self.to.value_namespace or self.to.topic, row_type, column_options)
        return flattened(layout, self.entry.flatten, row_type.name) if self.entry.flatten else layout

    def first_key_schema(self, row_type: RowType, key: Sequence[str], column_options: OptionsByColumn) -> str:
        return self.format.first_key_schema(self._key_namespace, row_type, key, column_options, self._row_key_shape)

    def key(self, frozen_schema: str, row_type: RowType, key: Sequence[str]) -> RecordLayout:
        return self.format.key_layout(frozen_schema, row_type, key, self._row_key_shape)

    def record_key(self, row_type: RowType, column_options: OptionsByColumn) -> RecordLayout | None:
        if not (names := self.entry.record_key):
            return None
        return column_records.record_key(self.format, self._key_namespace, row_type, names, column_options, self._shape)

    def outbox(self, settings: Settings, row_type: RowType, column_options: OptionsByColumn) -> OutboxLayout | None:
        if not (outbox := self.entry.outbox):
            return None
        namespace = self.to.value_namespace or ""
        return OutboxLayout(self.format, outbox, settings.payload_format(outbox), namespace, row_type, column_options)

    @property
    def table_header(self) -> Headers:
        """For records without a key."""
        return [(TABLE_HEADER, self.to.share.encode())] if self.to.key_field and self.to.share else []

    @property
    def _key_namespace(self) -> str:
        return "walferry" if self.entry.outbox else self.to.key_namespace or self.to.topic

    @property
    def _shape(self) -> Shape:
        to = self.to
        return Shape(self.entry.bare_key, {to.key_field: to.share} if to.key_field and to.share else {})

    @property
    def _row_key_shape(self) -> Shape:
        return PLAIN if self.entry.record_key else self._shape
