from typing import get_args

import pytest

from connector.state.tables import Hold, Phase, TableState
from connector.tables.lifecycle import HOLDING, TRANSITIONS, check_transition


def table(phase, **changes):
    hold = Hold(id="1/1", since_ms=0, lsn=0) if phase in HOLDING else None
    fields = {"id": "1", "table": ("s", "t"), "oid": 1, "topic": "t", "topic_chosen": False, "hold": hold}
    return TableState(phase=phase, **(fields | changes))


def test_each_phase_has_its_transitions():
    assert TRANSITIONS.keys() == set(get_args(Phase))


@pytest.mark.parametrize("phase", ["held", "paused"])
def test_a_hold_ends_only_by_a_replay(phase):
    with pytest.raises(RuntimeError, match=f"from {phase} to streaming"):
        check_transition(table(phase), table("streaming"))
    check_transition(table(phase), table("replaying"))
    check_transition(table("replaying"), table("streaming"))


def test_a_held_table_has_a_hold():
    with pytest.raises(RuntimeError, match="without a hold"):
        check_transition(table("streaming"), table("held", hold=None))
