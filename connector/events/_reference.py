"""The reference transcoder, which builds each event as a datum and has its encoding write that. It is the
specification of the compiled one.

Both turn a pgoutput row message, or the lines of a COPY, into Kafka records by a plan, and they agree on every
byte and every error (tests/unit/events/test_twins.py). A message that fails adds no record.
"""

from collections.abc import Container
from typing import Any, NamedTuple

from connector import pgoutput
from connector.errors import BadKey, MalformedMessage
from connector.events import pg_text
from connector.events.envelopes.debezium.envelope import NEW_KEY, OLD_KEY, OtherKey, Remark, headers
from connector.events.partitioner import partition_of
from connector.events.plan import AddedHeader, EncodingPlan, Field, Kind
from connector.events.template import EventPosition, Fact, Image, event_facts, filled, table_facts
from connector.model.records import Headers, Record, record_bytes, with_headers
from connector.model.wal import TransactionInfo
from connector.pgoutput import Row, Toast

NEEDS_TOAST = -1


class _Event(NamedTuple):
    value: bytes | None
    remarks: list[Remark]
    added_headers: Headers


class Transcoder:
    def __init__(self, plan: EncodingPlan) -> None:
        self._plan = plan
        self._flat = plan.value.flat

    def change(
        self,
        message: bytes,
        transaction: TransactionInfo,
        lsn: int,
        ordinal: int,
        now_ms: int,
        out: list[Record],
        fetched: dict[int, bytes | None] | None = None,
    ) -> int:
        """Appends the records of an Insert, Update or Delete to `out`, and returns their size in bytes.

        If the new row lacks a TOAST value, it returns NEEDS_TOAST instead. Call it again with `fetched`:
        whichever of those values could be found, by their indexes in the row.
        """
        old, whole, new = pgoutput.rows(message, self._plan.width)
        old_key = self._key(old)
        new_key = self._key(new)
        if fetched is None and new and any(new[field.at] is Toast.UNCHANGED for field in self._plan.value.read_fields):
            return NEEDS_TOAST

        def event(op: str, before: Row | None, after: Row | None, earlier: int = 0) -> _Event:
            return self._event(
                op, before, after, transaction, EventPosition(lsn, ordinal, now_ms, earlier), fetched, whole=whole
            )

        records: list[Record] = []
        moved = old is not None and new is not None and old_key != new_key
        if (new is None or moved) and (not self._flat or self._flat.sends_deletes):
            other = (NEW_KEY, new_key) if moved else None
            deleted = event("d", old, None)
            records.append(self._record(old_key, deleted, other))
            if self._plan.has_tombstones:
                added = deleted.added_headers[:-1] + self._flat.tombstone_headers if self._flat else []
                records.append(self._record(old_key, _Event(None, [], added), other))
        if moved or message[pgoutput.TAG_AT] == pgoutput.INSERT:
            created = event("c", None, new, earlier=min(len(records), 1))
            records.append(self._record(new_key, created, (OLD_KEY, old_key) if moved else None))
        elif new is not None:
            records.append(self._record(new_key, event("u", old if whole else None, new)))
        return _append(records, out)

    def truncate(self, transaction: TransactionInfo, lsn: int, ordinal: int, now_ms: int, out: list[Record]) -> int:
        """Appends the `t` event of a keyless table."""
        return _append(
            [self._record(None, self._event("t", None, None, transaction, EventPosition(lsn, ordinal, now_ms)))], out
        )

    def rows(
        self,
        lines: list[bytes],
        transaction: TransactionInfo,
        ordinal: int,
        now_ms: int,
        out: list[Record],
        skipped: Container[bytes],
    ) -> int:
        """Appends an `r` event for each line of a COPY whose key is not among `skipped`."""
        records = []
        for line in lines:
            row = pgoutput.copy_row(line, self._plan.width)
            if (key := self._key(row)) is None or key not in skipped:
                records.append(
                    self._record(key, self._event("r", None, row, transaction, EventPosition(0, ordinal, now_ms)))
                )
        return _append(records, out)

    def _record(self, key: bytes | None, event: _Event, other_key: OtherKey = None) -> Record:
        plan = self._plan
        record = plan.topic, event.value, key, partition_of(key, plan.partitions) if key else 0
        if not (plan.value.debezium or self._flat):
            return record
        return with_headers(record, headers(plan, event.remarks, other_key) + event.added_headers)

    def _key(self, row: Row | None) -> bytes | None:
        if row is None or self._plan.key is None:
            return None
        key = {}
        for field in self._plan.key.fields:
            text = row[field.at]
            if not isinstance(text, bytes):
                raise BadKey(field.column, "PostgreSQL sent no value for it")
            try:
                key[field.name], exact = pg_text.read_value(field.codec, text)
            except pg_text.Unreadable:
                raise _unreadable(field) from None
            if not exact:
                raise BadKey(field.column, "the key's encoding cannot hold its value exactly")
        return self._plan.key.encode(key, self._plan.key_schema_id)

    def _event(
        self,
        op: str,
        before: Row | None,
        after: Row | None,
        transaction: TransactionInfo,
        position: EventPosition,
        fetched: dict[int, bytes | None] | None = None,
        *,
        whole: bool = True,
    ) -> _Event:
        plan = self._plan
        remarks: list[Remark] = []
        values = table_facts(plan.database, plan.table) | event_facts(op, transaction, position)
        added = [(each.name, _header_value(each, values)) for each in self._flat.headers] if self._flat else []
        if self._flat and op == "d" and not self._flat.rewrites_deletes:
            return _Event(self._flat.delete_value, [], added)
        if self._flat and after is not None:
            before = None
        values[Image.BEFORE] = self._image("before", before, {}, remarks, whole=whole)
        values[Image.AFTER] = self._image("after", after, fetched or {}, remarks, whole=True)
        values[Image.FLAT] = values[Image.BEFORE if after is None else Image.AFTER]
        values[Fact.REMARKS] = remarks
        return _Event(plan.value.encode(filled(plan.value.template, values), plan.value_schema_id), remarks, added)

    def _image(
        self, which: str, row: Row | None, fetched: dict[int, bytes | None], remarks: list[Remark], *, whole: bool
    ) -> dict[str, Any] | None:
        if row is None:
            return None
        image: dict[str, Any] = {}
        for field in self._plan.value.fields:
            if field.codec.kind is Kind.NULL:
                image[field.name] = None
                continue
            text = row[field.at]
            datum = None
            remark: Remark = {"row": which, "column": field.name}
            if text is Toast.UNCHANGED and field.at in fetched:
                text = fetched[field.at]
                remarks.append({**remark, "kind": "fetched", "text": None})
            if text is Toast.UNCHANGED or (text is None and which == "before" and self._plan.doubts_old_nulls):
                remarks.append({**remark, "kind": "unchanged", "text": None})
            elif text is not None:
                try:
                    datum, exact = pg_text.read_value(field.codec, text)
                except pg_text.Unreadable:
                    raise _unreadable(field) from None
                if not exact:
                    remarks.append({**remark, "kind": "approximate", "text": pg_text.remark_text(text)})
            elif whole and not field.schema.optional:
                remarks.append({**remark, "kind": "approximate", "text": None})
            image[field.name] = field.filler if datum is None else datum
        return image


def _header_value(header: AddedHeader, values: dict[Fact | Image, Any]) -> bytes | None:
    datum = filled({"": header.source}, values)[""]
    return None if datum is None else header.encoding.encoder(header.schema)(datum) or None


def _append(records: list[Record], out: list[Record]) -> int:
    out += records
    return sum(map(record_bytes, records))


def _unreadable(field: Field) -> MalformedMessage:
    return MalformedMessage(f'the column "{field.column}" does not hold a value of its type')
