from types import SimpleNamespace

import pytest

from connector.cli.status import _without_replaced


def instance(age_s, *, is_running=True):
    return SimpleNamespace(ts_ms=100_000 - 1000 * age_s, is_running=lambda _: is_running)


@pytest.mark.parametrize(("other", "is_shown"), [(instance(15), False), (instance(15, is_running=False), True)])
def test_a_killed_instance_is_left_out_once_another_runs(other, is_shown):
    assert (other in _without_replaced([instance(1), other], 100)) == is_shown
    assert _without_replaced([other], 100) == [other]
