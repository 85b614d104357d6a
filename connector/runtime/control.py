"""Takes the requests of `walferry backfill` and `walferry verify --repair` from the commands topic, and plans jobs.

A request's tombstone commits together with its jobs, so each request is taken exactly once.

Shown by tests/system/backfill/test_keyed.py and tests/system/commands/test_verify.py.
"""

import logging

from connector import ports
from connector.delivery.batcher import Batcher
from connector.delivery.journal import Journal
from connector.errors import Fatal
from connector.state.commands import Command
from connector.state.tables import Job
from connector.tables.captures import Capture, Captures

log = logging.getLogger(__name__)

INTERVAL_S = 0.25


class Control:
    def __init__(
        self, consumer: ports.CommandConsumer, topic: str, captures: Captures, batcher: Batcher, journal: Journal
    ) -> None:
        self._consumer = consumer
        self._topic = topic
        self._captures = captures
        self._batcher = batcher
        self._journal = journal
        self._polled_at = float("-inf")

    def tick(self, now: float) -> None:
        """Call between source transactions."""
        if now - self._polled_at < INTERVAL_S:
            return
        self._polled_at = now
        for key, content in self._consumer.take().items():
            try:
                command = Command.parse(content, self._topic)
            except Fatal as error:
                log.warning("A request is left alone: %s", error.problem)
                continue
            self._carry_out(command)
            self._batcher.add([(self._topic, None, key, 0)])

    def _carry_out(self, command: Command) -> None:
        capture = self._captures.with_id(command.captures[0])
        if not capture or capture.state.absence:
            self._journal.note("backfill_failed", None, "The table is not captured, so it cannot be backfilled")
        elif command.command == "repair":
            self._plan_repair(capture, command)
        else:
            self._captures.plan_jobs(capture, Job(where=command.where, requested=True))

    def _plan_repair(self, capture: Capture, command: Command) -> None:
        self._journal.note("repair", capture.state.table, f"Repairing {capture.state.topic}: {command.finding}")
        if command.keys != ():
            self._captures.plan_jobs(capture, Job(keys=command.keys or (), requested=True))
        if command.sweep:
            self._captures.plan_jobs(capture, Job(sweep=True, requested=True))
