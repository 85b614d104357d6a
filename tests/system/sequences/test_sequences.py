import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from connector.config import ConfigFile
from connector.postgres import sequences as reading
from tests.support.outages import frozen_pids
from tests.support.waiting import wait_for


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY)")
    rig.configure(sequences=["owned"])
    return rig


def history(rig, name="t_id_seq"):
    events = rig.own_events("sequences", settled=False)
    return [(event["last_value"], event["reset"]) for event in events if event and event["name"] == name]


def published(rig):
    """As a consumer that keeps the last event of each key has them."""
    last = {(e.key["schema"], e.key["name"]): e.value for e in rig.judge.events(f"{rig.name}.sequences", settled=False)}
    return {".".join(name): value["last_value"] for name, value in last.items() if value}


def insert(rig, count):
    rig.sql(f"INSERT INTO t SELECT FROM generate_series(1, {count})")


def wait_for_value(rig, value, name="t_id_seq", *, reset=False):
    wait_for(lambda: history(rig, name)[-1:] == [(value, reset)], f"{name} at {value}")


def test_names_patterns_and_owned_with_descending_and_cached_ones(rig):
    rig.sql("""
        CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE "it's\\odd" CACHE 20; CREATE SEQUENCE unwanted;
        CREATE SEQUENCE shared; CREATE SEQUENCE unused_x;
        CREATE TABLE u (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, n int DEFAULT nextval('shared'));
        INSERT INTO u DEFAULT VALUES; SELECT nextval('down'), nextval('unwanted'), nextval('"it''s\\odd"')
    """)
    rig.configure(sequences=["owned", "down", "it*", "unused_*"])
    rig.run()
    rig.sql("SELECT nextval('down')")
    rig.run()
    assert history(rig, "down") == [(-1, False), (-2, False)]
    latest = {event["name"]: (event["last_value"], event["increment"]) for event in rig.own_events("sequences")}
    assert latest == {"down": (-2, -1), "it's\\odd": (20, 1), "shared": (1, 1), "u_id_seq": (1, 1)}
    assert "public.down" in rig.command("sequences")

    rig.sql("""ALTER SEQUENCE down RESTART; ALTER SEQUENCE "it's\\odd" RESTART""")
    rig.sql(rig.command("sequences", "--sql"))
    assert rig.connect().execute("""SELECT nextval('down'), nextval('"it''s\\odd"')""").fetchall() == [(-3, 21)]


def test_a_value_commits_with_the_rows_that_it_numbered(rig):
    connector = rig.start()
    for round_ in range(1, 21):
        insert(rig, 5)
        if round_ == 10:
            connector.end()
            connector = rig.start()
        highest = rig.wait_for_events("t", 5 * round_)[-1].key["id"]
        assert history(rig)[-1][0] >= highest
    assert history(rig) == sorted(set(history(rig)))
    rig.sql("CREATE TABLE later (id serial PRIMARY KEY); INSERT INTO later DEFAULT VALUES")
    rig.wait_for_events("later", 1)
    assert history(rig, "later_id_seq") == [(1, False)]


@pytest.mark.long
def test_setting_one_back_is_a_reset_also_while_the_connector_is_down(rig):
    rig.sql("CREATE SEQUENCE ring MAXVALUE 3 CYCLE")
    rig.configure(sequences=["owned", "ring"])
    connector = rig.start()
    insert(rig, 100)
    rig.sql("SELECT nextval('ring') FROM generate_series(1, 3)")
    wait_for_value(rig, 3, "ring")
    rig.sql("SELECT nextval('ring'), setval('t_id_seq', 50)")
    wait_for_value(rig, 1, "ring", reset=True)
    wait_for_value(rig, 50, reset=True)
    rig.sql("SELECT nextval('t_id_seq')")
    wait_for_value(rig, 51)
    wait_for(lambda: rig.checkpoints(settled=False)[-1]["sequence_floors"] == {}, "the values to be durable")
    rig.stop(connector)
    rig.sql("ALTER SEQUENCE t_id_seq RESTART WITH 7")
    rig.run()
    assert history(rig)[-2:] == [(51, False), (7, True)]


@pytest.mark.local_servers
def test_a_value_that_a_crash_undid_is_neither_a_reset_nor_taken_back(rig):
    connector, postgres = rig.start(), rig.sandbox.postgres
    insert(rig, 1)
    wait_for_value(rig, 1)
    idlers = "backend_type IN ('walwriter', 'background writer', 'autovacuum launcher')"
    pids = [pid for (pid,) in rig.sql(f"SELECT pid FROM pg_stat_activity WHERE {idlers}")]
    with frozen_pids(pids):  # so that nothing writes the open transaction's WAL
        rig.connect().execute("BEGIN; SELECT nextval('t_id_seq') FROM generate_series(1, 1000)")
        wait_for_value(rig, 1001)
        postgres.process.send(signal.SIGQUIT)
        for pid in pids:  # or they could thaw, and write, before the postmaster has passed the signal on
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGQUIT)
    postgres.crash()
    postgres.start()
    rig.reconnect()
    insert(rig, 1)
    assert rig.wait_for_events("t", 2)[-1].key["id"] < 1001, "the crash undid nothing"
    insert(rig, 1000)
    rig.wait_for_events("t", 1002)
    rig.stop(connector)
    assert history(rig) == sorted(set(history(rig)))
    assert history(rig)[-1] == (rig.value("SELECT last_value FROM t_id_seq"), False)
    assert not any(reset for _, reset in history(rig))


