"""What the files in schemas/ must hold. `make schemas` writes them."""

import json
from pathlib import Path

from pydantic import TypeAdapter

from connector.config import Settings
from connector.events import metadata
from connector.events.encodings import Encodings
from connector.events.encodings.avro.encoding import NATIVE_AVRO
from connector.events.encodings.avro.schemas import native
from connector.events.envelopes.native import envelope
from connector.events.envelopes.native.format import Native
from connector.model.names import TableName
from connector.model.tables import Column, ColumnType, ReplicaIdentity, RowType
from connector.state.checkpoint import Checkpoint
from connector.state.commands import Command
from connector.state.holds import HoldProgress
from connector.state.journal import JournalEntry
from connector.state.status import Status
from connector.state.tables import TableState, TopicState

FOLDER = Path(__file__).parents[2] / "schemas"
DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def with_text_allowed(node):
    """A number or a boolean may also be quoted, or be a `${...}` reference."""
    if isinstance(node, list):
        return [with_text_allowed(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {name: with_text_allowed(value) for name, value in node.items()}
    text = {"integer": r"^[0-9_]+$|\$\{", "boolean": r"^(true|false)$|\$\{"}.get(str(node.get("type")))
    return node | {"type": [node["type"], "string"], "pattern": text} if text else node


def json_schema(schema):
    """Of the native JSON. A row has a member for each of its table's columns, so any is allowed."""
    kind = {"int64": "integer", "bytes": "string", "struct": "object", "map": "object"}.get(schema.type, schema.type)
    node = {"type": [kind, "null"] if schema.optional else kind}
    if schema.type == "bytes":
        node["contentEncoding"] = "base64"
    if schema.items:
        node["items" if schema.type == "array" else "additionalProperties"] = json_schema(schema.items)
    if schema.fields:
        node["properties"] = {name: json_schema(each) for name, each in schema.fields.items()}
        node["required"] = [name for name in schema.fields if name != "held"]  # which only `on_table_error` adds
    return node


def expected():
    columns = (
        Column("id", ColumnType("bigint", "int8"), in_identity=True),
        Column("total", ColumnType("numeric(10,2)", "numeric", (10 << 16 | 2) + 4)),
    )
    example = RowType(1, TableName("public", "orders"), ReplicaIdentity.DEFAULT, columns)
    avro = Native(Encodings(NATIVE_AVRO, NATIVE_AVRO))
    documents = {
        "config.schema.json": DIALECT | with_text_allowed(Settings.model_json_schema()),
        "checkpoint.schema.json": DIALECT | Checkpoint.model_json_schema(),
        "tables.schema.json": DIALECT | TypeAdapter(TableState | TopicState | HoldProgress).json_schema(),
        "commands.schema.json": DIALECT | Command.model_json_schema(),
        "journal.schema.json": DIALECT | JournalEntry.model_json_schema(),
        "status.schema.json": DIALECT | Status.model_json_schema(),
        **{
            f"{name}-{part}.avsc": native(document)
            for name, both in (
                ("sequences", metadata.SEQUENCE),
                ("transaction", metadata.TRANSACTION),
                ("message", metadata.MESSAGE),
                ("dead-letters", metadata.DEAD_LETTER),
            )
            for part, document in (("key", both.key), ("value", both.value))
        },
        "transaction-value-with-holds.avsc": native(metadata.TRANSACTION_WITH_HOLDS.value),
        "source.avsc": native(envelope.SOURCE),
        "remark.avsc": native(envelope.REMARK),
        "example-key.avsc": json.loads(avro.first_key_schema("shop.public.orders", example, ["id"], {})),
        "example-value.avsc": json.loads(avro.value_layout("shop.public.orders", example, {}).schema_text),
        "event.schema.json": DIALECT
        | {"title": "A change event under `encoding: json`"}
        | json_schema(envelope.envelope("", {})),
        **{
            f"{name}.schema.json": DIALECT | json_schema(schemas.value)
            for name, schemas in (
                ("sequences", metadata.SEQUENCE),
                ("message", metadata.MESSAGE),
                ("dead-letters", metadata.DEAD_LETTER),
                ("transaction", metadata.TRANSACTION_WITH_HOLDS),
            )
        },
    }
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}


def published(name):
    return json.loads((FOLDER / name).read_text())


if __name__ == "__main__":
    for name, text in expected().items():
        (FOLDER / name).write_text(text)
