"""What the last release left in Kafka, in the middle of a backfill, continues under this code."""

import json
import sys
import threading
from collections import Counter
from itertools import count

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient

from tests.slow.takeover.ledger import LEDGER, committed
from tests.support import debezium
from tests.support.kafka_proxy import END_TXN, PRODUCE
from tests.support.launcher import Connector
from tests.support.ledger_rules import Sent, entries_of, judge_keyed
from tests.support.load import churn, fill
from tests.support.waiting import DEADLINE_S, wait_for

ROWS = 6000
KEYED = ["t", "parted", "people"]
SECRETS = [b"ssn-", b"@example"]

SCHEMA = f"""
    CREATE TYPE mood AS ENUM ('glad', 'sad');
    CREATE TABLE people (id serial PRIMARY KEY, ssn text, email text, mood mood);
    CREATE TABLE parted (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE parted_low PARTITION OF parted FOR VALUES FROM (MINVALUE) TO (1000);
    CREATE TABLE parted_high PARTITION OF parted DEFAULT;
    CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL;
    CREATE SEQUENCE at_rest; SELECT nextval('at_rest');
    INSERT INTO people (ssn, email, mood) SELECT 'ssn-' || n, n || '@example', 'glad' FROM generate_series(1, {ROWS}) n;
    INSERT INTO parted SELECT generate_series(1, {ROWS}), 0;
    INSERT INTO log VALUES (1), (1), (2)
"""
ONE_OF_EACH = """
    INSERT INTO people (ssn, email, mood) VALUES ('ssn-0', 'new@example', 'sad');
    UPDATE parted SET v = v + 1 WHERE id = 1;
    INSERT INTO log VALUES (3)
"""


def spawn_old(rig, folder, *arguments):
    """Python lists each module that it loads, which shows whose code runs."""
    command = [sys.executable, "-v", "-m", "connector", "run", "-c", rig.config_path, *arguments]
    process = rig.sandbox.supervisor.spawn("walferry-old", command, env={"PYTHONPATH": str(folder)})
    return Connector(process._popen, process.log)


def assert_ran_only(folder, log):
    loaded = [line for line in log.splitlines() if line.startswith("# ") and "/connector/" in line]
    assert any("/connector/avro/_reference.py" in line for line in loaded)
    assert [line for line in loaded if str(folder) not in line] == []


def registered(rig):
    registry = SchemaRegistryClient({"url": rig.sandbox.registry.url})
    return {subject: registry.get_versions(subject) for subject in registry.get_subjects() if rig.name in subject}


def events(rig, table):
    """In either format."""
    return [record for record in debezium.read(rig, rig.topic(table)) if record.value]


def stored_versions(rig):
    """How many records of each format version the committed state has."""
    stored = {message.key(): message.value() for message in rig.judge.messages(f"{rig.name}.tables", settled=False)}
    return Counter(json.loads(value)["version"] for value in stored.values() if value)


def is_midway(rig, table):
    return any(job.get("cursor") or job.get("ranges", [[None]])[0][0] for job in rig.state(table)["jobs"])


@pytest.mark.parametrize("format_", ["native", "debezium"])
def test_a_backfill_that_the_last_release_began_is_finished_with_nothing_sent_twice(rig, old_code, format_):
    fill(rig, ROWS)
    rig.sql(SCHEMA)
    people = {"table": "people", "exclude": ["ssn"], "columns": {"email": {"mask": "hash"}}}
    rig.configure(
        format=format_,
        tables=["t", "parted", "log", people],
        mask_secret="a key for this test, and long enough",
        sequences=["owned", "at_rest"],
        kafka={"topics": {"partitions": 2}},
        backfill={"rows_per_second": 400},
    )
    opening = [("t", None)] if format_ == "native" else []  # of a keyless table's first backfill
    old = spawn_old(rig, old_code)
    try:
        rig.wait_for_log(old, "Streaming")
        with churn(rig, ROWS):
            rig.wait_for_log(old, "The backfill of public.log is finished")
            rig.sql(ONE_OF_EACH)
            wait_for(lambda: all(is_midway(rig, table) for table in KEYED), "the first chunks")
            wait_for(lambda: len(events(rig, "log")) == len(opening) + 4, "the streamed changes")
            assert_ran_only(old_code, rig.stop(old))
            assert all(is_midway(rig, table) for table in KEYED)
            schemas, journal = registered(rig), rig.judge.documents(f"{rig.name}.journal")

            rig.sql(ONE_OF_EACH)
            rig.configure(backfill={"rows_per_second": None})
            rig.stop(rig.start())
    finally:
        old.end()
    rig.sql(ONE_OF_EACH)
    rig.run()

    assert registered(rig) == schemas
    later = Counter(entry["event"] for entry in rig.judge.documents(f"{rig.name}.journal")[len(journal) :])
    assert later == {"start": 2, "backfill_finished": len(KEYED)}
    for table in KEYED:
        assert_sent_once_and_whole(rig, table)
    assert [(e.value["op"], (e.value["after"] or {}).get("n")) for e in events(rig, "log")] == [
        *opening,
        *(("r", n) for n in (1, 1, 2)),
        *[("c", 3)] * 3,
    ]
    raw = b"".join(message.value() for message in rig.judge.messages(rig.topic("people")))
    assert not any(secret in raw for secret in SECRETS)
    values = [(event["name"], event["last_value"], event["reset"]) for event in rig.own_events("sequences")]
    assert sorted(values) == [("at_rest", 1, False), *(("people_id_seq", ROWS + n, False) for n in range(4))]
    assert {verdict["outcome"] for verdict in rig.verify().values()} == {"equal"}
    assert set(stored_versions(rig)) == {2}
    refusal = rig.finish(spawn_old(rig, old_code, "--until", "now"), exit_code=1)
    assert "has format version 2, and this release reads up to 1" in refusal


