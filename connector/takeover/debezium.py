"""Continues topics that Debezium has written: keeps its keys and partitions, and skips the changes that it has sent.

Debezium's slot is behind its topics, so the stream begins with changes that are in them already. Each partition got
its records in the stream's order. So Debezium has sent a change if its position is not after that of the partition's
last record, whose `source` has its transaction, its LSN, and the end of the commit before. We send any change whose
position cannot be compared. Once we have sent a change to a partition, we skip nothing more in it, or an old version
of a row could end up last.

Shown by tests/unit/takeover/test_debezium.py and tests/slow/takeover/test_takeover.py.
"""

import json
from collections.abc import Callable, Sequence
from enum import Enum, auto
from itertools import takewhile
from typing import Any

from connector.errors import Fatal
from connector.events.encodings.avro.wire import decode, schema_id_of
from connector.events.partitioner import partition_of
from connector.model.records import FetchedRecords, Record
from connector.model.wal import TransactionInfo
from connector.state.tables import CaptureState, LastSent, Takeover
from connector.tables.schemas import are_equivalent

CLOCK_SLACK_US = 5_000_000  # a commit gets its timestamp before its LSN, so the two orders can differ
SchemaOf = Callable[[int], str | None]


class DeliveryVerdict(Enum):
    SENT = auto()
    DOUBTFUL = auto()
    NEW = auto()


def adopted(
    state: CaptureState,
    ends: Sequence[FetchedRecords],
    schema_of: SchemaOf,
    registered_key_id: int | None,
    until_lsn: int,
) -> CaptureState:
    """`state`, fitted to Debezium's topic.

    `ends` has the last records of each partition that has any. If all have expired, the registry gives the key schema.
    """
    marks = {end.partition: mark for end in ends if (mark := _mark(state, end, schema_of))}
    if state.key:
        state = _with_their_keys(state, ends, schema_of, registered_key_id)
    else:
        has_keys = any(key for end in ends for key in end.keys) if ends else bool(registered_key_id)
        if has_keys:
            raise _would_move(state, "has keys, and the table would be captured without", "name their columns in `key`")
        if marks and marks.keys() != {0}:  # records without a key went to any partition
            marks = {0: max(marks.values(), key=lambda mark: mark.ts_us).model_copy(update={"skips": False})}
    takeover = Takeover(until_lsn=until_lsn, marks=marks, lacks_rows=_ends_within_a_snapshot(state, ends, schema_of))
    return state.model_copy(update={"takeover": takeover})


