"""Schemas and an encoder for what is not a table's row: transactions, messages, dead letters and the like."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from connector.events.encodings import Encoding, Encodings
from connector.events.envelopes.native.envelope import SOURCE
from connector.events.partitioner import partition_of
from connector.events.plan import RecordLayout
from connector.events.schema import BOOLEAN, BYTES, INT64, STRING, Schema, array, map_of, optional, struct
from connector.events.template import Fact
from connector.model.records import Record
from connector.model.wal import TransactionInfo


class Schemas(NamedTuple):
    key: Schema
    value: Schema
    translate: Callable[[dict[str, Any]], dict[str, Any]] = dict  # maps the native format's fields to these
    facts: Mapping[str, Fact] = {}  # of a BEGIN or an END: the fields that are not the same in each


def _struct(name: str, /, **fields: Schema) -> Schema:
    return struct(f"walferry.{name}", fields)


SEQUENCE = Schemas(
    _struct("SequenceKey", schema=STRING, name=STRING),
    _struct("Sequence", schema=STRING, name=STRING, last_value=INT64, increment=INT64, reset=BOOLEAN),
)
TRANSACTION = Schemas(
    _struct("TransactionKey", txId=INT64),
    _struct(
        "Transaction",
        status=STRING,
        txId=INT64,
        gid=optional(STRING),
        commit_lsn=optional(INT64),
        ts_us=INT64,
        event_counts=optional(map_of(INT64)),
    ),
    facts={"txId": Fact.XID, "commit_lsn": Fact.COMMIT_LSN, "ts_us": Fact.COMMIT_US, "event_counts": Fact.TABLE_COUNTS},
)
# A table can be held only where the config asks for that, so other connectors keep the schema above.
TRANSACTION_WITH_HOLDS = TRANSACTION._replace(
    value=_struct("Transaction", **TRANSACTION.value.fields, held=replace(array(STRING), default=[]))
)
MESSAGE = Schemas(
    _struct("MessageKey", prefix=STRING),
    _struct("Message", prefix=STRING, content=BYTES, transactional=BOOLEAN, source=SOURCE),
)
HEARTBEAT = Schemas(_struct("HeartbeatKey", name=STRING), _struct("Heartbeat", name=STRING, ts_ms=INT64))
DEAD_LETTER = Schemas(
    _struct("DeadLetterKey", table=STRING, key=optional(STRING)),
    _struct(
        "DeadLetter",
        table=STRING,
        key=optional(STRING),
        topic=STRING,
        epoch=INT64,
        commit_lsn=INT64,
        lsn=INT64,
        ordinal=INT64,
        reason=STRING,
        size_bytes=optional(INT64),
        limit_bytes=optional(INT64),
        largest_column=optional(STRING),
        largest_column_bytes=optional(INT64),
    ),
)


def transaction_fields(
    status: str, transaction: TransactionInfo, lsn: int, counts: dict[str, int] | None
) -> dict[str, Any]:
    """Of the BEGIN or the END of a transaction that was not prepared, and has no held changes."""
    return {
        "status": status,
        "txId": transaction.xid,
        "gid": None,
        "commit_lsn": transaction.commit_lsn,
        "ts_us": transaction.ts_us,
        "event_counts": counts,
        "lsn": lsn,
        "held": (),
    }


class MetadataEncoder:
    """Encodes the records of one such topic. It takes the key's fields from the value's."""

    def __init__(
        self, topic: str, schemas: Schemas, encodings: Encodings, key_id: int, value_id: int, partitions: int = 1
    ) -> None:
        self.topic = topic
        self._partitions = partitions
        self.schemas = schemas
        self.key = _layout(schemas.key, encodings.key)
        self.value = _layout(schemas.value, encodings.value)
        self.key_id = key_id
        self.value_id = value_id

    def record(self, **fields: Any) -> Record:
        fields = self.schemas.translate(fields)
        key = self.key.encode(fields, self.key_id)
        return self.topic, self.value.encode(fields, self.value_id), key, self._partition(key)

    def tombstone(self, **key_fields: Any) -> Record:
        key = self.key.encode(key_fields, self.key_id)
        return self.topic, None, key, self._partition(key)

    def _partition(self, key: bytes) -> int:
        return partition_of(key, self._partitions) if self._partitions > 1 else 0


def _layout(schema: Schema, encoding: Encoding) -> RecordLayout:
    return RecordLayout((), schema, encoding.describe(schema), encoding)
