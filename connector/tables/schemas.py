"""Freezes the schemas of keys, and registers those and the schemas of metadata events where their encoding needs it."""

import json
from contextlib import suppress

from connector.config import Settings
from connector.errors import Fatal, Incompatible, TableError, collecting, raise_all
from connector.events import metadata
from connector.events.encodings import Encoding, Encodings
from connector.events.formats import Format, format_of
from connector.events.schema import Schema, meaning
from connector.ports import CompatibilityCheck, SchemaRegistry
from connector.state.tables import FrozenKey
from connector.state.topics import InternalTopics, heartbeat_topic
from connector.tables.mapping import TableMapping
from connector.tables.selection import TableMatch


def are_equivalent(encoding: Encoding, key_schema: str, other: str) -> bool:
    """Whether both give equal keys the same datum and meaning."""
    try:
        return meaning(encoding.parse(key_schema)) == meaning(encoding.parse(other))
    except ValueError:
        return False


def subject(destination: str, part: str) -> str:
    """Each table of a shared topic has subjects of its own, since they need not migrate together."""
    return f"{destination.replace('/', '-')}-{part}"


def register(registry: SchemaRegistry, destination: str, part: str, schema: str) -> int:
    """Raises Incompatible. Some consumers look under the topic's own subject, so that gets the schema if it can."""
    schema_id = registry.register(subject(destination, part), schema)
    topic, is_shared, _ = destination.partition("/")
    if is_shared and registry.registers:
        with suppress(Incompatible):
            registry.register(subject(topic, part), schema)
    return schema_id


def key_schema_to_freeze(settings: Settings, registry: SchemaRegistry, destination: str, ours: str) -> tuple[int, str]:
    """The schema's id is part of each key. So Debezium's equivalent schema is kept, even if its text differs."""
    encoding = format_of(settings).encodings.key
    if not encoding.uses_registry:
        return 0, ours
    latest = registry.latest(subject(destination, "key")) if settings.format == "debezium" else None
    if latest and are_equivalent(encoding, ours, latest[1]):
        return latest
    return register_key_schema(registry, destination, ours), ours


class MetadataSchemas:
    """It remembers their ids, so that a reload need not ask the registry."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, ...], tuple[int, int]] = {}

    def encoder(
        self, settings: Settings, registry: SchemaRegistry, topic: str, partitions: int
    ) -> metadata.MetadataEncoder:
        schemas, encodings = _metadata_topics(settings)[topic]
        key, value = _to_register(encodings.key, schemas.key), _to_register(encodings.value, schemas.value)
        known_as = settings.schema_registry.url if settings.schema_registry else "", topic, key, value
        if known_as not in self._ids:
            key_id, _ = key_schema_to_freeze(settings, registry, topic, key)
            value_id = registry.register(f"{topic}-value", value) if encodings.value.uses_registry else 0
            self._ids[known_as] = key_id, value_id
        return metadata.MetadataEncoder(topic, schemas, encodings, *self._ids[known_as], partitions)


def of_metadata(settings: Settings) -> dict[str, str]:
    """The schemas for the registry, by subject."""
    return {
        subject(topic, part): _to_register(encoding, schema)
        for topic, (schemas, encodings) in _metadata_topics(settings).items()
        for part, encoding, schema in (("key", encodings.key, schemas.key), ("value", encodings.value, schemas.value))
        if encoding.uses_registry
    }


def check_metadata(settings: Settings, registry: CompatibilityCheck) -> None:
    """Some are first needed only after a start has committed, when a reload can no longer be undone."""
    problems: list[Fatal] = []
    for name, text in of_metadata(settings).items():
        with collecting(problems):
            if not registry.would_take(name, text):
                raise Fatal(f"The registry has another schema for {name}.", "delete that subject.")
    raise_all(problems)


def of_table(format_: Format, match: TableMatch, mapping: TableMapping, key_schema: str | None) -> dict[str, str]:
    """The schemas for the registry, by subject. An outbox's depend on its events."""
    if match.entry.outbox:
        return {}
    encodings = format_.encodings
    key_schema = mapping.record_key_schema or key_schema
    parts = ("value", encodings.value, mapping.layout.schema_text), ("key", encodings.key, key_schema)
    return {subject(match.destination, part): text for part, its, text in parts if text and its.uses_registry}


def _metadata_topics(settings: Settings) -> dict[str, tuple[metadata.Schemas, Encodings]]:
    """Those that the config turns on."""
    format_, names = format_of(settings), InternalTopics.of(settings)
    names_held_tables = settings.holds_tables and settings.format == "native"
    transaction = metadata.TRANSACTION_WITH_HOLDS if names_held_tables else format_.transaction
    topics = (
        (settings.sequences, names.sequences, metadata.SEQUENCE, format_.own_encodings),
        (settings.on_bad_row == "dead_letter", names.dead_letters, metadata.DEAD_LETTER, format_.own_encodings),
        (settings.transaction_events, names.transaction, transaction, format_.encodings),
        (settings.messages, names.message, format_.message, format_.encodings),
        (settings.heartbeat, heartbeat_topic(settings) or "", format_.heartbeat, format_.encodings),
    )
    return {topic: (schemas, encodings) for is_on, topic, schemas, encodings in topics if is_on}


def _to_register(encoding: Encoding, schema: Schema) -> str:
    """With spaces, as these schemas have always had them. A registry may give another text another id."""
    return json.dumps(json.loads(encoding.describe(schema)))


def register_key_schema(registry: SchemaRegistry, destination: str, key_schema: str) -> int:
    try:
        return register(registry, destination, "key", key_schema)
    except Incompatible:
        raise TableError(
            f"The registry holds another key schema for {destination}.", "give the table a new `topic`."
        ) from None


def frozen_key(
    settings: Settings, registry: SchemaRegistry, match: TableMatch, mapping: TableMapping
) -> FrozenKey | None:
    """Registers the key of a new topic. None for a table without a key."""
    if not mapping.key_schema:
        return None
    if match.entry.outbox or match.entry.record_key:  # no record has this key
        return FrozenKey(schema_text=mapping.key_schema, schema_id=0)
    schema_id, schema = key_schema_to_freeze(settings, registry, match.destination, mapping.key_schema)
    return FrozenKey(schema_text=schema, schema_id=schema_id)
