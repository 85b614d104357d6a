"""The dispatcher stops with a reason, and then goes on at the same message."""

from types import SimpleNamespace

from connector.delivery.batcher import Batcher, Flush
from connector.delivery.position import PositionTracker
from connector.errors import TableBusy
from connector.state.topics import InternalTopics
from connector.stream.dispatcher import Dispatcher, StopReason
from tests.support import wire
from tests.support.values import checkpoint


class Bench:
    """It is also the slow path, which every row takes. That notes the row's position, or is busy if told to."""

    def __init__(self, *transactions, records_max=100, until_lsn=None):
        self.tracker = PositionTracker(checkpoint())
        self.batcher = Batcher(self.tracker, InternalTopics.under("p"), records_max=records_max, open_s_max=60)
        self.positions, self.busy_at = [], []
        self.dispatcher = Dispatcher(
            stream=None,
            tracker=self.tracker,
            batcher=self.batcher,
            encoders=SimpleNamespace(by_oid={1: SimpleNamespace(topic="t")}, uncaptured=()),
            changes=self,
            hold_writer=SimpleNamespace(hold_if_locked_for_long=lambda *_: False),
            transaction_events=None,
            logical_messages=None,
            fast_path=SimpleNamespace(run=lambda *_: None),
            until_lsn=until_lsn,
        )
        payloads = []
        for commit_lsn, rows in transactions:
            payloads += (
                wire.begin(commit_lsn),
                *[wire.insert(1, [b"1"])] * rows,
                wire.commit(commit_lsn, commit_lsn + 10),
            )
        self.dispatcher.load([wire.xlog(7, payload) for payload in payloads], 0)

    def row(self, encoder, message, later, position):
        if position.ordinal in self.busy_at:
            self.busy_at.remove(position.ordinal)
            raise TableBusy("a lock")
        self.positions.append((position.transaction.commit_lsn, position.ordinal))
        self.batcher.add([("t", b"value", b"key", 0)])

    def end_of_messages(self):
        pass

    def reasons(self):
        return list(iter(self.dispatcher.run, StopReason.DONE))


def test_it_stops_between_transactions_once_for_each_load():
    assert Bench((100, 1), (200, 1)).reasons() == Bench().reasons() == [StopReason.BETWEEN_TRANSACTIONS]


def test_a_change_that_waits_is_counted_once_even_if_the_batcher_fills_meanwhile():
    bench = Bench((100, 2), records_max=2)
    bench.busy_at = [1, 1]
    assert (bench.dispatcher.run(), bench.dispatcher.waits_for) == (StopReason.WAITING, "a lock")
    bench.batcher.add([("state", b"value", b"key", 0)])
    assert bench.batcher.full
    assert bench.reasons() == [StopReason.WAITING, StopReason.BETWEEN_TRANSACTIONS]
    assert bench.positions == [(100, 0), (100, 1)]


def test_room_is_asked_for_before_the_next_change_is_counted():
    bench = Bench((100, 3), records_max=2)
    assert bench.dispatcher.run() is StopReason.BATCH_FULL
    assert bench.tracker.cut().position == (100, 7, 1)
    bench.batcher.take(Flush.CUT, 0)
    bench.reasons()
    assert bench.positions == [(100, 0), (100, 1), (100, 2)]


def test_each_transaction_past_until_stops_it_again():
    bench = Bench((100, 1), (200, 1), until_lsn=100)
    assert bench.dispatcher.run() is StopReason.UNTIL
    bench.dispatcher.go_past_until()
    assert [bench.dispatcher.run(), bench.dispatcher.run()] == [StopReason.BETWEEN_TRANSACTIONS, StopReason.UNTIL]
    bench.dispatcher.end_here()
    assert (bench.positions, bench.tracker.confirm_lsn) == ([(100, 0)], 200)
