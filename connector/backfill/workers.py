"""The one thread that reads for all backfills and sweeps, and the queue from it to the pipeline.

A task is a generator that does one short step at a time, and yields whether it got anywhere. So tasks take
turns, and what they read reaches the pipeline in the order of its snapshots.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from connector.errors import Fatal, Transient
from connector.model.wal import Snapshot

QUEUED_BYTES_MAX = 6 << 20
REST_S = 0.02

Steps = Generator[bool]


@dataclass(eq=False)
class Cancellable:
    cancelled: bool = False


@dataclass(frozen=True)
class Chunk:
    """Something for the pipeline to do between two source transactions, once the stream has reached `snapshot`."""

    task: Cancellable
    join: Callable[[], None]
    snapshot: Snapshot | None = None
    size_bytes: int = 0
    low_watermark: Snapshot | None = None  # no later page of a keyed table has an older snapshot


class Worker:
    def __init__(self, wake_pipeline: Callable[[], None]) -> None:
        self._wake_pipeline = wake_pipeline
        self._chunks: deque[Chunk] = deque()
        self._tasks: deque[tuple[Cancellable, Steps]] = deque()
        self._put_bytes = self._taken_bytes = 0  # each has one writer
        self._woken = threading.Event()
        self._closed = False

    def start(self, when_idle: Callable[[], None]) -> None:
        threading.Thread(target=self._work, args=[when_idle], name="reader", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self._woken.set()

    def add(self, task: Cancellable, steps: Steps) -> None:
        self._tasks.append((task, steps))
        self._woken.set()

    @property
    def head(self) -> Chunk | None:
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

    def put_again(self, chunk: Chunk) -> None:
        """For a piece that the pipeline has only begun."""
        self._chunks.appendleft(chunk)

    def step(self) -> bool:
        """Gives tasks their turns until one gets somewhere."""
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

    def _work(self, when_idle: Callable[[], None]) -> None:
        while self._tasks or not self._closed:
            self._woken.clear()
            if self.step():
                continue
            if not self._tasks:
                when_idle()
            if not self._closed:
                self._woken.wait(REST_S if self._tasks else None)
        when_idle()


def _fail(error: Exception) -> NoReturn:
    raise error
