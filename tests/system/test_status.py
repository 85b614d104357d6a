import json

import jsonschema
import pytest

from tests.support.outages import frozen
from tests.support.published_schemas import published

pytestmark = pytest.mark.any_postgres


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
