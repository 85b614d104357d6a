"""Flat rows keep every promise of the envelope, in each format and encoding."""

import json

import pytest

from tests.support import debezium, load
from tests.support.waiting import wait_for

TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text, at date); INSERT INTO t VALUES (1, 'one'), (2, 'two')"
CHANGES = "INSERT INTO t VALUES (3, 'three'); UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2"


def event_of(record):
    return json.loads(dict(record.headers).get("walferry.event", "{}"))


def shown(rig):
    """Each record's operation, key and value, without the columns that are null."""

    def without_nulls(row):
        return row and {name: value for name, value in row.items() if value is not None}

    records = debezium.read(rig, rig.topic("t"))
    return [(event_of(each).get("op"), each.key["id"], without_nulls(each.value)) for each in records]


@pytest.mark.parametrize(
    ("format_", "encoding", "deletes"),
    [
        ("native", "avro", "tombstone"),
        pytest.param("native", "json", "rewrite", marks=pytest.mark.long),
        pytest.param("debezium", "json-with-schema", "null-value", marks=pytest.mark.long),
        pytest.param("debezium", "avro", "rewrite-with-tombstone", marks=pytest.mark.long),
        pytest.param("debezium", "string", "rewrite", marks=pytest.mark.long),
    ],
)
@pytest.mark.any_postgres
def test_changes_sweeps_and_repairs(rig, format_, encoding, deletes):
    def row(id_, v, op):
        mark = {"__deleted": str(op == "d").lower()} if "rewrite" in deletes else {}
        return op, id_, {"id": id_, **({"v": v} if v else {}), **mark, "kind": op}

    def deleted(id_):
        first = row(id_, None, "d") if "rewrite" in deletes else ("d", id_, None)
        return [first, (None, id_, None)] if deletes == "rewrite-with-tombstone" else [first]

    rig.sql(TABLE)
    rig.use_encoding(encoding)
    rig.configure(format=format_, flatten={"deletes": deletes, "fields": ["op:kind"], "headers": ["table"]})
    connector = rig.start()
    rig.sql(CHANGES)
    assert rig.verify()["public.t"]["outcome"] == "equal"
    expected = [row(1, "one", "r"), row(2, "two", "r"), row(3, "three", "c"), row(1, "new", "u"), *deleted(2)]
    assert shown(rig) == expected
    assert dict(debezium.read(rig, rig.topic("t"))[0].headers)["__table"] == b"t"

    # A change that no slot sees.
    rig.sql(f"BEGIN; ALTER PUBLICATION {rig.name} SET (publish = 'insert'); UPDATE t SET v = 'unseen' WHERE id = 3")
    rig.sql(f"ALTER PUBLICATION {rig.name} SET (publish = 'insert, update, delete, truncate'); COMMIT")
    assert rig.verify("--repair")["public.t"]["outcome"] in ("equal", "repaired")
    assert row(3, "unseen", "r") in shown(rig)

    for sweeps in (1, 2):  # the second finds nothing that is left to delete
        rig.sql("TRUNCATE t")
        assert rig.verify()["public.t"]["outcome"] == "equal"
        wait_for(lambda: len(rig.journal("sweep_finished")) >= sweeps, "the sweep")  # noqa: B023 - used at once
    rig.stop(connector)
    assert [each for each in shown(rig) if each[0] in ("d", None)] == [*deleted(2), *deleted(1), *deleted(3)]


@pytest.mark.long
def test_verify_judges_a_busy_table_and_each_change_comes_once_through_a_kill(rig):
    load.fill(rig, 500)
    rig.configure(flatten=True, transaction_events=True)
    connector = rig.start()
    with load.churn(rig, 500):
        rig.wait_for_events("t", 700)
        connector.end()
        connector = rig.start()
        assert rig.verify()["public.t"]["outcome"] == "equal"
    rig.stop(connector)
    rig.run()
    rows, positions, streamed = {}, {}, 0
    for record in debezium.read(rig, rig.topic("t")):
        event, id_ = event_of(record), record.key["id"]
        position = [event[name] for name in ("epoch", "commit_lsn", "lsn", "ordinal")]
        assert position > positions.get(id_, [])
        assert (record.value is None) == (event["op"] == "d")
        positions[id_], rows[id_] = position, record.value
        streamed += event["op"] != "r"
    assert {id_: row for id_, row in rows.items() if row} == {row["id"]: row for row in rig.rows("t")}
    ends = [event["event_counts"] for event in rig.own_events("transaction") if event["status"] == "END"]
    assert sum(counts["public.t"] for counts in ends) == streamed


