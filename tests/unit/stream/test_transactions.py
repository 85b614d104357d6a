"""The intake on made-up streams. tests/system has the same on real servers."""

import struct
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connector import pgoutput
from connector.errors import Gap
from connector.stream.spool import SpoolQuota
from connector.stream.transactions import SpoolOverflow, TransactionAssembler
from tests.support import wire


class Script:
    is_trickling = False

    def __init__(self, payloads, batch, aborted):
        self.aborted = aborted.intersection
        messages = [wire.xlog(1, payload) for payload in payloads]
        self._batches = iter([messages[at : at + batch] for at in range(0, len(messages), batch)])

    def receive(self):
        return next(self._batches, [])


def payloads_of(script, *, batch=3, bytes_max=10**9, version=18, confirm_lsn=0, aborted=frozenset()):
    server = Script(script, batch, aborted)
    room = SpoolQuota(None, bytes_max)
    assembler, taken = (
        TransactionAssembler(server, server, room, confirm_lsn, version, None, streams_after_retry=True),
        [],
    )
    while (messages := assembler.receive()) or not assembler.drained:
        taken += [message[pgoutput.TAG_AT :] for message in messages]
    assert room.used_bytes == 0
    return taken


def streamed(xid, payload):
    return payload[:1] + xid.to_bytes(4) + payload[1:]


def block(xid, *payloads, first=True):
    return [struct.pack(">cI?", b"S", xid, first), *payloads, b"E"]


def stream_commit(xid, lsn):
    return struct.pack(">cIBQQq", b"c", xid, 0, lsn, lsn + 1, 0)


def two_phase(tag, xid, lsn):
    return tag + b"\0" * (tag != b"b") + struct.pack(">QQqI", lsn, lsn + 1, 0, xid) + b"gid\0"


def relation(table):
    return wire.relation(1, "s", table, [(1, "id", 23, -1)])


ROW = wire.insert(1, [b"1"])
SAVEPOINTS = st.recursive(st.just("row"), lambda inner: st.tuples(st.booleans(), st.lists(inner, max_size=4)))


@settings(max_examples=300)
@given(st.lists(SAVEPOINTS, max_size=6), st.sampled_from([5, 2**32 - 3]), st.integers(1, 9), st.randoms())
def test_exactly_the_rows_outside_rolled_back_savepoints_are_replayed(steps, top, batch, chance):
    aborted = set()
    xids, numbers, script = count(top), count(), block(top)

    def run(steps):
        """Returns the rows that stand, and the subtransactions that wrote."""
        xid, rows, writers = next(xids) % 2**32, [], {}
        for step in steps:
            if step == "row":
                rows.append(wire.insert(1, [b"%d" % next(numbers) * 9000]))
                script.extend(block(top, streamed(xid, rows[-1]), first=False))
                writers[xid] = True
                continue
            inner_rows, inner_writers = run(step[1])
            if step[0]:
                rows, writers = rows + inner_rows, inner_writers | writers
            else:
                aborted.update(inner_writers)
                told = [sub for sub in inner_writers if chance.random() < 0.7]  # the server leaves some out
                script.extend(struct.pack(">cII", b"A", top, sub) for sub in told)
        return rows, writers

    rows, _ = run(steps)
    taken = payloads_of([*script, stream_commit(top, 9)], batch=batch, aborted=aborted)
    assert taken == [wire.begin(9, top), *rows, wire.commit(9, 10)]


def test_a_replayed_description_does_not_outlast_a_newer_one():
    script = [*block(5, streamed(5, relation("old")), streamed(5, ROW)), relation("new"), stream_commit(5, 9)]
    assert payloads_of(script)[2:] == [relation("old"), ROW, relation("new"), wire.commit(9, 10)]


def test_a_prepared_transaction_keeps_the_description_of_its_time():
    script = [relation("old"), two_phase(b"b", 5, 3), ROW, two_phase(b"P", 5, 3), relation("new")]
    taken = payloads_of([*script, two_phase(b"K", 5, 9)])
    assert taken[-5:] == [wire.begin(9, 5), relation("old"), ROW, relation("new"), wire.commit(9, 10)]


def test_a_commit_without_its_prepare_is_a_gap_unless_delivered_or_possibly_empty():
    bare = [two_phase(b"K", 5, 9)]
    assert payloads_of(bare, confirm_lsn=10) == payloads_of(bare, version=17) == []
    with pytest.raises(Gap, match="did not send its rows"):
        payloads_of(bare, confirm_lsn=9)


def test_an_overflow_matters_only_at_a_commit():
    large = block(5, *[streamed(5, ROW)] * 50)
    assert payloads_of([*large, struct.pack(">cII", b"A", 5, 5)], bytes_max=100) == []
    with pytest.raises(SpoolOverflow):
        payloads_of([*large, stream_commit(5, 9)], bytes_max=100)
