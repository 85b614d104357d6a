"""A column becomes hidden, and its old values leave Kafka."""

import signal
from contextlib import contextmanager

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres


def raw(rig, table):
    return b"".join(message.value() or b"" for message in rig.judge.messages(rig.topic(table), settled=False))


@pytest.mark.parametrize("key", ["PRIMARY KEY", pytest.param("", marks=pytest.mark.long)], ids=["keyed", "keyless"])
def test_old_values_go_from_the_topic_and_the_held_topic_and_the_settings_stay(rig, key):
    rig.sql(f"CREATE TABLE t (id int {key}, email text); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.sql("INSERT INTO t SELECT n, n || '@example' FROM generate_series(1, 20) n")
    entry = {"table": "t", "partitions": 3, "topic_config": {"retention.ms": 123_456_789}}
    rig.configure(tables=[entry])
    connector = rig.start()
    settings = rig.topic_config(rig.topic("t"))
    assert (settings["retention.ms"][0], rig.judge.topics()[rig.topic("t")]) == ("123456789", 3 if key else 1)
    rig.command("pause", "t")
    rig.sql("INSERT INTO t VALUES (21, 'held@example')")
    wait_for(lambda: b"held@example" in rig.held_bytes(), "the held change")

    rig.reload(connector, tables=[entry | {"columns": {"email": {"mask": "nullify"}}}])
    rig.wait_for_log(connector, "walferry erase public.t")
    assert "is paused" in rig.command("erase", "t", "--yes", exit_code=1)
    rig.command("resume", "t")
    rig.wait_for_phase("t", "streaming")
    assert "Nothing was removed" in rig.command("erase", "t", exit_code=1)
    assert b"@example" in raw(rig, "t")

    rig.command("erase", "t", "--yes")
    assert b"@example" not in raw(rig, "t") + rig.held_bytes()
    wait_for(lambda: rig.topic_config(rig.topic("t")) == settings, "the topic's own settings")
    assert rig.verify()["public.t"]["outcome"] == "equal"
    rig.stop(connector)
    rig.run()
    assert (rig.state("t")["hidden_values"], rig.journal("topic_purged")) == ([], [])


@pytest.mark.long
def test_another_table_s_pause_keeps_no_old_value_in_the_held_topic_and_loses_nothing(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, email text); CREATE TABLE other (id serial PRIMARY KEY)")
    connector = rig.start()
    rig.command("pause", "*")
    rig.sql("INSERT INTO other DEFAULT VALUES; INSERT INTO t VALUES (1, 'held@example')")
    rig.sql("ALTER TABLE other ADD v int; INSERT INTO other DEFAULT VALUES")
    wait_for(lambda: b"held@example" in rig.held_bytes(), "the held change")
    rig.command("resume", "t")
    rig.wait_for_phase("t", "streaming")
    rig.reload(connector, tables=[{"table": "t", "columns": {"email": {"mask": "nullify"}}}, "other"])

    eraser = rig.spawn("t", "--yes", command="erase")
    wait_for(lambda: rig.sql("INSERT INTO other DEFAULT VALUES") or eraser.exit_code is not None, "the erasure")
    rig.finish(eraser)
    assert b"@example" not in raw(rig, "t") + rig.held_bytes()
    assert (rig.state("other")["phase"], rig.events("other")) == ("paused", [])

    connector.end()
    rig.command("resume", "other")
    rig.run()
    assert rig.ops("other") == [("c", {"id": n + 1}) for n in range(rig.value("SELECT count(*) FROM other"))]


@contextmanager
def during_the_backfill_of_an_erasure(rig):
    with (locker := rig.connect()).transaction():
        locker.execute("LOCK t")
        eraser = rig.spawn("t", "--yes", command="erase")
        rig.wait_for_log(eraser, "Waiting for a backfill")
        eraser.send(signal.SIGSTOP)
    try:
        rig.wait_for_phase("t", "streaming")
        yield eraser
    finally:
        eraser.send(signal.SIGCONT)


@pytest.mark.long
def test_a_column_that_is_hidden_meanwhile_is_not_called_erased(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, email text, phone text); INSERT INTO t VALUES (1, 'a@example', '555')")
    connector = rig.start()
    rig.reload(connector, tables=[{"table": "t", "exclude": ["email"]}])
    rig.wait_for_phase("t", "streaming")
    with during_the_backfill_of_an_erasure(rig) as eraser:
        rig.reload(connector, tables=[{"table": "t", "exclude": ["email", "phone"]}])
    assert '"phone" of public.t was hidden meanwhile' in rig.finish(eraser, exit_code=1)
    assert rig.state("t")["hidden_values"] == ["phone"]


@pytest.mark.long
def test_a_topic_that_is_made_again_meanwhile_keeps_its_rows(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 20)")
    connector = rig.start()
    with during_the_backfill_of_an_erasure(rig) as eraser:
        rig.stop(connector)
        rig.delete_topic(rig.topic("t"))
        rig.start()
        rig.wait_for_events("t", 20)
    assert "was deleted meanwhile" in rig.finish(eraser, exit_code=1)
    assert len(rig.events("t")) == 20


@pytest.mark.long
def test_it_names_what_else_goes_and_fails_while_a_former_topic_has_the_values(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, email text); INSERT INTO t VALUES (1, 'a@example')")
    rig.configure(on_bad_row="dead_letter")
    connector = rig.start()
    rig.reload(connector, tables=[{"table": "t", "topic": rig.topic("t2"), "exclude": ["email"]}])
    rig.wait_for_log(connector, f'Earlier events in {rig.topic("t")} still have the values of "email"')
    said = rig.command("erase", "t", "--yes", exit_code=1)
    assert "set aside as a dead letter" in said
    assert f"Earlier events are still in {rig.topic('t')}," in said
    rig.delete_topic(rig.topic("t"))
    rig.command("erase", "t", "--yes")
