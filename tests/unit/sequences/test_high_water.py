import pytest

from connector.model.names import TableName
from connector.model.sequences import SequenceValue
from connector.sequences.high_water import HighWaterMarks, Published

NAME = TableName("public", "s")


def take(marks, value, increment=1, logged=True):
    return marks.take({NAME: SequenceValue(value, increment, True, logged)}).get(NAME)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("floors", "polled", "is_reset"),
    [({}, 99, True), ({"public.s": 40}, 39, True), ({"public.s": 40}, 40, False), (None, 1, False)],
)
def test_at_a_start_only_a_value_behind_the_floor_is_a_reset(sign, floors, polled, is_reset):
    floors = floors and {name: sign * floor for name, floor in floors.items()}
    event = take(HighWaterMarks({NAME: Published(sign * 100, sign)}, floors), sign * polled, sign)
    assert event == (Published(sign * polled, sign, reset=True) if is_reset else None)


@pytest.mark.parametrize(("logged", "settled"), [(True, {}), (False, {"public.s": None})])
def test_a_value_becomes_the_floor_once_the_stream_has_passed_its_wal(logged, settled):
    marks = HighWaterMarks({}, None)
    assert take(marks, 10, logged=logged) == Published(10, 1)
    marks.mark(500)
    marks.settle(499)
    assert marks.floors() == {"public.s": None}
    marks.settle(500)
    assert marks.floors() == settled


def test_turning_around_is_a_reset():
    assert take(HighWaterMarks({NAME: Published(100, 1)}, None), 100, -1) == Published(100, -1, reset=True)


def test_the_furthest_value_follows_a_rename():
    other = TableName("public", "other")
    marks = HighWaterMarks({NAME: Published(100, 1)}, None)
    marks.follow({NAME: 7})
    assert take(marks, 68) is None, "a crash took it back"
    marks.follow({other: 7})
    assert marks.take({other: SequenceValue(69, 1, True, True)}) == {NAME: None, other: Published(100, 1)}
    assert marks.floors() == {"public.other": None}


def test_a_name_whose_new_sequence_is_unused_has_no_value():
    marks = HighWaterMarks({NAME: Published(100, 1)}, None)
    marks.follow({NAME: 7})
    marks.follow({NAME: 8})
    assert marks.take({NAME: SequenceValue(1, 1, False, True)}) == {NAME: None}
    assert take(marks, 1) == Published(1, 1)


def test_one_that_is_chosen_and_locked_keeps_its_value():
    marks = HighWaterMarks({NAME: Published(100, 1)}, None)
    marks.follow({NAME: 7})
    assert marks.take({}) == {}
