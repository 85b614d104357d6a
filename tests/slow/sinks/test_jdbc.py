"""Debezium's JDBC sink on Kafka Connect, with the recipe of docs/sinks.md."""

import json

import pytest

from connector.sandbox import connect, programs
from tests.slow.sinks import scenario

pytestmark = [pytest.mark.timeout(1200), pytest.mark.local_servers]

VERSION = "3.5.0.Final"


@pytest.fixture(scope="module")
def worker(sandbox):
    artifacts = [f"io.debezium:debezium-connector-jdbc:{VERSION}", "org.postgresql:postgresql:42.7.8"]
    provided = ["org.apache.kafka:*", "org.slf4j:*", "com.fasterxml.jackson.core:*"]
    sink = programs.jars(f"jdbc-sink-{VERSION}/plugin", artifacts, provided)
    plugins = f"{sink.parent},{connect.jars()[2]}"
    started = connect.Connect(sandbox, "sinks", avro=True, settings={"plugin.path": plugins})
    yield started
    started.process.end()


def copy_with(worker, rig, copy, other_types, **changes):
    def check():
        status = worker.request("GET", "?expand=status").get(rig.name, {})
        assert "FAILED" not in json.dumps(status), json.dumps(status)[-4000:]

    worker.request("PUT", f"{rig.name}/config", json.loads(scenario.recipe("jdbc.json", rig, copy))["config"] | changes)
    try:
        scenario.assert_copy_follows(rig, copy, check, other_types)
    finally:
        worker.request("DELETE", rig.name)
    assert copy.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("orders",)]


@pytest.mark.parametrize("readers", ["connect-json", "connect"])
def test_it_makes_its_table_from_debeziums_format(worker, rig, make_rig, readers):
    scenario.begin(rig, readers)
    converters = connect.converters(rig.sandbox, avro=True) if readers == "connect" else {}
    copy_with(worker, rig, make_rig(), {"doc": "json"}, **converters)


def test_it_fills_a_table_from_the_native_format(worker, rig, make_rig):
    scenario.begin(rig, "avro", columns={"made": {"as": "text"}, "seen": {"as": "text"}})
    copy = make_rig()
    copy.sql(scenario.TABLE)
    copy_with(worker, rig, copy, {}, **connect.converters(rig.sandbox, avro=True))
