import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connector.delivery.batcher import BATCH_BYTES, BATCH_BYTES_MAX, Batcher, Flush
from connector.delivery.position import ALREADY_DELIVERED, PositionTracker
from connector.state.checkpoint import Checkpoint
from connector.state.topics import InternalTopics
from tests.support.values import checkpoint


class Bench:
    """Feeds and flushes a batcher as the pipeline does. Each record holds its change's position."""

    def __init__(self, start=None, records_max=100):
        self.batches = []
        self.tracker = PositionTracker(start or checkpoint())
        topics = InternalTopics.under("p")
        self.batcher = Batcher(self.tracker, topics, records_max=records_max, open_s_max=30)

    def commit(self, now):
        if self.batcher.can_commit:
            self.batches.append(self.batcher.take(Flush.COMMIT, now))

    def tick(self, now):
        if flush := self.batcher.flush_for_time(now):
            self.batches.append(self.batcher.take(flush, now))

    def change(self, commit_lsn, lsn, records=1, size=10, now=0):
        while flush := self.batcher.flush_for_room():
            self.batches.append(self.batcher.take(flush, now))
        if (ordinal := self.tracker.change(lsn)) != ALREADY_DELIVERED:
            self.batcher.records.extend(("t", None, (commit_lsn, lsn, ordinal), part) for part in range(records))
            self.batcher.grew(size)

    def transaction(self, commit_lsn, changes):
        self.tracker.begin(commit_lsn)
        for change in changes:
            self.change(commit_lsn, *change)
        self.tracker.commit(commit_lsn + 10)
        self.batcher.end_transaction()
        if self.batcher.commit_is_due:
            self.commit(0)

    def commits(self):
        """Each Kafka transaction's records and checkpoint."""
        done, records = [], []
        for batch in self.batches:
            records = records + batch.records
            if batch.checkpoint:
                done.append((records, Checkpoint.parse(batch.checkpoint[1], "p")))
                assert done[-1][1].confirm_lsn == batch.confirm_lsn
                records = []
        return done


CHANGES = st.tuples(st.integers(1, 4), st.integers(1, 3), st.sampled_from([10, 10, BATCH_BYTES, BATCH_BYTES_MAX // 2]))


@settings(max_examples=300)
@given(st.lists(st.lists(CHANGES, max_size=8).map(sorted), max_size=6), st.integers(1, 12))
def test_a_restart_from_any_checkpoint_gives_each_record_once(transactions, records_max):
    def stream(start):
        bench = Bench(start, records_max)
        for number, changes in enumerate(transactions, 1):
            if number * 100 >= start.confirm_lsn:
                bench.transaction(number * 100, changes)
        bench.commit(0)
        return bench.commits()

    commits = stream(checkpoint())
    everything = [record for records, _ in commits for record in records]
    assert len(set(everything)) == len(everything) == sum(change[1] for changes in transactions for change in changes)
    delivered = []
    for records, reached in commits:
        assert not records or records[0][3] == 0, "the records of one message were cut apart"
        delivered += records
        assert delivered + [record for again, _ in stream(reached) for record in again] == everything
        if reached.position and reached.position.commit_lsn >= reached.confirm_lsn:
            cut = transactions[reached.position.commit_lsn // 100 - 1]
            assert sum(change[1] for change in cut) > records_max, "a transaction within the limit was cut"


def test_whole_transactions_leave_in_small_batches_and_one_that_is_a_few_times_as_large_leaves_whole():
    bench = Bench()
    bench.transaction(100, [(1, 1, BATCH_BYTES // 2)])
    bench.transaction(200, [(1, 1, BATCH_BYTES // 2)])
    bench.transaction(300, [(lsn, 1, BATCH_BYTES) for lsn in (1, 2, 3)])
    bench.transaction(400, [(1,)])
    assert [(len(batch.records), bool(batch.checkpoint)) for batch in bench.batches] == [(2, True), (3, True)]


def test_a_transaction_of_many_bytes_goes_ahead_uncommitted():
    bench = Bench()
    bench.transaction(100, [(1,)])
    bench.tracker.begin(200)
    for lsn in range(1, 6):
        bench.change(200, lsn, size=BATCH_BYTES_MAX)
        bench.commit(0)
    assert len(bench.batcher.records) == 1
    assert [record[2] for records, _ in bench.commits() for record in records] == [(100, 1, 0)]


def test_a_commit_is_refused_while_part_of_the_open_transaction_is_ahead():
    bench = Bench()
    bench.tracker.begin(200)
    bench.change(200, 1, size=BATCH_BYTES_MAX)
    bench.change(200, 2)
    with pytest.raises(RuntimeError, match="does not cover"):
        bench.batcher.take(Flush.COMMIT, 0)


def test_a_slow_transaction_is_cut_before_kafka_times_it_out():
    bench = Bench()
    bench.tracker.begin(200)
    bench.change(200, 1, size=BATCH_BYTES_MAX, now=5)
    bench.change(200, 2, now=5)
    bench.tick(34)
    assert bench.commits() == []
    bench.tick(35)
    ((records, reached),) = bench.commits()
    assert (len(records), reached.position, reached.confirm_lsn) == (2, (200, 2, 0), 200)


def test_idle_advances_are_checkpointed_at_most_every_ten_seconds():
    bench = Bench()
    bench.commit(0)
    for now in range(1, 26):
        bench.tracker.advance_idle(min(now, 15) * 100)
        bench.tick(now)
    bench.tick(99)
    assert [reached.confirm_lsn for _, reached in bench.commits()] == [0, 1000, 1500]
