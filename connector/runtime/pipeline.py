"""One session's loop: receive, encode, commit, confirm. `_iterate` shows the order, and no part calls back into it.

The broker acknowledges a Kafka transaction with its checkpoint, and only then `_confirm_slot` tells PostgreSQL that
checkpoint's LSN. Nothing else moves the slot.

If we die between the two, the slot is behind the checkpoint. The next start asks for the stream from the
checkpoint's LSN, not the slot's, so nothing comes twice. If we die before the acknowledgement, Kafka has
either both records and checkpoint or neither, and the slot still holds the WAL for either case.

While Kafka is slow, reading stops at a bound in bytes, and PostgreSQL keeps the rest in its WAL.

Shown by tests/simulation, tests/system/delivery/test_exactly_once.py and tests/system/runtime/test_outages.py.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from connector import ports
from connector.backfill.scheduler import BackfillScheduler
from connector.delivery.batcher import BATCH_BYTES_MAX, Batcher, Flush
from connector.delivery.position import PositionTracker
from connector.errors import Fatal, Reconnect, Reload, Stopped, Transient
from connector.model.reads import JobProgress
from connector.model.timing import Clock, Interval
from connector.monitoring.health import PipelineStats
from connector.runtime.control import Control
from connector.sequences.publisher import SequencePublisher
from connector.stream.dispatcher import Dispatcher, StopReason
from connector.stream.heartbeat import Heartbeat
from connector.stream.replay import Replay
from connector.stream.transactions import TransactionAssembler
from connector.tables.catalog_poller import CatalogPoller
from connector.tables.catalog_watcher import CatalogWatcher
from connector.tables.dead_letters import BadRowHandler
from connector.tables.encoders import EncoderCache
from connector.tables.holds import Holds
from connector.tables.topic_watcher import TopicWatcher
from connector.takeover.dedup import TakeoverDedup

QUEUED_BYTES_MAX = 2 * BATCH_BYTES_MAX
QUEUED_IN_REPLAY_BYTES_MAX = BATCH_BYTES_MAX  # which leaves memory for what is read from the held topic
COMMIT_INTERVAL_S = 0.1
BACKLOG_SLEEP_S = 0.03  # see postgres/receive_buffer.py
RETRY_S = 0.05  # of a change that waits
OPEN_WHILE_WAITING_S = 2.0
TICK_S = 0.25
SERVER_CHECK_INTERVAL_S = 10.0
LAST_COMMIT_S = 2.0


@dataclass(kw_only=True)
class Pipeline:
    # A row passes through these, in this order:
    stream: ports.Stream
    assembler: TransactionAssembler
    dispatcher: Dispatcher
    batcher: Batcher
    writer: ports.Writer
    # These work between source transactions:
    catalog_poller: CatalogPoller
    catalog_watcher: CatalogWatcher
    encoders: EncoderCache
    dedup: TakeoverDedup
    control: Control
    holds: Holds
    replay: Replay
    backfills: BackfillScheduler
    sequences: SequencePublisher | None
    heartbeat: Heartbeat | None
    show_jobs: Callable[[list[JobProgress]], None]
    # These are only asked:
    tracker: PositionTracker
    bad_rows: BadRowHandler
    topic_watcher: TopicWatcher
    server: ports.Server
    stop: threading.Event
    reload: threading.Event
    clock: Clock

    def __post_init__(self) -> None:
        self._confirmed_lsn = 0
        self._has_ended = False
        self._waits_for: str | None = None
        self._waiting_since = float("-inf")
        self._show_interval = Interval(TICK_S)
        self._server_checked_at = self._iterated_at = self.clock.monotonic()

    def start_jobs(self) -> None:
        """Call before `run`: a backfill must see each streamed change of its table, from the first on."""
        self.control.tick(self.clock.monotonic())
        self.backfills.advance()

    def run(self) -> None:
        """Returns once everything before `--until` is committed and confirmed."""
        try:
            while not (self._has_ended or (self.dispatcher.has_reached_until and self._may_end())):
                self._iterate()
            self.dedup.tick()  # or the report of a takeover would wait for the next start
            self._commit()
            while not self.writer.idle:
                self._confirm_and_check()
                self._wait_for_writer()
            self._confirm_slot()
        except (Stopped, Fatal, Reconnect):
            with suppress(Transient, Fatal):
                self._save_whole_transactions()
            raise
        finally:
            self.show_jobs([])

    def _iterate(self) -> None:
        self._confirm_and_check()
        self._iterated_at = self.clock.monotonic()
        self._waits_for = None
        self.assembler.confirmed(self._confirmed_lsn)
        if self._is_queue_full:
            self._wait_for_writer()
            return

        self.dispatcher.load(self.assembler.receive(), self.clock.time(), self.assembler.peek)
        while not self._has_ended:
            match self.dispatcher.run():
                case StopReason.DONE:
                    break
                case StopReason.BETWEEN_TRANSACTIONS:
                    self._housekeeping()
                case StopReason.BATCH_FULL:
                    self._make_room()
                    self._wait_for_queue()  # TOAST values can make the records of a few messages any size
                case StopReason.WAITING:
                    self._wait_for_change(self.dispatcher.waits_for)
                case StopReason.UNTIL if not self.holds.is_settled:
                    self._wait_for_replay()
                case StopReason.UNTIL if self._may_end():
                    self.dispatcher.end_here()
                    self._has_ended = True
                case StopReason.UNTIL:
                    self.dispatcher.go_past_until()

        self._commit_if_it_is_time()
        if not (self.backfills.has_work or self.replay.has_work):
            self._wait_for_messages()

    def _housekeeping(self) -> None:
        """All work that may only happen between two source transactions."""
        if self.batcher.commit_is_due:
            self._commit()
        self._make_room()  # or in a backlog of large transactions, backfills and replays would never find any
        now = self.clock.monotonic()
        unchanged = self.catalog_watcher.tick(now, self.catalog_poller.take())
        if unchanged is not None:
            self.encoders.clear(kept=unchanged)
        self.dedup.tick()
        if self.control.tick(now):
            self.encoders.forget_held_tables()
        if self.holds.topic.queues or self.replay.has_work:
            self.backfills.update_tasks()  # a table's reads end before its replay begins
            self.replay.advance()
        self.backfills.advance()
        self._make_room()
        self.holds.topic.tick(now)
        if self.sequences:
            self.sequences.tick(now)
        if self.heartbeat:
            self.heartbeat.tick(now)
        if self.batcher.commit_is_due:
            self._commit()
        if self._show_interval.has_passed(now):
            self.show_jobs(self.backfills.progress())

    def _confirm_slot(self) -> None:
        """The one place that moves the slot: to the last checkpoint that the broker has acknowledged."""
        acknowledged_lsn = self.writer.committed_lsn
        if acknowledged_lsn > self._confirmed_lsn:
            if self.server.may_take_us_for_a_standby:  # then this would release commits that no standby has
                self._check_server(0)
            self.stream.confirm(acknowledged_lsn)
            self._confirmed_lsn = acknowledged_lsn

    def _flush(self, flush: Flush) -> None:
        """The one place that hands records to the writer. A checkpoint goes with held counts and sequences."""
        last_records = []
        if flush is not Flush.SEND_AHEAD:
            self.server.check_timeline()
            self._note_lag()
            last_records = self.holds.topic.progress_records(flush) + (self.sequences.poll() if self.sequences else [])
        self.writer.send(self.batcher.take(flush, self.clock.monotonic(), last_records))

    def _note_lag(self) -> None:
        if (delay_s := self.dispatcher.take_delay_s()) is not None:
            self.backfills.throttle.note_lag(self.clock.monotonic(), delay_s + self.writer.delay_s)

    def _commit(self) -> None:
        if self.batcher.can_commit:
            self._flush(Flush.COMMIT)

    def _make_room(self) -> None:
        while flush := self.batcher.flush_for_room():
            self._flush(flush)

    def _commit_if_it_is_time(self) -> None:
        now = self.clock.monotonic()
        is_time = self.assembler.drained or now - self.batcher.checkpointed_at >= COMMIT_INTERVAL_S
        if is_time and self.writer.idle and self.batcher.has_whole_transactions:
            self._commit()
        if flush := self.batcher.flush_for_time(now):
            self._flush(flush)

    def _wait_for_messages(self) -> None:
        if self.assembler.is_trickling and (self.dispatcher.in_backlog or self.assembler.in_block):
            # Reading each message as it comes costs the server and us far more than letting them pile up.
            self.stream.wait(BACKLOG_SLEEP_S, for_messages=False)
        if self.assembler.drained:
            self.stream.wait(TICK_S, for_messages=True)

    def _may_end(self) -> bool:
        """`--until` also waits for backfills, replays, tables that are yet to be published, and locked sequences."""
        has_sequences = not (self.sequences and self.sequences.waits_for_a_lock)
        return self.backfills.is_done and self.catalog_watcher.is_settled and has_sequences and self.holds.is_settled

    def _wait_for_replay(self) -> None:
        """A replay needs nothing from the stream, so that does not go past `--until` for it."""
        self._confirm_and_check()
        self._iterated_at = self.clock.monotonic()
        self._housekeeping()
        self._commit_if_it_is_time()
        self._wait_for_queue()
        if not self.replay.has_work:
            self.stream.wait(RETRY_S, for_messages=False)

    def _wait_for_change(self, waits_for: str) -> None:
        """The change in hand is counted and has no records yet, so no checkpoint may cover it."""
        now = self.clock.monotonic()
        if self._waits_for is None:
            self._waiting_since = now
        self._waits_for = waits_for
        self._confirm_and_check()
        if self.batcher.has_whole_transactions:
            self._commit()
        # The consumers of every topic would wait for as long as the Kafka transaction stays open.
        if self.batcher.has_sent_ahead and now - self._waiting_since >= OPEN_WHILE_WAITING_S:
            self._flush(Flush.CUT_BEFORE_LAST)
        self.stream.wait(RETRY_S, for_messages=False)

    @property
    def _is_queue_full(self) -> bool:
        return self.writer.queued_bytes > (QUEUED_IN_REPLAY_BYTES_MAX if self.replay.has_work else QUEUED_BYTES_MAX)

    def _wait_for_queue(self) -> None:
        while self._is_queue_full:
            self._confirm_and_check()
            self._wait_for_writer()

    def _wait_for_writer(self) -> None:
        self.stream.wait(TICK_S, for_messages=False)
        # A server cannot shut down while it has rows to send that we do not read. Noticing that ends the session.
        self._check_server(1.0)

    def _confirm_and_check(self) -> None:
        """Raises whatever ends the session."""
        self._confirm_slot()
        self.topic_watcher.check()  # before the writer, since it knows why that may be failing
        self.writer.check()
        if self.stop.is_set():
            raise Stopped
        if self.reload.is_set():
            raise Reload
        self._check_server(SERVER_CHECK_INTERVAL_S)

    def _check_server(self, interval_s: float) -> None:
        now = self.clock.monotonic()
        if now - self._server_checked_at >= interval_s:
            self._server_checked_at = now
            self.server.check()

    def _save_whole_transactions(self) -> None:
        deadline = self.clock.monotonic() + LAST_COMMIT_S
        self._commit()
        while not self.writer.idle and self.clock.monotonic() < deadline:
            self.writer.check()
            self.stream.wait(TICK_S, for_messages=False)
        self._confirm_slot()

    def stats(self) -> PipelineStats:
        """For the monitor's thread, which may see these values from slightly different moments."""
        writer, tracker = self.writer, self.tracker
        is_caught_up = writer.idle and not self.batcher.records
        delivered_lsn = tracker.confirm_lsn if is_caught_up else writer.delivered_lsn
        commit_us = None if is_caught_up and self.assembler.drained else self.dispatcher.commit_us
        if waiting := self.backfills.oldest_waiting:
            delivered_lsn = min(delivered_lsn, waiting.commit_lsn)
            commit_us = waiting.ts_us
        return PipelineStats(
            epoch=tracker.epoch,
            delivered_lsn=delivered_lsn,
            commit_us=commit_us,
            kafka_wait_s=writer.waiting_s,
            standstill_s=self.clock.monotonic() - self._iterated_at,
            spooled_bytes=self.assembler.spooled_bytes,
            records=writer.records,
            commits=writer.commits,
            dead_letters=self.bad_rows.dead_letters,
            waits_for=self._waits_for,
        )
