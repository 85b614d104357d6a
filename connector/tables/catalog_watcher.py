"""The catalog watch: notices what the stream does not say, journals it, and plans what mends it.

It runs between source transactions. What it saw is stored in the same Kafka transaction as the jobs that it
planned, so a change is acted on once, also one that was made while the connector was down.

Shown by tests/system/tables/test_catalog_watcher.py.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from connector import ports
from connector.config import Settings
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.errors import Transient
from connector.model.names import TableName
from connector.model.publication import PublicationMember
from connector.model.tables import Table
from connector.state.journal import JournalEvent
from connector.state.status import TableProblem
from connector.state.tables import Seen, TopicState
from connector.tables import catalog_changes, columns, losses
from connector.tables.captures import Capture, Captures
from connector.tables.discovered import DiscoveredTable, TableMapping
from connector.tables.discovery import Discovery, Surveyor
from connector.tables.jobs import BACKFILL, SWEEP

log = logging.getLogger(__name__)

INTERVAL_S = 3.0
SOON_S = 0.5  # after the stream has shown a change
LONG_WAIT_EVERY = 20
COPIES_MAX = 1000


class CatalogWatcher:
    def __init__(
        self,
        settings: Settings,
        surveyor: Surveyor,
        captures: Captures,
        journal: Journal,
        tracker: PositionTracker,
        server: ports.Server,
        batch_bytes: int,
        on_change: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._surveyor = surveyor
        self._captures = captures
        self._journal = journal
        self._tracker = tracker
        self._server = server
        self._batch_bytes = batch_bytes
        self._on_change = on_change
        self._digest: object = None
        self._discovered_at: float | None = None
        self._said: set[str] = set()
        self._locked_rounds = 0
        self.problems: list[TableProblem] = []  # replaced whole, since another thread reads it

    @property
    def is_settled(self) -> bool:
        return not (self._locked_rounds or self._captures.discovery_is_due)

    def tick(self, now: float) -> None:
        self._discovered_at = now if self._discovered_at is None else self._discovered_at
        if now - self._discovered_at < (SOON_S if self._captures.discovery_is_due else INTERVAL_S):
            return
        self._discovered_at = now
        if not self.is_settled or self._surveyor.digest(self._captures.states) != self._digest:
            discovery = self._surveyor.discovery(self._captures.states, first_start=False)
            if discovery.missing_topics & self._captures.active.keys():
                raise Transient(f"The topic {min(discovery.missing_topics)} was deleted")
            self._surveyor.establish(discovery, long_wait=self._locked_rounds % LONG_WAIT_EVERY == 2)
            self.take_in(discovery)

    def take_in(self, discovery: Discovery, lost_schemas: Sequence[losses.LostSchemas] = ()) -> None:
        if discovery.batch_limit and discovery.batch_limit < self._batch_bytes:
            raise Transient(f"A topic takes at most {discovery.batch_limit} bytes at once, so batches must be smaller")
        self._digest, self._captures.discovery_is_due = discovery.digest, False
        self._locked_rounds = self._locked_rounds + 1 if discovery.locked else 0
        self._report(discovery)
        lost = {each.state.topic: each for each in lost_schemas}
        captures = [self._capture(each, discovery, lost.get(each.match.topic)) for each in discovery.tables]
        self._captures.activate(filter(None, captures))
        for state in list(self._captures.states.values()):
            if state.captured and state.topic not in self._captures.active:
                self._journal.note("table_removed", state.table, f"{state.table} no longer goes to {state.topic}")
                self._captures.store(state.model_copy(update={"captured": False, "jobs": ()}))
        self._on_change()

    def _report(self, discovery: Discovery) -> None:
        self.problems = list(_problems(discovery))
        for warning in (*discovery.warnings, *(each.message for each in self.problems if each.kind != "skipped")):
            if self._is_news(warning):
                log.warning("%s", warning)
        for name in discovery.skipped:
            self._journal.note_once("table_skipped", name, _why_skipped(discovery, name))

    def _capture(
        self, discovered: DiscoveredTable, discovery: Discovery, lost: losses.LostSchemas | None
    ) -> Capture | None:
        match, table, state = discovered.match, discovered.table, discovered.state
        if not state or not (state.captured or discovered.member):
            return None
        wanted = columns.configured(self._settings, match.entry)
        capture = self._captures.active.get(state.topic) or Capture(match.entry, wanted, state, table, False)
        capture.entry, capture.wanted, capture.table = match.entry, wanted, table
        capture.published, capture.discovered_lsn = bool(discovered.member), discovery.began_lsn
        was_lost = self._note_losses(capture, discovery, lost)
        if not table:
            fate = "was replaced by a table that is left out" if match.info else "was dropped"
            self._absent(capture, "table_dropped", f"{match.name} {fate}. {state.topic} keeps its rows")
        elif discovered.suspension:
            where = (
                "must leave the publication" if table.oid in discovery.locked else "is out of the publication for now"
            )
            self._absent(capture, "table_suspended", f"{match.name} {where}. {discovered.suspension}")
        elif discovered.mapping and discovered.member:
            self._present(capture, discovered, table, discovered.mapping, discovered.member, discovery)
        if was_lost and not capture.state.absence:
            self._captures.update(capture, is_whole=False)
            self._captures.plan_jobs(capture, BACKFILL)
        if new_copies := [oid for oid in discovered.copies if oid not in capture.state.copies]:
            self._captures.update(capture, copies=(*capture.state.copies, *new_copies)[-COPIES_MAX:])
        return capture

    def _note_losses(self, capture: Capture, discovery: Discovery, lost: losses.LostSchemas | None) -> bool:
        """Whether the topic's rows must be sent again, after a loss in Kafka or in the registry."""
        state, changes = capture.state, dict[str, Any]()
        log_now = discovery.logs.get(state.topic)
        loss = discovery.lost_topics.get(state.topic)
        if state.topic in discovery.missing_topics:
            loss = losses.deleted(state.topic)
        if log_now or loss:
            changes["topic_id"] = log_now.id if log_now else None
        if loss:
            changes |= {"starts": log_now.starts if log_now else 0, "live_offsets": {}}
            if loss.event == "topic_recreated" and not (log_now and log_now.ends):
                changes |= {"value_schema_id": None, "value_schemas": {}, "lost_schemas": {}, "keeps_rows": False}
        was_written = state.value_schema_id is not None
        if loss and was_written:
            self._journal.note(loss.event, state.table, loss.message)
        if lost and lost.values:
            self._journal.note("schema_lost", state.table, f"{lost}, so its rows are sent again")
            readable = {each: text for each, text in state.value_schemas.items() if each not in lost.values}
            unreadable = state.lost_schemas | {each: state.value_schemas.get(each, "") for each in lost.values}
            changes = {"value_schema_id": 0, "value_schemas": readable, "lost_schemas": unreadable} | changes
        capture.state = state.model_copy(update=changes)
        if state.seen:  # a first state is stored whole, further on
            self._captures.store(capture.state)
        return bool((loss and was_written) or (lost and lost.values))

    def _absent(self, capture: Capture, event: JournalEvent, message: str) -> None:
        if capture.state.absence != message:
            self._journal.note(event, capture.state.table, message)
            self._end_jobs(capture, "is unfinished")
            self._captures.update(capture, absence=message)
        elif event == "table_suspended" and self._is_news(message):
            log.warning("%s", message)
        self._said.add(message)

    def _end_jobs(self, capture: Capture, how: str) -> None:
        state = capture.state
        if any(not job.sweep for job in state.jobs):
            message = f"The backfill of {state.table} {how}, so {state.topic} lacks rows"
            self._journal.note("backfill_failed", state.table, message)
        self._captures.update(capture, jobs=())

    def _present(
        self,
        capture: Capture,
        discovered: DiscoveredTable,
        table: Table,
        mapping: TableMapping,
        member: PublicationMember,
        discovery: Discovery,
    ) -> None:
        match, entry = discovered.match, capture.entry
        if capture.state.oid != table.oid and capture.state.jobs:
            self._end_jobs(capture, "ends, since another table has its name now")
        was = capture.state.model_copy(update={"table": match.name})
        seen = discovered.seen(member, was, discovery.lsn)
        changes = list(catalog_changes.changes_since(was, seen, table, member))
        key = was.key
        if key and was.oid != table.oid:
            key = key.model_copy(update={"columns": capture.key(table.row_type, table)})
        self._captures.update(
            capture,
            table=was.table,
            topic_chosen=bool(entry.topic),
            oid=table.oid,
            captured=True,
            key=key,
            numbers=mapping.binding.numbers,
            withheld=mapping.binding.withheld,
            inherits=match.inherits,
            own_types=was.own_types | columns.user_defined_types(table.row_type),
            since_lsn=self._server.present_lsn() if catalog_changes.settings_changed(was.seen, seen) else was.since_lsn,
            seen=seen,
            earlier_columns=catalog_changes.earlier_columns(was, seen, self._tracker.confirm_lsn),
            streamed_fields=(),
            is_whole=was.is_whole or bool(was.seen and not was.jobs and was.value_schema_id is not None),
            absence=None,
            **_hidden_values(was, seen, table, hides=capture.hides),
        )
        for change in changes:
            self._journal.note(change.event, was.table, change.message)
        if any(change.truncated for change in changes):
            self._captures.truncated(capture)
        unannounced = not match.is_named and not discovery.first_start  # it may have had rows before we saw it
        if was.seen or entry.backfill or unannounced:
            self._captures.plan_jobs(capture, *(job for change in changes for job in change.jobs))
        if discovered.earlier and not was.seen and key:  # changes from before its last migration may yet come
            self._captures.plan_jobs(capture, SWEEP)
        if not entry.backfill:
            self._call_off_backfills(capture)
        if mapping.narrow_partition:
            self._journal.note_once("partition_identity", was.table, str(mapping.narrow_partition))

    def _call_off_backfills(self, capture: Capture) -> None:
        for job in capture.state.jobs:
            if not (job.sweep or job.requested):
                self._captures.end(capture, job)
                self._captures.say_backfill_is_needed(capture)

    def _is_news(self, message: str) -> bool:
        news = message not in self._said
        self._said.add(message)
        return news


