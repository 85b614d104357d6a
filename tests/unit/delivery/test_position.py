import pytest

from connector.delivery.position import ALREADY_DELIVERED, PositionTracker
from connector.errors import Gap, MalformedMessage
from connector.model.wal import Wal
from tests.support.values import checkpoint


def cut_at(*position):
    return PositionTracker(checkpoint(confirm_lsn=100, position=position))


def test_rows_of_one_wal_record_are_counted():
    tracker = PositionTracker(checkpoint(confirm_lsn=100))
    tracker.begin(200)
    assert [tracker.change(lsn) for lsn in (110, 110, 110, 120)] == [0, 1, 2, 0]
    tracker.commit(210)
    tracker.begin(210)
    assert tracker.change(105) == 0, "WALStart runs backwards between transactions"


def test_a_cut_transaction_resumes_at_the_next_row():
    tracker = cut_at(200, 110, 1)
    tracker.begin(200)
    assert [tracker.change(lsn) for lsn in (105, 110, 110, 110, 120)] == [*[ALREADY_DELIVERED] * 3, 2, 0]


def test_the_position_never_goes_back_while_rows_are_skipped():
    tracker = cut_at(200, 110, 1)
    tracker.begin(200)
    tracker.change(105)
    assert tracker.cut().position == (200, 110, 1)


def test_a_checkpoint_of_whole_transactions_leaves_out_the_open_one():
    tracker = PositionTracker(checkpoint(confirm_lsn=100))
    tracker.begin(200)
    tracker.change(110)
    tracker.commit(210)
    tracker.begin(300)
    tracker.change(250)
    whole, cut = tracker.whole_transactions(), tracker.cut()
    assert (whole.position, whole.published_lsn, whole.confirm_lsn) == ((200, 110, 0), 210, 210)
    assert (cut.position, cut.published_lsn, cut.confirm_lsn) == ((300, 250, 0), 300, 300)


def test_keepalives_advance_only_forwards_and_between_transactions():
    tracker = PositionTracker(checkpoint(confirm_lsn=100))
    tracker.advance_idle(50)
    assert tracker.confirm_lsn == 100
    tracker.advance_idle(150)
    tracker.begin(200)
    tracker.advance_idle(900)
    assert (tracker.confirm_lsn, tracker.whole_transactions().published_lsn) == (150, 0)


@pytest.mark.parametrize(
    "steps",
    [
        [("begin", 300)],
        [("advance_idle", 201)],
        [("begin", 200), ("change", 110), ("change", 120), ("commit", 210)],
    ],
)
def test_a_cut_transaction_that_does_not_come_again_alike_is_a_gap(steps):
    tracker = cut_at(200, 110, 1)
    for name, lsn in steps[:-1]:
        getattr(tracker, name)(lsn)
    with pytest.raises(Gap):
        getattr(tracker, steps[-1][0])(steps[-1][1])


def test_messages_out_of_order_are_refused():
    tracker = PositionTracker(checkpoint(confirm_lsn=100))
    for step in (lambda: tracker.begin(99), lambda: tracker.change(110), lambda: tracker.commit(210)):
        with pytest.raises(MalformedMessage):
            step()


@pytest.mark.parametrize(
    ("insert_lsn", "expected"),
    [(0x1002018, 0x1002000), (0x1000028, 0x1000000), (0x1002028, 0x1002028), (0x1002020, 0x1002020)],
)
def test_an_lsn_just_past_a_page_header_is_rounded_down(insert_lsn, expected):
    assert Wal(0, 0, 8192, 16 << 20).reachable(insert_lsn) == expected


def test_a_start_from_a_hold_drops_what_is_repeated_and_keeps_the_hold_until_the_server_is_past():
    tracker = PositionTracker(checkpoint(confirm_lsn=500, held_lsn=100))
    assert not tracker.begin(200)
    assert (tracker.change(150), tracker.message(160)) == (ALREADY_DELIVERED, False)
    tracker.commit(210)
    tracker.advance_idle(499)
    assert (tracker.confirm_lsn, tracker.slot_lsn) == (500, 100)
    tracker.hold(7, 300)
    tracker.advance_idle(500)
    assert tracker.whole_transactions().held_lsn == 300
    tracker.release(7)
    assert tracker.whole_transactions().held_lsn is None


def test_a_prefetch_that_is_used_late_does_not_lower_the_lsn_of_fetched_values():
    tracker = PositionTracker(checkpoint())
    for lsn in (9000, 8000):
        tracker.fetched("t", lsn)
    assert tracker.whole_transactions().fetched_lsns == {"t": 9000}