def delivery_verdict(
    mark: LastSent | None, record: Record, transaction: TransactionInfo, lsn: int, ordinal: int
) -> DeliveryVerdict:
    if not mark:
        return DeliveryVerdict.NEW
    sent = DeliveryVerdict.SENT if mark.skips else DeliveryVerdict.DOUBTFUL
    _, value, key, *_ = record
    if (transaction.xid, transaction.ts_us // 1000) != (mark.xid, mark.ts_us // 1000):
        if transaction.commit_lsn < (mark.previous_lsn or 0) and transaction.ts_us < mark.ts_us + CLOCK_SLACK_US:
            return sent
        return DeliveryVerdict.DOUBTFUL if transaction.ts_us < mark.ts_us else DeliveryVerdict.NEW
    if lsn != mark.lsn:
        return sent if lsn < mark.lsn else DeliveryVerdict.NEW
    if key is None and ordinal:  # the rows of a COPY share their LSN
        return DeliveryVerdict.DOUBTFUL
    return sent if _record_id(key, value) in mark.records else DeliveryVerdict.NEW


def _ends_within_a_snapshot(state: CaptureState, ends: Sequence[FetchedRecords], schema_of: SchemaOf) -> bool:
    """Whether Debezium's snapshot of the table may be unfinished.

    The rows of one snapshot share their timestamp. A table's last row is marked, unless the snapshot is incremental.
    """
    values = (next(filter(None, reversed(end.values)), None) for end in ends)
    sources = [_event(state, value, schema_of)["source"] for value in values if value]
    newest = {each.get("snapshot") for each in sources if each["ts_ms"] == max(other["ts_ms"] for other in sources)}
    return bool(newest) and newest <= {"first", "first_in_data_collection", "true", "incremental"}


def _with_their_keys(
    state: CaptureState, ends: Sequence[FetchedRecords], schema_of: SchemaOf, registered_id: int | None
) -> CaptureState:
    assert state.key
    last = [end.keys[-1] for end in ends]
    if not (last or registered_id):
        how = "has only expired records, and no key schema in the registry"
        raise _would_move(state, how, "check `schema_registry.url`. If its records had no key, set `key: []`")
    if not all(last):
        raise _would_move(state, "has records without a key", "set `key: []`")
    schema_id = max(map(schema_id_of, last), default=registered_id or 0)  # after a change of the key's type, the newer
    if not (theirs := schema_of(schema_id)):
        raise _would_move(state, "has keys that are not Avro of this registry", "check `schema_registry.url`")
    if not are_equivalent(state.key.schema_text, theirs):
        how = f"has the key ({_fields(theirs)}), and the table would get ({_fields(state.key.schema_text)})"
        raise _would_move(state, how, "set `key` and the modes under `debezium` as Debezium had them")
    for end in ends:
        if (key := end.keys[-1]) and (home := partition_of(key, state.partitions)) != end.partition:
            how = f"last got a key in partition {end.partition} that Java's partitioner now puts in {home}"
            raise _would_move(state, how, "if partitions were added, let Debezium write to each of them first")
    frozen = state.key.model_copy(update={"schema_text": theirs, "schema_id": schema_id})
    return state.model_copy(update={"key": frozen})


def _mark(state: CaptureState, end: FetchedRecords, schema_of: SchemaOf) -> LastSent | None:
    streamed: list[tuple[dict[str, Any], str]] = []
    source = None
    for key, value in zip(end.keys, end.values, strict=True):
        if value is not None:  # a tombstone has the position of the delete before it
            event = _event(state, value, schema_of)
            source = event["source"] if event["op"] in "cud" and event["source"].get("lsn") else None
        if source:
            streamed.append((source, _record_id(key, value)))
    if not streamed:
        return None
    last = streamed[-1][0]
    previous = json.loads(last.get("sequence") or "[null]")[0]
    return LastSent(
        xid=last["txId"] % 2**32,
        ts_us=last.get("ts_us") or last["ts_ms"] * 1000,
        lsn=last["lsn"],
        previous_lsn=previous and int(previous),
        records=tuple(name for _, name in takewhile(lambda each: each[0]["lsn"] == last["lsn"], reversed(streamed))),
    )


def _event(state: CaptureState, value: bytes, schema_of: SchemaOf) -> dict[str, Any]:
    try:
        event = decode(schema_of(schema_id_of(value)) or "", value)
        if event["source"]["connector"] == "postgresql" and event["op"]:
            return dict(event)
    except (ValueError, LookupError, TypeError, EOFError):
        pass
    raise Fatal(
        f"The records in {state.topic} are not Debezium's envelopes, as Avro of this registry.",
        "check `schema_registry.url`. JSON, and what a transform has changed, cannot be taken over.",
    )


def _record_id(key: bytes | None, value: bytes | None) -> str:
    key_hex = (key or b"").hex()
    return key_hex + "-" if value is None else key_hex


def _fields(schema: str) -> str:
    def type_name(avro: Any) -> str:
        return str(avro.get("connect.name", avro["type"]) if isinstance(avro, dict) else avro)

    record = json.loads(schema)
    fields = record.get("fields", []) if isinstance(record, dict) else []
    return ", ".join(f"{field['name']} {type_name(field['type'])}" for field in fields) or type_name(record)


def _would_move(state: CaptureState, how: str, fix: str) -> Fatal:
    return Fatal(
        f"The topic {state.topic} {how}. Rows of {state.table} would move to other keys or partitions.",
        f"{fix}, or give the table a new `topic`.",
    )
