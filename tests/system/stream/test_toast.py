"""The last event of a live key is complete, though PostgreSQL does not send a large value that was left alone."""

import signal

import pytest

from tests.support.load import absent_standby
from tests.support.outages import frozen_pids
from tests.support.rig import peak_memory_mb
from tests.support.waiting import holds_for, wait_for

LARGE = "x" * 10_000


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, n int, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL")
    rig.sql("INSERT INTO t VALUES (1, 0, %s)", [LARGE])
    return rig


def kinds(event):
    return [(remark["column"], remark["kind"]) for remark in event.value["remarks"]]


@pytest.mark.local_servers
def test_a_value_is_fetched_for_an_update_and_a_key_change(rig):
    rig.sql("CREATE EXTENSION vector; ALTER TABLE t ADD embedding vector(1024)")  # the most that old builds take
    may_be_large = ["body", "embedding"] if rig.version > 14 else ["body"]  # the build for 14 keeps vectors in the row
    rig.sql(f"ALTER TABLE t ALTER {may_be_large[-1]} SET STORAGE EXTERNAL")
    rig.sql("UPDATE t SET embedding = array_fill(0.5, ARRAY[1024])::vector")
    rig.run()
    for change in ("n = 1", "id = 2"):
        rig.sql(f"UPDATE t SET {change}")
        rig.run()
        event = rig.events("t")[-1]
        assert (event.after["body"], event.after["embedding"]) == (LARGE, [0.5] * 1024)
        assert kinds(event) == [(column, "fetched") for column in may_be_large]


def test_the_old_row_has_it_under_full(rig):
    rig.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    rig.run()
    rig.sql("UPDATE t SET n = 1")
    rig.run()
    assert kinds(rig.assert_topic_equals_table("t")[-1]) == []


def test_it_is_marked_unchanged_when_the_row_is_gone(rig):
    rig.run()
    rig.sql("UPDATE t SET n = 1; UPDATE t SET id = 2")
    rig.run()
    update = rig.assert_topic_equals_table("t")[1].value
    assert update["after"] == {"id": 1, "n": 1, "body": None}
    assert update["remarks"] == [{"row": "after", "column": "body", "kind": "unchanged", "text": None}]


def test_a_row_whose_column_has_changed_since_is_read_again(rig):
    rig.sql("ALTER TABLE t ADD other text; UPDATE t SET other = 'not the body'")
    rig.run()
    rig.sql("UPDATE t SET n = 1")
    for old, new in (("body", "spare"), ("other", "body"), ("spare", "other")):
        rig.sql(f"ALTER TABLE t RENAME {old} TO {new}")
    rig.configure(tables=[{"table": "t", "backfill": False}])
    rig.run()
    _, update, read = rig.assert_topic_equals_table("t")
    assert (update.after["body"], kinds(update), read.op) == (None, [("body", "unchanged")], "r")


def test_the_fetch_waits_until_the_change_is_visible(rig):
    connector = rig.start()
    with absent_standby(rig) as commit_invisibly:
        commit_invisibly("UPDATE t SET body = repeat('y', 10000); UPDATE t SET n = 1")
        rig.wait_for_log(connector, "to become visible")
    rig.wait_for_events("t", 3)
    rig.assert_topic_equals_table("t")


@pytest.mark.long
def test_many_are_fetched_in_batches_of_bounded_size(rig):
    rig.sql(
        "INSERT INTO t SELECT n, 0, repeat('x', CASE WHEN n > 1800 THEN 700000 ELSE 3000 END)"
        " FROM generate_series(2, 2000) n"
    )
    rig.configure(tables=[{"table": "t", "backfill": False}])
    connector = rig.start(fresh=True)
    commits = f"SELECT xact_commit FROM pg_stat_database WHERE datname = '{rig.name}'"
    before = rig.value(commits)
    rig.sql("UPDATE t SET n = 1")

    def is_delivered():
        last = rig.checkpoints(settled=False)[-1]
        return last["position"] and not last["cut"]

    wait_for(is_delivered, "all of the update")
    assert peak_memory_mb(connector) < 200
    rig.stop(connector)
    assert rig.value(commits) - before < 500
    assert len(rig.assert_topic_equals_table("t")) == 2000


