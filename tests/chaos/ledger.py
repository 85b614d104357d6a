"""Holds what a stock consumer reads to the workload's ledger. It shares no code with the product."""

from collections import Counter, defaultdict

from tests.support.judge import replay, replay_keyless


def judge(rig):
    """Returns how many events of each kind it saw."""
    return _judge_keyed(rig, "items") + _judge_keyed(rig, "scratch") + _judge_bag(rig)


def _judge_keyed(rig, table):
    wanted, live, truncated = defaultdict(list), {}, set()
    for op, id_, version in rig.sql(
        "SELECT op, id, version FROM audit.ledger WHERE table_name = %s ORDER BY entry", [table]
    ):
        if op == "t":
            truncated.update(live.values())
            live.clear()
        else:
            wanted[id_].append((op, version))
            live[id_] = version
    events, streamed, versions, kinds = rig.events(table), defaultdict(list), {}, Counter()
    for event in (event for event in events if event.value):
        id_, version = event.key["id"], event.after and event.after["version"]
        if event.value["source"]["txId"] is not None:
            streamed[id_].append((event.op, version))
            versions[id_] = version
            kinds["changes"] += 1
        elif event.op == "r":
            assert version == versions.get(id_, 0), f"{table}: a backfill's row is stale or early: {event}"
            kinds["backfilled rows"] += 1
        else:
            assert versions.get(id_) in truncated - {None}, f"{table}: a sweep deleted a live row: {event}"
            kinds["swept rows"] += 1
    for id_ in sorted(wanted.keys() | streamed.keys()):
        assert streamed[id_] == wanted[id_], f"{table}, key {id_}: {streamed[id_]} in Kafka, {wanted[id_]} committed"
    _assert_equal(table, replay(events), rig.rows(table))
    return kinds


def _judge_bag(rig):
    events = rig.events("bag")
    committed = {version for (version,) in rig.sql("SELECT version FROM audit.ledger WHERE table_name = 'bag'")}
    streamed = Counter(event.after["version"] for event in events if event.op in "cu")
    assert streamed.keys() <= committed, "bag: a change was rolled back"
    assert set(streamed.values()) <= {1}, "bag: a change is doubled"
    _assert_equal("bag", replay_keyless(events), rig.rows("bag"))
    return Counter({"changes": sum(event.op in "cud" for event in events)})


def _assert_equal(table, replayed, stored):
    """By the columns that the table has now."""
    columns = list(stored[0]) if stored else ["id"]
    ours, theirs = (Counter(tuple(row.get(name) for name in columns) for row in rows) for rows in (replayed, stored))
    assert ours == theirs, f"{table}: only in Kafka: {list(ours - theirs)[:3]}; only in it: {list(theirs - ours)[:3]}"
