"""Avro schemas and an encoder for what is not a table's row: sequences, transactions, messages and dead letters."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from connector.events.encodings.avro.wire import encode, frame
from connector.events.envelopes.native.schema import SOURCE
from connector.events.partitioner import partition_of
from connector.model.records import Record


class Schemas(NamedTuple):
    key: dict[str, Any]
    value: dict[str, Any]
    translate: Callable[[dict[str, Any]], dict[str, Any]] = dict  # maps the native format's fields to these


def _record(name: str, /, **fields: Any) -> dict[str, Any]:
    listed = [
        {"name": field, "type": kind, **({"default": None} if isinstance(kind, list) else {})}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": "walferry", "fields": listed}


SEQUENCE = Schemas(
    _record("SequenceKey", schema="string", name="string"),
    _record("Sequence", schema="string", name="string", last_value="long", increment="long", reset="boolean"),
)
TRANSACTION = Schemas(
    _record("TransactionKey", txId="long"),
    _record(
        "Transaction",
        status="string",
        txId="long",
        gid=["null", "string"],
        commit_lsn=["null", "long"],
        ts_us="long",
        event_counts=["null", {"type": "map", "values": "long"}],
    ),
)
# A table can be held only where the config asks for that, so other connectors keep the schema above.
_HELD = {"name": "held", "type": {"type": "array", "items": "string"}, "default": []}
TRANSACTION_WITH_HOLDS = TRANSACTION._replace(
    value=TRANSACTION.value | {"fields": [*TRANSACTION.value["fields"], _HELD]}
)
MESSAGE = Schemas(
    _record("MessageKey", prefix="string"),
    _record("Message", prefix="string", content="bytes", transactional="boolean", source=SOURCE),
)


DEAD_LETTER = Schemas(
    _record("DeadLetterKey", table="string", key=["null", "string"]),
    _record(
        "DeadLetter",
        table="string",
        key=["null", "string"],
        topic="string",
        epoch="long",
        commit_lsn="long",
        lsn="long",
        ordinal="long",
        reason="string",
        size_bytes=["null", "long"],
        limit_bytes=["null", "long"],
        largest_column=["null", "string"],
        largest_column_bytes=["null", "long"],
    ),
)


class MetadataEncoder:
    """Encodes the records of one such topic. It takes the key's fields from the value's."""

    def __init__(self, topic: str, schemas: Schemas, key_id: int, value_id: int, partitions: int = 1) -> None:
        self._topic = topic
        self._partitions = partitions
        self._translate = schemas.translate
        self._parts = (frame(value_id), json.dumps(schemas.value)), (frame(key_id), json.dumps(schemas.key))

    def record(self, **fields: Any) -> Record:
        fields = self._translate(fields)
        value, key = (head + encode(schema, fields) for head, schema in self._parts)
        return self._topic, value, key, self._partition(key)

    def tombstone(self, **key_fields: Any) -> Record:
        _, (head, schema) = self._parts
        key = head + encode(schema, key_fields)
        return self._topic, None, key, self._partition(key)

    def _partition(self, key: bytes) -> int:
        return partition_of(key, self._partitions) if self._partitions > 1 else 0
