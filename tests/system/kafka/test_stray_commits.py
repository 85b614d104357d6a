"""A request to commit that is delayed, lost or repeated on its way to the broker."""

import threading

import pytest

from tests.support.kafka_proxy import END_TXN, PRODUCE
from tests.support.waiting import DEADLINE_S, wait_for

pytestmark = pytest.mark.any_postgres

INVALID_PRODUCER_EPOCH, PRODUCER_FENCED = 47, 90
INIT_PRODUCER_ID = 22


@pytest.fixture
def between(rig, kafka_proxy):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    return kafka_proxy


def test_a_delayed_commit_cannot_end_the_next_transaction(rig, between):
    connector = rig.start()
    between.strike_next_commit("delay the request")
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 1)
    stray, checkpoint_is_due = wait_for(lambda: between.stray, "the stray"), threading.Event()

    def keep_the_checkpoint_back(api, request):
        if api == PRODUCE and f"{rig.name}.checkpoint".encode() in request and b"opening" not in request:
            checkpoint_is_due.set()
            return b""
        return request

    # The worst moment: the next transaction has its row, and not yet its checkpoint.
    between.on_request = keep_the_checkpoint_back
    rig.sql("INSERT INTO t VALUES (2)")
    assert checkpoint_is_due.wait(DEADLINE_S)
    stray.release()
    assert stray.answered.wait(DEADLINE_S)
    connector.end()
    between.on_request = lambda api, request: request
    rig.run()

    assert rig.ids("t") == [1, 2]
    assert stray.error_code in (INVALID_PRODUCER_EPOCH, PRODUCER_FENCED)


def test_a_commit_that_is_sent_twice_counts_once_and_needs_no_restart(rig, between):
    connector = rig.start()
    for number, how in enumerate(["lose the answer", "lose the request", "lose the answer"], 1):
        between.strike_next_commit(how)
        rig.sql(f"INSERT INTO t VALUES ({number})")
        rig.wait_for_events("t", number)
        assert between.struck == how
    rig.sql("INSERT INTO t VALUES (4)")
    rig.wait_for_events("t", 4)

    assert "Starting again" not in rig.stop(connector)
    assert rig.ids("t") == [1, 2, 3, 4]


@pytest.mark.long
def test_a_far_broker_costs_no_new_producer_for_each_commit(rig, between):
    def slow_commits(api, request):
        asked.append(api)
        if api == END_TXN:
            threading.Event().wait(0.3)  # the link's delay
        return request

    asked = []
    between.on_request = slow_commits
    rig.start()
    for number in range(1, 16):
        rig.sql(f"INSERT INTO t VALUES ({number})")
        rig.wait_for_events("t", number)
    assert asked.count(END_TXN) >= 15
    assert asked[asked.index(END_TXN) :].count(INIT_PRODUCER_ID) <= 4

    # A stray is still refused under the longer pause.
    between.strike_next_commit("delay the request")
    for number in (16, 17):
        rig.sql(f"INSERT INTO t VALUES ({number})")
        rig.wait_for_events("t", number)
    between.stray.release()
    assert between.stray.answered.wait(DEADLINE_S)
    assert between.stray.error_code in (INVALID_PRODUCER_EPOCH, PRODUCER_FENCED)
