"""A thread that reads for backfills and sweeps, and the queue of chunks from it to the pipeline.

A task gives it a generator that does one short step at a time, and yields whether it made progress. So tasks take
turns, and one worker's chunks reach the pipeline in the order of their snapshots. Among workers there is no order.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from connector import ports
from connector.errors import Fatal, Transient
from connector.model.wal import Snapshot

QUEUED_BYTES_MAX = 3 << 20  # of rows as they were read. Their encoded form waits beside them.
REST_S = 0.02

Steps = Generator[bool]


@dataclass(eq=False)
class Cancellable:
    cancelled: bool = False


@dataclass(frozen=True)
class Chunk:
    """Part of a task's output. The pipeline merges it between source transactions, once it has reached `snapshot`."""

    task: Cancellable
    merge: Callable[[], None]
    snapshot: Snapshot | None = None
    size_bytes: int = 0
    low_watermark: Snapshot | None = None  # no later chunk of this worker has an older snapshot


class Worker:
    def __init__(self, readers: Sequence[ports.RowSource], wake_pipeline: Callable[[], None]) -> None:
        """It disconnects `readers` while it has no task."""
        self._readers = readers
        self._wake_pipeline = wake_pipeline
        self._chunks: deque[Chunk] = deque()
        self._tasks: deque[tuple[Cancellable, Steps]] = deque()
        # Each of these two counters is written by one thread only, so they need no lock.
        self._put_bytes = 0
        self._taken_bytes = 0
        self.low_watermark: Snapshot | None = None  # the last that the pipeline has reached in the queue
        self._woken = threading.Event()
        self._closed = False

    def start(self) -> None:
        threading.Thread(target=self._work, name="backfill worker", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def add(self, task: Cancellable, steps: Steps) -> None:
        self._tasks.append((task, steps))
        self._woken.set()

    @property
    def next_chunk(self) -> Chunk | None:
        return self._chunks[0] if self._chunks else None

    def take(self) -> None:
        self._taken_bytes += self._chunks.popleft().size_bytes
        self._woken.set()

    @property
    def has_room(self) -> bool:
        return self._put_bytes - self._taken_bytes < QUEUED_BYTES_MAX

    def put(self, chunk: Chunk) -> None:
        self._put_bytes += chunk.size_bytes
        self._chunks.append(chunk)
        self._wake_pipeline()

    def step(self) -> bool:
        """Gives the tasks their turns, until one makes progress."""
        for _ in range(len(self._tasks)):
            task, steps = self._tasks.popleft()
            try:
                if task.cancelled or self._closed:
                    with suppress(Transient, Fatal):
                        steps.close()
                    continue
                progressed = next(steps)
            except StopIteration:
                continue
            except Exception as error:  # noqa: BLE001 - raised again in the pipeline's thread
                self.put(Chunk(task, partial(_fail, error)))
                continue
            self._tasks.append((task, steps))
            if progressed:
                return True
        return False

    def _work(self) -> None:
        while self._tasks or not self._closed:
            self._woken.clear()
            if self.step():
                continue
            if not self._tasks:
                self._disconnect()
            if not self._closed:
                self._woken.wait(REST_S if self._tasks else None)
        self._disconnect()

    def _disconnect(self) -> None:
        for reader in self._readers:
            reader.close()


def _fail(error: Exception) -> NoReturn:
    raise error
