"""Start-up, which is also the only recovery: lock, fence, read the checkpoint, compare, resume.

1. The advisory lock on the replication connection admits one instance. Another waits here and fences nobody.
2. The checkpoint's owner is checked before fencing, so a connector aimed at the wrong database harms nothing.
3. The fence settles the last instance's transaction, and only then is the checkpoint read for good.
4. Everything is checked before anything is made. A first start makes the publication, then the slot (which
   cannot decode a time without it), then a checkpoint.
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

from connector.captures import Captures
from connector.config import Settings
from connector.core import resume
from connector.core.journal import Journal
from connector.core.outbox import Outbox
from connector.core.progress import Progress
from connector.dispatch import Dispatcher
from connector.errors import Fatal, Stopped, Transient
from connector.kafka.client import Clients, check_properties
from connector.kafka.reader import Reader
from connector.kafka.topics import Topics
from connector.kafka.writer import Writer
from connector.model import Lsn, Server, TopicKind, WantedTopic
from connector.pipeline import Pipeline
from connector.postgres.catalog import Catalog
from connector.postgres.connect import connect, parse_dsn
from connector.postgres.publication import Publication
from connector.postgres.replication import Replication
from connector.postgres.server import ServerFacts
from connector.registry import Registry
from connector.routing import Router
from connector.state import Checkpoint, OwnTopics, TopicState

log = logging.getLogger(__name__)

POLL_S = 0.1
REMINDER_S = 30.0


@dataclass
class Until:
    """Where `--until` stops. `now` gets its LSN from the first session, and keeps it through restarts."""

    lsn: int | None


class Session:
    def __init__(self, settings: Settings, until: Until | None, stop: threading.Event) -> None:
        self._settings = settings
        self._until = until
        self._stop = stop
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
            pipeline = self._start(checkpoint, server, until_lsn)
            try:
                pipeline.run()
            except (Stopped, Fatal):
                self._stream.say_goodbye()
                raise
            self._stream.say_goodbye()

    def _open_postgres(self, opened: ExitStack) -> None:
        settings = self._settings
        self._stream = opened.enter_context(closing(Replication(settings.postgres)))
        connection = opened.enter_context(closing(connect(settings.postgres, beside=self._stream.connection)))
        self._facts = ServerFacts(connection)
        self._catalog = Catalog(connection)
        self._publication = Publication(connection, settings.publication, settings.name)
        self._facts.check()

    def _open_kafka(self, opened: ExitStack, server: Server) -> Checkpoint | None:
        clients = Clients(self._settings)
        self._topics = Topics(clients)
        self._reader = opened.enter_context(closing(Reader(clients, self._topics)))
        existing = self._topics.partition_counts()
        self._read_checkpoint(existing, server, settled=False)
        ours = [*self._own, *(state.topic for state in self._read_states(existing, settled=False))]
        limit = self._topics.smallest_batch_limit([topic for topic in ours if topic in existing])
        self._writer = opened.enter_context(closing(Writer(clients, limit, self._stream.wake)))
        self._writer.fence()
        return self._read_checkpoint(self._topics.partition_counts(), server, settled=True)

    def _start(self, checkpoint: Checkpoint | None, server: Server, until_lsn: int | None) -> Pipeline:
        settings, writer = self._settings, self._writer
        if checkpoint:
            resume.check_history(checkpoint, server, publication_exists=self._publication.tables() is not None)
            resume.check_slot(checkpoint, self._facts.slot(settings.slot))
        states = self._read_states(self._topics.partition_counts(), settled=True)
        # Without a checkpoint, table state is left over from a life whose topics are empty or gone.
        states, left_over = (states, []) if checkpoint else ([], states)
        captures = Captures(
            settings, states, self._catalog, self._publication, self._topics, self._reader, self._registry
        )
        survey = captures.survey(first_start=checkpoint is None)
        captures.prepare(survey)
        kinds = (TopicKind.STATE, TopicKind.STATE, TopicKind.JOURNAL)
        self._topics.ensure([WantedTopic(*pair) for pair in zip(self._own, kinds, strict=True)])
        if checkpoint is None:
            captures.publish()
            checkpoint = resume.first_checkpoint(settings, server, self._first_lsn(server), time.time())

        progress = Progress(checkpoint)
        outbox = Outbox(
            progress,
            self._own,
            writer.send,
            records_max=settings.kafka.max_transaction_records,
            open_s_max=writer.timeout_s / 4,
        )
        journal = Journal(outbox, progress, self._own, time)
        for state in left_over:
            journal.forget(state)
        captures.record(survey, journal)
        journal.note("start", None, f"Resuming at {Lsn(checkpoint.confirm_lsn)}")
        outbox.commit(time.monotonic())
        self._await_writer()
        captures.publish()
        limit = self._topics.smallest_batch_limit([capture.state.topic for capture in captures.active])
        if limit and limit < writer.batch_bytes:
            raise Transient(f"A new topic takes at most {limit} bytes at once, so the producer needs smaller batches")

        self._stream.start(settings.slot, settings.publication, checkpoint.confirm_lsn)
        resume.check_slot(checkpoint, self._facts.slot(settings.slot))
        log.info("Streaming %d tables of %s to Kafka", len(captures.active), server.database)
        router = Router(captures, server.database, self._catalog, self._registry, journal)
        dispatcher = Dispatcher(self._stream, progress, outbox, router, journal, time, until_lsn)
        return Pipeline(self._stream, self._facts, writer, outbox, dispatcher, time, self._stop.is_set)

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
        # A transaction that began before the publication was made could not be decoded.
        earlier = self._facts.writers().keys()
        self._wait(lambda: next((words for xid, words in self._facts.writers().items() if xid in earlier), False))
        lsn = self._present_lsn()
        self._wait(lambda: self._facts.wal().flush_lsn < lsn, quietly=True)
        return lsn

    def _until_lsn(self) -> int | None:
        if self._until is None:
            return None
        present, wal = self._present_lsn(), self._facts.wal()
        if self._until.lsn is None:
            self._until.lsn = present
        elif self._until.lsn > wal.insert_lsn:
            log.warning("The WAL ends at %s, so --until %s waits for more", Lsn(wal.insert_lsn), Lsn(self._until.lsn))
        return resume.reachable(self._until.lsn, wal.page_bytes, wal.segment_bytes)

    def _present_lsn(self) -> int:
        """An LSN past every commit so far, which the stream will reach even if nothing more is written."""
        wal = self._facts.wal()
        lsn = resume.reachable(wal.insert_lsn, wal.page_bytes, wal.segment_bytes)
        if wal.flush_lsn < lsn:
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
