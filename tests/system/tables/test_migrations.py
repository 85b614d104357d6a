"""Each change is decoded with the columns of its own time, and a breaking one stops with ways out that work."""

from decimal import Decimal

import pytest

from tests.support.load import absent_standby, fill


@pytest.fixture
def rig(rig):
    rig.judge.registry.set_compatibility(f"{rig.topic('t')}-value", "BACKWARD")
    return rig


def test_a_day_of_migrations_read_long_after(rig):
    rig.sql("CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN cents AS numeric(8,2)")
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, a int, b text, m mood, c cents)")
    rig.configure(tables=["t"], kafka={"topics": {"partitions": 3}})
    rig.run()
    steps = [
        ("SELECT", "1, 'b', 'sad', 1.5"),
        ("ALTER TABLE t ADD d int, DROP c; DROP DOMAIN cents", "2, 'b', 'sad', 4"),
        ("ALTER TABLE t RENAME b TO bee; ALTER TYPE mood ADD VALUE 'glad'", "3, 'bee', 'glad', 4"),
        ("ALTER TABLE t ALTER a TYPE bigint, ALTER id TYPE bigint", f"{2**40}, 'bee', 'glad', 4"),
        ("ALTER TABLE t DROP bee; ALTER TABLE t RENAME TO renamed; CREATE VIEW t AS TABLE renamed", "5, 'sad', 4"),
    ]
    for number, (migration, values) in enumerate(steps):
        rig.sql(migration)
        rig.sql(f"INSERT INTO t VALUES ({number}, {values})")
    rig.run()

    events = rig.assert_topic_equals_table("t")
    assert sorted((event.after for event in events if event.op == "c"), key=lambda row: row["id"]) == [
        {"id": 0, "a": 1, "b": "b", "m": "sad", "c": Decimal("1.50")},
        {"id": 1, "a": 2, "b": "b", "m": "sad", "d": 4},
        {"id": 2, "a": 3, "bee": "bee", "m": "glad", "d": 4},
        {"id": 3, "a": 2**40, "bee": "bee", "m": "glad", "d": 4},
        {"id": 4, "a": 5, "m": "sad", "d": 4},
    ]
    assert len({event.raw_key for event in events}) == 5
    assert len(rig.journal("schema")) == 5
    assert len(rig.journal("table_rewritten")) == len(rig.journal("table_renamed")) == 1


WAYS_OUT = {
    "rename": ({"columns": {"v": {"rename": "v_2"}}}, "t", {"id": 2, "v_2": "seven"}),
    "exclude": ({"exclude": ["v"]}, "t", {"id": 2}),
    "topic": ({}, "t2", {"id": 2, "v": "seven"}),
}


@pytest.mark.long
@pytest.mark.any_postgres
@pytest.mark.parametrize("way", WAYS_OUT)
def test_what_the_registry_refuses_stops_and_each_way_out_works(rig, way):
    entry, topic, last_row = WAYS_OUT[way]
    rig.judge.registry.set_compatibility(f"{rig.topic('t2')}-value", "BACKWARD")
    fill(rig, 2)
    rig.run()
    # One transaction, so that rows of the old type come again after the stop.
    rig.sql("DELETE FROM t WHERE id = 4; UPDATE t SET v = 1; ALTER TABLE t ALTER v TYPE text; UPDATE t SET v = 'seven'")
    log = rig.run(exit_code=1)
    assert 'The column "v" of public.t changed from integer to text' in log
    assert way in log.partition("Fix:")[2]
    rig.configure(tables=[{"table": "t", "topic": rig.topic(topic), **entry}])
    rig.run()
    assert rig.replay(topic) == [last_row]
    assert rig.judge.registry.get_compatibility(f"{rig.topic('t')}-value") == "BACKWARD"


@pytest.mark.any_postgres
@pytest.mark.parametrize(
    ("old", "new"), [("numeric(12,2)", "numeric(12,4)"), ("timestamp", "timestamp with time zone")]
)
def test_a_change_of_meaning_stops_until_it_is_accepted(rig, old, new):
    value = "12.34" if "numeric" in old else "2020-01-02"
    rig.sql(f"CREATE TABLE t (id int PRIMARY KEY, v {old}); INSERT INTO t VALUES (1, '{value}')")
    rig.run()
    rig.sql(f"SET TimeZone = UTC; ALTER TABLE t ALTER v TYPE {new}; INSERT INTO t VALUES (2, '{value}')")
    assert f'{{"v": {{accept_type: "{new}"}}}}' in rig.run(exit_code=1)
    assert len(rig.events("t")) == 1
    rig.configure(tables=[{"table": "t", "columns": {"v": {"accept_type": new}}}])
    rig.run()
    assert sorted(rig.replay("t"), key=lambda row: row["id"]) == rig.rows("t ORDER BY id")


def test_a_new_topic_is_a_way_out_of_a_key_change_amid_rows(rig):
    fill(rig, 2)
    rig.configure(on_table_error="stop")  # so that the rows before the change come again
    rig.run()
    rig.sql("UPDATE t SET v = id; ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (v); UPDATE t SET id = 0")
    assert "give the table a new `topic`" in rig.run(exit_code=1)
    rig.configure(tables=[{"table": "t", "topic": rig.topic("t2")}])
    assert "left to a backfill" in rig.run()
    rig.assert_topic_equals_table("t", topic="t2")


def test_a_new_primary_key_under_full_is_noticed_while_running(rig):
    fill(rig, 1)
    rig.sql("ALTER TABLE t REPLICA IDENTITY FULL, ALTER v SET NOT NULL")
    connector = rig.start()
    rig.sql("UPDATE t SET v = 1")
    rig.wait_for_events("t", 2)
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v); INSERT INTO t VALUES (2, 2)")
    rig.wait_for_phase("t", "held")
    assert "is now [id, v]" in rig.stop(connector)
    assert len(rig.events("t")) == 2


def test_a_new_key_is_noticed_though_its_commit_is_streamed_before_it_is_visible(rig):
    fill(rig, 1)
    rig.sql("ALTER TABLE t REPLICA IDENTITY FULL, ALTER v SET NOT NULL")
    connector = rig.start()
    with absent_standby(rig) as commit_invisibly:
        commit_invisibly("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, v); INSERT INTO t VALUES (2, 2)")
        rig.wait_for_log(connector, "waits for a transaction with DDL")
    rig.wait_for_phase("t", "held")
    assert "is now [id, v]" in rig.stop(connector)
    assert rig.ops("t") == [("r", {"id": 2})]
