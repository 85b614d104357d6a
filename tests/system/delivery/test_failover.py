"""Real standbys and promotions: either an exact resume, or exit 3 and one command."""

import pytest

from connector.model.wal import Lsn
from tests.support.waiting import wait_for

with_failover_slots = pytest.mark.postgres_since(17)


@pytest.fixture
def rig(cluster):
    cluster.rig.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE pulse (id serial PRIMARY KEY)")
    return cluster.rig


def start_with_synced_slot(cluster):
    standby = cluster.add_standby()
    connector = cluster.rig.start()
    cluster.wait_for_synced_slot(standby)
    return standby, connector


def cut_off(cluster, standby):
    """The standby has all so far, and gets no more. Returns a function that promotes it."""
    cluster.wait_for_replay(standby)
    standby.stop()

    def promote():
        cluster.primary.crash()
        standby.start()
        standby.promote()
        cluster.use(standby)

    return promote


@pytest.mark.long
@with_failover_slots
@pytest.mark.parametrize("two_phase", [False, True])
def test_prepare_on_the_primary_and_commit_on_the_promoted_standby(cluster, rig, two_phase):
    rig.configure(postgres={"two_phase": two_phase}, sequences=["owned"])
    standby, connector = start_with_synced_slot(cluster)
    assert (rig.slot("failover"), rig.slot("two_phase")) == (True, two_phase)
    status = rig.wait_for_status(lambda status: status["failover"] and len(status["failover"]["missing"]) == 1)
    assert (status["failover"]["survives"], status["failover"]["missing"][0][:26]) == (
        "no",
        "synchronized_standby_slots",
    )
    cluster.set("synchronized_standby_slots", "standby")
    rig.wait_for_log(connector, "The slot would survive a failover")

    rig.sql("BEGIN; INSERT INTO t SELECT generate_series(1, 100); PREPARE TRANSACTION 'g'")
    rig.sql("INSERT INTO t VALUES (0)")
    rig.wait_for_events("t", 1)
    cluster.fail_over(standby)
    rig.sql("COMMIT PREPARED 'g'")
    rig.sql("INSERT INTO t VALUES (101); INSERT INTO pulse DEFAULT VALUES")
    rig.wait_for_events("t", 102)
    rig.stop(connector)
    assert rig.ids("t") == list(range(102))
    assert len(rig.journal("failover")) == 1
    values = [(event["last_value"], event["reset"]) for event in rig.own_events("sequences")]
    assert values == sorted(set(values))
    assert values[-1] == (rig.value("SELECT max(id) FROM pulse"), False)
    rig.assert_topic_equals_table("pulse")


@with_failover_slots
def test_a_promotion_that_lost_published_commits_is_a_gap_which_recover_mends(cluster, rig):
    standby, connector = start_with_synced_slot(cluster)
    rig.sql("INSERT INTO t VALUES (1), (2)")
    promote = cut_off(cluster, standby)
    rig.sql("INSERT INTO t VALUES (3); DELETE FROM t WHERE id = 1")
    rig.wait_for_events("t", 5)
    promote()
    rig.sql("INSERT INTO t SELECT generate_series(101, 400)")
    log = rig.finish(connector, 3)
    published = Lsn(rig.checkpoints()[-1]["published_lsn"])
    assert f" to {published} that this server never had" in log
    assert "walferry recover" in rig.command("status", exit_code=1)
    assert "never had" in rig.command("recover")
    rig.run()
    rig.assert_topic_equals_table("t")


@with_failover_slots
@pytest.mark.long
def test_held_changes_that_the_standby_has_are_replayed_once_after_its_promotion(cluster, rig):
    rig.configure(kafka={"topics": {"partitions": 1}})
    standby, connector = start_with_synced_slot(cluster)
    rig.command("pause", "t")
    rig.sql("INSERT INTO t VALUES (1), (2); DELETE FROM t WHERE id = 1")
    rig.wait_for_status(lambda status: status["held_changes"] == 3)
    rig.wait_for_slot()
    cut_off(cluster, standby)()
    rig.sql("INSERT INTO t VALUES (3)")
    rig.wait_for_status(lambda status: status["held_changes"] >= 4)
    rig.command("resume", "t")
    rig.wait_for_phase("t", "streaming")
    rig.stop(connector)
    events = rig.assert_topic_equals_table("t")
    assert [(e.op, e.key["id"]) for e in events if e.value] == [("c", 1), ("c", 2), ("d", 1), ("c", 3)]
    assert len(rig.journal("failover")) == 1