@pytest.mark.long
@pytest.mark.any_postgres
def test_dropped_deletes_are_no_difference_and_remarks_are_in_a_header(rig):
    rig.sql(TABLE + "; CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1)")
    rig.configure(flatten={"deletes": "drop"}, tables=["t", {"table": "other", "flatten": False}])
    rig.run()
    rig.sql("DELETE FROM t WHERE id = 1; TRUNCATE t; INSERT INTO t VALUES (3, NULL, 'infinity')")
    assert "since deletes give no record" in rig.run()
    assert [each[:2] for each in shown(rig)] == [("r", 1), ("r", 2), ("c", 3)]
    remarks = json.loads(dict(debezium.read(rig, rig.topic("t"))[-1].headers)["walferry.remarks"])
    assert remarks == [{"row": "after", "column": "at", "kind": "approximate", "text": "infinity"}]
    verdict = rig.verify()["public.t"]
    assert (verdict["outcome"], verdict["kept"]) == ("equal", 2)
    assert rig.ops("other") == [("r", {"id": 1})]


@pytest.mark.long
@pytest.mark.any_postgres
def test_a_topic_keeps_its_shape_and_a_table_needs_a_key(rig):
    rig.sql(TABLE + "; CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL")
    rig.configure(flatten=True)
    assert "public.log has no key, so a flat row" in rig.run(exit_code=1)
    rig.configure(tables=["t"])
    rig.run()
    rig.sql(CHANGES)
    rig.configure(flatten=False)
    assert "has flat rows, and its consumers could not read" in rig.run(exit_code=1)
    assert len(shown(rig)) == 2
    rig.configure(flatten=True)
    rig.run()
    assert [each[:2] for each in shown(rig)[2:]] == [("c", 3), ("u", 1), ("d", 2)]


@pytest.mark.long
@pytest.mark.any_postgres
@pytest.mark.parametrize("was_flat", [True, False])
def test_a_topic_keeps_its_shape_when_the_state_is_lost(rig, was_flat):
    rig.sql(TABLE)
    rig.use_encoding("json")
    rig.configure(flatten=was_flat)
    rig.run()
    for suffix in ("checkpoint", "tables"):
        rig.delete_topic(f"{rig.name}.{suffix}")
    rig.configure(flatten=not was_flat)
    assert "set `flatten` as it was" in rig.command("recover", "--keep-slot", exit_code=1)
    rig.configure(flatten=was_flat)
    rig.command("recover", "--keep-slot")
    rig.run()
    assert rig.verify()["public.t"]["outcome"] == "equal"


@pytest.mark.long
@pytest.mark.any_postgres
def test_tail_and_dead_letters(rig):
    rig.sql(TABLE)
    rig.use_encoding("json")
    rig.configure(flatten=True, on_bad_row="dead_letter")
    rig.run()
    rig.sql(CHANGES + "; INSERT INTO t VALUES (4, repeat('x', 2000000))")
    assert 'Its largest column is "v"' in rig.run()
    tail = rig.spawn("--from-beginning", command="tail")
    rig.wait_for_log(tail, "delete   public.t id=2")
    assert 'update   public.t id=1 v="new" at=null' in tail.output()
    tail = rig.spawn("--from-beginning", "--json", command="tail")
    rig.wait_for_log(tail, '"op": "d"')
    last = debezium.json_lines(tail.output())[-1]
    assert (last["key"], last["value"], last["headers"]["walferry.event"]["op"]) == ({"id": 2}, None, "d")
