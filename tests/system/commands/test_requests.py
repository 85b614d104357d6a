"""Commands that ask the connector for something, and its answers."""

import json

import pytest
from confluent_kafka import Producer

from tests.support.load import fill

pytestmark = pytest.mark.any_postgres


def test_a_pattern_stands_for_its_tables_and_the_command_says_whether_the_connector_has_accepted(rig):
    for table in ("a1", "a2", "b"):
        fill(rig, 1, table)
    rig.run()
    assert "queued" in rig.command("pause", "public.a*")
    rig.start()
    for table in ("a1", "a2"):
        rig.wait_for_phase(table, "paused")
    assert rig.state("b")["phase"] == "streaming"
    assert "is accepted for public.a1, public.a2" in rig.command("resume", r"/public\.a\d/")
    assert "public.b has no backfill to cancel" in rig.command("backfill", "b", "--cancel", exit_code=1)
    assert "No captured table matches" in rig.command("pause", "public.c*", exit_code=2)


def test_a_backfill_is_cancelled_and_the_status_says_that_rows_are_missing(rig):
    fill(rig, 1000)
    rig.configure(backfill={"rows_per_second": 1})
    rig.start(backfilled=False)
    assert "is accepted" in rig.command("backfill", "t", "--cancel")
    rig.wait_for_status(lambda status: not status["jobs"] and status["table_problem_counts"] == {"incomplete": 1})
    assert rig.state("t")["phase"] == "streaming"
    assert len(rig.events("t")) < 1000


def test_a_pause_is_refused_where_consumers_count_on_whole_transactions(rig):
    fill(rig, 1)
    rig.configure(transaction_events=True)
    rig.start()
    assert "unless `on_table_error` is `hold`" in rig.command("pause", "t", exit_code=1)


def test_a_request_that_the_last_release_queued_finds_its_table_by_its_topic(rig):
    fill(rig, 1)
    rig.run()
    request = {"version": 1, "command": "backfill", "topic": rig.topic("t")}
    producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    producer.produce(f"{rig.name}.commands", json.dumps(request), b"a request")
    producer.flush()
    rig.run()
    assert rig.ops("t") == [("r", {"id": 2})] * 2


@pytest.mark.long
def test_resume_and_discard_say_what_they_cannot_do(rig):
    fill(rig, 1)
    rig.configure(on_truncate="ignore")
    rig.start()
    assert "public.t (it was not paused)" in rig.command("resume", "t")
    assert "No change of t is held" in rig.command("discard", "t", "--yes")
    rig.sql("TRUNCATE t; INSERT INTO t (id) VALUES (7)")
    rig.command("pause", "t")
    rig.sql("DELETE FROM t")
    rig.wait_for_slot()
    assert "the deletes among those, for good" in rig.command("discard", "t", "--yes")
