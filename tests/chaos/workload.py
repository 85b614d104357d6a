"""The application. Its triggers note each change in a ledger, in the change's own transaction."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg

IDS, CLIENTS, RATE = 3000, 3, 30
TENANTS = "tenant_a.orders", "tenant_b.orders"  # they share a topic
KEYED = "items", "scratch", "flat", *TENANTS
FILLED = "items", "tenant_a.orders"  # at the start. Only the others are ever truncated.
TABLES = [
    {"table": "flat", "flatten": True},
    {"table": "tenant_*.orders", "topic": "{prefix}.orders"},
    {
        "table": "outbox",
        "outbox": {"route_by": "kind", "topic": "{prefix}.events.{value}", "key": "id", "payload": "version"},
    },
    "public.*",
]
SCHEMA = f"""
    CREATE SCHEMA audit; CREATE SCHEMA tenant_a; CREATE SCHEMA tenant_b;
    CREATE SEQUENCE audit.versions;
    CREATE TABLE audit.ledger (
        entry bigserial, xid bigint, table_oid regclass, op text, id int, old_version bigint, version bigint);
    CREATE TABLE commits (xid bigint PRIMARY KEY);  -- its events show the order of the ledger's transactions
    CREATE TABLE pulse (id serial PRIMARY KEY);
    CREATE TABLE items (id int PRIMARY KEY, version bigint DEFAULT nextval('audit.versions'), large text);
    ALTER TABLE items ALTER large SET STORAGE EXTERNAL;
    {"".join(f"CREATE TABLE {table} (LIKE items INCLUDING ALL);" for table in KEYED[1:])}
    CREATE TABLE bag (LIKE items INCLUDING DEFAULTS);
    ALTER TABLE bag REPLICA IDENTITY FULL;
    CREATE TABLE outbox (id int, kind text, version bigint PRIMARY KEY DEFAULT nextval('audit.versions'));
    INSERT INTO items SELECT n, 0, repeat('x', 3000 * (n % 10 = 0)::int) FROM generate_series(0, {IDS}, 2) n;
    INSERT INTO tenant_a.orders SELECT id, version FROM items;
    CREATE FUNCTION audit.stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        NEW.version := nextval('audit.versions');
        RETURN NEW;
    END $$;
    CREATE FUNCTION audit.note() RETURNS trigger LANGUAGE plpgsql AS $$
    DECLARE
        xid bigint := pg_current_xact_id()::text;
        moves bool := TG_TABLE_NAME <> 'bag' AND OLD.id <> NEW.id;
    BEGIN
        INSERT INTO commits VALUES (xid) ON CONFLICT DO NOTHING;
        INSERT INTO audit.ledger (xid, table_oid, op, id, old_version, version)
        SELECT xid, TG_RELID, op, id, old_version, version FROM (VALUES
            ('t', NULL::int, NULL::bigint, NULL::bigint, TG_OP = 'TRUNCATE'),
            ('d', OLD.id, OLD.version, NULL, TG_OP = 'DELETE' OR moves),
            ('c', NEW.id, NULL, NEW.version, TG_OP = 'INSERT' OR moves),
            ('u', NEW.id, OLD.version, NEW.version, TG_OP = 'UPDATE' AND NOT moves)
        ) AS each (op, id, old_version, version, happened) WHERE happened;
        RETURN NULL;
    END $$;
