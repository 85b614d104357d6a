"""Any table's rows reach its topic, without harm to the source."""

import os
import pty
import subprocess
import sys

import pytest

from tests.support.backfills import add_throttled, finish_at_full_speed, rows_sent
from tests.support.load import fill
from tests.support.rig import peak_memory_mb
from tests.support.waiting import wait_for

KEYS = {
    "composite": ("a int, b text, PRIMARY KEY (b, a)", "n % 7, 'k' || n / 7"),
    "collated": ("a text COLLATE linguistic PRIMARY KEY", "(ARRAY['a', 'B', 'é', '_', ' ''\\'])[n % 5 + 1] || n"),
    "folded": ("a citext PRIMARY KEY", "(ARRAY['a', 'B'])[n % 2 + 1] || n"),
    "random": ("a uuid PRIMARY KEY", "md5(n::text)::uuid"),
    "skewed": ("a bigint PRIMARY KEY", "CASE WHEN n % 10 = 0 THEN n * 1e15 ELSE -n END"),
    "timed": ("a timestamptz, b float8, PRIMARY KEY (a, b)", "'epoch'::timestamptz + n % 3 * interval '1 us', 1.0 / n"),
}


@pytest.mark.long
def test_any_key_is_read_once_in_many_chunks(rig):
    # conda-forge builds 14 and 15 without ICU.
    collation = rig.value("SELECT collname FROM pg_collation WHERE collname = 'und-x-icu'") or "POSIX"
    rig.sql(f'CREATE COLLATION linguistic FROM "{collation}"')
    rig.sql("CREATE EXTENSION citext")
    for table, (columns, values) in KEYS.items():
        rig.sql(f"CREATE TABLE {table} ({columns}); INSERT INTO {table} SELECT {values} FROM generate_series(1, 200) n")
    rig.sql("""
        CREATE TABLE parted (id int PRIMARY KEY, v int) PARTITION BY HASH (id);
        CREATE TABLE p0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE p1 (v int, id int NOT NULL);
        ALTER TABLE parted ATTACH PARTITION p1 FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        INSERT INTO parted SELECT n, -n FROM generate_series(1, 200) n;
        CREATE TABLE empty (id int PRIMARY KEY);
    """)
    rig.configure(kafka={"max_transaction_records": 30})
    rig.run()
    for table in (*KEYS, "parted"):
        events = rig.assert_topic_equals_table(table)
        assert [event.op for event in events] == ["r"] * 200
        assert len({event.value["source"]["ordinal"] for event in events}) == 7
        assert {(event.value["source"]["lsn"], event.value["source"]["txId"]) for event in events} == {(0, None)}
    assert rig.events("empty") == []
    assert len(rig.journal("backfill_finished")) == len(KEYS) + 2
    assert "to do" not in rig.run()


