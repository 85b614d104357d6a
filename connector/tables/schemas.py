"""Registers the schemas of keys and of metadata events."""

import json
from collections.abc import Mapping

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


def metadata_encoder(
    settings: Settings,
    registry: SchemaRegistry,
    topic: str,
    schemas: metadata.Schemas,
    partitions: Mapping[str, int] = {},
) -> metadata.MetadataEncoder:
    key_id, _ = key_schema_to_freeze(settings, registry, topic, json.dumps(schemas.key))
    value_id = registry.register(f"{topic}-value", json.dumps(schemas.value))
    return metadata.MetadataEncoder(topic, schemas, key_id, value_id, partitions.get(topic, 1))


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
