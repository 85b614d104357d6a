"""Reads change events as any consumer would."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing
from functools import cache
from typing import Any, NamedTuple

from connector.config import Settings
from connector.delivery import resume
from connector.errors import Fatal
from connector.events.encodings import Encoding
from connector.events.formats import format_of
from connector.kafka.cluster import open_kafka
from connector.kafka.optional_registry import open_registry
from connector.model.names import TableName
from connector.state.tables import CaptureState
from connector.tables import selection

log = logging.getLogger(__name__)


class FlatRow(NamedTuple):
    """What a record without an envelope says besides."""

    table: TableName
    time_ms: int  # of the Kafka record
    headers: dict[str, Any]


class Event(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: Any
    value: Any  # None for a tombstone
    flat: "FlatRow | None" = None


def events(
    settings: Settings, table: str | None, *, from_beginning: bool, dead_letters: bool
) -> Iterator[Event | None]:
    """Yields None whenever no event is available at the moment."""
    with open_kafka(settings) as kafka, closing(open_registry(settings)) as registry:

        @cache
        def schema(schema_id: int) -> str:
            if not (text := registry.schema(schema_id)):
                raise Fatal(f"The registry has no schema {schema_id}.", "check `schema_registry.url`.")
            return text

        def decode(encoding: Encoding, record: bytes | None) -> Any:
            return encoding.read(record, schema) if record else None

        if checkpoint := kafka.store.checkpoint(to_log_end=False):
            resume.check_format(checkpoint, settings)
        format_ = format_of(settings)
        encodings = format_.own_encodings if dead_letters else format_.encodings
        states = [] if dead_letters else _chosen(list(kafka.store.states(to_log_end=False).values()), table)
        names = [kafka.store.names.dead_letters] if dead_letters else [state.topic for state in states]
        flat_tables = {state.topic: state.table for state in states if state.is_flat}
        if not set(names) & kafka.topics.partition_counts().keys():
            fix = "they need `on_bad_row: dead_letter`." if dead_letters else "start the connector with `walferry run`."
            raise Fatal(f"The connector {settings.name} has no topic for such events yet.", fix)
        messages = kafka.reader.follow(names, from_beginning=from_beginning or dead_letters)
        next(messages)
        log.info("Reading %s, until Ctrl-C", names[0] if len(names) == 1 else f"{len(names)} topics")
        for message in messages:
            if message is None:
                yield None
            else:
                place = message.topic() or "", message.partition() or 0, message.offset() or 0
                try:
                    key, value = decode(encodings.key, message.key()), decode(encodings.value, message.value())
                    flat = None
                    if name := flat_tables.get(place[0]):
                        flat = FlatRow(name, message.timestamp()[1], _headers(message.headers()))
                    event = Event(*place, key, value, flat)
                except ValueError:
                    log.warning("%s, partition %d, offset %d cannot be decoded, so another producer wrote it", *place)
                else:
                    yield event


def _headers(headers: Any) -> dict[str, Any]:
    texts = {name: value and value.decode(errors="replace") for name, value in headers or ()}
    return {name: json.loads(text) if text and name.startswith("walferry.") else text for name, text in texts.items()}


def _chosen(states: list[CaptureState], table: str | None) -> list[CaptureState]:
    return [state for state in (selection.captured(table, states) if table else states) if state.captured]
