"""Holds the committed records to the database's own list of commits. It shares no code with the product."""

import io
import json
from collections import Counter, defaultdict
from functools import cache, partial

import fastavro

from tests.simulation.database import BAG, KEYED, NAMES, OUTBOX, TENANT, apply, extra
from tests.support.judge import Event, replay, with_envelope
from tests.support.ledger_rules import Sent, entries_of, judge_keyed, judge_keyless, judge_outbox


def judge(database, broker, encodings, *, is_flat):
    """Returns how many events of each kind it saw."""
    first_checkpoint = next(entry.value for entry in broker.committed("sim.checkpoint") if entry.value)
    start_lsn = json.loads(first_checkpoint)["confirm_lsn"]
    journal = [json.loads(entry.value) for entry in broker.committed("sim.journal")]
    assert {state["phase"] for state in broker.table_states()} == {"streaming"}, "a table does not flow"
    kinds = Counter(entry["event"] for entry in journal) + Counter(encodings.values())
    kinds += {"held record": len(broker.committed("sim.held")), "trimmed": broker.starts["sim.held"]}
    entries = [entry for entry in broker.committed("sim.held") if entry.value[1:2] == b"C"]
    kinds["moved"] = len({entry[:2] for entry in entries}) - len({(e.key.split(b"/")[0], e.value) for e in entries})
    kinds["flat rows"], kinds["migrations"] = is_flat, sum(map(len, database.migrations.values()))

    key_of, value_of = (partial(_decoded, broker, encodings[side]) for side in ("key", "value"))
    shared = {f"public.{NAMES[oid]}": [] for oid in (KEYED, TENANT)}
    for partition in range(len(broker.logs["sim.keyed"])):
        for entry in broker.committed("sim.keyed", partition):
            event = Event(key := key_of(entry.key), value_of(entry.value), partition, 0, entry.key)
            shared[key["__table"]] += with_envelope(event, entry.headers) if is_flat else [event]
    for oid in (KEYED, TENANT):
        kinds += _judge_keyed(database, oid, shared[f"public.{NAMES[oid]}"], start_lsn, journal)
    bag = [_sent(None, value_of(entry.value)) for entry in _entries(broker, "sim.public.bag")]
    return kinds + _judge_bag(database, bag, start_lsn, journal) + _judge_outbox(database, broker, start_lsn)


@cache
def _parsed(schema):
    return fastavro.parse_schema(json.loads(schema))


def _decoded(broker, encoding, content):
    if content is None or encoding == "json":
        return content and json.loads(content)
    schema = _parsed(broker.schemas[int.from_bytes(content[1:5]) - 1])
    return fastavro.schemaless_reader(io.BytesIO(content[5:]), schema, None)


def _entries(broker, topic):
    return [entry for number in range(len(broker.logs.get(topic, ()))) for entry in broker.committed(topic, number)]


def _sent(key, event):
    before, after = ((event[image] or {}).get("v") for image in ("before", "after"))
    return Sent(event["op"], key, before, after, event["source"]["commit_lsn"], event["source"]["txId"] is not None)


def _changes(database, oid):
    """With the LSN of each one's commit."""
    return ((each.commit_lsn, change) for each in database.committed for change in each.changes if change.oid == oid)


def _judge_keyed(database, oid, events, start_lsn, journal):
    rows, first, committed, truncated = {}, {}, defaultdict(list), set()
    for commit_lsn, change in _changes(database, oid):
        old, new = change.old, change.new
        truncated.update(() if old or new else (row[1] for row in rows.values()))
        apply(rows, change)
        if commit_lsn < start_lsn:
            apply(first, change)
            continue
        stays = old and new and old[0] == new[0]
        if old and not stays:
            committed[old[0]].append(("d", None))
        if new:
            committed[new[0]].append(("u" if stays else "c", new[1]))
    versions = {id_: row[1] for id_, row in first.items()}
    sent = [_sent(event.key["id"], event.value) for event in events if event.value]
    kinds = judge_keyed(NAMES[oid], sent, committed, versions, truncated, entries_of(journal, NAMES[oid]))
    replayed = {row["id"]: (row["id"], row["v"], row["large"]) for row in replay(events)}
    assert replayed == database.visible[oid], f"{NAMES[oid]}: the topic is not the table"
    if default := extra(database.migrations[oid]):
        assert all(row.get("extra") == default for row in replay(events)), f"{NAMES[oid]}: a row lacks the new default"
    remarks = (remark for event in events if event.value for remark in event.value["remarks"])
    kinds["fetched"] = sum(remark["kind"] == "fetched" for remark in remarks)
    return kinds


def _judge_bag(database, events, start_lsn, journal):
    commits = defaultdict(list)
    for commit_lsn, (*_, old, new, _) in _changes(database, BAG):
        op = "u" if old and new else "d" if old else "c" if new else "t"
        commits[commit_lsn].append((op, old and old[1], new and new[1]))
    return judge_keyless("bag", events, dict(commits), start_lsn, entries_of(journal, "bag"))


def _judge_outbox(database, broker, start_lsn):
    committed, sent = defaultdict(list), defaultdict(list)
    for commit_lsn, (*_, old, new, _) in _changes(database, OUTBOX):
        if new and not old and commit_lsn >= start_lsn:
            committed[new[2], new[0]].append(new[1])
    for route in "01":
        for entry in _entries(broker, f"sim.events.{route}"):
            sent[route, int(entry.key)].append(int(entry.value))
    return judge_outbox("outbox", sent, committed)
