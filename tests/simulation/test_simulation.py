import re
from collections import Counter
from dataclasses import replace
from itertools import chain, count

import pytest

from connector.backfill.waiting_changes import WaitingChanges
from connector.backfill.window import DedupWindow
from connector.delivery.batcher import Flush
from connector.delivery.position import ALREADY_DELIVERED, PositionTracker
from connector.kafka.writer import Writer
from connector.runtime.pipeline import Pipeline
from connector.stream.hold_mover import HoldMover
from connector.stream.spool import Spool
from connector.stream.toast import ToastFetcher
from connector.stream.toast_prefetcher import ToastPrefetcher
from connector.tables.held_topic import HeldTopic
from tests.simulation import postgres
from tests.simulation.postgres import Standby
from tests.simulation.run import simulate

SEEDS, SHARE = 300, 50
COVERED = {
    *("kill", "zombie", "hang-up", "PostgreSQL crash", "a commit whose answer is lost", "a commit that is sent twice"),
    *("c", "u", "d", "r", "swept", "fetched", "keyless t", "keyless r", "keyless u"),
    *("table_held", "table_paused", "replay_finished", "held record", "moved", "backfill_failed", "config_reloaded"),
    *("outbox events", "flat rows", "avro", "json", "keyless changes that a backfill replaced"),
    *("several ranges", "migrations", "columns_changed", "a standby that is away", "a recovery conflict"),
}


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        shares = [range(first, first + SHARE) for first in range(0, SEEDS, SHARE)]
        shares[1:] = [pytest.param(share, marks=pytest.mark.long) for share in shares[1:]]
        metafunc.parametrize("seeds", [chosen] if (chosen := metafunc.config.getoption("--seed")) else shares, ids=str)


def test_seeds(seeds):
    seen = sum(chain.from_iterable(map(simulate, seeds)), Counter())
    assert len(seeds) < SHARE or seen.keys() >= COVERED


def test_a_cut_is_resumed_though_an_empty_transaction_before_it_is_only_now_streamed():
    simulate(897)


def test_a_zombie_reports_no_gap_for_held_changes_that_its_successor_has_replayed():
    simulate(177025036)


def test_a_zombie_that_froze_in_its_start_reports_no_such_gap_either():
    simulate(227715379)


def test_a_seed_replays_exactly():
    assert simulate(7) == simulate(7) != simulate(8)


def assert_caught(symptom, **fixed):
    """A bug can show in several ways, and any change to the product moves which seed shows which."""
    others = set()
    for seed in range(SEEDS):
        try:
            simulate(seed, luck=3, **fixed)
        except AssertionError as failure:
            if re.search(f"(?s)({symptom}).*--seed {seed}", str(failure)):
                return
            others.add(str(failure).splitlines()[0])
    pytest.fail(f"No seed shows {symptom!r}. Other failures: {others}")


def test_it_catches_a_confirm_before_the_acknowledgement(monkeypatch):
    monkeypatch.setattr(Pipeline, "_confirm_slot", lambda self: self.stream.confirm(self.tracker.slot_lsn))
    assert_caught("The slot sim was advanced")


def test_it_catches_a_dedupe_by_walstart_alone(monkeypatch):
    counted = PositionTracker.change

    def change(self, lsn):
        ordinal, last = counted(self, lsn), self._start.position
        return ALREADY_DELIVERED if last and lsn <= last.lsn else ordinal

    monkeypatch.setattr(PositionTracker, "change", change)
    assert_caught("are lost|is stale|never had")


def test_it_catches_a_writer_that_fences_nobody(monkeypatch):
    fence, names = Writer.fence, count()

    def under_a_name_of_its_own(self):
        self._properties["transactional.id"] = f"sim-{next(names)}"
        fence(self)
        broker = self._producer._broker  # whose timeout ends a dead producer's transaction

        def time_out(name=self._properties["transactional.id"]):
            self._clock.sleep(10)
            broker.end_transaction(name, commit=False)

        self._clock.spawn(time_out)

    monkeypatch.setattr(Writer, "fence", under_a_name_of_its_own)
    monkeypatch.setattr(Writer, "_fence_strays", lambda self, committed: fence(self))
    assert_caught("doubled|is stale|The slot sim was advanced")


