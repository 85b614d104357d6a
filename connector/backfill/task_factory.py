"""Makes the right kind of task for a job, with the parts that this kind needs."""

from dataclasses import dataclass
from typing import Any

from connector import ports
from connector.backfill.barrier import TransactionBarrier
from connector.backfill.chunk_merger import ChunkMerger
from connector.backfill.keyed import KeyedBackfill
from connector.backfill.keyless import KeylessBackfill
from connector.backfill.keyless_sweep import KeylessSweep
from connector.backfill.sweep import KeyedSweep
from connector.backfill.task import BackfillTask
from connector.backfill.waiting_changes import WaitingChanges
from connector.backfill.window import DedupWindow
from connector.delivery.journal import Journal
from connector.events.envelopes.native.format import Native
from connector.events.formats import Format
from connector.model.timing import Clock
from connector.state.tables import Job
from connector.tables.captures import Capture, Captures
from connector.tables.shares import ShareReader


@dataclass(frozen=True, kw_only=True)
class TaskFactory:
    merger: ChunkMerger
    captures: Captures
    window: DedupWindow
    journal: Journal
    format: Format
    topic_reader: ports.Reader
    registry: ports.SchemaRegistry
    clock: Clock
    directory: str | None

    def keyed_backfill(self, capture: Capture, job: Job, barrier: TransactionBarrier) -> BackfillTask:
        return KeyedBackfill(**self._common(capture, job, barrier), window=self.window)

    def keyless_backfill(
        self, capture: Capture, job: Job, barrier: TransactionBarrier, waiting: WaitingChanges
    ) -> BackfillTask:
        return KeylessBackfill(
            **self._common(capture, job, barrier),
            window=self.window,
            waiting=waiting,
            truncates_empty_topic=isinstance(self.format, Native),
        )

    def sweep(self, capture: Capture, job: Job, barrier: TransactionBarrier) -> BackfillTask:
        kind = KeyedSweep if capture.state.key else KeylessSweep
        return kind(
            **self._common(capture, job, barrier),
            topic_reader=ShareReader(self.topic_reader, capture.state, self.format.encodings.key),
            registry=self.registry,
            format=self.format,
            journal=self.journal,
            directory=self.directory,
        )

    def waiting_changes(self) -> WaitingChanges:
        return WaitingChanges(self.directory)

    def _common(self, capture: Capture, job: Job, barrier: TransactionBarrier) -> dict[str, Any]:
        return {
            "capture": capture,
            "job": job,
            "barrier": barrier,
            "merger": self.merger,
            "captures": self.captures,
            "clock": self.clock,
        }
