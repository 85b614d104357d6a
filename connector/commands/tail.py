"""Reads change events as any consumer would."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from typing import Any, NamedTuple

from connector.config import Settings
from connector.delivery import resume
from connector.errors import Fatal
from connector.events.encodings import Encoding, SchemaOf
from connector.events.envelopes.debezium.envelope import REMARKS
from connector.events.envelopes.flat import EVENT_HEADER
from connector.events.formats import format_of
from connector.kafka.cluster import open_kafka
from connector.kafka.optional_registry import open_registry
from connector.model.names import TableName
from connector.state.tables import CaptureState
from connector.tables import selection
from connector.tables.layouts import TABLE_HEADER

log = logging.getLogger(__name__)


class Bare(NamedTuple):
    """What a record without an envelope says besides: a flat row, or an outbox event."""

    table: TableName | None  # None for an outbox event
    time_ms: int  # of the Kafka record
    headers: dict[str, Any]


class Event(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: Any
    value: Any  # None for a tombstone
    bare: "Bare | None" = None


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
        by_topic: dict[str, list[CaptureState]] = {}
        for state in states:
            for topic in state.topics:
                by_topic.setdefault(topic, []).append(state)
        names = [kafka.store.names.dead_letters] if dead_letters else list(by_topic)
        if not set(names) & kafka.topics.partition_counts().keys():
            fix = "they need `on_bad_row: dead_letter`." if dead_letters else "start the connector with `walferry run`."
            if any(state.is_outbox for state in states):
                fix = "try again after the outbox's first event, which creates its topic."
            raise Fatal(f"The connector {settings.name} has no topic for such events yet.", fix)
        messages = kafka.reader.follow(names, from_beginning=from_beginning or dead_letters)
        next(messages)
        log.info("Reading %s, until Ctrl-C", names[0] if len(names) == 1 else f"{len(names)} topics")
        for message in messages:
            if message is None:
                yield None
                continue
            place = message.topic() or "", message.partition() or 0, message.offset() or 0
            writers = by_topic.get(place[0], [])
            parts = (encodings.key, message.key()), (encodings.value, message.value())
            try:
                bare = Bare(None, message.timestamp()[1], _headers(message.headers()))
                is_outbox = bool(writers) and writers[0].is_outbox
                key, value = (_of_outbox(*part, schema) if is_outbox else decode(*part) for part in parts)
            except ValueError:
                log.warning("%s, partition %d, offset %d cannot be decoded, so another producer wrote it", *place)
                continue
            if is_outbox or not writers:
                yield Event(*place, key, value, bare if is_outbox else None)
            elif owner := _owner(writers, key, bare.headers):
                yield Event(*place, key, value, bare._replace(table=owner.table) if owner.is_flat else None)


def _headers(headers: Any) -> dict[str, Any]:
    texts = {name: value and value.decode(errors="replace") for name, value in headers or ()}
    return {
        name: json.loads(text) if text and name in (EVENT_HEADER.name, REMARKS) else text
        for name, text in texts.items()
    }


def _owner(states: list[CaptureState], key: Any, headers: dict[str, Any]) -> CaptureState | None:
    """Which of the chosen tables of a topic a record is of. Any of them, if it does not say."""
    if not (field := states[0].key_field):
        return states[0]
    share = key.get(field) if isinstance(key, dict) else headers.get(TABLE_HEADER)
    return next((state for state in states if share in (state.share, None)), None)


def _of_outbox(encoding: Encoding, record: bytes | None, schema_of: SchemaOf) -> Any:
    """A raw key or payload is in no encoding."""
    with suppress(ValueError, Fatal):
        return record and encoding.read(record, schema_of)
    with suppress(ValueError):
        return record and record.decode()
    return record


def _chosen(states: list[CaptureState], table: str | None) -> list[CaptureState]:
    return [state for state in (selection.captured(table, states) if table else states) if state.captured]
