"""Continues topics that Debezium has written: keeps its keys and partitions, and skips the changes that it has sent.

Debezium's slot is behind its topics, so the stream begins with changes that are in them already. Each partition got
its records in the stream's order. So Debezium has sent a change if its position is not after that of the partition's
last record, whose `source` has its transaction, its LSN, and the end of the commit before. We send any change whose
position cannot be compared. Once we have sent a change to a partition, we skip nothing more in it, or an old version
of a row could end up last.

Shown by tests/unit/takeover/test_debezium.py and tests/slow/takeover/test_takeover.py.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from itertools import takewhile
from typing import Any, NamedTuple

from connector.errors import Fatal
from connector.events.encodings import Encoding, Encodings, SchemaOf
from connector.events.encodings.avro.wire import schema_id_of
from connector.events.encodings.json.encoding import Json
from connector.events.partitioner import partition_of
from connector.events.schema import Schema
from connector.model.records import FetchedRecords, Record
from connector.model.wal import TransactionInfo
from connector.state.tables import CaptureState, FrozenKey, LastSent, Takeover
from connector.tables.schemas import are_equivalent

_AS_THEY_WERE = "set `key`, `bare_key`, `shared`, `encoding` and the modes under `debezium` as Debezium had them"
CLOCK_SLACK_US = 5_000_000  # a commit gets its timestamp before its LSN, so the two orders can differ


class TheirTopic(NamedTuple):
    ends: Sequence[FetchedRecords]  # the last records of each partition that has any
    own_keys: Mapping[int, bytes | None]  # by partition: the last key of this table
    encodings: Encodings
    schema_of: SchemaOf
    registered_key_id: int | None  # all that is known of an Avro key, if all records have expired


class DeliveryVerdict(Enum):
    SENT = auto()
    DOUBTFUL = auto()
    NEW = auto()


def adopted(state: CaptureState, theirs: TheirTopic, until_lsn: int, *, has_streamed: bool) -> CaptureState:
    """`state`, fitted to Debezium's topic. Its slot `has_streamed` only once its snapshot had ended."""
    is_alone = state.share is None and "record_key" not in state.key_settings
    if state.key and (theirs.own_keys or is_alone):
        state = _with_their_keys(state, theirs)
    elif is_alone and (any(any(end.keys) for end in theirs.ends) if theirs.ends else theirs.registered_key_id):
        raise _would_move(state, "has keys, and the table would be captured without", "name their columns in `key`")
    if state.is_flat:  # such rows show neither a position nor a snapshot's end
        takeover = Takeover(until_lsn=until_lsn, marks={}, lacks_rows=not has_streamed)
        return state.model_copy(update={"takeover": takeover})

    marks = {end.partition: mark for end in theirs.ends if (mark := _mark(state, end, theirs))}
    if not state.key and not state.key_settings and marks and marks.keys() != {0}:  # they went to any partition
        marks = {0: max(marks.values(), key=lambda mark: mark.ts_us).model_copy(update={"skips": False})}
    # A partition's last record proves nothing about a change that Debezium may have sent to another.
    if state.key_settings.keys() - {"bare_key"} or not (is_alone or theirs.own_keys):
        marks = {number: mark.model_copy(update={"skips": False}) for number, mark in marks.items()}
    lacks_rows = _ends_within_a_snapshot(state, theirs) or (state.share is not None and not has_streamed)
    return state.model_copy(update={"takeover": Takeover(until_lsn=until_lsn, marks=marks, lacks_rows=lacks_rows)})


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
    if mark.lsn >= transaction.commit_lsn:  # wal2json can give each row the position of its commit
        return DeliveryVerdict.DOUBTFUL
    if lsn != mark.lsn:
        return sent if lsn < mark.lsn else DeliveryVerdict.NEW
    if key is None and ordinal:  # the rows of a COPY share their LSN
        return DeliveryVerdict.DOUBTFUL
    return sent if _record_id(key, value) in mark.records else DeliveryVerdict.NEW


def _ends_within_a_snapshot(state: CaptureState, theirs: TheirTopic) -> bool:
    """Whether Debezium's snapshot of the table may be unfinished.

    The rows of one snapshot share their timestamp. A table's last row is marked, unless the snapshot is incremental.
    """
    values = (next(filter(None, reversed(end.values)), None) for end in theirs.ends)
    sources = [_event(state, value, theirs)["source"] for value in values if value]
    newest = {each.get("snapshot") for each in sources if each["ts_ms"] == max(other["ts_ms"] for other in sources)}
    return bool(newest) and newest <= {"first", "first_in_data_collection", "true", "incremental"}


