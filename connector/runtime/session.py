"""Start-up, which is also the only recovery: lock, fence, read the checkpoint, compare, resume.

1. The advisory lock on the replication connection admits one instance. Another waits here and fences nobody.
2. The checkpoint's owner is checked before fencing, so a connector aimed at the wrong database harms nothing.
3. The fence settles the last instance's transaction, and only then is the checkpoint read for good.
4. The tables are checked before anything is made for them. A first start makes the publication, then the slot
   (which cannot decode a time without it), then a checkpoint.
5. The stream starts at the checkpoint's LSN, once a checkpoint has the present timeline. The slot is
   compared again once we hold it.

If we die during a first start, the next one finds no checkpoint and no records, and is a first start too.

Shown by tests/system/delivery/test_gaps.py, tests/system/runtime/test_start.py and
tests/system/delivery/test_failover.py.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Literal

from connector.config import Settings
from connector.delivery import resume
from connector.errors import Fatal, Reconnect, SchemasLost, Stopped, StreamingFailed
from connector.model.names import TableName, counted
from connector.model.reads import JobProgress
from connector.model.server import ServerIdentity, StreamOptions
from connector.model.wal import Lsn
from connector.monitoring.metrics import ProcessMetrics
from connector.postgres.sequences import SequenceReader
from connector.runtime.connections import Links
from connector.runtime.slot import from_the_present, on_new_slot
from connector.runtime.waiting import Patience
from connector.runtime.wiring import Wiring
from connector.sequences.high_water import Published
from connector.sequences.publisher import SequencePublisher, published_values
from connector.sequences.selection import SequenceSelection
from connector.state.checkpoint import Checkpoint
from connector.state.tables import Job
from connector.stream.spool import SpoolQuota
from connector.stream.transactions import NonStreamingRetry, SpoolOverflow, TransactionAssembler
from connector.tables import losses
from connector.tables.discovered import Discovery, Purpose
from connector.tempfiles import check_directory

log = logging.getLogger(__name__)


@dataclass
class Errand:
    """What the sessions of one process share."""

    stop: threading.Event
    show_progress: Callable[[list[JobProgress]], None]
    until: Literal["now"] | int | None  # the first session turns `now` into an LSN
    started: bool = False
    config_read_ms: int = field(default_factory=lambda: int(time.time() * 1000))
    streaming_failed: bool = False
    schemas_were_lost: bool = False
    metrics: ProcessMetrics = field(default_factory=ProcessMetrics)
    non_streaming_retries: dict[tuple[int, int], NonStreamingRetry] = field(
        default_factory=dict
    )  # by epoch and timeline, in which LSNs hold


class Session:
    def __init__(
        self, settings: Settings, errand: Errand, connect: Callable[[Settings, ExitStack], Links] = Links
    ) -> None:
        self._settings = settings
        self._connect = connect
        self._errand = errand
        self._metrics = errand.metrics

    def run(self) -> None:
        """Returns at `--until`. Everything that it opens is dropped when it ends, however that is."""
        check_directory(self._settings.spool.directory)
        with ExitStack() as opened:
            self._links = links = self._connect(self._settings, opened)
            self._metrics.reached_postgres.set()
            links.facts.check()
            until_lsn = self._until_lsn()
            server = links.stream.identify()
            resume.check_features(self._settings, server)
            links.open_kafka()
            if not links.stream.try_lock(self._settings.name):
                self._stand_by(server)
            server = links.stream.identify()  # the WAL has gone on meanwhile
            self._checkpoint(server, to_log_end=False)
            links.fence()
            checkpoint, wiring, sequences = self._start(self._checkpoint(server, to_log_end=True), server)
            self._stream(checkpoint, wiring, sequences, server, until_lsn)

    def _checkpoint(self, server: ServerIdentity, *, to_log_end: bool) -> Checkpoint | None:
        if checkpoint := self._links.checkpoint(to_log_end=to_log_end):
            resume.check_owner(checkpoint, self._settings, server)
            return resume.with_config(checkpoint, self._settings, self._errand.config_read_ms)
        return None

    def _stand_by(self, server: ServerIdentity) -> None:
        """It counts as ready meanwhile, so a config that could not take over must show now."""
        links = self._links
        if not self._errand.started and self._checkpoint(server, to_log_end=False):
            states = {state.topic: state for state in links.states(to_log_end=False)}
            links.discoverer().discover(states, Purpose.RUNNING).raise_problems()
        patience = Patience(self._errand.stop, lambda _: self._metrics.enter("standing_by"))
        patience.wait(lambda: not links.stream.try_lock(self._settings.name) and "the instance that is running")

    def _start(
        self, stored: Checkpoint | None, server: ServerIdentity
    ) -> tuple[Checkpoint, Wiring, SequencePublisher | None]:
        settings, links = self._settings, self._links
        states = links.states(to_log_end=True)
        checkpoint = self._continued(stored, server, len(states)) if stored else None
        # Without a checkpoint, table state is left over from a life whose topics are empty or gone.
        states, left_over = (states, []) if checkpoint else ([], states)
        discoverer = links.discoverer()
        provisioner = links.provisioner()
        purpose = Purpose.RUNNING if checkpoint else Purpose.FIRST_START
        discovery = discoverer.discover({state.topic: state for state in states}, purpose)
        discovery.raise_problems()
        opened_sequences = self._open_sequences(discovery, checkpoint)
        lost_schemas = losses.in_registry_at_start(states, links.registry, thorough=self._errand.schemas_were_lost)
        provisioner.restore_key_schemas(discovery, lost_schemas)
        if not (checkpoint or links.facts.slot(settings.slot)):
            links.facts.check_room_for_slot()
        # Autovacuum often has a table that was just loaded, and no stream waits yet.
        provisioned = provisioner.provision(discovery, long_wait=checkpoint is None)
        links.ensure_own_topics()
        if checkpoint is None:
            first = resume.with_mask(self._first_checkpoint(server), settings)
            checkpoint = resume.with_config(first, settings, self._errand.config_read_ms)

        books = Wiring(links, discoverer, provisioner, checkpoint, states)
        watch = books.catalog_watcher
        books.batcher.add([(links.own.tables, None, state.topic.encode(), 0) for state in left_over])
        if not self._errand.started:
            books.journal.note(
                "start", None, f"{'Resuming' if stored else 'Beginning'} at {Lsn(checkpoint.confirm_lsn)}"
            )
        watch.apply(discovery, provisioned, lost_schemas)
        if stored and (switch_lsn := resume.switch_lsn(stored, server)):
            self._after_failover(books, stored, switch_lsn)
        sequences = books.sequence_publisher(*opened_sequences) if opened_sequences else None
        optional = [sequences] if sequences else []
        self._metrics.follow([links.topics, *optional], [books.captures, watch, *optional])
        books.commit(sequences.poll() if sequences else ())
        self._errand.started, self._errand.schemas_were_lost = True, False
        return checkpoint, books, sequences

    def _continued(self, stored: Checkpoint, server: ServerIdentity, state_count: int) -> Checkpoint:
        slot = self._links.facts.slot(self._settings.slot)
        resume.check_states(stored, state_count)
        checkpoint = resume.continued(stored, server, slot, publication_exists=self._links.publication.read())
        assert slot
        resume.check_two_phase(self._settings, server, slot)
        return resume.with_mask(checkpoint, self._settings)

    def _first_checkpoint(self, server: ServerIdentity) -> Checkpoint:
        patience = Patience(self._errand.stop, lambda what: self._metrics.enter("waiting", f"for {what}"))
        if slot := self._links.facts.slot(self._settings.slot):
            return from_the_present(self._links, server, slot, int(self._links.clock.time()), patience)
        return on_new_slot(self._links, server, int(self._links.clock.time()), patience)

    def _open_sequences(
        self, discovery: Discovery, checkpoint: Checkpoint | None
    ) -> tuple[SequenceSelection, SequenceReader, dict[TableName, Published]] | None:
        settings, links = self._settings, self._links
        if not settings.sequences:
            return None
        reader = links.opened.enter_context(closing(SequenceReader(settings.postgres, links.endpoint)))
        topic = links.own.sequences
        published = links.reader.latest(topic, to_log_end=True) if topic in links.topics.partition_counts() else {}
        sequences = SequenceSelection(settings.sequences, reader)
        values = published_values(published.values())
        # Under a config that has run before, a missing sequence was dropped and not misspelt.
        is_new_config = checkpoint is None or checkpoint.config_read_ms == self._errand.config_read_ms
        tables = [each.table for each in discovery.tables if each.table]
        sequences.check(tables, values, strictly=is_new_config and not self._errand.started)
        return sequences, reader, values

    @staticmethod
    def _after_failover(books: Wiring, stored: Checkpoint, switch_lsn: int) -> None:
        message = f"The server left timeline {stored.timeline} at {Lsn(switch_lsn)}, and has all that was published"
        books.journal.note("failover", None, message)
        for topic, fetched_lsn in stored.fetched_lsns.items():
            if fetched_lsn > switch_lsn and (capture := books.captures.active.get(topic)):
                books.captures.plan_jobs(capture, Job(requested=True))  # a large value may be of a lost transaction

    def _stream(
        self,
        checkpoint: Checkpoint,
        wiring: Wiring,
        sequences: SequencePublisher | None,
        server: ServerIdentity,
        until_lsn: int | None,
    ) -> None:
        links, era = self._links, (checkpoint.epoch, checkpoint.timeline)
        assembler = self._start_stream(checkpoint, server, self._errand.non_streaming_retries.get(era))
        pipeline = wiring.pipeline(
            assembler, sequences, until_lsn=until_lsn, stop=self._errand.stop, show_jobs=self._show_jobs
        )
        pipeline.start_jobs()
        pending = pipeline.backfills.pending
        to_do = f", with backfills or sweeps to do ({pending})" if pending else ""
        log.info("Streaming %s of %s to Kafka%s", counted(len(wiring.captures.active), "table"), server.database, to_do)
        try:
            with self._metrics.running(pipeline.stats):
                pipeline.run()
        except SchemasLost:
            self._errand.schemas_were_lost = True
            raise
        except (Stopped, Fatal, Reconnect) as error:
            self._errand.streaming_failed |= isinstance(error, StreamingFailed)
            if isinstance(error, SpoolOverflow):
                self._errand.non_streaming_retries[era] = error.retry
            links.stream.stop_streaming()
            raise
        links.stream.stop_streaming()

    def _start_stream(
        self, checkpoint: Checkpoint, server: ServerIdentity, retry: NonStreamingRetry | None
    ) -> TransactionAssembler:
        settings, links = self._settings, self._links
        slot = links.facts.slot(settings.slot)
        if slot and resume.may_become_failover_slot(settings, server, slot):
            links.stream.enable_failover(settings.slot)
        two_phase = bool(slot and slot.two_phase)
        if two_phase and not settings.postgres.two_phase:
            log.warning(
                "The slot decodes two-phase commits, whatever `two_phase` says, until `recover` makes a new one"
            )
        retry = retry if retry and checkpoint.slot_lsn < retry.commit.end_lsn else None
        streaming = settings.postgres.streaming and not (settings.messages or self._errand.streaming_failed)
        options = StreamOptions(
            streaming=streaming and not retry,
            two_phase=settings.postgres.two_phase or (two_phase and server.version > 14),
            messages=bool(settings.messages),
        )
        links.stream.start(settings.slot, settings.publication, checkpoint.slot_lsn, options)
        resume.check_slot(checkpoint, links.facts.slot(settings.slot))
        quota = SpoolQuota(settings.spool.directory, settings.spool.max_bytes)
        assembler = TransactionAssembler(
            links.stream,
            links.facts,
            quota,
            checkpoint.confirm_lsn,
            server.version,
            retry,
            streams_after_retry=streaming,
        )
        return links.opened.enter_context(closing(assembler))

    def _show_jobs(self, jobs: list[JobProgress]) -> None:
        self._metrics.jobs = jobs
        self._errand.show_progress(jobs)

    def _until_lsn(self) -> int | None:
        errand = self._errand
        if errand.until is None:
            return None
        present, wal = self._links.present_lsn(), self._links.facts.wal()
        if errand.until == "now":
            errand.until = present
        elif errand.until > wal.insert_lsn:
            log.warning("The WAL ends at %s, so --until %s waits for more", Lsn(wal.insert_lsn), Lsn(errand.until))
        return wal.reachable(errand.until)
