"""What must hold once the slot has passed changes that only the held topic has."""

import hmac
import json

import pytest
from confluent_kafka import TopicPartition

from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres

SECRET = "a secret for this test"
HIDING = {"table": "t", "exclude": ["ssn"], "columns": {"email": {"mask": "hash"}}}


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, ssn text, email text, note text); CREATE TABLE u (id int PRIMARY KEY)")
    rig.configure(mask_secret=SECRET, kafka={"topics": {"partitions": 1}})
    return rig


def hold(rig, *statements, table="t"):
    """Leaves these changes in the held topic, with the connector stopped."""
    rig.run()
    rig.command("pause", table)
    for statement in statements:
        rig.sql(statement)
    assert "is paused" in rig.run(exit_code=1)


def row(id_):
    return f"INSERT INTO t VALUES ({id_}, 'ssn-{id_}', 'mail-{id_}', 'note-{id_}')"


def hashed(text):
    return hmac.digest(SECRET.encode(), text.encode(), "sha256").hex()


def test_hidden_values_never_reach_it_and_a_replay_applies_the_present_settings_without_hashing_twice(rig):
    rig.configure(tables=[HIDING])
    swap = "ALTER TABLE t RENAME ssn TO x; ALTER TABLE t RENAME note TO ssn; ALTER TABLE t RENAME ssn TO note"
    hold(rig, row(1), swap, row(2))
    held = rig.held_bytes()
    assert (b"ssn-" in held, b"mail-" in held, b"note-1" in held) == (False, False, True)

    rig.configure(tables=[HIDING | {"exclude": ["ssn", "note"]}])
    rig.command("resume", "t")
    rig.run()
    created = [event.after for event in rig.events("t") if event.op == "c"]
    assert created == [{"id": n, "email": hashed(f"mail-{n}")} for n in (1, 2)]


def test_a_backfill_follows_if_a_removed_or_hashed_value_turns_out_to_be_public(rig):
    rig.configure(tables=[HIDING])
    hold(rig, row(1))
    rig.configure(tables=["t"])
    rig.command("resume", "t")
    rig.run()
    events = rig.assert_topic_equals_table("t")
    assert (events[0].op, events[0].after) == ("c", {"id": 1, "note": "note-1"})


@pytest.mark.long
def test_a_column_that_a_mistyped_name_may_mean_is_not_written(rig):
    rig.configure(tables=[{"table": "t", "exclude": ["password"]}])
    rig.run()
    rig.sql("ALTER TABLE t ADD passwrd text; INSERT INTO t (id, passwrd) VALUES (1, 'hunter2')")
    assert 'did you mean "passwrd"' in rig.run(exit_code=1)
    assert rig.held_bytes()
    assert b"hunter2" not in rig.held_bytes()


@pytest.mark.parametrize(("key", "value"), [("retention.ms", 86_400_000), ("cleanup.policy", "compact")])
@pytest.mark.long
def test_a_start_refuses_a_topic_that_could_lose_them(rig, key, value):
    rig.run()
    rig.set_topic_config(f"{rig.name}.held", key, value)
    assert f"has {key}={value}, so held changes could be lost" in rig.run(exit_code=1)


@pytest.mark.long
@pytest.mark.parametrize("loss", ["purged", "deleted"])
def test_missing_offsets_are_a_gap_that_a_backfill_mends(rig, loss):
    hold(rig, row(1))
    name = f"{rig.name}.held"
    if loss == "purged":
        next(iter(rig.judge.admin.delete_records([TopicPartition(name, 0, -1)]).values())).result()
    else:
        rig.delete_topic(name)
    assert "walferry recover --discard-held" in rig.run(exit_code=3)
    assert "1 held change of public.t will be given up" in rig.command("recover", "--discard-held")
    rig.command("resume", "t")
    rig.run()
    rig.assert_topic_equals_table("t")


def test_past_its_size_the_connector_stops_and_confirms_no_more(rig):
    rig.configure(max_held_bytes="20kB")
    hold(rig, row(1))
    before = rig.wal_lsn()
    rig.sql("INSERT INTO t (id, note) VALUES (2, repeat('x', 30000))")
    committed = rig.wal_lsn()
    rig.sql("INSERT INTO u VALUES (1)")
    assert "would pass `max_held_bytes`" in rig.run(exit_code=1)
    assert (before < committed, rig.slot_lsn() < committed, rig.ids("u")) == (True, True, [])
    rig.command("resume", "t")
    rig.run()
    assert (rig.ids("t"), rig.ids("u")) == ([1, 2], [1])


