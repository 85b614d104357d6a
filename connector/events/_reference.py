"""The reference transcoder, which builds each event as a datum and has its encoding write that. It is the
specification of the compiled one.

Both turn a pgoutput row message, or the lines of a COPY, into Kafka records by a plan, and they agree on every
byte and every error (tests/unit/events/test_twins.py). A message that fails adds no record.
"""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from connector import pgoutput
from connector.errors import BadEvent, BadKey, MalformedMessage
from connector.events import pg_text
from connector.events.column_partitioner import partition_of_values
from connector.events.envelopes.debezium.envelope import NEW_KEY, OLD_KEY, OtherKey, Remark, headers
from connector.events.outbox_values import NO_TOPIC, is_blank, stated_partition, stated_time_ms
from connector.events.partitioner import partition_of
from connector.events.plan import AddedHeader, EncodingPlan, Field, Frame, Kind, OutboxPlan, RecordLayout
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
        self._row_keys: list[bytes] = []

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
        plan = self._plan
        is_insert = message[pgoutput.TAG_AT] == pgoutput.INSERT
        if plan.outbox:
            return _append([self._outbox_record(plan.outbox, new, now_ms)] if is_insert and new else [], out)
        old_key = self._key(old)
        new_key = self._key(new)
        moved = old is not None and new is not None and old_key != new_key
        op = "c" if moved or is_insert else "u"
        is_present = new is not None and plan.sends(op)
        lacks_value = new is not None and any(new[field.at] is Toast.UNCHANGED for field in plan.value.read_fields)
        if fetched is None and is_present and lacks_value:
            return NEEDS_TOAST

        def event(op: str, before: Row | None, after: Row | None, earlier: int = 0) -> _Event:
            return self._event(
                op, before, after, transaction, EventPosition(lsn, ordinal, now_ms, earlier), fetched, whole=whole
            )

        records: list[Record] = []
        if old is not None and (new is None or moved) and plan.sends("d"):
            other = (NEW_KEY, new_key) if moved else None
            deleted = event("d", old, None)
            records.append(self._record(old, old_key, deleted, other))
            if self._plan.has_tombstones:
                added = deleted.added_headers[:-1] + self._flat.tombstone_headers if self._flat else []
                records.append(self._record(old, old_key, _Event(None, [], added), other))
        if new is not None and is_present and op == "c":
            created = event("c", None, new, earlier=min(len(records), 1))
            records.append(self._record(new, new_key, created, (OLD_KEY, old_key) if moved else None))
        elif new is not None and is_present:
            records.append(self._record(new, new_key, event("u", old if whole else None, new)))
        self._row_keys = [old_key or b"", new_key or b""]
        return _append(records, out)

    def lacking(self, update: bytes) -> tuple[list[bytes | None], list[int]]:
        """The texts of the new row's key, and the indexes of the TOAST values that its event needs."""
        plan = self._plan
        new = pgoutput.rows(update, plan.width)[2]
        assert new is not None
        key = [
            text if isinstance(text := new[field.at], bytes) else None
            for field in (plan.key.fields if plan.key else ())
        ]
        return key, [field.at for field in plan.value.read_fields if new[field.at] is Toast.UNCHANGED]

    def row_keys(self, records: list[Record]) -> list[bytes]:
        """Those of the rows that the last change has touched, by its records. A backfill goes by them."""
        return self._row_keys if self._plan.record_key else [record[2] or b"" for record in records]

    def truncate(self, transaction: TransactionInfo, lsn: int, ordinal: int, now_ms: int, out: list[Record]) -> int:
        """Appends the `t` event of a keyless table."""
        event = self._event("t", None, None, transaction, EventPosition(lsn, ordinal, now_ms))
        return _append([self._record(None, None, event)], out)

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
            if self._plan.outbox:
                records.append(self._outbox_record(self._plan.outbox, row, now_ms))
            elif (key := self._key(row)) is None or key not in skipped:
                event = self._event("r", None, row, transaction, EventPosition(0, ordinal, now_ms))
                records.append(self._record(row, key, event))
        return _append(records, out)

    def unpositioned_rows(self, lines: list[bytes]) -> list[Any]:
        """The part of `rows` that needs no position, with all of its errors. It is not for an outbox."""
        self.rows(lines, TransactionInfo(None, 0, 0, 0), 0, 0, [], ())
        return list(lines)

    def positioned_rows(
        self,
        rows: list[Any],
        transaction: TransactionInfo,
        ordinal: int,
        now_ms: int,
        out: list[Record],
        skipped: Container[bytes],
    ) -> int:
        """The rest of `rows`."""
        return self.rows(rows, transaction, ordinal, now_ms, out, skipped)

    def _record(self, row: Row | None, key: bytes | None, event: _Event, other_key: OtherKey = None) -> Record:
        plan = self._plan
        if row is not None and (layout := plan.record_key):
            key = self._of_columns(
                layout, row, layout.encoding.framing(layout.schema_text, plan.record_key_schema_id), []
            )
        partition = 0 if key is None else partition_of(key, plan.partitions)
        if row is not None and (values := _present(plan.partition_by, row)):
            partition = partition_of_values(values, plan.partitions)
        record = plan.topic, event.value, key, partition
        return with_headers(record, headers(plan, event.remarks, other_key) + event.added_headers)

    def _outbox_record(self, outbox: OutboxPlan, row: Row, now_ms: int) -> Record:
        route = row[outbox.route.at]
        if not (isinstance(route, bytes) and (topic := outbox.topics.get(route))):
            raise BadEvent(NO_TOPIC)
        remarks: list[Remark] = []
        key = self._of_columns(outbox.key, row, topic.key_frame, remarks)
        payload = row[outbox.value.fields[0].at]
        value = None
        if not (outbox.empty_as_tombstone and (not isinstance(payload, bytes) or is_blank(payload))):
            value = self._of_columns(outbox.value, row, topic.value_frame, remarks)
        added = [(each.fields[0].name, self._of_columns(each, row, (b"", b""), remarks)) for each in outbox.headers]
        partition = 0 if key is None else partition_of(key, topic.partitions)
        if outbox.partition and isinstance(text := row[outbox.partition.at], bytes):
            partition = stated_partition(text, topic)
        time_ms = 0
        if outbox.timestamp and isinstance(text := row[outbox.timestamp.at], bytes):
            time_ms = stated_time_ms(outbox.timestamp, text, now_ms)
        return with_headers((topic.name, value, key, partition), headers(self._plan, remarks, None) + added, time_ms)

    def _of_columns(self, layout: RecordLayout, row: Row, frame: Frame, remarks: list[Remark]) -> bytes | None:
        for field in layout.fields:
            if row[field.at] is Toast.UNCHANGED:
                raise BadKey(field.column, "PostgreSQL sent no value for it")
        first = layout.fields[0]
        written = layout.shape.null_text
        if not (layout.shape.is_bare and (row[first.at] is None or first.codec.kind is Kind.NULL)):
            datum = self._image(layout, "after", row, {}, remarks, whole=True) or {}
            is_lost = layout.shape.is_bare and datum[first.name] is None and not layout.encoding.uses_registry
            written = written or b"" if is_lost else layout.unframed(datum)
        return None if written is None else frame[0] + written + frame[1]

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
        values[Image.BEFORE] = self._image(plan.value, "before", before, {}, remarks, whole=whole)
        values[Image.AFTER] = self._image(plan.value, "after", after, fetched or {}, remarks, whole=True)
        values[Image.FLAT] = values[Image.BEFORE if after is None else Image.AFTER]
        values[Fact.REMARKS] = remarks
        return _Event(plan.value.encode(filled(plan.value.template, values), plan.value_schema_id), remarks, added)

    def _image(
        self,
        layout: RecordLayout,
        which: str,
        row: Row | None,
        fetched: dict[int, bytes | None],
        remarks: list[Remark],
        *,
        whole: bool,
    ) -> dict[str, Any] | None:
        if row is None:
            return None
        image: dict[str, Any] = {}
        for field in layout.fields:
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


def _present(fields: Sequence[Field], row: Row) -> list[tuple[Kind, bytes]]:
    for field in fields:
        if row[field.at] is Toast.UNCHANGED:
            raise BadKey(field.column, "PostgreSQL sent no value for it")
    return [(field.codec.kind, text) for field in fields if isinstance(text := row[field.at], bytes)]


def _header_value(header: AddedHeader, values: dict[Fact | Image, Any]) -> bytes | None:
    datum = filled({"": header.source}, values)[""]
    return None if datum is None else header.encoding.encoder(header.schema)(datum) or None


def _append(records: list[Record], out: list[Record]) -> int:
    out += records
    return sum(map(record_bytes, records))


def _unreadable(field: Field) -> MalformedMessage:
    return MalformedMessage(f'the column "{field.column}" does not hold a value of its type')
