"""Bare keys, keys and partitions from other columns, skipped operations, and casts."""

import json

import pytest

from tests.support import load

pytestmark = [pytest.mark.long, pytest.mark.any_postgres]

TABLE = "CREATE TABLE t (tenant int, id int, v text, PRIMARY KEY (tenant, id))"
ROWS = "INSERT INTO t SELECT n % 3, n, 'v' FROM generate_series(1, 30) n"


@pytest.mark.parametrize("encoding", ["avro", "json", "string"])
def test_a_bare_key_is_swept_and_verified(rig, encoding):
    rig.sql("CREATE TABLE t (id text PRIMARY KEY); INSERT INTO t VALUES (''), ('a'), ('b')")
    rig.use_encoding(encoding)
    rig.configure(format="native" if encoding == "avro" else "debezium", tables=[{"table": "t", "bare_key": True}])
    rig.start()
    rig.sql("TRUNCATE t; INSERT INTO t VALUES ('a')")
    assert rig.verify()["public.t"]["outcome"] == "equal"
    gone = {each.key() for each in rig.judge.messages(rig.topic("t")) if each.value() is None}
    expected = {"avro": {b"\0", b"\2b"}, "json": {b'""', b'"b"'}, "string": {b"", b"b"}}[encoding]
    assert {key[5 * (encoding == "avro") :] for key in gone} == expected


def test_a_partition_from_a_part_of_the_key_keeps_the_topic_a_mirror(rig):
    rig.sql(f"{TABLE}; {ROWS}")
    rig.configure(tables=[{"table": "t", "partition_by": "tenant", "partitions": 4}])
    connector = rig.start()
    rig.sql("DELETE FROM t WHERE id = 1; TRUNCATE t")
    assert rig.verify()["public.t"]["outcome"] == "equal"
    assert {(event.key["tenant"], event.partition) for event in rig.events("t")} == {(0, 0), (1, 1), (2, 2)}
    rig.stop(connector)
    rig.configure(tables=["t"])
    assert "began with `partition_by: tenant`" in rig.run(exit_code=1)


def test_a_key_that_is_not_unique_needs_whole_deletes(rig):
    rig.sql(TABLE)
    rig.configure(tables=[{"table": "t", "record_key": "v"}])
    assert "a delete would not carry it" in rig.run(exit_code=1)
    rig.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 1, NULL), (1, 2, 'a'); DELETE FROM t WHERE id = 2; TRUNCATE t")
    rig.run()
    assert rig.ops("t") == [("c", {"v": None}), ("c", {"v": "a"}), ("d", {"v": "a"}), ("tombstone", {"v": "a"})]


def test_a_backfill_under_writes_tells_rows_with_one_record_key_apart(rig):
    load.fill(rig, 20_000)
    rig.sql("ALTER TABLE t ADD kind int NOT NULL DEFAULT 1, REPLICA IDENTITY FULL")
    rig.configure(tables=[{"table": "t", "record_key": "kind", "bare_key": True}], backfill={"rows_per_second": 10_000})
    with load.churn(rig, 20_000):
        rig.stop(rig.start())
    rig.run()
    rows = {}
    for event in rig.events("t"):
        assert event.key == 1
        if event.op == "d":
            rows.pop(event.value["before"]["id"], None)
        elif event.value:
            rows[event.after["id"]] = event.after
    assert rows == {row["id"]: row for row in rig.rows("t")}


def test_skipped_operations_and_the_way_back(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v int)")
    rig.configure(tables=[{"table": "t", "skipped_operations": "update, delete"}])
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 0), (2, 0); UPDATE t SET v = 1; DELETE FROM t WHERE id = 2")
    rig.run()
    assert [op for op, _ in rig.ops("t")] == ["c", "c"]
    rig.configure(tables=["t"])
    rig.run()
    rig.assert_topic_equals_table("t")


def test_casts_and_new_names_are_verified_and_cause_no_backfill(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, price numeric(5,2), digits text); INSERT INTO t VALUES (1, 1.5, 'x')")
    rig.use_encoding("json")
    flatten = {"cast": {"price": "float64", "digits": "int32"}, "rename": {"id": "number"}}
    rig.configure(format="debezium", flatten=flatten)
    rig.start()
    rig.sql("INSERT INTO t VALUES (2, 0, '7')")
    rig.sql("ALTER TABLE t ADD later int")
    assert rig.verify()["public.t"]["outcome"] == "equal"
    first, second = rig.judge.messages(rig.topic("t"))
    assert (first.key(), first.value()) == (b'{"id":1}', b'{"number":1,"price":1.5,"digits":null}')
    assert json.loads(dict(first.headers())["walferry.remarks"])[0]["text"] == "x"
    assert json.loads(second.value())["digits"] == 7


def test_a_partition_is_not_guessed_from_a_value_that_was_not_sent(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, tenant text, n int); ALTER TABLE t ALTER tenant SET STORAGE EXTERNAL")
    rig.configure(tables=[{"table": "t", "partition_by": ["tenant"], "skipped_operations": ["delete"]}])
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, repeat('x', 3000), 0); UPDATE t SET n = 1")
    assert "sent no value" in rig.run(exit_code=1)
    assert len(rig.events("t")) == 1


def test_a_record_key_that_is_too_large_is_set_aside(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.configure(on_bad_row="dead_letter", tables=[{"table": "t", "record_key": ["v"]}])
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, repeat('x', 1500000)); DELETE FROM t")
    rig.run()
    assert len(rig.own_events("dead-letters")) == 3
