"""Holds the committed records to the database's own list of commits. It shares no code with the product."""

import io
import json
from collections import Counter, defaultdict
from functools import cache

import fastavro

from tests.simulation.database import BAG, KEYED, apply


@cache
def _parsed(schema):
    return fastavro.parse_schema(json.loads(schema))


def _decoded(broker, framed):
    schema = _parsed(broker.schemas[int.from_bytes(framed[1:5]) - 1])
    return fastavro.schemaless_reader(io.BytesIO(framed[5:]), schema, None)


def judge(database, broker):
    """Returns how many events of each kind it saw."""
    start_lsn = json.loads(next(entry.value for entry in broker.committed("sim.checkpoint") if entry.value))[
        "confirm_lsn"
    ]
    journal = Counter(json.loads(entry.value)["event"] for entry in broker.committed("sim.journal"))
    assert {state["phase"] for state in broker.table_states()} == {"streaming"}, "a table does not flow"
    held = Counter({"held record": len(broker.committed("sim.held")), "trimmed": broker.starts["sim.held"]})
    entries = [entry for entry in broker.committed("sim.held") if entry.value[1:2] == b"C"]
    held["moved"] = len({entry[:2] for entry in entries}) - len({(e.key.split(b"/")[0], e.value) for e in entries})
    return _judge_keyed(database, broker, start_lsn) + _judge_bag(database, broker) + journal + held


def _ledger(database, start_lsn):
    """The versions at the start, each key's changes since, and the versions that a truncate took away."""
    rows, first, changes, truncated = {}, None, defaultdict(list), set()
    for transaction in database.committed:
        if first is None and transaction.commit_lsn >= start_lsn:
            first = dict(rows)
        for change in (change for change in transaction.changes if change.oid == KEYED):
            old, new = change.old, change.new
            truncated.update(() if old or new else (row[1] for row in rows.values()))
            apply(rows, change)
            stays = old and new and old[0] == new[0]
            if first is not None and old and not stays:
                changes[old[0]].append(("d", None))
            if first is not None and new:
                changes[new[0]].append(("u" if stays else "c", new[1]))
    return {id_: row[1] for id_, row in (rows if first is None else first).items()}, changes, truncated


def _judge_keyed(database, broker, start_lsn):
    versions, wanted, truncated = _ledger(database, start_lsn)
    streamed, rows, kinds = defaultdict(list), {}, Counter()
    for partition in range(len(broker.logs["sim.public.keyed"])):
        for key, value, _ in broker.committed("sim.public.keyed", partition):
            if value is None:
                continue
            id_, event = _decoded(broker, key)["id"], _decoded(broker, value)
            op, after = event["op"], event["after"]
            version = after and after["v"]
            if event["source"]["txId"] is not None:
                streamed[id_].append((op, version))
                versions[id_] = version
            elif op == "r":
                assert version == versions.get(id_), f"a backfill's row {id_} is stale, or ahead of the stream"
            else:
                assert versions.get(id_) in truncated, f"a sweep deleted the live row {id_}"
            rows[id_] = after and (id_, version, after["large"])
            kinds[op if event["source"]["txId"] is not None or op == "r" else "swept"] += 1
            kinds["fetched"] += any(remark["kind"] == "fetched" for remark in event["remarks"])
    for id_ in sorted(wanted.keys() | streamed.keys()):
        assert streamed[id_] == wanted[id_], f"changes of the key {id_} are lost, doubled, reordered or rolled back"
    assert {id_: row for id_, row in rows.items() if row} == database.visible[KEYED], "the topic is not the table"
    return kinds


def _judge_bag(database, broker):
    rows, kinds = Counter(), Counter()
    for _, value, _ in broker.committed("sim.public.bag"):
        event = _decoded(broker, value)
        kinds[f"keyless {event['op']}"] += 1
        if event["op"] == "t":
            rows.clear()
        if event["before"]:
            assert rows[event["before"]["v"]] > 0, "the bag loses a row that it never had"
            rows[event["before"]["v"]] -= 1
        if event["after"]:
            rows[event["after"]["v"]] += 1
    assert +rows == Counter(row[1] for row in database.visible[BAG].values()), "the bag's topic is not the table"
    return kinds
