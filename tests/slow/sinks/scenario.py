"""A table that goes through all kinds of change, and a second database in which a sink keeps its copy."""

from contextlib import closing
from pathlib import Path

import psycopg
from ruamel.yaml import YAML

from tests.support.kafka_proxy import PRODUCE, KafkaProxy
from tests.support.waiting import wait_for

RECIPES = Path(__file__).parents[3] / "deploy" / "sinks"
TYPES = {
    "id": "integer",
    "big": "bigint",
    "item": "text",
    "price": "numeric(10,2)",
    "ratio": "double precision",
    "paid": "boolean",
    "due": "date",
    "made": "timestamp without time zone",
    "seen": "timestamp with time zone",
    "token": "uuid",
    "data": "bytea",
    "doc": "jsonb",
}
TABLE = f"CREATE TABLE orders ({', '.join(f'{name} {type_}' for name, type_ in TYPES.items())}, PRIMARY KEY (id))"
_INSERT = """
    INSERT INTO orders SELECT n, n * -5000000000, 'é 😀 ''' || n, n * 1.25 - 20, n / 3.0, n %% 2 = 0,
        '1969-12-01'::date + n, '1969-12-31 23:59:30.000123'::timestamp + n * interval '1.001001 s',
        '2026-03-29 00:59:30.654321+02'::timestamptz + n * interval '1 hour',
        md5(n::text)::uuid, int4send(n), jsonb_build_object('n', n)
    FROM generate_series(%s::int, %s::int) n
"""
_TYPES = """
    SELECT attname, replace(format_type(atttypid, atttypmod), '(6)', '') FROM pg_attribute
    WHERE attrelid = 'orders'::regclass AND attnum > 0
"""


def recipe(name, rig, copy):
    """With the addresses of the test's servers in place of the example's."""
    sandbox, text = rig.sandbox, (RECIPES / name).read_text()
    for example, ours in {
        "shop.public": f"{rig.name}.public",
        "shop\\\\.public": f"{rig.name}\\\\.public",
        "kafka:9092": sandbox.kafka.address,
        "http://registry:8081": sandbox.registry.url,
        "copy:5432/copy": f"127.0.0.1:{sandbox.postgres.port}/{copy.name}",
        "copy-password": sandbox.postgres.password,
    }.items():
        text = text.replace(example, ours)
    return text


def begin(rig, readers, **entry):
    rig.sql(TABLE)
    rig.sql("ALTER TABLE orders ALTER item SET DEFAULT 'none'")  # a converter may put it in place of NULL
    chosen = YAML(typ="safe").load(rig.command("init", rig.settings["postgres"]["dsn"], "--readers", readers))
    rig.use_encoding(chosen.get("encoding", "avro"))
    rig.configure(**{setting: chosen[setting] for setting in ("format", "debezium") if setting in chosen})
    rig.sql(_INSERT, (1, 60))
    rig.sql("INSERT INTO orders (id) VALUES (0)")
    rig.configure(tables=[{"table": "orders", "partitions": 3, **entry}], sequences=["owned"])
    rig.run()


def _kill_before_a_commit(rig):
    """Leaves records of an open Kafka transaction in the table's topic, which the next start aborts."""

    def strike_once_written(api, request):
        if api == PRODUCE and topic.encode() in request:
            proxy.strike_next_commit("swallow the request")
        return request

    topic, address = rig.topic("orders"), rig.sandbox.kafka.address
    size, committed = rig.judge.log_size(topic), len(list(rig.judge.messages(topic)))
    with closing(KafkaProxy([int(address.rpartition(":")[2])])) as proxy:
        proxy.on_request = strike_once_written
        rig.configure(kafka={"bootstrap_servers": proxy.address})
        connector = rig.spawn()
        connector.wait_until(lambda: proxy.struck, "a commit of those records")
        connector.end()
    rig.configure(kafka={"bootstrap_servers": address})
    assert rig.judge.log_size(topic) > size
    assert len(list(rig.judge.messages(topic, settled=False))) == committed


def assert_copy_follows(rig, copy, sink, other_types={}):  # noqa: B006
    """`sink` raises if it has failed. `other_types` are those of the copy's columns that the sink has no like of."""
    columns = ", ".join(f"{name}::{type_}::text" for name, type_ in TYPES.items())

    def is_equal():
        sink()
        try:
            return copy.sql(query) == rig.sql(query)
        except psycopg.errors.UndefinedTable:
            return False

    def wait(after):
        try:
            wait_for(is_equal, f"the copy to be equal after {after}", 200)
        except AssertionError:
            sink()
            assert copy.sql(query) == rig.sql(query)

    query = f"SELECT {columns} FROM orders ORDER BY orders.id"
    connector = rig.start()
    wait("the first backfill")
    assert dict(copy.sql(_TYPES)) == TYPES | other_types

    rig.sql("UPDATE orders SET price = price + 1, item = NULL WHERE id % 3 = 0; DELETE FROM orders WHERE id % 7 = 0")
    rig.sql("UPDATE orders SET id = id + 1000 WHERE id % 5 = 0")
    rig.command("backfill", "orders")
    rig.sql("UPDATE orders SET big = 1 WHERE id % 2 = 0")
    rig.wait_for_log(connector, "backfill of public.orders is finished")
    wait("changes and another backfill")

    rig.stop(connector)
    rig.sql(_INSERT, (2000, 8000))
    _kill_before_a_commit(rig)
    rig.sql("TRUNCATE orders")
    rig.sql(_INSERT, (50, 70))
    rig.start()
    wait("a kill and a TRUNCATE")
