"""The bounds that a read of a standby gets."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from connector.backfill.standby_reader import StandbyReader
from connector.model.wal import Snapshot


@pytest.mark.parametrize(("is_in_recovery", "high_lsn"), [(True, 150), (False, 200)])
def test_a_chunk_waits_for_all_that_its_server_can_have_shown(is_in_recovery, high_lsn):
    snapshots = iter([Snapshot(7, frozenset(), 100), Snapshot(9, frozenset(), 200)])
    primary = SimpleNamespace(snapshot=snapshots.__next__, flush_lsn=lambda: 150)
    standby = SimpleNamespace(
        is_in_recovery=is_in_recovery, replay_lsn=lambda: 100, reading=lambda _: nullcontext(SimpleNamespace())
    )
    with StandbyReader(primary, standby).reading(1) as reading:
        assert reading.snapshot == Snapshot(7, frozenset(), high_lsn)
