import json
import random
import signal
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from confluent_kafka.admin import NewPartitions, NewTopic

from tests.support.waiting import wait_for

TABLE = """CREATE TABLE outbox (id bigserial PRIMARY KEY, aggregatetype text, aggregateid text, payload text,
    type text DEFAULT 'Made')"""


def set_up(rig, *others, **entry):
    rig.sql(TABLE)
    outbox = {"topic": "{prefix}.event.{value}"} | entry.pop("outbox", {})
    rig.configure(tables=[{"table": "outbox", "outbox": outbox, **entry}, *others])


def emit(rig, route="order", key="k", payload="{}"):
    rig.sql("INSERT INTO outbox (aggregatetype, aggregateid, payload) VALUES (%s, %s, %s)", (route, key, payload))


def ids(rig, route="order", **options):
    return [int(dict(each.headers())["id"]) for each in rig.judge.messages(f"{rig.name}.event.{route}", **options)]


def test_rows_become_events_once_and_nothing_sends_them_again(rig):
    set_up(rig, outbox={"headers": ["type:kind"]})
    emit(rig, payload="from before")
    assert "WARNING The outbox public.outbox is published from now on. Earlier rows" in rig.run()
    assert "after the outbox's first event" in rig.command("tail", exit_code=1)
    emit(rig, payload='{"total": 1.50}')
    emit(rig, "user", None, None)
    with rig.connection.transaction():
        emit(rig, key="gone")
        rig.sql("DELETE FROM outbox WHERE aggregateid = 'gone'")
    rig.sql("UPDATE outbox SET type = 'Changed'; ALTER TABLE outbox ALTER aggregateid TYPE varchar(9), ADD n serial")
    rig.run()
    rig.sql(f"ALTER PUBLICATION {rig.name} DROP TABLE outbox")
    rig.run()
    rig.command("recover")
    rig.sql("TRUNCATE outbox")
    rig.run()

    first, second = rig.judge.messages(f"{rig.name}.event.order")
    assert (first.key(), first.value(), first.headers()) == (
        b"k",
        b'{"total": 1.50}',
        [("id", b"2"), ("kind", b"Made")],
    )
    assert second.key() == b"gone"
    assert [(each.key(), each.value()) for each in rig.judge.messages(f"{rig.name}.event.user")] == [(None, None)]
    assert rig.topic_config(f"{rig.name}.event.order")["cleanup.policy"][0] == "delete"
    assert rig.topic("outbox") not in rig.judge.topics()
    assert not rig.journal("backfill_planned") + rig.journal("sweep_planned")


@pytest.mark.long
def test_existing_rows_are_sent_when_asked_and_only_then(rig):
    set_up(rig, backfill=True)
    emit(rig)
    rig.run()
    assert ids(rig) == [1]
    rig.configure(tables=[{"table": "outbox", "backfill": True, "outbox": {"topic": "{prefix}.event.{value}2"}}])
    emit(rig)
    rig.run()
    assert ids(rig, "order2") == [2]
    rig.command("backfill", "outbox", "--where", "id = 1")
    rig.run()
    assert (ids(rig), ids(rig, "order2")) == ([1], [2, 1])
    assert "it is an outbox" in rig.verify(exit_code=1)["public.outbox"]["reason"]
    tail = rig.spawn("--from-beginning", command="tail")
    rig.wait_for_log(tail, f'event    {rig.name}.event.order2 "k"', 2)


@pytest.mark.long
@pytest.mark.parametrize(
    ("route", "said"),
    [
        ("a b", "Kafka does not allow"),
        (None, "null or empty"),
        ("@.checkpoint", "Walferry's own topic"),
        ("@_commands", "Walferry's own topic"),
        ("@.public.t", "the topic of public.t"),
        ("__consumer_offsets", "Kafka and its tools"),
    ],
)
def test_a_name_that_cannot_be_holds_the_table(rig, route, said):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    set_up(rig, "t", outbox={"topic": "{value}"})
    rig.run()
    for each in (f"{rig.name}.event.order", route and route.replace("@", rig.name), f"{rig.name}.event.order"):
        emit(rig, each)
    rig.sql("INSERT INTO t VALUES (1)")
    assert said in rig.run(exit_code=1)
    assert (ids(rig), rig.ids("t")) == ([1], [1])

    if route:
        rig.configure(topic_routes=[{"regex": ".*", "unless": r".*\.(order|t)", "topic": f"{rig.name}.event.other"}])
    if not route or route.endswith(".t"):
        rig.configure(on_bad_row="dead_letter")
    rig.run()
    assert ids(rig) == [1, 3]
    if "on_bad_row" in rig.settings:
        assert [letter["key"] for letter in rig.own_events("dead-letters")] == ['{"id": "2"}']
    else:
        assert ids(rig, "other") == [2]


