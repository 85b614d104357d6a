"""The files in deploy/, each judged by its own tool."""

import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from connector.config import ConfigFile, references
from connector.sandbox.programs import from_conda_forge

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="module")
def tool():
    folder = from_conda_forge("deploy-tools", ["docker-compose", "kubernetes-helm", "prometheus"])

    def run(name, *arguments, fails=False):
        program = next(path for path in folder.rglob(name) if path.is_file())
        done = subprocess.run([program, *arguments], cwd=DEPLOY, capture_output=True, text=True, check=False)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    return run


def test_the_compose_file(tool, monkeypatch):
    services = YAML(typ="safe").load(tool("docker-compose", "--file", "compose/compose.yaml", "config"))["services"]
    monkeypatch.setenv("PGPASSWORD", services["walferry"]["environment"]["PGPASSWORD"])
    settings = ConfigFile(Path(services["walferry"]["volumes"][0]["source"])).settings()
    assert settings.kafka.bootstrap_servers[0] in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert Path(*map(services["walferry"]["build"].get, ("context", "dockerfile"))).exists()


def test_the_chart(tool, tmp_path, monkeypatch):
    example = "chart", "--values", "chart/example-values.yaml"
    tool("helm", "lint", "--strict", *example)
    documents = [each for each in YAML(typ="safe").load_all(tool("helm", "template", "cdc", *example)) if each]
    monkeypatch.setattr(references, "_resolve", lambda *_: "secret")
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
    overlap = "--set", "connectors.sales.tables={public.orders}"
    assert "both list public.orders" in tool("helm", "template", "cdc", *example, *overlap, fails=True)


def test_the_alert_rules(tool):
    tool("promtool", "check", "rules", "monitoring/alerts.yaml")
    tool("promtool", "test", "rules", "monitoring/alerts-test.yaml")
