"""An instance that loses its lock during a start must not take its successor's progress for a gap."""

import threading

import pytest

from tests.support.kafka_proxy import INIT_PRODUCER_ID
from tests.support.waiting import DEADLINE_S

pytestmark = pytest.mark.long


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    return rig


class Gate:
    """A proxy calls `wait` before it passes a request on. Only the first call waits."""

    def __init__(self):
        self.is_reached, self.is_open = threading.Event(), threading.Event()

    def wait(self):
        if not self.is_reached.is_set():
            self.is_reached.set()
            self.is_open.wait(DEADLINE_S)


def assert_it_goes_on_when_overtaken_at(gate, rig):
    slow = rig.spawn()
    assert gate.is_reached.wait(DEADLINE_S)
    rig.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
        " WHERE datname = current_database() AND backend_type = 'walsender'"
    )
    rig.sql("INSERT INTO t VALUES (1)")
    rig.run()
    gate.is_open.set()
    rig.wait_for_log(slow, "Streaming")
    rig.sql("INSERT INTO t VALUES (2)")
    rig.wait_for_events("t", 2)
    assert "Starting again" in rig.stop(slow)
    assert rig.ids("t") == [1, 2]


def test_while_it_fences(rig, kafka_proxy):
    def on_request(api, request):
        if api == INIT_PRODUCER_ID:
            gate.wait()
        return request

    gate, kafka_proxy.on_request = Gate(), on_request
    assert_it_goes_on_when_overtaken_at(gate, rig)


@pytest.mark.parametrize("after", [b"IDENTIFY_SYSTEM", b"START_REPLICATION"])
def test_while_it_looks_at_the_slot(rig, proxy, after):
    def from_client(link, data):
        sent.extend(data)
        if after in sent and b"confirmed_flush_lsn" in data:
            gate.wait()
        return data

    gate, sent, proxy._from_client = Gate(), bytearray(), from_client
    assert_it_goes_on_when_overtaken_at(gate, rig)
