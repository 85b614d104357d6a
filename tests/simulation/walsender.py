"""Decodes the simulated WAL into pgoutput's messages, with the habits of the real server."""

import struct

from tests.simulation.database import BAG, NAMES, Database, extra
from tests.support import wire

INT4, TEXT = 23, 25
COLUMNS = [(1, "id", INT4, -1), (0, "v", INT4, -1), (0, "large", TEXT, -1)]


class Walsender:
    def __init__(self, world, database, start_lsn, options):
        self._world, self._database, self._start_lsn, self._options = world, database, start_lsn, options
        self._read = 0
        self._pending = {}  # by transaction
        self._streamed = {}  # by transaction: the subtransactions of which something was sent
        self._described = set()
        self._announced_lsn = 0
        self.out = []

    def decode(self):
        wal = self._database.wal
        while self._read < len(wal) and not self.out:
            self._take(wal[self._read])
            self._read += 1
        lsn = wal[self._read].lsn if self._read < len(wal) else self._database.end_lsn
        if lsn > self._announced_lsn and (not self.out or self._world.one_in(10)):
            self._announced_lsn = lsn
            self.out.append(wire.keepalive(lsn))

    def _take(self, record):
        lsn, kind, transaction, detail = record
        pending, xid, is_due = (
            self._pending.setdefault(transaction, []),
            transaction.xid % 2**32,
            lsn >= self._start_lsn,
        )
        end_lsn = lsn + Database.RECORD_BYTES

        def two_phase(tag):
            times = (0, 0) if tag == b"r" else (0,)
            body = struct.pack(f">QQ{len(times)}qI", lsn, end_lsn, *times, xid)
            self._send(lsn, tag + b"\0" * (tag != b"b") + body + b"g%d\0" % xid)

        if not self._options.two_phase:
            kind = {"prepare": None, "commit prepared": "commit", "rollback prepared": "abort"}.get(kind, kind)
        if kind == "changes":
            pending += detail
            if self._options.streaming and is_due and len(pending) > 2 and self._world.one_in(2):
                self._send_block(transaction)
        elif kind == "rollback to":
            pending[:] = [change for change in pending if change.subxid != detail]
            # The server says nothing if the rows had been on its disk before it streamed them.
            if detail in self._streamed.get(transaction, ()) and not self._world.one_in(3):
                self._send(lsn, struct.pack(">cII", b"A", xid, detail % 2**32))
        elif not (is_due and kind):
            pass
        elif kind == "abort" and transaction in self._streamed:
            self._send(lsn, struct.pack(">cII", b"A", xid, xid))
        elif kind in ("commit", "prepare") and transaction in self._streamed:
            self._send_block(transaction)
            if kind == "commit":
                self._send(lsn, struct.pack(">cIBQQq", b"c", xid, 0, lsn, end_lsn, 0))
            else:
                two_phase(b"p")
        elif kind == "commit" and pending:
            self._send(pending[0].lsn, wire.begin(lsn, xid))
            self._send_changes(pending, self._described)
            self._send(end_lsn, wire.commit(lsn, end_lsn))
        elif kind == "prepare":
            two_phase(b"b")
            self._send_changes(pending, self._described)
            two_phase(b"P")
        elif kind.endswith("prepared"):
            two_phase(b"K" if kind == "commit prepared" else b"r")

    def _send_block(self, transaction):
        changes, self._pending[transaction] = self._pending[transaction], []
        if changes:
            self._send(
                changes[0].lsn, struct.pack(">cI?", b"S", transaction.xid % 2**32, transaction not in self._streamed)
            )
            self._streamed.setdefault(transaction, set()).update(change.subxid for change in changes)
            self._send_changes(changes, set(), in_block=True)
            self._send(changes[-1].lsn, b"E")

    def _send_changes(self, changes, described, *, in_block=False):
        for change in changes:
            table = change.oid, change.migrations
            payloads = [_payload(change)] if table in described else [_relation(*table), _payload(change)]
            described.add(table)
            for payload in payloads:
                self._send(change.lsn, payload[:1] + (change.subxid % 2**32).to_bytes(4) * in_block + payload[1:])

    def _send(self, lsn, payload):
        self.out.append(wire.xlog(lsn, payload))


def _relation(oid, migrations):
    columns = COLUMNS + [(0, "extra", INT4, -1)] * bool(extra(migrations))
    if oid == BAG:
        return wire.relation(BAG, "public", "bag", [(1, *rest) for _, *rest in columns[1:]], identity="f")
    return wire.relation(oid, "public", NAMES[oid], columns)


def _payload(change):
    _, _, oid, old, new, migrations = change
    added = [b"%d" % value] if (value := extra(migrations)) else []
    if not (old or new):
        return wire.truncate(oid)
    after = new and [str(value).encode() for value in new][oid == BAG :]
    if not old:
        return wire.insert(oid, after + added)
    before, kind = ([b"%d" % old[0], None, None], b"K") if oid != BAG else ([b"%d" % old[1], old[2].encode()], b"O")
    before += added if oid == BAG else [None] * len(added)
    if not new:
        return wire.delete(oid, before, kind)
    if old[2] == new[2]:
        after[-1] = wire.UNCHANGED
    return wire.update(oid, after + added, before if oid == BAG or old[0] != new[0] else None, kind)
