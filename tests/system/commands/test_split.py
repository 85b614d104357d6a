"""`init --split`, and a table that moves from one of those connectors to another."""

import time

import pytest
from ruamel.yaml import YAML

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.any_postgres]


def split(rig, count, *options, exit_code=0):
    folder, dsn = rig.config_path.with_suffix(""), rig.settings["postgres"]["dsn"]
    options = "--kafka", rig.sandbox.kafka.address, "--split", count, "--directory", folder, *options
    said = rig.command("init", dsn, *options, exit_code=exit_code)
    return said, [YAML(typ="safe").load(path) for path in sorted(folder.glob("*.yaml"))]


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
    def use(config, *tables):
        rig.settings = {**config, "tables": list(tables), "postgres": postgres, "http": None}
        rig.configure(kafka={"topics": {"partitions": 3}})

    for table in ("moved", "one", "two"):
        rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY); INSERT INTO {table} SELECT generate_series(1, 20)")
    postgres, registry = rig.settings["postgres"], ("--registry", rig.sandbox.registry.url) if readers == "avro" else ()
    first, second = split(rig, 2, "--readers", readers, *registry)[1]
    for config, tables in ((second, ["two"]), (first, ["moved", "one"])):
        use(config, *tables)
        rig.run()

    use(first, "one")
    rig.run()
    rig.sql("DELETE FROM moved WHERE id < 5; INSERT INTO moved VALUES (21); DELETE FROM two WHERE id = 1")
    use(second, "two", "moved")
    assert "walferry recover --no-backfill" in rig.run(exit_code=1)
    rig.command("recover", "--no-backfill")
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
