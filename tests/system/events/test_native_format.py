"""What a consumer gets for each kind of change."""

import time

import pytest
from confluent_kafka.admin import ConfigResource


def test_insert_update_delete_and_key_change(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    rig.run()
    began_us = time.time_ns() // 1000
    with rig.connection.transaction():
        rig.sql("INSERT INTO t VALUES (1, 'a')")
        xid = rig.value("SELECT pg_current_xact_id()::text::bigint")
    for statement in ("UPDATE t SET v = 'b'", "UPDATE t SET id = 2", "DELETE FROM t"):
        rig.sql(statement)
    rig.run()

    events = rig.assert_topic_equals_table("t")
    assert [(e.op, e.key, e.value and e.value["before"], e.value and e.after) for e in events] == [
        ("c", {"id": 1}, None, {"id": 1, "v": "a"}),
        ("u", {"id": 1}, None, {"id": 1, "v": "b"}),
        ("d", {"id": 1}, {"id": 1, "v": None}, None),
        ("tombstone", {"id": 1}, None, None),
        ("c", {"id": 2}, None, {"id": 2, "v": "b"}),
        ("d", {"id": 2}, {"id": 2, "v": None}, None),
        ("tombstone", {"id": 2}, None, None),
    ]
    first, source = events[0].value, events[0].value["source"]
    assert (source["db"], source["schema"], source["table"], source["txId"]) == (rig.name, "public", "t", xid)
    assert began_us <= source["ts_us"] <= first["ts_ms"] * 1000 <= time.time_ns() // 1000
    assert 0 < source["lsn"] < source["commit_lsn"]
    assert source["epoch"] == rig.checkpoints()[0]["epoch"]
    assert first["remarks"] == []


def test_full_identity_gives_whole_old_rows(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 'a'); UPDATE t SET v = 'b'; UPDATE t SET id = 2")
    rig.run()
    assert [(e.op, e.value["before"]) for e in rig.events("t") if e.value] == [
        ("c", None),
        ("u", {"id": 1, "v": "a"}),
        ("d", {"id": 1, "v": "b"}),
        ("c", None),
    ]


def test_keyless_table_keeps_its_order_in_one_partition(rig):
    rig.sql("CREATE TABLE t (n int, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.configure(kafka={"topics": {"partitions": 4}})
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 'a'); TRUNCATE t; INSERT INTO t VALUES (2, 'b'), (2, 'b'), (3, 'c')")
    rig.sql("UPDATE t SET v = 'z' WHERE n = 2; DELETE FROM t WHERE n = 3")
    rig.run()
    assert "".join(event.op for event in rig.assert_topic_equals_table("t")) == "tctcccuud"


def test_partitions_travel_under_their_root(rig):
    rig.sql("CREATE TABLE t (id int, region int, v text, PRIMARY KEY (id, region)) PARTITION BY LIST (region)")
    rig.sql("CREATE TABLE t1 PARTITION OF t FOR VALUES IN (1)")
    connector = rig.start()
    # A later partition, with its columns in another order.
    rig.sql("CREATE TABLE t2 (v text, region int NOT NULL, id int NOT NULL)")
    rig.sql("ALTER TABLE t ATTACH PARTITION t2 FOR VALUES IN (2)")
    rig.sql("INSERT INTO t VALUES (1, 1, 'a'), (2, 2, 'b'); UPDATE t SET region = 2 WHERE id = 1")
    rig.wait_for_events("t", 5)
    rig.stop(connector)

    events = rig.assert_topic_equals_table("t")
    assert {event.value["source"]["table"] for event in events if event.value} == {"t"}
    assert [topic for topic in rig.our_topics() if ".public." in topic] == [rig.topic("t")]


def test_patterns_names_and_exclusions(rig):
    rig.sql("CREATE SCHEMA sales")
    for table in ("sales.a", "sales.b_old", "public.c", "public.d"):
        rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY)")
    rig.sql("CREATE VIEW sales.v AS SELECT 1; CREATE TABLE public.heir () INHERITS (c)")
    rig.configure(tables=["sales.*", "c"], exclude_tables=["*.*_old"])
    rig.run()
    rig.sql("CREATE TABLE sales.later (id int PRIMARY KEY)")
    rig.run()
    for table in ("sales.a", "sales.later", "sales.b_old", "c", "d", "heir"):
        rig.sql(f"INSERT INTO {table} VALUES (1)")
    rig.sql("DELETE FROM heir")  # would fail if it were published, since it has no key
    rig.run()

    tables = ["public.c", "sales.a", "sales.later"]
    assert [topic for topic in rig.our_topics() if topic.count(".") == 2] == [rig.topic(table) for table in tables]
    for table in tables:
        assert rig.ops(table) == [("c", {"id": 1})]


