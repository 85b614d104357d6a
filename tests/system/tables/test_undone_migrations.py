"""Migrations that change what rows read as, and leave little or no trace in the catalog."""

import pytest

from tests.support.load import fill
from tests.support.scenarios import Scenario, applicable, play, set_up, wrong_topics
from tests.support.waiting import wait_for

PLAIN = "CREATE TABLE @ (id int PRIMARY KEY, v int, w int); INSERT INTO @ VALUES (1, 1, 1), (2, 2, 2);"
PARTED = """
    CREATE TABLE @ (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE @_1 PARTITION OF @ FOR VALUES FROM (0) TO (10); INSERT INTO @ VALUES (1, 1);
"""
NEW_PARTITION = "CREATE TABLE @_2 PARTITION OF @ FOR VALUES FROM (10) TO (20)"
FILL_IT = "INSERT INTO @ VALUES (11, 11), (12, 12)"
NOW_US = "SELECT extract(epoch FROM now()) * 1000000"
ENUM = "CREATE TYPE @_e AS ENUM ('old');"
RENAME_LABEL = "ALTER TYPE @_e RENAME VALUE 'old' TO 'new'"


def with_type(types, column, value):
    return f"{ENUM} {types}; CREATE TABLE @ (id int PRIMARY KEY, v {column}); INSERT INTO @ VALUES (1, '{value}')"


COMPOSITE = with_type("CREATE TYPE @_c AS (n int, e @_e)", "@_c", "(1,old)")

