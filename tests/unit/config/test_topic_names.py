import pytest

from connector.config import Settings
from connector.config.table_settings import TopicRoute
from connector.config.topic_names import routed
from connector.errors import Fatal
from connector.model.names import TableName
from connector.model.tables import RelationInfo
from connector.state.topics import InternalTopics
from connector.tables.destinations import DestinationChooser, TopicClaims
from connector.tables.selection import match_tables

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
    assert DestinationChooser(chosen).choose(TableName("a b", "{prefix}"), chosen.tables[0]).topic == "_prefix_-a_b.p"


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"entry": {"table": "t", "topic": "{tables}"}}, "{tables} is not known. Use {prefix}, {schema}, {table}"),
        ({"entry": {"table": "t", "topic": "{table"}}, "is not allowed"),
        ({"entry": {"table": "*", "shared": {"key_value": "{1}"}}}, "{1} is not known"),
        ({"entry": {"table": "t", "outbox": {"topic": "{table}"}}}, "{table} is not known. Use {value}"),
        ({"entry": {"table": "t", "outbox": {"fields": "a"}}}, "no place beside a raw payload"),
        ({"entry": {"table": "t", "outbox": {"payload_format": "expanded"}}}, "is for `format: debezium`"),
        ({"entry": {"table": "t", "bare_key": True, "key": "a,b"}}, "is for a key of one column"),
        ({"on_truncate": "event"}, "is for `format: debezium`"),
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
    name = TableName("s", "t")
    destination = DestinationChooser(chosen).choose(name, chosen.tables[0])
    with pytest.raises(Fatal, match=said):
        TopicClaims(InternalTopics.of(chosen), [], {}).claim(
            destination, name, is_keyed=True, is_log=False, is_outbox=False
        )


def destinations(chosen, *names):
    listing = [RelationInfo(oid, TableName(*name.split(".")), "r", True, ()) for oid, name in enumerate(names, 1)]
    return [(match.destination, match.to.key_field) for match in match_tables(chosen, listing, [])]


@pytest.mark.parametrize(
    ("entry", "names", "expected"),
    [
        ({"table": "s*.t", "topic": "{table}"}, ["s1.t"], [("t/s1.t", "__table")]),
        ({"table": "s.*", "topic": "{table}"}, ["s.t"], [("t", None)]),
        ({"table": "s*.t", "topic": "{table}", "shared": False}, ["s1.t"], [("t", None)]),
        ({"table": "/s.[.]t/", "topic": "{table}"}, ["s1.t"], [("t", None)]),
        ({"table": "/s.[.]t/", "topic": "{table}"}, ["s1.t", "s2.t"], [("t/s1.t", "__table"), ("t/s2.t", "__table")]),
        (
            {"table": "s.t", "topic": "a", "shared": {"key_field": "k", "key_value": "{schema}"}},
            ["s.t"],
            [("a/s", "k")],
        ),
        ({"table": "*.*"}, ["a.b c", "a.b_c"], [("p.a.b_c", None)] * 2),
    ],
)
def test_when_a_topic_is_shared(entry, names, expected):
    assert destinations(settings(entry), *names) == expected


def test_routes_that_merge_leave_debeziums_keys_as_they_are():
    merged = [("all/a.t", None), ("all/b.t", None)]
    assert destinations(settings(routes=[(".*", "all")], format="debezium"), "a.t", "b.t") == merged
    assert destinations(settings(routes=[(".*", "all")]), "a.t", "b.t") == [(name, "__table") for name, _ in merged]
