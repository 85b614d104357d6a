"""Reads tables from a standby, under snapshots of the primary.

A standby cannot say which transactions its read saw. But two bounds are all that a chunk needs:

- The read sees at least what the low watermark sees. That is a snapshot of the primary, whose commits the standby has
  replayed before the read. The chunk leaves out the keys of all other transactions that were streamed. If the read saw
  one of those after all, nothing is lost, since the stream's event has the whole row.
- It sees at most what the primary has flushed just after. The chunk waits until the stream has all of that.

Shown by tests/simulation and tests/system/postgres/test_standby.py.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from connector import ports
from connector.errors import TableBusy, TableError
from connector.model.wal import Snapshot

REPLAY = "the standby to catch up with the primary"


class StandbyReader:
    def __init__(self, primary: ports.TableReader, standby: ports.Standby) -> None:
        self._primary = primary
        self._standby = standby
        self._watermark: Snapshot | None = None
        self._next: Snapshot | None = None  # it becomes the watermark once the standby has replayed it
        self._is_behind = False  # even the watermark

    @property
    def response_s(self) -> float:
        return self._standby.response_s

    def low_watermark(self) -> Snapshot:
        try:
            replay_lsn = self._standby.replay_lsn()
        except (TableBusy, TableError):  # no read can be made now, so none needs an older watermark
            self._next = None
            replay_lsn = None
        return self._advance(replay_lsn)

    def has_caught_up(self, snapshot: Snapshot) -> bool:
        """Also true while the standby is away, so that a read is tried and says why it fails."""
        watermark = self._watermark
        if not watermark or self._is_behind or watermark.progress < snapshot.progress:
            watermark = self.low_watermark()
        return not self._is_behind and watermark.progress >= snapshot.progress

    @contextmanager
    def reading(self, oid: int) -> Iterator[ports.TableSnapshot]:
        # Asked before each read, since a new connection may have reached another standby.
        watermark = self._advance(self._standby.replay_lsn())
        if self._is_behind:
            raise TableBusy(REPLAY)
        with self._standby.reading(oid) as reading:
            # After a failover it may be the primary itself, whose reads also see commits that are not flushed.
            high_lsn = self._primary.flush_lsn() if self._standby.is_in_recovery else self._primary.snapshot().high_lsn
            reading.snapshot = replace(watermark, high_lsn=max(watermark.high_lsn, high_lsn))
            yield reading

    def abort_if_blocking(self) -> None:
        self._standby.abort_if_blocking()

    def close(self) -> None:
        self._watermark = self._next = None
        self._standby.close()
        self._primary.close()

    def _advance(self, replay_lsn: int | None) -> Snapshot:
        following = self._next = self._next or self._primary.snapshot()
        if not self._watermark or replay_lsn is None or replay_lsn >= following.high_lsn:
            self._watermark = following
            self._next = None
        self._is_behind = replay_lsn is not None and replay_lsn < self._watermark.high_lsn
        if replay_lsn is not None and replay_lsn < following.high_lsn:
            self._primary.is_durable(following.high_lsn)  # a standby gets only what is flushed
        return self._watermark