MIGRATIONS = {
    "key_dropped_under_full": Scenario(
        PLAIN + "ALTER TABLE @ REPLICA IDENTITY FULL",
        [
            "ALTER TABLE @ DROP CONSTRAINT @_pkey",
            "INSERT INTO @ VALUES (1, 9, 9)",
            "DELETE FROM @ WHERE v = 9",
            "ALTER TABLE @ ADD PRIMARY KEY (id)",
        ],
    ),
    "key_dropped_with_full_for_a_while": Scenario(
        PLAIN,
        [
            "ALTER TABLE @ DROP CONSTRAINT @_pkey, REPLICA IDENTITY FULL; INSERT INTO @ VALUES (1, 9, 9)",
            "DELETE FROM @ WHERE v = 9; ALTER TABLE @ ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT",
        ],
    ),
    "default_on_partitioned": Scenario(PARTED, ["ALTER TABLE @ ADD tier int DEFAULT 3"]),
    "partition_truncated": Scenario(PARTED, [NEW_PARTITION, FILL_IT, "TRUNCATE @_2"]),
    "partition_truncated_at_birth": Scenario(PARTED, [f"{NEW_PARTITION}; {FILL_IT}; TRUNCATE @_2"]),
    "partition_truncated_in_a_savepoint": Scenario(
        PARTED, [f"BEGIN; SAVEPOINT s; {NEW_PARTITION}; {FILL_IT}; TRUNCATE @_2; RELEASE s; COMMIT"]
    ),
    "partition_with_another_identity": Scenario(
        PARTED + "ALTER TABLE @ ALTER v SET NOT NULL; CREATE UNIQUE INDEX @_v ON @_1 (v)",
        [
            "ALTER TABLE @_1 REPLICA IDENTITY USING INDEX @_v; UPDATE @ SET id = 5;"
            "ALTER TABLE @_1 REPLICA IDENTITY DEFAULT"
        ],
    ),
    "partitions_own_key_dropped": Scenario(
        """CREATE TABLE @ (id int, v int) PARTITION BY RANGE (id);
           CREATE TABLE @_1 PARTITION OF @ (PRIMARY KEY (id)) DEFAULT; INSERT INTO @ VALUES (1, 1)""",
        [
            "ALTER TABLE @_1 DROP CONSTRAINT @_1_pkey, REPLICA IDENTITY FULL; INSERT INTO @ VALUES (1, 9);"
            "DELETE FROM @ WHERE v = 9; ALTER TABLE @_1 ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT"
        ],
    ),
    "partition_dropped": Scenario(PARTED, [NEW_PARTITION, FILL_IT, "DROP TABLE @_2"]),
    "partition_detached": Scenario(PARTED, [NEW_PARTITION, FILL_IT, "ALTER TABLE @ DETACH PARTITION @_2"]),
    "partition_away_for_a_while": Scenario(
        PARTED,
        [
            *(NEW_PARTITION, FILL_IT, "ALTER TABLE @ DETACH PARTITION @_2; DELETE FROM @_2 WHERE id = 11"),
            "ALTER TABLE @ ATTACH PARTITION @_2 FOR VALUES FROM (10) TO (20)",
        ],
    ),
    "renamed_and_back": Scenario(
        PLAIN, ["ALTER TABLE @ RENAME w TO x", "INSERT INTO @ VALUES (3, 3, 3)", "ALTER TABLE @ RENAME x TO w"]
    ),
    "names_traded_and_back": Scenario(
        PLAIN,
        [
            trade := "ALTER TABLE @ RENAME v TO x; ALTER TABLE @ RENAME w TO v; ALTER TABLE @ RENAME x TO w",
            "INSERT INTO @ VALUES (3, 4, 5)",
            trade,
        ],
    ),
    "added_and_renamed": Scenario(
        PLAIN, ["ALTER TABLE @ ADD x int", "INSERT INTO @ VALUES (3, 3, 3, 3)", "ALTER TABLE @ RENAME x TO y"]
    ),
    "added_twice": Scenario(
        PLAIN, ["ALTER TABLE @ ADD x int", "INSERT INTO @ VALUES (3, 3, 3, 3)", "ALTER TABLE @ DROP x, ADD x int"]
    ),
    "made_again_and_renamed": Scenario(
        PLAIN, ["ALTER TABLE @ DROP w, ADD w int", "INSERT INTO @ VALUES (3, 3, 3)", "ALTER TABLE @ RENAME w TO x"]
    ),
    "expression_dropped": Scenario(
        PLAIN + "ALTER TABLE @ ADD g int GENERATED ALWAYS AS (v + 1) STORED", ["ALTER TABLE @ ALTER g DROP EXPRESSION"]
    ),
    "label_in_domain_over_domain": Scenario(
        with_type("CREATE DOMAIN @_d AS @_e; CREATE DOMAIN @_dd AS @_d", "@_dd", "old"), [RENAME_LABEL]
    ),
    "label_in_composite": Scenario(COMPOSITE, [RENAME_LABEL]),
    "label_in_range": Scenario(with_type("CREATE TYPE @_r AS RANGE (subtype = @_e)", "@_r", "[old,)"), [RENAME_LABEL]),
    "label_renamed_and_back": Scenario(
        with_type("SELECT", "@_e", "old"),
        [RENAME_LABEL, "INSERT INTO @ VALUES (2, 'new')", "ALTER TYPE @_e RENAME VALUE 'new' TO 'old'"],
    ),
    "label_added_and_renamed": Scenario(
        with_type("SELECT", "@_e", "old"),
        ["ALTER TYPE @_e ADD VALUE 'a'", "INSERT INTO @ VALUES (2, 'a')", "ALTER TYPE @_e RENAME VALUE 'a' TO 'b'"],
    ),
    "attribute_added": Scenario(COMPOSITE, ["ALTER TYPE @_c ADD ATTRIBUTE x int"]),
    "attribute_added_and_dropped": Scenario(
        COMPOSITE,
        [
            "ALTER TYPE @_c ADD ATTRIBUTE x int",
            "INSERT INTO @ VALUES (2, '(2,old,2)')",
            "ALTER TYPE @_c DROP ATTRIBUTE x",
        ],
    ),
}

