"""The application: clients whose transactions overlap."""

from tests.simulation.database import BAG, KEYED, OIDS, OUTBOX, TENANT

IDS = 40


def fill(world, database):
    transaction = database.begin()
    for oid in OIDS:
        ids = world.chance.sample(range(IDS), world.chance.randrange(IDS if oid == KEYED else 10))
        database.write(transaction, transaction.xid, oid, [(None, _new_row(world, database, oid, id_)) for id_ in ids])
    database.commit(transaction, "commit")
    database.end(transaction)


def client(world, database, until_s):
    chance = world.chance
    while world.now < until_s:
        world.sleep(chance.expovariate(20))
        if database.makes_slot:
            continue
        transaction = database.begin()
        for _ in range(chance.choice([1, 1, 2, 4, 12])):
            subxid = database.new_xid() if world.one_in(5) else transaction.xid
            for _ in range(1 if subxid == transaction.xid else 3):
                _statement(world, database, transaction, subxid)
                world.sleep(chance.expovariate(200))
            if subxid != transaction.xid and world.one_in(2):
                database.roll_back_to(transaction, subxid)
        _finish(world, database, transaction)


def migrator(world, database, until_s):
    while world.now < until_s:
        world.sleep(world.chance.expovariate(10))
        if database.makes_slot:
            continue
        transaction, oid = database.begin(), world.chance.choice([KEYED, KEYED, BAG, TENANT])
        if database.try_lock(transaction, oid, None):
            transaction.migrated_oid = oid
            _finish(world, database, transaction)
        else:
            database.end(transaction)


def _finish(world, database, transaction):
    if prepared := world.one_in(6):
        database.log("prepare", transaction)
        world.sleep(world.chance.expovariate(5))
    if world.one_in(8):
        database.log("rollback prepared" if prepared else "abort", transaction)
    else:
        database.commit(transaction, "commit prepared" if prepared else "commit")
        world.sleep(world.chance.expovariate(4) if world.one_in(5) else 0)  # a synchronous standby is slow
    database.end(transaction)


def _statement(world, database, transaction, subxid):
    chance, oid = world.chance, world.chance.choice([*[KEYED] * 5, BAG, BAG, TENANT, OUTBOX])
    rows, id_, other = database.rows(transaction, oid), chance.randrange(IDS), chance.randrange(IDS)

    def may_write(row_id):
        return database.try_lock(transaction, oid, row_id)

    if world.one_in(30) and may_write(None):
        pairs = [(None, None)]
    elif not may_write(id_):
        return
    elif id_ not in rows:
        copied = range(id_, min(IDS, id_ + chance.choice([1, 1, 12])))
        pairs = [
            (None, _new_row(world, database, oid, each)) for each in copied if each not in rows and may_write(each)
        ]
    elif world.one_in(3):
        pairs = [(rows[id_], None)]
    else:
        new = _new_row(
            world, database, oid, other if world.one_in(4) and other not in rows and may_write(other) else id_
        )
        pairs = [(rows[id_], (*new[:2], rows[id_][2]) if world.one_in(3) else new)]
    database.write(transaction, subxid, oid, pairs)


def _new_row(world, database, oid, id_):
    version = next(database.versions)
    if oid == OUTBOX:  # its version is the payload, and its last column the route
        return id_, version, str(id_ % 2)
    return (id_, world.chance.randrange(5), "equal") if oid == BAG else (id_, version, f"large {version}")
