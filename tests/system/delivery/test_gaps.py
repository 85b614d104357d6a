"""Whatever may have lost changes ends in exit 3, and nothing is touched."""

import pytest

from tests.support.waiting import wait_for


@pytest.fixture
def rig(rig):
    """One row is delivered, and a second is still only in WAL."""
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    rig.sql("INSERT INTO t VALUES (1)")
    rig.run()
    rig.wait_for_free_slot()
    rig.sql("INSERT INTO t VALUES (2)")
    return rig


def assert_gap(rig, words):
    def world():
        sizes = {topic: rig.judge.log_size(topic) for topic in rig.our_topics() if not topic.endswith(".status")}
        return sizes, rig.slot("confirmed_flush_lsn"), rig.sql("SELECT oid FROM pg_publication")

    before = world()
    assert words in rig.run(exit_code=3)
    assert world() == before


def test_a_dropped_slot_is_a_gap(rig):
    rig.sql("SELECT pg_drop_replication_slot(%s)", [rig.name])
    assert_gap(rig, "is gone")


def test_a_slot_made_again_is_a_gap(rig):
    rig.sql("SELECT pg_drop_replication_slot(%s)", [rig.name])
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.name])
    assert_gap(rig, "advanced or made again")


def test_an_advanced_slot(rig):
    rig.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [rig.name])
    assert_gap(rig, "advanced or made again")


def test_an_invalidated_slot_is_a_gap(rig):
    def write_past_the_limit():
        rig.sql("SELECT pg_logical_emit_message(true, 'filler', ''); SELECT pg_switch_wal()")
        rig.sql("CHECKPOINT")
        return rig.slot("wal_status") == "lost"

    with rig.server_setting("max_slot_wal_keep_size", "1MB"):
        wait_for(write_past_the_limit, "the slot's loss")
    assert_gap(rig, "invalidated")


@pytest.mark.parametrize(("suffix", "words"), [("checkpoint", "no checkpoint"), ("tables", "has lost records")])
def test_a_lost_topic_of_our_own(rig, suffix, words):
    rig.delete_topic(f"{rig.name}.{suffix}")
    assert_gap(rig, words)


def test_a_dropped_publication_is_a_gap(rig):
    rig.sql(f"DROP PUBLICATION {rig.name}")
    assert_gap(rig, "was dropped")


def test_a_publication_that_was_away_for_a_change_is_a_gap(rig):
    rig.sql(f"DROP PUBLICATION {rig.name}")
    rig.sql("INSERT INTO t VALUES (3)")
    after_the_loss = rig.wal_lsn()
    rig.sql(f"CREATE PUBLICATION {rig.name} FOR TABLE t")
    rig.sql("INSERT INTO t VALUES (4)")
    assert "did not exist when a change was written" in rig.run(exit_code=3)
    assert rig.slot_lsn() < after_the_loss
    assert {"id": 4} not in [event.key for event in rig.events("t")]


def test_a_slot_older_than_the_publication_is_used_from_the_present_on(make_rig):
    rig = make_rig()
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.name])
    rig.sql("INSERT INTO t VALUES (1)")
    straddler = rig.connect()
    straddler.execute("BEGIN; INSERT INTO t VALUES (2)")
    connector = rig.spawn()
    rig.wait_for_log(connector, "Waiting for the transaction")
    straddler.execute("COMMIT")
    rig.wait_for_log(connector, "No backfill or sweep is left")
    rig.sql("INSERT INTO t VALUES (3)")
    assert [(event.op, event.key["id"]) for event in rig.wait_for_events("t", 3)] == [("r", 1), ("r", 2), ("c", 3)]


def test_the_wrong_database_is_noticed_before_the_right_connector_is_fenced(rig, make_rig):
    connector, stray = rig.start(), make_rig()
    stray.configure(name=rig.name)
    assert "The checkpoint is of the database" in stray.run(exit_code=3)
    rig.sql("INSERT INTO t VALUES (3)")
    rig.wait_for_events("t", 3)
    assert "WARNING" not in rig.stop(connector)


def test_another_publication_cannot_continue_the_checkpoint(rig):
    rig.configure(postgres={"publication": "other"})
    assert f"set it back to {rig.name}" in rig.run(exit_code=2)
