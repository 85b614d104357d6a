"""Backfills, `verify` and the stream, from a real standby."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from connector.postgres.standby_tables import PAUSE_RATIO
from tests.support import backfills
from tests.support.load import churn, fill
from tests.support.waiting import holds_for, wait_for

pytestmark = [pytest.mark.long, pytest.mark.local_servers]

ROWS = 20_000


def standby_for(cluster, section, setting, **settings):
    settings = {"hot_standby_feedback": "on", **settings}
    standby = cluster.started(cluster.primary.standby("standby", **settings))
    cluster.rig.configure(**{section: {setting: standby.dsn(cluster.rig.name)}})
    return standby


def ask(rig, server, query):
    with server.connect(rig.name) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


def test_backfills_end_equal_under_writes_and_kills_and_the_primary_sends_no_row(cluster):
    rig = cluster.rig
    standby_for(cluster, "backfill", "dsn")
    cluster.set("log_statement", "all")
    rig.configure(backfill={"workers": 3})
    backfills.under_load_through_kills(rig, ROWS, kills=2)
    connector = rig.start()
    with churn(rig, ROWS):
        assert rig.verify()["public.t"]["outcome"] == "equal"
    rig.sql("TRUNCATE t; INSERT INTO t VALUES (2, 0)")
    rig.wait_for_log(connector, "sweep of public.t is finished")
    assert len(rig.replay("t")) == 1
    log = cluster.primary.process.output()
    assert ("pg_current_snapshot" in log, "COPY (" in log) == (True, False)


def test_a_standby_that_is_behind_or_away_delays_only_the_backfill(cluster):
    rig = cluster.rig
    fill(rig, 1000)
    standby = standby_for(cluster, "backfill", "dsn")
    cluster.wait_for_replay(standby)
    ask(rig, standby, "SELECT pg_wal_replay_pause()")
    wait_for(lambda: ask(rig, standby, "SELECT pg_get_wal_replay_pause_state()") == [("paused",)], "the pause")
    rig.sql("UPDATE t SET v = 1; DELETE FROM t WHERE id = 2")
    connector = rig.start(backfilled=False)
    rig.wait_for_status(lambda status: "standby to catch up" in str(status))
    rig.sql("UPDATE t SET v = 2 WHERE id = 4")
    rig.wait_for_events("t", 1)
    holds_for(1, lambda: _assert_ops(rig, ["u"]))
    standby.stop()
    rig.sql("UPDATE t SET v = 3 WHERE id = 4")
    rig.wait_for_events("t", 2)
    rig.wait_for_status(lambda status: "waits for the standby (" in str(status))
    standby.start()
    rig.wait_for_log(connector, "is finished")
    assert "Starting again" not in rig.stop(connector)
    rig.assert_topic_equals_table("t")


def test_a_standby_that_does_not_answer_is_left_alone_for_longer_than_it_was_waited_for(cluster):
    rig = cluster.rig
    fill(rig, 10)
    rig.sql("CREATE TABLE keyless AS SELECT generate_series(1, 3000) n; ALTER TABLE keyless REPLICA IDENTITY FULL")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dsn = f"host=127.0.0.1 port={silent.getsockname()[1]} connect_timeout=2"
        rig.configure(backfill={"dsn": dsn, "rows_per_second": 1000})
        connector = rig.start(backfilled=False)
        silent.settimeout(120)
        # One try connects twice: first for a standby, and then for any server.
        tries = [(silent.accept()[0], time.monotonic()) for _ in range(3)]
        rig.wait_for_log(connector, "backfill of public.keyless is finished")
        for connection, _ in tries:
            connection.close()
    assert tries[2][1] - tries[1][1] > 2 * PAUSE_RATIO


def test_a_steady_lag_stops_neither_a_backfill_nor_verify(cluster):
    rig = cluster.rig
    fill(rig, ROWS)
    standby_for(cluster, "backfill", "dsn", recovery_min_apply_delay="1s")
    with churn(rig, ROWS):
        rig.start()
        assert rig.verify()["public.t"]["outcome"] == "equal"


def _assert_ops(rig, ops):
    assert [event.op for event in rig.events("t", settled=False)] == ops


def test_a_recovery_conflict_costs_one_chunk(cluster):
    rig = cluster.rig
    fill(rig, 2000)
    rig.sql("""
        CREATE FUNCTION slow_at(id int) RETURNS bool LANGUAGE sql AS
        $$ SELECT id <> 3000 OR EXISTS (SELECT FROM public.t WHERE v = 1) OR pg_sleep(60)::text = '' $$
    """)
    standby = standby_for(cluster, "backfill", "dsn", hot_standby_feedback="off", max_standby_streaming_delay="0")
    rig.configure(tables=[{"table": "t", "backfill": False}], kafka={"max_transaction_records": 400})
    connector = rig.start()
    rig.command("backfill", "t", "--where", "public.slow_at(id)")
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND query_start < now() - interval '3 s'"
    wait_for(lambda: ask(rig, standby, sleeping), "a long read")
    rig.sql("UPDATE t SET v = 1 WHERE id = 2")
    rig.sql("VACUUM t")
    rig.wait_for_log(connector, "conflict with recovery")
    rig.wait_for_log(connector, "is finished")
    assert "Starting again" not in rig.stop(connector)
    backfills.assert_backfilled_once(rig, 2000)


def test_a_server_that_is_no_standby_of_the_primary_is_refused(cluster):
    rig = cluster.rig
    fill(rig, 10)
    promoted = standby_for(cluster, "backfill", "dsn")
    assert "No problems" in rig.command("check")
    promoted.promote()
    assert "is on timeline 2, and the primary on 1" in rig.command("check", exit_code=1)
    rig.configure(backfill={"dsn": cluster.new_server().dsn()})
    for output in (rig.command("check", exit_code=1), rig.run(exit_code=1)):
        assert "The standby of `backfill.dsn`: It has the database postgres in the cluster" in output
    assert rig.events("t") == []
    rig.configure(backfill={"dsn": "host='"})
    assert "backfill.dsn: is not a connection string" in rig.run(exit_code=2)


@pytest.mark.postgres_since(16)
def test_the_stream_is_exact_under_writes_and_kills_and_the_primary_has_no_slot(cluster):
    rig = cluster.rig
    standby = standby_for(cluster, "postgres", "stream_dsn")
    assert "The slot is on the standby" in rig.command("check")
    rig.configure(backfill={"dsn": standby.dsn(rig.name)})
    backfills.under_load_through_kills(rig, ROWS, kills=2)
    positions = [event.position for event in rig.events("t") if event.op in ("c", "u")]
    assert len(positions) == len(set(positions))
    connector = rig.start()
    assert rig.wait_for_status(lambda status: status["state"] in ("idle", "streaming") and status["slot"])
    rig.reload(connector, backfill={"workers": 2})
    standby.crash()
    rig.sql("INSERT INTO t VALUES (-1, 0)")
    standby.start()
    wait_for(lambda: -1 in [event.key["id"] for event in rig.events("t", settled=False)], "the row")
    assert rig.verify()["public.t"]["outcome"] == "equal"
    rig.stop(connector)
    slots = "SELECT slot_name FROM pg_replication_slots WHERE slot_type = 'logical'"
    assert (rig.sql(slots), ask(rig, standby, slots)) == ([], [(rig.name,)])
    rig.command("teardown", "--yes")
    assert ask(rig, standby, slots) == []


def test_check_says_when_a_standbys_setting_leads_to_the_primary(rig):
    dsn = rig.settings["postgres"]["dsn"]
    rig.configure(postgres={"stream_dsn": dsn}, backfill={"dsn": dsn})
    said = " ".join(rig.command("check").split())
    assert (said.count("leads to the primary"), "would not survive a failover" in said) == (2, True)
    rig.start()
    rig.wait_for_status(lambda status: status["failover"])


@pytest.mark.postgres_since(16)
def test_the_status_names_a_standby_whose_replay_is_paused(cluster):
    rig = cluster.rig
    fill(rig, 1)
    standby = standby_for(cluster, "postgres", "stream_dsn")
    rig.start()
    ask(rig, standby, "SELECT pg_wal_replay_pause()")
    rig.wait_for_status(lambda status: status["state"] == "stuck" and "replay is paused" in status["reason"])
    ask(rig, standby, "SELECT pg_wal_replay_resume()")
    rig.wait_for_status(lambda status: status["state"] == "idle")


@pytest.mark.postgres_since(16)
def test_the_stream_goes_on_when_its_standby_is_promoted(cluster):
    rig = cluster.rig
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    standby = standby_for(cluster, "postgres", "stream_dsn")
    hosts = ",".join(f"127.0.0.1:{server.port}" for server in (cluster.primary, standby))
    rig.configure(postgres={"dsn": f"postgresql://postgres:{standby.password}@{hosts}/{rig.name}"})
    connector = rig.start()
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 1)
    # The old primary still answers, so only the timeline shows what has happened.
    standby.promote()
    ask(rig, standby, "INSERT INTO t VALUES (2)")
    rig.wait_for_log(connector, "is on timeline 2, and the primary on 1")
    assert rig.ids("t") == [1]
    cluster.primary.crash()
    cluster.use(standby)
    rig.wait_for_events("t", 2)
    rig.stop(connector)
    assert (rig.ids("t"), len(rig.journal("failover"))) == ([1, 2], 1)


@pytest.mark.postgres_since(16)
def test_a_connector_moves_its_stream_to_a_standby_with_no_backfill(cluster):
    rig = cluster.rig
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY)")
    rig.run()
    standby = standby_for(cluster, "postgres", "stream_dsn", hot_standby_feedback="off")
    assert "hot_standby_feedback is off" in rig.run(exit_code=1)
    ask(rig, standby, "ALTER SYSTEM SET hot_standby_feedback = on")
    ask(rig, standby, "SELECT pg_reload_conf()")
    wait_for(lambda: ask(rig, standby, "SHOW hot_standby_feedback") == [("on",)], "the setting")
    assert "is gone" in rig.run(exit_code=3)

    dsn = rig.settings["postgres"]["stream_dsn"]
    rig.configure(postgres={"stream_dsn": None})
    rig.sql("INSERT INTO t DEFAULT VALUES")
    with ThreadPoolExecutor() as pool:
        made = pool.submit(ask, rig, standby, f"SELECT pg_create_logical_replication_slot('{rig.name}', 'pgoutput')")
        wait_for(lambda: rig.sql("SELECT pg_log_standby_snapshot(), pg_current_xact_id()") and made.done(), "the slot")
    rig.run()
    old = rig.start()
    rig.configure(postgres={"stream_dsn": dsn})
    assert "is running" in rig.command("teardown", "--yes", exit_code=1)
    rig.wait_for_log(new := rig.spawn(), "Waiting for the instance that is running")
    rig.stop(old)
    rig.sql("INSERT INTO t DEFAULT VALUES")
    rig.wait_for_events("t", 2)
    rig.configure(postgres={"stream_dsn": None})
    assert "is running" in rig.command("recover", exit_code=1)
    assert "The primary has a slot" in rig.stop(new)
    rig.configure(postgres={"stream_dsn": dsn})
    assert rig.ops("t") == [("c", {"id": 1}), ("c", {"id": 2})]
    assert "The primary has a slot" in rig.command("check")


def test_an_old_standby_cannot_send_the_stream(cluster):
    standby_for(cluster, "postgres", "stream_dsn")
    is_old = cluster.rig.version < 16
    assert ("decoding on a standby needs 16" in cluster.rig.command("check", exit_code=int(is_old))) == is_old