# These must cost no backfill and no sweep.
ORDINARY = {
    "column_added": Scenario(PLAIN, ["UPDATE @ SET v = 5", "ALTER TABLE @ ADD x int", "UPDATE @ SET x = 1"]),
    "last_column_replaced": Scenario(
        PLAIN, ["UPDATE @ SET v = 5", "ALTER TABLE @ DROP w", "ALTER TABLE @ ADD x int", "UPDATE @ SET x = 1"]
    ),
    "key_rebuilt": Scenario(
        PLAIN,
        ["UPDATE @ SET v = 5", "ALTER TABLE @ DROP CONSTRAINT @_pkey, ADD PRIMARY KEY (id)", "UPDATE @ SET v = 6"],
    ),
    "reindexed_under_full": Scenario(
        PLAIN + "ALTER TABLE @ REPLICA IDENTITY FULL", ["REINDEX TABLE CONCURRENTLY @", "UPDATE @ SET v = 5"]
    ),
    "partition_made": Scenario(PARTED, [NEW_PARTITION, FILL_IT]),
    "label_added": Scenario(
        with_type("SELECT", "@_e", "old"), ["ALTER TYPE @_e ADD VALUE 'a'", "UPDATE @ SET v = 'a'"]
    ),
    "attribute_renamed": Scenario(COMPOSITE, ["ALTER TYPE @_c RENAME ATTRIBUTE n TO m"]),
}


@pytest.mark.parametrize("connector_is", ["down", pytest.param("running", marks=pytest.mark.long)])
def test_each_topic_ends_equal_to_its_table(rig, connector_is):
    scenarios = applicable(rig, MIGRATIONS)
    if connector_is == "running":  # it would stop at the first row without the key, as documented
        scenarios = {name: each for name, each in scenarios.items() if not name.startswith("key_dropped")}
    set_up(rig, scenarios)
    rig.sql(with_type("CREATE DOMAIN @_d AS @_e", "@_d[]", "{old}").replace("@", "in_array"))
    rig.configure(tables=[*scenarios, "in_array"])
    connector = rig.start()
    if connector_is == "down":
        rig.stop(connector)
    play(rig, scenarios)
    rig.sql(RENAME_LABEL.replace("@", "in_array"))
    if connector_is == "running":
        rig.stop(connector)
    rig.run()
    assert (wrong_topics(rig, scenarios), rig.replay("in_array")) == ([], [{"id": 1, "v": ["new"]}])


def test_ordinary_migrations_cost_no_backfill(rig):
    set_up(rig, ORDINARY)
    rig.configure(tables=[*ORDINARY])
    rig.run()
    play(rig, ORDINARY)
    assert "planned" not in rig.run()
    assert set(rig.verify()) == {f"public.{table}" for table in ORDINARY}


def test_a_new_label_that_was_renamed_is_found_after_a_vacuum(rig):
    rig.sql(f"{with_type('SELECT', '@_e', 'old')}; {RENAME_LABEL}".replace("@", "t"))
    rig.sql("VACUUM pg_enum")
    vacuums = "SELECT vacuum_count FROM pg_stat_sys_tables WHERE relname = 'pg_enum'"
    wait_for(lambda: rig.value(vacuums), "the statistics")
    rig.run()
    play(rig, {"t": MIGRATIONS["label_added_and_renamed"]})
    rig.run()
    rig.assert_topic_equals_table("t")


def test_a_truncate_under_another_captured_tables_name_reaches_its_own_topic(rig):
    fill(rig, 2, "a")
    fill(rig, 2, "b")
    rig.run()
    trade = "ALTER TABLE a RENAME TO x; ALTER TABLE b RENAME TO a; ALTER TABLE x RENAME TO b"
    rig.sql(f"{trade}; TRUNCATE b; {trade}")
    rig.run()
    assert wrong_topics(rig, "ab") == []


def test_a_type_that_spells_the_same_value_differently_is_backfilled(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v cidr); INSERT INTO t VALUES (1, '10.0.0.1/32')")
    rig.run()
    rig.sql("ALTER TABLE t ALTER v TYPE inet")
    rig.run()
    assert rig.replay("t") == [{"id": 1, "v": "10.0.0.1"}]


