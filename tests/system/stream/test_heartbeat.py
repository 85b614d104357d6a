import pytest

from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.any_postgres]


def test_an_idle_connector_writes_heartbeats(rig):
    rig.configure(heartbeat={"interval_ms": 100})
    rig.start()
    beats = wait_for(lambda: (found := rig.own_events("heartbeat", settled=False))[2:] and found, "three heartbeats")
    assert {beat["name"] for beat in beats} == {rig.name}
    assert beats[0]["ts_ms"] + 100 <= beats[1]["ts_ms"] + 1 < beats[2]["ts_ms"]


def test_its_topic_cannot_be_an_internal_one(rig):
    rig.configure(heartbeat={"topic": "{prefix}.checkpoint"})
    assert "is taken" in rig.run(exit_code=2)
