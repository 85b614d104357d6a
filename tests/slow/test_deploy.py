"""The files in deploy/, each judged by its own tool."""

import http.client
import json
import re
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import pytest
from ruamel.yaml import YAML

from connector.config import ConfigFile, references
from connector.sandbox.processes import free_port
from connector.sandbox.programs import from_conda_forge
from connector.sandbox.servers import answers
from tests.support.waiting import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="module")
def tools():
    return from_conda_forge("deploy-tools", ["docker-compose", "kubernetes-helm", "prometheus"])


@pytest.fixture
def tool(tools):
    def run(name, *arguments, fails=False):
        program = tools / "bin" / name
        done = subprocess.run([program, *arguments], cwd=DEPLOY, capture_output=True, text=True, check=False)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    return run


@pytest.mark.parametrize("more_files", [(), ("--file", "compose/json.yaml")], ids=["avro", "json"])
def test_the_compose_file(tool, monkeypatch, more_files):
    config = tool("docker-compose", "--file", "compose/compose.yaml", *more_files, "config")
    services = YAML(typ="safe").load(config)["services"]
    monkeypatch.setenv("PGPASSWORD", services["walferry"]["environment"]["PGPASSWORD"])
    settings = ConfigFile(Path(services["walferry"]["volumes"][0]["source"])).settings()
    assert ("registry" in services) == bool(settings.schema_registry) == (not more_files)
    assert settings.kafka.bootstrap_servers[0] in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert Path(*map(services["walferry"]["build"].get, ("context", "dockerfile"))).exists()


def test_the_compose_profile_feeds_the_sinks_recipe(tool, monkeypatch):
    config = tool("docker-compose", "--file", "compose/compose.yaml", "--profile", "sink", "config")
    services = YAML(typ="safe").load(config)["services"]
    monkeypatch.setenv("PGPASSWORD", "any")
    settings = ConfigFile(Path(services["walferry-sink"]["volumes"][0]["source"])).settings()
    script = services["sink"]["command"][0].partition(" /jdbc.json")[0]
    recipe = Path(services["sink"]["volumes"][0]["source"]).read_text()
    sink = json.loads(subprocess.check_output(script, shell=True, input=recipe, text=True))["config"]
    assert re.fullmatch(sink["topics.regex"], f"{settings.topic_prefix}.public.orders")
    assert sink["connection.password"] == services["copy"]["environment"]["POSTGRES_PASSWORD"]
    assert (settings.format, settings.encoding.value) == ("debezium", "json-with-schema")


def test_the_chart(tool, tmp_path, monkeypatch):
    example = "chart", "--values", "chart/example-values.yaml"
    tool("helm", "lint", "--strict", *example)
    documents = [each for each in YAML(typ="safe").load_all(tool("helm", "template", "cdc", *example)) if each]
    monkeypatch.setattr(references, "_read", lambda *_: "secret")
    configs = []
    for document in documents:
        if document["kind"] == "ConfigMap":
            (tmp_path / "walferry.yaml").write_text(document["data"]["walferry.yaml"])
            configs.append(ConfigFile(tmp_path / "walferry.yaml").settings())
    assert [(each.name, len(each.tables), each.http.listen, each.spool.max_bytes) for each in configs] == [
        ("orders", 2, ":9187", 8 * 10**9),
        ("sales", 1, ":9187", 8 * 10**9),
    ]
    assert [each["spec"]["replicas"] for each in documents if each["kind"] == "Deployment"] == [2, 2]

    def pods(*changes):
        rendered = YAML(typ="safe").load_all(tool("helm", "template", "cdc", *example, *changes))
        return [each["spec"]["template"] for each in rendered if each and each["kind"] == "Deployment"]

    assert pods("--set", "connectors.sales.tables={other}", "--set", "shared.backfill.rows_per_second=5") == pods()
    assert pods("--set", "connectors.sales.postgres.two_phase=true") != pods()
    overlap = "--set", "connectors.sales.tables={orders}"
    assert "both list public.orders" in tool("helm", "template", "cdc", *example, *overlap, fails=True)


