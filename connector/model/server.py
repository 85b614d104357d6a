"""A PostgreSQL server, its replication slots and its standbys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

# The first versions of PostgreSQL on which these features are used.
FAILOVER_SINCE = 17
STANDBY_STREAM_SINCE = 16
TWO_PHASE_SINCE = 15


class Timeline(NamedTuple):
    number: int
    begin_lsn: int  # tells apart two promotions that took the same number


@dataclass(frozen=True, slots=True)
class ServerIdentity:
    system_id: str
    history: tuple[Timeline, ...]  # the oldest first, and the present one last
    database: str
    flush_lsn: int
    version: int

    @property
    def timeline(self) -> Timeline:
        return self.history[-1]


@dataclass(frozen=True, slots=True)
class Slot:
    plugin: str | None
    database: str | None
    confirmed_lsn: int
    lost: bool
    two_phase: bool
    failover: bool
    active_pid: int | None


class StreamOptions(NamedTuple):
    streaming: bool
    two_phase: bool
    messages: bool


class PrimaryFacts(NamedTuple):
    version: int
    failover_slot: bool
    awaited: list[str]  # synchronized_standby_slots
    physical_slots: Mapping[str, bool]  # and whether each is in use


class StandbyFacts(NamedTuple):
    syncs_slots: bool
    feedback: bool
    slot_name: str  # primary_slot_name
    has_our_slot: bool  # synced, not temporary and not invalidated
    awaited_but_missing: list[str]  # in its own synchronized_standby_slots


class FailoverFacts(NamedTuple):
    primary: PrimaryFacts
    standbys: Mapping[str, StandbyFacts | None]  # the DSN's other hosts; None if one does not answer as a standby