def _problems(discovery: Discovery) -> Iterator[TableProblem]:
    for name in discovery.skipped:
        yield TableProblem(table=str(name), kind="skipped", message=_why_skipped(discovery, name))
    for each in discovery.tables:
        if each.table and each.mapping and (holder := discovery.locked.get(each.table.oid)):
            message = f"Waiting for a lock, to publish {each.match.name}: {holder} holds it"
            yield TableProblem(table=str(each.match.name), kind="waiting", message=message)
    for name, message in discovery.doubtful:
        yield TableProblem(table=str(name), kind="incomplete", message=message)
    for name, message in discovery.left_out:
        yield TableProblem(table=str(name), kind="withheld", message=message)


def _why_skipped(discovery: Discovery, name: TableName) -> str:
    problems = discovery.skipped[name]
    causes, fixes = " ".join(each.problem for each in problems), " ".join(each.fix for each in problems)
    return f"{name} is not captured. {causes}\n  Fix: {fixes}"


def _hidden_values(was: TopicState, now: Seen, table: Table, *, hides: bool) -> dict[str, Any]:
    """What tells a later look that a table holds this one's hidden values."""
    if not hides:
        return {"hidden_names": (), "copies": ()}
    left = {was.oid, *(was.seen.partitions if was.seen else ())} - {table.oid, *now.partitions}
    return {
        "hidden_names": tuple(sorted({*was.hidden_names, *now.hidden})),
        "copies": tuple(dict.fromkeys((*was.copies, *sorted(left))))[-COPIES_MAX:],
    }
