from hypothesis import given
from hypothesis import strategies as st

from connector.backfill import window
from connector.backfill.window import DedupWindow
from connector.model.wal import Snapshot


def test_a_snapshot_judges_ids_across_the_wrap():
    snapshot = Snapshot(2**32 + 5, frozenset({2**32 - 2, 2**32 + 3}), 0)
    assert [xid for xid in (2**32 - 3, 2**32 - 2, 3, 4, 5, 6) if snapshot.sees(xid)] == [2**32 - 3, 4]


def test_only_keys_of_unseen_transactions_are_stale_and_seen_ones_are_forgotten():
    noted, early, late = DedupWindow(), Snapshot(12, frozenset({10}), 0), Snapshot(13, frozenset(), 0)
    for xid in (10, 11, 12, 13):
        noted.note("t", {xid: [b"%d" % xid]})
    noted.note("other", {13: [b"other"]})
    assert noted.unseen_by(early, "t") == {b"10", b"12", b"13"}
    noted.advance(late)
    noted.note("t", {9: [b"9"]})
    assert noted.unseen_by(Snapshot(1, frozenset(), 0), "t") == {b"13"}


def test_too_many_keys_are_reported_and_forgetting_makes_room():
    noted = DedupWindow()
    assert noted.note("t", {1: [b""] * window.KEYS_MAX})
    assert not noted.note("t", {1: [b""]})
    noted.forget("t")
    assert noted.note("t", {1: [b""]})


@given(st.sampled_from([5, 2**31, 2**32 - 2, 2**32, 3 * 2**32 + 2, 2**33 + 2**31]), st.sets(st.integers(1, 4)))
def test_many_ids_are_judged_as_each_alone_is(xmax, running):
    snapshot = Snapshot(xmax, frozenset(xmax - age for age in running), 0)
    xids = {(around + step) % 2**32 for around in (xmax, xmax + 2**31, 0) for step in range(-6, 7)}
    assert sorted(snapshot.unseen(xids)) == sorted(xid for xid in xids if not snapshot.sees(xid))


def test_a_transaction_that_is_noted_in_parts_keeps_all_its_keys_and_changes_none_that_it_was_given():
    noted, first = window.DedupWindow(), {11: [b"a"], 12: [b"b"]}
    noted.note("t", first)
    noted.note("t", {12: [b"c"], 13: [b"d"]})
    assert noted.unseen_by(Snapshot(12, frozenset(), 0), "t") == {b"b", b"c", b"d"}
    assert first == {11: [b"a"], 12: [b"b"]}