@pytest.mark.long
def test_topics_that_exist_keep_their_settings_and_an_aggregate_its_partition(rig):
    topic = f"{rig.name}.event.order"
    rig.judge.admin.create_topics([NewTopic(f"{topic}x", 1, 1, config={"max.message.bytes": "20000"})])[
        f"{topic}x"
    ].result()
    set_up(rig, partitions=3)
    rig.run()
    keys = """INSERT INTO outbox (aggregatetype, aggregateid, payload)
        SELECT %s, n, md5(n::text) FROM generate_series(1, %s) n"""
    rig.sql(keys, ("order", 20))
    rig.run()
    rig.judge.admin.create_partitions([NewPartitions(topic, 7)])[topic].result()
    wait_for(lambda: rig.judge.topics()[topic] == 7, "the new partitions")
    rig.sql(keys, ("order", 20))
    connector = rig.start()
    assert len({(each.key(), each.partition()) for each in rig.judge.messages(topic)}) == 20

    rig.set_topic_config(f"{topic}x", "max.message.bytes", 10000)
    rig.sql(keys, ("orderx", 5000))
    wait_for(lambda: len(ids(rig, "orderx", settled=False)) == 5000, "the events of the small topic")
    emit(rig)
    wait_for(lambda: len(ids(rig, settled=False)) == 41, "an event after the restart")
    rig.delete_topic(topic)
    rig.wait_for_log(connector, "was deleted")
    emit(rig)
    wait_for(lambda: topic in rig.judge.topics() and ids(rig, settled=False), "the topic to be made again")


@pytest.mark.long
def test_a_hidden_column_reaches_no_event(rig):
    set_up(rig, exclude=["type"], outbox={"headers": ["type"]})
    assert "which is excluded" in rig.run(exit_code=1)
    entry = {"table": "outbox", "columns": {"type": {"mask": "hash"}}}
    rig.configure(
        tables=[entry | {"outbox": {"topic": "{prefix}.event.{value}", "headers": ["type"]}}], mask_secret="s"
    )
    rig.run()
    emit(rig)
    rig.run()
    rig.command("pause", "outbox")
    emit(rig)
    rig.run(exit_code=1)
    rig.command("resume", "outbox")
    rig.run()
    (hashed,) = {dict(each.headers())["type"] for each in rig.judge.messages(f"{rig.name}.event.order")}
    assert (ids(rig), len(hashed)) == ([1, 2], 64)


@pytest.mark.long
def test_a_slots_backlog_is_not_passed_over_when_the_state_is_lost(rig):
    set_up(rig)
    rig.run()
    rig.sql(f"SELECT pg_copy_logical_replication_slot('{rig.name}', '{rig.name}_old')")
    emit(rig)
    rig.run()
    emit(rig)
    rig.wait_for_free_slot()
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    rig.sql(f"SELECT pg_copy_logical_replication_slot('{rig.name}_old', '{rig.name}')")
    for suffix in ("checkpoint", "tables"):
        rig.delete_topic(f"{rig.name}.{suffix}")
    assert "outbox events that were never sent" in rig.run(exit_code=3)
    rig.command("recover", "--keep-slot", "--no-backfill")
    rig.run()
    assert ids(rig) == [1, 2]


@pytest.mark.long
def test_messages(rig):
    def message(content, prefix="outbox"):
        rig.sql("SELECT pg_logical_emit_message(true, %s, %s)", (prefix, content))

    def event(number):
        return f'{{"id": {number}, "aggregatetype": "order", "aggregateid": "k", "payload": {{"total": 1.50}}}}'

    rig.configure(outbox_messages={"topic": "{prefix}.event.{value}"}, messages="other")
    rig.run()
    message(event(1))
    message("hello", "other")
    with rig.connection.transaction(force_rollback=True):
        message(event(9))
    message("[]")
    message(event(2))
    assert "not a JSON object" in rig.run(exit_code=1)
    rig.configure(on_bad_row="dead_letter")
    rig.run()
    assert ids(rig) == [1, 2]
    assert {(each.key(), each.value()) for each in rig.judge.messages(f"{rig.name}.event.order")} == {
        (b"k", b'{"total": 1.50}')
    }
    assert (len(rig.own_events("message")), len(rig.own_events("dead-letters"))) == (1, 1)


