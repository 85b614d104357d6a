import pytest

from connector.config import Settings
from connector.delivery import resume
from connector.delivery.resume import Fault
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


SETTINGS = Settings.model_validate(
    {
        "name": "p",
        "postgres": {"dsn": "unused"},
        "tables": ["t"],
        "mask_secret": "a secret of some length",
        "kafka": {"bootstrap_servers": "unused"},
        "schema_registry": {"url": "http://unused"},
    }
)
SERVER = ServerIdentity("1", (Timeline(1, 0),), "db", 2000, 18)
FACTS = resume.StreamFacts(Slot("pgoutput", "db", 100, False, False, True, None), True, 1)


@pytest.mark.parametrize(
    ("fields", "faults", "continues"),
    [
        ({}, [], True),
        ({"name": "q"}, [Fault.OTHER_CONNECTOR], False),
        ({"format": "debezium"}, [Fault.OTHER_FORMAT], False),
        ({"system_id": "2"}, [Fault.OTHER_DATABASE], False),
        ({"publication": "q"}, [Fault.OTHER_SLOT], False),
        ({"confirm_lsn": 99}, [Fault.GAP], False),
        ({"recovering": True}, [Fault.UNFINISHED_RECOVERY], True),
        ({"state_count": 2, "mask_fingerprint": "other"}, [Fault.LOST_TABLE_STATE, Fault.OTHER_MASK], True),
    ],
)
def test_an_assessment_names_each_fault_and_says_whether_the_slot_could_go_on(fields, faults, continues):
    assessment = resume.assess(checkpoint(**{"confirm_lsn": 100} | fields), SETTINGS, SERVER, FACTS)
    assert (set(assessment.faults), assessment.continued is not None) == (set(faults), continues)
    assert assessment.first() is (assessment.faults[faults[0]] if faults else None)
