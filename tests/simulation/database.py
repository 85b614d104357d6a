"""As much of PostgreSQL as delivery depends on: a WAL, transactions, and commits that are visible only later."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

# Each row is (id, version, large value). The bag does not show its ids. The tenant has the same topic as KEYED.
OIDS = KEYED, BAG, TENANT, OUTBOX = 20_001, 20_002, 20_003, 20_004
NAMES = {KEYED: "keyed", BAG: "bag", TENANT: "tenant", OUTBOX: "outbox"}


class Change(NamedTuple):
    lsn: int
    subxid: int
    oid: int
    old: tuple | None
    new: tuple | None  # a truncate has neither
    migrations: tuple  # of its table, by then


@dataclass(eq=False)
class Transaction:
    xid: int
    changes: list[Change] = field(default_factory=list)  # without those that were rolled back
    locks: set = field(default_factory=set)
    commit_lsn: int = 0
    migrated_oid: int | None = None  # such a transaction does nothing else


class WalRecord(NamedTuple):
    lsn: int
    kind: str
    transaction: Transaction
    detail: Any = None


class Database:
    RECORD_BYTES = 64

    def __init__(self, first_xid):
        self.wal, self.end_lsn = [], 1 << 24
        self.visible = {oid: {} for oid in OIDS}
        self.migrations = dict.fromkeys(OIDS, ())  # the xids of those that are visible
        self.running = {}
        self.committed = []
        self.aborted = set()
        self.readers = {oid: set() for oid in OIDS}
        self.next_xid = first_xid
        self.versions = count(1)
        self.slot = self.slot_reader = self.lock_holder = self.reserved_by = None
        self.slot_history = []
        self.unreadable = set()
        self.makes_slot = False

    def new_xid(self):
        self.next_xid += 1
        return self.next_xid - 1

    def begin(self):
        transaction = Transaction(self.new_xid())
        self.running[transaction.xid] = transaction
        return transaction

    def log(self, kind, transaction, detail=None):
        self.wal.append(WalRecord(self.end_lsn, kind, transaction, detail))
        self.end_lsn += self.RECORD_BYTES

    def write(self, transaction, subxid, oid, pairs):
        """All pairs of old and new rows share one WAL record, as those of a COPY do."""
        changes = [Change(self.end_lsn, subxid, oid, old, new, self.migrations[oid]) for old, new in pairs]
        transaction.changes += changes
        self.log("changes", transaction, changes)

    def roll_back_to(self, transaction, subxid):
        transaction.changes = [change for change in transaction.changes if change.subxid != subxid]
        self.aborted.add(subxid)
        self.log("rollback to", transaction, subxid)

    def commit(self, transaction, kind):
        transaction.commit_lsn = self.end_lsn
        self.committed.append(transaction)
        self.log(kind, transaction)

    def end(self, transaction):
        """Only now does a commit become visible, and do the locks go."""
        del self.running[transaction.xid]
        if transaction.commit_lsn:
            migrate(self.migrations, transaction)
        for oid in {change.oid for change in transaction.changes if transaction.commit_lsn}:
            self.visible[oid] = self.rows(transaction, oid)

    def rows(self, transaction, oid):
        rows = dict(self.visible[oid])
        for change in transaction.changes:
            if change.oid == oid:
                apply(rows, change)
        return rows

    def try_lock(self, transaction, oid, row_id):
        """Without a row, the whole table."""
        others = {lock for other in self.running.values() if other is not transaction for lock in other.locks}
        if row_id is None:
            taken = self.readers[oid] or any(locked == oid for locked, _ in others)
        else:
            taken = others & {(oid, row_id), (oid, None)}
        if not taken:
            transaction.locks.add((oid, row_id))
        return not taken

    def is_locked(self, oid):
        return any((oid, None) in transaction.locks for transaction in self.running.values())


def migrate(migrations, transaction):
    if transaction.migrated_oid:
        migrations[transaction.migrated_oid] += (transaction.xid % 2**32,)


def extra(migrations):
    """Migrations add and drop the column `extra` in turn. Each gives it another default, which all rows then have."""
    return len(migrations) if len(migrations) % 2 else None


def apply(rows, change):
    if change.old:
        del rows[change.old[0]]
    if change.new:
        rows[change.new[0]] = change.new
    if not (change.old or change.new):
        rows.clear()
