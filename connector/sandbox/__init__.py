"""Private real servers on loopback, for the demo, the tests and the benchmarks."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import TracebackType
from typing import Self

from connector.sandbox import programs
from connector.sandbox.processes import Supervisor
from connector.sandbox.servers import Kafka, Postgres, Registry


class Sandbox:
    """PostgreSQL, Kafka and a schema registry that exist for the length of a `with` block.

    `postgres_version` asks for that major version with pgvector, and not for whatever the machine has.
    `full_speed` lets the JVMs optimise, which costs time at their start.
    """

    def __init__(self, postgres_version: int | None = None, *, full_speed: bool = False) -> None:
        self._postgres_version = postgres_version
        self._full_speed = full_speed

    def __enter__(self) -> Self:
        postgres = programs.postgres(self._postgres_version)
        java, kafka, registry = programs.java(), programs.kafka(), programs.registry()
        with ExitStack() as undo:
            self.supervisor = undo.enter_context(Supervisor())
            self.postgres = Postgres(self.supervisor, postgres)
            self.kafka = Kafka(self.supervisor, java, kafka, full_speed=self._full_speed)
            self.registry = Registry(self.supervisor, java, registry)
            pool = ThreadPoolExecutor()
            undo.callback(pool.shutdown, wait=False)
            for start in [pool.submit(server.start) for server in (self.kafka, self.registry, self.postgres)]:
                start.result()
            self._undo = undo.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._undo.close()
