from connector.monitoring.health import Health, Phase, PipelineStats, ProcessStats
from connector.ports import Probe
from connector.state.status import SlotStatus


def status_at(health, now, headroom_bytes, kafka_wait_s=0.0):
    stats = PipelineStats(1, 100, None, kafka_wait_s, 0.0, 0, 0, 0, 0)
    process = ProcessStats(Phase("streaming", None, lambda: stats), stats, [], [], 0)
    slot = SlotStatus(retained_bytes=0, headroom_bytes=headroom_bytes)
    return health.status(now, process, Probe(2100 - headroom_bytes, slot, (), None, None))


def test_a_stuck_connector_shows_its_lag_and_the_time_until_the_slot_is_lost():
    health = Health("n", "i")
    first = status_at(health, 1000, 1000)
    assert (first.state, first.slot.seconds_left) == ("idle", None)
    later = status_at(health, 1020, 800, kafka_wait_s=20)
    assert (later.state, later.lag_bytes, later.lag_seconds, later.slot.seconds_left) == ("stuck", 1200, 20, 80)
    assert not later.is_healthy(1020)


def test_a_connector_that_has_gone_silent_is_not_healthy():
    status = status_at(Health("n", "i"), 1000, 2000)
    assert (status.is_healthy(1019), status.is_healthy(1021), status.is_silent(1021)) == (True, False, True)
