"""Each name in the last release's manual still works: settings, commands, flags, routes and metrics."""

import json
import re
from urllib.request import urlopen

import typer

from connector.cli import app
from connector.config.file import known_paths
from connector.config.settings import Settings
from connector.sandbox.processes import free_port
from tests.support.examples import example_configs, load_example


def test_its_settings_are_known_and_its_example_configs_load(old_code, tmp_path):
    table = (old_code / "docs/configuration.md").read_text().split("## Settings")[1].split("\n## ")[0]
    listed = {name.replace("[]", ".*") for name in re.findall(r"^\| `([^`]+)`", table, re.MULTILINE)}
    assert len(listed) > 40
    assert listed - {".".join(path) for path in known_paths(Settings, ())} == set()
    examples = [*example_configs(old_code), (old_code / "deploy/compose/walferry.yaml").read_text()]
    assert len([load_example(text, tmp_path) for text in examples]) == 6


def test_its_commands_take_their_flags(old_code):
    usages = re.findall(r"^## `walferry (\S+) ?(.*)`", (old_code / "docs/commands.md").read_text(), re.MULTILINE)
    commands = typer.main.get_command(app).commands
    assert len(usages) == 12
    for name, usage in usages:
        flags = {flag for each in commands[name].params for flag in each.opts}
        assert set(re.findall(r"(?<=\[)-[\w-]+", usage)) <= flags, name


def test_its_routes_metrics_and_status_fields_are_there(rig, old_code):
    rig.configure(http={"listen": f"127.0.0.1:{(port := free_port())}"})
    rig.start()
    status = rig.wait_for_status(lambda status: status["state"] == "idle")
    page = (old_code / "docs/monitoring.md").read_text()
    routes = re.findall(r"^\| `(/\w+)`", page, re.MULTILINE)
    answers = {route: urlopen(f"http://127.0.0.1:{port}{route}").read().decode() for route in routes}
    offered = set(re.findall(r"^# TYPE (\w+)", answers["/metrics"], re.MULTILINE))
    watched = page + "".join(file.read_text() for file in (old_code / "deploy/monitoring").iterdir())
    assert set(re.findall(r"walferry_\w+", watched)) - offered == set()
    assert json.loads((old_code / "schemas/status.schema.json").read_text())["properties"].keys() <= status.keys()
