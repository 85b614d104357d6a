"""Polls the catalog for changes that the stream does not carry, journals them, and plans the jobs that repair them.

It runs between source transactions. What it saw is stored in the same Kafka transaction as the jobs that it
planned, so each change is acted on once, even one that was made while the connector was down.

Shown by tests/system/tables/test_catalog_watcher.py.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from connector import ports
from connector.config import Settings
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.errors import Transient
from connector.model.names import TableName
from connector.model.records import TopicLog
from connector.model.tables import Table
from connector.state.journal import JournalEvent
from connector.state.status import TableProblem
from connector.state.tables import CaptureState, Seen
from connector.tables import catalog_changes, columns, losses
from connector.tables.captures import Capture, Captures
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose
from connector.tables.discovery import Discoverer
from connector.tables.jobs import BACKFILL, SWEEP
from connector.tables.provisioning import Provisioned, Provisioner

log = logging.getLogger(__name__)

INTERVAL_S = 3.0
SOON_S = 0.5  # the interval after the stream has shown a change
LONG_WAIT_EVERY = 20  # in rounds that find a table locked. Only a long wait makes PostgreSQL cancel an autovacuum.
COPIES_MAX = 1000
_NO_SCHEMA = {"value_schema_id": None, "value_schema_hash": None}


class CatalogWatcher:
    def __init__(
        self,
        settings: Settings,
        discoverer: Discoverer,
        provisioner: Provisioner,
        captures: Captures,
        journal: Journal,
        tracker: PositionTracker,
        server: ports.Server,
        batch_bytes: int,
    ) -> None:
        self._settings = settings
        self._discoverer = discoverer
        self._provisioner = provisioner
        self._captures = captures
        self._journal = journal
        self._tracker = tracker
        self._server = server
        self._batch_bytes = batch_bytes
        self._digest: object = None
        self._polled_at: float | None = None
        self._logged: set[str] = set()
        self._locked_rounds = 0
        self.problems: list[TableProblem] = []  # replaced whole, since another thread reads it

    @property
    def is_settled(self) -> bool:
        return not (self._locked_rounds or self._captures.discovery_is_due)

    def tick(self, now: float) -> bool:
        """Returns whether the captures were brought up to date, in which case their cached encoders are stale."""
        if self._polled_at is None:
            self._polled_at = now
        if now - self._polled_at < (SOON_S if self._captures.discovery_is_due else INTERVAL_S):
            return False
        self._polled_at = now
        states = self._captures.states
        if self.is_settled and self._discoverer.digest(states) == self._digest:
            return False
        discovery = self._discoverer.discover(states, Purpose.RUNNING, known_topics=self._provisioner.known_topics)
        discovery.raise_problems()
        if discovery.missing_topics & self._captures.active.keys():
            raise Transient(f"The topic {min(discovery.missing_topics)} was deleted")
        long_wait = self._locked_rounds % LONG_WAIT_EVERY == 2
        self.apply(discovery, self._provisioner.provision(discovery, long_wait=long_wait))
        return True

    def apply(
        self, discovery: Discovery, provisioned: Provisioned, lost_schemas: Sequence[losses.LostSchemas] = ()
    ) -> None:
        """Makes the discovered tables the captured ones, and acts on all that has changed about them."""
        batch_limit = provisioned.batch_limit
        if batch_limit and batch_limit < self._batch_bytes:
            raise Transient(f"A topic takes at most {batch_limit} bytes at once, so batches must be smaller")
        self._digest = discovery.digest
        self._captures.discovery_is_due = False
        self._locked_rounds = self._locked_rounds + 1 if provisioned.locked else 0
        self._report(discovery, provisioned.locked)
        lost = {each.state.topic: each for each in lost_schemas}
        captures = [
            self._capture(each, discovery, provisioned, lost.get(each.match.topic)) for each in discovery.tables
        ]
        self._captures.activate(filter(None, captures))
        for state in list(self._captures.states.values()):
            if state.captured and state.topic not in self._captures.active:
                self._journal.note("table_removed", state.table, f"{state.table} no longer goes to {state.topic}")
                self._captures.store(state.model_copy(update={"phase": "removed", "reason": None, "jobs": ()}))

    def _report(self, discovery: Discovery, locked: Mapping[int, str]) -> None:
        self.problems = list(_problems(discovery, locked))
        for warning in (*discovery.warnings, *(each.message for each in self.problems if each.kind != "skipped")):
            self._warn_once(warning)
        for name in discovery.skipped:
            self._journal.note_once("table_skipped", name, _why_skipped(discovery, name))

    def _capture(
        self,
        discovered: DiscoveredTable,
        discovery: Discovery,
        provisioned: Provisioned,
        lost: losses.LostSchemas | None,
    ) -> Capture | None:
        match, table, state = discovered.match, discovered.table, discovered.state
        if not state or not (state.captured or discovered.member):
            return None
        wanted = columns.configured(self._settings, match.entry)
        capture = self._captures.active.get(state.topic) or Capture(match.entry, wanted, state, table, published=False)
        capture.entry = match.entry
        capture.wanted = wanted
        capture.table = table
        capture.published = bool(discovered.member)
        capture.discovered_lsn = discovery.began_lsn
        loss = provisioned.lost_topics.get(state.topic)
        if state.topic in discovery.missing_topics:
            loss = losses.deleted(state.topic)
        was_lost = self._note_losses(capture, provisioned.logs.get(state.topic), loss, lost)
        if not table:
            fate = "was replaced by a table that is left out" if match.info else "was dropped"
            self._note_absence(capture, "table_dropped", f"{match.name} {fate}. {state.topic} keeps its rows")
        elif discovered.suspension:
            is_locked = table.oid in provisioned.locked
            where = "must leave the publication" if is_locked else "is out of the publication for now"
            self._note_absence(capture, "table_suspended", f"{match.name} {where}. {discovered.suspension}")
        elif discovered.mapping and discovered.member:
            self._note_changes(capture, discovered, discovery)
        if was_lost and not capture.state.absence:
            self._captures.update(capture, is_whole=False)
            self._captures.plan_jobs(capture, BACKFILL)
        if new_copies := [oid for oid in discovered.copies if oid not in capture.state.copies]:
            self._captures.update(capture, copies=(*capture.state.copies, *new_copies)[-COPIES_MAX:])
        return capture

    def _note_losses(
        self, capture: Capture, log_now: TopicLog | None, loss: losses.Loss | None, lost: losses.LostSchemas | None
    ) -> bool:
        """Whether the topic's rows must be sent again, after a loss in Kafka or in the registry."""
        state = capture.state
        changes: dict[str, Any] = {}
        if log_now or loss:
            changes["topic_id"] = log_now.id if log_now else None
        if loss:
            changes |= {"starts": log_now.starts if log_now else 0, "live_offsets": {}}
            if loss.event == "topic_recreated" and not (log_now and log_now.ends):
                changes |= {
                    "written": False,
                    "keeps_rows": False,
                    "value_schemas": {},
                    "lost_schemas": {},
                    **_NO_SCHEMA,
                }
        was_written = state.written
        if loss and was_written:
            self._journal.note(loss.event, state.table, loss.message)
        if lost and lost.values:
            self._journal.note("schema_lost", state.table, f"{lost}, so its rows are sent again")
            readable = {each: text for each, text in state.value_schemas.items() if each not in lost.values}
            unreadable = state.lost_schemas | {each: state.value_schemas.get(each, "") for each in lost.values}
            changes = {"value_schemas": readable, "lost_schemas": unreadable, **_NO_SCHEMA} | changes
        capture.state = state.model_copy(update=changes)
        if state.seen:  # a new table's first state is stored later, once it is complete
            self._captures.store(capture.state)
        return bool((loss and was_written) or (lost and lost.values))

    def _note_absence(self, capture: Capture, event: JournalEvent, message: str) -> None:
        if capture.state.absence != message:
            self._journal.note(event, capture.state.table, message)
            self._end_jobs(capture, "is unfinished")
            self._captures.update(capture, phase="dropped" if event == "table_dropped" else "suspended", reason=message)
        elif event == "table_suspended":
            self._warn_once(message)
        self._logged.add(message)

    def _end_jobs(self, capture: Capture, how: str) -> None:
        state = capture.state
        if any(not job.sweep for job in state.jobs):
            message = f"The backfill of {state.table} {how}, so {state.topic} lacks rows"
            self._journal.note("backfill_failed", state.table, message)
        self._captures.update(capture, jobs=())

    def _note_changes(self, capture: Capture, discovered: DiscoveredTable, discovery: Discovery) -> None:
        match, table = discovered.match, discovered.table
        mapping, member = discovered.mapping, discovered.member
        assert table and mapping and member
        entry = capture.entry
        if capture.state.oid != table.oid and capture.state.jobs:
            self._end_jobs(capture, "ends, since another table has its name now")
        was = capture.state.model_copy(update={"table": match.name})
        seen = discovered.seen(member, was, discovery.ended_lsn)
        changes = list(catalog_changes.changes_since(was, seen, table, member))
        key = was.key_columns
        if key and was.oid != table.oid:
            key = capture.key(table.row_type, table)
        self._captures.update(
            capture,
            table=was.table,
            topic_chosen=bool(entry.topic),
            oid=table.oid,
            phase="streaming",
            key_columns=key,
            numbers=mapping.binding.numbers,
            withheld=mapping.binding.withheld,
            inherits=match.inherits,
            own_types=was.own_types | columns.user_defined_types(table.row_type),
            since_lsn=self._server.present_lsn() if catalog_changes.settings_changed(was.seen, seen) else was.since_lsn,
            seen=seen,
            earlier_columns=catalog_changes.earlier_columns(was, seen, self._tracker.confirm_lsn),
            streamed_fields=(),
            is_whole=was.is_whole or bool(was.seen and not was.jobs and was.written),
            **_hidden_values(was, seen, table, hides=capture.hides),
        )
        for change in changes:
            self._journal.note(change.event, was.table, change.message)
        if any(change.truncated for change in changes):
            self._captures.truncated(capture)
        # A table that a pattern has matched later may have had rows before we saw it.
        unannounced = not match.is_named and discovery.purpose is not Purpose.FIRST_START
        if was.seen or entry.backfill or unannounced:
            self._captures.plan_jobs(capture, *(job for change in changes for job in change.jobs))
        if discovered.previous_state and not was.seen and key:  # changes from before its last migration may yet come
            self._captures.plan_jobs(capture, SWEEP)
        if not entry.backfill:
            self._cancel_backfills(capture)
        if mapping.narrow_partition:
            self._journal.note_once("partition_identity", was.table, str(mapping.narrow_partition))

    def _cancel_backfills(self, capture: Capture) -> None:
        for job in capture.state.jobs:
            if not (job.sweep or job.requested):
                self._captures.end_job(capture, job)
                self._captures.say_backfill_is_needed(capture)

    def _warn_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("%s", message)