def test_under_a_publication_of_all_tables_writes_to_an_unlogged_one_arrive(rig):
    fill(rig, 2)
    rig.sql(f"CREATE PUBLICATION {rig.name} FOR ALL TABLES")
    rig.configure(postgres={"manage_publication": False})
    rig.run()
    rig.sql("ALTER TABLE t SET UNLOGGED; INSERT INTO t VALUES (1, 1); DELETE FROM t WHERE id = 2")
    rig.sql("ALTER TABLE t SET LOGGED")
    rig.run()
    rig.assert_topic_equals_table("t")


@pytest.mark.postgres_since(15)
def test_under_a_publication_of_a_schema_writes_to_a_table_that_was_in_another_arrive(rig):
    fill(rig, 2)
    rig.sql(f"CREATE SCHEMA other; CREATE PUBLICATION {rig.name} FOR TABLES IN SCHEMA public")
    rig.configure(postgres={"manage_publication": False})
    rig.run()
    rig.sql("ALTER TABLE t SET SCHEMA other")
    rig.sql("UPDATE other.t SET id = 1 WHERE id = 2")
    rig.sql("ALTER TABLE other.t SET SCHEMA public")
    rig.run()
    rig.assert_topic_equals_table("t")


def test_no_sweep_deletes_rows_that_are_kept_on_purpose(rig):
    fill(rig, 2, "truncated")
    fill(rig, 2, "intact")
    rig.configure(on_truncate="ignore")
    rig.run()
    rig.sql("TRUNCATE truncated")
    rig.sql(f"CREATE ROLE {rig.name} SUPERUSER; ALTER PUBLICATION {rig.name} OWNER TO {rig.name}")
    rig.sql(f"ALTER PUBLICATION {rig.name} DROP TABLE intact; DELETE FROM intact WHERE id = 2")
    rig.run()
    assert len(rig.replay("truncated")) == 2
    rig.assert_topic_equals_table("intact")


@pytest.mark.any_postgres
def test_a_requested_backfill_ends_with_its_table(rig):
    fill(rig, 2000)
    rig.configure(tables=[{"table": "t", "backfill": False}], backfill={"rows_per_second": 100})
    connector = rig.start()
    rig.command("backfill", "t")
    rig.wait_for_events("t", 1)
    rig.sql("ALTER TABLE t RENAME TO t_old; CREATE TABLE t (id int PRIMARY KEY, v int)")
    rig.wait_for_log(connector, "Another table has taken the place")
    rig.sql("INSERT INTO t VALUES (4000, 7)")
    wait_for(lambda: not rig.state("t")["jobs"], "the end of all jobs")
    rig.stop(connector)
    rig.run()
    assert rig.replay("t") == [{"id": 4000, "v": 7}]
    assert "walferry backfill public.t" in rig.status()["warnings"][0]


def test_a_commit_under_an_origin_without_a_time_claims_no_false_one(rig):
    fill(rig, 0)
    rig.run()
    rig.sql(f"SELECT pg_replication_origin_create('{rig.name}')")
    rig.sql(f"SELECT pg_replication_origin_session_setup('{rig.name}')")
    # PostgreSQL gives the first commit the year 2000, and each later one the time of the first.
    began_us = []
    for number in (1, 2):
        began_us.append(rig.value(NOW_US))
        rig.sql(f"INSERT INTO t VALUES ({number}, 1)")
        rig.sql("SELECT pg_current_xact_id()")
    rig.sql(f"SELECT pg_replication_origin_session_reset(), pg_replication_origin_drop('{rig.name}')")
    rig.run()
    for event, earliest_us in zip(rig.events("t"), began_us, strict=True):
        assert earliest_us < event.value["source"]["ts_us"] < rig.value(NOW_US)


def test_a_table_without_a_key_is_sent_again_after_changes_that_had_a_column_which_is_gone(rig):
    rig.sql("CREATE TABLE t (v int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1), (2)")
    rig.run()
    rig.sql("ALTER TABLE t ADD w int DEFAULT 7; DELETE FROM t WHERE v = 1")  # its `before` matches no published row
    rig.sql("ALTER TABLE t DROP w")
    rig.run()
    assert rig.ops("t")[-2:] == [("t", None), ("r", None)]
