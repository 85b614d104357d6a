from types import SimpleNamespace

from connector.errors import Fatal
from connector.runtime.refused_topics import RefusedTopics


def test_a_refusal_whose_cause_is_gone_is_tried_once_more_and_no_further():
    topics = SimpleNamespace(check=lambda wanted: None)
    captures, holds = SimpleNamespace(active={}), SimpleNamespace(tables=list)
    refused, error = RefusedTopics(), Fatal("Topic authorization failed.", "grant it.")
    assert [refused.note(error, topics, [], captures, holds) for _ in range(2)] == [True, False]
