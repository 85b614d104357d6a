"""The connections to the three servers that a session or `recover` works with, and the state read through them."""

import time
from contextlib import ExitStack, closing

from connector import ports
from connector.backfill.workers import Worker
from connector.config import Settings
from connector.errors import Fatal
from connector.kafka import state_store
from connector.kafka.client import Clients, check_properties
from connector.kafka.commands import CommandConsumer
from connector.kafka.reader import Reader
from connector.kafka.schema_registry import SchemaRegistry
from connector.kafka.status import recent_statuses
from connector.kafka.topics import Topics
from connector.kafka.writer import Writer
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect, parse_dsn
from connector.postgres.publication import Publication
from connector.postgres.replication import Replication
from connector.postgres.server import ServerQueries
from connector.postgres.table_reader import TableReader
from connector.state.checkpoint import Checkpoint
from connector.state.status import Status
from connector.state.tables import TopicState
from connector.state.topics import InternalTopics, internal_topics
from connector.tables.discovery import Discoverer
from connector.tables.provisioning import Provisioner
from connector.tables.topic_watcher import TopicWatcher

POLL_S = 0.1
LOCK_WAIT_S = 2.0  # for the server to notice that a connector has just gone


class Links:
    """PostgreSQL is connected at once, and Kafka in two later steps. `opened` closes them all."""

    clock: ports.Clock = time

    def __init__(self, settings: Settings, opened: ExitStack) -> None:
        parse_dsn(settings.postgres)
        check_properties(settings)
        self.settings = settings
        self.own = InternalTopics.under(settings.topic_prefix)
        self.opened = opened
        self.registry = opened.enter_context(closing(SchemaRegistry(settings.schema_registry)))
        self.stream = opened.enter_context(closing(Replication(settings.postgres)))
        self.endpoint = self.stream.connection.endpoint
        connection = opened.enter_context(closing(connect(settings.postgres, endpoint=self.endpoint)))
        self.facts = ServerQueries(connection)
        self.catalog = Catalog(connection)
        self.publication = Publication(connection, settings)

    def open_kafka(self) -> None:
        self.clients = Clients(self.settings)
        self.topics = Topics(self.clients)
        self.topics.say_if_unreachable()
        self.reader = self.opened.enter_context(closing(Reader(self.clients, self.topics)))

    def fence(self) -> None:
        existing, prefix = self.topics.partition_counts(), f"{self.settings.topic_prefix}."
        ours = {state.topic for state in self.states(to_log_end=False)}
        ours |= {entry.topic for entry in self.settings.tables if entry.topic}
        if self.own.checkpoint not in existing:
            self.topics.check_transaction_log(existing)
        limit = self.topics.smallest_batch_limit([name for name in existing if name in ours or name.startswith(prefix)])
        writer = Writer(self.clients, limit, self.stream.wake, self._stored_checkpoint, self.clock)
        self.writer = self.opened.enter_context(closing(writer))
        writer.fence()
        self.start_writer()

    def start_writer(self) -> None:
        self.writer.start()

    def start_worker(self, worker: Worker) -> None:
        worker.start()

    def start_topic_watch(self, watch: TopicWatcher) -> None:
        watch.start()

    def inbox(self) -> ports.CommandConsumer:
        return self.opened.enter_context(
            closing(CommandConsumer(self.clients, self.topics, self.reader, self.own.commands))
        )

    def _stored_checkpoint(self) -> bytes | None:
        """For the writer's thread, and so with a reader of its own."""
        with closing(Reader(self.clients, self.topics)) as reader:
            return reader.last(self.own.checkpoint, to_log_end=True)

    def checkpoint(self, *, to_log_end: bool) -> Checkpoint | None:
        return state_store.checkpoint(self.topics, self.reader, self.own, to_log_end=to_log_end)

    def states(self, *, to_log_end: bool) -> list[TopicState]:
        return state_store.states(self.topics, self.reader, self.own, to_log_end=to_log_end)

    def statuses(self) -> list[Status]:
        return (
            recent_statuses(self.reader, self.own.status) if self.own.status in self.topics.partition_counts() else []
        )

    def lock_or_refuse(self) -> None:
        """For commands that must not work beside a connector."""
        deadline = time.monotonic() + LOCK_WAIT_S
        while not self.stream.try_lock(self.settings.name):
            if time.monotonic() > deadline:
                raise Fatal(f"The connector {self.settings.name} is running.", "stop each instance first.")
            time.sleep(POLL_S)

    def check_nobody_runs_elsewhere(self) -> None:
        """Our lock says nothing of a connector that reads another server."""
        for status in self.statuses():
            if status.state in ("streaming", "idle", "stuck") and not status.is_silent(time.time()):
                raise Fatal(
                    f"The connector {status.name} is running on {status.instance}, against another server.",
                    "stop each instance first. One that was killed counts as running for 20 s.",
                )

    def ensure_own_topics(self) -> None:
        self.topics.ensure(internal_topics(self.settings))

    def discoverer(self) -> Discoverer:
        return Discoverer(
            self.settings, self.facts, self.catalog, self.publication, self.topics, self.reader, self.registry
        )

    def provisioner(self) -> Provisioner:
        return Provisioner(self.settings, self.publication, self.topics, self.registry)

    def another_registry(self) -> SchemaRegistry:
        return self.opened.enter_context(closing(SchemaRegistry(self.settings.schema_registry)))

    def rows(self) -> TableReader:
        return TableReader(self.settings, self.endpoint)

    def present_lsn(self) -> int:
        lsn = self.facts.present_lsn()
        self.facts.hasten_flush(lsn)
        return lsn

    def await_writer(self) -> None:
        while not self.writer.idle:
            self.writer.check()
            self.stream.wait(POLL_S, for_messages=False)