@pytest.mark.parametrize("is_killed", [False, True])
def test_two_instances_are_replaced_one_by_one_under_writes(rig, old_code, is_killed):
    def take_over(leaving, waiting):
        leaving.end() if is_killed else rig.stop(leaving)
        rig.wait_for_log(waiting, "Streaming")
        size = rig.judge.log_size(rig.topic("t"))
        wait_for(lambda: rig.judge.log_size(rig.topic("t")) > size + 100, "changes from the instance that took over")

    def standing_by(connector):
        rig.wait_for_log(connector, "Waiting for the instance")
        return connector

    fill(rig, ROWS)
    rig.sql(LEDGER)
    rig.configure(kafka={"topics": {"partitions": 2}}, backfill={"rows_per_second": 300})
    rig.connectors += [first := spawn_old(rig, old_code)]
    rig.wait_for_log(first, "Streaming")
    with churn(rig, ROWS):
        rig.connectors += [second := standing_by(spawn_old(rig, old_code))]
        take_over(first, second)
        first = standing_by(rig.spawn())
        assert set(stored_versions(rig)) == {1}, "an instance that stands by must not migrate"
        take_over(second, first)
        assert set(stored_versions(rig)) == {2}

        # An old instance that is still there gets the lock, and must leave it to the next new one.
        rig.connectors += [late := spawn_old(rig, old_code)]
        wait_for(lambda: "Waiting for the instance" in late.output() or late.exit_code is not None, "the old instance")
        first.end()
        assert "has format version 2" in rig.finish(late, exit_code=1)
        first = rig.start(backfilled=False)
        take_over(first, second := standing_by(rig.spawn()))
    rig.stop(second)
    rig.configure(backfill={"rows_per_second": None})
    rig.run()

    sent = [
        Sent(e.op, e.key["id"], None, e.after and e.after["v"], e.position[1], e.op != "r")
        for e in rig.assert_topic_equals_table("t")
        if e.value
    ]
    journal = entries_of(rig.judge.documents(f"{rig.name}.journal"), "t")
    judge_keyed("t", sent, committed(rig), dict.fromkeys(range(2, 2 * ROWS + 1, 2), 0), set(), journal)
    assert max(Counter(each.key for each in sent if each.op == "r").values()) == 1


def kill_after_writes(rig, kafka_proxy, allowed):
    """Starts the connector, and kills it when Kafka has had so many of its writes and commits, and another is due."""
    writes, is_due = count(), threading.Event()

    def count_down(api, request):
        if api in (PRODUCE, END_TXN) and f"{rig.name}.status".encode() not in request and next(writes) >= allowed:
            is_due.set()
            return b""
        return request

    kafka_proxy.on_request = count_down
    connector = rig.spawn()
    assert is_due.wait(DEADLINE_S)
    connector.end()
    kafka_proxy.on_request = lambda api, request: request


def test_a_kill_at_any_write_of_the_migration_leaves_the_old_state_or_the_new(rig, old_code, kafka_proxy):
    tables = ["a", "b", "c"]
    for table in tables:
        fill(rig, 1, table)
    rig.finish(spawn_old(rig, old_code, "--until", "now"))
    schemas, journal = registered(rig), rig.judge.documents(f"{rig.name}.journal")
    old, new = {1: len(tables)}, {2: 2 * len(tables)}  # a table and its topic now have a record each
    rig.configure(kafka={"max_transaction_records": 1})  # so that whatever may be committed apart is

    written_in_vain = False
    for allowed in count():
        assert allowed < 40, "the migration is never committed"
        rig.sql("; ".join(f"UPDATE {table} SET v = v + 1" for table in tables))
        size = rig.judge.log_size(f"{rig.name}.tables")
        kill_after_writes(rig, kafka_proxy, allowed)
        if (versions := stored_versions(rig)) != old:
            break
        written_in_vain |= rig.judge.log_size(f"{rig.name}.tables") > size
    assert (versions, written_in_vain) == (new, True)

    rig.run()
    assert (stored_versions(rig), registered(rig)) == (new, schemas)
    assert {entry["event"] for entry in rig.judge.documents(f"{rig.name}.journal")[len(journal) :]} == {"start"}
    for table in tables:
        changes = [(event.op, event.after["v"]) for event in rig.assert_topic_equals_table(table)]
        assert changes == [("r", 0), *(("u", n + 1) for n in range(allowed + 1))]


def assert_sent_once_and_whole(rig, table):
    rows, sent, column = {}, Counter(), "mood" if table == "people" else "v"
    partitions = {}
    for event in events(rig, table):
        assert partitions.setdefault(event.key["id"], (event.raw_key, event.partition)) == (
            event.raw_key,
            event.partition,
        )
        op, source = event.value["op"], event.value["source"]
        sent[event.raw_key, op, None if op == "r" else (source["txId"], source["lsn"])] += 1
        rows[event.key["id"]] = event.value["after"]
    assert [what for what, times in sent.items() if times > 1] == []
    replayed = {id_: row[column] for id_, row in rows.items() if row}
    assert replayed == dict(rig.sql(f"SELECT id, {column} FROM {table}"))