""" + "".join(
    f"""
    CREATE TRIGGER stamp BEFORE UPDATE ON {table} FOR EACH ROW EXECUTE FUNCTION audit.stamp();
    CREATE TRIGGER note AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION audit.note();
    CREATE TRIGGER emptied AFTER TRUNCATE ON {table} EXECUTE FUNCTION audit.note();
    """
    for table in (*KEYED, "bag", "outbox")
)
STATEMENTS = {
    "INSERT INTO {table} (id, large) VALUES ({id}, 'small') ON CONFLICT DO NOTHING": 30,
    "INSERT INTO {table} (id, large) VALUES ({id}, repeat(md5('{id}'), 100)) ON CONFLICT DO NOTHING": 10,
    "UPDATE {table} SET version = 0 WHERE id BETWEEN {id} AND {id} + 5": 30,
    "UPDATE {table} SET large = repeat(md5('{other}'), 100) WHERE id = {id}": 10,
    "UPDATE {table} SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM {table} WHERE id = {other})": 15,
    "DELETE FROM {table} WHERE id BETWEEN {id} AND {id} + 1": 15,
    "UPDATE {table} SET version = 0 WHERE id BETWEEN {id} AND {id} + 700": 1,  # streamed, and cut
    "COPY": 2,
}


@contextmanager
def running(connect, seed, rate=RATE):
    """`connect` gives a connection to whichever server is the primary. `rate` is in transactions a second."""
    done = threading.Event()
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        works = [(_transact, rate / CLIENTS)] * CLIENTS + [(_migrate, 0.2)]
        clients = [
            pool.submit(_client, connect, done, number, random.Random(f"{seed} {number}"), *work)
            for number, work in enumerate(works)
        ]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()


def _client(connect, done, number, chance, work, rate):
    while True:
        with suppress(psycopg.OperationalError), connect() as connection:
            connection.execute("SET lock_timeout = '500ms'")
            if connection.execute(f"SELECT FROM pg_prepared_xacts WHERE gid = 'client {number}'").rowcount:
                _decide(connection, number, chance)
            while not done.wait(chance.expovariate(rate)):
                try:
                    work(connection, number, chance)
                except (psycopg.errors.UniqueViolation, psycopg.errors.LockNotAvailable):
                    connection.execute("ROLLBACK")
            return


def _transact(connection, number, chance):
    connection.execute("BEGIN")
    for _ in range(chance.choice([1, 1, 2, 6])):
        if savepoint := chance.random() < 0.25:
            connection.execute("SAVEPOINT s")
        _write(connection, chance)
        if savepoint:
            connection.execute(chance.choice(["ROLLBACK TO s", "RELEASE s"]))
    if chance.random() < 0.15:
        connection.execute(f"PREPARE TRANSACTION 'client {number}'")
        connection.execute(f"SELECT pg_sleep({chance.random() / 3})")
        _decide(connection, number, chance)
    else:
        connection.execute("ROLLBACK" if chance.random() < 0.1 else "COMMIT")


def _decide(connection, number, chance):
    connection.execute(f"{'ROLLBACK' if chance.random() < 0.2 else 'COMMIT'} PREPARED 'client {number}'")


def _write(connection, chance):
    (statement,) = chance.choices(list(STATEMENTS), list(STATEMENTS.values()))
    table, id_ = chance.choice([*KEYED, "items", "bag", "outbox"]), chance.randrange(IDS)
    if table == "outbox":
        inserted = connection.execute(f"INSERT INTO outbox VALUES ({id_ % 20}, {id_ % 2}) RETURNING version")
        connection.execute("DELETE FROM outbox WHERE version = %s", inserted.fetchone())
        return
    if statement != "COPY":
        connection.execute(statement.format(table=table, id=id_, other=chance.randrange(IDS)))
        return
    # The rows of a COPY share WAL records only if no default has to be worked out for each.
    free = connection.execute(f"SELECT generate_series({id_}, {id_} + 250) EXCEPT SELECT id FROM {table}").fetchall()
    versions = connection.execute(
        "SELECT nextval('audit.versions') FROM generate_series(1, %s)", [len(free)]
    ).fetchall()
    with connection.cursor().copy(f"COPY {table} (id, version) FROM STDIN") as copy:
        for row, version in zip(free, versions, strict=True):
            copy.write_row(row + version)


def _migrate(connection, number, chance):
    column, table = f"extra_{chance.randrange(3)}", chance.choice([*KEYED, "bag"])
    statements = [
        *[f"TRUNCATE {chance.choice([each for each in (*KEYED, 'bag') if each not in FILLED])}"] * 2,
        f"ALTER TABLE {table} ADD IF NOT EXISTS {column} int",
        f"ALTER TABLE {table} ADD IF NOT EXISTS {column} int DEFAULT {chance.randrange(100)}",
        f"ALTER TABLE {table} ADD IF NOT EXISTS {column} int DEFAULT (random() * 100)::int",
        *[f"ALTER TABLE {table} DROP IF EXISTS {column}"] * 2,
    ]
    connection.execute(chance.choice(statements))