def test_a_table_taken_out_of_the_config_leaves_the_publication(rig):
    rig.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    rig.run()
    rig.sql("INSERT INTO a VALUES (1); INSERT INTO b VALUES (1)")
    rig.configure(tables=["a"])
    rig.run()
    assert rig.sql("SELECT tablename FROM pg_publication_tables") == [("a",)]
    assert (len(rig.events("a")), len(rig.events("b"))) == (1, 0)
    assert [entry["table"] for entry in rig.journal("table_removed")] == ["public.b"]
    assert [entry["table"] for entry in rig.journal("table_skipped")] == ["public.b"]


def test_the_last_changes_of_a_dropped_table_arrive(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(tables=["t"])
    rig.run()
    rig.sql("INSERT INTO t VALUES (1)")
    rig.sql("DROP TABLE t")
    rig.run()
    assert rig.ops("t") == [("c", {"id": 1})]


def test_rolled_back_work_never_appears(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    rig.sql("BEGIN; INSERT INTO t VALUES (1); ROLLBACK")
    rig.sql("BEGIN; INSERT INTO t VALUES (2); SAVEPOINT s; INSERT INTO t VALUES (3); ROLLBACK TO s; COMMIT")
    rig.run()
    assert rig.ops("t") == [("c", {"id": 2})]


def test_a_transaction_with_an_origin_arrives(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    rig.sql(f"SELECT pg_replication_origin_create('{rig.name}')")
    rig.sql(f"SELECT pg_replication_origin_session_setup('{rig.name}')")
    rig.sql("INSERT INTO t VALUES (1)")
    rig.run()
    assert rig.ops("t") == [("c", {"id": 1})]


def test_any_column_name_becomes_a_field(rig):
    rig.sql('CREATE TABLE "Odd-1" ("2fa" int PRIMARY KEY, "unit price" int, "größe" int, "a-b" int, a_b int)')
    rig.run()
    rig.sql('INSERT INTO "Odd-1" VALUES (1, 2, 3, 4, 5)')
    rig.run()

    (event,) = rig.events("Odd-1")
    assert event.key == {"_u0032fa": 1}
    assert event.after == {"_u0032fa": 1, "unit_u0020price": 2, "gr_u00f6_u00dfe": 3, "a_u002db": 4, "a_b": 5}
    schema = rig.judge.schema(f"{rig.topic('Odd-1')}-value")
    assert (schema["namespace"], schema["name"]) == (f"{rig.name}.public.Odd_u002d1", "Envelope")
    assert schema["fields"][0]["type"][1]["fields"][2] == {
        "name": "gr_u00f6_u00dfe",
        "type": ["null", "int"],
        "default": None,
        "pg.name": "größe",
        "pg.type": "integer",
    }


@pytest.mark.any_postgres
def test_colliding_fields_are_refused_until_one_is_renamed(rig):
    rig.sql('CREATE TABLE t (id int PRIMARY KEY, "a-b" int, a_u002db int)')
    assert "rename" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()
    rig.configure(tables=[{"table": "t", "columns": {"a-b": {"rename": "dashed"}}}])
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 2, 3)")
    rig.run()
    assert rig.events("t")[0].after == {"id": 1, "dashed": 2, "a_u002db": 3}


@pytest.mark.any_postgres
def test_topics_are_made_with_the_documented_settings(rig):
    rig.sql(
        "CREATE TABLE keyed (id int PRIMARY KEY); CREATE TABLE bare (n int); ALTER TABLE bare REPLICA IDENTITY FULL"
    )
    rig.configure(kafka={"topics": {"partitions": 3, "config": {"segment.ms": 86400000}}})
    rig.run()

    def settings(suffix, *names):
        topic = f"{rig.name}.{suffix}"
        (answer,) = rig.judge.admin.describe_configs([ConfigResource("topic", topic)]).values()
        return rig.judge.topics()[topic], *(answer.result()[name].value for name in ("cleanup.policy", *names))

    week = str(7 * 24 * 3600 * 1000)
    assert settings("public.keyed", "min.compaction.lag.ms", "delete.retention.ms") == (3, "compact", week, week)
    assert settings("public.bare", "segment.ms") == (1, "delete", "86400000")
    assert settings("checkpoint") == settings("tables") == (1, "compact")
    assert settings("journal", "retention.ms") == (1, "delete", "-1")


@pytest.mark.long
@pytest.mark.any_postgres
def test_many_tables_get_the_same_records_as_few(rig):
    """From some number of topics on, records reach librdkafka by another call."""
    rig.configure(kafka={"topics": {"partitions": 2}})
    rig.sql("CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL")
    for number in range(60):
        rig.sql(f"CREATE TABLE t{number} (id int PRIMARY KEY); INSERT INTO t{number} SELECT generate_series(1, 40)")
    connector = rig.start()
    rig.sql("UPDATE t7 SET id = -id; DELETE FROM t7 WHERE id < -20; INSERT INTO bag VALUES (1), (1), (NULL)")
    rig.wait_for_events("bag", 4)
    assert "Starting again" not in rig.stop(connector)

    events = rig.assert_topic_equals_table("t7")
    assert (len(events), {event.partition for event in events}) == (40 + 120 + 40, {0, 1})
    rig.assert_topic_equals_table("bag")
