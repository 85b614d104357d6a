import pytest

from connector.config import Settings
from connector.config.settings import TopicRoute
from connector.config.topic_names import routed
from connector.errors import Fatal
from connector.model.names import TableName
from connector.state.topics import InternalTopics
from connector.tables.selection import TopicClaims, with_topic

BASE = {"name": "p", "postgres": {"dsn": "x"}, "kafka": {"bootstrap_servers": "k:1"}, "encoding": "json"}


def settings(entry="*.*", routes=(), **more):
    listed = [{"regex": regex, "topic": topic} for regex, topic in routes]
    return Settings.model_validate(BASE | {"tables": [entry], "topic_routes": listed} | more)


@pytest.mark.parametrize(
    ("routes", "expected"),
    [
        ([(r"([^.]+)\.([^.]+)\.([^.]+)", "{3}")], "orders"),
        ([(r"p\.(?<schema>\w+)\..*", "{schema}-{0}")], "public-p.public.orders"),
        ([("public", "part")], "p.public.orders"),
        ([("P.*", "case")], "p.public.orders"),
        ([("(x)?(.*)", "a{1}{2}"), (r"ap\.(.*)", "{1}")], "public.orders"),
        ([(r"p\.(.*?)", "x{1}.")], "x.public.orders"),
    ],
)
def test_routes(routes, expected):
    assert routed("p.public.orders", [TopicRoute(regex=regex, topic=topic) for regex, topic in routes]) == expected


def test_a_template_wins_over_routes_and_a_name_stays_text():
    chosen = settings({"table": "*.*", "topic": "{table}-{schema}.{prefix}"}, [(".*", "routed")])
    assert with_topic(chosen, TableName("a b", "{prefix}"), chosen.tables[0]).topic == "_prefix_-a_b.p"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"entry": {"table": "t", "topic": "{tables}"}}, "{tables} is not known. Use {prefix}, {schema}, {table}"),
        ({"entry": {"table": "t", "topic": "{table"}}, "is not allowed"),
        ({"entry": {"table": "*", "topic": "{prefix}.all"}}, "cannot share a topic"),
        ({"routes": [("(.*)", "{2}")]}, "{2} is not known"),
        ({"routes": [("(.*)", "$1")]}, "is not allowed"),
        ({"routes": [("(?=a)", "a")]}, "is not a regular expression"),
        ({"routes": [("a", "a")] * 101}, "more than 100"),
    ],
)
def test_mistakes(changes, said):
    with pytest.raises((ValueError, Fatal)) as raised:
        settings(**changes)
    assert said in str(raised.value)


def test_routes_rename_only_the_own_topics_that_carry_events_and_are_on():
    routes = [(r"p\.(.*)", "p.q.{1}")]
    plain = InternalTopics.under("p")
    assert InternalTopics.of(settings(routes=routes)) == plain
    assert InternalTopics.of(settings(routes=routes, messages="*")) == plain._replace(message="p.q.message")
    with pytest.raises(Fatal, match="is taken"):
        InternalTopics.of(settings(routes=[(".*", "p_checkpoint")], transaction_events=True))
    with pytest.raises(Fatal, match="must stay under"):
        InternalTopics.of(settings(routes=[(".*", "theirs")], transaction_events=True))


@pytest.mark.parametrize(("topic", "said"), [("{1}", "not a name that Kafka allows"), ("p.held", "Walferry's own")])
def test_a_route_gives_a_table_neither_a_bad_name_nor_one_of_ours(topic, said):
    chosen = settings(routes=[("(x)?.*", topic)])
    match = with_topic(chosen, TableName("s", "t"), chosen.tables[0])
    with pytest.raises(Fatal, match=said):
        TopicClaims(InternalTopics.of(chosen), [], {}).claim(match.topic, match.name)
