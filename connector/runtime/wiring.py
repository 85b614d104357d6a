"""Puts the parts together, and gives each what it uses. It decides nothing, and no part is given the wiring itself."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing

from connector import ports
from connector.backfill.chunk_merger import ChunkMerger
from connector.backfill.chunk_reader import ChunkReader
from connector.backfill.scheduler import BackfillScheduler
from connector.backfill.task_factory import TaskFactory
from connector.backfill.window import DedupWindow
from connector.backfill.workers import Worker
from connector.delivery.batcher import Batcher, Flush
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.events import metadata
from connector.events.formats import format_of
from connector.model.names import TableName
from connector.model.reads import JobProgress
from connector.model.records import Record
from connector.runtime.connections import Links
from connector.runtime.control import Control
from connector.runtime.pipeline import Pipeline
from connector.sequences.high_water import Published
from connector.sequences.publisher import SequencePublisher
from connector.sequences.selection import SequenceSelection
from connector.state.checkpoint import Checkpoint
from connector.state.tables import TopicState
from connector.state.topics import internal_topics
from connector.stream.changes import ChangeHandler
from connector.stream.dispatcher import Dispatcher
from connector.stream.logical_messages import LogicalMessages
from connector.stream.toast import ToastFetcher
from connector.stream.transaction_events import TransactionEvents
from connector.stream.transactions import TransactionAssembler
from connector.tables.captures import Captures
from connector.tables.catalog_watcher import CatalogWatcher
from connector.tables.dead_letters import BadRowHandler
from connector.tables.discovery import Discoverer
from connector.tables.encoders import EncoderCache
from connector.tables.provisioning import Provisioner
from connector.tables.schemas import metadata_encoder
from connector.tables.topic_watcher import TopicWatcher
from connector.takeover.dedup import TakeoverDedup

WRITER_POLL_S = 0.1


class Wiring:
    """The parts that go on from one checkpoint. `recover` needs only those that are made at once."""

    def __init__(
        self,
        links: Links,
        discoverer: Discoverer,
        provisioner: Provisioner,
        checkpoint: Checkpoint,
        states: list[TopicState],
    ) -> None:
        self._links = links
        self._settings = settings = links.settings
        self._format = format_of(settings)
        self._database = checkpoint.database
        self.tracker = PositionTracker(checkpoint)
        self.batcher = Batcher(
            self.tracker,
            links.own,
            records_max=settings.kafka.max_transaction_records,
            open_s_max=links.writer.timeout_s / 4,
        )
        self.journal = Journal(self.batcher, self.tracker, links.own, links.clock)
        self.captures = Captures(
            states,
            self.batcher,
            self.tracker,
            links.own,
            self.journal,
            keeps_truncated_rows=settings.on_truncate == "ignore",
        )
        self.catalog_watcher = CatalogWatcher(
            settings,
            discoverer,
            provisioner,
            self.captures,
            self.journal,
            self.tracker,
            links.facts,
            links.writer.batch_bytes,
        )

    def commit(self, last_records: Sequence[Record] = ()) -> None:
        """For a checkpoint before any streaming. Returns once the broker has acknowledged it."""
        links = self._links
        links.writer.send(self.batcher.take(Flush.COMMIT, links.clock.monotonic(), last_records))
        links.await_writer()

    def sequence_publisher(
        self, selection: SequenceSelection, reader: ports.SequenceReader, published: Mapping[TableName, Published]
    ) -> SequencePublisher:
        links = self._links
        return SequencePublisher(
            selection=selection,
            published=published,
            reader=reader,
            server=links.facts,
            captures=self.captures,
            batcher=self.batcher,
            tracker=self.tracker,
            encoder=self._encoder(links.own.sequences, metadata.SEQUENCE),
        )

    def pipeline(
        self,
        assembler: TransactionAssembler,
        sequences: SequencePublisher | None,
        *,
        until_lsn: int | None,
        stop: threading.Event,
        show_jobs: Callable[[list[JobProgress]], None],
    ) -> Pipeline:
        """Also starts the threads that the pipeline relies on."""
        links, settings = self._links, self._settings
        encoders = EncoderCache(
            self.captures,
            self._format,
            self._database,
            links.facts,
            links.catalog,
            links.registry,
            self.journal,
            is_shared_publication=not settings.postgres.manage_publication,
        )
        bad_rows = self._bad_rows()
        backfills = self._backfills(encoders, bad_rows)
        dedup = TakeoverDedup(self.captures, self.journal, self.tracker)
        return Pipeline(
            stream=links.stream,
            assembler=assembler,
            dispatcher=self._dispatcher(encoders, bad_rows, backfills, dedup, until_lsn),
            batcher=self.batcher,
            writer=links.writer,
            catalog_watcher=self.catalog_watcher,
            encoders=encoders,
            dedup=dedup,
            control=Control(links.inbox(), links.own.commands, self.captures, self.batcher, self.journal),
            backfills=backfills,
            sequences=sequences,
            show_jobs=show_jobs,
            tracker=self.tracker,
            bad_rows=bad_rows,
            topic_watcher=self._topic_watcher(),
            server=links.facts,
            stop=stop,
            clock=links.clock,
        )

    def _bad_rows(self) -> BadRowHandler:
        links = self._links
        encoder = None
        if self._settings.on_bad_row == "dead_letter":
            encoder = self._encoder(links.own.dead_letters, metadata.DEAD_LETTER)
        return BadRowHandler(encoder, self.batcher, self.journal, links.topics, links.writer, links.clock)

    def _backfills(self, encoders: EncoderCache, bad_rows: BadRowHandler) -> BackfillScheduler:
        links, settings = self._links, self._settings
        reader = links.rows()
        scan_reader = links.rows()
        worker = links.opened.enter_context(closing(Worker([reader, scan_reader], links.stream.wake)))
        links.start_worker(worker)
        window = DedupWindow()
        factory = TaskFactory(
            reader=ChunkReader(
                reader,
                scan_reader,
                worker,
                links.clock,
                rows_per_second=settings.backfill.rows_per_second,
                records_max=settings.kafka.max_transaction_records,
            ),
            merger=ChunkMerger(encoders, bad_rows, self.batcher, self.tracker, links.writer, links.clock),
            captures=self.captures,
            window=window,
            journal=self.journal,
            format=self._format,
            topic_reader=links.reader,
            registry=links.registry,
            clock=links.clock,
            directory=settings.spool.directory,
        )
        scheduler = BackfillScheduler(
            factory=factory,
            worker=worker,
            window=window,
            captures=self.captures,
            batcher=self.batcher,
            tracker=self.tracker,
            journal=self.journal,
            table_reader=reader,
            writer=links.writer,
            clock=links.clock,
        )
        return links.opened.enter_context(closing(scheduler))

    def _dispatcher(
        self,
        encoders: EncoderCache,
        bad_rows: BadRowHandler,
        backfills: BackfillScheduler,
        dedup: TakeoverDedup,
        until_lsn: int | None,
    ) -> Dispatcher:
        links = self._links
        transaction_events = self._transaction_events()
        changes = ChangeHandler(
            encoders=encoders,
            captures=self.captures,
            batcher=self.batcher,
            journal=self.journal,
            bad_rows=bad_rows,
            toast=ToastFetcher(links.opened.enter_context(closing(links.rows())), self.captures, self.tracker),
            backfills=backfills,
            dedup=dedup,
            transaction_events=transaction_events,
            truncate_deletes=self._settings.on_truncate == "delete",
        )
        return Dispatcher(
            stream=links.stream,
            tracker=self.tracker,
            batcher=self.batcher,
            encoders=encoders,
            changes=changes,
            transaction_events=transaction_events,
            logical_messages=self._logical_messages(bad_rows),
            harmless_bytes=bad_rows.harmless_bytes,
            until_lsn=until_lsn,
        )

    def _transaction_events(self) -> TransactionEvents | None:
        links = self._links
        if not self._settings.transaction_events:
            return None
        encoder = self._encoder(links.own.transaction, self._format.transaction)
        return TransactionEvents(encoder, self.batcher, self.tracker, shows_prepared=self._settings.format == "native")

    def _logical_messages(self, bad_rows: BadRowHandler) -> LogicalMessages | None:
        links, settings = self._links, self._settings
        if not settings.messages:
            return None
        # Debezium's topic may have several partitions, among which its keys are spread.
        partitions = {} if settings.format == "native" else links.topics.partition_counts()
        encoder = self._encoder(links.own.message, self._format.message, partitions)
        return LogicalMessages(encoder, settings.messages, self._database, self.tracker, bad_rows)

    def _topic_watcher(self) -> TopicWatcher:
        links = self._links
        names = [topic.name for topic in internal_topics(self._settings)]
        watcher = TopicWatcher(self.captures, names, links.topics, links.another_registry)
        links.start_topic_watch(links.opened.enter_context(closing(watcher)))
        return watcher

    def _encoder(
        self, topic: str, schemas: metadata.Schemas, partitions: Mapping[str, int] = {}
    ) -> metadata.MetadataEncoder:
        links = self._links
        return metadata_encoder(self._settings, links.registry, topic, schemas, partitions)
