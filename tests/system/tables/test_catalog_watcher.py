"""What changes a table without a word in the stream is noticed, journalled and mended."""

import pytest

from tests.support.load import fill

PARTED = """
    CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE t1 PARTITION OF t FOR VALUES FROM (0) TO (10);
    CREATE TABLE t2 PARTITION OF t FOR VALUES FROM (10) TO (20);
    INSERT INTO t VALUES (1, 1), (11, 11);
"""


def tables_in(rig, event):
    return sorted(entry["table"] for entry in rig.journal(event))


def test_ddl_while_the_connector_runs(rig):
    tables = ("defaulted", "rewritten", "swapped", "dropped", "unpublished", "vacuumed")
    for table in tables:
        fill(rig, 3, table)
    rig.sql("CREATE TYPE mood AS ENUM ('sad'); CREATE TABLE labelled (m mood PRIMARY KEY)")
    rig.sql("INSERT INTO labelled VALUES ('sad')")
    rig.configure(exclude_tables=["*_new"])
    connector = rig.start()
    fill(rig, 1, "swapped_new")
    rig.sql("VACUUM FULL vacuumed")
    rig.sql(f"""
        ALTER TABLE defaulted ADD tier int DEFAULT 3;
        ALTER TABLE rewritten ALTER id TYPE int USING id + 1;
        UPDATE swapped_new SET v = 9; DROP TABLE swapped; ALTER TABLE swapped_new RENAME TO swapped;
        INSERT INTO swapped VALUES (7, 7);
        DROP TABLE dropped;
        ALTER PUBLICATION {rig.name} DROP TABLE unpublished; DELETE FROM unpublished WHERE id = 2;
        ALTER TYPE mood RENAME VALUE 'sad' TO 'blue';
        CREATE TABLE later (id int PRIMARY KEY); INSERT INTO later VALUES (1);
    """)
    rig.wait_for_log(connector, "No backfill or sweep is left", times=2)
    rig.stop(connector)
    for table in {*tables, "labelled", "later"} - {"dropped"}:
        rig.assert_topic_equals_table(table)
    assert len(rig.events("vacuumed")) == len(rig.events("dropped")) == 3
    assert tables_in(rig, "columns_changed") == ["public.defaulted", "public.labelled"]
    assert tables_in(rig, "table_rewritten") == ["public.rewritten", "public.vacuumed"]
    for event, table in (
        ("table_swapped", "swapped"),
        ("table_dropped", "dropped"),
        ("publication_changed", "unpublished"),
    ):
        assert tables_in(rig, event) == [f"public.{table}"]
    assert "planned" not in rig.run()


def test_partitions_that_come_and_go(rig):
    rig.sql(PARTED)
    rig.configure(tables=["t"])
    rig.run()
    rig.sql("CREATE TABLE t3 (LIKE t); INSERT INTO t3 VALUES (21, 21)")
    rig.sql("ALTER TABLE t ATTACH PARTITION t3 FOR VALUES FROM (20) TO (30)")
    rig.sql("CREATE TABLE t4 PARTITION OF t FOR VALUES FROM (30) TO (40); INSERT INTO t VALUES (31, 31)")
    rig.run()
    assert [(event.op, event.key["id"]) for event in rig.events("t")[2:]] == [("c", 31), ("r", 21)]
    for change in ("TRUNCATE t1", "ALTER TABLE t DETACH PARTITION t2"):
        rig.sql(change)
        rig.run()
        rig.assert_topic_equals_table("t")
    for event in ("partition_attached", "partition_truncated", "partition_detached"):
        assert tables_in(rig, event) == ["public.t"]


def test_a_partition_without_full_is_refused_at_first_and_marked_later(rig):
    rig.sql(PARTED + "ALTER TABLE t REPLICA IDENTITY FULL; ALTER TABLE t1 REPLICA IDENTITY FULL")
    assert "ALTER TABLE public.t2 REPLICA IDENTITY FULL;" in rig.run(exit_code=1)
    rig.sql("ALTER TABLE t2 REPLICA IDENTITY FULL")
    rig.run()
    rig.sql("CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (20) TO (30)")
    rig.sql("INSERT INTO t VALUES (21, 21); DELETE FROM t WHERE id = 21")
    assert "ALTER TABLE public.t3 REPLICA IDENTITY FULL;" in rig.run()
    delete = rig.assert_topic_equals_table("t")[-2].value
    assert delete["remarks"] == [{"row": "before", "column": "v", "kind": "unchanged", "text": None}]


def test_a_table_that_loses_its_identity_is_unpublished_until_it_has_one(rig):
    fill(rig, 2)
    connector = rig.start()
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    rig.wait_for_log(connector, "out of the publication for now")
    rig.sql("DELETE FROM t WHERE id = 2; ALTER TABLE t ADD PRIMARY KEY (id)")
    rig.wait_for_log(connector, "1 row deleted")
    rig.stop(connector)
    rig.assert_topic_equals_table("t")


