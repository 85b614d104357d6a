"""Debezium's envelope and headers, apart from the rows. _native/debezium.pxi has `around_rows` compiled."""

import base64
import json
from decimal import Context, Decimal
from typing import Any

from connector.events.encodings.avro.wire import decode
from connector.events.plan import DebeziumEnvelope, EncodingPlan
from connector.model.names import TableName
from connector.model.records import Headers
from connector.model.wal import TransactionInfo

EXACTLY = Context(prec=200_000)  # more digits than a numeric has
NEW_KEY = "__debezium.newkey"
OLD_KEY = "__debezium.oldkey"
REMARKS = "walferry.remarks"
OtherKey = tuple[str, bytes | None] | None  # if an update changes the key: a header's name, and the other key
Remark = dict[str, str | None]


def around_rows(
    envelope: DebeziumEnvelope,
    database: str,
    table: TableName,
    op: str,
    transaction: TransactionInfo,
    lsn: int,
    now_ms: int,
    earlier_events: int = 0,
) -> dict[str, Any]:
    origin, origin_lsn = transaction.origin or (None, None)
    source = {
        **dict(zip(("version", "connector", "name"), envelope.source, strict=True)),
        **_times(transaction.ts_us),
        **table._asdict(),
        "snapshot": "incremental" if op == "r" else "false",
        "db": database,
        "sequence": compact([str(each) if each else None for each in (transaction.previous_lsn, lsn)]),
        "txId": transaction.xid,
        "lsn": lsn or None,
        "xmin": None,
        "origin": origin,
        "origin_lsn": origin_lsn,
    }
    block = None
    if transaction.orders:
        in_all, in_table = (count + earlier_events + 1 for count in transaction.orders)
        block = {"id": f"{transaction.xid}:{lsn}", "total_order": in_all, "data_collection_order": in_table}
    return {"source": source, "transaction": block, "op": op, **_times(now_ms * 1000)}


def headers(plan: EncodingPlan, remarks: list[Remark] | None, other_key: OtherKey) -> Headers:
    assert plan.value.debezium
    added: Headers = []
    if other_key and other_key[1] and plan.key:
        added.append((other_key[0], _key_as_json(plan.key.schema, other_key[1]).encode()))
    return [*added, *plan.value.debezium.headers, *([(REMARKS, compact(remarks).encode())] if remarks else [])]


def _key_as_json(schema: str, key: bytes) -> str:
    """Writes the key as Kafka Connect's JSON converter does, with decimals as numbers."""
    values = decode(schema, key)
    members = []
    for field in json.loads(schema)["fields"]:
        value = values[field["name"]]
        avro = field["type"]
        text = decimal_text(avro["scale"], value) if isinstance(avro, dict) and "scale" in avro else compact(value)
        members.append(f"{compact(field['name'])}:{text}")
    return f"{{{','.join(members)}}}"


def decimal_text(scale: int, value: bytes) -> str:
    return f"{Decimal(int.from_bytes(value, signed=True)).scaleb(-scale, EXACTLY):f}"


def compact(value: Any) -> str:
    return json.dumps(
        value, separators=(",", ":"), ensure_ascii=False, default=lambda raw: base64.b64encode(raw).decode()
    )


def _times(micros: int) -> dict[str, int]:
    return {"ts_ms": micros // 1000, "ts_us": micros, "ts_ns": micros * 1000}
