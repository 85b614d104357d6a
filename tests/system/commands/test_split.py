"""`init --split`, and a table that moves from one of those connectors to another."""

import time
from functools import partial

import pytest
from ruamel.yaml import YAML

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.any_postgres]


def split(rig, count, *options, exit_code=0):
    folder, dsn = rig.config_path.with_suffix(""), rig.settings["postgres"]["dsn"]
    options = "--kafka", rig.sandbox.kafka.address, "--split", count, "--directory", folder, *options
    said = rig.command("init", dsn, *options, exit_code=exit_code)
    return said, [YAML(typ="safe").load(path) for path in sorted(folder.glob("*.yaml"))]


def use_config(rig, config, *tables):
    rig.settings = {**config, "tables": list(tables), "postgres": rig.settings["postgres"], "http": None}
    rig.configure(kafka={"topics": {"partitions": 3}})


def test_tables_are_divided_by_their_writes(rig):
    rig.sql("""
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF parted DEFAULT;
        CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY);
        CREATE TABLE "c*" (id int PRIMARY KEY);
        CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (a); CREATE TABLE unfit (id int)
    """)
    with rig.connect() as writer:  # its counts are published when it ends
        for table, rows in {"parted": 1000, "a": 600, "b": 300, '"c*"': 100}.items():
            writer.execute(f"INSERT INTO {table} SELECT generate_series(1, {rows})")
    wait_for(lambda: rig.value("SELECT sum(n_tup_ins) FROM pg_stat_user_tables") == 2000, "the statistics")
    assert "has only 5 tables" in split(rig, 6, exit_code=2)[0]
    said, configs = split(rig, 2)
    assert [each["tables"] for each in configs] == [
        ["public.heir", "public.parted"],
        ["public.a", "public.b", 'public."c*"'],
    ]
    assert (said.count("50% of the writes"), "Left out: public.unfit" in said) == (2, True)
    assert [each["include_descendants"] for each in configs] == [False, False]
    assert "is there already" in split(rig, 2, exit_code=2)[0]


@pytest.mark.parametrize("readers", ["avro", "connect-json"])
def test_a_table_moves_to_another_connector_and_keeps_its_topic(rig, readers):
    use = partial(use_config, rig)
    for table in ("moved", "one", "two"):
        rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} SELECT generate_series(1, 20)")
    registry = ("--registry", rig.sandbox.registry.url) if readers == "avro" else ()
    first, second = split(rig, 2, "--readers", readers, *registry)[1]
    for config, tables in ((second, ["two"]), (first, ["moved", "one"])):
        use(config, *tables)
        rig.run()

    use(second, "two", "moved")
    assert f"The connector {rig.name}-1 still sends public.moved" in rig.command(
        "recover", "--no-backfill", exit_code=1
    )

    use(first, "one")
    rig.run()
    rig.sql("DELETE FROM moved WHERE id < 5; INSERT INTO moved VALUES (21); DELETE FROM two WHERE id = 1")
    use(second, "two", "moved")
    assert "walferry recover --no-backfill" in rig.run(exit_code=1)
    assert "read only those again: public.moved." in rig.command("recover", "--no-backfill")
    rig.sql("DELETE FROM moved WHERE id = 5")
    rig.run()

    assert [verdict["outcome"] for verdict in rig.verify().values()] == ["equal", "equal"]
    latest = {message.key(): message.value() for message in rig.judge.messages(rig.topic("moved"))}
    assert (len(latest), sum(map(bool, latest.values()))) == (21, 16)
    assert len(list(rig.judge.messages(rig.topic("two")))) == 20 + 2

    # And back, though an administrator has published it already.
    epoch = rig.judge.documents(f"{rig.name}-2.checkpoint")[-1]["epoch"]
    use(second, "two")
    rig.run()
    assert f"The topic {rig.topic('moved')} is left" in rig.command("teardown", "--topics", "--yes")
    rig.sql(
        f"DELETE FROM moved WHERE id = 6; INSERT INTO moved VALUES (22); ALTER PUBLICATION {rig.name}_1 ADD TABLE moved"
    )
    use(first, "one", "moved")
    wait_for(lambda: time.time() > epoch + 1, "a later second")
    rig.command("recover", "--no-backfill")
    rig.run()
    assert [verdict["outcome"] for verdict in rig.verify().values()] == ["equal", "equal"]
    assert rig.judge.documents(f"{rig.name}-1.checkpoint")[-1]["epoch"] > epoch


def test_a_table_that_moves_with_backfill_off_is_said_to_lack_rows(rig):
    rig.sql("CREATE TABLE moved (id int PRIMARY KEY); CREATE TABLE own (id int PRIMARY KEY)")
    first, second = split(rig, 2, "--readers", "json")[1]
    for config, table in ((second, "own"), (first, "moved")):
        use_config(rig, config, table)
        rig.sql(f"INSERT INTO {table} VALUES (1)")
        rig.run()
    rig.command("teardown", "--yes")
    rig.sql("INSERT INTO moved VALUES (2)")
    use_config(rig, second, "own", {"table": "moved", "backfill": False})
    rig.command("recover", "--no-backfill")
    rig.run()
    (entry,) = (each for each in rig.judge.documents(f"{rig.name}-2.journal") if each["event"] == "backfill_needed")
    assert entry["message"].endswith("walferry backfill public.moved")
    assert len(list(rig.judge.messages(rig.topic("moved")))) == 1


def test_a_connector_is_retired_into_another_which_misses_no_migration_of_its_own_tables(rig):
    rig.sql("""
        CREATE TABLE moved (id int PRIMARY KEY); INSERT INTO moved VALUES (1);
        CREATE TABLE rewritten (id int PRIMARY KEY, v int); INSERT INTO rewritten VALUES (1, 1);
        CREATE TYPE mood AS ENUM ('a'); CREATE TABLE labelled (id int PRIMARY KEY, v mood);
        CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
        CREATE TABLE leaving PARTITION OF parted FOR VALUES IN (1);
        INSERT INTO labelled VALUES (1, 'a'); INSERT INTO parted VALUES (1)
    """)
    first, second = split(rig, 2, "--readers", "json")[1]
    own = "rewritten", "labelled", "parted"
    for config, tables in ((second, own), (first, ["moved"])):
        use_config(rig, config, *tables)
        rig.run()
    rig.command("teardown", "--yes")
    rig.sql("""
        ALTER TABLE rewritten ALTER v TYPE int USING v * 100; ALTER TYPE mood RENAME VALUE 'a' TO 'z';
        DROP TABLE leaving; CREATE TABLE coming (id int PRIMARY KEY); INSERT INTO coming VALUES (2);
        ALTER TABLE parted ATTACH PARTITION coming FOR VALUES IN (2)
    """)
    use_config(rig, second, *own, "moved")
    rig.command("recover", "--no-backfill")
    rig.run()
    assert [verdict["outcome"] for verdict in rig.verify().values()] == ["equal"] * 4

    use_config(rig, first, "moved")
    assert f"The connector {rig.name}-2 still sends public.moved" in rig.command("recover", exit_code=1)
    assert f"since the connector {rig.name}-2 writes it too" in rig.command("teardown", "--topics", "--yes")
    assert [topic for topic in rig.our_topics() if "moved" in topic or "-1." in topic] == [rig.topic("moved")]
