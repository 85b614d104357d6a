"""What differs between the native format and Debezium's."""

from collections.abc import Sequence
from typing import Protocol

from connector.config import Settings
from connector.events import metadata
from connector.events.envelopes.debezium.format import Debezium
from connector.events.envelopes.debezium.types import Modes
from connector.events.envelopes.native import schema
from connector.events.plan import OptionsByColumn, RecordLayout
from connector.model.tables import RowType


class Format(Protocol):
    shows_constraints: bool  # its schemas have NOT NULL and defaults
    transaction: metadata.Schemas
    message: metadata.Schemas

    def value_layout(self, topic: str, row_type: RowType, column_options: OptionsByColumn) -> RecordLayout: ...
    def first_key_schema(
        self, topic: str, row_type: RowType, key: Sequence[str], column_options: OptionsByColumn
    ) -> str: ...
    def key_layout(self, frozen_schema: str, row_type: RowType, key: Sequence[str]) -> RecordLayout: ...


class Native:
    shows_constraints = False
    transaction = metadata.TRANSACTION
    message = metadata.MESSAGE
    value_layout = staticmethod(schema.value_layout)
    first_key_schema = staticmethod(schema.first_key_schema)
    key_layout = staticmethod(schema.key_layout)


def format_of(settings: Settings) -> Format:
    if settings.format == "native":
        return Native()
    return Debezium(Modes(**settings.debezium.model_dump()), settings.topic_prefix)
