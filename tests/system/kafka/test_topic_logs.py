"""What Kafka says about a topic's id and offsets, which the connector asks for again and again."""

import gc

import pytest
from confluent_kafka.cimpl import Uuid

from connector.config import ConfigFile
from connector.kafka.cluster import open_kafka

pytestmark = pytest.mark.any_postgres


def test_asking_again_takes_no_more_memory(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    with open_kafka(ConfigFile(rig.config_path).settings()) as kafka:

        def ids_after(times):
            for _ in range(times):
                assert kafka.topics.logs([rig.topic("t")])[rig.topic("t")].has_id
            gc.collect()
            return sum(type(each) is Uuid for each in gc.get_objects())

        assert ids_after(1) == ids_after(20)