@with_failover_slots
@pytest.mark.long
def test_held_changes_that_the_standby_never_had_are_a_gap_which_recover_mends(cluster, rig):
    rig.sql("INSERT INTO t VALUES (1), (2)")
    standby, connector = start_with_synced_slot(cluster)
    rig.command("pause", "t")
    promote = cut_off(cluster, standby)
    rig.sql("INSERT INTO t VALUES (3); DELETE FROM t WHERE id = 1")
    rig.wait_for_status(lambda status: status["held_changes"] == 2)
    rig.wait_for_slot()
    promote()
    rig.sql("INSERT INTO t SELECT generate_series(101, 400)")
    assert "that this server never had" in rig.finish(connector, 3)
    assert [event.op for event in rig.events("t")] == ["r", "r"]
    assert "2 held changes of public.t will be replayed first" in rig.command("recover")
    rig.command("resume", "t")
    rig.run()
    rig.assert_topic_equals_table("t")


@with_failover_slots
@pytest.mark.long
def test_a_recovery_that_keeps_the_slot_notes_the_failover_before_it(cluster, rig):
    standby, connector = start_with_synced_slot(cluster)
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 1)
    rig.stop(connector)
    cut_off(cluster, standby)()
    rig.sql("INSERT INTO t VALUES (2)")
    assert "go on from the slot" in rig.command("recover")
    assert len(rig.journal("failover")) == 1
    rig.run()
    assert [event.key["id"] for event in rig.assert_topic_equals_table("t") if event.op == "c"] == [1, 2]
    assert len(rig.journal("failover")) == 1


@pytest.mark.long
@with_failover_slots
def test_a_promotion_that_lost_only_idle_advances_skips_nothing(cluster, rig):
    standby, connector = start_with_synced_slot(cluster)
    rig.sql("INSERT INTO t VALUES (0)")
    rig.wait_for_events("t", 1)
    rig.stop(connector)
    promote = cut_off(cluster, standby)
    rig.sql("CREATE SCHEMA other; CREATE TABLE other.u AS SELECT generate_series(1, 20000)")
    rig.run()
    advanced = rig.checkpoints()[-1]["confirm_lsn"]
    promote()
    for id_ in range(1, 301):
        rig.sql(f"INSERT INTO t VALUES ({id_})")
    assert rig.wal_lsn() < advanced
    rig.sql("CREATE SCHEMA other; CREATE TABLE other.u AS SELECT generate_series(1, 40000)")
    rig.run()
    assert rig.ids("t") == list(range(301))


def test_a_promotion_without_the_slot_was_foretold_and_is_a_gap(cluster, rig):
    standby = cluster.add_standby(syncing=False)
    connector = rig.start()
    rig.wait_for_log(connector, "The slot would not survive a failover")
    assert ("sync_replication_slots = on" if rig.version >= 17 else "PostgreSQL 17 or later") in connector.output()
    rig.sql("INSERT INTO t VALUES (1), (2)")
    rig.wait_for_events("t", 2)
    cluster.wait_for_replay(standby)
    cluster.fail_over(standby)
    rig.sql("DELETE FROM t WHERE id = 1; INSERT INTO t VALUES (3)")
    assert "is gone" in rig.finish(connector, 3)
    rig.command("recover")
    rig.run()
    rig.assert_topic_equals_table("t")


def test_a_standby_alone_is_refused_with_the_reason(cluster, rig):
    standby = cluster.add_standby()
    for options in ("", "?target_session_attrs=any"):
        rig.configure(postgres={"dsn": standby.dsn(rig.name) + options})
        assert "The server is a standby" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()


@with_failover_slots
def test_a_slot_that_was_there_becomes_a_failover_slot_and_a_stall_for_a_standby_shows(cluster, rig):
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.name])
    rig.sql("SELECT pg_create_physical_replication_slot('absent', true)")
    rig.start()
    assert rig.slot("failover")
    cluster.set("synchronized_standby_slots", "absent")
    wait_for(lambda: rig.sql("INSERT INTO pulse DEFAULT VALUES") or rig.status().get("state") == "stuck", "a stall")
    assert "synchronized_standby_slots" in rig.status()["reason"]
