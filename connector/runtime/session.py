"""Start-up, which is also the only recovery: lock, fence, read the checkpoint, compare, resume.

1. The advisory lock on the replication connection admits one instance. Another waits here and fences nobody.
2. The checkpoint's owner is checked before fencing, so a connector aimed at the wrong database harms nothing.
3. The fence settles the last instance's transaction, and only then is the checkpoint read for good.
4. The tables are checked before anything is made for them. A first start makes the publication, then the slot
   (which cannot decode a time without it), then a checkpoint.
5. The stream starts at the checkpoint's LSN, once a checkpoint has the present timeline. The slot is
   compared again once we hold it.
6. A gap is reported only while we still have the lock.

If we die during a first start, the next one finds no checkpoint and no records, and is a first start too.

Shown by test_start.py and test_overtaken_start.py in tests/system/runtime, and test_gaps.py and test_failover.py in
tests/system/delivery.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from connector import ports
from connector.config import Settings
from connector.delivery import resume
from connector.delivery.slot_checks import check_features, check_lsns, may_become_failover_slot
from connector.errors import (
    Fatal,
    Gap,
    Reconnect,
    Reload,
    SchemasLost,
    SmallTopic,
    Stopped,
    StreamingFailed,
    Transient,
    raise_all,
)
from connector.kafka.writer import Writer
from connector.model.names import TableName, counted
from connector.model.reads import JobProgress
from connector.model.server import ServerIdentity, StreamOptions
from connector.model.timing import polls
from connector.model.wal import Lsn
from connector.monitoring.by_table import TableReporter
from connector.monitoring.metrics import ProcessMetrics
from connector.runtime.connections import Closable, Connections
from connector.runtime.refused_topics import RefusedTopics
from connector.runtime.slot_creation import create_slot, use_slot_from_now
from connector.runtime.waiting import Waiter
from connector.runtime.wiring import Wiring, discoverer, fenced_writer
from connector.sequences.high_water import Published
from connector.sequences.publisher import SequencePublisher, published_values
from connector.sequences.selection import SequenceSelection
from connector.state.checkpoint import Checkpoint
from connector.state.snapshots import LatestValues
from connector.state.tables import CaptureState
from connector.state.topics import internal_topics
from connector.stream.transactions import NonStreamingRetry, SpoolOverflow, TransactionAssembler
from connector.tables import losses, problem_groups
from connector.tables.discovered import Discovery, Purpose
from connector.tables.provisioning import Provisioner
from connector.tables.schemas import MetadataSchemas, check_metadata
from connector.takeover.other_plugin import TAKE_OVER_PLUGIN
from connector.tempfiles import check_directory

log = logging.getLogger(__name__)

OWN_LOCK_WAIT_S = 5.0  # for the server to notice that our last session has gone
OWN_LOCK_POLL_S = 0.01


@dataclass(frozen=True)
class RunOptions:
    """What `walferry run` was started with, besides its config."""

    stop: threading.Event
    show_progress: Callable[[list[JobProgress]], None]
    until: Literal["now"] | int | None


@dataclass
class ProcessState:
    """What one session leaves for the next ones of its process."""

    config_read_ms: int = field(default_factory=lambda: int(time.time() * 1000))
    has_started: bool = False
    has_stood_by: bool = False
    until_lsn: int | None = None  # what `--until now` meant to the first session
    streaming_failed: bool = False
    schemas_were_lost: bool = False
    reload: threading.Event = field(default_factory=threading.Event)  # there is a new config for the next session
    is_reloading: bool = False  # until a session with that config has committed
    lock_reservation: Closable | None = None
    small_topics: set[str] = field(default_factory=set)  # of outboxes: they limit the size of batches
    refused_topics: RefusedTopics = field(default_factory=RefusedTopics)
    metadata_schemas: MetadataSchemas = field(default_factory=MetadataSchemas)
    # By epoch and timeline, since an LSN means something only within those.
    retries: dict[tuple[int, int], NonStreamingRetry] = field(default_factory=dict)

    @property
    def trusts_known_schemas(self) -> bool:
        """Only a reload does. Any other start may follow an outage in which the registry lost them."""
        return self.is_reloading and self.has_started and not self.schemas_were_lost

    def end_lock_reservation(self) -> None:
        if self.lock_reservation:
            self.lock_reservation.close()
            self.lock_reservation = None


class _Sequences(NamedTuple):
    selection: SequenceSelection
    reader: ports.SequenceReader
    stored: LatestValues
    published: dict[TableName, Published]


class Session:
    def __init__(
        self,
        settings: Settings,
        connections: Connections,
        options: RunOptions,
        process: ProcessState,
        metrics: ProcessMetrics,
    ) -> None:
        """Connects to the servers. Whoever made `connections` closes them, and with that all that the session holds."""
        self._settings = settings
        self._connections = connections
        self._options = options
        self._process = process
        self._metrics = metrics
        check_directory(settings.spool.directory)
        self._registry = connections.registry()
        self._postgres = connections.postgres()
        metrics.reached_postgres.set()
        self._postgres.server.check()
        before = self._postgres.server.wal()
        identity = self._postgres.identify()
        check_lsns(before, identity, self._postgres.server.wal())
        check_features(settings, identity)
        self._until_lsn = self._resolve_until()
        self._kafka = connections.kafka()
        self._discoverer = discoverer(settings, self._postgres, self._kafka, self._registry)

    def run(self) -> None:
        """Returns at `--until`, or raises there what has kept single tables back."""
        self._lock()
        identity = self._postgres.identify()
        try:
            self._as_ours(self._kafka.store.checkpoint(to_log_end=False), identity)
            with self._kafka.topics.keeping_configs():
                writer = fenced_writer(
                    self._settings, self._connections, self._postgres, self._kafka, self._process.small_topics
                )
                checkpoint, wiring, sequences = self._start(writer, identity)
        except Gap:
            # This fails if we have lost the lock. A successor's progress would then look like a gap.
            self._postgres.identify()
            raise
        self._connections.keep_state()
        try:
            self._stream(checkpoint, wiring, sequences, identity)
        except Reconnect as error:
            if isinstance(error, SmallTopic):
                self._process.small_topics.add(error.topic)
            self._reserve_lock()
            raise
        except Fatal as error:
            if not (writer.was_refused and self._settings.holds_tables and self._note_refusal(error, wiring)):
                raise
            self._reserve_lock()
            raise Reconnect(f"Starting again, to hold any table whose topic Kafka refuses. {error.problem}") from None
        raise_all(_undelivered(wiring, sequences))

    def _lock(self) -> None:
        postgres, name = self._postgres, self._settings.name
        if self._process.lock_reservation:
            tries = polls(self._connections.clock, OWN_LOCK_WAIT_S, OWN_LOCK_POLL_S)
            has_lock = any(postgres.try_lock(name, has_reserved=True) for _ in tries)
            self._process.end_lock_reservation()
        else:
            has_lock = postgres.try_lock(name)
        if not has_lock:
            self._stand_by()

    def _reserve_lock(self) -> None:
        self._process.lock_reservation = self._connections.reserve_lock(self._postgres)

    def _note_refusal(self, error: Fatal, wiring: Wiring) -> bool:
        internal = internal_topics(self._settings)
        return self._process.refused_topics.note(error, self._kafka.topics, internal, wiring.captures, wiring.holds)

    def _resolve_until(self) -> int | None:
        until, server = self._options.until, self._postgres.server
        if until is None:
            return None
        present_lsn = server.present_lsn(hasten=True)
        wal = server.wal()
        if self._process.until_lsn is None:
            self._process.until_lsn = present_lsn if until == "now" else until
        until_lsn = self._process.until_lsn
        if until_lsn > wal.insert_lsn:
            log.warning("The WAL ends at %s, so --until %s waits for more", Lsn(wal.insert_lsn), Lsn(until_lsn))
        return wal.reachable(until_lsn)

    def _as_ours(self, checkpoint: Checkpoint | None, identity: ServerIdentity) -> Checkpoint | None:
        """Raises if the stored checkpoint is another connector's, or if a newer config has written it."""
        if not checkpoint:
            return None
        resume.assess(checkpoint, self._settings, identity).raise_if_not_ours()
        return resume.with_config(checkpoint, self._settings, self._process.config_read_ms)

    def _stand_by(self) -> None:
        """A waiting instance counts as ready, so a config that could not take over must show now."""
        if not self._process.has_started:
            identity, stored = self._postgres.identify(), self._kafka.store.checkpoint(to_log_end=False)
            if stored and not stored.recovering:  # otherwise `walferry recover` may have the lock, and be at work
                self._as_ours(stored, identity)
                self._discoverer.discover(self._kafka.store.states(to_log_end=False), Purpose.RUNNING).raise_problems()
        self._process.has_stood_by = True
        waiter = Waiter(self._options.stop, lambda _: self._metrics.enter("standing_by"))

        def other_instance() -> str | None:
            if self._process.reload.is_set():
                raise Reload
            return None if self._postgres.try_lock(self._settings.name) else "the instance that is running"

        waiter.wait_while(other_instance)

    def _start(self, writer: Writer, identity: ServerIdentity) -> tuple[Checkpoint, Wiring, SequencePublisher | None]:
        """Brings the servers in line with the config, and commits the checkpoint that the stream will start from."""
        settings, postgres, kafka, registry = self._settings, self._postgres, self._kafka, self._registry
        stored = self._as_ours(kafka.store.checkpoint(to_log_end=True), identity)
        tables = kafka.store.tables(to_log_end=True)
        checkpoint = self._continued(stored, identity, len(tables.states)) if stored else None
        if not checkpoint:  # then table state is left over from an earlier life, whose topics are empty or gone
            self._check_first_start(tables.states.values())
            tables = tables.discarded()
        states = tables.states

        discovery = self._discoverer.discover(states, Purpose.RUNNING if checkpoint else Purpose.FIRST_START)
        if self._process.has_started and settings.holds_tables:
            discovery.warn_of_missing_tables()
        discovery.raise_problems()
        if not checkpoint:
            check_metadata(settings, registry)
        chosen_sequences = self._choose_sequences(discovery, checkpoint)
        lost_schemas = self._lost_schemas(states.values())

        provisioner = Provisioner(settings, postgres.publication, kafka.topics, registry)
        provisioner.restore_key_schemas(discovery, lost_schemas)
        if not (checkpoint or postgres.server.slot(settings.slot)):
            postgres.server.check_room_for_slot()
        # At a first start, autovacuum often has a table that was just loaded, and no stream is kept waiting.
        provisioned = provisioner.provision(discovery, long_wait=checkpoint is None)
        kafka.topics.ensure(internal_topics(settings))
        checkpoint = checkpoint or self._first_checkpoint(identity)

        if not self._process.trusts_known_schemas:
            self._process.metadata_schemas = MetadataSchemas()
        wire = partial(Wiring, settings, self._connections, postgres, kafka, registry, writer, provisioner)
        wiring = wire(checkpoint, tables, self._metrics.table_counts, self._process.metadata_schemas)
        wiring.holds.topic.check()
        if not self._process.has_started:
            verb = "Resuming" if stored else "Beginning"
            wiring.journal.note("start", None, f"{verb} at {Lsn(checkpoint.confirm_lsn)}")
        elif self._process.is_reloading:
            wiring.journal.note("config_reloaded", None, "The config is reloaded")
        wiring.catalog_watcher.apply(discovery, provisioned, lost_schemas)
        self._process.refused_topics.hold(wiring.captures, wiring.holds)
        if stored:
            wiring.note_failover(stored, identity)
        sequences = wiring.sequence_publisher(*chosen_sequences) if chosen_sequences else None
        optional = [sequences] if sequences else []
        self._metrics.follow(
            [kafka.topics, wiring.holds.topic, *optional],
            [wiring.captures, wiring.holds, wiring.job_failures, wiring.catalog_watcher, *optional],
            TableReporter(wiring.captures, wiring.holds).statuses,
        )
        wiring.commit(sequences.poll() if sequences else ())
        self._process.has_started = True
        self._process.schemas_were_lost = False
        self._process.is_reloading = False
        self._process.refused_topics.forget()
        return checkpoint, wiring, sequences

    def _check_first_start(self, states: Collection[CaptureState]) -> None:
        """A first start passes over the backlog of a slot that is there. No backfill would send an outbox's."""
        settings = self._settings
        if settings.postgres.debezium_slot:
            raise Gap("There is no checkpoint, and Debezium's topics are yet to be taken over.", TAKE_OVER_PLUGIN)
        if not (settings.has_outbox and self._postgres.server.slot(settings.slot)):
            return
        # A first start that died has made the topics before the slot.
        if states or self._kafka.store.names.checkpoint not in self._kafka.topics.partition_counts():
            raise Gap(
                f"There is no checkpoint, but the slot {settings.slot} may have outbox events that were never sent.",
                "to go on from that slot, stop what reads it and run `walferry recover --keep-slot --no-backfill`.",
            )

    def _lost_schemas(self, states: Collection[CaptureState]) -> list[losses.LostSchemas]:
        """A reload asks only about tables that have a hold, since a lost schema may be why."""
        process = self._process
        if process.trusts_known_schemas:
            return losses.in_registry((state for state in states if state.hold), self._registry)
        return losses.in_registry_at_start(states, self._registry, thorough=process.schemas_were_lost)

    def _continued(self, stored: Checkpoint, identity: ServerIdentity, state_count: int) -> Checkpoint:
        slot = self._postgres.server.slot(self._settings.slot)
        facts = resume.StreamFacts(slot, self._postgres.publication.read(), state_count)
        assessment = resume.assess(stored, self._settings, identity, facts)
        assessment.raise_first()
        assert assessment.continued
        return resume.with_mask(assessment.continued, self._settings)

    def _first_checkpoint(self, identity: ServerIdentity) -> Checkpoint:
        settings, server = self._settings, self._postgres.server
        waiter = Waiter(self._options.stop, lambda what: self._metrics.enter("waiting", f"for {what}"))
        slot = server.slot(settings.slot)
        epoch = int(self._connections.clock.time())
        if slot:
            first = use_slot_from_now(settings, slot, server, identity, epoch, waiter)
        else:
            first = create_slot(settings, self._postgres.stream, server, identity, epoch, waiter)
        return resume.with_config(resume.with_mask(first, settings), settings, self._process.config_read_ms)

    def _choose_sequences(self, discovery: Discovery, checkpoint: Checkpoint | None) -> _Sequences | None:
        if not self._settings.sequences:
            return None
        reader = self._connections.sequence_reader(self._postgres)
        stored = self._kafka.store.sequences(to_log_end=True)
        published = published_values(self._settings, stored)
        selection = SequenceSelection(
            self._settings.sequences, reader, may_be_late=bool(checkpoint) and self._settings.holds_tables
        )
        # Under a config that has run before, a missing sequence was dropped and not misspelt.
        is_new_config = checkpoint is None or checkpoint.config_read_ms == self._process.config_read_ms
        tables = [each.table for each in discovery.tables if each.table]
        selection.check(tables, published, strictly=is_new_config and not self._process.has_started)
        return _Sequences(selection, reader, stored, published)

    def _stream(
        self, checkpoint: Checkpoint, wiring: Wiring, sequences: SequencePublisher | None, identity: ServerIdentity
    ) -> None:
        assembler = self._start_replication(checkpoint, wiring, identity)
        pipeline = wiring.pipeline(
            assembler,
            sequences,
            until_lsn=self._until_lsn,
            stop=self._options.stop,
            reload=self._process.reload,
            show_jobs=self._show_jobs,
        )
        pipeline.start_jobs()
        pending = pipeline.backfills.pending
        to_do = f", with backfills or sweeps to do ({pending})" if pending else ""
        tables = counted(len(wiring.captures.active), "table")
        log.info("Streaming %s of %s to Kafka%s", tables, identity.database, to_do)
        try:
            with self._metrics.running(pipeline.stats):
                pipeline.run()
        except SchemasLost:
            self._process.schemas_were_lost = True
            raise
        except (Stopped, Fatal, Reconnect) as error:
            if isinstance(error, StreamingFailed):
                self._process.streaming_failed = True
            if isinstance(error, SpoolOverflow):
                self._process.retries[checkpoint.epoch, checkpoint.timeline] = error.retry
            self._postgres.stream.stop_streaming()
            raise
        self._postgres.stream.stop_streaming()

    def _start_replication(
        self, checkpoint: Checkpoint, wiring: Wiring, identity: ServerIdentity
    ) -> TransactionAssembler:
        settings, stream, server = self._settings, self._postgres.stream, self._postgres.server
        slot = server.slot(settings.slot)
        if slot and not stream.is_on_standby and may_become_failover_slot(settings, identity, slot):
            stream.enable_failover(settings.slot)
        is_two_phase_slot = bool(slot and slot.two_phase)
        if is_two_phase_slot and not settings.postgres.two_phase:
            log.warning(
                "The slot decodes two-phase commits, whatever `two_phase` says, until `recover` makes a new one"
            )
        retry = self._process.retries.get((checkpoint.epoch, checkpoint.timeline))
        if retry and checkpoint.slot_lsn >= retry.commit.end_lsn:
            retry = None  # that transaction is delivered, and will not come again
        streaming = settings.postgres.streaming and not (settings.reads_messages or self._process.streaming_failed)
        options = StreamOptions(
            streaming=streaming and not retry,
            two_phase=settings.postgres.two_phase or (is_two_phase_slot and identity.version > 14),
            messages=settings.reads_messages,
        )
        stream.start(settings.slot, settings.publication, checkpoint.slot_lsn, options)
        try:
            resume.check_slot(checkpoint, server.slot(settings.slot))
        except Gap:  # unless an instance that has taken over moved it, the next start reports this
            raise Transient("The slot has changed during this start") from None
        return wiring.assembler(checkpoint, identity.version, retry, streams_after_retry=streaming)

    def _show_jobs(self, jobs: list[JobProgress]) -> None:
        self._metrics.jobs = jobs
        self._options.show_progress(jobs)


def _undelivered(wiring: Wiring, sequences: SequencePublisher | None) -> list[Fatal]:
    """Why `--until` has not delivered everything."""
    of_sequences = sequences.errors if sequences else []
    problems = [
        *wiring.holds.undelivered(),
        *wiring.job_failures.errors,
        *wiring.catalog_watcher.left_out,
        *of_sequences,
    ]
    return problem_groups.grouped(each for problem in problems for each in problem.each)
