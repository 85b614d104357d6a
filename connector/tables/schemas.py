"""Registers the schemas of keys and of metadata events."""

import json

from connector.config import Settings
from connector.errors import Incompatible, TableError
from connector.events import metadata
from connector.events.encodings.avro.kafka_connect import wire_type
from connector.ports import SchemaRegistry
from connector.state.tables import FrozenKey
from connector.tables.mapping import TableMapping


def are_equivalent(key_schema: str, other: str) -> bool:
    """Whether both give equal keys the same bytes."""
    try:
        return wire_type(json.loads(key_schema)) == wire_type(json.loads(other))
    except (ValueError, KeyError, TypeError):
        return False


def key_schema_to_freeze(settings: Settings, registry: SchemaRegistry, topic: str, ours: str) -> tuple[int, str]:
    """The schema's id is part of each key. So Debezium's equivalent schema is kept, even if its text differs."""
    latest = registry.latest(f"{topic}-key") if settings.format == "debezium" else None
    if latest and are_equivalent(ours, latest[1]):
        return latest
    return register_key_schema(registry, topic, ours), ours


class MetadataSchemas:
    """It remembers their ids, so that a reload need not ask the registry."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, ...], tuple[int, int]] = {}

    def encoder(
        self, settings: Settings, registry: SchemaRegistry, topic: str, schemas: metadata.Schemas, partitions: int
    ) -> metadata.MetadataEncoder:
        key, value = json.dumps(schemas.key), json.dumps(schemas.value)
        known_as = str(settings.schema_registry.url), topic, key, value
        if known_as not in self._ids:
            key_id, _ = key_schema_to_freeze(settings, registry, topic, key)
            self._ids[known_as] = key_id, registry.register(f"{topic}-value", value)
        return metadata.MetadataEncoder(topic, schemas, *self._ids[known_as], partitions)


def register_key_schema(registry: SchemaRegistry, topic: str, key_schema: str) -> int:
    try:
        return registry.register(f"{topic}-key", key_schema)
    except Incompatible:
        raise TableError(
            f"The registry holds another key schema for {topic}.", "give the table a new `topic`."
        ) from None


def frozen_key(settings: Settings, registry: SchemaRegistry, topic: str, mapping: TableMapping) -> FrozenKey | None:
    """Registers the key of a new topic. None for a table without a key."""
    if not mapping.key_schema:
        return None
    schema_id, schema = key_schema_to_freeze(settings, registry, topic, mapping.key_schema)
    return FrozenKey(schema_text=schema, schema_id=schema_id)
