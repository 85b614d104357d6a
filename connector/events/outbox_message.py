"""Reads an outbox event from a message of pg_logical_emit_message: a JSON object, whose members stand for columns.

In Debezium's format it gives what DecodeLogicalDecodingMessageContent and EventRouter do together.

Shown by tests/system/events/test_outbox.py and tests/slow/events/test_debezium_outbox.py.
"""

import json
from typing import NamedTuple

from connector.config import Settings
from connector.errors import BadEvent
from connector.events.encodings import Encoding, Notation
from connector.events.encodings.json.text import EMBEDDED_DEPTH_MAX, is_valid, members
from connector.events.encodings.string import JavaText
from connector.events.envelopes.outbox import RAW
from connector.events.expanded_json import check_empty_arrays, expanded, schema_of
from connector.events.formats import format_of
from connector.events.outbox_values import is_blank
from connector.events.schema import STRING, optional
from connector.model.records import Headers


class OutboxEvent(NamedTuple):
    route: bytes
    key: bytes | None
    value: bytes | None
    headers: Headers


class OutboxMessageReader:
    def __init__(self, settings: Settings) -> None:
        assert settings.outbox_messages
        self._names = settings.outbox_messages
        payload_format = settings.payload_format(self._names)
        self._expands = payload_format.startswith("expanded")
        self._keeps_nulls = payload_format == "expanded-with-nulls"
        encodings, is_native = format_of(settings).encodings, settings.format == "native"
        self._key_encoding = RAW if is_native else encodings.key
        self._header_encoding = RAW if is_native else JavaText()
        self._value_encoding = RAW if payload_format == "raw" else encodings.value

    def event(self, content: bytes) -> OutboxEvent:
        """Raises BadEvent."""
        try:
            text = content.decode()
            if not is_valid(text, EMBEDDED_DEPTH_MAX):
                raise BadEvent("It is not valid JSON, or is nested too deeply.")
            return self._event({json.loads(name): value for name, value in members(text)})
        except ValueError:
            raise BadEvent(
                "It is not a JSON object in UTF-8, or has a member that Connect has no schema for."
            ) from None

    def _event(self, texts: dict[str, str]) -> OutboxEvent:
        names = self._names
        if missing := [name for name in (names.route_by, names.id, names.key, names.payload) if name not in texts]:
            raise BadEvent(f'It has no member "{missing[0]}".', "correct the names under `outbox_messages`")
        payload = texts[names.payload]
        is_empty = payload == "null" or (payload.startswith('"') and is_blank(json.loads(payload).encode()))
        value = None
        if not (is_empty and names.empty_as_tombstone):
            value = self._written(self._value_encoding, names.payload, payload, expands=self._expands)
        return OutboxEvent(
            self._written(RAW, names.route_by, texts[names.route_by]) or b"",
            self._written(self._key_encoding, names.key, texts[names.key]),
            value,
            [
                (name, self._written(self._header_encoding, member, texts.get(member, "null")))
                for member, name in names.named_headers
            ],
        )

    def _written(self, encoding: Encoding, name: str, text: str, *, expands: bool = False) -> bytes | None:
        if text == "null" and encoding.notation is not Notation.CONNECT_JSON:
            return None
        if encoding is RAW:
            return str(json.loads(text) if text.startswith('"') else text).encode()
        datum = json.loads(text)
        schema = schema_of(datum, name, keeps_nulls=False) or optional(STRING)
        check_empty_arrays(schema, datum)
        if expands and isinstance(datum, str):
            schema, datum = expanded(datum, name, keeps_nulls=self._keeps_nulls) or (schema, datum)
        head, tail = encoding.framing(encoding.describe(schema), 0)
        return head + encoding.encoder(schema)(datum) + tail
