"""The application's statements neither fail nor wait for long because of the publication."""

from contextlib import suppress

import psycopg
import pytest

from tests.support.load import fill
from tests.support.outages import frozen
from tests.support.waiting import wait_for


def can_update(rig, table="t"):
    with suppress(psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.InvalidColumnReference):
        rig.sql(f"UPDATE {table} SET v = v + 1")
        return True
    return False


def test_no_table_stays_locked_while_the_next_is_waited_for(rig):
    fill(rig, 0, "first")
    connector = rig.start()
    tables = [f"t{number:02}" for number in range(12)]
    migration = rig.connect()
    rig.stop(connector)
    for table in tables:
        fill(rig, 1, table)
    migration.execute("BEGIN; " + "".join(f"CREATE INDEX ON {table} (v);" for table in tables[1:]))
    connector = rig.spawn()
    held_while_waiting = """
        SELECT count(held.relation) FROM pg_locks wanted
        LEFT JOIN pg_locks held ON held.pid = wanted.pid AND held.granted AND held.relation >= 16384
        WHERE NOT wanted.granted AND wanted.database = (SELECT oid FROM pg_database WHERE datname = current_database())
        GROUP BY wanted.pid
    """
    assert wait_for(lambda: rig.sql(held_while_waiting), "the connector to wait") == [(0,)]
    migration.execute(f"CREATE INDEX ON {tables[0]} (v)")
    holder = f"process {migration.info.backend_pid}"
    rig.wait_for_status(lambda status: sum(holder in each["message"] for each in status["tables"]) >= 11)
    migration.execute("COMMIT")
    for table in tables:
        connector.wait_until(lambda table=table: f"backfill of public.{table} is finished" in connector.output(), table)


@pytest.mark.local_servers
def test_a_table_that_loses_its_identity_leaves_the_publication_without_kafka(rig):
    fill(rig, 2)
    connector = rig.start()
    with frozen(rig.sandbox.kafka):
        rig.sql("INSERT INTO t SELECT -n, 0 FROM generate_series(1, 10) n")
        fill(rig, 1, "needs_a_topic")
        rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
        wait_for(lambda: can_update(rig), "updates to work", deadline_s=14)  # before any request to Kafka gives up
    rig.sql("DELETE FROM t WHERE id = 2; ALTER TABLE t ADD PRIMARY KEY (id)")
    rig.stop(connector)
    rig.run()
    rig.assert_topic_equals_table("t")


@pytest.mark.long
def test_while_a_lock_keeps_it_published_the_status_says_that_writes_fail(rig):
    fill(rig, 2)
    connector = rig.start()
    builder = rig.connect()
    lock = "BEGIN; LOCK t IN SHARE UPDATE EXCLUSIVE MODE"  # as CREATE INDEX CONCURRENTLY does
    builder.execute(f"BEGIN; ALTER TABLE t DROP CONSTRAINT t_pkey; COMMIT; {lock}")
    status = rig.wait_for_status(lambda status: {"blocks_writes", "suspended"} <= set(status["table_problem_counts"]))
    assert f"process {builder.info.backend_pid} holds a lock" in status["warnings"][0]
    assert "out of the publication" not in str(status)
    builder.execute("COMMIT")
    wait_for(lambda: can_update(rig), "updates to work")
    rig.wait_for_status(lambda status: ["out of the publication" in each for each in status["warnings"]] == [True])
    rig.stop(connector)


@pytest.mark.postgres_since(15)
def test_a_table_whose_identity_no_longer_covers_its_filter_leaves_the_publication(rig):
    fill(rig, 2)
    rig.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    rig.configure(tables=[{"table": "t", "where": "v >= 0"}])
    connector = rig.start()
    rig.sql("ALTER TABLE t REPLICA IDENTITY DEFAULT")
    wait_for(lambda: can_update(rig), "updates to work")
    rig.wait_for_log(connector, "out of the publication for now")
    rig.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    rig.stop(connector)
    rig.run()
    rig.assert_topic_equals_table("t")


def test_event_triggers_get_their_search_path_and_our_sql_does_not(rig):
    rig.sql("""
        CREATE SCHEMA app; CREATE TABLE ddl_audit (tag text);
        CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO ddl_audit VALUES (tg_tag); END';
        CREATE TABLE app.t (id int PRIMARY KEY); INSERT INTO app.t VALUES (1);
        CREATE VIEW pg_publication_rel AS SELECT 1 / 0;
        CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION audit()
    """)
    rig.sql(f"ALTER DATABASE {rig.name} SET search_path = public, pg_catalog")
    rig.configure(tables=["app.*"])
    rig.run()
    rig.assert_topic_equals_table("app.t")
    rig.command("teardown", "--yes")
    assert {"ALTER PUBLICATION", "DROP PUBLICATION"} <= {tag for (tag,) in rig.sql("TABLE ddl_audit")}
