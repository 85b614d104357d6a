"""Holds what a stock consumer reads to the workload's ledger. It shares no code with the product."""

import json
from collections import Counter, defaultdict

from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import SerializationContext

from tests.chaos import workload
from tests.support.judge import Event, replay, with_envelope
from tests.support.ledger_rules import Sent, entries_of, judge_keyed, judge_keyless, judge_outbox


def judge(rig):
    """Returns how many events of each kind it saw, and how many entries of each kind the journal has."""
    commits = _events(rig, rig.topic("commits"))
    commit_lsns = {event.key["xid"]: event.value["source"]["commit_lsn"] for event in commits if event.op == "c"}
    journal = rig.judge.documents(f"{rig.name}.journal")
    kinds = _judge_bag(rig, commit_lsns, journal) + _judge_outbox(rig, commit_lsns)
    by_tenant = {table: [] for table in workload.TENANTS}
    for event in _events(rig, f"{rig.name}.orders"):
        by_tenant[event.key["__table"]].append(event)
    for table in workload.KEYED:
        events = by_tenant.pop(table) if table in by_tenant else _events(rig, rig.topic(table))
        kinds += _judge_keyed(rig, table, events, journal)
    return kinds + Counter(entry["event"] for entry in journal)


def _events(rig, topic):
    avro, events = AvroDeserializer(rig.judge.registry), []

    def decoded(content, side):
        if content is None:
            return None
        is_json = rig.settings["encoding"][side] == "json"
        return json.loads(content) if is_json else avro(content, SerializationContext(topic, side))

    for message in rig.judge.messages(topic):
        key = decoded(message.key(), "key")
        event = Event(key, decoded(message.value(), "value"), message.partition(), message.offset(), message.key())
        events += with_envelope(event, message.headers()) if topic == rig.topic("flat") else [event]
    return events


def _sent(event):
    source = event.value["source"]
    before, after = ((event.value.get(image) or {}).get("version") for image in ("before", "after"))
    return Sent(event.op, event.key and event.key["id"], before, after, source["commit_lsn"], bool(source["txId"]))


def _entries(rig, table):
    columns = "xid, op, id, old_version, version"
    return rig.sql(f"SELECT {columns} FROM audit.ledger WHERE table_oid = '{table}'::regclass ORDER BY entry")


def _judge_keyed(rig, table, events, journal):
    first = dict.fromkeys(range(0, workload.IDS + 1, 2), 0) if table in workload.FILLED else {}
    committed, live, truncated = defaultdict(list), dict(first), set()
    for _, op, id_, _, version in _entries(rig, table):
        if op == "t":
            truncated.update(filter(None, live.values()))
            live.clear()
        else:
            committed[id_].append((op, version))
            live[id_] = version
    sent = [_sent(event) for event in events if event.value]
    kinds = judge_keyed(table, sent, committed, first, truncated, entries_of(journal, table))
    _assert_equal(table, replay(events), rig.rows(table))
    return kinds


def _judge_bag(rig, commit_lsns, journal):
    commits = defaultdict(list)
    for xid, op, _, before, after in _entries(rig, "bag"):
        commits[commit_lsns[xid]].append((op, before, after))
    events, rows = _events(rig, rig.topic("bag")), {}
    positions = [event.position for event in events if event.value["source"]["txId"]]
    assert positions == sorted(set(positions)), "bag: a position did not rise"
    assert {(event.raw_key, event.partition) for event in events} == {(None, 0)}
    kinds = judge_keyless("bag", list(map(_sent, events)), dict(commits), 0, entries_of(journal, "bag"))
    for event, sent in zip(events, map(_sent, events), strict=True):
        rows = {} if sent.op == "t" else rows
        if before := event.value["before"]:  # a migration may have changed the other columns since
            was = rows.pop(sent.before)
            assert (before["id"], before["large"]) == (was["id"], was["large"]), f"bag: a wrong old row in {event}"
        rows |= {sent.after: event.after} if event.after else {}
    _assert_equal("bag", rows.values(), rig.rows("bag"))
    return kinds


def _judge_outbox(rig, commit_lsns):
    committed, sent = defaultdict(list), defaultdict(list)
    inserts = [(commit_lsns[xid], id_, version) for xid, op, id_, _, version in _entries(rig, "outbox") if op == "c"]
    for _, id_, version in sorted(inserts, key=lambda each: each[0]):
        committed[id_ % 2, id_].append(version)
    for route in (0, 1):
        for message in rig.judge.messages(f"{rig.name}.events.{route}"):
            sent[route, int(message.key())].append(int(message.value()))
    return judge_outbox("outbox", sent, committed)


def _assert_equal(table, replayed, stored):
    """By the columns that the table has now."""
    columns = list(stored[0]) if stored else ["id"]
    ours, theirs = (Counter(tuple(row.get(name) for name in columns) for row in rows) for rows in (replayed, stored))
    assert ours == theirs, f"{table}: only in Kafka: {list(ours - theirs)[:3]}; only in it: {list(theirs - ours)[:3]}"
