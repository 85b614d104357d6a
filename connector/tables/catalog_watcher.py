"""The catalog watch: notices what the stream does not say, journals it, and plans what mends it.

It runs between source transactions. What it saw is stored in the same Kafka transaction as the jobs that it
planned, so a change is acted on once, also one that was made while the connector was down.

Shown by tests/system/test_watch.py.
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
from connector.tables.discovered import Candidate, Fit
from connector.tables.discovery import Survey, Surveyor
from connector.tables.jobs import BACKFILL, SWEEP

log = logging.getLogger(__name__)

INTERVAL_S = 3.0
SOON_S = 0.5  # after the stream has shown a change
LONG_WAIT_EVERY = 20
COPIES_MAX = 1000


class Watch:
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
        self._looked_at: float | None = None
        self._said: set[str] = set()
        self._locked_looks = 0
        self.problems: list[TableProblem] = []  # replaced whole, since another thread reads it

    @property
    def is_settled(self) -> bool:
        return not (self._locked_looks or self._captures.look_is_due)

    def tick(self, now: float) -> None:
        self._looked_at = now if self._looked_at is None else self._looked_at
        if now - self._looked_at < (SOON_S if self._captures.look_is_due else INTERVAL_S):
            return
        self._looked_at = now
        if not self.is_settled or self._surveyor.digest(self._captures.states) != self._digest:
            survey = self._surveyor.survey(self._captures.states, first_start=False)
            if survey.missing_topics & self._captures.active.keys():
                raise Transient(f"The topic {min(survey.missing_topics)} was deleted")
            self._surveyor.establish(survey, long_wait=self._locked_looks % LONG_WAIT_EVERY == 2)
            self.take_in(survey)

    def take_in(self, survey: Survey, lost_schemas: Sequence[losses.LostSchemas] = ()) -> None:
        if survey.batch_limit and survey.batch_limit < self._batch_bytes:
            raise Transient(f"A topic takes at most {survey.batch_limit} bytes at once, so batches must be smaller")
        self._digest, self._captures.look_is_due = survey.digest, False
        self._locked_looks = self._locked_looks + 1 if survey.locked else 0
        self._report(survey)
        lost = {each.state.topic: each for each in lost_schemas}
        captures = [self._capture(each, survey, lost.get(each.choice.topic)) for each in survey.candidates]
        self._captures.activate(filter(None, captures))
        for state in list(self._captures.states.values()):
            if state.captured and state.topic not in self._captures.active:
                self._journal.note("table_removed", state.table, f"{state.table} no longer goes to {state.topic}")
                self._captures.store(state.model_copy(update={"captured": False, "jobs": ()}))
        self._on_change()

    def _report(self, survey: Survey) -> None:
        self.problems = list(_problems(survey))
        for warning in (*survey.warnings, *(each.message for each in self.problems if each.kind != "skipped")):
            if self._is_news(warning):
                log.warning("%s", warning)
        for name in survey.skipped:
            if self._is_news(message := _why_skipped(survey, name)):
                self._journal.note("table_skipped", name, message)

    def _capture(self, candidate: Candidate, survey: Survey, lost: losses.LostSchemas | None) -> Capture | None:
        choice, table, state = candidate.choice, candidate.table, candidate.state
        if not state or not (state.captured or candidate.member):
            return None
        wanted = columns.configured(self._settings, choice.entry)
        capture = self._captures.active.get(state.topic) or Capture(choice.entry, wanted, state, table, False)
        capture.entry, capture.wanted, capture.table = choice.entry, wanted, table
        capture.published, capture.looked_lsn = bool(candidate.member), survey.began_lsn
        was_lost = self._note_losses(capture, survey, lost)
        if not table:
            fate = "was replaced by a table that is left out" if choice.info else "was dropped"
            self._absent(capture, "table_dropped", f"{choice.name} {fate}. {state.topic} keeps its rows")
        elif candidate.suspension:
            where = "must leave the publication" if table.oid in survey.locked else "is out of the publication for now"
            self._absent(capture, "table_suspended", f"{choice.name} {where}. {candidate.suspension}")
        elif candidate.fit and candidate.member:
            self._present(capture, candidate, table, candidate.fit, candidate.member, survey)
        if was_lost and not capture.state.absence:
            self._captures.update(capture, is_whole=False)
            self._captures.plan(capture, BACKFILL)
        if new_copies := [oid for oid in candidate.copies if oid not in capture.state.copies]:
            self._captures.update(capture, copies=(*capture.state.copies, *new_copies)[-COPIES_MAX:])
        return capture

    def _note_losses(self, capture: Capture, survey: Survey, lost: losses.LostSchemas | None) -> bool:
        """Whether the topic's rows must be sent again, after a loss in Kafka or in the registry."""
        state, changes = capture.state, dict[str, Any]()
        log_now, loss = survey.logs.get(state.topic), None
        if state.topic in survey.missing_topics:
            loss = losses.of_topic(state, None, only_compacted=False)
        elif log_now:
            loss = losses.of_topic(state, log_now, only_compacted=state.topic in survey.compacted)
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
        self, capture: Capture, candidate: Candidate, table: Table, fit: Fit, member: PublicationMember, survey: Survey
    ) -> None:
        choice, entry = candidate.choice, capture.entry
        if capture.state.oid != table.oid and capture.state.jobs:
            self._end_jobs(capture, "ends, since another table has its name now")
        was = capture.state.model_copy(update={"table": choice.name})
        seen = candidate.seen(member, was, survey.lsn)
        findings = list(catalog_changes.findings(was, seen, table, member))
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
            numbers=fit.binding.numbers,
            withheld=fit.binding.withheld,
            inherits=choice.inherits,
            own_types=was.own_types | columns.own_types(table.row_type),
            since_lsn=self._server.present_lsn() if catalog_changes.settings_changed(was.seen, seen) else was.since_lsn,
            seen=seen,
            earlier_columns=catalog_changes.earlier_columns(was, seen, self._tracker.confirm_lsn),
            streamed_fields=(),
            is_whole=was.is_whole or bool(was.seen and not was.jobs and was.value_schema_id is not None),
            absence=None,
            **_hidden_values(was, seen, table, hides=capture.hides),
        )
        for finding in findings:
            self._journal.note(finding.event, was.table, finding.message)
        if any(finding.truncated for finding in findings):
            self._captures.truncated(capture)
        unannounced = not choice.is_named and not survey.first_start  # it may have had rows before we saw it
        if was.seen or entry.backfill or unannounced:
            self._captures.plan(capture, *(job for finding in findings for job in finding.jobs))
        if candidate.earlier and not was.seen and key:  # changes from before its last migration may yet come
            self._captures.plan(capture, SWEEP)
        if not entry.backfill:
            self._call_off_backfills(capture)
        if fit.weak_partition and self._is_news(message := str(fit.weak_partition)):
            self._journal.note("partition_identity", was.table, message)

    def _call_off_backfills(self, capture: Capture) -> None:
        for job in capture.state.jobs:
            if not (job.sweep or job.requested):
                self._captures.end(capture, job)
                self._captures.say_backfill_is_needed(capture)

    def _is_news(self, message: str) -> bool:
        news = message not in self._said
        self._said.add(message)
        return news


def _problems(survey: Survey) -> Iterator[TableProblem]:
    for name in survey.skipped:
        yield TableProblem(table=str(name), kind="skipped", message=_why_skipped(survey, name))
    for each in survey.candidates:
        if each.table and each.fit and (holder := survey.locked.get(each.table.oid)):
            message = f"Waiting for a lock, to publish {each.choice.name}: {holder} holds it"
            yield TableProblem(table=str(each.choice.name), kind="waiting", message=message)
    for name, message in survey.doubtful:
        yield TableProblem(table=str(name), kind="incomplete", message=message)
    for name, message in survey.left_out:
        yield TableProblem(table=str(name), kind="withheld", message=message)


def _why_skipped(survey: Survey, name: TableName) -> str:
    problems = survey.skipped[name]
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
