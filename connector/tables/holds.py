"""Holds, pauses and resumes tables: their phases, and what the journal is told.

While a table has a hold, stream/hold_writer.py sends its changes to the held topic, and its jobs wait. stream/replay.py
publishes those changes once it can. Each change of phase commits with the changes around it.

Shown by tests/system/tables/test_holds.py and tests/simulation.
"""

import logging
import shlex
from collections.abc import Iterator
from typing import Any

from connector import ports
from connector.config import Settings
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.errors import Fatal, TableError, TableLocked, TopicRefused, Undeliverable
from connector.model.names import counted
from connector.model.timing import Clock
from connector.state.status import TableProblem
from connector.state.tables import CaptureState, Hold, Job, Phase
from connector.tables.captures import Capture, Captures
from connector.tables.held_topic import HeldQueue, HeldTopic

log = logging.getLogger(__name__)

RETRY_S = 3.0
LOCK_DEADLINE_S = 5.0


def stops_connector(settings: Settings, error: Fatal) -> bool:
    """Whether a fault of one table stops all, instead of holding that table or failing its job."""
    is_bad_row = isinstance(error, Undeliverable) and error.is_of_a_row
    return not settings.holds_tables or (is_bad_row and settings.on_bad_row == "stop")


class Holds:
    def __init__(
        self,
        settings: Settings,
        captures: Captures,
        topic: HeldTopic,
        topics: ports.Topics,
        journal: Journal,
        tracker: PositionTracker,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._captures = captures
        self.topic = topic
        self._topics = topics
        self._journal = journal
        self._tracker = tracker
        self._clock = clock
        # These go by a hold's id.
        self.causes: dict[str, Fatal] = {}  # as this session has met them
        self.retry_at: dict[str, float] = {}
        self._locked_since: dict[str, tuple[object, float]] = {}  # by capture id: the change that waits, and since when

    def tables(self) -> list[tuple[Capture, HeldQueue]]:
        """Those that have a hold. Safe to call from any thread."""
        if not (queues := self.topic.queues):
            return []
        holds = ((capture, capture.state.hold) for capture in self._captures.active.values())
        return [(capture, queue) for capture, hold in holds if hold and (queue := queues.get(hold.id))]

    def queue(self, capture: Capture) -> HeldQueue:
        assert capture.state.hold
        return self.topic.queues[capture.state.hold.id]

    @property
    def is_settled(self) -> bool:
        """Whether each hold that is left is a pause, or has a cause that this session has met."""
        for capture, queue in self.tables():
            cause = self.causes.get(queue.id)
            has_cause = capture.fault or isinstance(cause, TopicRefused) or (cause and queue.changes)
            if not (has_cause or capture.state.phase == "paused"):
                return False
        return True

    def due(self) -> Iterator[tuple[Capture, HeldQueue]]:
        """The tables whose replay is to be tried, or to go on."""
        now = self._clock.monotonic()
        for capture, queue in self.tables():
            if (
                not queue.is_open
                or capture.state.phase == "paused"
                or capture.fault
                or now < self.retry_at.get(queue.id, now)
            ):
                continue
            cause = self.causes.get(queue.id)
            try:
                # A write that Kafka refuses ends the session, so Kafka is asked first. A start knows no causes yet.
                if isinstance(cause, TopicRefused) or (cause is None and capture.state.phase == "held"):
                    self._topics.check(capture.wanted_topics)
            except Fatal as error:
                if not isinstance(refusal := error.each[0], TopicRefused):
                    raise
                self.hold(capture, refusal)
            else:
                yield capture, queue

    def undelivered(self) -> Iterator[Fatal]:
        """What keeps changes from their topics, for the end of `--until`."""
        for capture, queue in self.tables():
            table = capture.state.table
            if capture.state.phase == "held":
                yield self.causes[queue.id]
            elif queue.changes or capture.state.jobs:  # a TRUNCATE leaves only a sweep
                waiting = f"{counted(queue.changes, 'change')} held" if queue.changes else "a backfill or a sweep to do"
                problem = f"{table} is paused, with {waiting}."
                yield Fatal(problem, f"walferry resume {shlex.quote(str(table))}")

    @property
    def problems(self) -> Iterator[TableProblem]:
        for capture, _ in self.tables():
            state = capture.state
            if state.phase == "held":
                yield TableProblem(table=str(state.table), kind="held", message=self._in_words(state))
            elif state.phase == "paused":
                message = f"{state.table} is paused, and its changes wait in {self.topic.name}"
                yield TableProblem(table=str(state.table), kind="paused", message=message)

    def hold(self, capture: Capture, error: Fatal, *, retry_in_s: float = RETRY_S) -> None:
        """Raises the error instead, if the config says that it stops the connector."""
        if stops_connector(self._settings, error):
            raise error
        if capture.state.phase == "paused":
            return
        is_news = (capture.state.phase, capture.state.reason) != ("held", str(error))
        self._enter(capture, "held", reason=str(error))
        hold_id = self.queue(capture).id
        if is_news:
            self._journal.note("table_held", capture.state.table, self._in_words(capture.state))
        elif hold_id not in self.causes:
            log.error("%s", self._in_words(capture.state))
        self.causes[hold_id] = error
        self.retry_at[hold_id] = self._clock.monotonic() + retry_in_s

    def hold_if_locked_for_long(self, capture: Capture, lock: TableLocked, change: object) -> bool:
        """`change` tells the change that waits from any other."""
        now = self._clock.monotonic()
        state = capture.state
        if self._locked_since.get(state.id, (None,))[0] != change:
            self._locked_since[state.id] = change, now
        is_late = state.phase == "held" or now - self._locked_since[state.id][1] >= LOCK_DEADLINE_S
        if not (is_late and self._settings.holds_tables):
            return False
        problem = f"To complete a row of {state.table}, Walferry waits for {lock}."
        self.hold(capture, TableError(problem, "end that process, or wait for it."), retry_in_s=1.0)
        return True

    def pause(self, capture: Capture) -> None:
        if capture.state.phase != "paused":
            self._enter(capture, "paused")
            self.causes.pop(self.queue(capture).id, None)
            self._journal.note("table_paused", capture.state.table, f"{capture.state.table} is paused")

    def resume(self, capture: Capture) -> None:
        """A held table's cause is tried again at once."""
        if capture.state.hold:
            self.retry_at.pop(capture.state.hold.id, None)
        if capture.fault:
            self._captures.to_rediscover.add(capture.state.destination)
        if capture.state.phase == "paused":
            self.begin_replay(capture)
            if capture.fault:
                self.hold(capture, capture.fault)

    def begin_replay(self, capture: Capture) -> None:
        queue = self.queue(capture)
        self.causes.pop(queue.id, None)
        self._enter(capture, "replaying")
        message = f"{capture.state.table} goes on, with {counted(queue.changes, 'held change')} to replay"
        self._journal.note("replay_started", capture.state.table, message)

    def end(self, capture: Capture) -> None:
        """Call when no change is left to replay."""
        if capture.state.phase != "replaying":
            self.begin_replay(capture)
        absence = capture.state.absence
        phase: Phase = "streaming" if not absence else "suspended" if capture.table else "dropped"
        self._forget(self.queue(capture).id)
        self._captures.update(capture, phase=phase, reason=absence, hold=None)
        self._captures.reschedule(capture)
        if absence:  # it may have been kept only for its held changes
            self._captures.to_rediscover.add(capture.state.destination)
        self._journal.note("replay_finished", capture.state.table, f"{capture.state.table} has rejoined the stream")

    def discard(self, capture: Capture, *, backfill: bool = True) -> None:
        """Gives up the changes that are held so far, for a backfill and a sweep. The hold itself goes on."""
        state = capture.state
        assert state.hold
        backfill = backfill and not state.is_outbox
        hold = self._new_hold(state).model_copy(update={"since_ms": state.hold.since_ms, "absence": state.absence})
        count = self._forget(state.hold.id)
        self._note_discarded(state, count, "on request")
        # Later deletes of a table without a key may be of rows that the topic lacks, so they wait for the backfill.
        lacks_rows = count and backfill and not state.key
        self._captures.update(capture, hold=hold, is_whole=state.is_whole and not lacks_rows)
        if capture.fault:
            self.hold(capture, capture.fault)
        if backfill:
            self._captures.plan_jobs(capture, Job(requested=True))
        if backfill and state.key:
            self._captures.plan_jobs(capture, Job(sweep=True, requested=True))

    def hand_over(self, earlier: CaptureState, capture: Capture) -> None:
        """The table has a new topic, which gets the changes that were held for the old one."""
        assert earlier.hold
        if capture.state.hold:  # this discovery has opened it, so it is empty
            self._forget(capture.state.hold.id)
        phase = "paused" if earlier.phase == "paused" else "held"
        hold = earlier.hold.model_copy(update={"absence": None})
        self._captures.update(capture, phase=phase, reason=earlier.reason, hold=hold)
        self._captures.remove(earlier)
        if capture.fault:
            self.hold(capture, capture.fault)

    def drop(self, state: CaptureState) -> None:
        """For a table that has left the config."""
        if state.hold:
            self._note_discarded(state, self._forget(state.hold.id), "since it has left the config")

    def successor_id(self, queue: HeldQueue) -> str:
        return self._new_id(queue.id.partition("/")[0])

    def replace_id(self, queue: HeldQueue, hold_id: str, offset: int) -> None:
        """The hold goes on with the copies of its changes, which begin at this offset."""
        capture = next(capture for capture, its_queue in self.tables() if its_queue is queue)
        assert capture.state.hold
        self.topic.moved(queue, hold_id, offset)
        self._captures.update(capture, hold=capture.state.hold.model_copy(update={"id": hold_id}))
        self.retry_at[hold_id] = self.retry_at.pop(queue.id, 0.0)
        if cause := self.causes.pop(queue.id, None):
            self.causes[hold_id] = cause

    def _enter(self, capture: Capture, phase: Phase, reason: str | None = None) -> None:
        changes: dict[str, Any] = {"phase": phase, "reason": reason}
        if not capture.state.hold:
            changes["hold"] = self._new_hold(capture.state)
            self._captures.reschedule(capture)
        self._captures.update(capture, **changes)

    def _new_hold(self, state: CaptureState) -> Hold:
        hold_id = self._new_id(state.id)
        self.topic.open(hold_id)
        now_ms = int(self._clock.time() * 1000)
        return Hold(id=hold_id, since_ms=now_ms, lsn=self._tracker.confirm_lsn, absence=state.absence)

    def _new_id(self, capture_id: str) -> str:
        return f"{capture_id}/{self._tracker.epoch}/{self._tracker.next_serial()}"

    def _forget(self, hold_id: str) -> int:
        self.causes.pop(hold_id, None)
        self.retry_at.pop(hold_id, None)
        return self.topic.close(hold_id)

    def _note_discarded(self, state: CaptureState, count: int, why: str) -> None:
        if count:
            message = f"{counted(count, 'held change')} of {state.table} will not be published, {why}"
            self._journal.note("held_discarded", state.table, message)

    def _in_words(self, state: CaptureState) -> str:
        return f"{state.table} is held, and its changes wait in {self.topic.name}. {state.reason}"
