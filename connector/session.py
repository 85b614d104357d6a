"""Start-up, which is also the only recovery: lock, fence, read the checkpoint, compare, resume.

1. The advisory lock on the replication connection admits one instance. Another waits here and fences nobody.
2. The checkpoint's owner is checked before fencing, so a connector aimed at the wrong database harms nothing.
3. The fence settles the last instance's transaction, and only then is the checkpoint read for good.
4. The tables are checked before anything is made for them. A first start makes the publication, then the slot
   (which cannot decode a time without it), then a checkpoint.
5. The stream starts at the checkpoint's LSN. The slot is compared again once we hold it.

If we die during a first start, the next one finds no checkpoint and no records, and is a first start too.

Shown by tests/system/test_gaps.py and tests/system/test_start.py.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Literal

from connector.backfill.feed import Feed
from connector.backfill.large_values import LargeValues
from connector.backfill.run import Site
from connector.backfill.scheduler import Backfills
from connector.captures import Captures
from connector.config import Settings
from connector.core import resume
from connector.core.journal import Journal
from connector.core.outbox import Outbox
from connector.core.progress import Progress
from connector.dispatch import Dispatcher
from connector.errors import Fatal, Stopped
from connector.kafka.client import Clients, check_properties
from connector.kafka.commands import Inbox
from connector.kafka.reader import Reader
from connector.kafka.topics import Topics
from connector.kafka.writer import Writer
from connector.model import JobProgress, Lsn, Server, TopicKind, WantedTopic
from connector.pipeline import Pipeline
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect, parse_dsn
from connector.postgres.publication import Publication
from connector.postgres.replication import Replication
from connector.postgres.rows import Rows
from connector.postgres.server import ServerFacts
from connector.registry import Registry
from connector.routing import Router
from connector.state import Checkpoint, OwnTopics, TopicState
from connector.survey import Surveyor
from connector.watch import Watch

log = logging.getLogger(__name__)

POLL_S = 0.1
REMINDER_S = 30.0


@dataclass
class Errand:
    """What the sessions of one process share."""

    stop: threading.Event
    show_progress: Callable[[list[JobProgress]], None]
    until: Literal["now"] | int | None  # the first session turns `now` into an LSN
    started: bool = False


class Session:
    def __init__(self, settings: Settings, errand: Errand) -> None:
        self._settings = settings
        self._errand = errand
        self._stop = errand.stop
        self._own = OwnTopics.under(settings.topic_prefix)
        self._reminded_at = float("-inf")

    def run(self) -> None:
        """Returns at `--until`. Everything that it opens is dropped when it ends, however that is."""
        parse_dsn(self._settings.postgres)
        check_properties(self._settings)
        with ExitStack() as opened:
            self._registry = opened.enter_context(closing(Registry(self._settings.schema_registry)))
            self._open_postgres(opened)
            until_lsn = self._until_lsn()
            self._wait(lambda: not self._stream.try_lock(self._settings.name) and "the instance that is running")
            server = self._stream.identify()
            checkpoint = self._open_kafka(opened, server)
            pipeline = self._start(opened, checkpoint, server, until_lsn)
            try:
                pipeline.run()
            except (Stopped, Fatal):
                self._stream.say_goodbye()
                raise
            self._stream.say_goodbye()

    def _open_postgres(self, opened: ExitStack) -> None:
        settings = self._settings
        self._stream = opened.enter_context(closing(Replication(settings.postgres)))
        connection = opened.enter_context(closing(connect(settings.postgres, place=self._stream.connection.place)))
        self._facts = ServerFacts(connection)
        self._catalog = Catalog(connection)
        self._publication = Publication(connection, settings)
        self._facts.check()

    def _open_kafka(self, opened: ExitStack, server: Server) -> Checkpoint | None:
        self._clients = clients = Clients(self._settings)
        self._topics = Topics(clients)
        self._topics.say_if_unreachable()
        self._reader = opened.enter_context(closing(Reader(clients, self._topics)))
        existing = self._topics.partition_counts()
        self._read_checkpoint(existing, server, settled=False)
        ours = {state.topic for state in self._read_states(existing, settled=False)}
        ours |= {entry.topic for entry in self._settings.tables if entry.topic}
        prefix = f"{self._settings.topic_prefix}."
        limit = self._topics.smallest_batch_limit(
            [name for name in existing if name in ours or name.startswith(prefix)]
        )
        self._writer = opened.enter_context(closing(Writer(clients, limit, self._stream.wake)))
        self._writer.fence()
        return self._read_checkpoint(self._topics.partition_counts(), server, settled=True)

    def _start(
        self, opened: ExitStack, checkpoint: Checkpoint | None, server: Server, until_lsn: int | None
    ) -> Pipeline:
        settings, writer = self._settings, self._writer
        states = self._read_states(self._topics.partition_counts(), settled=True)
        if checkpoint:
            resume.check_history(checkpoint, server, len(states), publication_exists=self._publication.read())
            resume.check_slot(checkpoint, self._facts.slot(settings.slot))
            checkpoint = resume.with_mask(checkpoint, settings)
        # Without a checkpoint, table state is left over from a life whose topics are empty or gone.
        states, left_over = (states, []) if checkpoint else ([], states)
        surveyor = Surveyor(settings, self._catalog, self._publication, self._topics, self._reader, self._registry)
        survey = surveyor.survey({state.topic: state for state in states}, first_start=checkpoint is None)
        emptied = self._topics.never_written([state.topic for state in states if state.value_schema_id is not None])
        surveyor.establish(survey)
        kinds = {self._own.journal: TopicKind.JOURNAL}
        self._topics.ensure([WantedTopic(name, kinds.get(name, TopicKind.STATE)) for name in self._own])
        if checkpoint is None:
            first = resume.first_checkpoint(settings, server, self._first_lsn(server), time.time())
            checkpoint = resume.with_mask(first, settings)

        site = self._site(checkpoint, states, server)
        watch = Watch(
            settings, surveyor, site.captures, site.journal, self._facts, writer.batch_bytes, site.router.forget_routes
        )
        site.outbox.add([(self._own.tables, None, state.topic.encode(), 0) for state in left_over])
        if not self._errand.started:
            site.journal.note("start", None, f"Resuming at {Lsn(checkpoint.confirm_lsn)}")
        watch.take_in(survey, emptied=emptied)
        site.outbox.commit(time.monotonic())
        self._await_writer()
        self._errand.started = True

        self._stream.start(settings.slot, settings.publication, checkpoint.confirm_lsn)
        resume.check_slot(checkpoint, self._facts.slot(settings.slot))
        backfills = self._start_backfills(opened, site)
        to_do = f", with {backfills.pending} backfills or sweeps to do" if backfills.pending else ""
        log.info("Streaming %d tables of %s to Kafka%s", len(site.captures.active), server.database, to_do)
        large_values = LargeValues(opened.enter_context(closing(self._rows())), site.captures)
        dispatcher = Dispatcher(self._stream, site, backfills, large_values, until_lsn)
        return Pipeline(
            self._stream, self._facts, writer, site.outbox, dispatcher, watch, backfills, time, self._stop.is_set
        )

    def _site(self, checkpoint: Checkpoint, states: list[TopicState], server: Server) -> Site:
        settings, writer, progress = self._settings, self._writer, Progress(checkpoint)
        records_max = settings.kafka.max_transaction_records
        outbox = Outbox(progress, self._own, writer.send, records_max=records_max, open_s_max=writer.timeout_s / 4)
        journal = Journal(outbox, progress, self._own, time)
        captures = Captures(states, outbox, progress, self._own, journal)
        shared = not settings.postgres.manage_publication
        router = Router(captures, server.database, self._catalog, self._registry, journal, expects_strangers=shared)
        rows, long_rows, feed = self._rows(), self._rows(), Feed(self._stream.wake)
        return Site(
            settings, captures, router, outbox, progress, journal, writer, self._reader, rows, long_rows, time, feed
        )

    def _start_backfills(self, opened: ExitStack, site: Site) -> Backfills:
        def disconnect() -> None:
            site.rows.close()
            site.long_rows.close()

        inbox = opened.enter_context(closing(Inbox(self._clients, self._topics, self._reader, self._own.commands)))
        opened.enter_context(closing(site.feed)).start(when_idle=disconnect)
        backfills = opened.enter_context(closing(Backfills(site, inbox, self._own, self._errand.show_progress)))
        backfills.advance(time.monotonic())
        return backfills

    def _rows(self) -> Rows:
        return Rows(self._settings, self._stream.connection.place)

    def _read_checkpoint(self, existing: dict[str, int], server: Server, *, settled: bool) -> Checkpoint | None:
        topic = self._own.checkpoint
        if topic not in existing or (content := self._reader.last(topic, settled=settled)) is None:
            return None
        checkpoint = Checkpoint.parse(content, topic)
        resume.check_owner(checkpoint, self._settings, server)
        return checkpoint

    def _read_states(self, existing: dict[str, int], *, settled: bool) -> list[TopicState]:
        topic = self._own.tables
        contents = self._reader.latest(topic, settled=settled).values() if topic in existing else ()
        return [TopicState.parse(content, topic) for content in contents]

    def _first_lsn(self, server: Server) -> int:
        name = self._settings.slot
        if (slot := self._facts.slot(name)) is None:
            return self._stream.create_slot(name, self._slot_is_waiting)
        resume.check_usable(name, slot, server.database)
        if slot.active_pid:
            raise Fatal(f"The slot {name} is in use by process {slot.active_pid}.", "choose another `postgres.slot`.")
        log.warning(
            "The slot %s is already there. It is used from the present on, and its backlog is passed over", name
        )
        # A transaction that began before the publication was made could not be decoded.
        earlier = self._facts.writers().keys()
        self._wait(lambda: next((words for xid, words in self._facts.writers().items() if xid in earlier), False))
        lsn = self._present_lsn()
        self._wait(lambda: self._facts.wal().flush_lsn < lsn, quietly=True)
        return lsn

    def _until_lsn(self) -> int | None:
        errand = self._errand
        if errand.until is None:
            return None
        present, wal = self._present_lsn(), self._facts.wal()
        if errand.until == "now":
            errand.until = present
        elif errand.until > wal.insert_lsn:
            log.warning("The WAL ends at %s, so --until %s waits for more", Lsn(wal.insert_lsn), Lsn(errand.until))
        return wal.reachable(errand.until)

    def _present_lsn(self) -> int:
        lsn = self._facts.present_lsn()
        if self._facts.wal().flush_lsn < lsn:
            self._facts.hasten_flush()
        return lsn

    def _await_writer(self) -> None:
        while not self._writer.idle:
            self._writer.check()
            self._stream.wait(POLL_S, for_messages=False)

    def _slot_is_waiting(self) -> None:
        if self._stop.is_set():
            raise Stopped
        if oldest := next(iter(self._facts.writers().values()), None):
            self._remind(f"{oldest}, before the slot can be made")

    def _wait(self, obstacle: Callable[[], str | bool], *, quietly: bool = False) -> None:
        while what := obstacle():
            if not quietly:
                self._remind(str(what))
            if self._stop.wait(POLL_S):
                raise Stopped

    def _remind(self, what: str) -> None:
        if time.monotonic() - self._reminded_at >= REMINDER_S:
            self._reminded_at = time.monotonic()
            log.info("Waiting for %s", what)
