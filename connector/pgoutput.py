"""Parses and builds the messages of the replication protocol and of pgoutput, with the manual's field names.

Every function takes a whole CopyData payload. The compiled module has its own versions of those that run for each row.
"""

import io
import re
import struct
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from connector.errors import MalformedMessage
from connector.model.names import TableName
from connector.model.tables import ReplicaIdentity

POSTGRES_EPOCH_US = 946_684_800_000_000

XLOG_DATA, KEEPALIVE = b"wk"
BEGIN, COMMIT, ORIGIN, RELATION, TYPE, INSERT, UPDATE, DELETE, TRUNCATE, MESSAGE = b"BCORYIUDTM"
STREAM_START, STREAM_STOP, STREAM_COMMIT, STREAM_ABORT, STREAM_PREPARE = b"SEcAp"
BEGIN_PREPARE, PREPARE, COMMIT_PREPARED, ROLLBACK_PREPARED = b"bPKr"
ROW_TAGS = b"IUD"

# XLogData is 'w', WALStart, the end of WAL and the send time. pgoutput's tag follows.
TAG_AT = 25
SPARE_FIELD = slice(9, 17)  # nothing reads the end of WAL, so Relation messages are numbered there as they arrive
_SENT_AT = slice(17, 25)
ROW_HEAD = struct.Struct(">xq17xI")  # WALStart (signed, so that one beyond a long is out of order), the OID
TUPLES_AT = ROW_HEAD.size
# Between Stream Start and Stream Stop, a subtransaction's id follows the tag.
XID_AT = TAG_AT + 1
XID_END = TAG_AT + 5

_BEGIN = struct.Struct(">17xqxQqI")
_COMMIT = struct.Struct(">26xx8xQ8x")
_STREAM_START = struct.Struct(">26xI?")
_STREAM_ABORT = struct.Struct(">26xII")
_STREAM_COMMIT = struct.Struct(">26xIxQQq")
_KEEPALIVE = struct.Struct(">xQ8x?")
_STATUS = struct.Struct(">cQQQq?")

_COPY_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)
_COPY_ESCAPES = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v", b"\\": b"\\"}


class Toast(Enum):
    UNCHANGED = "a TOAST value that the update left alone"


Row = Sequence[bytes | Toast | None]


class Keepalive(NamedTuple):
    wal_end: int
    reply_requested: bool


class RelationColumn(NamedTuple):
    in_identity: bool
    name: str
    type_oid: int
    type_modifier: int


class Relation(NamedTuple):
    oid: int
    name: TableName
    identity: ReplicaIdentity
    columns: tuple[RelationColumn, ...]


class Type(NamedTuple):
    """For a domain, `namespace` and `name` are those of its base type."""

    oid: int
    namespace: str
    name: str


class Truncate(NamedTuple):
    lsn: int
    oids: tuple[int, ...]


class TransactionEnd(NamedTuple):
    """A commit, a prepare or a rollback. PostgreSQL does not say where a rollback begins, so its `lsn` is within it."""

    xid: int
    lsn: int
    end_lsn: int
    time_us: int
    gid: str | None


class Message(NamedTuple):
    """A message from pg_logical_emit_message. `lsn` is the end of its WAL record."""

    transactional: bool
    lsn: int
    prefix: str
    content: bytes


def tag(message: bytes) -> int | None:
    return message[TAG_AT] if len(message) > TAG_AT and message[0] == XLOG_DATA else None


def is_row(message: bytes) -> bool:
    return len(message) >= TUPLES_AT and message[0] == XLOG_DATA and message[TAG_AT] in ROW_TAGS


def tags(messages: list[bytes]) -> bytes:
    """One byte for each: its tag, or KEEPALIVE if it has none."""
    return bytes(KEEPALIVE if (its_tag := tag(message)) is None else its_tag for message in messages)


def without_xids(messages: list[bytes]) -> list[bytes]:
    """Messages from a streamed block, as they would be outside of one."""
    return [message[:XID_AT] + message[XID_END:] for message in messages]


def begin(message: bytes) -> tuple[int, int, int, int]:
    """When it was sent, the commit's LSN and time, and the transaction's id."""
    sent, commit_lsn, committed, xid = _whole(_BEGIN, message, "Begin")
    return sent + POSTGRES_EPOCH_US, commit_lsn, _time_us(committed, message), xid


def _time_us(stated: int, message: bytes) -> int:
    """Under a replication origin, a commit has the origin's time, or 0. For 0, the send time is used instead."""
    return (stated or int.from_bytes(message[_SENT_AT], signed=True)) + POSTGRES_EPOCH_US


def commit_end_lsn(message: bytes) -> int:
    return _whole(_COMMIT, message, "Commit")[0]