@pytest.mark.long
def test_if_it_cannot_be_written_the_connector_stops_and_loses_nothing(rig):
    connector = rig.start()
    rig.command("pause", "t")
    rig.set_topic_config(f"{rig.name}.held", "max.message.bytes", 2000)
    rig.sql("INSERT INTO t (id, note) SELECT 1, string_agg(md5(n::text), '') FROM generate_series(1, 1000) n")
    committed = rig.wal_lsn()
    assert f"too large for the topic {rig.name}.held" in rig.finish(connector, exit_code=1)
    assert rig.slot_lsn() < committed
    rig.set_topic_config(f"{rig.name}.held", "max.message.bytes", 1_000_000)
    rig.command("resume", "t")
    rig.run()
    assert rig.ids("t") == [1]


@pytest.mark.long
def test_space_is_given_back_only_below_the_oldest_change_that_is_still_held(rig):
    hold(rig, row(1))
    hold_of_u = "INSERT INTO u VALUES (777)"
    rig.command("pause", "u")
    rig.sql(hold_of_u)
    rig.run(exit_code=1)
    rig.sql(row(2))
    rig.start()
    rig.wait_for_slot()
    rig.command("resume", "t")
    wait_for(lambda: b"note-1" not in rig.held_bytes(), "the space below u's change")
    assert b"777" in rig.held_bytes()
    rig.command("resume", "u")
    wait_for(lambda: not rig.held_bytes(), "all of the space")
    assert (rig.ids("t"), rig.ids("u")) == ([1, 2], [777])


@pytest.mark.long
def test_commands_that_would_lose_them_refuse_unless_told_to_discard_them(rig):
    hold(rig, row(1))
    rig.wait_for_free_slot()
    for command in (["teardown", "--yes"], ["teardown", "--yes", "--topics"]):
        assert "This would lose 1 held change of public.t" in rig.command(*command, exit_code=1)
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    assert "This would lose 1 held change" in rig.command("recover", "--no-backfill", exit_code=1)
    assert "1 held change of public.t" in rig.command("teardown", "--yes", "--topics", "--discard-held")
    rig.assert_nothing_was_made()


@pytest.mark.long
def test_recover_without_a_backfill_gives_them_up_when_told_to(rig):
    hold(rig, row(1))
    rig.wait_for_free_slot()
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    assert "1 held change of public.t will be given up" in rig.command("recover", "--no-backfill", "--discard-held")
    rig.command("resume", "t")
    rig.sql(row(2))
    rig.run()
    assert rig.ops("t") == [("c", {"id": 2})]


def test_plain_recover_replays_them_before_its_backfill(rig):
    hold(rig, row(1), "UPDATE t SET note = 'second'")
    rig.wait_for_free_slot()
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    rig.sql("UPDATE t SET note = 'in the gap'")
    assert "2 held changes of public.t will be replayed first" in rig.command("recover")
    rig.command("resume", "t")
    rig.run()
    events = rig.assert_topic_equals_table("t")
    assert [(e.op, e.after["note"]) for e in events] == [("c", "note-1"), ("u", "second"), ("r", "in the gap")]


@pytest.mark.long
def test_they_count_as_published_for_a_failover(rig):
    rig.run()
    before = rig.wal_lsn()
    hold(rig, row(1))
    assert rig.checkpoints()[-1]["published_lsn"] > before


def test_discard_says_what_is_lost_and_a_backfill_takes_its_place(rig):
    rig.sql(row(1))
    hold(rig, row(2), "DELETE FROM t WHERE id = 1")
    assert "2 held changes of public.t" in rig.command("discard", "t", exit_code=1)
    rig.start()
    assert "is accepted" in rig.command("discard", "t", "--yes")
    rig.command("resume", "t")
    rig.wait_for_phase("t", "streaming")
    assert [(e.op, e.key["id"]) for e in rig.events("t") if e.value] == [("r", 1), ("r", 2), ("d", 1)]
    assert "2 held changes" in json.dumps(rig.journal("held_discarded"))


def test_a_column_that_was_renamed_and_hidden_stays_hidden_in_a_replay_after_its_table_is_dropped(rig):
    hold(rig, row(1), "ALTER TABLE t RENAME note TO diagnosis")
    rig.configure(tables=[{"table": "t", "exclude": ["diagnosis"]}])
    rig.run(exit_code=1)
    rig.sql("DROP TABLE t")
    rig.command("resume", "t")
    rig.run()
    assert [event.after for event in rig.events("t")] == [{"id": 1, "ssn": "ssn-1", "email": "mail-1"}]
    assert rig.state("t")["phase"] == "dropped"


@pytest.mark.long
def test_under_a_pattern_a_name_that_resembles_a_hidden_one_is_held_as_it_is(rig):
    rig.configure(tables=[{"table": "public.*", "exclude": ["notes"]}])
    hold(rig, row(1))
    rig.command("resume", "t")
    rig.run()
    assert [(event.op, event.after["note"]) for event in rig.events("t")] == [("c", "note-1")]


def test_until_fails_while_a_paused_table_has_a_truncate_to_sweep(rig):
    rig.sql(row(1))
    hold(rig, "TRUNCATE t")
    assert [event.op for event in rig.events("t")] == ["r"]
