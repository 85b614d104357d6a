import pytest

from connector.model.wal import Snapshot

NOW = 5 * 2**32 + 100


@pytest.mark.parametrize(
    ("age", "is_seen"),
    [(-1000, False), (0, False), (1, True), (7, False), (2**31 - 1, True), (2**31, True), (3 * 10**9, True)],
)
def test_a_snapshot_sees_a_held_change_from_before_half_of_all_ids(age, is_seen):
    snapshot = Snapshot(NOW, frozenset({NOW - 7}), 0)
    assert snapshot.sees_however_old((NOW - age) % 2**32) is is_seen
