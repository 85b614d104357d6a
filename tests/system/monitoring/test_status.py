import http.client
import json
import re
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from connector.sandbox.processes import free_port
from tests.support.outages import frozen
from tests.support.published_schemas import published
from tests.support.terminal import on_terminal
from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres

ROOT = Path(__file__).parents[3]
HOSTILE = "x\x1b[2J\n[red]'; --\\%s{}"


@pytest.mark.long
def test_the_status_follows_a_connectors_life(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    assert "There is no topic" in rig.command("status", exit_code=1)
    connector = rig.start()
    rig.sql("INSERT INTO t VALUES (1)")
    status = rig.wait_for_status(lambda status: status["state"] == "idle" and status["lag_bytes"] == 0)
    jsonschema.validate(status, published("status.schema.json"))
    assert (status["lag_seconds"], status["counts"]["restarts"], status["prepared"]) == (0, 0, [])
    assert json.loads(rig.command("status", "--json"))["instance"].endswith(f":{connector.pid}")

    with frozen(rig.sandbox.registry):
        rig.sql("ALTER TABLE t ADD n int; INSERT INTO t VALUES (2)")
        status = rig.wait_for_status(lambda status: status["state"] in ("stuck", "retrying"))
        assert "registry" in status["reason"]
        assert status["lag_bytes"] > 0
        assert status["lag_seconds"] > 0
    rig.wait_for_events("t", 2)
    rig.stop(connector)
    assert "stopped" in rig.command("status", exit_code=1)


def get(port, path, method="GET"):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path)
        answer = connection.getresponse()
        return answer.status, answer.read().decode()


def test_endpoints_tell_ready_from_alive_and_names_stay_text(rig):
    rig.sql(f'CREATE TABLE "{HOSTILE}" (id int PRIMARY KEY); INSERT INTO "{HOSTILE}" SELECT generate_series(1, 999)')
    ports, connectors = (free_port(), free_port()), []
    for port in ports:
        rig.configure(http={"listen": f"127.0.0.1:{port}"}, backfill={"rows_per_second": 1})
        connectors.append(rig.spawn())
        rig.wait_for_log(connectors[-1], "Waiting for the instance" if len(connectors) > 1 else "Streaming")
    assert "http.listen: cannot listen" in rig.run(exit_code=2)
    wait_for(lambda: get(ports[1], "/readyz") == (200, "standing_by\n"), "the second instance to be ready")
    wait_for(lambda: "walferry_task_rows{" in get(ports[0], "/metrics")[1], "the backfill to show")
    metrics = get(ports[0], "/metrics")[1]
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    assert [s.labels["state"] for s in samples if s.name == "walferry_state" and s.value] == ["streaming"]
    assert any(HOSTILE in sample.labels.get("task", "") for sample in samples)
    assert rig.sandbox.postgres.password not in metrics
    assert (get(ports[0], "/")[0], get(ports[0], "/healthz", "POST")[0]) == (404, 501)

    offered = set(re.findall(r"^# TYPE (\w+)", metrics, re.MULTILINE))
    for file in ("deploy/monitoring/dashboard.json", "deploy/monitoring/alerts.yaml", "docs/monitoring.md"):
        assert set(re.findall(r"walferry_\w+", (ROOT / file).read_text())) <= offered
    assert {name for name in offered if name.startswith("walferry_")} == set(
        re.findall(r"walferry_\w+", (ROOT / "docs/monitoring.md").read_text())
    )

    entries = [json.loads(line) for line in connectors[0].log.read_text().splitlines()]
    assert any(HOSTILE in entry["message"] for entry in entries)
    for command in ("status", "check"):
        assert "\x1b" not in (text := rig.command(command))
        assert "\\x1b[2J\\n[red]" in text

    rig.sandbox.postgres.stop()
    try:
        wait_for(lambda: get(ports[0], "/readyz") == (503, "retrying\n"), "readiness to end")
        assert get(ports[0], "/healthz")[0] == 200
    finally:
        rig.sandbox.postgres.start()


def test_on_a_terminal_the_log_is_text_and_the_status_a_live_table(rig):
    rig.sql(f'CREATE TABLE "{HOSTILE}" (id int PRIMARY KEY)')
    with on_terminal(rig, "run") as log, ExitStack() as later:
        wait_for(lambda: "Streaming" in log(), "the start")
        assert re.search(r"\dZ INFO +Streaming 1 table", log())
        assert "\x1b[2J" not in log()
        rig.wait_for_status(lambda status: status["lag_bytes"] is not None)
        screen = later.enter_context(on_terminal(rig, "status", "--watch"))
        wait_for(lambda: len(re.findall("│.*State.*│.*(idle|streaming)", screen())) > 1, "the table to be drawn again")


def test_tail_and_the_manuals_consumer_show_events(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v bytea, at date, n float8); INSERT INTO t VALUES (1)")
    rig.start()
    text, records = rig.spawn("t", command="tail"), rig.spawn("--json", "--from-beginning", command="tail")
    rig.wait_for_log(text, "Reading")
    rig.sql("INSERT INTO t VALUES (2, 'a', '2020-01-02', 'NaN'); DELETE FROM t WHERE id = 1")
    rig.wait_for_log(text, "delete   public.t id=1\n")
    assert 'insert   public.t id=2 v="\\\\x61" at="2020-01-02" n="nan"' in rig.stop(text)
    assert "backfill" not in text.output()
    rig.wait_for_log(records, '"value": null')
    lines = [json.loads(line) for line in rig.stop(records).splitlines() if line.startswith("{")]
    assert [line["value"] and line["value"]["op"] for line in lines] == ["r", "c", "d", None]

    for page, expected in (("sinks", "d {'id': 1} None"), ("monitoring", " lag ")):
        code = re.search(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[1]
        code = code.replace("http://localhost:8081", rig.sandbox.registry.url).replace("shop.", f"{rig.name}.")
        code = code.replace("localhost:9092", rig.sandbox.kafka.address).replace(".orders", ".t")
        rig.connectors.append(rig.sandbox.supervisor.spawn("consumer", [sys.executable, "-u", "-c", code]))
        rig.wait_for_log(rig.connectors[-1], expected)
