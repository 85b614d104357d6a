"""Puts the pipeline's parts together, each with the adapters that it needs. It decides nothing."""

from collections.abc import Callable, Mapping
from contextlib import closing

from connector.backfill.scheduler import BackfillScheduler
from connector.backfill.task import Site
from connector.backfill.workers import Worker
from connector.events import metadata
from connector.events.formats import format_of
from connector.model.reads import JobProgress
from connector.monitoring.metrics import ProcessMetrics
from connector.runtime.books import Books
from connector.runtime.connections import Links
from connector.state.topics import internal_topics
from connector.stream.dispatcher import Dispatcher
from connector.stream.logical_messages import LogicalMessages
from connector.stream.toast import ToastFetcher
from connector.stream.transaction_events import TransactionEvents
from connector.tables.dead_letters import BadRowHandler
from connector.tables.encoders import EncoderCache
from connector.tables.schemas import metadata_encoder
from connector.tables.topic_watcher import TopicWatcher
from connector.takeover.dedup import TakeoverDedup


def site(links: Links, books: Books, database: str, metrics: ProcessMetrics) -> Site:
    settings, captures, journal, batcher = links.settings, books.captures, books.journal, books.batcher
    format_, shared = format_of(settings), not settings.postgres.manage_publication
    letters = (
        encoder(links, links.own.dead_letters, metadata.DEAD_LETTER) if settings.on_bad_row == "dead_letter" else None
    )
    encoders = EncoderCache(
        captures, format_, database, links.facts, links.catalog, links.registry, journal, is_shared_publication=shared
    )
    return Site(
        settings=settings,
        captures=captures,
        encoders=encoders,
        batcher=batcher,
        tracker=books.tracker,
        journal=journal,
        bad_rows=BadRowHandler(
            letters, batcher, journal, links.topics, links.writer, links.clock, metrics.count_dead_letter
        ),
        writer=links.writer,
        reader=links.reader,
        registry=links.registry,
        rows=links.rows(),
        long_rows=links.rows(),
        clock=links.clock,
        worker=Worker(links.stream.wake),
    )


def start_backfills(links: Links, site: Site, show: Callable[[list[JobProgress]], None]) -> BackfillScheduler:
    def disconnect() -> None:
        site.rows.close()
        site.long_rows.close()

    links.start_worker(links.opened.enter_context(closing(site.worker)), when_idle=disconnect)
    backfills = links.opened.enter_context(closing(BackfillScheduler(site, links.inbox(), links.own, show)))
    backfills.advance(links.clock.monotonic())
    return backfills


def dispatcher(
    links: Links, site: Site, backfills: BackfillScheduler, dedup: TakeoverDedup, database: str, until_lsn: int | None
) -> Dispatcher:
    settings, format_, transaction_events, messages = links.settings, site.encoders.format, None, None
    native = settings.format == "native"
    if settings.transaction_events:
        of_markers = encoder(links, links.own.transaction, format_.transaction)
        transaction_events = TransactionEvents(of_markers, site.batcher, site.tracker, shows_prepared=native)
    if settings.messages:
        of_messages = encoder(
            links, links.own.message, format_.message, {} if native else links.topics.partition_counts()
        )
        messages = LogicalMessages(of_messages, settings.messages, database, site.tracker, site.bad_rows.admits_message)
    toast = ToastFetcher(links.opened.enter_context(closing(links.rows())), site.captures, site.tracker)
    return Dispatcher(links.stream, site, backfills, toast, dedup, transaction_events, messages, until_lsn)


def topic_watch(links: Links, site: Site) -> TopicWatcher:
    settings = links.settings
    names = [topic.name for topic in internal_topics(settings)]
    watch = TopicWatcher(site.captures, names, links.topics, links.another_registry)
    links.start_topic_watch(links.opened.enter_context(closing(watch)))
    return watch


def encoder(
    links: Links, topic: str, schemas: metadata.Schemas, partitions: Mapping[str, int] = {}
) -> metadata.MetadataEncoder:
    return metadata_encoder(links.settings, links.registry, topic, schemas, partitions)
