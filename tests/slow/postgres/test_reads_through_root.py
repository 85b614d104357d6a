"""SELECT on a partitioned table is enough for each partition that it gains."""


def test_later_partitions_are_backfilled_fetched_from_and_verified(rig):
    role = rig.connect_as_role()
    rig.sql(f"""
        CREATE TABLE t (id int PRIMARY KEY, n int, body text) PARTITION BY RANGE (id);
        ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        CREATE TABLE first PARTITION OF t FOR VALUES FROM (0) TO (10);
        INSERT INTO t VALUES (1, 0, repeat('x', 9000));
        GRANT SELECT ON t TO {role};
        CREATE PUBLICATION {rig.name} FOR TABLE t WITH (publish_via_partition_root)
    """)
    rig.configure(tables=["t"], postgres={"manage_publication": False})
    rig.run()
    rig.sql("""
        CREATE SCHEMA closed;
        CREATE TABLE closed.attached (LIKE t INCLUDING ALL);
        INSERT INTO closed.attached VALUES (11, 0, repeat('y', 9000));
        ALTER TABLE t ATTACH PARTITION closed.attached FOR VALUES FROM (10) TO (20);
        CREATE TABLE later PARTITION OF t FOR VALUES FROM (20) TO (30);
        INSERT INTO t VALUES (21, 0, repeat('z', 9000))
    """)
    rig.sql("VACUUM FULL first")
    rig.run()
    rig.sql("UPDATE t SET n = 1")
    rig.run()
    rig.assert_topic_equals_table("t")
    assert rig.verify()["public.t"]["outcome"] == "equal"
