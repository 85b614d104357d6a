"""Decides when a task starts, and on which workers. Only a few backfills run at a time, so that tables finish early.

A task that waits here sees its table's changes all the same, so it needs no later barrier.

Shown by tests/unit/backfill/test_task_queue.py.
"""

from collections import deque
from collections.abc import Sequence

from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.task import BackfillTask

SPARE_BACKFILLS = 3  # more than there are workers, so that small tables get past a few large ones
STARTED_MAX = 100  # of each kind, with those that wait for a lock


class TaskQueue:
    def __init__(self, readers: Sequence[ChunkReader]) -> None:
        self._readers = readers
        self._keyed: deque[BackfillTask] = deque()
        self._keyless: deque[BackfillTask] = deque()
        self._running_keyed: list[BackfillTask] = []
        self._running_keyless: dict[BackfillTask, ChunkReader] = {}
        self._running_others: list[BackfillTask] = []

    @property
    def running(self) -> list[BackfillTask]:
        started = (*self._running_keyed, *self._running_keyless, *self._running_others)
        return [task for task in started if not task.cancelled]

    def add(self, task: BackfillTask) -> None:
        if task.job.sweep or task.job.keys:  # only one sweep is given at a time, and a read of some keys is short
            self._running_others = [*(each for each in self._running_others if not each.cancelled), task]
            _start(task, self._readers[:1])
            return
        waiting = self._keyed if task.capture.state.key else self._keyless
        if task.job.rows:
            waiting.appendleft(task)
        else:
            waiting.append(task)

    def start_next(self) -> None:
        """A task that waits for a lock leaves its place to another."""
        if self._keyed:
            self._start_keyed()
        if self._keyless:
            self._start_keyless()

    def _start_keyed(self) -> None:
        running = self._running_keyed = [task for task in self._running_keyed if not task.cancelled]
        free = len(self._readers) + SPARE_BACKFILLS - sum(not task.waits_for_lock for task in running)
        for _ in range(min(free, STARTED_MAX - len(running))):
            if task := _next(self._keyed):
                running.append(task)
                _start(task, self._readers)

    def _start_keyless(self) -> None:
        running = self._running_keyless = {t: each for t, each in self._running_keyless.items() if not t.cancelled}
        busy = [reader for task, reader in running.items() if not task.waits_for_lock]
        for reader in self._readers:
            if reader not in busy and len(running) < STARTED_MAX and (task := _next(self._keyless)):
                running[task] = reader
                _start(task, [reader])


def _next(waiting: deque[BackfillTask]) -> BackfillTask | None:
    while waiting:
        if not (task := waiting.popleft()).cancelled:
            return task
    return None


def _start(task: BackfillTask, readers: Sequence[ChunkReader]) -> None:
    task.worker_count = len(readers)
    for reader in readers:
        reader.worker.add(task, task.steps(reader))
