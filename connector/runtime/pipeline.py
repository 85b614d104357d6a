"""One session's loop: receive, encode, commit, confirm.

The order is always the same: the broker acknowledges a Kafka transaction with its checkpoint, and only
then `_confirm` tells PostgreSQL that checkpoint's LSN. Nothing else moves the slot.

If we die between the two, the slot is behind the checkpoint. The next start asks for the stream from the
checkpoint's LSN, not the slot's, so nothing comes twice. If we die before the acknowledgement, Kafka has
either both records and checkpoint or neither, and the slot still holds the WAL for either case.

While Kafka is slow, reading stops at a bound in bytes, and PostgreSQL keeps the rest in its WAL.

Shown by tests/system/delivery/test_exactly_once.py and tests/system/runtime/test_outages.py.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from connector import ports
from connector.backfill.task import Site
from connector.delivery.batcher import BATCH_BYTES_MAX
from connector.errors import Fatal, Reconnect, Stopped, Transient
from connector.monitoring.health import PipelineStats
from connector.stream.dispatcher import Dispatcher
from connector.stream.transactions import TransactionAssembler

QUEUED_BYTES_MAX = 4 * BATCH_BYTES_MAX
COMMIT_INTERVAL_S = 0.1
NAP_S = 0.01
PAUSE_S = 0.05
TICK_S = 0.25
SERVER_CHECK_INTERVAL_S = 10.0
LAST_COMMIT_S = 2.0
OPEN_WHILE_PAUSED_S = 2.0


class Pipeline:
    def __init__(
        self,
        stream: ports.Stream,
        assembler: TransactionAssembler,
        server: ports.Server,
        site: Site,
        dispatcher: Dispatcher,
        chores: Sequence[Callable[[float], None]],
        *,
        may_end: Callable[[], bool],
        has_work: Callable[[], bool],
        stopping: Callable[[], bool],
        check_topics: Callable[[], None],
    ) -> None:
        """`chores` are done between source transactions. `has_work` says that one of them should not wait."""
        self._stream = stream
        self._assembler = assembler
        self._server = server
        self._writer, self._batcher, self._tracker, self._clock = site.writer, site.batcher, site.tracker, site.clock
        self._dispatcher = dispatcher
        self._chores = chores
        self._may_end = may_end
        self._has_work = has_work
        self._stopping = stopping
        self._check_topics = check_topics
        self._waits_for: str | None = None
        self._paused_at = float("-inf")
        self._confirmed_lsn = 0
        self._server_checked_at = self._turned_at = site.clock.monotonic()

    def run(self) -> None:
        """Returns once everything before `--until` is committed and confirmed."""
        try:
            while not self._dispatcher.arrived(self):
                self._turn()
            self._batcher.commit(self._clock.monotonic())
            while not self._writer.idle:
                self._attend()
                self._wait_for_writer()
            self._confirm()
        except (Stopped, Fatal, Reconnect):
            with suppress(Transient, Fatal):
                self._save_what_is_whole()
            raise

    def between_transactions(self) -> None:
        now = self._clock.monotonic()
        for chore in self._chores:
            chore(now)

    def pause(self, waits_for: str) -> None:
        """While one change cannot be completed. It is counted already, so no checkpoint may cover it."""
        now = self._clock.monotonic()
        if self._waits_for is None:
            self._paused_at = now
        self._waits_for = waits_for
        self._attend()
        if self._batcher.has_whole_transactions:
            self._batcher.commit(now)
        if now - self._paused_at >= OPEN_WHILE_PAUSED_S:
            self._batcher.end_open_transaction(now)
        self._stream.wait(PAUSE_S, for_messages=False)

    def wait_for_room(self) -> None:
        while self._writer.queued_bytes > QUEUED_BYTES_MAX:
            self._attend()
            self._wait_for_writer()

    def may_end(self) -> bool:
        return self._may_end()

    def stats(self) -> PipelineStats:
        """For another thread, which may see these values from slightly different moments."""
        writer, tracker = self._writer, self._tracker
        caught_up = writer.idle and not self._batcher.records
        delivered_lsn = tracker.confirm_lsn if caught_up else writer.delivered_lsn
        commit_us = None if caught_up and self._assembler.drained else self._dispatcher.commit_us
        if withheld := self._dispatcher.withheld_since:
            delivered_lsn, commit_us = min(delivered_lsn, withheld.commit_lsn), withheld.ts_us
        return PipelineStats(
            epoch=tracker.epoch,
            delivered_lsn=delivered_lsn,
            commit_us=commit_us,
            kafka_wait_s=writer.waiting_s,
            standstill_s=self._clock.monotonic() - self._turned_at,
            spooled_bytes=self._assembler.spooled_bytes,
            records=writer.records,
            commits=writer.commits,
            waits_for=self._waits_for,
        )

    def _turn(self) -> None:
        self._attend()
        assembler, self._turned_at = self._assembler, self._clock.monotonic()
        self._waits_for = None
        assembler.confirmed(self._confirmed_lsn)
        if self._writer.queued_bytes > QUEUED_BYTES_MAX:
            self._wait_for_writer()
            return
        messages = assembler.receive()
        if assembler.drained and (self._dispatcher.in_backlog or assembler.in_block):
            # Waking for each message costs the server and us more than letting some pile up.
            self._stream.wait(NAP_S, for_messages=False)
            messages = assembler.receive()
        self._dispatcher.dispatch(messages, self)

        now = self._clock.monotonic()
        due = assembler.drained or now - self._batcher.checkpointed_at >= COMMIT_INTERVAL_S
        if due and self._writer.idle and self._batcher.has_whole_transactions:
            self._batcher.commit(now)
        self._batcher.tick(now)
        if assembler.drained and not self._has_work():
            self._stream.wait(TICK_S, for_messages=True)

    def _attend(self) -> None:
        self._confirm()
        self._check_topics()  # first, since it knows why the writer may be failing
        self._writer.check()
        if self._stopping():
            raise Stopped
        self._check_server(SERVER_CHECK_INTERVAL_S)

    def _confirm(self) -> None:
        if (acknowledged := self._writer.committed_lsn) > self._confirmed_lsn:
            self._stream.confirm(acknowledged)
            self._confirmed_lsn = acknowledged

    def _wait_for_writer(self) -> None:
        self._stream.wait(TICK_S, for_messages=False)
        # A server cannot shut down while it has rows to send that we do not read. Noticing that ends the session.
        self._check_server(1.0)

    def _check_server(self, interval_s: float) -> None:
        if (now := self._clock.monotonic()) - self._server_checked_at >= interval_s:
            self._server_checked_at = now
            self._server.check()

    def _save_what_is_whole(self) -> None:
        now = self._clock.monotonic()
        self._batcher.commit(now)
        while not self._writer.idle and self._clock.monotonic() < now + LAST_COMMIT_S:
            self._writer.check()
            self._stream.wait(TICK_S, for_messages=False)
        self._confirm()