def _with_their_keys(state: CaptureState, theirs: TheirTopic) -> CaptureState:
    assert state.key
    encoding = theirs.encodings.key
    last = [key for key in theirs.own_keys.values() if key is not None]
    if len(last) < len(theirs.own_keys):
        raise _would_move(state, "has records without a key", "set `key: []`")
    frozen = _their_frozen_key(state, theirs, last)
    ours = encoding.parse(state.key.schema_text)
    if not are_equivalent(encoding, state.key.schema_text, frozen.schema_text):
        how = f"has the key ({_fields(encoding.parse(frozen.schema_text))}), and the table would get ({_fields(ours)})"
        raise _would_move(state, how, _AS_THEY_WERE)
    for partition, key in zip(theirs.own_keys, last, strict=True):
        if (home := partition_of(key, state.partitions)) != partition and "partition_by" not in state.key_settings:
            how = f"last got a key in partition {partition} that Java's partitioner now puts in {home}"
            raise _would_move(state, how, "if partitions were added, let Debezium write to each of them first")
    return state.model_copy(update={"key": frozen})


def schema_text(record: bytes, encoding: Encoding, schema_of: SchemaOf) -> str:
    """For an encoding that `carries_schema`. Raises ValueError, or is empty, if the record has none."""
    return encoding.schema_text_of(record) if isinstance(encoding, Json) else schema_of(schema_id_of(record)) or ""


def other_keys(state: CaptureState, key: bytes, encoding: Encoding) -> Fatal:
    assert state.key
    ours = _fields(encoding.parse(state.key.schema_text))
    how = f"has keys such as {key[:200]!r}, and the table would get ({ours}) as {encoding.name}"
    return _would_move(state, how, _AS_THEY_WERE)


def _their_frozen_key(state: CaptureState, theirs: TheirTopic, last: list[bytes]) -> FrozenKey:
    """A key's bytes have its schema's id or its text, so Debezium's must stay."""
    assert state.key
    encoding = theirs.encodings.key
    if isinstance(encoding, Json) and encoding.carries_schema and last:
        try:
            (text,) = set(map(encoding.schema_text_of, last))
            encoding.parse(text)
        except ValueError:
            raise _would_move(state, "has keys that are not JSON with one schema", "check `encoding`") from None
        return FrozenKey(schema_text=text, schema_id=0)
    if not encoding.uses_registry:
        return state.key
    if not (last or theirs.registered_key_id):
        how = "has only expired records, and no key schema in the registry"
        raise _would_move(state, how, "check `schema_registry.url`. If its records had no key, set `key: []`")
    # After a change of the key's type, the newer.
    schema_id = max(map(schema_id_of, last), default=theirs.registered_key_id or 0)
    if not (registered := theirs.schema_of(schema_id)):
        raise _would_move(
            state, "has keys that are not Avro of this registry", "check `encoding` and `schema_registry.url`"
        )
    return FrozenKey(schema_text=registered, schema_id=schema_id)


def _mark(state: CaptureState, end: FetchedRecords, theirs: TheirTopic) -> LastSent | None:
    streamed: list[tuple[dict[str, Any], str]] = []
    source = None
    for key, value in zip(end.keys, end.values, strict=True):
        if value is not None:  # a tombstone has the position of the delete before it
            event = _event(state, value, theirs)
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


def _event(state: CaptureState, value: bytes, theirs: TheirTopic) -> dict[str, Any]:
    encoding = theirs.encodings.value
    with suppress(ValueError, LookupError, TypeError):
        event = encoding.read_event(value, theirs.schema_of)
        if event["source"]["connector"] == "postgresql" and event["op"]:
            return event
    registry = " and `schema_registry.url`" if encoding.uses_registry else ""
    raise Fatal(
        f"The records in {state.topic} are not Debezium's envelopes, in the encoding {encoding.name}.",
        f"check `encoding`{registry}. Flat rows need `flatten`.",
    )


def _record_id(key: bytes | None, value: bytes | None) -> str:
    key_hex = (key or b"").hex()
    return key_hex + "-" if value is None else key_hex


def _fields(key: Schema) -> str:
    return ", ".join(f"{name} {each.name or each.type}" for name, each in key.fields.items()) or key.type


def _would_move(state: CaptureState, how: str, fix: str) -> Fatal:
    return Fatal(
        f"The topic {state.topic} {how}. Rows of {state.table} would move to other keys or partitions.",
        f"{fix}, or give the table a new `topic`.",
    )
