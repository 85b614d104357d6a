import json

import pytest

from connector.errors import Fatal
from connector.model.field_types import FieldSchema
from connector.state.checkpoint import Checkpoint
from connector.state.commands import Command
from connector.state.stored_tables import StoredTables
from connector.state.topics import InternalTopics
from tests.support.values import checkpoint

DECIMAL = '{"type": "bytes", "logicalType": "decimal", "precision": 8, "scale": 2}'
COLUMNS = {"id": 'id "int"', "total": f"sum {DECIMAL}", "email": "email masked", "ssn": None, "shape": ""}
ORDERS = {
    "version": 1,
    "topic": "p.public.orders",
    "topic_chosen": False,
    "table": ["public", "orders"],
    "oid": 7,
    "captured": True,
    "partitions": 3,
    "key": {"avro_schema": "{}", "schema_id": 4, "columns": [{"name": "id", "number": 1, "family": "integer"}]},
    "types": {"sum": {"declared": "numeric(8,2)", "avro": DECIMAL}},
    "value_schema_id": 5,
    "seen": {
        "name": ["public", "orders"],
        "storage": 7,
        "columns": {
            number: {"name": name, "version": "9", "labels": {}, "field": field}
            for number, (name, field) in enumerate(COLUMNS.items(), 1)
        },
        "partitions": {},
        "membership": "1",
        "where": None,
    },
}


def stored(**changes):
    return StoredTables.parse({b"p.public.orders": json.dumps(ORDERS | changes).encode()}, "p.tables")


def orders(**changes):
    return stored(**changes).states["p.public.orders"]


def test_the_key_and_the_types_are_kept():
    state = orders()
    decimal = FieldSchema("bytes", name="decimal", parameters={"precision": "8", "scale": "2"})
    assert (state.key.schema_text, state.key.schema_id, state.key_names, state.partitions) == ("{}", 4, ["id"], 3)
    assert state.types["sum"].field_schema == decimal
    assert [(column.field, column.field_schema, column.mask) for column in state.seen.columns.values()] == [
        ("id", FieldSchema("int32"), None),
        ("sum", decimal, None),
        ("email", None, "hash"),
        (None, None, None),
        ("", None, None),
    ]
    assert state.seen.hidden == {"email", "ssn"}


@pytest.mark.parametrize(
    ("flags", "phase"),
    [
        ({}, "streaming"),
        ({"jobs": [{"serial": 1}]}, "backfilling"),
        ({"captured": False}, "removed"),
        ({"absence": "public.orders was dropped. p.public.orders keeps its rows"}, "dropped"),
        ({"absence": "public.orders is out of the publication for now. It has no identity."}, "suspended"),
    ],
)
def test_the_flags_become_a_phase(flags, phase):
    assert (orders(**flags).phase, orders(**flags).absence) == (phase, flags.get("absence"))


@pytest.mark.parametrize(("old", "written", "schema_id"), [(5, True, 5), (0, True, None), (None, False, None)])
def test_whether_the_topic_was_written_stands_apart_from_its_schema(old, written, schema_id):
    state = orders(value_schema_id=old)
    assert (state.written, state.value_schema_id) == (written, schema_id)


def test_a_table_and_its_topic_are_stored_apart_and_read_as_they_were():
    assert stored().old_keys == [b"p.public.orders"]
    records = {key: value for _, value, key, _ in orders().records(InternalTopics.under("p"), None)}
    assert list(records) == [b"topic/p.public.orders", b"table/" + orders().id.encode()]
    again = StoredTables.parse(records, "p.tables")
    assert (again.states, again.old_keys) == (stored().states, [])
    del records[b"topic/p.public.orders"]
    assert StoredTables.parse(records, "p.tables").states == {}


def test_a_checkpoint_and_a_request_name_the_same_capture():
    old = json.loads(checkpoint().to_json()) | {"version": 1, "fetched_lsns": {"p.public.orders": 8}}
    parsed = Checkpoint.parse(json.dumps(old).encode(), "p.checkpoint")
    assert (parsed.version, parsed.fetched_lsns) == (2, {orders().id: 8})
    request = json.dumps({"version": 1, "command": "backfill", "topic": "p.public.orders"}).encode()
    assert Command.parse(request, "p.commands").topic == orders().topic


@pytest.mark.parametrize("key", [b"table/1", b"topic/t", b"hold/1", b"another kind"])
def test_a_newer_version_of_any_kind_is_refused(key):
    with pytest.raises(Fatal, match="newer release"):
        StoredTables.parse({key: b'{"version": 3}'}, "p.tables")
