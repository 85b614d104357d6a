"""Acts on changes in the catalog that the stream does not carry: journals them, and plans the jobs that repair them.

It runs between source transactions. What it saw is stored in the same Kafka transaction as the jobs that it
planned, so each change is acted on once, even one that was made while the connector was down.

Shown by tests/system/tables/test_catalog_watcher.py.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from connector import ports
from connector.config import Settings
from connector.delivery.journal import Journal
from connector.delivery.position import PositionTracker
from connector.errors import Fatal, Transient, collecting, together
from connector.model.names import TableName
from connector.model.records import TopicLog
from connector.model.tables import CatalogVersions, Table
from connector.state.journal import JournalEvent
from connector.state.status import TableProblem
from connector.state.tables import CaptureState, Seen
from connector.tables import catalog_changes, columns, losses
from connector.tables.background_discovery import BackgroundDiscovery, Finished
from connector.tables.captures import Capture, Captures, hidden_values_remain
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose
from connector.tables.discovery import Discoverer
from connector.tables.holds import Holds
from connector.tables.jobs import BACKFILL, SWEEP
from connector.tables.provisioning import Provisioned, Provisioner

log = logging.getLogger(__name__)

RETRY_S = 3.0  # for a table that is locked, or that Kafka or the registry has refused
SOON_S = 0.5  # the interval after the stream has shown a change
LONG_WAIT_EVERY = 20  # in rounds that find a table locked. Only a long wait makes PostgreSQL cancel an autovacuum.
COPIES_MAX = 1000
FOREGROUND_TABLES_MAX = 100  # a discovery of so many takes less time than new connections
_WAS_UNPUBLISHED = "table_added", "table_swapped", "publication_changed"
_NO_SCHEMA = {"value_schema_id": None, "value_schema_hash": None}


class CatalogWatcher:
    def __init__(
        self,
        settings: Settings,
        discoverer: Discoverer,
        provisioner: Provisioner,
        captures: Captures,
        holds: Holds,
        journal: Journal,
        tracker: PositionTracker,
        server: ports.Server,
        batch_bytes: int,
        discover_apart: Callable[..., Finished],
    ) -> None:
        self._discover_apart = discover_apart
        self._background = BackgroundDiscovery()
        self._polled: CatalogVersions | None = None
        self._settings = settings
        self._discoverer = discoverer
        self._provisioner = provisioner
        self._captures = captures
        self._holds = holds
        self._journal = journal
        self._tracker = tracker
        self._server = server
        self._batch_bytes = batch_bytes
        self._last: Discovery | None = None
        self._discovered_at: float | None = None
        self._logged: set[str] = set()
        self._locked_rounds = 0
        self.problems: list[TableProblem] = []  # replaced whole, since another thread reads it
        self.left_out: list[Fatal] = []  # why tables that the config names are not captured

    @property
    def is_settled(self) -> bool:
        is_discovering = self._background.is_running or self._background.was_outdated
        return not (self._locked_rounds or self._captures.to_rediscover or is_discovering)

    def tick(self, now: float, polled: CatalogVersions | None) -> set[str] | None:
        """`polled` comes from the poller. After an update, returns the destinations of the unchanged captures."""
        last = self._last
        assert last
        if self._discovered_at is None:
            self._discovered_at = now
        self._polled = polled or self._polled
        if self._background.is_running:
            if not self._background.is_done:
                return None
            discovery = self._background.take(self._captures.states)
        else:
            discovery = self._discover(last, now) if self._is_due(last, now - self._discovered_at) else None
        if not discovery:
            return None
        known_topics = self._provisioner.known_topics
        if self._settings.holds_tables:
            discovery.warn_of_missing_tables()
        discovery.raise_problems()
        written = {capture.state.topic for capture in self._captures.active.values()}
        if unlisted := discovery.missing_topics & known_topics.keys() & written:
            raise Transient(f"The topic {min(unlisted)} was deleted, or this user may no longer see it")
        long_wait = self._locked_rounds % LONG_WAIT_EVERY == 2
        self.apply(discovery, self._provisioner.provision(discovery, long_wait=long_wait))
        return {each.match.destination for each in discovery.tables if each.is_unchanged}

    def _is_due(self, last: Discovery, waited_s: float) -> bool:
        polled, self._polled = self._polled, None
        if self._background.was_outdated or (polled and polled != last.versions):
            return True
        if self._locked_rounds or last.must_be_repeated:
            return waited_s >= (SOON_S if self._captures.to_rediscover else RETRY_S)
        return bool(self._captures.to_rediscover) and waited_s >= SOON_S

    def _discover(self, last: Discovery, now: float) -> Discovery | None:
        """None if it goes on in the background."""
        self._discovered_at = now
        states, stale = self._captures.states, self._captures.to_rediscover
        self._captures.to_rediscover = set()
        earlier = self._last = replace(
            last, tables=[each for each in last.tables if each.match.destination not in stale]
        )
        known_topics = dict(self._provisioner.known_topics)
        if len(states) <= FOREGROUND_TABLES_MAX or not self._background.may_try:
            self._background.forget_tries()
            return self._discoverer.discover(states, Purpose.RUNNING, known_topics=known_topics, earlier=earlier)
        self._background.start(partial(self._discover_apart, known_topics=known_topics, earlier=earlier), states)
        return None

    def apply(
        self, discovery: Discovery, provisioned: Provisioned, lost_schemas: Sequence[losses.LostSchemas] = ()
    ) -> None:
        """Makes the discovered tables the captured ones, and acts on all that has changed about them."""
        batch_limit = provisioned.batch_limit
        if batch_limit and batch_limit < self._batch_bytes:
            raise Transient(f"A topic takes at most {batch_limit} bytes at once, so batches must be smaller")
        self._last = discovery
        self._locked_rounds = self._locked_rounds + 1 if provisioned.locked else 0
        self._report(discovery, provisioned.locked)
        lost = {each.state.destination: each for each in lost_schemas}
        captures = [
            self._capture(each, discovery, provisioned, lost.get(each.match.destination)) for each in discovery.tables
        ]
        self._captures.activate(filter(None, captures))
        for each in discovery.tables:
            self._hand_over_hold(each)
        for state in list(self._captures.states.values()):
            if state.captured and state.destination not in self._captures.active:
                self._journal.note("table_removed", state.table, f"{state.table} no longer goes to {state.topic}")
                self._note_values_left_behind(state, state.hidden_values)
                self._holds.drop(state)
                self._captures.remove(state)

    def _hand_over_hold(self, discovered: DiscoveredTable) -> None:
        earlier = discovered.previous_state and self._captures.states[discovered.previous_state.destination]
        if not (earlier and earlier.hold) or earlier.destination in self._captures.active:
            return
        if not (capture := self._captures.active.get(discovered.match.destination)):
            raise Transient(f"{earlier.table} is locked, so its held changes cannot pass to its new topic yet")
        self._journal.note("table_removed", earlier.table, f"{earlier.table} no longer goes to {earlier.topic}")
        self._holds.hand_over(earlier, capture)

    def _report(self, discovery: Discovery, locked: Mapping[int, str]) -> None:
        self.problems = list(_problems(discovery, locked))
        for warning in (*discovery.warnings, *(each.message for each in self.problems if each.kind != "skipped")):
            self._warn_once(warning)
        self.left_out = [problem for name in discovery.wanted_by_name for problem in discovery.skipped[name]]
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
        active = self._captures.active.get(state.destination)
        if active and discovered.is_unchanged and discovered.member and not (active.fault or discovered.copies):
            return active
        discovered.is_unchanged = False
        wanted = columns.configured(self._settings, match.entry)
        capture = active or Capture(match.entry, wanted, state, table, published=False)
        self._captures.reschedule(capture)
        capture.entry = match.entry
        capture.wanted = wanted
        capture.table = table
        capture.published = bool(discovered.member)
        capture.discovered_lsn = discovery.began_lsn
        loss = provisioned.lost_topics.get(state.destination)
        if state.topic in discovery.missing_topics:
            loss = losses.deleted(state.topic)
        was_lost = self._note_losses(capture, provisioned.logs.get(state.topic), loss, lost)
        if not table:
            fate = "was replaced by a table that is left out" if match.info else "was dropped"
            if match.has_left:
                fate = "has become a partition, or has lost its parent"
            self._note_absence(capture, "table_dropped", f"{match.name} {fate}. {state.topic} keeps its rows")
        elif discovered.suspension:
            is_locked = table.oid in provisioned.locked
            where = "must leave the publication" if is_locked else "is out of the publication for now"
            self._note_absence(capture, "table_suspended", f"{match.name} {where}. {discovered.suspension}")
        elif discovered.mapping and discovered.member:
            with collecting(discovered.problems):
                self._note_changes(capture, discovered, discovery)
        capture.fault = together(discovered.problems)
        if capture.fault:
            self._holds.hold(capture, capture.fault, retry_in_s=0)
            if discovered.table and discovered.binding:
                self._captures.update(
                    capture, **catalog_changes.columns_during_fault(capture.state, discovered.binding)
                )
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
                    "hidden_values": (),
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
            if hold := capture.state.hold:
                self._captures.update(capture, hold=hold.model_copy(update={"absence": message}))
            else:
                phase = "dropped" if event == "table_dropped" else "suspended"
                self._captures.update(capture, phase=phase, reason=message)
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
        key = capture.state.key_columns
        if key and capture.state.oid != table.oid:
            key = capture.key(table.row_type, table)  # first, since it raises for another key
        if capture.state.oid != table.oid and capture.state.jobs:
            self._end_jobs(capture, "ends, since another table has its name now")
        was = capture.state.model_copy(update={"table": match.name})
        seen = discovered.seen(member, was, discovery.ended_lsn)
        changes = list(catalog_changes.changes_since(was, seen, table, member))
        self._captures.update(
            capture,
            table=was.table,
            topic_chosen=match.to.is_chosen,
            log_reason=discovered.log_reason,
            oid=table.oid,
            phase=was.phase if was.hold else "streaming",
            hold=was.hold and was.hold.model_copy(update={"absence": None}),
            key_columns=key,
            numbers=mapping.binding.numbers,
            withheld=mapping.binding.withheld,
            inherits=match.inherits,
            own_types=was.own_types | columns.user_defined_types(table.row_type),
            since_lsn=self._server.present_lsn() if catalog_changes.settings_changed(was.seen, seen) else was.since_lsn,
            seen=seen,
            earlier_columns=catalog_changes.earlier_columns(
                was, seen, was.hold.lsn if was.hold else self._tracker.confirm_lsn
            ),
            streamed_fields=(),
            is_whole=was.is_whole or bool(was.seen and not was.jobs and was.written),
            **_hidden_values(was, seen, table, hides=capture.hides),
        )
        self._note_hidden_values(capture, was.seen, seen, is_same_table=was.oid == table.oid)
        for change in changes:
            self._journal.note(change.event, was.table, change.message)
        if any(change.truncated for change in changes):
            self._captures.truncated(capture)
        # A table that a pattern has matched later may have had rows before we saw it.
        unannounced = not match.is_named and discovery.purpose is not Purpose.FIRST_START
        if was.seen or entry.backfill or unannounced:
            is_first = not was.seen and self._may_have_first_backfill(capture, discovery)
            jobs = (job for change in changes for job in change.jobs)
            self._captures.plan_jobs(capture, *jobs, for_logs_too=is_first)
        is_new = unannounced and not (discovered.previous_state or capture.state.jobs)
        if was.is_outbox:
            self._note_outbox_gaps(capture, was.seen, changes, is_new=is_new)
        if was.log_reason and not capture.state.log_reason:
            self._captures.plan_jobs(capture, BACKFILL, SWEEP)
        if (previous := discovered.previous_state) and previous.seen and previous.written and previous.oid == table.oid:
            self._note_values_left_behind(previous, catalog_changes.newly_hidden(previous.seen, seen))
        if discovered.previous_state and not was.seen and key:  # changes from before its last migration may yet come
            self._captures.plan_jobs(capture, SWEEP)
        if not entry.backfill:
            self._cancel_backfills(capture)
        if capture.state.log_reason or entry.drops_deletes:
            for sweep in [job for job in capture.state.jobs if job.sweep]:
                self._captures.end_job(capture, sweep)
        if mapping.narrow_partition:
            self._journal.note_once("partition_identity", was.table, str(mapping.narrow_partition))

    def _note_outbox_gaps(
        self, capture: Capture, was: Seen | None, changes: Sequence[catalog_changes.CatalogChange], *, is_new: bool
    ) -> None:
        """An outbox is not backfilled, so it lacks the events from any time when it was not published."""
        state = capture.state
        assert state.seen
        if was.where == state.seen.where if was else is_new:
            for change in (change for change in changes if change.event in _WAS_UNPUBLISHED):
                self._captures.say_events_may_be_missing(capture, change.message)
        elif not (was or state.jobs or state.takeover):
            message = "The outbox %s is published from now on. Earlier rows are sent only by `walferry backfill`"
            log.warning(message, state.table)

    def _may_have_first_backfill(self, capture: Capture, discovery: Discovery) -> bool:
        """An outbox's rows may have been sent before: under another template, by Debezium, or in a lost state."""
        state = capture.state
        if not state.is_outbox:
            return True
        others = (each for each in self._captures.states.values() if each.is_outbox and each.id != state.id)
        was_outbox = any(each.table == state.table or each.oid == state.oid for each in others)
        return capture.entry.backfill and not was_outbox and discovery.purpose is not Purpose.RECOVERY

    def _note_hidden_values(self, capture: Capture, was: Seen | None, now: Seen, *, is_same_table: bool) -> None:
        state = capture.state
        newly = catalog_changes.newly_hidden(was, now) if was and state.written and is_same_table else []
        if state.is_outbox:  # `walferry erase` cannot help there
            self._note_values_left_behind(state, newly)
            return
        if names := [name for name in newly if name not in state.hidden_values]:
            self._captures.update(capture, hidden_values=(*state.hidden_values, *names))
            self._journal.note("hidden_values_remain", state.table, hidden_values_remain(capture.state))

    def _note_values_left_behind(self, state: CaptureState, hidden: Sequence[str]) -> None:
        """For a topic that the table leaves. `walferry erase` cannot help there."""
        if names := " and ".join(f'"{name}"' for name in hidden):
            message = f"Earlier events in {state.topic} still have the values of {names}. To remove them, delete it"
            self._journal.note("hidden_values_remain", state.table, message)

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
