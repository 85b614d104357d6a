"""The adapters to the simulated PostgreSQL. `link.call()` takes time, and is where a fault can strike."""

from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

from greenlet import getcurrent

from connector.errors import TableBusy, TableError, Transient
from connector.model.names import TableName
from connector.model.publication import PublicationMember, Unpublished
from connector.model.reads import Cursor, Page
from connector.model.server import ServerIdentity, Slot, Timeline
from connector.model.tables import (
    Attribute,
    CatalogVersions,
    ColumnType,
    RelationInfo,
    ReplicaIdentity,
    Table,
    UniqueIndex,
)
from connector.model.wal import Snapshot, Wal
from tests.simulation.database import BAG, KEYED, NAMES, OIDS, apply, extra, migrate
from tests.simulation.walsender import INT4, TEXT, Walsender

TYPES = {INT4: ColumnType("integer", "int4"), TEXT: ColumnType("text", "text")}
PLACES = {"id": 0, "v": 1, "large": 2}


PRIMARY_KEY = (UniqueIndex("pkey", ("id",), True, True, False),)


@lru_cache
def _table(oid, migrations):
    columns = list(PLACES)[oid == BAG :]
    attributes = tuple(
        Attribute(number, column, TYPES[TEXT if column == "large" else INT4], True, "", True, "1", False, {})
        for number, column in enumerate(columns, 1)
    )
    dropped = {number: str(xid) for number, xid in enumerate(migrations[1::2], len(columns) + 1)}
    if default := extra(migrations):
        number, version = len(columns) + len(dropped) + 1, str(migrations[-1])
        attributes += (Attribute(number, "extra", TYPES[INT4], False, "", True, version, True, {}, str(default)),)
    listed = RelationInfo(oid, TableName("public", NAMES[oid]), "r", True, ())
    identity, indexes = (ReplicaIdentity.FULL, ()) if oid == BAG else (ReplicaIdentity.DEFAULT, PRIMARY_KEY)
    return Table(listed, identity, attributes, indexes, 1, "", True, True, True, False, dropped=dropped)


class Connections:
    """All that one session has open. They break together."""

    def __init__(self, process):
        self.process, self.world, self.database = process, process.world, process.database
        self.is_broken = False

    def call(self):
        self.process.call()
        if self.is_broken:
            raise Transient("PostgreSQL hung up")

    def close(self):
        database, self.is_broken = self.database, True
        if database.lock_holder is self:
            database.lock_holder = None
        if database.slot_reader is self:
            database.slot_reader = None
        for readers in database.readers.values():
            readers -= {reading for reading in readers if reading.link is self}


class Adapter:
    def __init__(self, link):
        self.link, self.world, self.database = link, link.world, link.database

    def close(self):
        pass


class Stream(Adapter):
    _sender = _waiter = None
    is_on_standby = False
    _woken = False

    def try_lock(self, name, *, has_reserved=False):
        self.link.call()
        if self.database.reserved_by and not has_reserved:
            return False
        self.database.lock_holder = self.database.lock_holder or self.link
        return self.database.lock_holder is self.link

    def identify(self):
        self.link.call()
        return ServerIdentity("1", (Timeline(1, 0),), "db", self.database.end_lsn, 18)

    def create_slot(self, name, still_waiting, *, two_phase):
        database = self.database
        database.makes_slot = True
        while database.running:
            self.world.sleep(0.05)
        database.makes_slot = False
        if not self.link.is_broken:
            database.slot = Slot("pgoutput", "db", database.end_lsn, False, two_phase, True, None)
        self.link.call()
        return database.slot.confirmed_lsn

    def start(self, slot, publication, lsn, options):
        self.link.call()
        self.database.slot_reader = self.link
        self._sender = Walsender(self.world, self.database, max(lsn, self.database.slot.confirmed_lsn), options)

    def receive(self):
        self.link.call()
        messages, wanted = [], self.world.chance.choice([1, 3, 10, 100])
        while len(messages) < wanted:
            self._sender.decode()
            if not self._sender.out:
                break
            messages.append(self._sender.out.pop(0))
        self.is_trickling = len(messages) < wanted
        return messages

    def wait(self, timeout_s, *, for_messages):
        if not self._woken:
            self._waiter = getcurrent()
            self.world.sleep(min(timeout_s, 0.03) if for_messages else timeout_s)
        self._waiter, self._woken = None, False
        self.link.process.call()

    def wake(self):
        self._woken = True
        if self._waiter:
            self.world.wake(self._waiter)

    def answer(self, keepalive):
        pass

    def confirm(self, lsn):
        self.link.call()
        database = self.database
        database.slot_history.append(database.slot)
        database.slot = replace(database.slot, confirmed_lsn=max(lsn, database.slot.confirmed_lsn))

    def stop_streaming(self):
        pass


