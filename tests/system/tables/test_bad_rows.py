"""A row that Kafka cannot take."""

import random

import pytest

from tests.support.waiting import wait_for

SECRET = "confidential"
LARGE = f"repeat('{SECRET}', 250000)"


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, note text, attachment text, price numeric(6,2))")
    return rig


def letters(rig):
    return rig.own_events("dead-letters")


@pytest.mark.parametrize("way_out", ["limit", "exclude", "dead_letter"])
def test_a_large_row_stops_with_its_name_and_each_way_out_works(rig, way_out):
    rig.configure(on_bad_row="stop")
    with rig.server_setting("max_slot_wal_keep_size", "10GB"):
        rig.run()
        rig.sql("INSERT INTO t VALUES (1, 'before', NULL, 'NaN')")
        rig.sql(f"INSERT INTO t VALUES (2, 'beside'); INSERT INTO t VALUES (42, '{SECRET}', {LARGE})")
        rig.sql("INSERT INTO t VALUES (3, 'after')")
        told = rig.run(exit_code=1), rig.command("status", exit_code=1)
    for text in told:
        assert 'public.t with the key {"id": 42}' in text
        assert '"attachment", with 3,000,000 bytes' in text
        assert SECRET not in text
    assert rig.ids("t") == [1]
    assert "go on from the slot" in rig.command("recover"), "a wrong guess must lose nothing"

    if way_out == "limit":
        rig.set_topic_limit("t", 4_000_000)
    elif way_out == "exclude":
        rig.configure(tables=[{"table": "t", "exclude": ["attachment"]}])
    else:
        rig.configure(on_bad_row="dead_letter")
    rig.run()
    inserted = [event.key["id"] for event in rig.events("t") if event.op == "c"]
    assert inserted == ([1, 2, 3] if way_out == "dead_letter" else [1, 2, 42, 3])


def test_dead_letters_come_once_from_the_stream_and_the_backfill_and_the_row_can_be_sent_later(rig):
    rig.sql(f"INSERT INTO t VALUES (1, 'small'), (2, {LARGE}), (3, 'small')")
    rig.configure(on_bad_row="dead_letter")
    connector = rig.start()
    rig.sql(f"UPDATE t SET attachment = {LARGE} WHERE id = 3; INSERT INTO t VALUES (4)")
    rig.wait_for_events("t", 3)
    connector.end()
    connector = rig.start()
    assert [(each["key"], each["largest_column"], bool(each["lsn"])) for each in letters(rig)] == [
        ('{"id": 2}', "note", False),
        ('{"id": 3}', "attachment", True),
    ]
    assert SECRET not in str(letters(rig)) + rig.connectors[0].output()
    assert len(rig.journal("rows_set_aside")) == 1

    rig.set_topic_limit("t", 4_000_000)
    rig.command("backfill", "t", "--where", "id IN (2, 3)")
    rig.wait_for_log(connector, "No backfill or sweep is left")
    rig.assert_topic_equals_table("t")


def test_the_largest_row_that_passes_is_taken_by_the_broker(rig):
    rig.sql("CREATE TABLE noise (id int PRIMARY KEY, v bytea)")
    rig.configure(on_bad_row="dead_letter", kafka={"topics": {"config": {"max.message.bytes": 300_000}}})
    rig.run()
    chance = random.Random(1)
    for size in range(299_600, 300_000, 10):
        rig.sql("INSERT INTO noise VALUES (%s, %s)", [size, chance.randbytes(size)])
    rig.run()
    assert len(rig.ids("noise")) + len(letters(rig)) == 40
    assert 0 < len(letters(rig)) < 40


def test_a_key_that_cannot_be_written_is_set_aside_and_its_correction_arrives(rig):
    rig.sql("CREATE TABLE k (at timestamp PRIMARY KEY); INSERT INTO k VALUES ('294276-01-01'), ('2020-01-01')")
    assert 'public.k with the key {"at": "294276-01-01 00:00:00"}' in rig.run(exit_code=1)
    rig.configure(on_bad_row="dead_letter")
    connector = rig.start()
    rig.sql("UPDATE k SET at = '294275-01-01' WHERE at = '2020-01-01'")
    rig.sql("UPDATE k SET at = '2021-01-01' WHERE at = '294276-01-01'")
    wait_for(lambda: [row["at"].year for row in rig.replay("k")] == [2021], "the sound key alone")
    rig.stop(connector)
    assert all("cannot be written" in letter["reason"] for letter in letters(rig))


@pytest.mark.long
@pytest.mark.parametrize("transactional", [True, False])
def test_a_large_message_is_a_bad_row_too_and_an_empty_topic_is_not_taken_for_a_deleted_one(rig, transactional):
    rig.configure(messages=["app"])
    rig.run()
    rig.sql(f"SELECT pg_logical_emit_message({transactional}, 'app', {LARGE})")
    rig.sql(f"INSERT INTO t VALUES (1, {LARGE})")
    for _ in range(2):
        assert 'The message with the key {"prefix": "app"}' in rig.run(exit_code=1)
    rig.configure(on_bad_row="dead_letter")
    for _ in range(2):
        rig.run()
    assert [(letter["table"], letter["key"]) for letter in letters(rig)] == [
        ("", '{"prefix": "app"}'),
        ("public.t", '{"id": 1}'),
    ]
    tail = rig.spawn("--dead-letters", command="tail")
    rig.wait_for_log(tail, 'public.t {"id": 1}')
