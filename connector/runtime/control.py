"""Takes the requests of `backfill`, `pause` and the other commands from the commands topic, and carries them out.

A request's tombstone commits together with its outcome and with the answer in the journal, so each is taken exactly
once.

Shown by tests/system/commands/test_requests.py and tests/system/backfill/test_keyed.py.
"""

import logging
from collections.abc import Callable

from connector import ports
from connector.config import Settings
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.errors import Fatal
from connector.model.names import counted
from connector.model.timing import Interval
from connector.state.commands import Command
from connector.state.tables import Job
from connector.tables.captures import Capture, Captures
from connector.tables.holds import Holds

log = logging.getLogger(__name__)

INTERVAL_S = 0.25
NAMED_MAX = 20

Refusal = str | None  # why a request is not carried out for a table


class Control:
    def __init__(
        self,
        settings: Settings,
        consumer: ports.CommandConsumer,
        topic: str,
        captures: Captures,
        holds: Holds,
        batcher: Batcher,
        journal: Journal,
    ) -> None:
        self._settings = settings
        self._consumer = consumer
        self._topic = topic
        self._captures = captures
        self._holds = holds
        self._batcher = batcher
        self._journal = journal
        self._interval = Interval(INTERVAL_S)
        self._handlers: dict[str, Callable[[Capture, Command], Refusal]] = {
            "backfill": self._backfill,
            "repair": self._repair,
            "cancel": self._cancel,
            "pause": self._pause,
            "resume": self._resume,
            "discard": self._discard,
            "erase": self._erase,
            "trim_held": self._trim_held,
            "erased": self._erased,
        }

    def tick(self, now: float) -> bool:
        """Call between source transactions. Returns whether there was a request, which may have paused a table."""
        if not self._interval.has_passed(now):
            return False
        requests = self._consumer.take()
        for key, content in requests.items():
            try:
                command = Command.parse(content, self._topic)
            except Fatal as error:
                log.warning("A request is ignored: %s", error.problem)
                continue
            self._carry_out(command, key.decode(errors="replace"))
            self._batcher.add([(self._topic, None, key, 0)])
        return bool(requests)

    def _carry_out(self, command: Command, request: str) -> None:
        accepted = []
        refusals = []
        by_topic = [self._captures.active.get(command.topic)] if command.topic else []
        for capture in (*map(self._captures.with_id, command.captures), *by_topic):
            if not capture:
                refusals.append("a table is no longer captured")
                continue
            remark = _resume_remark(capture) if command.command == "resume" else ""
            if refusal := self._handlers[command.command](capture, command):
                refusals.append(f"{capture.state.table} {refusal}")
            else:
                accepted.append(f"{capture.state.table}{remark}")
        if accepted:
            message = f"The request `{command.command}` is accepted for {_listed(accepted, ', ')}"
            self._journal.note("request_accepted", None, message, request)
        if refusals:
            message = f"The request `{command.command}` is refused: {_listed(refusals, '; ')}"
            self._journal.note("request_refused", None, message, request)

    def _backfill(self, capture: Capture, command: Command) -> Refusal:
        if capture.state.absence:
            return "is dropped or suspended"
        self._captures.plan_jobs(capture, Job(where=command.where, requested=True), for_logs_too=True)
        return None

    def _repair(self, capture: Capture, command: Command) -> Refusal:
        if capture.state.absence:
            return "is dropped or suspended"
        self._journal.note("repair", capture.state.table, f"Repairing {capture.state.topic}: {command.finding}")
        if command.keys != ():
            self._captures.plan_jobs(capture, Job(keys=command.keys or (), requested=True))
        if command.sweep:
            self._captures.plan_jobs(capture, Job(sweep=True, requested=True))
        return None

    def _cancel(self, capture: Capture, _: Command) -> Refusal:
        state = capture.state
        backfills = [job for job in state.jobs if not job.sweep]
        if state.log_reason and state.lacks_rows and not backfills:
            self._captures.update(capture, lacks_rows=None)
            return None
        if not backfills:
            return "has no backfill to cancel"
        if state.written and not (state.key or state.is_whole or state.log_reason):
            return "has no key, and its backfill has begun, so its consumers need the rest of its rows"
        for job in backfills:
            self._captures.end_job(capture, job)
        self._journal.note("backfill_cancelled", state.table, f"The backfill of {state.table} is cancelled")
        if any(job.where is None for job in backfills):
            self._captures.say_backfill_is_needed(capture, "its backfill was cancelled")
        return None

    def _pause(self, capture: Capture, _: Command) -> Refusal:
        if self._settings.transaction_events and not self._settings.holds_tables:
            return "cannot be paused under `transaction_events`, unless `on_table_error` is `hold`"
        self._holds.pause(capture)
        return None

    def _resume(self, capture: Capture, _: Command) -> Refusal:
        self._holds.resume(capture)
        return None

    def _discard(self, capture: Capture, _: Command) -> Refusal:
        if not capture.state.hold:
            return "has no held changes"
        self._holds.discard(capture)
        return None

    def _erase(self, capture: Capture, command: Command) -> Refusal:
        """The records that the command will delete must not count as a purge, and all rows must come after them."""
        state = capture.state
        if state.hold or state.absence:
            return f"is {state.phase}, so it cannot be backfilled now"
        if state.is_outbox:
            return "is an outbox"
        starts = max(state.starts, command.starts)
        self._captures.update(capture, starts=starts, config_before_erasure=command.topic_config)
        self._captures.plan_jobs(capture, Job(requested=True), for_logs_too=True)
        for other in self._captures.active.values():  # tables that were dropped from a shared topic
            if other.state.topic == state.topic and other.state.absence:
                self._captures.update(other, starts=starts)
        return None

    def _trim_held(self, _: Capture, command: Command) -> Refusal:
        self._holds.topic.vacate(command.starts)
        return None

    def _erased(self, capture: Capture, command: Command) -> Refusal:
        state = capture.state
        left = tuple(name for name in state.hidden_values if name not in command.columns)
        self._captures.update(capture, hidden_values=left, config_before_erasure=None, live_offsets={}, lost_schemas={})
        self._journal.note("hidden_values_erased", state.table, f"The earlier events in {state.topic} are deleted")
        return None


def _resume_remark(capture: Capture) -> str:
    if capture.state.phase == "held":
        return " (it stays held until its cause is gone, which is checked now)"
    return "" if capture.state.phase == "paused" else " (it was not paused)"


def _listed(items: list[str], separator: str) -> str:
    unnamed = len(items) - NAMED_MAX
    return separator.join(items[:NAMED_MAX]) + (f", and {counted(unnamed, 'more table')}" if unnamed > 0 else "")
