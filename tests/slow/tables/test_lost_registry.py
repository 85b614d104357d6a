"""A real registry that starts again empty, and a real broker that compacts."""

import pytest
from confluent_kafka.schema_registry import Schema

from connector.sandbox import Sandbox
from tests.support.judge import Judge
from tests.support.load import fill
from tests.support.rig import Rig
from tests.support.waiting import wait_for


@pytest.fixture
def own_rig():
    with Sandbox(18) as servers:
        rig = Rig(servers)
        yield rig
        rig.end_connectors()


def restart_empty(rig):
    registry = rig.sandbox.registry
    registry.process.end()
    for file in rig.sandbox.supervisor.folder.glob(f"registry-{registry.port}*.db"):
        file.unlink()
    registry.start()
    rig.judge = Judge(rig.sandbox.kafka.address, registry.url)  # the old one remembers the schemas


def test_rows_are_sent_again_under_ids_that_resolve_or_the_connector_says_why_not(own_rig):
    rig = own_rig
    fill(rig, 3)
    connector = rig.start()
    restart_empty(rig)
    rig.wait_for_log(connector, "No backfill or sweep is left", times=2)
    rig.stop(connector)
    assert len(rig.assert_topic_equals_table("t")) == 6

    restart_empty(rig)
    rig.judge.registry.register_schema("someone-elses", Schema('"int"', "AVRO"))
    assert "no longer has the key schema" in rig.run(exit_code=1)
    connector = rig.start(backfilled=False)
    rig.reload(connector, backfill={"rows_per_second": 1000})
    rig.wait_for_log(connector, "Streaming", times=2)
    rig.sql("UPDATE t SET v = 1 WHERE id = 2")
    rig.wait_for_slot()
    state = rig.state("t")
    assert (state["phase"], len(list(rig.judge.messages(rig.topic("t"))))) == ("held", 6)
    assert "no longer has the key schema" in state["reason"]
    rig.stop(connector)
    rig.delete_topic(rig.topic("t"))
    rig.run()
    assert sorted(event.op for event in rig.assert_topic_equals_table("t")) == [*"rrru"]


def test_compaction_is_not_taken_for_a_purge(rig):
    fill(rig, 50)
    eager = {"segment.ms": 100, "min.compaction.lag.ms": 0, "min.cleanable.dirty.ratio": 0.01, "delete.retention.ms": 0}
    rig.configure(kafka={"topics": {"config": eager}})
    connector = rig.start()

    def first_records_are_gone():
        rig.sql("UPDATE t SET v = v + 1")
        return rig.events("t", settled=False)[0].offset > 200

    wait_for(first_records_are_gone, "compaction")
    assert "were deleted" not in rig.stop(connector) + rig.run()
