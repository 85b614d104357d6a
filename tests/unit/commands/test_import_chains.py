"""Chains of transforms become settings. tests/slow/events compares the records with Debezium's."""

import pytest

from connector.commands.import_debezium.config import imported
from connector.commands.import_debezium.converters import worker_with
from connector.config import ConfigFile
from connector.state.topics import InternalTopics
from tests.support.chains import chain, predicate

CONNECTOR = {"database.hostname": "db", "database.dbname": "shop", "plugin.name": "pgoutput", "topic.prefix": "shop"}
GATE = {"predicate": "p"}
REWRITE = {"delete.tombstone.handling.mode": "rewrite"}


@pytest.fixture
def load(tmp_path):
    def settings(properties, converter="json"):
        text, findings = imported(CONNECTOR | properties, "kafka:9092", None, worker_with(converter))
        assert not [each for each in findings if each.is_visible]
        (tmp_path / "w.yaml").write_text(text)
        return ConfigFile(tmp_path / "w.yaml").settings()

    return settings


def test_an_outbox_is_backfilled_only_as_the_snapshot_mode_asks(load):
    assert load(chain(outbox={})).tables[0].backfill
    assert not load(chain(outbox={}) | {"snapshot.mode": "no_data"}).tables[0].backfill


@pytest.mark.parametrize("regex", [r"shop\.public\.outbox", "shop.public.outbox", r".*\.public\.outbox$"])
def test_a_predicate_gives_one_of_a_patterns_tables_an_entry(load, regex):
    first, rest = load(chain(outbox=GATE, unwrap={}) | predicate(regex) | {"schema.include.list": "public"}).tables
    assert (first.pattern.matches(("public", "outbox")), first.pattern.matches(("public", "t"))) == (True, False)
    assert (bool(first.outbox), first.flatten, rest.outbox, bool(rest.flatten)) == (True, None, None, True)


def test_a_predicate_adds_no_table_that_the_list_lacks(load):
    settings = load(chain(unwrap=GATE) | predicate(r"shop\.hr\.pay") | {"schema.include.list": "public"})
    assert not any(entry.pattern.matches(("hr", "pay")) for entry in settings.tables)


def test_a_dropped_field_is_hidden_in_each_table_that_has_it(load):
    steps = chain(unwrap={}, replace={"blacklist": "card"})
    settings = load(steps | {"table.include.list": "public.a,public.b"})
    assert [(entry.pattern.name, entry.exclude) for entry in settings.tables] == [(None, ["card"])] * 2


def test_a_route_for_every_topic_leaves_that_of_messages_alone(load):
    settings = load(chain(route={"regex": "(.*)", "replacement": "cdc.$1"}))
    assert InternalTopics.of(settings).message == "shop.message"


def test_another_plugin_gets_a_slot_and_a_publication_of_its_own(load):
    settings = load({"plugin.name": "wal2json", "slot.name": "s"})
    postgres = settings.postgres
    assert (postgres.slot, postgres.debezium_slot, postgres.manage_publication) == ("s_walferry", "s", True)
    assert not settings.messages


@pytest.mark.parametrize(
    ("properties", "converter", "refused"),
    [
        (chain(outbox={"table.expand.json.payload": "true"}), "avro", "transforms"),
        (chain(outbox={"table.fields.additional.placement": "a:nowhere"}), "json", "table.fields.additional.placement"),
        (chain(outbox={"route.by.field": "${env:X}"}), "json", "route.by.field"),
        (chain(outbox={}, cast={"spec": "a:int8"}), "json", "transforms.cast.type"),
        (chain(route={"regex": "(.*)", "replacement": "$1"}, outbox={}), "json", "transforms.outbox.type"),
        (chain(decode={}), "json", "transforms.decode.type"),
        (chain(unwrap={}, cast={"spec": "string"}), "json", "transforms.cast.spec"),
        (chain(unwrap={}, cast={"spec": "a:decimal"}), "json", "transforms"),
        (chain(unwrap=REWRITE, cast={"spec": "__deleted:boolean"}), "json", "transforms.cast.type"),
        (chain(replace={"exclude": "source"}), "json", "transforms.replace.type"),
        (chain(unwrap={}, replace={"include": "id"}), "json", "transforms.replace.include"),
        (chain(to_key={"fields": "id"}), "json", "transforms.to_key.type"),
        (chain(unwrap=REWRITE, to_key={"fields": "id"}), "json-with-schema", "transforms.to_key.type"),
        (chain(bare={"field": "id"}) | {"message.key.columns": "public.t:id,n"}, "json", "message.key.columns"),
        (
            chain(partition={"partition.payload.fields": "after.a", "partition.topic.num": "2"}),
            "json",
            "partition.type",
        ),
        (chain(unwrap=GATE) | predicate(".*orders.*"), "json", "predicates"),
        (chain(unwrap=GATE) | predicate(), "json", "transforms.unwrap.type"),
        ({"value.converter": "ByteArrayConverter"}, "json", "value.converter"),
    ],
)
def test_what_cannot_be_honoured_is_named(properties, converter, refused):
    _, findings = imported(CONNECTOR | properties, "kafka:9092", None, worker_with(converter))
    assert any(each.name.endswith(refused) for each in findings if each.is_visible), findings


def test_a_config_without_a_topic_prefix_is_of_debezium_1(load):
    old = {"topic.prefix": "", "database.server.name": "shop", "snapshot.mode": "exported"}
    assert load(chain(unwrap={}) | old).flatten.deletes == "drop"
    steps = chain(outbox={"table.field.event.payload.id": "entity"})
    assert [load(steps | each).tables[0].outbox.key for each in (old, {})] == ["entity", "aggregateid"]


def test_a_regex_for_any_route_needs_no_topic_route(load):
    settings = load(chain(outbox={"route.topic.regex": "(?<routedByValue>.+)"}))
    assert (settings.tables[0].outbox.topic, settings.topic_routes) == ("outbox.event.{value}", [])
