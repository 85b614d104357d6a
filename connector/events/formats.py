"""What differs between the native format and Debezium's, and which encodings the config chooses."""

from collections.abc import Sequence
from typing import Protocol

from connector.config import Settings
from connector.config.settings import EncodingName
from connector.events import metadata
from connector.events.encodings import Encoding, Encodings
from connector.events.encodings.avro.encoding import CONNECT_AVRO, NATIVE_AVRO
from connector.events.encodings.json.encoding import Json
from connector.events.encodings.string import JavaText
from connector.events.envelopes.debezium.format import Debezium
from connector.events.envelopes.debezium.types import Modes
from connector.events.envelopes.native.format import Native
from connector.events.plan import PLAIN, Field, OptionsByColumn, RecordLayout, Shape
from connector.model.tables import RowType


class Format(Protocol):
    shows_constraints: bool  # its schemas have NOT NULL and defaults
    encodings: Encodings
    own_encodings: Encodings  # of sequences and dead letters, which are the same in each format
    transaction: metadata.Schemas
    message: metadata.Schemas
    heartbeat: metadata.Schemas

    def value_layout(self, topic: str, row_type: RowType, column_options: OptionsByColumn) -> RecordLayout: ...
    def fields(self, encoding: Encoding, row_type: RowType, column_options: OptionsByColumn) -> list[Field]: ...
    def namespace(self, topic: str) -> str: ...
    def first_key_schema(
        self, topic: str, row_type: RowType, key: Sequence[str], column_options: OptionsByColumn, shape: Shape = PLAIN
    ) -> str: ...
    def key_layout(
        self, frozen_schema: str, row_type: RowType, key: Sequence[str], shape: Shape = PLAIN
    ) -> RecordLayout: ...


def format_of(settings: Settings) -> Format:
    key, value = settings.encoding.key, settings.encoding.value
    if settings.format == "native":
        return Native(Encodings(_native(key), _native(value)))
    debezium = settings.debezium
    encodings = Encodings(_connect(key, debezium.key_decimals), _connect(value, debezium.value_decimals))
    modes = Modes(**debezium.model_dump(include=set(Modes._fields)))
    return Debezium(modes, settings.topic_prefix, encodings, Encodings(_native(key), _native(value)))


def _native(name: EncodingName) -> Encoding:
    return NATIVE_AVRO if name == "avro" else Json(carries_schema=name == "json-with-schema")


def _connect(name: EncodingName, decimals: str) -> Encoding:
    if name in ("avro", "string"):
        return CONNECT_AVRO if name == "avro" else JavaText()
    return Json(
        like_connect=True, carries_schema=name == "json-with-schema", decimals_are_numbers=decimals == "numeric"
    )