def stream_start(message: bytes) -> tuple[int, bool]:
    """The transaction's id, and whether this is its first block."""
    xid, first = _whole(_STREAM_START, message, "Stream Start")
    return xid, bool(first)


def stream_abort(message: bytes) -> tuple[int, int]:
    """The ids of the transaction and of the subtransaction. They are equal if all of it is rolled back."""
    xid, subxid = _whole(_STREAM_ABORT, message, "Stream Abort")
    return xid, subxid


def transaction_end(message: bytes) -> TransactionEnd:
    """Reads Stream Commit, and each message of two-phase commit."""
    kind = tag(message)
    if kind == STREAM_COMMIT:
        xid, lsn, end_lsn, time_us = _whole(_STREAM_COMMIT, message, "Stream Commit")
        return TransactionEnd(xid, lsn, end_lsn, _time_us(time_us, message), None)
    reader = _Reader(message, "a message of two-phase commit")
    if kind != BEGIN_PREPARE:
        reader.integer("B")
    lsn = reader.integer("Q")
    end_lsn = reader.integer("Q")
    time_us = reader.integer("q")
    if kind == ROLLBACK_PREPARED:  # the first LSN and time were those of the PREPARE
        lsn = end_lsn - 1
        time_us = reader.integer("q")
    found = TransactionEnd(reader.integer("I"), lsn, end_lsn, _time_us(time_us, message), reader.string())
    reader.end()
    return found


def logical_message(message: bytes) -> Message:
    reader = _Reader(message, "Message")
    transactional = bool(reader.integer("B") & 1)
    lsn = reader.integer("Q")
    prefix = reader.string()
    content = reader.content(reader.integer("I"))
    reader.end()
    return Message(transactional, lsn, prefix, content)


def origin(message: bytes) -> tuple[str, int]:
    """The replication origin's name, and the commit's LSN at the origin."""
    reader = _Reader(message, "Origin")
    lsn = reader.integer("Q")
    name = reader.string()
    reader.end()
    return name, lsn


def as_begin_and_commit(message: bytes) -> tuple[bytes, bytes]:
    """The Begin and Commit that an ordinary transaction has in place of this Stream Commit or Commit Prepared."""
    xid, lsn, end_lsn, time_us, _ = transaction_end(message)
    head = message[:TAG_AT]
    time_us -= POSTGRES_EPOCH_US
    return (
        head + struct.pack(">BQqI", BEGIN, lsn, time_us, xid),
        head + struct.pack(">BxQQq", COMMIT, lsn, end_lsn, time_us),
    )


def as_keepalive(wal_end: int) -> bytes:
    return struct.pack(">BQ9x", KEEPALIVE, wal_end)


def keepalive(message: bytes) -> Keepalive:
    wal_end, reply_requested = _whole(_KEEPALIVE, message, "keepalive")
    return Keepalive(wal_end, bool(reply_requested))


def relation(message: bytes) -> Relation:
    reader = _Reader(message, "Relation")
    oid = reader.integer("I")
    name = TableName(reader.string() or "pg_catalog", reader.string())
    identity = chr(reader.integer("B"))
    if identity not in tuple(ReplicaIdentity):
        raise MalformedMessage(f"Relation has the replica identity {identity!r}")
    columns = tuple(
        RelationColumn(bool(reader.integer("B") & 1), reader.string(), reader.integer("I"), reader.integer("i"))
        for _ in range(reader.integer("H"))
    )
    reader.end()
    return Relation(oid, name, ReplicaIdentity(identity), columns)


def type_(message: bytes) -> Type:
    reader = _Reader(message, "Type")
    found = Type(reader.integer("I"), reader.string() or "pg_catalog", reader.string())
    reader.end()
    return found


def truncate(message: bytes) -> Truncate:
    reader = _Reader(message, "Truncate")
    count = reader.integer("I")
    reader.integer("B")  # CASCADE and RESTART IDENTITY
    oids = tuple(reader.integer("I") for _ in range(count))
    reader.end()
    return Truncate(wal_start(message), oids)


