"""A connection that breaks during a request must never make a topic look empty or missing."""

from contextlib import closing
from itertools import count

import pytest

from connector.config import Settings
from connector.errors import Transient
from connector.kafka.cluster import open_kafka
from tests.support.kafka_proxy import KafkaProxy

pytestmark = pytest.mark.any_postgres

FETCH, LIST_OFFSETS, METADATA, DELETE_RECORDS = 1, 2, 3, 21


@pytest.fixture
def between(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    rig.run()
    with closing(KafkaProxy([int(rig.sandbox.kafka.address.rpartition(":")[2])])) as proxy:
        yield proxy


@pytest.fixture
def kafka(rig, between):
    with open_kafka(
        Settings.model_validate(rig.settings | {"kafka": {"bootstrap_servers": between.address}})
    ) as opened:
        yield opened


def cut_at(between, api, number):
    """Cuts all connections at that request. Returns a list that then has an item."""
    numbers, cuts = count(), []

    def on_request(its_api, request):
        if its_api != api or next(numbers) != number:
            return request
        cuts.append(api)
        between.proxies[0].cut()
        return b""

    between.on_request = on_request
    return cuts


def test_a_read_gives_the_truth_or_fails(rig, between, kafka):
    def read():
        return kafka.store.checkpoint(to_log_end=True), kafka.topics.logs([rig.topic("t")])

    truth = read()
    assert truth[0]
    assert truth[1][rig.topic("t")].ends >= 2
    for api in (LIST_OFFSETS, METADATA, FETCH):
        for number in range(4):
            cuts = cut_at(between, api, number)
            try:
                assert read() == truth, (api, number)
            except Transient:
                assert cuts and api != LIST_OFFSETS, "a request for offsets is tried again"
            assert cuts or (api != LIST_OFFSETS and number)


def test_a_deletion_of_records_is_done_or_fails(rig, between, kafka):
    topic = f"{rig.name}.journal"
    cuts = cut_at(between, DELETE_RECORDS, 0)
    with pytest.raises(Transient):
        kafka.topics.delete_records(topic, {0: 1})
    assert cuts
