"""A table or its config changes while it is held, and its held changes are neither lost nor leaked."""

import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def rig(rig):
    rig.configure(kafka={"topics": {"partitions": 1}})
    return rig


def changes(rig, topic):
    return [(event.op, *event.key.values()) for event in rig.events(topic) if event.op in ("c", "u", "d")]


def leaks(rig, topic):
    published = b"".join(message.value() or b"" for message in rig.judge.messages(rig.topic(topic)))
    return b"SECRET" in published + rig.held_bytes()


def add_and_rename_a_hidden_column(rig, first, second, *, is_followed):
    rig.sql(f"ALTER TABLE t ADD ssn text; INSERT INTO t VALUES ({first}, 'SECRET')")
    wait_for(lambda: is_followed(rig.state("t")), "the column's number")
    rig.sql(f"ALTER TABLE t RENAME ssn TO tax_number; INSERT INTO t VALUES ({second}, 'SECRET')")
    rig.wait_for_slot()
    assert not leaks(rig, "t")


def test_a_hidden_column_is_followed_through_a_rename_during_a_fault(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.configure(tables=[{"table": "t", "key": ["id"], "exclude": ["ssn"]}])
    rig.start()
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    rig.wait_for_phase("t", "held")
    add_and_rename_a_hidden_column(rig, 1, 2, is_followed=lambda state: "ssn" in state["numbers"])
    rig.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    rig.wait_for_phase("t", "streaming")
    assert (changes(rig, "t"), leaks(rig, "t")) == ([("c", 1), ("c", 2)], False)


@pytest.mark.long
def test_a_table_that_is_made_again_is_held_though_columns_are_hidden_and_leaks_none(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(tables=[{"table": "t", "exclude": ["ssn"]}])
    connector = rig.start()
    rig.sql("DROP TABLE t; CREATE TABLE t (code text PRIMARY KEY)")
    rig.wait_for_phase("t", "held")

    def is_followed(state):
        return any("ssn" in each["numbers"] for each in state["earlier_columns"])

    add_and_rename_a_hidden_column(rig, "'a'", "'b'", is_followed=is_followed)
    rig.sql("DELETE FROM t WHERE code = 'a'")
    rig.wait_for_slot()
    rig.reload(connector, tables=[{"table": "t", "exclude": ["ssn"], "topic": rig.topic("t2")}])
    rig.wait_for_phase("t2", "streaming")
    assert (changes(rig, "t2"), leaks(rig, "t2")) == ([("c", "a"), ("c", "b"), ("d", "a")], False)


@pytest.mark.long
def test_held_changes_outlast_a_way_back_to_a_topic_that_no_longer_fits(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(tables=["t"])
    rig.run()
    rig.sql("DROP TABLE t; CREATE TABLE t (code text PRIMARY KEY)")
    moved = [{"table": "t", "topic": rig.topic("t2")}]
    rig.configure(tables=moved)
    rig.run()
    rig.command("pause", "t")
    rig.sql("INSERT INTO t VALUES ('a'); DELETE FROM t")
    rig.run(exit_code=1)
    rig.configure(tables=["t"])
    assert "2 changes held" in rig.run(exit_code=1)
    rig.configure(tables=moved)
    rig.run(exit_code=1)
    rig.command("resume", "t")
    rig.run()
    assert changes(rig, "t2") == [("c", "a"), ("d", "a")]


@pytest.mark.long
def test_a_dropped_table_keeps_its_topic_for_its_held_changes(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(tables=["t"])
    rig.run()
    rig.command("pause", "t")
    rig.sql("INSERT INTO t VALUES (1); DROP TABLE t")
    rig.run(exit_code=1)
    rig.configure(tables=[{"table": "t", "topic": rig.topic("t2")}])
    assert "its held changes cannot go to another topic" in rig.run(exit_code=1)
    rig.configure(tables=["t"])
    rig.command("resume", "t")
    rig.run()
    assert changes(rig, "t") == [("c", 1)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("tables", "inherits", "migration"),
    [
        ("public.*", "", "ALTER TABLE root ATTACH PARTITION t DEFAULT"),
        ("parent", "INHERITS (parent)", "ALTER TABLE t NO INHERIT parent"),
    ],
    ids=["attached", "disinherited"],
)
def test_a_table_that_a_migration_takes_out_of_the_config_still_gets_its_held_changes(rig, tables, inherits, migration):
    rig.sql("CREATE TABLE root (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE parent (id int PRIMARY KEY)")
    rig.sql(f"CREATE TABLE t (id int PRIMARY KEY) {inherits}")
    rig.configure(tables=[tables])
    rig.start()
    rig.command("pause", "t")
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_slot()
    rig.sql(migration)
    wait_for(lambda: rig.journal("table_dropped"), "the discovery")
    rig.command("resume", "t")
    rig.wait_for_phase("t", "removed")
    assert (changes(rig, "t"), rig.journal("held_discarded")) == ([("c", 1)], [])
