"""Whether Kafka still holds a topic's events, and the registry the schemas that they are read with.

Shown by tests/system/tables/test_lost_topics.py.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from connector.errors import Fatal, TableError, Transient
from connector.events.encodings.avro.wire import fingerprint
from connector.model.records import TopicLog
from connector.ports import RecordReader, SchemaRegistry, Topics
from connector.state.journal import JournalEvent
from connector.state.tables import CaptureState
from connector.tables.schemas import register_key_schema

SAMPLE_TOPICS = 20


class Loss(NamedTuple):
    event: JournalEvent
    message: str


class LostSchemas(NamedTuple):
    state: CaptureState
    key: bool
    values: list[int]

    def __str__(self) -> str:
        key_ids = [self.state.key.schema_id] if self.key and self.state.key else []
        ids = [*key_ids, *self.values]
        return f"The registry has lost schemas that events in {self.state.topic} need (ids {', '.join(map(str, ids))})"


def of_topics(
    states: Collection[CaptureState], logs: Mapping[str, TopicLog], topics: Topics, *, are_committed: bool = True
) -> dict[str, Loss]:
    """The topics that were deleted or purged, by destination. `logs` has no entry for a topic that does not exist.

    Without an id, a topic that was made again shows only by being empty, though a committed state says otherwise.
    """
    states = [state for state in states if not state.is_outbox]
    # Compaction removes records, and leaves a partition's first offset alone. So only a purge or retention moves it.
    shortened = [s.topic for s in states if s.key and s.topic in logs and logs[s.topic].starts > s.starts]
    purged = topics.only_compacted(shortened)
    found = {}
    for state in states:
        log = logs.get(state.topic)
        is_emptied = log and not (log.has_id or log.ends) and are_committed and state.written
        if log is None or log.is_another(state.topic_id) or is_emptied:
            found[state.destination] = deleted(state.topic)
        elif state.topic in purged and log.starts > state.starts:
            found[state.destination] = Loss(
                "topic_purged", f"Records of the compacted topic {state.topic} were deleted"
            )
    return found


def deleted(topic: str) -> Loss:
    return Loss("topic_recreated", f"The topic {topic} was deleted, and its events with it")


def is_made_anew(state: CaptureState, log: TopicLog | None) -> bool:
    """Whether someone has deleted the topic, and it has no record yet."""
    return log is None or ((log.id != state.topic_id or not log.has_id) and not log.ends)


def in_registry(states: Iterable[CaptureState], registry: SchemaRegistry) -> list[LostSchemas]:
    """Finds the ids for which the registry no longer has the schema that events were written with."""

    def is_lost(schema_id: int, expected: str | None) -> bool:
        text = registry.schema(schema_id)
        return text is None or expected not in (None, fingerprint(text))

    found = []
    for state in states:
        frozen = state.key
        key = bool(frozen and frozen.schema_id and is_lost(frozen.schema_id, fingerprint(frozen.schema_text)))
        # Format version 1 could have the last id alone.
        ids: dict[int, str | None] = {state.value_schema_id: None} if state.value_schema_id else {}
        ids |= state.value_schemas
        values = [schema_id for schema_id, expected in ids.items() if is_lost(schema_id, expected)]
        if key or values:
            found.append(LostSchemas(state, key, values))
    return found


def in_registry_at_start(
    states: Iterable[CaptureState], registry: SchemaRegistry, *, thorough: bool
) -> list[LostSchemas]:
    """A registry loses many schemas at once. So a start checks a few topics, and the rest only if one lost any."""
    captured = sorted((state for state in states if state.captured), key=lambda state: not state.hold)
    sample = captured if thorough else captured[:SAMPLE_TOPICS]
    lost = in_registry(sample, registry)
    return lost + in_registry(captured[len(sample) :], registry) if lost else []


def is_as_written(state: CaptureState, schema_id: int, text: str) -> bool:
    """Whether the registry's text for an event's id is the one that the event was written with, as far as we know."""
    expected = state.lost_schemas.get(schema_id) or state.value_schemas.get(schema_id)
    return expected in (None, fingerprint(text))


def key_schema_id(state: CaptureState, registry: SchemaRegistry, *, is_empty: bool) -> int:
    """Registers the key's schema again. Unless the topic is empty, it must get the id that it had."""
    assert state.key
    schema_id = register_key_schema(registry, state.destination, state.key.schema_text)
    if schema_id != state.key.schema_id and not is_empty:
        raise key_schema_is_lost(state)
    return schema_id


def key_schema_is_lost(state: CaptureState) -> Fatal:
    assert state.key
    problem = TableError(
        f"The registry no longer has the key schema of {state.topic} under the id {state.key.schema_id}. That id is "
        "part of every key, so under another all rows would move.",
        "restore the registry with its old ids, or point `schema_registry.url` at it. Or give the table a new "
        "`topic`, or delete its topic: either is then filled again.",
    )
    problem.tables = (str(state.table),)
    return problem


def offsets_of(topic: str, reader: RecordReader) -> dict[int, range]:
    """For a topic that must exist. Only a start can tell whether one that is not listed is deleted or hidden."""
    if not (spans := reader.spans(topic, to_log_end=True)):
        raise Transient(f"Kafka does not list the topic {topic}")
    return spans
