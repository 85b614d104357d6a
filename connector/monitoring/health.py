"""Builds the status from the pipeline's stats and a probe of PostgreSQL, with the lag and the slot's time left."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, get_args

from connector.model.reads import JobProgress
from connector.monitoring.by_table import WAITS_FOR_CHARACTERS_MAX, TableStatuses
from connector.monitoring.failover import check_failover
from connector.ports import Probe
from connector.state.status import (
    Counts,
    JobStatus,
    State,
    Status,
    Stop,
    TableProblem,
    TableProblemKind,
    TableStatus,
)

STUCK_AFTER_S = 10.0
IDLE_AFTER_S = 4.0
TREND_S = 300.0
OLD_PREPARED_S = 300.0
SAMPLES_MAX = 20_000
JOBS_MAX = 50

_KINDS = get_args(TableProblemKind)
_ON_PURPOSE = ("paused", "unerased", "withheld")


class PipelineStats(NamedTuple):
    """A running pipeline at one moment."""

    epoch: int
    delivered_lsn: int
    commit_us: int | None  # the commit time of the transaction being processed, while there is a backlog
    kafka_wait_s: float
    standstill_s: float  # since the pipeline's loop last iterated
    spooled_bytes: int
    records: int
    commits: int
    dead_letters: int
    waits_for: str | None = None  # what the current change is waiting for


class Phase(NamedTuple):
    state: State
    reason: str | None = None
    stats: Callable[[], PipelineStats] | None = None
    earlier_records: int = 0  # totals of this process's earlier sessions
    earlier_commits: int = 0
    earlier_dead_letters: int = 0


class ProcessStats(NamedTuple):
    """The process at one moment."""

    phase: Phase
    stats: PipelineStats | None  # the last one, also when its session has ended
    jobs: Sequence[JobProgress]
    warnings: Sequence[str]
    restarts: int
    tables: Sequence[TableProblem] = ()
    stop: Stop | None = None
    by_table: TableStatuses = TableStatuses()
    config_error: str | None = None


class Trend:
    """Estimates when a shrinking amount will reach zero."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def seconds_left(self, now: float, amount: int | None) -> float | None:
        samples = self._samples
        if amount is None or (samples and amount > samples[0][1]):
            samples.clear()
        if amount is None:
            return None
        samples.append((now, amount))
        while now - samples[0][0] > TREND_S:
            samples.popleft()
        then, was = samples[0]
        return round(max(0, amount) * (now - then) / (was - amount)) if was > amount else None


