"""A PostgreSQL server, its replication slots and its standbys."""

from dataclasses import dataclass
from typing import NamedTuple

FAILOVER_SINCE, TWO_PHASE_SINCE = 17, 15  # versions of PostgreSQL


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
