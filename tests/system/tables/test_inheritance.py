"""Naming a table captures those that inherit from it, and a root can go by the keys of its partitions."""

import pytest

FAMILY = """
    CREATE TABLE t (id int PRIMARY KEY, ssn text);
    CREATE TABLE heir (extra int, PRIMARY KEY (id)) INHERITS (t);
    CREATE TABLE grandchild (PRIMARY KEY (id)) INHERITS (heir);
    CREATE TABLE unwanted (PRIMARY KEY (id)) INHERITS (t);
    CREATE TABLE no_key () INHERITS (t);
    INSERT INTO t VALUES (1, 'SECRET'); INSERT INTO heir VALUES (-2, 'SECRET'), (2, 'SECRET');
    INSERT INTO grandchild VALUES (3, 'SECRET'); INSERT INTO no_key VALUES (4, 'SECRET')
"""


def test_descendants_get_topics_of_their_own_with_the_hidden_columns_and_the_filter(rig):
    rig.sql(FAMILY)
    filtered = rig.version >= 15
    entry = {"table": "t", "exclude": ["ssn"], "where": "id > 0" if filtered else None}
    rig.configure(tables=[entry], exclude_tables=["unwanted"])
    assert "leaves out 1 table inheriting from public.t. Their rows reach no topic" in rig.run()
    rig.sql("ALTER TABLE t RENAME ssn TO tax_id; UPDATE t SET id = id * 10")
    rig.sql("CREATE TABLE late (PRIMARY KEY (id)) INHERITS (t); INSERT INTO late VALUES (5, 'SECRET')")
    rig.run()
    assert rig.replay("t") == [{"id": 10}]
    assert sorted(row["id"] for row in rig.replay("heir")) == ([20] if filtered else [-20, 20])
    assert (rig.replay("grandchild"), rig.replay("late")) == ([{"id": 30, "extra": None}], [{"id": 5}])
    assert not {rig.topic("unwanted"), rig.topic("no_key")} & set(rig.our_topics())
    (warning,) = rig.status()["warnings"]
    assert "public.no_key has no replica identity" in warning
    assert rig.verify(exit_code=1)["public.no_key"]["outcome"] == "unverified"

    rig.sql("INSERT INTO late VALUES (6, 'SECRET'); DROP TABLE late")
    rig.sql("ALTER TABLE grandchild NO INHERIT heir; UPDATE grandchild SET extra = 1")
    rig.configure(tables=[entry, "public.grand*"])
    rig.run()
    assert (rig.replay("grandchild"), rig.replay("late")) == ([{"id": 30, "extra": 1}], [{"id": 5}, {"id": 6}])


@pytest.mark.any_postgres
def test_hidden_columns_outlast_the_inheritance(rig):
    rig.sql(FAMILY + "; ALTER TABLE no_key ADD a int, ADD b int")
    rig.configure(tables=[{"table": "t", "exclude": ["ssn"]}, "heir", "public.no_*"])
    rig.run()
    rig.sql("ALTER TABLE heir NO INHERIT t; ALTER TABLE no_key NO INHERIT t, ADD PRIMARY KEY (id)")
    rig.sql("CREATE TABLE late (PRIMARY KEY (id)) INHERITS (heir); INSERT INTO late VALUES (5, 'SECRET')")
    assert "public.no_key looks like a copy" in rig.run()
    assert rig.replay("late") == [{"id": 5, "extra": None}]


@pytest.mark.any_postgres
def test_descendants_can_be_left_alone(rig):
    rig.sql(FAMILY)
    rig.configure(tables=["t"], include_descendants=False)
    rig.run()
    assert [topic for topic in rig.our_topics() if ".public." in topic] == [rig.topic("t")]


def test_a_root_without_a_key_goes_by_its_partitions_keys_if_they_are_unique_across_them(rig):
    rig.sql("""
        CREATE TABLE t (id int, zone int, v text) PARTITION BY LIST (zone);
        CREATE TABLE t1 PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN (1);
        CREATE TABLE t2 PARTITION OF t (PRIMARY KEY (id)) FOR VALUES IN (2);
        INSERT INTO t VALUES (1, 1, 'a'), (1, 2, 'b'), (2, 2, 'c')
    """)
    refusal = rig.run(exit_code=1)
    assert "would fail" not in refusal
    for text in ("could have the same key", "ADD PRIMARY KEY (id, zone)", "public.t2 REPLICA IDENTITY FULL"):
        assert text in refusal
    for leaf in ("t1", "t2"):
        rig.sql(f"ALTER TABLE {leaf} DROP CONSTRAINT {leaf}_pkey, ADD PRIMARY KEY (id, zone)")
    rig.run()
    rig.sql("UPDATE t SET zone = 1 WHERE id = 2; UPDATE t SET id = 3 WHERE v = 'a'; DELETE FROM t WHERE v = 'b'")
    rig.run()
    assert rig.assert_topic_equals_table("t")[0].key == {"id": 1, "zone": 1}
