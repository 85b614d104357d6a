"""Writers that go on beside a backfill, and commits that stay invisible."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg

from tests.support.waiting import wait_for


def fill(rig, rows, table="t"):
    """Even keys only, so that there is room between them."""
    rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, v int)")
    rig.sql(f"INSERT INTO {table} SELECT 2 * n, 0 FROM generate_series(1, {rows}) n; ANALYZE {table}")


@contextmanager
def churn(rig, rows, seed=1):
    """Inserts, updates, deletes and key changes all over a table from `fill`, until the block ends."""
    done, span = threading.Event(), max(2, rows // 2000)
    statements = [
        "INSERT INTO t VALUES (%(key)s, 0) ON CONFLICT DO NOTHING",
        f"UPDATE t SET v = v + 1 WHERE id BETWEEN %(key)s AND %(key)s + {span}",
        "DELETE FROM t WHERE id = %(key)s",
        "UPDATE t SET id = %(other)s WHERE id = %(key)s",
    ]

    def write(connection, chance):
        while not done.wait(0.01):
            with suppress(psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected), connection.transaction():
                for statement in chance.choices(statements, k=3):
                    keys = {"key": chance.randrange(2 * rows), "other": chance.randrange(2 * rows)}
                    connection.execute(statement, keys)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, rig.connect(), random.Random(seed + number)) for number in range(2)]
        try:
            yield
        finally:
            done.set()
        for writer in writers:
            writer.result()


@contextmanager
def absent_standby(rig):
    """Gives a function whose commits are in WAL, and so streamed, but stay invisible until the block ends."""

    def commit_invisibly(statement):
        connection = rig.connect()
        connection.execute("SET synchronous_commit = on")
        held.append(pool.submit(connection.execute, statement))
        waiting = f"SELECT wait_event = 'SyncRep' FROM pg_stat_activity WHERE pid = {connection.info.backend_pid}"
        wait_for(lambda: rig.value(waiting), "the commit to wait for the standby")

    rig.sql(f"ALTER DATABASE {rig.name} SET synchronous_commit = local; SET synchronous_commit = local")
    held = []
    with ThreadPoolExecutor() as pool, rig.server_setting("synchronous_standby_names", "ghost"):
        # Commits begin to wait once the checkpointer has seen the setting.
        rig.sql("CHECKPOINT")
        yield commit_invisibly
    for commit in held:
        commit.result()
