import json
import urllib.request

import pytest

from connector.sandbox.processes import free_port
from tests.support.load import fill

pytestmark = pytest.mark.any_postgres


def test_the_status_and_the_metrics_show_each_table(rig):
    fill(rig, 5)
    fill(rig, 0, "u")
    address = f"127.0.0.1:{free_port()}"
    rig.configure(http={"listen": address})
    rig.start()
    rig.sql("INSERT INTO t VALUES (1), (3); UPDATE t SET v = 1 WHERE id < 4; DELETE FROM t WHERE id = 1")
    rig.sql("ALTER TABLE u ALTER v TYPE int; INSERT INTO u VALUES (1, 1)")
    rig.wait_for_events("u", 1)
    rig.sql("ALTER TABLE u ALTER v TYPE text; INSERT INTO u VALUES (2, 'a'), (3, 'b')")
    status = rig.wait_for_status(lambda status: status["held_changes"] == 2)
    held, flowing = status["by_table"]
    assert (held["table"], held["phase"], held["held_changes"]) == ("public.u", "held", 2)
    assert "accept_type" in held["waits_for"]
    assert flowing["rows"] == {"insert": 2, "update": 3, "delete": 1, "truncate": 0, "read": 5}
    sent = sum(len(m.key()) + len(m.value() or b"") for m in rig.judge.messages(rig.topic("t")))
    assert flowing["bytes"] == sent
    assert 0 <= status["ts_ms"] - flowing["last_event_ms"] < 120_000

    lines = [line.split() for line in rig.command("status", "--tables", exit_code=1).splitlines()]
    assert ["public.t", "streaming", "2", "3", "1", "0", "5"] in [line[:7] for line in lines]
    assert json.loads(rig.command("status", "--tables", "--json", exit_code=1))["phase_counts"]["held"] == 1
    with urllib.request.urlopen(f"http://{address}/readyz") as answer:
        assert answer.status == 200
    with urllib.request.urlopen(f"http://{address}/metrics") as answer:
        metrics = answer.read().decode().replace(f'connector="{rig.name}",', "")
    assert 'walferry_table_rows_total{op="update",table="public.t"} 3.0' in metrics
    assert 'walferry_table_phase{phase="held",table="public.u"} 1.0' in metrics
    assert 'walferry_table_held_changes{table="public.u"} 2.0' in metrics
