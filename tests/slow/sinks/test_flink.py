"""Flink SQL, with the recipes of docs/sinks.md."""

from pathlib import Path

import pytest

from connector.sandbox import programs
from tests.slow.sinks import scenario

pytestmark = [pytest.mark.timeout(1200), pytest.mark.local_servers]

VERSION = "2.2.0"
PARTS = "clients table-api-java table-planner-loader table-runtime connector-base json sql-avro-confluent-registry"
CONNECTORS = "flink-sql-connector-kafka:5.0.0-2.2", "flink-connector-jdbc-postgres:4.1.0-2.2"


def copy_with(recipe, rig, copy):
    def check():
        assert flink.exit_code is None, flink.output()[:6000]

    own = [*(f"flink-{part}:{VERSION}" for part in PARTS.split()), *CONNECTORS]
    artifacts = [*(f"org.apache.flink:{each}" for each in own), "org.postgresql:postgresql:42.7.8", programs.SLF4J]
    jars = programs.jars(f"flink-{VERSION}", artifacts)
    script = rig.config_path.with_suffix(".sql")
    script.write_text(scenario.recipe(recipe, rig, copy))
    copy.sql(scenario.TABLE)
    options = ["-Xmx1g", "-Duser.timezone=UTC", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", f"{jars}/*"]
    options.append(f"-Djava.io.tmpdir={rig.sandbox.supervisor.folder}")
    runner = Path(__file__).with_name("RunSql.java")
    flink = rig.sandbox.supervisor.spawn("flink", [programs.java(with_compiler=True), *options, runner, script])
    try:
        scenario.assert_copy_follows(rig, copy, check)
    finally:
        flink.end()


def test_the_native_format(rig, make_rig):
    scenario.begin(rig, "avro")
    copy_with("flink.sql", rig, make_rig())


def test_debeziums_format(rig, make_rig):
    scenario.begin(rig, "flink-json")
    rig.sql("ALTER TABLE orders REPLICA IDENTITY FULL")
    copy_with("flink-debezium.sql", rig, make_rig())