class Health:
    def __init__(self, name: str, instance: str) -> None:
        self._name = name
        self._instance = instance
        self._undelivered: deque[tuple[float, int]] = deque()  # samples of (time, the server's flush LSN)
        self._headroom = Trend()
        self._lag = Trend()
        self._records = 0
        self._active_at = float("-inf")
        self._delivered_lsn = 0
        self._advanced_at = 0.0

    def status(self, now: float, process: ProcessStats, probe: Probe | None) -> Status:
        """Without `by_table`, which `with_tables` adds."""
        phase, stats, jobs = process.phase, process.stats, process.jobs
        live = stats if phase.stats else None
        counts = Counts(
            records=phase.earlier_records + (live.records if live else 0),
            commits=phase.earlier_commits + (live.commits if live else 0),
            restarts=process.restarts,
            dead_letters=phase.earlier_dead_letters + (live.dead_letters if live else 0),
        )
        if counts.records != self._records or jobs:
            self._records = counts.records
            self._active_at = now
        if stats and stats.delivered_lsn != self._delivered_lsn:
            self._delivered_lsn = stats.delivered_lsn
            self._advanced_at = now
        state, reason = self._running(now, live, probe) if live else (phase.state, phase.reason)
        lag_bytes = max(0, probe.flush_lsn - stats.delivered_lsn) if probe and stats else None
        lag_s = self._lag_s(now, stats, probe) if probe and stats else None
        slot = probe.slot if probe else None
        if slot:
            seconds_left = self._headroom.seconds_left(now, slot.headroom_bytes)
            if seconds_left is None and not live and slot.headroom_bytes is not None and lag_bytes and lag_s:
                seconds_left = round(max(0, slot.headroom_bytes) * lag_s / lag_bytes)  # at the rate the backlog grew
            slot = slot.model_copy(update={"seconds_left": seconds_left})
        problems = _problems(process)
        # A job's wait is usually brief, so it is no warning.
        lasting = [p.message for p in problems[:JOBS_MAX] if p in process.tables and p.kind not in _ON_PURPOSE]
        return Status(
            name=self._name,
            instance=self._instance,
            ts_ms=int(now * 1000),
            state=state,
            reason=reason,
            epoch=stats.epoch if stats else None,
            delivered_lsn=stats.delivered_lsn if stats else None,
            lag_bytes=lag_bytes,
            lag_seconds=lag_s,
            catch_up_seconds=self._lag.seconds_left(now, lag_bytes or None),
            spooled_bytes=live.spooled_bytes if live else 0,
            slot=slot,
            prepared=probe.prepared if probe else None,
            failover=check_failover(probe.failover) if probe and probe.failover else None,
            jobs=tuple(map(_job, jobs[:JOBS_MAX])),
            counts=counts,
            warnings=(
                *filter(None, [process.config_error]),
                *slot_warnings(probe),
                *lasting,
                *process.warnings[:JOBS_MAX],
            ),
            tables=tuple(problems[:JOBS_MAX]),
            table_problem_counts=dict(Counter(problem.kind for problem in problems)),
            stop=process.stop,
            phase_counts=dict(Counter(process.by_table.phases)),
            held_changes=process.by_table.held_changes,
            held_bytes=process.by_table.held_bytes,
            config_error=process.config_error,
        )

    def _running(self, now: float, stats: PipelineStats, probe: Probe | None) -> tuple[State, str | None]:
        if stats.kafka_wait_s >= STUCK_AFTER_S:
            return "stuck", f"Kafka has not acknowledged a transaction for {stats.kafka_wait_s:.0f} s"
        if stats.standstill_s >= STUCK_AFTER_S:
            cause = stats.waits_for or "an answer from the schema registry or from PostgreSQL"
            return "stuck", f"The stream has waited {stats.standstill_s:.0f} s for {cause}"
        if probe and probe.stream_waits_for and now - self._advanced_at >= STUCK_AFTER_S:
            return "stuck", f"The stream waits for {probe.stream_waits_for}"
        return "streaming" if now - self._active_at < IDLE_AFTER_S else "idle", None

    def _lag_s(self, now: float, stats: PipelineStats, probe: Probe) -> float:
        """The age of the oldest WAL that is known to be undelivered."""
        samples = self._undelivered
        if len(samples) < SAMPLES_MAX and (not samples or probe.flush_lsn > samples[-1][1]):
            samples.append((now, probe.flush_lsn))
        while samples and (samples[0][1] <= stats.delivered_lsn or samples[0][1] > probe.flush_lsn):
            samples.popleft()
        if not samples:
            return 0.0
        return round(max(0.0, now - min(samples[0][0], stats.commit_us / 1e6 if stats.commit_us else now)), 1)


def with_tables(status: Status, process: ProcessStats, indexes: Iterable[int]) -> Status:
    tables = map(process.by_table.status, indexes)
    return status.model_copy(update={"by_table": tuple(_completed(tables, status.lag_seconds, _problems(process)))})


def _problems(process: ProcessStats) -> list[TableProblem]:
    waiting = (
        TableProblem(table=job.table, kind="waiting", message=f"The {job.description} waits for {job.blocked_by}")
        for job in process.jobs
        if job.blocked_by
    )
    return sorted((*process.tables, *waiting), key=lambda problem: _KINDS.index(problem.kind))


def _completed(
    tables: Iterable[TableStatus], lag_s: float | None, problems: Sequence[TableProblem]
) -> Iterator[TableStatus]:
    waits = {each.table: each.message for each in reversed(problems) if each.kind in ("failed", "waiting")}
    for each in tables:
        lag = lag_s if each.lag_seconds is None else each.lag_seconds
        waits_for = each.waits_for or waits.get(each.table, "")[:WAITS_FOR_CHARACTERS_MAX] or None
        yield each.model_copy(update={"lag_seconds": lag, "waits_for": waits_for})


def _job(job: JobProgress) -> JobStatus:
    return JobStatus(
        job=job.description,
        rows=job.rows,
        estimate=job.estimate,
        rows_per_second=round(job.rows_per_second),
        seconds_left=job.seconds_left,
        waits_for=job.blocked_by,
    )


def slot_warnings(probe: Probe | None) -> Iterator[str]:
    """A warning's text stays the same for as long as it applies, so that the monitor logs it only once."""
    if not probe:
        return
    slot = probe.slot
    if slot and slot.headroom_bytes is not None and slot.headroom_bytes < slot.retained_bytes:
        yield "The slot has used over half of max_slot_wal_keep_size. Beyond that limit, the slot is lost"
    for each in probe.prepared:
        if each.age_s >= OLD_PREPARED_S:
            yield f"The prepared transaction {each.gid!r} has kept WAL for over {OLD_PREPARED_S / 60:g} minutes"