@pytest.mark.local_servers
def test_a_value_is_fetched_after_its_type_is_renamed_and_only_once_no_crash_can_undo_it(rig):
    rig.sql("CREATE DOMAIN long_text AS text; CREATE TABLE d (id int PRIMARY KEY, n int, big long_text)")
    rig.sql("ALTER TABLE d ALTER big SET STORAGE EXTERNAL; INSERT INTO d VALUES (1, 0, repeat('a', 9000))")
    connector = rig.start()
    rig.sql("ALTER DOMAIN long_text RENAME TO renamed")
    walwriter = [pid for (pid,) in rig.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'")]
    connector.send(signal.SIGSTOP)
    with frozen_pids(walwriter):
        rig.sql("UPDATE d SET n = 1")
        rig.sql("BEGIN; SET LOCAL synchronous_commit = off; UPDATE d SET big = 'not yet durable'; COMMIT")
        written = rig.wal_lsn()
        connector.send(signal.SIGCONT)

        def check():
            published = len(rig.events("d", settled=False)) > 1
            assert not published or rig.value("SELECT pg_current_wal_flush_lsn() - '0/0'") > written - 100

        holds_for(1, check)
    assert rig.wait_for_events("d", 2)[1].after == {"id": 1, "n": 1, "big": "not yet durable"}


def test_a_fetch_runs_no_check_of_the_keys_domain(rig):
    rig.sql("""
        CREATE FUNCTION fine(int) RETURNS bool LANGUAGE sql AS 'SELECT true';
        CREATE FUNCTION is_fine(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN fine($1); END';
        CREATE DOMAIN code AS int CHECK (is_fine(VALUE));
        ALTER TABLE t ALTER id TYPE code;
        ALTER DOMAIN code ADD CHECK (VALUE > 1) NOT VALID
    """)
    rig.run()
    rig.sql("UPDATE t SET n = 1")
    rig.run()
    assert kinds(rig.assert_topic_equals_table("t")[-1]) == [("body", "fetched")]


def test_a_key_that_its_type_no_longer_takes_spoils_no_other_fetch(rig):
    rig.sql("""
        CREATE TYPE mood AS ENUM ('sad', 'glad');
        CREATE TABLE e (id mood PRIMARY KEY, n int, body text);
        ALTER TABLE e ALTER body SET STORAGE EXTERNAL;
        INSERT INTO e VALUES ('sad', 0, repeat('x', 10000)), ('glad', 0, repeat('x', 10000))
    """)
    rig.run()
    rig.sql("UPDATE e SET n = 1; ALTER TYPE mood RENAME VALUE 'sad' TO 'blue'")
    rig.run()
    updates = {event.key["id"]: event.after["body"] for event in rig.events("e") if event.op == "u"}
    assert updates == {"sad": None, "glad": LARGE}


def test_a_fetch_that_waits_names_the_table_and_the_process(rig):
    connector = rig.start()
    migration = rig.connect()
    with frozen_pids([connector.pid]):
        rig.sql("UPDATE t SET n = 1")
        migration.execute("BEGIN; LOCK t /* a private remark */")
    rig.wait_for_log(connector, f"a lock on public.t, which process {migration.info.backend_pid} holds")
    migration.execute("COMMIT")
    assert rig.wait_for_events("t", 2)[1].after["body"] == LARGE
    assert "private" not in rig.stop(connector)


def test_a_hidden_value_is_never_fetched_into_another_field(rig):
    """Each table is swapped out and then altered, so the config's names no longer lead to its columns."""
    changes = {
        "dropped": ["DROP body", "RENAME secret TO body"],
        "renamed": ["RENAME body TO spare", "RENAME secret TO body"],
        "refilled": ["DROP body", "RENAME secret TO body", "ADD secret text"],
    }
    rig.sql("ALTER TABLE t ADD secret text; UPDATE t SET secret = 'classified'")
    for table in changes:
        rig.sql(f"CREATE TABLE {table} (LIKE t INCLUDING ALL); INSERT INTO {table} TABLE t")
    rig.configure(tables=[{"table": table, "exclude": ["secret"]} for table in changes])
    rig.run()
    for table, alterations in changes.items():
        rig.sql(f"UPDATE {table} SET n = 1")
        rig.sql(f"ALTER TABLE {table} RENAME TO old_{table}; CREATE TABLE {table} (LIKE t INCLUDING ALL)")
        for alteration in alterations:
            rig.sql(f"ALTER TABLE old_{table} {alteration}")
    rig.run()
    for table in changes:
        events = rig.events(table)
        (update,) = (event for event in events if event.op == "u")
        # Where the stream's own `body` may be the hidden column, the event has no such field.
        expected = [("body", "unchanged")] if "body" in update.after else []
        assert (update.after.get("body"), kinds(update)) == (None, expected), table
        assert "classified" not in str([event.value for event in events])


def test_a_column_dropped_long_ago_hinders_no_fetch_beside_a_hidden_one(rig):
    rig.sql("ALTER TABLE t DROP n, ADD v int, ADD secret text")
    rig.configure(tables=[{"table": "t", "exclude": ["secret"]}])
    rig.run()
    rig.sql("UPDATE t SET v = 1")
    rig.run()
    assert rig.events("t")[-1].after == {"id": 1, "body": LARGE, "v": 1}