def test_a_locked_sequence_holds_up_neither_rows_nor_others(rig):
    rig.sql("CREATE SEQUENCE locked")
    rig.configure(sequences=["owned", "locked"])
    connector = rig.start()
    holder = rig.connect()
    holder.execute("BEGIN; SELECT nextval('locked'); DROP SEQUENCE locked")
    insert(rig, 3)
    rig.wait_for_events("t", 3)
    assert history(rig)[-1] == (3, False)
    rig.stop(connector)
    cut_over = rig.spawn("--until", "now")
    rig.wait_for_log(cut_over, "Streaming")
    rig.wait_for_log(cut_over, f"a lock that process {holder.info.backend_pid} holds")
    holder.execute("ROLLBACK")
    assert "is locked" in rig.finish(cut_over)
    assert history(rig, "locked") == [(1, False)]


def test_a_missing_privilege_or_sequence_is_an_error_before_anything_is_made(rig):
    role = rig.connect_as_role()
    rig.sql(f"CREATE SEQUENCE secret; ALTER TABLE t OWNER TO {role}")
    rig.configure(sequences=["secret"])
    assert "GRANT SELECT ON SEQUENCE public.secret" in rig.run(exit_code=1)
    rig.configure(sequences=["secrte"])
    assert "did you mean public.secret?" in rig.run(exit_code=2)
    rig.assert_nothing_was_made()


@pytest.mark.parametrize("is_running", [True, False])
def test_the_cut_over_runs_clean_after_drops_renames_and_swaps(rig, is_running):
    starts = {"dropped": 1, "renamed": 2, "moved": 3, "again": 40, "low": 5, "high": 60}
    for name, start in starts.items():
        rig.sql(f"CREATE SEQUENCE {name}; SELECT setval('{name}', {start})")
    rig.configure(sequences=["*.*"])
    connector = rig.start()
    wait_for(lambda: len(published(rig)) == len(starts), "the first values")
    wait_for(lambda: rig.checkpoints(settled=False)[-1]["sequence_floors"] == {}, "the values to be durable")
    if not is_running:
        rig.stop(connector)
    rig.sql("""
        DROP SEQUENCE dropped; ALTER SEQUENCE renamed RENAME TO anew;
        CREATE SCHEMA other; ALTER SEQUENCE moved SET SCHEMA other;
        DROP SEQUENCE again; CREATE SEQUENCE again MAXVALUE 9; SELECT setval('again', 4);
        ALTER SEQUENCE low RENAME TO aside; ALTER SEQUENCE high RENAME TO low; ALTER SEQUENCE aside RENAME TO high
    """)
    if not is_running:
        rig.run()
    expected = {"public.anew": 2, "other.moved": 3, "public.again": 4, "public.low": 60, "public.high": 5}
    wait_for(lambda: published(rig) == expected, "the new names", deadline_s=30)
    assert (history(rig, "again")[-1], history(rig, "high")[-1]) == ((4, True), (5, True))
    rig.sql(rig.command("sequences", "--sql"))


@pytest.mark.any_postgres
def test_one_that_left_the_config_is_left_out_of_the_cut_over(rig):
    rig.sql("CREATE SEQUENCE a; CREATE SEQUENCE b; SELECT nextval('a'), nextval('b')")
    rig.configure(sequences=["a", "b"])
    rig.run()
    rig.configure(sequences=["a"])
    rig.run()
    assert published(rig) == {"public.a": 1}
    rig.configure(sequences=[])
    assert "lists no sequences" in rig.command("sequences", "--sql", exit_code=1)


@pytest.mark.long
@pytest.mark.any_postgres
def test_a_named_one_that_was_dropped_stops_no_start_but_a_new_misspelt_one_does(rig):
    rig.sql("CREATE SEQUENCE tickets; CREATE SEQUENCE orders; SELECT nextval('tickets')")
    rig.configure(sequences=["tickets"])
    rig.run()
    rig.sql("DROP SEQUENCE tickets")
    rig.run()
    assert published(rig) == {}
    assert "No sequence matches tickets" in rig.run()
    rig.configure(sequences=["odrers"])
    assert "did you mean public.orders?" in rig.run(exit_code=2)


def test_owned_includes_the_default_of_a_domain(rig):
    rig.sql("""
        CREATE SEQUENCE tickets; CREATE DOMAIN ticket int DEFAULT nextval('tickets'); CREATE DOMAIN nested ticket;
        CREATE TABLE u (id nested PRIMARY KEY); INSERT INTO u DEFAULT VALUES
    """)
    rig.run()
    assert published(rig) == {"public.tickets": 1}


def test_the_reader_holds_no_lock_while_it_waits_for_one(rig, monkeypatch):
    monkeypatch.setattr(reading, "LOCK_TIMEOUT", "60s")  # so that the moment can be looked at
    rig.sql("CREATE SEQUENCE a; CREATE SEQUENCE b")
    migration = rig.connect()
    settings = ConfigFile(rig.config_path).settings().postgres
    with closing(reading.SequenceReader(settings, {})) as reader, ThreadPoolExecutor() as pool:
        a, b = sorted(reader.listing([]), key=lambda sequence: sequence.name)[:2]
        migration.execute("BEGIN; DROP SEQUENCE b")
        values = pool.submit(reader.values, [a, b])
        try:
            wait_for(lambda: rig.sql(f"SELECT 1 FROM pg_locks WHERE relation = {b.oid} AND NOT granted"), "the wait")
            migration.execute("SET LOCAL lock_timeout = '100ms'; DROP SEQUENCE a")
        finally:
            migration.execute("ROLLBACK")
        assert values.result().keys() == {a.oid, b.oid}