class Facts(Adapter):
    may_take_us_for_a_standby = False

    def check(self):
        self.link.call()

    check_room_for_slot = check

    def is_locked_elsewhere(self, name, *, by_any_standby):
        return False

    def mark_as_running(self, name):
        pass

    def check_timeline(self):
        pass

    def slot(self, name):
        self.link.call()
        return self.database.slot and replace(self.database.slot, active_pid=1 if self.database.slot_reader else None)

    def present_lsn(self, *, hasten=False):
        self.link.call()
        return self.database.end_lsn

    def wal(self):
        return Wal(lsn := self.present_lsn(), lsn, 8192, 1 << 24)

    def aborted(self, xids):
        self.link.call()
        return {xid % 2**32 for xid in self.database.aborted} & set(xids)

    def writers(self, *, in_any_database=False):
        self.link.call()
        return {str(xid): "a transaction" for xid in self.database.running}


class Catalog(Adapter):
    def listing(self):
        self.link.call()
        return [_table(oid, ()).info for oid in OIDS]

    def digest(self, oids):
        return self.versions(oids, ())

    def versions(self, oids, composites):
        self.link.call()
        return CatalogVersions({oid: len(self.database.migrations[oid]) for oid in oids}, 1)

    def tables(self, oids, *, with_partitions):
        self.link.call()
        return {oid: _table(oid, self.database.migrations[oid]) for oid in oids}

    def is_altered_invisibly(self, oid, xid):
        return False

    def column_type(self, oid, modifier, remembered, announced):
        return TYPES[oid]


class Publication(Adapter):
    def read(self):
        self.link.call()
        return True

    def member(self, oid):
        return PublicationMember("1", filtered=False, all_columns=True)

    def check(self, *, first_start):
        pass

    def check_table(self, table, where):
        pass

    def set_tables(self, tables, unchanged, optional, *, long_wait):
        self.link.call()
        return Unpublished({}, {})


class TableReader(Facts):
    response_s = 0.0

    def is_durable(self, lsn):
        return True

    def flush_lsn(self):
        return self.present_lsn()

    def low_watermark(self):
        return self.snapshot()

    def has_caught_up(self, snapshot):
        return True

    def abort_if_blocking(self):
        self.link.call()

    def snapshot(self):
        self.link.call()
        return TableSnapshot(self.link, KEYED).snapshot

    @contextmanager
    def reading(self, oid):
        self.link.call()
        if oid in self.database.unreadable:
            raise TableError("Cannot read the table.", "grant it.")
        if self.database.is_locked(oid):
            raise TableBusy
        self.database.readers[oid].add(reading := TableSnapshot(self.link, oid))
        try:
            yield reading
        finally:
            self.database.readers[oid].discard(reading)


class Standby(Adapter):
    """It replays commits in their order, late, and even before they are visible on the primary."""

    response_s = 0.0
    is_in_recovery = True

    def __init__(self, link):
        super().__init__(link)
        self._rows, self._replayed, self._lsn = {oid: {} for oid in OIDS}, 0, 0
        self._migrations = dict.fromkeys(OIDS, ())

    def replay_lsn(self):
        self._call("a standby that is away")
        return self._lsn

    @contextmanager
    def reading(self, oid):
        assert oid != BAG
        self._call("a standby that is away")
        reading = TableSnapshot(self.link, oid, self._rows[oid], self._migrations[oid])
        reading.snapshot = None
        yield reading
        self._call("a recovery conflict")

    def _call(self, fault):
        self.link.call()
        if self.link.process.suffers(fault, one_in=4 if "conflict" in fault else 100):
            raise TableBusy(fault)
        if self.world.one_in(3):
            return
        self._lsn = self.database.end_lsn
        for transaction in self.database.committed[self._replayed :]:
            self._replayed += 1
            migrate(self._migrations, transaction)
            for change in transaction.changes:
                apply(self._rows[change.oid], change)


class TableSnapshot(Adapter):
    def __init__(self, link, oid, rows=None, migrations=None):
        super().__init__(link)
        if rows is None:
            rows, migrations = self.database.visible[oid], self.database.migrations[oid]
        self.table, self._rows = _table(oid, migrations), sorted((*row, extra(migrations)) for row in rows.values())
        self.snapshot = Snapshot(self.database.next_xid, frozenset(self.database.running), self.database.end_lsn)

    def estimate(self, row_query, after):
        return len(self._rows)

    def page(self, row_query, key_range, rows_max, bytes_max):
        rows = self._within(row_query, key_range)[:rows_max]
        if self.world.one_in(4):  # a slow read, which other workers' chunks overtake
            self.world.sleep(self.world.chance.expovariate(10))
        return Page(_lines(rows, row_query), _cursor(rows[-1]) if len(rows) == rows_max else None)

    def dividers(self, row_query, key_range, parts):
        rows = self._within(row_query, key_range)
        return list(map(_cursor, sorted(self.world.chance.sample(rows, min(len(rows), parts - 1)))))

    def _within(self, row_query, key_range):
        after, until = (
            int(bound.values[0]) if bound else end for bound, end in zip(key_range, (-1, 1000), strict=True)
        )
        return [row for row in self._selected(row_query) if after < row[0] <= until]

    def everything(self, row_query, bytes_max):
        yield _lines(self._selected(row_query), row_query)

    def _selected(self, row_query):
        self.link.call()
        return [row for row in self._rows if not row_query.keys or (str(row[0]),) in row_query.keys]


def _cursor(row):
    return Cursor("id", (str(row[0]),))


def _lines(rows, row_query):
    return ["\t".join(str(row[PLACES.get(name, -1)]) for name in row_query.columns).encode() + b"\n" for row in rows]