def test_new_tables_that_are_locked_or_someone_elses_stop_no_other(rig):
    fill(rig, 0)
    role = rig.connect_as_role()
    rig.sql(f"ALTER TABLE t OWNER TO {role}")
    rig.run()
    fill(rig, 1, "foreign_owned")
    fill(rig, 1, "locked")
    rig.sql(f"ALTER TABLE locked OWNER TO {role}")
    locker = rig.connect()
    locker.execute("BEGIN; LOCK TABLE locked IN SHARE MODE")
    connector = rig.start()
    rig.sql("INSERT INTO t VALUES (1, 1)")
    rig.wait_for_events("t", 1)
    assert "Waiting for a lock, to publish public.locked" in connector.output()
    assert tables_in(rig, "table_skipped") == ["public.foreign_owned"]
    locker.execute("COMMIT")
    rig.wait_for_events("locked", 1)


def test_a_swapped_table_with_another_key_is_not_taken_for_a_rename(rig):
    fill(rig, 1)
    rig.run()
    rig.sql("DROP TABLE t; CREATE TABLE t (other int PRIMARY KEY, id int)")
    assert "is now [other]" in rig.run(exit_code=1)


@pytest.mark.any_postgres
def test_a_deleted_topic_is_filled_again(rig):
    fill(rig, 3)
    rig.run()
    rig.delete_topic(rig.topic("t"))
    assert "was deleted" in rig.run()
    assert len(rig.assert_topic_equals_table("t")) == 3


def test_a_table_that_comes_back_loses_the_rows_deleted_meanwhile(rig):
    fill(rig, 3)
    fill(rig, 0, "other")
    rig.run()
    rig.configure(tables=["other"])
    rig.run()
    rig.sql("DELETE FROM t WHERE id = 2; UPDATE t SET v = 1")
    rig.configure(tables=["other", "t"])
    rig.run()
    rig.assert_topic_equals_table("t")


def test_with_backfill_off_the_journal_names_the_command(rig):
    fill(rig, 1)
    rig.configure(tables=[{"table": "t", "backfill": False}])
    rig.run()
    rig.sql("ALTER TABLE t ADD tier int DEFAULT 3")
    rig.run()
    (entry,) = rig.journal("backfill_needed")
    assert "walferry backfill public.t" in entry["message"]
    assert rig.events("t") == []


def test_a_publication_of_the_dbas_is_only_checked(rig):
    fill(rig, 3)
    fill(rig, 0, "theirs")
    role = rig.connect_as_role()
    rig.sql(f"GRANT SELECT ON t TO {role}")
    rig.configure(tables=["t"], postgres={"manage_publication": False})
    assert "CREATE PUBLICATION" in rig.run(exit_code=1)
    rig.sql(f"CREATE PUBLICATION {rig.name} FOR TABLE theirs")
    add = f"ALTER PUBLICATION {rig.name} ADD TABLE public.t"
    assert f"{add};" in rig.run(exit_code=1)
    rig.sql(add + (" WHERE (id > 2)" if rig.version >= 15 else "; DELETE FROM t WHERE id = 2"))
    connector = rig.start()
    rig.sql("INSERT INTO theirs VALUES (1); INSERT INTO t VALUES (5, 5)")
    assert [event.key["id"] for event in rig.wait_for_events("t", 3)] == [4, 6, 5]
    rig.sql(f"ALTER PUBLICATION {rig.name} DROP TABLE t")
    rig.wait_for_phase("t", "held")
    assert "is not in the publication" in rig.stop(connector)
    assert rig.sql("SELECT tablename FROM pg_publication_tables") == [("theirs",)]
    assert rig.journal("table_skipped") == []


@pytest.mark.parametrize(
    "unstreamed",
    [
        pytest.param(
            [
                "ALTER TABLE p DETACH PARTITION middle",
                "UPDATE middle SET note = 'new' WHERE id = 1; DELETE FROM middle WHERE id = 2",
                "ALTER TABLE p ATTACH PARTITION middle DEFAULT",
            ],
            id="a partition above the leaf is away",
        ),
        pytest.param(
            ["ALTER TABLE leaf SET UNLOGGED", "INSERT INTO p VALUES (3, 'new')", "ALTER TABLE leaf SET LOGGED"],
            id="a leaf is unlogged for a while",
        ),
        pytest.param(["ALTER TABLE p DROP note", "ALTER TABLE p ADD note text"], id="a column is made again"),
    ],
)
def test_changes_that_leave_the_catalog_looking_as_before_are_found(rig, unstreamed):
    rig.sql("""
        CREATE TABLE p (id int PRIMARY KEY, note text) PARTITION BY LIST (id);
        CREATE TABLE middle PARTITION OF p DEFAULT PARTITION BY LIST (id);
        CREATE TABLE leaf PARTITION OF middle DEFAULT; INSERT INTO p VALUES (1, 'old'), (2, 'old')
    """)
    rig.configure(tables=["p"])
    rig.run()
    for statement in unstreamed:
        rig.sql(statement)
    rig.run()
    rig.assert_topic_equals_table("p")


def test_a_table_that_a_pattern_finds_late_is_said_to_need_a_backfill(rig):
    rig.sql("CREATE TABLE first (id int PRIMARY KEY)")
    rig.configure(tables=[{"table": "public.*", "backfill": False}])
    rig.run()
    rig.sql("CREATE TABLE late (id int PRIMARY KEY); INSERT INTO late VALUES (1)")
    rig.run()
    assert [entry["table"] for entry in rig.journal("backfill_needed")] == ["public.late"]
