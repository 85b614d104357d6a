import pytest

from connector.delivery import resume
from connector.errors import Gap
from connector.model.server import ServerIdentity, Slot, Timeline
from tests.support.values import checkpoint

TWICE_PROMOTED = ServerIdentity("1", (Timeline(1, 0), Timeline(2, 500), Timeline(4, 900)), "db", 2000, 18)


def continued(*, two_phase=False, **fields):
    slot = Slot("pgoutput", "db", 100, False, two_phase, True, None)
    return resume.continued(checkpoint(**fields), TWICE_PROMOTED, slot, publication_exists=True)


@pytest.mark.parametrize(("confirm_lsn", "resumes_at"), [(500, 500), (1500, 500), (499, 499)])
def test_the_stream_resumes_at_the_switch_at_the_latest(confirm_lsn, resumes_at):
    after = continued(published_lsn=min(500, confirm_lsn), confirm_lsn=confirm_lsn)
    assert (after.timeline, after.timeline_lsn, after.confirm_lsn, after.held_lsn) == (4, 900, resumes_at, None)


def test_a_rollback_past_the_switch_does_not_release_a_prepared_transaction():
    assert continued(two_phase=True, published_lsn=400, confirm_lsn=600).slot_lsn == 100


@pytest.mark.parametrize(
    "fields",
    [
        pytest.param({"published_lsn": 501, "confirm_lsn": 501}, id="published past the switch"),
        pytest.param({"published_lsn": 500, "confirm_lsn": 400, "position": (500, 1, 0)}, id="cut at the switch"),
        pytest.param({"timeline": 3, "timeline_lsn": 600, "confirm_lsn": 700}, id="a sibling timeline"),
        pytest.param({"timeline": 4, "timeline_lsn": 800, "confirm_lsn": 950}, id="another with the same number"),
        pytest.param({"timeline": 5, "timeline_lsn": 950, "confirm_lsn": 990}, id="the old primary"),
    ],
)
def test_another_history_is_a_gap(fields):
    with pytest.raises(Gap, match="timeline"):
        continued(**fields)