def test_the_chart_takes_the_files_of_init_split(tool, rig, tmp_path):
    rig.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    rig.command("init", rig.settings["postgres"]["dsn"], "--name", "shop", "--split", 2, "--directory", tmp_path)
    files = ",".join(f"connectors.shop-{number}={tmp_path}/shop-{number}.yaml" for number in (1, 2))
    rendered = list(YAML(typ="safe").load_all(tool("helm", "template", "cdc", "chart", "--set-file", files)))
    configs = [YAML(typ="safe").load(each["data"]["walferry.yaml"]) for each in rendered if "data" in (each or ())]
    assert [(each["name"], each["tables"]) for each in configs] == [("shop-1", ["public.a"]), ("shop-2", ["public.b"])]
    assert "both list public.a" in tool(
        "helm", "template", "cdc", "chart", "--set-file", files.replace("2.y", "1.y"), fails=True
    )


def test_the_chart_needs_no_registry_for_json(tool, tmp_path, monkeypatch):
    values = YAML(typ="safe").load(DEPLOY / "chart/example-values.yaml")
    del values["shared"]["schema_registry"]
    values["shared"]["encoding"] = "json"
    (tmp_path / "values.json").write_text(json.dumps(values))
    rendered = YAML(typ="safe").load_all(tool("helm", "template", "cdc", "chart", "--values", tmp_path / "values.json"))
    monkeypatch.setattr(references, "_read", lambda *_: "secret")
    found = []
    for document in (each for each in rendered if each and each["kind"] == "ConfigMap"):
        (tmp_path / "walferry.yaml").write_text(document["data"]["walferry.yaml"])
        settings = ConfigFile(tmp_path / "walferry.yaml").settings()
        found.append((settings.encoding.value, settings.schema_registry))
    assert found == [("json", None)] * 2


def test_prometheus_runs_the_alert_rules_and_the_dashboards_queries_on_a_connector(tools, rig):
    """conda-forge's Prometheus comes without promtool."""
    ours, theirs, supervisor = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}", rig.sandbox.supervisor
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(http={"listen": ours})
    connector, config = rig.start(), supervisor.folder / "prometheus.yaml"
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "monitoring/alerts.yaml")],
        "scrape_configs": [{"job_name": "walferry", "static_configs": [{"targets": [ours]}]}],
    }
    config.write_text(json.dumps(settings))
    command = [tools / "bin/prometheus", f"--config.file={config}", f"--web.listen-address={theirs}"]
    prometheus = supervisor.spawn("prometheus", command, cwd=supervisor.folder)
    rig.connectors.append(prometheus)
    prometheus.wait_until(lambda: answers(f"http://{theirs}/-/ready"), "Prometheus")

    def ask(path, **parameters):
        with closing(http.client.HTTPConnection(theirs)) as connection:
            connection.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
            answer = json.load(connection.getresponse())
        assert answer["status"] == "success", answer
        return answer["data"]

    def alerts():
        return [alert["labels"]["alertname"] for alert in ask("alerts")["alerts"]]

    wait_for(lambda: ask("query", query="walferry_lag_bytes")["result"], "a scrape")
    wait_for(lambda: all(rule["health"] == "ok" for rule in ask("rules")["groups"][0]["rules"]), "sound rules")
    assert alerts() == []
    for panel in json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            ask("query", query=target["expr"].replace("$connector", ".*").replace("$__rate_interval", "1m"))
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL; INSERT INTO t VALUES (1)")
    wait_for(lambda: "WalferryTableHeld" in alerts(), "the alert for a hold")
    rig.sql("ALTER TABLE t ADD PRIMARY KEY (id)")
    rig.command("discard", "t", "--yes")
    wait_for(lambda: alerts() == [], "the hold's end")
    rig.sandbox.postgres.stop()
    wait_for(lambda: alerts() == ["WalferryNotStreaming"], "an alert")
    rig.sandbox.postgres.start()
    connector.end()
    wait_for(lambda: alerts() == ["WalferryGone"], "another alert")
