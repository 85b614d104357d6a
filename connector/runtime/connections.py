"""Opens the connections of one session or command, starts its threads, and closes them all together.

The simulation has a class with the same methods, whose servers and threads are simulated.
"""

import gc
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

from connector import ports
from connector.config import Settings
from connector.kafka.client import check_properties
from connector.kafka.cluster import Kafka, open_kafka
from connector.kafka.commands import CommandConsumer
from connector.kafka.optional_registry import open_registry
from connector.kafka.reader import Reader
from connector.model.server import ServerIdentity
from connector.model.timing import Clock
from connector.postgres import instance_lock
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect
from connector.postgres.publication import Publication
from connector.postgres.replication import Replication
from connector.postgres.sequences import SequenceReader
from connector.postgres.server import ServerQueries
from connector.postgres.standby import check_dsns
from connector.postgres.standby_tables import StandbyTables
from connector.postgres.stream_source import StreamSource, open_stream
from connector.postgres.table_reader import TableReader
from connector.runtime import memory

log = logging.getLogger(__name__)


class Closable(Protocol):
    def close(self) -> None: ...


class Threaded(Protocol):
    def start(self) -> None: ...


T = TypeVar("T", bound=Closable)


class Postgres(NamedTuple):
    """The replication connection, and a plain one to the primary, which the other three share."""

    source: StreamSource
    server: ServerQueries
    catalog: Catalog
    publication: Publication

    @property
    def stream(self) -> Replication:
        return self.source.stream

    def try_lock(self, name: str, *, has_reserved: bool = False, is_for_a_command: bool = False) -> bool:
        if self.server.is_locked_elsewhere(name, by_any_standby=is_for_a_command):
            return False
        if has_lock := self.stream.try_lock(name, has_reserved=has_reserved):
            self.server.mark_as_running(name)
        return has_lock

    def identify(self) -> ServerIdentity:
        """A standby that has the slot may be behind, so the end of the WAL is the primary's."""
        identity = self.stream.identify()
        self.server.check_timeline()
        return replace(identity, flush_lsn=self.server.wal().flush_lsn) if self.source.standby else identity


class Connections:
    clock: Clock = time

    def __init__(self, settings: Settings) -> None:
        """A setting that a client library refuses is reported here, before any server is asked."""
        check_dsns(settings)
        check_properties(settings)
        self._settings = settings
        self._opened = ExitStack()

    def close(self) -> None:
        self._opened.close()

    def closing(self, part: T) -> T:
        """The part is closed with the connections, before those that were opened earlier."""
        return self._opened.enter_context(closing(part))

    def start(self, part: Threaded) -> None:
        part.start()

    def keep_state(self) -> None:
        """Keeps the garbage collector away from what lasts for a whole session.

        With thousands of tables, each of its full passes would stop the stream for most of a second.
        """
        gc.collect()  # or the start's garbage would last too
        memory.release_free_memory()
        gc.freeze()
        self._opened.callback(gc.unfreeze)

    def registry(self) -> ports.SchemaRegistry:
        return self.closing(open_registry(self._settings))

    def postgres(self) -> Postgres:
        settings = self._settings
        source = open_stream(settings.postgres, self._opened)
        connection = self.closing(connect(settings.postgres, endpoint=source.primary_endpoint))
        server = ServerQueries(connection, source.standby)
        if warning := server.slot_left_behind(settings.slot):
            log.warning("%s", warning)
        return Postgres(source, server, Catalog(connection), Publication(connection, settings))

    def catalog(self, postgres: Postgres) -> Catalog:
        """On a connection of its own, for another thread."""
        return Catalog(self.closing(connect(self._settings.postgres, endpoint=postgres.source.primary_endpoint)))

    @contextmanager
    def apart(self, postgres: Postgres) -> Iterator[tuple[Postgres, Kafka, ports.SchemaRegistry]]:
        """Connections for one piece of work on another thread, which must not use the stream."""
        with closing(Connections(self._settings)) as own:
            connection = own.closing(connect(self._settings.postgres, endpoint=postgres.source.primary_endpoint))
            queries = ServerQueries(connection), Catalog(connection), Publication(connection, self._settings)
            kafka = own.kafka()
            own.closing(kafka.topics)
            yield Postgres(postgres.source, *queries), kafka, own.registry()

    def reserve_lock(self, postgres: Postgres) -> Closable:
        """It outlasts these connections, and the caller must close it."""
        return instance_lock.reserve(self._settings.name, postgres.stream.settings, postgres.stream.endpoint)

    def table_reader(self, postgres: Postgres) -> TableReader:
        """It connects when it is first used, and the thread that uses it must close it."""
        return TableReader(self._settings, postgres.source.primary_endpoint)

    def standby(self, postgres: Postgres) -> StandbyTables:
        """As `table_reader`, for `backfill.dsn`."""
        return StandbyTables(self._settings, postgres.source.primary)

    def sequence_reader(self, postgres: Postgres) -> SequenceReader:
        return self.closing(SequenceReader(self._settings.postgres, postgres.source.primary_endpoint))

    def kafka(self) -> Kafka:
        return self._opened.enter_context(open_kafka(self._settings, must_answer_at_once=False))

    def command_consumer(self, kafka: Kafka) -> ports.CommandConsumer:
        return self.closing(CommandConsumer(kafka.clients, kafka.topics, kafka.reader, kafka.store.names.commands))

    def last_checkpoint(self, kafka: Kafka) -> bytes | None:
        """For the writer's thread, and so with a reader of its own."""
        with closing(Reader(kafka.clients, kafka.topics)) as reader:
            return reader.last(kafka.store.names.checkpoint, to_log_end=True)
