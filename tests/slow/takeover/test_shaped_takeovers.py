"""Takeovers of an outbox and of shared topics, and their preview."""

import json
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.slow.takeover.ledger import start_debezium
from tests.support import debezium
from tests.support.chains import chain
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.local_servers]

RECOVER = "recover", "--keep-slot", "--no-backfill"
PARTITIONS = {"topic.creation.default.partitions": "3", "topic.creation.default.replication.factor": "1"}
OUTBOX = """
    CREATE TABLE t (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), aggregatetype text, aggregateid text, payload jsonb);
    CREATE TABLE versions (id int PRIMARY KEY, n int DEFAULT 0); INSERT INTO versions SELECT generate_series(0, 29)
"""
EMIT = """
    WITH next AS (UPDATE versions SET n = n + 1 WHERE id %% 7 = %s RETURNING *)
    INSERT INTO t (aggregatetype, aggregateid, payload)
    SELECT 'order', id, jsonb_build_object('id', id, 'n', n) FROM next
"""


def preview(rig):
    output = rig.command("check", "--json")
    return {each["table"]: each for each in json.loads(output[output.index("{\n") :])["takeover"]}


def wait_for_size(rig, worker, topic, size):
    def has_enough():
        return topic in rig.judge.topics() and rig.judge.log_size(topic) >= size

    debezium.wait_for_debezium(worker, rig.name, has_enough, "Debezium's records")


def test_a_live_takeover_of_an_outbox(rig, worker):
    def write(connection):
        for step in range(10**9):
            if done.wait(0.01):
                return
            with connection.transaction():
                connection.execute(EMIT, (step % 7,))
                if step % 2:
                    connection.execute("DELETE FROM t WHERE xmin = pg_current_xact_id()::xid")

    rig.sql(OUTBOX)
    rig.sql(EMIT, (0,))
    topic, done = f"{rig.name}.order", threading.Event()
    options = {"route.topic.replacement": f"{rig.name}.${{routedByValue}}", "table.expand.json.payload": "true"}
    start_debezium(rig, worker, "json", **chain(outbox=options), **PARTITIONS)
    wait_for_size(rig, worker, topic, 5)

    with debezium.consuming(rig, topic) as consumed:
        with ThreadPoolExecutor() as pool:
            writer = pool.submit(write, rig.connect())
            try:
                wait_for_size(rig, worker, topic, 1500)
                compared = preview(rig)["public.t"]
                assert (compared["compared"] > 0, compared["differences"]) == (True, [])
                imported = rig.config_path.read_text()
                rig.config_path.write_text(imported.replace('"expanded"', '"encoded"'))
                assert "The value differs" in rig.command("check")
                rig.config_path.write_text(imported)

                worker.process.end()
                rig.wait_for_free_slot()
                assert "never sent" in rig.run(exit_code=3)
                rig.command(*RECOVER)
                connector = rig.start()
                rig.wait_for_log(connector, "is taken over")
                enough = rig.judge.log_size(topic) + 300
                wait_for(lambda: rig.judge.log_size(topic) >= enough, "more events")
            finally:
                done.set()
            writer.result()
        rig.stop(connector)
        rig.run()
        wait_for(lambda: len(consumed) >= rig.value("SELECT sum(n) FROM versions"), "the consumer")

    versions = defaultdict(list)
    for record in consumed:
        versions[record.value["id"]].append(record.value["n"])
    assert versions == {id_: list(range(1, n + 1)) for id_, n in rig.sql("SELECT id, n FROM versions")}
    assert len({(record.raw_key, record.partition) for record in consumed}) == 30
    assert int(rig.journal("takeover")[0]["message"].split("skipped ")[1].split()[0].replace(",", "")) > 1000


@pytest.mark.parametrize("encoding", ["avro", "json", "json-with-schema"])
@pytest.mark.parametrize("router", ["logical", "route"])
def test_a_takeover_of_a_shared_topic(rig, worker, router, encoding):
    rig.sql("CREATE TABLE t1 (id int PRIMARY KEY, v int DEFAULT 7); CREATE TABLE t2 (LIKE t1 INCLUDING ALL)")
    topic, start = f"{rig.name}.all", "topic." if router == "logical" else ""
    steps = chain(**{router: {f"{start}regex": r".*\.t\d", f"{start}replacement": topic}})
    rig.sql("INSERT INTO t1 VALUES (0, 0)")
    start_debezium(rig, worker, encoding, **steps, **PARTITIONS, **{"table.include.list": r"public\.t\d"})
    wait_for_size(rig, worker, topic, 1)
    for table in ("t1", "t2"):
        rig.sql(f"INSERT INTO {table} SELECT n, n FROM generate_series(1, 20) n")
    wait_for_size(rig, worker, topic, 41)
    assert [(each["compared"] > 0, each["differences"]) for each in preview(rig).values()] == [(True, [])] * 2
    worker.process.end()
    rig.wait_for_free_slot()
    rig.sql("UPDATE t1 SET v = -1; UPDATE t2 SET v = -1 WHERE id = 20")
    assert any("The field v differs" in each for each in preview(rig)["public.t2"]["differences"])

    rig.config_path.write_text(rig.config_path.read_text().replace("on_truncate: ignore", "on_truncate: delete"))
    rig.command(*RECOVER)
    rig.run()
    rig.sql("TRUNCATE t2")
    rig.run()
    records = [each for each in debezium.read(rig, topic) if each.value]
    places = defaultdict(set)
    for record in records:
        places[record.value["source"]["table"], record.key["id"]].add((record.raw_key, record.partition))
    assert {len(each) for each in places.values()} == {1}
    deleted = [each.value["source"]["table"] for each in records if each.value["op"] == "d"]
    assert deleted == (["t2"] * 20 if router == "logical" else [])
    assert sum(each.value["op"] == "u" for each in records) == 22
    if router == "logical":
        assert {verdict["outcome"] for verdict in rig.verify().values()} == {"equal"}
