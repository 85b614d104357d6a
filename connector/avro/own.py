"""The Avro of the topics that no table feeds: sequences, transactions and messages."""

import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import fastavro

from connector.avro.schema import SOURCE
from connector.model import Record


class Format(NamedTuple):
    key: dict[str, Any]
    value: dict[str, Any]


def _record(name: str, /, **fields: Any) -> dict[str, Any]:
    listed = [
        {"name": field, "type": kind, **({"default": None} if isinstance(kind, list) else {})}
        for field, kind in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": "walferry", "fields": listed}


SEQUENCE = Format(
    _record("SequenceKey", schema="string", name="string"),
    _record("Sequence", schema="string", name="string", last_value="long", increment="long", reset="boolean"),
)
TRANSACTION = Format(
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
MESSAGE = Format(
    _record("MessageKey", prefix="string"),
    _record("Message", prefix="string", content="bytes", transactional="boolean", source=SOURCE),
)


DEAD_LETTER = Format(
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


class Encoder:
    """For a topic of one partition. A key's fields are taken from the value."""

    def __init__(self, topic: str, format_: Format, register: Callable[[str, str], int]) -> None:
        self._topic = topic
        self._parts = [
            (b"\0" + register(f"{topic}-{part}", json.dumps(schema)).to_bytes(4), fastavro.parse_schema(schema))
            for part, schema in (("value", format_.value), ("key", format_.key))
        ]

    def record(self, **fields: Any) -> Record:
        encoded = []
        for frame, schema in self._parts:
            fastavro.schemaless_writer(body := io.BytesIO(), schema, fields)
            encoded.append(frame + body.getvalue())
        return self._topic, encoded[0], encoded[1], 0


def decode(schema: dict[str, Any], framed: bytes) -> Any:
    """Needs no registry: a later release may add fields to these schemas only at their ends."""
    return fastavro.schemaless_reader(io.BytesIO(framed[5:]), schema, None)
