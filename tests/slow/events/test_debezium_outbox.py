"""Real Debezium with EventRouter, and its imported config, read the same WAL.

Apicurio's converter cannot write a bare key or value, so Avro is compared only for a struct.
"""

import json

import pytest

from tests.slow.events.side_by_side import LAST, Case, assert_alike
from tests.support.chains import chain, predicate

pytestmark = [pytest.mark.timeout(900), pytest.mark.local_servers]

TABLES = """
    CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype text NOT NULL, aggregateid text, payload jsonb,
        type text NOT NULL, words text, data bytea, n int, at timestamp, price numeric(6,2), ok bool);
    CREATE TABLE t (id int PRIMARY KEY, v text);
    CREATE PUBLICATION shared FOR TABLE outbox, t
"""
PAYLOADS = [
    '{"id": 1, "name": "é \\" 😀 \\u0001 /", "price": 1.50, "big": 12345678901, "tiny": 1e-7, "ok": true}',
    '{"gone": null, "none": [], "empty": {}, "deep": {"er": {"list": [1, null, 3]}}}',
    '{"lines": [{"sku": "a", "n": 1}, {"sku": "b", "n": 2}], "grid": [[1], [2, 3]]}',
    '{"lines": [{"sku": "a", "n": null}, {"sku": "b", "n": 2}, null]}',
    '{"lines": [{"sku": "a"}, null, {"sku": "b"}]}',
    '{"mixed": [1, 2.5]}',
    '{"mixed": [1, 12345678901]}',
    '{"mixed": [{"a": 1}, {"a": "b"}]}',
    '{"nulls": [null]}',
    "[1, 2]",
    '"text"',
    "{}",
    None,
]
WORDS = ['{"a":1,"a":2,"b":"\\/"} more', " {}", "{broken", "", "  ", "plain", '{"z": -0, "e": 1E+2}', None]
STRING = "org.apache.kafka.connect.storage.StringConverter"
EXPAND = {"table.expand.json.payload": "true"}
HEADERS = {
    "table.fields.additional.placement": "type:header:kind,words:header,n:header,at:header,ok:header,price:header"
}
ENVELOPE = {"table.fields.additional.placement": "type:envelope:kind,n:envelope,n:partition,type:header"}


def outbox(options=(), encoding="json", **properties):
    routed = {"route.topic.replacement": "@.${routedByValue}"} | dict(options)
    return Case({"table.include.list": "public.outbox"} | chain(outbox=routed) | properties, encoding)


def write(rig):
    rig.sql("INSERT INTO t VALUES (1, 'one')")
    for at, payload in enumerate(PAYLOADS):
        rig.sql(
            "INSERT INTO outbox VALUES (md5(%s)::uuid, %s, %s, %s, 'Made', %s, '\\x00ff', %s, "
            "'2020-01-02 03:04:05.678', 1.5, true)",
            (
                str(at),
                ("Order", "user.v2")[at % 2],
                None if at == 3 else f"k{at}",
                payload,
                WORDS[at % len(WORDS)],
                at % 5,
            ),
        )
    rig.sql("UPDATE outbox SET type = 'Changed'; DELETE FROM outbox; TRUNCATE outbox")
    last = json.dumps({"last": LAST})
    rig.sql(
        f"INSERT INTO outbox VALUES (gen_random_uuid(), 'Order', 'z', '{last}', '{LAST}', '{last}', '{LAST}'); "
        "DELETE FROM outbox"
    )


def test_each_option_in_each_encoding(rig):
    rig.sql(TABLES)
    other_columns = {"table.field.event.key": "n", "table.field.event.id": "type", "table.field.event.payload": "words"}
    by_regex = {"route.topic.regex": r"(?<name>\w+)(\..*)?", "route.topic.replacement": "@-${name}"}
    never_null = {"table.field.event.payload": "type"}  # the second step would drop a null, as the importer remarks
    gated = chain(outbox={"route.topic.replacement": "@.${routedByValue}", "predicate": "p"} | never_null, unwrap={})
    cases = {
        **{encoding: outbox(HEADERS, encoding) for encoding in ("json", "json-with-schema", "string")},
        **{f"expanded {encoding}": outbox(EXPAND, encoding) for encoding in ("json", "json-with-schema", "string")},
        "with nulls": outbox(EXPAND | {"table.json.payload.null.behavior": "optional_bytes"}),
        "texts": outbox(EXPAND | other_columns | {"route.tombstone.on.empty.payload": "true"}),
        "envelope": outbox(ENVELOPE | EXPAND | {"table.field.event.timestamp": "at"}, **{"key.converter": STRING}),
        "bytes": outbox(
            by_regex | {"table.field.event.payload": "data"},
            **{"value.converter": "io.debezium.converters.BinaryDataConverter"},
        ),
        "beside a table": Case(gated | predicate(r"@\.public\.outbox")),
    }
    assert_alike(rig, cases, lambda: write(rig))


def test_fields_beside_the_payload_have_a_schema(rig):
    """With one topic: Debezium names the schema of all after the first that it meets."""
    rig.sql(TABLES)
    cases = {each: outbox(ENVELOPE, each, **{"key.converter": STRING}) for each in ("json-with-schema", "avro")}
    row = f"INSERT INTO outbox VALUES (gen_random_uuid(), 'Order', 'k', '\"{LAST}\"', 'Made', '', '', 2)"
    assert_alike(rig, cases, lambda: rig.sql(row))


def test_messages(rig):
    def emit():
        payloads = [*map(json.loads, PAYLOADS[:3]), "text", '{"a": null, "b": 1}', {"last": LAST}]
        for at, payload in enumerate(payloads):
            event = {"id": at, "aggregatetype": "Order", "aggregateid": f"k{at}", "type": "Made", "payload": payload}
            rig.sql("SELECT pg_logical_emit_message(true, 'outbox', %s)", (json.dumps(event),))

    def case(encoding, options=()):
        routed = {"route.topic.replacement": "@.${routedByValue}", "table.fields.additional.placement": "type:header"}
        return Case({"table.include.list": "public.outbox"} | chain(decode={}, outbox=routed | dict(options)), encoding)

    rig.sql(TABLES)
    cases = {encoding: case(encoding) for encoding in ("json", "json-with-schema", "string")}
    assert_alike(rig, cases | {"expanded": case("json", EXPAND)}, emit)