@pytest.mark.long
def test_each_event_arrives_once_and_in_order_through_sigkills(rig):
    def write(connection, chance):
        """The lock on an aggregate's row orders its events."""
        while not done.wait(0.005):
            with connection.transaction():
                for aggregate in sorted(chance.sample(range(30), 3)):
                    connection.execute(
                        "WITH next AS (UPDATE versions SET n = n + 1 WHERE id = %s RETURNING *) INSERT INTO outbox "
                        "(aggregatetype, aggregateid, payload) SELECT 'r' || id %% 3, id, n FROM next",
                        (aggregate,),
                    )
                connection.execute("DELETE FROM outbox WHERE id = currval('outbox_id_seq')")

    def sent():
        return sum(rig.judge.log_size(topic) for topic in topics if topic in rig.judge.topics())

    rig.sql("CREATE TABLE versions AS SELECT id, 0 AS n FROM generate_series(0, 29) id")
    set_up(rig, partitions=3)
    rig.configure(kafka={"max_transaction_records": 50})
    rig.run()
    done, chance, topics = Event(), random.Random(20261231), [f"{rig.name}.event.r{number}" for number in range(3)]
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, rig.connect(), random.Random(seed)) for seed in range(2)]
        try:
            for _ in range(12):
                target, connector = sent() + chance.randint(1, 600), rig.spawn()
                wait_for(lambda: sent() >= target, "more events")  # noqa: B023
                assert connector.end() == -signal.SIGKILL
        finally:
            done.set()
        for writer in writers:
            writer.result()
    rig.run()

    versions = defaultdict(list)
    for message in (each for topic in topics for each in rig.judge.messages(topic)):
        versions[int(message.key())].append(json.loads(message.value()))
    assert versions == {id_: list(range(1, n + 1)) for id_, n in rig.sql("SELECT id, n FROM versions")}


def missing(rig):
    return [each["table"] for each in rig.journal("backfill_needed") if "may be missing" in each["message"]]


@pytest.mark.long
def test_events_that_may_be_missing_are_reported_until_a_user_decides(rig):
    def incomplete():
        return {each["table"] for each in rig.status()["tables"] if each["kind"] == "incomplete"}

    set_up(rig, table="*outbox")
    rig.run()
    emit(rig)
    rig.run()
    assert missing(rig) == []
    rig.sql("CREATE TABLE new_outbox (LIKE outbox INCLUDING ALL); ALTER TABLE outbox RENAME TO old")
    rig.sql("CREATE TABLE outbox (LIKE old INCLUDING ALL)")
    emit(rig)
    connector = rig.start()
    wait_for(lambda: incomplete() == {"public.outbox", "public.new_outbox"}, "both warnings")
    assert "leaves outboxes out" in rig.command("backfill", "public.*", exit_code=2)
    rig.command("backfill", "outbox", "--where", "id > 1")
    rig.command("backfill", "new_*", "--cancel")
    wait_for(lambda: not incomplete(), "the warnings to end")
    rig.stop(connector)
    assert ids(rig) == [1, 2]

    rig.delete_topic(f"{rig.name}.event.order")
    emit(rig)
    assert "was deleted, and its events with it" in rig.run()
    rig.wait_for_free_slot()
    rig.sql(f"SELECT pg_drop_replication_slot('{rig.name}')")
    rig.command("recover")
    assert sorted(missing(rig)) == ["public.new_outbox"] * 2 + ["public.outbox"] * 3


@pytest.mark.long
def test_another_outboxs_id_does_not_count_as_sent(rig):
    set_up(rig, table="*outbox")
    rig.sql(TABLE.replace("outbox", "other_outbox"))
    rig.run()
    emit(rig, payload="one")
    rig.run()
    rig.sql("INSERT INTO other_outbox (aggregatetype, aggregateid, payload) VALUES ('order', 'k', 'other')")
    for suffix in ("checkpoint", "tables"):
        rig.delete_topic(f"{rig.name}.{suffix}")
    rig.wait_for_free_slot()
    rig.command("recover", "--keep-slot", "--no-backfill")
    rig.run()
    assert [each.value() for each in rig.judge.messages(f"{rig.name}.event.order")] == [b"one", b"other"]


@pytest.mark.long
@pytest.mark.parametrize("is_held", [False, True])
def test_events_from_before_a_rename_follow_once_the_config_has_the_new_name(rig, is_held):
    set_up(rig)
    rig.run()
    emit(rig, payload="before")
    rig.sql("ALTER TABLE outbox RENAME payload TO body")
    rig.sql("INSERT INTO outbox (aggregatetype, aggregateid, body) VALUES ('order', 'k', 'after')")
    if is_held:
        assert "has no such column" in rig.run(exit_code=1)
    rig.configure(tables=[{"table": "outbox", "outbox": {"topic": "{prefix}.event.{value}", "payload": "body"}}])
    rig.run()
    assert [each.value() for each in rig.judge.messages(f"{rig.name}.event.order")] == [b"before", b"after"]


@pytest.mark.long
def test_a_backfill_takes_more_routes_than_are_remembered(rig):
    set_up(rig, backfill=True, outbox={"topic": "{prefix}.event.order"})
    rig.sql("INSERT INTO outbox (aggregatetype) SELECT greatest(n, 138) FROM generate_series(1, 10700) n")
    rig.run()
    assert len(ids(rig)) == 10700


@pytest.mark.long
def test_messages_need_no_table(rig):
    rig.configure(tables=[], outbox_messages={"topic": "{prefix}.event.{value}"})
    rig.command("check")
    rig.run()
    event = {"id": 1, "aggregatetype": "order", "aggregateid": None, "payload": {}}
    rig.sql("SELECT pg_logical_emit_message(true, 'outbox', %s)", (json.dumps(event),))
    rig.run()
    assert ids(rig) == [1]
