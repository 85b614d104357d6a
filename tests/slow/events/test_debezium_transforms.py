"""Real Debezium with the transforms that route and reshape a table's records, and its imported config."""

import pytest

from tests.slow.events.side_by_side import LAST, Case, assert_alike
from tests.support.chains import chain, predicate

pytestmark = [pytest.mark.timeout(900), pytest.mark.local_servers]

TABLES = """
    CREATE TABLE t1 (id int PRIMARY KEY, v text, price numeric(8,2), big bigint NOT NULL, f float8, ok bool,
        digits text, secret text);
    CREATE TABLE t2 (LIKE t1 INCLUDING ALL);
    ALTER TABLE t1 REPLICA IDENTITY FULL; ALTER TABLE t2 REPLICA IDENTITY FULL;
    CREATE PUBLICATION shared FOR TABLE t1, t2
"""
CHANGES = [
    "INSERT INTO {} SELECT n, 'v' || n, n * 1.25, n * -3000000000, n / 3.0, n % 2 = 0, n, 's' "
    "FROM generate_series(1, 8) n",
    "INSERT INTO {} (id, big) VALUES (9, 0)",
    "UPDATE {} SET price = 0 WHERE id = 1",
    "UPDATE {} SET id = 20 WHERE id = 2",
    "DELETE FROM {} WHERE id = 3",
    "TRUNCATE {}",
]
ENCODINGS = "json", "json-with-schema", "string", "avro"
REWRITE = {"delete.tombstone.handling.mode": "rewrite"}
MERGE = {"topic.regex": r"(.*)\.public\.t\d", "topic.replacement": "$1.all"}
ONE_TOPIC = {"regex": r"(.*)\.public\.t\d", "replacement": "@.all"}


def compare(rig, cases):
    def write():
        for change in CHANGES:
            for table in ("t1", "t2"):
                rig.sql(change.format(table))
        rig.sql(f"INSERT INTO t2 (id, v, big) VALUES (99, '{LAST}', 0)")

    rig.sql(TABLES)
    assert_alike(rig, cases, write)


def test_tables_that_share_a_topic(rig):
    renamed = {"key.field.name": "shard", "key.field.regex": r".*\.t(\d)", "key.field.replacement": "s$1"}
    cases = {encoding: Case(chain(logical=MERGE), encoding) for encoding in ENCODINGS}
    cases |= {
        "its new name": Case(chain(to_logical=MERGE)),
        "another field": Case(chain(logical=MERGE | renamed, unwrap=REWRITE), "json-with-schema"),
        "flat first": Case(chain(unwrap=REWRITE, logical=MERGE), "json-with-schema"),
        "no field": Case(chain(logical=MERGE | {"key.enforce.uniqueness": "false"}), "json-with-schema"),
        "then renamed": Case(chain(logical=MERGE, route={"regex": "(.*)", "replacement": "$1.2"}), "json-with-schema"),
        "RegexRouter": Case(chain(route=ONE_TOPIC), "json-with-schema"),
        "RegexRouter in Avro": Case(chain(route=ONE_TOPIC), "avro"),
    }
    compare(rig, cases)


def test_casts_fields_and_keys(rig):
    spec = {"spec": "id:string,price:float64,big:int32,f:float32,ok:int8,digits:int64,absent:string"}
    others = {"spec": "id:float64,price:string,big:string,f:int16,ok:string,digits:float32"}
    more = {"spec": "id:boolean,price:int32,big:int16,f:string,digits:boolean"}
    added = REWRITE | {"add.fields": "op,table"}
    replace = {"exclude": "secret,__table", "renames": "id:number,v:value,__op:op"}
    cases = {f"cast {encoding}": Case(chain(unwrap={}, cast=spec), encoding) for encoding in ENCODINGS}
    cases |= {f"bare {encoding}": Case(chain(bare={"field": "id"}), encoding) for encoding in ENCODINGS[:3]}
    cases |= {
        "other casts": Case(chain(unwrap=REWRITE, cast=others), "json-with-schema"),
        "more casts": Case(chain(unwrap=REWRITE, cast=more), "json-with-schema"),
        "replaced": Case(chain(unwrap=added, replace=replace, cast={"spec": "number:int64"}), "json-with-schema"),
        "on envelopes": Case(chain(cast=spec, replace={"renames": "v:value"})),
        "other key": Case(chain(unwrap=REWRITE, to_key={"fields": "ok,v"})),
        "other bare key": Case(
            chain(unwrap=REWRITE, to_key={"fields": "big"}, bare={"field": "big"}), "json-with-schema"
        ),
    }
    compare(rig, cases)


def test_operations_partitions_predicates_and_heartbeats(rig):
    only_t1, gate = predicate(r"@\.public\.t1"), {"predicate": "p"}
    named = {"table.include.list": "public.t1,public.t2"}
    by_columns = {"partition.payload.fields": "change.big,change.v,change.ok,change.id", "partition.topic.num": "5"}
    cases = {f"skips {codes}": Case({"skipped.operations": codes}) for codes in ("none", "d,t", "u,t")}
    cases |= {
        "partitions": Case(chain(partition=by_columns) | {"tombstones.on.delete": "false"}),
        "by name": Case(chain(unwrap=gate) | only_t1 | named),
        "by pattern": Case(chain(unwrap=gate | {"negate": "true"}) | only_t1),
        "one route": Case(chain(route={"regex": "(.*)", "replacement": "$1.2"} | gate) | only_t1),
        "without a table": Case(chain(filter=gate) | only_t1),
        "without tombstones": Case(chain(filter=gate) | predicate()),
        "heartbeats": Case(
            {"heartbeat.interval.ms": "100", "topic.heartbeat.prefix": "@.heartbeat"}, "json-with-schema"
        ),
    }
    compare(rig, cases)
