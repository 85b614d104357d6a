"""Real Debezium with ExtractNewRecordState and RegexRouter, and its imported config, read the same WAL."""

import json
import re

import pytest

from connector.sandbox import connect
from tests.support import debezium

pytestmark = [pytest.mark.timeout(900), pytest.mark.local_servers]

TABLE = """
    CREATE TABLE t (id int PRIMARY KEY, v text, price numeric(8,2), n int NOT NULL, at timestamptz);
    CREATE TABLE whole (LIKE t INCLUDING ALL); ALTER TABLE whole REPLICA IDENTITY FULL;
    CREATE PUBLICATION shared FOR TABLE t, whole
"""
CHANGES = [
    "INSERT INTO {} VALUES (1, 'one', 12.5, 1, '2020-01-02 03:04:05Z'), (2, NULL, NULL, 2, NULL)",
    "UPDATE {} SET v = 'new' WHERE id = 1",
    "UPDATE {} SET id = 3 WHERE id = 2",
    "DELETE FROM {} WHERE id = 1",
    "INSERT INTO {} VALUES (999, 'last', 0, 0, NULL)",
]
MODE = "delete.tombstone.handling.mode"
ADDED = {
    "add.fields": "op,table,source.ts_ms,source.lsn:position,txId,snapshot,xmin,ts_ms:clock,transaction.total_order",
    "add.headers": "op,db,source.txId,source.snapshot,xmin,schema:where",
}
PREFIXES = {"add.fields": "op,table:name", "add.fields.prefix": "", "add.headers": "op", "add.headers.prefix": "x-"}
# Each connector's topics are renamed too. Their schemas are not.
ROUTER = {
    "type": "org.apache.kafka.connect.transforms.RegexRouter",
    "regex": r"([^.]+)\.public\.(?<name>.*)",
    "replacement": "$1-${name}",
}
OPTIONS = [
    {},
    ADDED,
    {MODE: "drop"} | PREFIXES,
    {MODE: "delete-to-tombstone"} | ADDED,
    {MODE: "rewrite"},
    {MODE: "rewrite-with-tombstone"} | ADDED,
    {"drop.tombstones": "false", "delete.handling.mode": "rewrite"},  # which this version ignores
]


@pytest.fixture
def worker(rig):
    running = connect.Connect(rig.sandbox, f"{rig.name}-worker", avro=True)
    yield running
    running.process.end()


def properties(rig, name, encoding, options):
    unwrap = {"type": "io.debezium.transforms.ExtractNewRecordState"} | options
    shared = {"publication.name": "shared", "publication.autocreate.mode": "disabled", "snapshot.mode": "no_data"}
    chain = {"transforms": "unwrap,route"} | {f"transforms.route.{option}": value for option, value in ROUTER.items()}
    chain |= {f"transforms.unwrap.{option}": value for option, value in unwrap.items()}
    return debezium.properties(rig, name, encoding, **shared, **chain)


def comparable(rig, name, table, encoding):
    """Without the connector's name, its clock, and the headers that only one side can have."""

    def alike(text):
        return text and re.sub(r"(?<=__clock[\"=]):?\d{13}|(?<=__clock': )\d{13}", "0", text.replace(name, "prefix"))

    def headers(record):
        kept = (each for each in record or () if not each[0].startswith(("walferry.", "__debezium.context.runId")))
        return [(header, value and alike(value.decode())) for header, value in kept]

    topic = f"{name}-{table}"
    if encoding == "avro":
        return [
            (
                each.partition,
                each.key,
                alike(repr(each.value)),
                json.loads(alike(json.dumps(each.value_schema))),
                headers(each.headers),
            )
            for each in debezium.read(rig, topic)
        ]
    return [
        (
            each.partition(),
            *(raw and alike(raw.decode()) for raw in (each.key(), each.value())),
            headers(each.headers()),
        )
        for each in rig.judge.messages(topic)
    ]


@pytest.mark.parametrize("encoding", ["json", "json-with-schema", "string", "avro"])
def test_each_way_to_show_a_delete_with_added_fields_and_headers(rig, worker, encoding):
    rig.sql(TABLE)
    configs = []
    for at, options in enumerate(OPTIONS):
        rig.sql(f"SELECT pg_create_logical_replication_slot('{rig.name}_d{at}', 'pgoutput')")
        name = f"{rig.name}_w{at}"
        connector = {"name": name, "config": properties(rig, name, encoding, options)}
        debezium.use_imported_config(rig, connector, "--debezium-version", "3.7.1")
        rig.run()
        configs.append(rig.config_path.read_text())
    for change in CHANGES:
        for table in ("t", "whole"):
            rig.sql(change.format(table))
    differences = []
    for at, options in enumerate(OPTIONS):
        rig.config_path.write_text(configs[at])
        rig.run()
        name = f"{rig.name}_d{at}"
        worker.request("PUT", f"{name}/config", properties(rig, name, encoding, options))

        def has_last_row(topic=f"{name}-whole"):
            return topic in rig.judge.topics() and any(each.key["id"] == 999 for each in debezium.read(rig, topic))

        debezium.wait_for_debezium(worker, name, has_last_row, "Debezium's last record")
        debezium.stop(worker, rig, name)
        for table in ("t", "whole"):
            theirs, ours = (comparable(rig, f"{rig.name}_{side}{at}", table, encoding) for side in "dw")
            assert len(theirs) == len(ours) >= 5, (options, theirs, ours)
            differences += [(at, *pair) for pair in zip(theirs, ours, strict=True) if pair[0] != pair[1]]
    assert not differences, "\n".join(f"{at}\n{theirs}\n{ours}" for at, theirs, ours in differences)
