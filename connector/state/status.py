"""The records of the status topic. Later releases may add fields, states and warnings."""

from typing import Literal

from pydantic import Field

from connector.state.base import Frozen, Stored
from connector.state.tables import Phase

INTERVAL_S = 5.0
SILENT_AFTER_S = 3 * INTERVAL_S + 5

State = Literal[
    "starting", "waiting", "standing_by", "streaming", "idle", "stuck", "retrying", "stopped", "failed", "gap"
]
# The most urgent first, since a status names only some of the problems.
TableProblemKind = Literal[
    "blocks_writes",
    "held",
    "failed",
    "suspended",
    "incomplete",
    "skipped",
    "paused",
    "waiting",
    "dropped",
    "unerased",
    "withheld",
]


class SlotStatus(Frozen):
    retained_bytes: int
    """The WAL that the server keeps for this slot."""
    headroom_bytes: int | None
    """How much more WAL may be written before the slot is lost. Null without max_slot_wal_keep_size."""
    seconds_left: float | None = None
    """Until then, at the pace of the last minutes. Null while the headroom does not shrink."""


class PreparedTransaction(Frozen):
    gid: str
    age_s: float


class Failover(Frozen):
    survives: Literal["yes", "no", "unknown"]
    """Whether the stream would resume exactly if a standby were promoted now."""
    missing: tuple[str, ...] = ()

    @property
    def in_words(self) -> str:
        verdict = {"yes": "would", "no": "would not", "unknown": "may or may not"}[self.survives]
        return f"The slot {verdict} survive a failover" + (f". Missing: {'; '.join(self.missing)}" * bool(self.missing))


class JobStatus(Frozen):
    job: str
    rows: int
    estimate: int | None
    rows_per_second: float
    seconds_left: float | None
    waits_for: str | None


class TableProblem(Frozen):
    """What keeps one table's topic from following the table, or what harms the table's writers."""

    table: str
    """As schema.table."""
    kind: TableProblemKind
    """Later releases may add kinds."""
    message: str
    """The cause, and the fix where there is one."""


class TableStatus(Frozen):
    table: str
    topic: str
    phase: Phase
    rows: dict[str, int]
    """Since the process started, by operation: insert, update, delete, truncate and read."""
    bytes: int
    """Of their events."""
    last_event_ms: int | None
    """When the last of those changes committed, or that row was read."""
    lag_seconds: float | None
    """The age of its oldest held change, or else the connector's lag."""
    held_changes: int
    held_bytes: int
    waits_for: str | None


class Stop(Frozen):
    """A change in the stream that could not be published. `walferry check` tells it for as long as it would recur."""

    problem: str
    fix: str
    topic: str
    config: str
    """A hash of the settings that could end it."""
    size_bytes: int | None
    """It ends when the topic takes an event of this size."""
    avro_schema: str | None
    """It ends when the registry takes this schema for the topic."""


class Counts(Frozen):
    """Since the process started."""

    records: int
    commits: int
    restarts: int
    dead_letters: int


class Status(Stored):
    """One instance's state. The record's key is `instance`. What PostgreSQL did not answer is null."""

    name: str
    instance: str
    ts_ms: int
    state: State
    reason: str | None
    epoch: int | None
    delivered_lsn: int | None
    """Each transaction that commits below it is in Kafka."""
    lag_bytes: int | None
    lag_seconds: float | None
    catch_up_seconds: float | None
    """Until the lag is gone, at the pace of the last minutes. Null while it does not shrink."""
    spooled_bytes: int
    slot: SlotStatus | None
    prepared: tuple[PreparedTransaction, ...] | None
    """The database's undecided prepared transactions, the oldest first."""
    failover: Failover | None
    jobs: tuple[JobStatus, ...]
    counts: Counts
    warnings: tuple[str, ...]
    tables: tuple[TableProblem, ...] = ()
    """The problems of single tables: at most 50 of them."""
    table_problem_counts: dict[str, int] = Field(default={})
    """How many problems there are of each kind, with those that `tables` has no room for. An absent kind has none."""
    stop: Stop | None = None
    phase_counts: dict[str, int] = Field(default={})
    """How many tables are in each phase."""
    held_changes: int = 0
    held_bytes: int = 0
    held_limit_bytes: int | None = None
    by_table: tuple[TableStatus, ...] = ()
    """At most 100 tables: first those that do not flow, and then the others in turn."""
    config_error: str | None = None
    """Why the config file, as it is now, is not in use."""

    @property
    def has_ended(self) -> bool:
        return self.state in ("stopped", "failed", "gap")

    def is_silent(self, now_s: float) -> bool:
        return not self.has_ended and now_s - self.ts_ms / 1000 > SILENT_AFTER_S

    def is_present(self, now_s: float) -> bool:
        return not (self.has_ended or self.is_silent(now_s))

    def is_healthy(self, now_s: float) -> bool:
        return self.is_running(now_s) and self.state != "stuck" and not self.phase_counts.get("held")

    def is_running(self, now_s: float) -> bool:
        return self.state in ("streaming", "idle", "stuck") and not self.is_silent(now_s)