def rows(message: bytes, width: int) -> tuple[Row | None, bool, Row | None]:
    """The old row, whether that is whole and not just the replica identity, and the new row.

    An unchanged TOAST value in the new row is taken from the old row, unless it is null there: that may only mean
    "not in the identity".
    """
    reader = io.BytesIO(message)

    def take(count: int) -> bytes:
        if count > len(message) - reader.tell():
            raise MalformedMessage("a row is cut short")
        return reader.read(count)

    def row() -> Row:
        if (count := int.from_bytes(take(2))) != width:
            raise MalformedMessage(f"a row has {count} values for {width} columns")
        return [value() for _ in range(width)]

    def value() -> bytes | Toast | None:
        match take(1):
            case b"n":
                return None
            case b"u":
                return Toast.UNCHANGED
            case b"t":
                return take(int.from_bytes(take(4)))
        raise MalformedMessage("a value has an unknown tag")

    change = take(TUPLES_AT)[TAG_AT]
    old: Row | None = None
    new: Row | None = None
    whole = False
    kind = take(1)
    if change in (UPDATE, DELETE) and kind in b"KO":
        old = row()
        whole = kind == b"O"
        if change == UPDATE:
            kind = take(1)
    if change in (INSERT, UPDATE) and kind == b"N":
        new = row()
    elif change != DELETE or old is None:
        raise MalformedMessage("a row has an unknown tag")
    if reader.tell() != len(message):
        raise MalformedMessage("a row has bytes left over")
    if old is not None and new is not None:
        new = [was if now is Toast.UNCHANGED and was is not None else now for was, now in zip(old, new, strict=True)]
    return old, whole, new


def with_rows(message: bytes, old: Row | None, new: Row | None, *, whole: bool) -> bytes:
    """The same Insert, Update or Delete with other values. It is the reverse of `rows`."""
    parts = [message[:TUPLES_AT]]
    if old is not None:
        parts += b"O" if whole else b"K", _tuple_data(old)
    if new is not None:
        parts += b"N", _tuple_data(new)
    return b"".join(parts)


def as_truncate(lsn: int, oid: int) -> bytes:
    """Builds the Truncate message for one table."""
    return struct.pack(">BQ16xBIxI", XLOG_DATA, lsn, TRUNCATE, 1, oid)


def delete(oid: int, old: list[bytes | None]) -> bytes:
    """Builds the Delete message for this row."""
    return bytes(TAG_AT) + b"D" + oid.to_bytes(4) + b"K" + _tuple_data(old)


def _tuple_data(row: Row) -> bytes:
    def written(value: bytes | Toast | None) -> bytes:
        if isinstance(value, bytes):
            return b"t" + len(value).to_bytes(4) + value
        return b"n" if value is None else b"u"

    return len(row).to_bytes(2) + b"".join(map(written, row))


def copy_row(line: bytes, width: int) -> list[bytes | None]:
    """One row in the text format of COPY TO."""
    if not line.endswith(b"\n"):
        raise MalformedMessage("a row is cut short")
    texts = line[:-1].split(b"\t") if width or line != b"\n" else []
    if len(texts) != width:
        raise MalformedMessage(f"a row has {len(texts)} values for {width} columns")
    if b"\\" not in line:
        return [*texts]
    return [None if text == b"\\N" else _COPY_ESCAPE.sub(_unescaped, text) for text in texts]


def _unescaped(escape: re.Match[bytes]) -> bytes:
    if escape[1] not in _COPY_ESCAPES:
        raise MalformedMessage("a value has an unknown escape")
    return _COPY_ESCAPES[escape[1]]


def wal_start(message: bytes) -> int:
    """The message's WALStart. For a keepalive, its end of WAL, which has the same offset."""
    return int.from_bytes(message[1:9])


def status_update(written: int, flushed: int, now_us: int, *, reply_requested: bool) -> bytes:
    return _STATUS.pack(b"r", written, flushed, flushed, now_us - POSTGRES_EPOCH_US, reply_requested)


def _whole(layout: struct.Struct, message: bytes, name: str) -> tuple[int, ...]:
    try:
        return layout.unpack(message)
    except struct.error:
        raise MalformedMessage(f"{name} has {len(message)} bytes, not {layout.size}") from None


class _Reader:
    def __init__(self, message: bytes, name: str) -> None:
        self._message = message
        self._name = name
        self._at = TAG_AT + 1

    def integer(self, code: str) -> int:
        layout = struct.Struct(">" + code)
        if self._at + layout.size > len(self._message):
            raise MalformedMessage(f"{self._name} is cut short")
        value: int = layout.unpack_from(self._message, self._at)[0]
        self._at += layout.size
        return value

    def string(self) -> str:
        end = self._message.find(0, self._at)
        if end < 0:
            raise MalformedMessage(f"{self._name} is cut short")
        text = self._message[self._at : end].decode(errors="replace")
        self._at = end + 1
        return text

    def content(self, size: int) -> bytes:
        if self._at + size > len(self._message):
            raise MalformedMessage(f"{self._name} is cut short")
        self._at += size
        return self._message[self._at - size : self._at]

    def end(self) -> None:
        if self._at != len(self._message):
            raise MalformedMessage(f"{self._name} has bytes left over")
