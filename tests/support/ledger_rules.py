"""What a topic's events must be, given a ledger of what was committed. It shares no code with the product.

The campaign on real servers and the simulation are both judged here. Each rule returns counts of what it saw.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from typing import Any, NamedTuple


class Sent(NamedTuple):
    """An event. Of a keyed table's rows, `before` is not used, and `after` is the version."""

    op: str
    key: Any
    before: Any
    after: Any
    commit_lsn: int
    is_streamed: bool  # and not of a backfill or a sweep


def entries_of(journal, table):
    return [(entry["event"], entry["lsn"]) for entry in journal if entry["table"] in (table, f"public.{table}")]


def judge_keyed(name, events, committed, first_versions, truncated, journal):
    """`committed` has each key's (op, version) in order, and `truncated` the versions that a truncate took away.

    `journal` has the table's (event, LSN).
    """
    planned, last_read = [lsn for event, lsn in journal if event == "backfill_planned"], {}
    streamed, versions, kinds = defaultdict(list), dict(first_versions), Counter()
    for event in events:
        if event.is_streamed:
            streamed[event.key].append((event.op, event.after))
            versions[event.key] = event.after
        elif event.op == "r":
            assert event.after == versions.get(event.key), f"{name}: a backfill's row is stale, or early: {event}"
            since = last_read.get(event.key, 0)
            assert any(since <= lsn <= event.commit_lsn for lsn in planned), f"{name}: a row is doubled: {event}"
            last_read[event.key] = event.commit_lsn
        else:
            assert versions.pop(event.key, None) in truncated, f"{name}: a sweep deleted the live row of {event}"
        kinds[event.op if event.is_streamed or event.op == "r" else "swept"] += 1
    for key in sorted(committed.keys() | streamed.keys()):
        assert streamed[key] == committed.get(key, []), (
            f"{name}: changes of the key {key} are lost, doubled, reordered or rolled back.\n"
            f"In Kafka: {streamed[key]}\nCommitted: {committed.get(key)}"
        )
    return kinds


def judge_keyless(name, events, commits, start_lsn, journal):
    """`commits` has each transaction's (op, before, after) by its LSN, and `journal` the table's (event, LSN).

    Each change must come once, in order. The one exception is a change that waited for a backfill which then read it.
    """
    sent, kinds = defaultdict(list), Counter(f"keyless {event.op}" for event in events)
    lsns = [event.commit_lsn for event in events if event.is_streamed]
    assert lsns == sorted(lsns), f"{name}: changes are reordered or doubled"
    for event in (event for event in events if event.is_streamed):
        assert event.commit_lsn in commits, f"{name}: a change was rolled back: {event}"
        sent[event.commit_lsn].append((event.op, event.before, event.after))

    reads = [at for at, event in enumerate(events) if event.op == "t" and not event.is_streamed]
    read_lsns = [events[at].commit_lsn for at in reads]
    jobs = [(event, lsn) for event, lsn in journal if event in ("backfill_planned", "backfill_finished")]
    job_lsns = [lsn for _, lsn in jobs]

    def was_read(lsn):
        at = bisect_right(job_lsns, lsn)
        end = next((then for event, then in jobs[at:] if event == "backfill_finished"), 0)
        return at > 0 and jobs[at - 1][0] == "backfill_planned" and any(lsn < each <= end for each in read_lsns)

    for lsn, changes in commits.items():
        if lsn >= start_lsn and sent[lsn] != changes:
            rest = iter(changes)
            assert all(change in rest for change in sent[lsn]), f"{name}: changes at {lsn} are doubled or rolled back"
            assert was_read(lsn), f"{name}: changes at {lsn} are lost: {sent[lsn]} in Kafka, {changes} committed"
            kinds["keyless changes that a backfill replaced"] += len(changes) - len(sent[lsn])

    copy = Counter()
    for event in events:
        _apply(name, copy, event.op, event.before, event.after)
    assert copy == _table_before(name, commits, float("inf")), f"{name}: the topic is not the table"
    whole_lsns = set()
    for at, stop in zip(reads, [*reads[1:], len(events)], strict=True):
        lsn, copy = events[at].commit_lsn, Counter()
        for event in (event for event in events[at:stop] if not event.is_streamed or event.commit_lsn < lsn):
            _apply(name, copy, event.op, event.before, event.after)
        if copy == _table_before(name, commits, lsn):
            whole_lsns.add(lsn)
    since = 0
    for end in (lsn for event, lsn in jobs if event == "backfill_finished"):
        # At the LSN where one backfill ends, the next can begin.
        last = {max((lsn for lsn in read_lsns if since <= lsn < end), default=None), end}
        assert last & whole_lsns, f"{name}: the backfill that ends at {end} is stale, or lacks rows"
        since = end
    return kinds


def judge_outbox(name, sent, committed):
    """Both have the payloads in order, by topic and key."""
    for route in sorted(sent.keys() | committed.keys()):
        assert sent.get(route) == committed.get(route), (
            f"{name}: the events of {route} are lost, doubled, reordered or rolled back.\n"
            f"In Kafka: {sent.get(route)}\nCommitted: {committed.get(route)}"
        )
    return Counter({"outbox events": sum(map(len, sent.values()))})


def _table_before(name, commits, lsn):
    rows = Counter()
    for commit_lsn in sorted(each for each in commits if each < lsn):
        for change in commits[commit_lsn]:
            _apply(name, rows, *change)
    return rows


def _apply(name, rows, op, before, after):
    if op == "t":
        rows.clear()
    if op in "ud":
        assert rows[before] > 0, f"{name}: the topic loses a row that it never had: {before}"
        rows[before] -= 1
    if op in "cur":
        rows[after] += 1
