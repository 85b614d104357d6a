"""The records of the held topic. Their key is the hold's id.

A value is a piece of one entry. Its first three bytes are the format's version, the entry's kind, and two flags for the
entry's first and last piece. An entry is a HeldRelation as JSON, or a run of one transaction's changes to that
relation: a header, the name of a replication origin, the lengths of the pgoutput messages, and those messages.

Shown by tests/unit/state/test_held_records.py.
"""

import struct
from itertools import accumulate, pairwise
from typing import NamedTuple

from connector.model.records import Record
from connector.model.wal import TransactionInfo
from connector.state.base import check_version, foreign_record
from connector.state.holds import HeldRelation

VERSION = 1
_RELATION, _CHANGES = b"RC"
_FIRST = 1
_LAST = 2
# number, count, ordinal, xid, ts_us, epoch, commit_lsn, previous_lsn, the origin's LSN, its name's length or -1
_HEADER = struct.Struct(">QIIIqqQQQi")


class HeldChanges(NamedTuple):
    number: int  # of the first change, among those of its hold
    transaction: TransactionInfo
    ordinal: int  # of the first change
    messages: list[bytes]


def records(topic: str, hold_id: str, entry: HeldRelation | HeldChanges, piece_bytes: int) -> list[Record]:
    kind, content = (_CHANGES, _packed(entry)) if isinstance(entry, HeldChanges) else (_RELATION, entry.to_json())
    key = hold_id.encode()
    pieces: list[Record] = []
    for start in range(0, len(content), piece_bytes):
        stop = start + piece_bytes
        flags = (_FIRST if start == 0 else 0) | (_LAST if stop >= len(content) else 0)
        pieces.append((topic, bytes((VERSION, kind, flags)) + content[start:stop], key, 0))
    return pieces


class EntryReader:
    """Joins the pieces of one hold. It may begin at any record, and passes over the rest of an earlier entry."""

    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._pieces: list[bytes] = []

    @property
    def is_within_an_entry(self) -> bool:
        return bool(self._pieces)

    def take(self, value: bytes) -> HeldRelation | HeldChanges | None:
        if len(value) < 3 or value[0] != VERSION:
            check_version(int.from_bytes(value[:1]), VERSION, self._topic)
            raise foreign_record(self._topic)
        flags = value[2]
        if flags & _FIRST:
            self._pieces = []
        elif not self._pieces:
            return None
        self._pieces.append(value[3:])
        if not flags & _LAST:
            return None
        content = b"".join(self._pieces)
        self._pieces = []
        if value[1] != _CHANGES:
            return HeldRelation.parse(content, self._topic)
        try:
            return _unpacked(content)
        except (struct.error, ValueError):
            raise foreign_record(self._topic) from None


def _packed(changes: HeldChanges) -> bytes:
    number, transaction, ordinal, messages = changes
    xid, ts_us, epoch, commit_lsn, previous_lsn, origin, _ = transaction
    name = origin[0].encode() if origin else b""
    of_origin = (origin[1], len(name)) if origin else (0, -1)
    header = _HEADER.pack(number, len(messages), ordinal, xid, ts_us, epoch, commit_lsn, previous_lsn, *of_origin)
    return b"".join([header, name, struct.pack(f">{len(messages)}I", *map(len, messages)), *messages])


def _unpacked(content: bytes) -> HeldChanges:
    number, count, ordinal, xid, ts_us, epoch, commit_lsn, previous_lsn, origin_lsn, name_bytes = _HEADER.unpack_from(
        content
    )
    at = _HEADER.size
    origin = None
    if name_bytes >= 0:
        origin = content[at : at + name_bytes].decode(), origin_lsn
        at += name_bytes
    transaction = TransactionInfo(xid, ts_us, epoch, commit_lsn, previous_lsn, origin)
    if count == 1:
        return HeldChanges(number, transaction, ordinal, [content[at + 4 :]])
    ends = accumulate(struct.unpack_from(f">{count}I", content, at), initial=at + 4 * count)
    return HeldChanges(number, transaction, ordinal, [content[start:stop] for start, stop in pairwise(ends)])
