from collections import Counter

import pytest

from connector.demo.audit import Event, judge

ROWS = {"orders": {1: {"revision": 2}}}
LEDGER = Counter([("orders", 1, "c", 1), ("orders", 1, "u", 2)])
INSERT, UPDATE = Event("orders", 1, "c", {"revision": 1}), Event("orders", 1, "u", {"revision": 2})


@pytest.mark.parametrize(
    ("events", "faults"),
    [
        ([INSERT, UPDATE], (0, 0, 0)),
        ([UPDATE], (1, 0, 0)),
        ([INSERT, UPDATE, UPDATE], (0, 1, 0)),
        ([UPDATE, INSERT], (0, 0, 1)),
    ],
)
def test_the_demos_count_can_fail(events, faults):
    verdict = judge(events, LEDGER, ROWS)
    assert (verdict[2:], verdict.exact) == (faults, not any(faults))
