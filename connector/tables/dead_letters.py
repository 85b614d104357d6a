"""Rows that Kafka cannot take, for their size, their key or their topic. They become dead letters, or errors.

Size is judged before compression, so that the outcome does not depend on a row's content. A dead letter is a record
that goes to the batcher in its row's place, and so commits with the checkpoint that passes the row. Neither it nor the
log has any value of the row but its key.

Shown by tests/system/tables/test_bad_rows.py.
"""

import json
import logging
from typing import Any

from connector import ports
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.errors import BadRow, Undeliverable
from connector.events import metadata
from connector.events.plan import Kind
from connector.model.names import TableName
from connector.model.records import Record, headers_of, record_bytes
from connector.model.timing import Clock
from connector.model.wal import Lsn, TransactionInfo
from connector.pgoutput import Row
from connector.tables.encoder_factory import TableEncoder

log = logging.getLogger(__name__)

LIMIT_AGE_S_MAX = 5.0
KEY_CHARACTERS_MAX = 500
LOGGED_MAX = 100
_HIDING = Kind.MASK, Kind.NULL


def room_in(batch_bytes: int) -> int:
    """The largest record that fits in a batch, allowing for the headers and for compression that makes it longer."""
    return batch_bytes - 128 - batch_bytes // 4096


class BadRowHandler:
    def __init__(
        self,
        encoder: metadata.MetadataEncoder | None,
        batcher: Batcher,
        journal: Journal,
        topics: ports.Topics,
        writer: ports.Writer,
        clock: Clock,
    ) -> None:
        """Without an encoder for dead letters, a bad row raises Undeliverable."""
        self._encoder = encoder
        self._batcher = batcher
        self._journal = journal
        self._topics = topics
        self._record_bytes_max = writer.record_bytes_max
        self._clock = clock
        self.dead_letters = 0
        self._limits: dict[str, tuple[float, int]] = {}
        self._counts: dict[str, int] = {}
        # A row of up to this size fits any topic, with any key.
        self.harmless_bytes = room_in(min(writer.batch_bytes, writer.record_bytes_max)) // 2

    def without_large(
        self, encoder: TableEncoder, records: list[Record], transaction: TransactionInfo, lsn: int, ordinal: int
    ) -> list[Record]:
        kept = []
        for record in records:
            size_bytes = record_bytes(record)
            if size_bytes > self.harmless_bytes and size_bytes > room_in(limit_bytes := self._limit(record[0])):
                self._too_large(encoder, record, _position(transaction, lsn, ordinal), limit_bytes)
            else:
                kept.append(record)
        return kept

    def bad_row(
        self, encoder: TableEncoder, row: Row, error: BadRow, transaction: TransactionInfo, lsn: int, ordinal: int
    ) -> None:
        plan, state = encoder.plan, encoder.capture.state
        naming = plan.outbox.headers[0] if plan.outbox else plan.key
        shown = [field for field in naming.fields if field.codec.kind not in _HIDING] if naming else []
        texts = {field.column: row[field.at] for field in shown}
        key = _key_text({name: text if isinstance(text, bytes) else None for name, text in texts.items()})
        position = _position(transaction, lsn, ordinal)
        self._refuse(state.table, state.topic, key if texts else None, position, error.problem, error.fix)

    def bad_message(self, topic: str, prefix: str, error: BadRow, transaction: TransactionInfo, lsn: int) -> None:
        self._refuse(
            None, topic, _key_text({"prefix": prefix}), _position(transaction, lsn, 0), error.problem, error.fix
        )

    def admits_message(self, record: Record, prefix: str, transaction: TransactionInfo, lsn: int) -> bool:
        topic = record[0]
        size_bytes = record_bytes(record)
        if size_bytes <= self.harmless_bytes:
            return True
        limit_bytes = self._limit(topic)
        if size_bytes <= room_in(limit_bytes):
            return True
        details = _position(transaction, lsn, 0) | {"size_bytes": size_bytes, "limit_bytes": limit_bytes}
        problem, fix = self._size_problem_and_fix(topic, size_bytes, limit_bytes, "")
        self._refuse(None, topic, _key_text({"prefix": prefix}), details, problem, fix)
        return False

    def _too_large(self, encoder: TableEncoder, record: Record, position: dict[str, Any], limit_bytes: int) -> None:
        topic, value, raw_key, *_ = record
        size_bytes = record_bytes(record)
        details = position | {"size_bytes": size_bytes, "limit_bytes": limit_bytes}
        if encoder.plan.outbox:
            event_id = _key_text({"id": dict(headers_of(record))["id"]})
            problem, fix = self._size_problem_and_fix(topic, size_bytes, limit_bytes, "")
            self._refuse(encoder.capture.state.table, topic, event_id, details, problem, fix)
            return
        layout = encoder.plan.value
        names = [field.name for field in layout.fields]
        rows: list[Any] = [None]
        if value and layout.flat:
            rows = [layout.encoding.read_row(value, lambda _: layout.schema_text, names)]
        elif value:
            envelope = layout.encoding.read_event(value, lambda _: layout.schema_text, names)
            rows = [envelope["before"], envelope["after"]]
        key_layout = None if encoder.plan.record_key else encoder.plan.key
        key = _key_text(key_layout.decode(raw_key)) if key_layout and raw_key else None
        sizes = {field.column: max(_size((row or {}).get(field.name)) for row in rows) for field in layout.fields}
        column = max(sizes, key=sizes.__getitem__, default="")
        problem, fix = self._size_problem_and_fix(topic, size_bytes, limit_bytes, "`exclude` that column; or ")
        problem += f' Its largest column is "{column}", with {sizes.get(column, 0):,} bytes.'
        details |= {"largest_column": column, "largest_column_bytes": sizes.get(column)}
        self._refuse(encoder.capture.state.table, topic, key, details, problem, fix)

    def _size_problem_and_fix(self, topic: str, size_bytes: int, limit_bytes: int, other_fix: str) -> tuple[str, str]:
        problem = f"Its event has {size_bytes:,} bytes, too large for the topic {topic}, which takes {limit_bytes:,}."
        enough = min(2 * size_bytes, self._record_bytes_max)
        raise_limit = ""
        if size_bytes <= room_in(enough):
            change = f"--alter --topic {topic} --add-config max.message.bytes={enough}"
            raise_limit = f"kafka-configs.sh --bootstrap-server HOST:PORT {change}; or "
        return problem, f"{raise_limit}{other_fix}set `on_bad_row: dead_letter` at the config's top level."

    def _refuse(
        self, table: TableName | None, topic: str, key: str | None, details: dict[str, Any], problem: str, fix: str
    ) -> None:
        """Writes a dead letter, or raises if those are off. `table` is None for a logical message."""
        kind = f"row of {table}" if table else "message"
        what = f"{kind}{f' with the key {key}' if key else ''}, at {Lsn(details['commit_lsn'])},"
        if not self._encoder:
            raise Undeliverable(
                f"The {what} cannot be published. {problem}",
                fix,
                topic,
                size_bytes=details.get("size_bytes"),
                is_of_a_row=True,
            )
        letter = self._encoder.record(table=str(table or ""), key=key, topic=topic, reason=problem, **details)
        self._batcher.add([letter])
        self.dead_letters += 1
        count = self._counts.get(topic, 0) + 1
        self._counts[topic] = count
        if count == 1:
            self._journal.note("rows_set_aside", table, f"Events for {topic} are set aside, as dead letters")
        if count <= LOGGED_MAX:
            log.warning("The %s is set aside. %s", what, problem)

    def _limit(self, topic: str) -> int:
        """The topic's size limit. It is cached only briefly, so that raising it needs no restart."""
        now = self._clock.monotonic()
        if topic not in self._limits or now - self._limits[topic][0] > LIMIT_AGE_S_MAX:
            limit = self._topics.smallest_batch_limit([topic]) or self._record_bytes_max
            self._limits[topic] = now, min(limit, self._record_bytes_max)
        return self._limits[topic][1]


def _position(transaction: TransactionInfo, lsn: int, ordinal: int) -> dict[str, Any]:
    return {"epoch": transaction.epoch, "commit_lsn": transaction.commit_lsn, "lsn": lsn, "ordinal": ordinal}


def _key_text(key: dict[str, Any]) -> str:
    def text(value: Any) -> str:
        return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)

    return json.dumps(key, default=text, ensure_ascii=False)[:KEY_CHARACTERS_MAX]


def _size(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_size, value))
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode())
    if isinstance(value, bytes):
        return len(value)
    return 0 if value is None else 8