def test_it_catches_a_chunk_without_the_visibility_rule(monkeypatch):
    monkeypatch.setattr(DedupWindow, "unseen_by", lambda *_: set())
    assert_caught("is stale")


@pytest.mark.long
def test_it_catches_a_watermark_that_goes_by_the_newest_worker(monkeypatch):
    advance = DedupWindow.advance

    def by_the_newest(self, *watermarks):
        advance(self, max(filter(None, watermarks), key=lambda snapshot: snapshot.progress))

    monkeypatch.setattr(DedupWindow, "advance", by_the_newest)
    assert_caught("is stale", workers=4)


@pytest.mark.long
def test_it_catches_a_read_of_a_standby_that_is_behind_its_watermark(monkeypatch):
    monkeypatch.setattr(Standby, "replay_lsn", lambda _: 2**62)
    assert_caught("is stale|are lost|deleted the live row")


def test_it_catches_a_savepoint_rollback_that_is_ignored(monkeypatch):
    monkeypatch.setattr(Spool, "roll_back", lambda *_: None)
    monkeypatch.setattr(Spool, "subxids", lambda _: iter(()))
    assert_caught("rolled back|is stale|deleted the live row")


def test_it_catches_a_replay_whose_count_is_not_stored_with_its_events(monkeypatch):
    def replayed(self, queue, count, size_bytes):
        queue.replayed += count

    monkeypatch.setattr(HeldTopic, "replayed", replayed)
    monkeypatch.setattr(HeldTopic, "passed", lambda *_: None)
    assert_caught("doubled|never had")


def test_it_catches_a_count_of_held_changes_that_is_ahead_of_its_checkpoint(monkeypatch):
    records = HeldTopic.progress_records
    monkeypatch.setattr(HeldTopic, "progress_records", lambda self, _: records(self, Flush.CUT))
    assert_caught("held changes")


def test_it_catches_a_move_that_ends_before_it_has_all_held_changes(monkeypatch):
    def move(self, queue):
        self._holds.replace_id(queue, self._holds.successor_id(queue), self._log().stop)
        yield

    monkeypatch.setattr(HoldMover, "_move", move)
    assert_caught("held changes")


def test_the_loop_rests_again_after_the_last_replay(monkeypatch):
    iterate, spins = Pipeline._iterate, Counter()

    def counted(self):
        iterate(self)
        spins[id(self)] = spins[id(self)] + 1 if self.replay.has_work and not self.holds.topic.queues else 0
        assert spins[id(self)] < 5, "the loop does not rest"

    monkeypatch.setattr(Pipeline, "_iterate", counted)
    assert sum(simulate(seed).events["replay_finished"] for seed in range(5))


def test_toast_values_that_are_read_ahead_are_not_read_again(monkeypatch):
    next_batch, take, taken, used = ToastFetcher._next_batch, ToastPrefetcher.take, [], []
    monkeypatch.setattr("connector.stream.toast.FETCH_ROWS_FIRST", 1)
    monkeypatch.setattr(ToastPrefetcher, "take", lambda self: taken.append(take(self)) or taken[-1])

    def noted(self, *arguments):
        fetched = next_batch(self, *arguments)
        used.append(fetched is taken[-1])
        return fetched

    monkeypatch.setattr(ToastFetcher, "_next_batch", noted)
    assert any(simulate(seed, luck=3) and any(used) for seed in range(SHARE))


@pytest.mark.long
def test_it_catches_a_new_default_that_is_not_backfilled(monkeypatch):
    table = postgres._table

    def without_filled_columns(*arguments):
        real = table(*arguments)
        return replace(real, attributes=tuple(replace(each, filled=False, default=None) for each in real.attributes))

    monkeypatch.setattr(postgres, "_table", without_filled_columns)
    assert_caught("lacks the new default")


def test_it_catches_a_stray_commit_that_is_not_fenced(monkeypatch):
    monkeypatch.setattr(Writer, "_fence_strays", lambda *_: None)
    assert_caught("doubled|is stale")


def test_it_catches_a_keyless_change_that_is_dropped_though_no_backfill_read_it(monkeypatch):
    monkeypatch.setattr(
        WaitingChanges,
        "add",
        lambda self, records, are_inserts, add=WaitingChanges.add: add(self, {}, are_inserts=are_inserts),
    )
    assert_caught("bag: changes at \\d+ are lost")
