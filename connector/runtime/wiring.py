"""Puts the parts together, and gives each what it uses. It decides nothing, and no part is given the wiring itself."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from connector import ports
from connector.backfill.chunk_merger import ChunkMerger
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.failures import JobFailures
from connector.backfill.scheduler import BackfillScheduler
from connector.backfill.standby_reader import StandbyReader
from connector.backfill.task_factory import TaskFactory
from connector.backfill.throttle import Throttle
from connector.backfill.window import DedupWindow
from connector.backfill.workers import Worker
from connector.config import Settings
from connector.delivery import resume
from connector.delivery.batcher import Batcher, Flush
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.events import metadata
from connector.events.formats import format_of
from connector.kafka.cluster import Kafka
from connector.kafka.writer import Writer
from connector.model.names import TableName
from connector.model.reads import JobProgress
from connector.model.records import Record
from connector.model.server import ServerIdentity
from connector.model.wal import Lsn
from connector.runtime.connections import Connections, Postgres
from connector.runtime.control import Control
from connector.runtime.pipeline import Pipeline
from connector.sequences.high_water import Published
from connector.sequences.publisher import SequencePublisher
from connector.sequences.selection import SequenceSelection
from connector.state.checkpoint import Checkpoint
from connector.state.snapshots import LatestValues
from connector.state.stored_tables import StoredTables
from connector.state.tables import CaptureState, Job
from connector.state.topics import heartbeat_topic, internal_topics, own_topics
from connector.stream.changes import ChangeHandler
from connector.stream.dispatcher import Dispatcher
from connector.stream.fast_path import FastPath
from connector.stream.heartbeat import Heartbeat
from connector.stream.hold_mover import HoldMover
from connector.stream.hold_writer import HoldWriter
from connector.stream.logical_messages import LogicalMessages
from connector.stream.replay import Replay
from connector.stream.spool import SpoolQuota
from connector.stream.toast import ToastFetcher
from connector.stream.toast_prefetcher import ToastPrefetcher
from connector.stream.transaction_events import TransactionEvents
from connector.stream.transactions import NonStreamingRetry, TransactionAssembler
from connector.tables.background_discovery import Finished
from connector.tables.captures import Captures
from connector.tables.catalog_poller import CatalogPoller
from connector.tables.catalog_watcher import CatalogWatcher
from connector.tables.counts import TableCounts
from connector.tables.dead_letters import BadRowHandler
from connector.tables.discovered import Discovery, Purpose
from connector.tables.discovery import Discoverer
from connector.tables.encoder_factory import EncoderFactory
from connector.tables.encoders import EncoderCache
from connector.tables.held_topic import HeldTopic
from connector.tables.holds import Holds
from connector.tables.outbox_topics import OutboxTopics
from connector.tables.provisioning import Provisioner
from connector.tables.schemas import MetadataSchemas
from connector.tables.selection import match_tables
from connector.tables.topic_watcher import TopicWatcher
from connector.takeover.dedup import TakeoverDedup

WRITER_POLL_S = 0.1


def discoverer(settings: Settings, postgres: Postgres, kafka: Kafka, registry: ports.SchemaRegistry) -> Discoverer:
    return Discoverer(
        settings, postgres.server, postgres.catalog, postgres.publication, kafka.topics, kafka.reader, registry
    )


def keyed_source(
    settings: Settings, connections: Connections, postgres: Postgres, primary: ports.TableReader
) -> ports.OrderedSource:
    """Where tables with a key are read. Closing it closes `primary` too."""
    return StandbyReader(primary, connections.standby(postgres)) if settings.backfill.dsn else primary


def fenced_writer(
    settings: Settings, connections: Connections, postgres: Postgres, kafka: Kafka, small_topics: Collection[str] = ()
) -> Writer:
    """From here on, Kafka refuses every earlier instance, and has settled its last transaction."""
    existing = kafka.topics.partition_counts()
    states = kafka.store.states(to_log_end=False)
    ours = {*own_topics(settings), *small_topics, *(topic for state in states.values() for topic in state.topics)}
    if settings.topic_routes or any(entry.topic for entry in settings.tables):
        ours |= {match.topic for match in match_tables(settings, postgres.catalog.listing(), states.values())}
    if kafka.store.names.checkpoint not in existing:
        kafka.topics.check_transaction_log(existing)
    prefix = f"{settings.topic_prefix}."
    limit = kafka.topics.smallest_batch_limit([name for name in existing if name in ours or name.startswith(prefix)])
    last_checkpoint = partial(connections.last_checkpoint, kafka)
    writer = connections.closing(Writer(kafka.clients, limit, postgres.stream.wake, last_checkpoint, connections.clock))
    writer.fence()
    connections.start(writer)
    return writer


class Wiring:
    """The parts that go on from one checkpoint. `recover` needs only those that are made at once."""

    def __init__(
        self,
        settings: Settings,
        connections: Connections,
        postgres: Postgres,
        kafka: Kafka,
        registry: ports.SchemaRegistry,
        writer: Writer,
        provisioner: Provisioner,
        checkpoint: Checkpoint,
        stored: StoredTables,
        counts: dict[str, TableCounts] | None = None,
        metadata_schemas: MetadataSchemas | None = None,
    ) -> None:
        self._metadata_schemas = metadata_schemas or MetadataSchemas()
        self._settings = settings
        self._connections = connections
        self._postgres = postgres
        self._kafka = kafka
        self._registry = registry
        self._writer = writer
        self._clock = connections.clock
        self._topic_names = kafka.store.names
        self._format = format_of(settings)
        self._database = checkpoint.database
        self.tracker = PositionTracker(checkpoint)
        self.batcher = Batcher(
            self.tracker,
            self._topic_names,
            records_max=settings.kafka.max_transaction_records,
            open_s_max=self._writer.timeout_s / 4,
        )
        if stored.latest:
            self.batcher.compacted[self._topic_names.tables] = stored.latest
        self.journal = Journal(self.batcher, self.tracker, self._topic_names, self._clock)
        self.captures = Captures(
            stored,
            self.batcher,
            self.tracker,
            self._topic_names,
            self.journal,
            on_truncate=settings.on_truncate,
            counts=counts,
        )
        held_topic = HeldTopic(stored, self._topic_names, kafka.topics, self.batcher, self.tracker, writer)
        self.holds = Holds(settings, self.captures, held_topic, kafka.topics, self.journal, self.tracker, self._clock)
        self._outbox_topics = OutboxTopics(
            settings, self.captures, kafka.topics, registry, self.journal, writer.batch_bytes
        )
        self.job_failures = JobFailures(settings, self.journal, self._clock)
        self.catalog_watcher = CatalogWatcher(
            settings,
            discoverer(settings, postgres, kafka, registry),
            provisioner,
            self.captures,
            self.holds,
            self.journal,
            self.tracker,
            self._postgres.server,
            self._writer.batch_bytes,
            self._discover_apart,
        )

    def _discover_apart(
        self, states: Mapping[str, CaptureState], *, known_topics: Mapping[str, int], earlier: Discovery
    ) -> Finished:
        with self._connections.apart(self._postgres) as (postgres, kafka, registry):
            its_own = discoverer(self._settings, postgres, kafka, registry)
            found = its_own.discover(states, Purpose.RUNNING, known_topics=known_topics, earlier=earlier)
        return Finished(found, partial(self._postgres.publication.take_reading, postgres.publication))

    def note_failover(self, stored: Checkpoint, identity: ServerIdentity) -> None:
        """Call when the stream goes on exactly from `stored`, which may be of an earlier timeline."""
        if not (switch_lsn := resume.switch_lsn(stored, identity)):
            return
        message = f"The server left timeline {stored.timeline} at {Lsn(switch_lsn)}, and has all that was published"
        self.journal.note("failover", None, message)
        for capture_id, fetched_lsn in stored.fetched_lsns.items():
            if fetched_lsn > switch_lsn and (capture := self.captures.with_id(capture_id)):
                self.captures.plan_jobs(capture, Job(requested=True))  # a TOAST value may be of a lost transaction

    def commit(self, last_records: Sequence[Record] = ()) -> None:
        """For a checkpoint before any streaming. Returns once the broker has acknowledged it."""
        last_records = [*self.holds.topic.progress_records(Flush.COMMIT), *last_records]
        self._writer.send(self.batcher.take(Flush.COMMIT, self._clock.monotonic(), last_records))
        while not self._writer.idle:
            self._writer.check()
            self._postgres.stream.wait(WRITER_POLL_S, for_messages=False)

    def sequence_publisher(
        self,
        selection: SequenceSelection,
        reader: ports.SequenceReader,
        stored: LatestValues,
        published: dict[TableName, Published],
    ) -> SequencePublisher:
        publisher = SequencePublisher(
            selection=selection,
            published=published,
            reader=reader,
            server=self._postgres.server,
            captures=self.captures,
            batcher=self.batcher,
            tracker=self.tracker,
            encoder=self._encoder(self._topic_names.sequences),
        )
        stored.replace(publisher.records(published))  # the registry may have given their schemas other ids since
        self.batcher.compacted[self._topic_names.sequences] = stored
        return publisher

    def assembler(
        self, checkpoint: Checkpoint, server_version: int, retry: NonStreamingRetry | None, *, streams_after_retry: bool
    ) -> TransactionAssembler:
        assembler = TransactionAssembler(
            self._postgres.stream,
            self._postgres.server,
            SpoolQuota(self._settings.spool.directory, self._settings.spool.max_bytes),
            checkpoint.confirm_lsn,
            server_version,
            retry,
            streams_after_retry=streams_after_retry,
        )
        return self._connections.closing(assembler)

    def pipeline(
        self,
        assembler: TransactionAssembler,
        sequences: SequencePublisher | None,
        *,
        until_lsn: int | None,
        stop: threading.Event,
        reload: threading.Event,
        show_jobs: Callable[[list[JobProgress]], None],
    ) -> Pipeline:
        """Also starts the threads that the pipeline relies on."""
        settings = self._settings
        factory = EncoderFactory(settings, self.captures, self._format, self._database, self._registry, self.journal)
        encoders = EncoderCache(factory, self._postgres.server, self._postgres.catalog)
        bad_rows = self._bad_rows()
        backfills = self._backfills(encoders, bad_rows)
        dedup = TakeoverDedup(self.captures, self.journal, self.tracker, self._kafka.reader)
        changes = self._changes(encoders, bad_rows, backfills, dedup)
        hold_writer = HoldWriter(
            settings, self.holds, encoders, self.batcher, changes.transaction_events, bad_rows.harmless_bytes
        )
        return Pipeline(
            stream=self._postgres.stream,
            assembler=assembler,
            dispatcher=self._dispatcher(changes, backfills, hold_writer, until_lsn),
            batcher=self.batcher,
            writer=self._writer,
            catalog_poller=self._catalog_poller(),
            catalog_watcher=self.catalog_watcher,
            encoders=encoders,
            dedup=dedup,
            control=Control(
                settings,
                self._connections.command_consumer(self._kafka),
                self._topic_names.commands,
                self.captures,
                self.holds,
                self.batcher,
                self.journal,
            ),
            holds=self.holds,
            replay=self._replay(changes, backfills, hold_writer),
            backfills=backfills,
            sequences=sequences,
            heartbeat=self._heartbeat(),
            show_jobs=show_jobs,
            tracker=self.tracker,
            bad_rows=bad_rows,
            topic_watcher=self._topic_watcher(),
            server=self._postgres.server,
            stop=stop,
            reload=reload,
            clock=self._clock,
        )

    def _bad_rows(self) -> BadRowHandler:
        encoder = None
        if self._settings.on_bad_row == "dead_letter":
            encoder = self._encoder(self._topic_names.dead_letters)
        return BadRowHandler(encoder, self.batcher, self.journal, self._kafka.topics, self._writer, self._clock)

    def _backfills(self, encoders: EncoderCache, bad_rows: BadRowHandler) -> BackfillScheduler:
        settings = self._settings
        throttle = Throttle(settings.backfill.rows_per_second)
        readers = [self._chunk_reader(throttle) for _ in range(settings.backfill.workers)]
        window = DedupWindow()
        factory = TaskFactory(
            merger=ChunkMerger(
                encoders, bad_rows, self._outbox_topics, self.batcher, self.tracker, self._writer, self._clock
            ),
            captures=self.captures,
            window=window,
            journal=self.journal,
            format=self._format,
            topic_reader=self._kafka.reader,
            registry=self._registry,
            clock=self._clock,
            directory=settings.spool.directory,
        )
        scheduler = BackfillScheduler(
            factory=factory,
            readers=readers,
            throttle=throttle,
            window=window,
            captures=self.captures,
            batcher=self.batcher,
            tracker=self.tracker,
            journal=self.journal,
            writer=self._writer,
            clock=self._clock,
            failures=self.job_failures,
        )
        return self._connections.closing(scheduler)

    def _chunk_reader(self, throttle: Throttle) -> ChunkReader:
        connections, postgres = self._connections, self._postgres
        primary, scan_source = connections.table_reader(postgres), connections.table_reader(postgres)
        source = keyed_source(self._settings, connections, postgres, primary)
        worker = connections.closing(Worker([source, scan_source], postgres.stream.wake))
        connections.start(worker)
        return ChunkReader(
            worker,
            throttle,
            self._clock,
            primary=primary,
            source=source,
            scan_source=scan_source,
            records_max=self._settings.kafka.max_transaction_records,
        )

    def _changes(
        self, encoders: EncoderCache, bad_rows: BadRowHandler, backfills: BackfillScheduler, dedup: TakeoverDedup
    ) -> ChangeHandler:
        connections, stream = self._connections, self._postgres.stream
        reader = connections.closing(connections.table_reader(self._postgres))
        prefetcher = connections.closing(ToastPrefetcher(connections.table_reader(self._postgres), stream.wake))
        connections.start(prefetcher)
        return ChangeHandler(
            encoders=encoders,
            captures=self.captures,
            batcher=self.batcher,
            journal=self.journal,
            bad_rows=bad_rows,
            toast=ToastFetcher(reader, prefetcher, stream, self.captures, self.tracker),
            outbox_topics=self._outbox_topics,
            backfills=backfills,
            dedup=dedup,
            transaction_events=self._transaction_events(),
        )

    def _dispatcher(
        self, changes: ChangeHandler, backfills: BackfillScheduler, hold_writer: HoldWriter, until_lsn: int | None
    ) -> Dispatcher:
        return Dispatcher(
            stream=self._postgres.stream,
            tracker=self.tracker,
            batcher=self.batcher,
            encoders=changes.encoders,
            changes=changes,
            hold_writer=hold_writer,
            transaction_events=changes.transaction_events,
            logical_messages=self._logical_messages(changes.bad_rows),
            fast_path=self._fast_path(changes, backfills),
            until_lsn=until_lsn,
        )

    def _fast_path(self, changes: ChangeHandler, backfills: BackfillScheduler) -> FastPath:
        return FastPath(
            batcher=self.batcher,
            backfills=backfills,
            dedup=changes.dedup,
            fetched=changes.toast.at_hand,
            events=changes.transaction_events.encoder if changes.transaction_events else None,
            epoch=self.tracker.epoch,
            harmless_bytes=changes.bad_rows.harmless_bytes,
        )

    def _replay(self, changes: ChangeHandler, backfills: BackfillScheduler, hold_writer: HoldWriter) -> Replay:
        changes = replace(changes, transaction_events=None)  # their transactions have had their END
        harmless_bytes = changes.bad_rows.harmless_bytes
        replay = Replay(
            mover=HoldMover(self.holds, hold_writer.recent, self._kafka.reader, self.batcher, harmless_bytes),
            holds=self.holds,
            recent=hold_writer.recent,
            reader=self._kafka.reader,
            encoders=changes.encoders,
            changes=changes,
            batcher=self.batcher,
            tracker=self.tracker,
            fast_path=self._fast_path(changes, backfills),
            clock=self._clock,
        )
        return self._connections.closing(replay)

    def _transaction_events(self) -> TransactionEvents | None:
        if not self._settings.transaction_events:
            return None
        encoder = self._encoder(self._topic_names.transaction)
        return TransactionEvents(encoder, self.batcher, self.tracker, shows_prepared=self._settings.format == "native")

    def _logical_messages(self, bad_rows: BadRowHandler) -> LogicalMessages | None:
        settings = self._settings
        if not settings.reads_messages:
            return None
        encoder = self._spread_encoder(self._topic_names.message) if settings.messages else None
        return LogicalMessages(settings, encoder, self._outbox_topics, self._database, self.tracker, bad_rows)

    def _heartbeat(self) -> Heartbeat | None:
        settings = self._settings
        if not (settings.heartbeat and (topic := heartbeat_topic(settings))):
            return None
        encoder = self._spread_encoder(topic)
        return Heartbeat(settings.name, settings.heartbeat.interval_ms, encoder, self.batcher, self._clock)

    def _spread_encoder(self, topic: str) -> metadata.MetadataEncoder:
        """Debezium's topic may have several partitions, among which its keys are spread."""
        partitions = {} if self._settings.format == "native" else self._kafka.topics.partition_counts()
        return self._encoder(topic, partitions.get(topic, 1))

    def _catalog_poller(self) -> CatalogPoller:
        poller = CatalogPoller(self._settings, self._connections.catalog(self._postgres), self.captures, self._clock)
        self._connections.start(self._connections.closing(poller))
        return poller

    def _topic_watcher(self) -> TopicWatcher:
        names = [topic.name for topic in internal_topics(self._settings)]
        watcher = TopicWatcher(
            self.captures, lambda: [*names, *self._outbox_topics.opened], self._kafka.topics, self._connections.registry
        )
        self._connections.start(self._connections.closing(watcher))
        return watcher

    def _encoder(self, topic: str, partitions: int = 1) -> metadata.MetadataEncoder:
        return self._metadata_schemas.encoder(self._settings, self._registry, topic, partitions)
