"""The readable transcoder, on fastavro. It is the specification of the compiled one.

Both turn a pgoutput row message, or the lines of a COPY, into Kafka records by a plan, and they agree on every
byte and every error (tests/unit/test_twins.py). A message that fails adds no record.
"""

import io
import json
from collections.abc import Container
from typing import Any

import fastavro

from connector import pgoutput
from connector.avro import _values
from connector.avro.murmur import partition_of
from connector.avro.plan import Field, Plan
from connector.errors import BadKey, MalformedMessage
from connector.model import Record, Stamp
from connector.pgoutput import Marker, Row

LACKS_VALUES = -1


class Transcoder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._value_schema = fastavro.parse_schema(json.loads(plan.value.schema))
        self._key_schema = fastavro.parse_schema(json.loads(plan.key.schema)) if plan.key else None

    def change(
        self,
        message: bytes,
        stamp: Stamp,
        lsn: int,
        ordinal: int,
        now_ms: int,
        out: list[Record],
        fetched: dict[int, bytes | None] | None = None,
    ) -> int:
        """Appends the records of an Insert, Update or Delete to `out`, and returns their size in bytes.

        If the new row lacks a large value, it returns LACKS_VALUES instead. Call it again with `fetched`:
        whichever of those values could be found, by their places in the row.
        """
        old, whole, new = pgoutput.rows(message, self._plan.width)
        old_key, new_key = self._key(old), self._key(new)
        if fetched is None and new and any(new[field.at] is Marker.UNCHANGED for field in self._plan.value.fields):
            return LACKS_VALUES

        def event(op: str, before: Row | None, after: Row | None) -> bytes:
            return self._event(op, before, after, stamp, lsn, ordinal, now_ms, fetched)

        pairs: list[tuple[bytes | None, bytes | None]] = []
        moved = old is not None and new is not None and old_key != new_key
        if new is None or moved:
            pairs.append((old_key, event("d", old, None)))
            if old_key is not None:
                pairs.append((old_key, None))
        if moved or message[pgoutput.TAG_AT] == pgoutput.INSERT:
            pairs.append((new_key, event("c", None, new)))
        elif new is not None:
            pairs.append((new_key, event("u", old if whole else None, new)))
        return self._append(pairs, out)

    def truncate(self, stamp: Stamp, lsn: int, ordinal: int, now_ms: int, out: list[Record]) -> int:
        """Appends the `t` event of a keyless table."""
        return self._append([(None, self._event("t", None, None, stamp, lsn, ordinal, now_ms))], out)

    def rows(
        self, lines: list[bytes], stamp: Stamp, ordinal: int, now_ms: int, out: list[Record], skipped: Container[bytes]
    ) -> int:
        """Appends an `r` event for each line of a COPY whose key is not among `skipped`."""
        pairs: list[tuple[bytes | None, bytes | None]] = []
        for line in lines:
            row = pgoutput.copy_row(line, self._plan.width)
            if (key := self._key(row)) is None or key not in skipped:
                pairs.append((key, self._event("r", None, row, stamp, 0, ordinal, now_ms)))
        return self._append(pairs, out)

    def _append(self, pairs: list[tuple[bytes | None, bytes | None]], out: list[Record]) -> int:
        for key, value in pairs:
            out.append((self._plan.topic, value, key, partition_of(key, self._plan.partitions) if key else 0))
        return sum(len(key or b"") + len(value or b"") for key, value in pairs)

    def _key(self, row: Row | None) -> bytes | None:
        if row is None or self._plan.key is None:
            return None
        key = {}
        for field in self._plan.key.fields:
            text = row[field.at]
            if not isinstance(text, bytes):
                raise BadKey(field.column, "PostgreSQL sent no value for it")
            try:
                key[field.name] = _values.read_key(field.codec, text)
            except _values.Unreadable:
                raise _unreadable(field) from None
            except _values.Unwritable:
                raise BadKey(field.column, "Avro cannot hold its value exactly") from None
        return _framed(self._plan.key_schema_id, self._key_schema, key)

    def _event(
        self,
        op: str,
        before: Row | None,
        after: Row | None,
        stamp: Stamp,
        lsn: int,
        ordinal: int,
        now_ms: int,
        fetched: dict[int, bytes | None] | None = None,
    ) -> bytes:
        remarks: list[dict[str, Any]] = []
        envelope = {
            "before": self._image("before", before, {}, remarks),
            "after": self._image("after", after, fetched or {}, remarks),
            "source": {
                "db": self._plan.database,
                "schema": self._plan.table.schema,
                "table": self._plan.table.table,
                "txId": stamp.xid,
                "ts_us": stamp.ts_us,
                "epoch": stamp.epoch,
                "commit_lsn": stamp.commit_lsn,
                "lsn": lsn,
                "ordinal": ordinal,
            },
            "op": op,
            "ts_ms": now_ms,
            "remarks": remarks,
        }
        return _framed(self._plan.value_schema_id, self._value_schema, envelope)

    def _image(
        self, which: str, row: Row | None, fetched: dict[int, bytes | None], remarks: list[dict[str, Any]]
    ) -> dict[str, Any] | None:
        if row is None:
            return None
        image: dict[str, Any] = {}
        for field in self._plan.value.fields:
            text = row[field.at]
            remark = {"row": which, "column": field.name}
            image[field.name] = None
            if text is Marker.UNCHANGED and field.at in fetched:
                text = fetched[field.at]
                remarks.append({**remark, "kind": "fetched", "text": None})
            if text is Marker.UNCHANGED or (text is None and which == "before" and self._plan.doubts_old_nulls):
                remarks.append({**remark, "kind": "unchanged", "text": None})
            elif text is not None:
                try:
                    image[field.name], exact = _values.read_value(field.codec, text)
                except _values.Unreadable:
                    raise _unreadable(field) from None
                if not exact:
                    remarks.append({**remark, "kind": "approximate", "text": _values.remark_text(text)})
        return image


def _framed(schema_id: int, schema: Any, datum: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    buffer.write(b"\0" + schema_id.to_bytes(4))
    fastavro.schemaless_writer(buffer, schema, datum)
    return buffer.getvalue()


def _unreadable(field: Field) -> MalformedMessage:
    return MalformedMessage(f'the column "{field.column}" does not hold a value of its type')