def _problems(discovery: Discovery, locked: Mapping[int, str]) -> Iterator[TableProblem]:
    for name in discovery.skipped:
        yield TableProblem(table=str(name), kind="skipped", message=_why_skipped(discovery, name))
    for each in discovery.tables:
        if each.table and each.mapping and (holder := locked.get(each.table.oid)):
            message = f"Waiting for a lock, to publish {each.match.name}: {holder} holds it"
            yield TableProblem(table=str(each.match.name), kind="waiting", message=message)
    for name, message in discovery.doubtful:
        yield TableProblem(table=str(name), kind="incomplete", message=message)
    for name, message in discovery.left_out:
        yield TableProblem(table=str(name), kind="withheld", message=message)


def _why_skipped(discovery: Discovery, name: TableName) -> str:
    problems = discovery.skipped[name]
    causes = " ".join(each.problem for each in problems)
    fixes = " ".join(each.fix for each in problems)
    return f"{name} is not captured. {causes}\n  Fix: {fixes}"


def _hidden_values(was: CaptureState, now: Seen, table: Table, *, hides: bool) -> dict[str, Any]:
    """The state fields by which a later discovery recognises another table that holds this one's hidden values."""
    if not hides:
        return {"hidden_names": (), "copies": ()}
    left = {was.oid, *(was.seen.partitions if was.seen else ())} - {table.oid, *now.partitions}
    return {
        "hidden_names": tuple(sorted({*was.hidden_names, *now.hidden})),
        "copies": tuple(dict.fromkeys((*was.copies, *sorted(left))))[-COPIES_MAX:],
    }
