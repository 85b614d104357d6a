"""The catalog watch: notices what the stream does not say, journals it, and plans what mends it.

It runs between source transactions. What it saw is stored in the same Kafka transaction as the jobs that it
planned, so a change is acted on once, also one that was made while the connector was down.

Shown by tests/system/test_watch.py.
"""

import logging
from collections.abc import Callable, Collection

from connector import ports
from connector.captures import Capture, Captures
from connector.config import Settings
from connector.core import columns, drift
from connector.core.journal import Journal
from connector.errors import Transient
from connector.model import Member, Table
from connector.state import JournalEvent, TopicState
from connector.survey import Candidate, Fit, Survey, Surveyor

log = logging.getLogger(__name__)

INTERVAL_S = 3.0
PATIENT_EVERY = 20


class Watch:
    def __init__(
        self,
        settings: Settings,
        surveyor: Surveyor,
        captures: Captures,
        journal: Journal,
        server: ports.Server,
        batch_bytes: int,
        on_change: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._surveyor = surveyor
        self._captures = captures
        self._journal = journal
        self._server = server
        self._batch_bytes = batch_bytes
        self._on_change = on_change
        self._digest: object = None
        self._looked_at: float | None = None
        self._said: set[str] = set()
        self._locked_looks = 0
        self._at_first_start = False

    @property
    def waits_for_a_lock(self) -> bool:
        return self._locked_looks > 0

    def tick(self, now: float) -> None:
        self._looked_at = now if self._looked_at is None else self._looked_at
        if now - self._looked_at < INTERVAL_S:
            return
        self._looked_at = now
        if self.waits_for_a_lock or self._surveyor.digest(self._captures.states) != self._digest:
            survey = self._surveyor.survey(self._captures.states, first_start=False)
            if survey.missing_topics & self._captures.active.keys():
                raise Transient(f"The topic {min(survey.missing_topics)} was deleted")
            self._surveyor.establish(survey, patient=self._locked_looks % PATIENT_EVERY == 2)
            self.take_in(survey, emptied=survey.missing_topics)

    def take_in(self, survey: Survey, *, emptied: Collection[str]) -> None:
        """`emptied` are topics that hold none of what was written to them."""
        if survey.batch_limit and survey.batch_limit < self._batch_bytes:
            raise Transient(f"A topic takes at most {survey.batch_limit} bytes at once, so batches must be smaller")
        self._digest, self._at_first_start = survey.digest, survey.first_start
        self._locked_looks = self._locked_looks + 1 if survey.locked else 0
        for warning in survey.warnings:
            if self._is_news(warning):
                log.warning("%s", warning)
        for name, problem in survey.skipped.items():
            if self._is_news(message := f"{name} is not captured. {problem}"):
                self._journal.note("table_skipped", name, message)
        captures = [capture for candidate in survey.candidates if (capture := self._capture(candidate, emptied))]
        self._captures.activate(captures)
        for state in list(self._captures.states.values()):
            if state.captured and state.topic not in self._captures.active:
                self._journal.note("table_removed", state.table, f"{state.table} no longer goes to {state.topic}")
                self._captures.store(state.model_copy(update={"captured": False, "jobs": ()}))
        self._on_change()

    def _capture(self, candidate: Candidate, emptied: Collection[str]) -> Capture | None:
        choice, table, state = candidate.choice, candidate.table, candidate.state
        if (
            candidate.fit
            and not candidate.member
            and self._is_news(wait := f"Waiting for a lock, to publish {choice.name}")
        ):
            log.warning("%s", wait)
        if not state or not (state.captured or candidate.member):
            return None
        wanted = columns.configured(self._settings, choice.entry)
        capture = self._captures.active.get(state.topic) or Capture(choice.entry, wanted, state, table, False)
        capture.entry, capture.wanted, capture.table = choice.entry, wanted, table
        capture.published = bool(candidate.member)
        if not table:
            self._absent(capture, "table_dropped", f"{choice.name} was dropped. {state.topic} keeps its rows")
        elif candidate.harm:
            self._absent(
                capture, "table_suspended", f"{choice.name} is out of the publication for now. {candidate.harm}"
            )
        elif candidate.fit and candidate.member:
            self._present(capture, candidate, table, candidate.fit, candidate.member)
        if state.topic in emptied and state.value_schema_id is not None:
            self._journal.note("topic_recreated", state.table, f"{state.topic} was deleted, and its events with it")
            self._captures.update(capture, value_schema_id=None)
            self._captures.plan(capture, drift.READ)
        return capture

    def _absent(self, capture: Capture, event: JournalEvent, message: str) -> None:
        if capture.state.absence != message:
            self._journal.note(event, capture.state.table, message)
            if any(not job.sweep for job in capture.state.jobs):
                unfinished = f"The backfill of {capture.state.table} is unfinished, so {capture.state.topic} lacks rows"
                self._journal.note("backfill_failed", capture.state.table, unfinished)
            self._captures.update(capture, absence=message, jobs=())
        elif event == "table_suspended" and self._is_news(message):
            log.warning("%s", message)
        self._said.add(message)

    def _present(self, capture: Capture, candidate: Candidate, table: Table, fit: Fit, member: Member) -> None:
        entry, was = capture.entry, capture.state.model_copy(update={"table": candidate.choice.name})
        seen = drift.see(table, fit.layout, member.token, entry.where, was.seen)
        findings = list(drift.findings(was, seen, table, truncates_delete=self._settings.on_truncate == "delete"))
        key = was.key
        if key and was.oid != table.oid:
            key = key.model_copy(update={"columns": capture.key(table.shape, table)})
        self._captures.update(
            capture,
            table=was.table,
            topic_chosen=bool(entry.topic),
            oid=table.oid,
            captured=True,
            key=key,
            numbers=fit.numbers,
            own_types=was.own_types | columns.own_types(table.shape),
            since_lsn=self._server.present_lsn() if drift.settings_changed(was.seen, seen) else was.since_lsn,
            topic_id=candidate.topic_id or was.topic_id,
            seen=seen,
            absence=None,
        )
        for finding in findings:
            self._journal.note(finding.event, was.table, finding.message)
        unannounced = candidate.choice.by_pattern and not self._at_first_start  # it may have had rows before we saw it
        for job in dict.fromkeys(job for finding in findings for job in finding.jobs):
            if was.seen or entry.backfill or unannounced:
                self._captures.plan(capture, job)
        if not entry.backfill:
            self._call_off_backfills(capture, was)
        if fit.weak_partition and self._is_news(message := str(fit.weak_partition)):
            self._journal.note("partition_identity", was.table, message)

    def _call_off_backfills(self, capture: Capture, was: TopicState) -> None:
        for job in was.jobs:
            if not (job.sweep or job.requested):
                self._captures.end(capture, job)
                self._captures.say_backfill_is_needed(capture.state)

    def _is_news(self, message: str) -> bool:
        news = message not in self._said
        self._said.add(message)
        return news
