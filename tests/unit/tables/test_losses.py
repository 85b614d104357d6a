from types import SimpleNamespace

import pytest

from connector.model.records import TopicLog
from connector.tables import losses

NO_ID = "A" * 22


@pytest.mark.parametrize(
    ("was", "now", "ends", "are_committed", "is_lost"),
    [
        ("one", "other", 5, True, True),
        ("one", "one", 0, True, False),
        (NO_ID, "one", 5, True, False),
        (NO_ID, NO_ID, 5, True, False),
        (NO_ID, NO_ID, 0, True, True),
        (NO_ID, NO_ID, 0, False, False),
    ],
)
def test_a_topic_without_an_id_is_lost_if_it_is_empty_again(was, now, ends, are_committed, is_lost):
    state = SimpleNamespace(topic="t", destination="t", topic_id=was, written=True, is_outbox=False, key=None, starts=0)
    topics = SimpleNamespace(only_compacted=set)
    assert (
        bool(losses.of_topics([state], {"t": TopicLog(now, 0, ends)}, topics, are_committed=are_committed)) == is_lost
    )
