import pytest

from connector.core.extremes import Extremes, Published
from connector.model import SequenceValue, TableName

NAME = TableName("public", "s")


def take(extremes, value, increment=1, logged=True):
    return extremes.take({NAME: SequenceValue(value, increment, True, logged)}).get(NAME)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("floors", "polled", "is_reset"),
    [({}, 99, True), ({"public.s": 40}, 39, True), ({"public.s": 40}, 40, False), (None, 1, False)],
)
def test_at_a_start_only_a_value_behind_the_floor_is_a_reset(sign, floors, polled, is_reset):
    floors = floors and {name: sign * floor for name, floor in floors.items()}
    event = take(Extremes({NAME: Published(sign * 100, sign)}, floors), sign * polled, sign)
    assert event == (Published(sign * polled, sign, reset=True) if is_reset else None)


@pytest.mark.parametrize(("logged", "settled"), [(True, {}), (False, {"public.s": None})])
def test_a_value_becomes_the_floor_once_the_stream_has_passed_its_wal(logged, settled):
    extremes = Extremes({}, None)
    assert take(extremes, 10, logged=logged) == Published(10, 1)
    extremes.mark(500)
    extremes.settle(499)
    assert extremes.floors() == {"public.s": None}
    extremes.settle(500)
    assert extremes.floors() == settled


def test_turning_around_is_a_reset():
    assert take(Extremes({NAME: Published(100, 1)}, None), 100, -1) == Published(100, -1, reset=True)
