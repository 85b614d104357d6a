"""Loss on Kafka's or the registry's side is noticed, and mended or explained."""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from tests.support.load import fill
from tests.support.outages import frozen_pids
from tests.support.waiting import wait_for

pytestmark = pytest.mark.any_postgres


@pytest.fixture
def forgetful_registry(rig):
    """Stands before the real one. `means` has ids that now give another id's schema, or none."""
    real = rig.sandbox.registry

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            head, _, last = self.path.partition("?")[0].rpartition("/")
            path = self.path
            if head.endswith("/schemas/ids") and int(last) in server.means:
                path = f"{head}/{server.means[int(last)] or 2**30}"
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {
                name: value for name, value in self.headers.items() if name.lower() in ("content-type", "accept")
            }
            with closing(HTTPConnection("127.0.0.1", real.port)) as connection:
                connection.request(self.command, path, body, headers)
                answer = connection.getresponse()
                content = answer.read()
            self.send_response(answer.status)
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = answer  # noqa: N815 - the names are the library's

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.means = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rig.configure(schema_registry={"url": real.url.replace(f":{real.port}", f":{server.server_port}")})
        yield server
        server.shutdown()


def set_policy(rig, policy):
    entry = ConfigEntry("cleanup.policy", policy, incremental_operation=AlterConfigOpType.SET)
    topic, admin = ConfigResource("topic", rig.topic("t"), incremental_configs=[entry]), rig.judge.admin
    admin.incremental_alter_configs([topic])[topic].result()
    wait_for(lambda: admin.describe_configs([topic])[topic].result()["cleanup.policy"].value == policy, "the policy")


def test_a_topic_that_is_deleted_or_made_again_under_a_running_connector_is_filled_again(rig):
    fill(rig, 3)
    fill(rig, 0, "other")
    connector = rig.start()
    rig.delete_topic(rig.topic("t"))
    rig.sql("INSERT INTO t VALUES (1, 1); INSERT INTO other VALUES (1, 1)")
    wait_for(lambda: rig.events("other", settled=False), "the other table", deadline_s=60)  # half of Kafka's timeout
    assert f"The topic {rig.topic('t')} was deleted" in connector.output()
    rig.wait_for_log(connector, "No backfill or sweep is left", times=2)
    assert len(rig.replay("t")) == 4

    with frozen_pids([connector.pid]):
        rig.delete_topic(rig.topic("t"))
        again = NewTopic(rig.topic("t"), 1, config={"cleanup.policy": "compact"})
        rig.judge.admin.create_topics([again])[again.topic].result()
        rig.sql("INSERT INTO t VALUES (3, 3)")
    rig.wait_for_log(connector, "No backfill or sweep is left", times=3)
    rig.stop(connector)
    rig.assert_topic_equals_table("t")
    assert all(json.loads(line) for line in connector.log.read_text().splitlines())


def test_a_purged_topic_is_filled_again(rig):
    fill(rig, 3)
    rig.run()
    set_policy(rig, "delete")
    for deletion in rig.judge.admin.delete_records([TopicPartition(rig.topic("t"), 0, -1)]).values():
        deletion.result()
    set_policy(rig, "compact")
    assert "were deleted" in rig.run()
    rig.assert_topic_equals_table("t")
    assert "planned" not in rig.run()


@pytest.mark.long
def test_a_registry_that_has_lost_schemas_is_noticed(rig, forgetful_registry):
    fill(rig, 3)
    rig.run()
    state = rig.state("t")
    key_id, value_id = state["key"]["schema_id"], state["value_schema_id"]
    rig.sql("ALTER TABLE t ADD x int; UPDATE t SET x = 1")
    connector = rig.start()
    rig.wait_for_events("t", 6)

    # The latest events are readable, and a consumer that begins at the start fails all the same.
    forgetful_registry.means[value_id] = key_id
    rig.wait_for_log(connector, "No backfill or sweep is left")
    assert f"has lost schemas that events in {rig.topic('t')} need" in rig.journal("schema_lost")[0]["message"]
    assert "cannot read its older events" in rig.verify(exit_code=1)["public.t"]["reason"]
    rig.stop(connector)

    forgetful_registry.means = {key_id: None}
    assert "cannot read its keys" in rig.verify(exit_code=1)["public.t"]["reason"]
    (problem,) = json.loads(rig.command("check", "--json", exit_code=1))["problems"]
    assert "no longer has the key schema" in problem["problem"]
