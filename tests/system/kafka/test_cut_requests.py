"""A connection that breaks during a request must never make a topic look empty or missing."""

from contextlib import closing, contextmanager
from itertools import count

import pytest

from connector.config import ConfigFile
from connector.errors import Transient
from connector.kafka.cluster import open_kafka
from tests.support.kafka_proxy import DELETE_RECORDS, FETCH, LIST_OFFSETS, METADATA

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def connect(rig, kafka_proxy):
    """Each cut needs clients of its own, or it could also fail the next request on the same connection."""
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    rig.run()

    @contextmanager
    def connected():
        kafka_proxy.on_request = lambda api, request: request
        settings = ConfigFile(rig.config_path).settings()
        with open_kafka(settings, must_answer_at_once=False) as kafka, closing(kafka.topics):
            yield kafka

    return connected


def cut_at(kafka_proxy, api, number):
    """Cuts the connection of that request. Returns a list that then has an item."""
    numbers, cuts = count(), []

    def on_request(its_api, request):
        if its_api != api or next(numbers) != number:
            return request
        cuts.append(api)
        raise ConnectionResetError

    kafka_proxy.on_request = on_request
    return cuts


def test_a_read_gives_the_truth_or_fails(rig, kafka_proxy, connect):
    def read(kafka):
        return kafka.store.checkpoint(to_log_end=True), kafka.topics.logs([rig.topic("t")])

    with connect() as kafka:
        truth = read(kafka)
    assert truth[0]
    assert truth[1][rig.topic("t")].ends >= 2
    for api in (LIST_OFFSETS, METADATA, FETCH):
        for number in range(4):
            with connect() as kafka:
                assert read(kafka) == truth  # now the clients have their connections
                cuts = cut_at(kafka_proxy, api, number)
                try:
                    assert read(kafka) == truth, (api, number)
                except Transient:
                    assert cuts and api != LIST_OFFSETS, "a request for offsets is tried again"
            assert cuts or (api != LIST_OFFSETS and number)


def test_a_deletion_of_records_is_done_or_fails(rig, kafka_proxy, connect):
    with connect() as kafka:
        cuts = cut_at(kafka_proxy, DELETE_RECORDS, 0)
        with pytest.raises(Transient):
            kafka.topics.delete_records(f"{rig.name}.journal", {0: 1})
    assert cuts