@pytest.mark.long
def test_wide_rows_take_little_memory(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t SELECT generate_series(1, 3000), 'narrow'")
    rig.sql("INSERT INTO t SELECT generate_series(3001, 3400), repeat('x', 600000)")
    assert peak_memory_mb(rig.start(fresh=True)) < 200
    assert sum(1 for _ in rig.judge.messages(rig.topic("t"))) == 3400


def test_a_keyless_table_begins_again_and_holds_changes_back(rig):
    rig.sql("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.sql("INSERT INTO t SELECT generate_series(1, 900) / 2")
    rig.configure(backfill={"rows_per_second": 50})
    connector = rig.start(backfilled=False)
    rig.wait_for_events("t", 2)
    rig.sql("DELETE FROM t WHERE n = 400")
    connector.end()
    sent = len(rig.events("t", settled=False))

    earlier = rig.connect()
    earlier.execute("BEGIN; INSERT INTO t VALUES (-1)")
    rig.configure(backfill={"rows_per_second": 250})
    connector = rig.start(backfilled=False)
    earlier.execute("COMMIT")  # held, and seen by the snapshot
    wait_for(lambda: any(event.op == "t" for event in rig.events("t", settled=False)[sent:]), "the second read")
    rig.sql("UPDATE t SET n = -n WHERE n = 440")  # held, and not seen
    rig.wait_for_log(connector, "No backfill or sweep is left")
    rig.stop(connector)
    ops = "".join(event.op for event in rig.assert_topic_equals_table("t"))
    assert ops.rpartition("t")[2] == "r" * 899 + "uu"


@pytest.mark.parametrize("keyed", [True, False])
def test_migrations_pass_a_running_backfill(rig, keyed):
    add_throttled(rig, 600, seconds=6)
    if not keyed:
        rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL")
    connector = rig.start(backfilled=False)
    rig.wait_for_events("t", 2)
    migration = rig.connect()
    migration.execute("SET lock_timeout = '3s'; BEGIN; LOCK TABLE t")
    rig.wait_for_log(connector, "waits for a lock")
    migration.execute("ALTER TABLE t ALTER v TYPE bigint USING v + id; COMMIT")
    migration.execute("VACUUM FULL t")
    rig.stop(connector)
    finish_at_full_speed(rig)
    rig.assert_topic_equals_table("t")


def test_a_chunk_from_before_a_migration_does_not_follow_rows_from_after_it(rig):
    add_throttled(rig, 400, seconds=4)
    connector = rig.start(backfilled=False)
    wait_for(lambda: rows_sent(rig), "the first chunk")
    rig.sql("ALTER TABLE t DROP v; INSERT INTO t VALUES (1)")
    rig.wait_for_log(connector, "No backfill or sweep is left")
    rig.stop(connector)
    has_v = ["v" in event.after for event in sorted(rig.events("t"), key=lambda event: event.position)]
    assert has_v == sorted(has_v, reverse=True)
    assert len(set(has_v)) == 2


def test_row_level_security_is_an_error_with_the_fix(rig):
    fill(rig, 3)
    role = rig.connect_as_role()
    rig.sql(f"ALTER TABLE t OWNER TO {role}, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    assert "BYPASSRLS" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()
    rig.sql(f"ALTER ROLE {role} BYPASSRLS")
    rig.run()
    rig.assert_topic_equals_table("t")
    rig.sql(f"ALTER ROLE {role} NOBYPASSRLS")
    rig.command("backfill", "t")
    assert "BYPASSRLS" in rig.run(exit_code=1)


def test_a_request_is_served_once_whether_the_connector_is_up_or_down(rig):
    fill(rig, 10)
    rig.configure(tables=[{"table": "t", "backfill": False}])
    assert "has never run" in rig.command("backfill", "t", exit_code=1)
    rig.run()
    assert rig.events("t") == []
    rig.command("backfill", "public.t", "--where", "id <= 4 -- the first")
    connector = rig.start()
    rig.command("backfill", "t", "--where", "1 / (id - 20) > 0")
    rig.wait_for_log(connector, "is given up")
    rig.command("backfill", "t")
    rig.wait_for_events("t", 12)
    rig.stop(connector)
    rig.run()
    assert [event.key["id"] for event in rig.assert_topic_equals_table("t")] == [2, 4, *range(2, 22, 2)]


@pytest.mark.any_postgres
def test_a_wrong_request_is_refused_at_once(rig):
    fill(rig, 1, "orders")
    rig.sql("CREATE TABLE bare (n int); ALTER TABLE bare REPLICA IDENTITY FULL")
    rig.run()
    for arguments, said in [
        (["ordres"], "did you mean public.orders?"),
        (["bare", "--where", "n = 1"], "has no key"),
        (["orders", "--where", "true) OR (true"], "--where is wrong"),
    ]:
        assert said in rig.command("backfill", *arguments, exit_code=2)
    assert rig.judge.log_size(f"{rig.name}.commands") == 0


@pytest.mark.any_postgres
def test_turning_backfill_off_calls_one_off(rig):
    add_throttled(rig, 1000, seconds=500)
    rig.stop(rig.start(backfilled=False))
    rig.configure(tables=[{"table": "t", "backfill": False}])
    assert "walferry backfill public.t" in rig.run()
    assert len(rig.events("t")) < 100


@pytest.mark.any_postgres
def test_a_terminal_gets_a_bar(rig):
    add_throttled(rig, 100, seconds=2)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "connector", "run", "-c", rig.config_path, "--until", "now"]
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "150"}) as connector:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):  # how a terminal ends
            while True:
                shown += os.read(screen, 65536)
    os.close(screen)
    assert connector.returncode == 0
    assert all(words in shown.decode() for words in ("━", "of about 100 rows", "left", "100 rows sent"))
