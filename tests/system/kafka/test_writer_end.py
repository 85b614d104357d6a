"""A writer that ends while librdkafka still has its records."""

import gc
import time
import weakref

import pytest

from connector.config import ConfigFile
from connector.errors import Transient
from connector.kafka.client import Clients
from connector.kafka.writer import Writer
from connector.model.records import RecordBatch
from tests.support.kafka_proxy import PRODUCE
from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres


@pytest.mark.long
@pytest.mark.parametrize("end", ["fenced", "unanswered"])
def test_it_leaves_no_record_with_its_producer_and_is_freed(rig, kafka_proxy, end):
    """A record that is still on its way can crash librdkafka as the producer is destroyed."""
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(kafka={"topics": {"partitions": 3}})
    rig.run()
    writer = Writer(Clients(ConfigFile(rig.config_path).settings()), None, lambda: None, lambda: None, time)
    writer.fence()
    writer.start()
    producer, swallowed = writer._producer, []

    def send():
        checkpoint = rig.topic("t"), b"checkpoint", b"k", 0
        writer.send(RecordBatch([(rig.topic("t"), b"v", b"k", n % 3) for n in range(30)], 1000, checkpoint))

    if end == "fenced":
        rig.run()
        send()
        with pytest.raises(Transient, match="fenced"):
            wait_for(writer.check, "the refusal")
    else:
        kafka_proxy.on_request = lambda api, request: swallowed.append(api) or b"" if api == PRODUCE else request
        send()
        wait_for(lambda: swallowed, "records on their way")
    writer.close()
    writer._thread.join()
    assert len(producer) == 0

    freed = weakref.ref(writer)
    writer = producer = None
    gc.collect()
    assert not freed()
