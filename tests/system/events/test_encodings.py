"""Everything that reads events back, or writes others than rows, works in each encoding."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
from confluent_kafka import Producer

pytestmark = pytest.mark.any_postgres

NUMERIC = {f"{side}.converter.decimal.format": "numeric" for side in ("key", "value")}
SET_UPS = {
    "native-json": ("json", {}),
    "json": ("json", {"format": "debezium", "debezium": NUMERIC}),
    "json-with-schema": ("json-with-schema", {"format": "debezium"}),
    "string": ("string", {"format": "debezium"}),
    "string-and-avro": ({"key": "string", "value": "avro"}, {"format": "debezium"}),
    "avro-and-json": ({"key": "avro", "value": "json"}, {}),
}
QUICK = ("native-json", "json-with-schema")


@pytest.fixture(params=[pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in SET_UPS])
def encoded(rig, request):
    encoding, settings = SET_UPS[request.param]
    rig.configure(kafka={"topics": {"partitions": 1}}, **settings)
    rig.use_encoding(encoding)
    return rig


def ops(rig, table):
    """Read from the bytes, where each encoding has its own spelling. A tombstone is a dash."""
    spellings = rb'"op":"(.)"|,op=(.),|\x02([cudrt])\x02.{6}\x02.{8}\x02.{9}\Z'
    values = (message.value() for message in rig.judge.messages(rig.topic(table)))
    return b"".join(b"".join(re.findall(spellings, each, re.DOTALL)[-1]) if each else b"-" for each in values).decode()


def outcomes(rig, *arguments, exit_code=0):
    return {verdict["outcome"] for verdict in rig.verify(*arguments, exit_code=exit_code).values()}


def test_backfills_sweeps_verify_and_repairs(encoded):
    rig = encoded
    rig.sql("""
        CREATE TABLE t (
            name text, price numeric(6,2), at timestamptz, ratio float8, doc json, PRIMARY KEY (name, price, at));
        INSERT INTO t SELECT 'é "😀' || n, n / 4.0, '2020-01-02 03:04:05.6+00', n / 3.0, '{"n":  1}'
            FROM generate_series(1, 3) n;
        CREATE TABLE log (n int, doc json, note text) PARTITION BY LIST (n); ALTER TABLE log REPLICA IDENTITY FULL;
        CREATE TABLE log1 PARTITION OF log FOR VALUES IN (1); ALTER TABLE log1 REPLICA IDENTITY FULL;
        CREATE TABLE log2 PARTITION OF log DEFAULT; ALTER TABLE log2 REPLICA IDENTITY FULL
    """)
    connector = rig.start()
    rig.sql("""INSERT INTO log VALUES (1, '{"a":  1.50}', 'a, b'), (1, 'null', NULL), (2, '[]', '')""")
    rig.sql("UPDATE t SET price = 9 WHERE price = 0.25")
    assert outcomes(rig) == {"equal"}
    rig.sql("TRUNCATE t; INSERT INTO t VALUES ('new', 0, '-infinity'); DROP TABLE log1")
    rig.wait_for_log(connector, "The sweep of public.t is finished: 3 rows")
    rig.wait_for_log(connector, "The sweep of public.log is finished: 2 rows")
    assert outcomes(rig) == {"equal"}
    assert (ops(rig, "t"), ops(rig, "log").lstrip("t")) == ("rrrd-ccd-d-d-", "cccdd")

    stale, *later = rig.judge.messages(rig.topic("t"))
    (live,) = (message for message in later if b"new" in message.key())
    producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    for key in (stale.key(), live.key()):
        producer.produce(rig.topic("t"), stale.value(), key)
    assert producer.flush(60) == 0
    verdict = rig.verify("t", exit_code=1)["public.t"]
    assert [verdict[fault]["keys"][0]["key"]["name"] for fault in ("extra", "differing")] == ['é "😀1', "new"]
    assert outcomes(rig, "--repair") == {"equal", "repaired"}


def test_holds_dead_letters_sequences_and_tail(encoded):
    rig = encoded
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY, v int, large text)")
    rig.configure(sequences=["owned"], messages="*", transaction_events=True, on_table_error="hold")
    rig.configure(on_bad_row="dead_letter")
    rig.run()
    rig.sql("INSERT INTO t (v, large) VALUES (1, 'a'), (2, repeat('x', 2000000))")
    rig.sql("SELECT pg_logical_emit_message(true, 'app', 'hi')")
    rig.sql("ALTER TABLE t ALTER v TYPE text; INSERT INTO t (v) VALUES ('three')")
    assert '"v" of public.t changed from integer to text' in rig.run(exit_code=1)
    assert ops(rig, "t") == "c"
    rig.configure(tables=[{"table": "t", "columns": {"v": {"accept_type": "text"}}}])
    rig.run()
    assert ops(rig, "t").startswith("cc")

    assert re.search(r"t_id_seq\D+3\b", rig.command("sequences"))
    assert [len(list(rig.judge.messages(f"{rig.name}.{topic}"))) for topic in ("message", "transaction")] == [1, 6]
    tail = rig.spawn("--from-beginning", command="tail")
    rig.wait_for_log(tail, 'v="three"')
    letters = rig.spawn("--dead-letters", command="tail")
    rig.wait_for_log(letters, 'Its largest column is "large"')
    assert "another producer" not in rig.stop(tail) + rig.stop(letters)


def test_a_topic_keeps_its_encoding_even_when_all_state_is_lost(rig):
    rig.sql("CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES (1)")
    rig.use_encoding("json")
    rig.run()
    rig.use_encoding("avro")
    assert "encoding: was json" in rig.run(exit_code=2)
    for topic in ("checkpoint", "tables"):
        rig.delete_topic(f"{rig.name}.{topic}")
    assert "are not events in the encoding avro" in rig.command("recover", exit_code=1)
    rig.use_encoding("json")
    rig.command("recover")
    rig.run()
    assert ops(rig, "log") == "trtr"


def test_recover_refuses_settings_that_would_move_keys_or_change_the_format(rig):
    rig.sql("CREATE TABLE t (price numeric(6,2) PRIMARY KEY); INSERT INTO t VALUES (12.5)")
    rig.sql("CREATE TABLE log (n int); ALTER TABLE log REPLICA IDENTITY FULL; INSERT INTO log VALUES (1)")
    rig.configure(format="debezium")
    rig.use_encoding("json")
    rig.run()
    rig.configure(debezium={"key.converter.decimal.format": "numeric"})
    assert "key.converter.decimal.format: was base64" in rig.run(exit_code=2).replace('"', "")
    rig.delete_topic(f"{rig.name}.checkpoint")
    assert "was base64" in rig.command("recover", exit_code=2)

    rig.delete_topic(f"{rig.name}.tables")
    rig.settings["debezium"] = {"decimal.handling.mode": "string"}
    rig.configure()
    assert "has keys such as" in rig.command("recover", exit_code=1)
    del rig.settings["debezium"]
    rig.configure(format="native", tables=["log"])
    assert "not events in the native format" in rig.command("recover", exit_code=1)
    rig.configure(format="debezium", tables=["t", "log"])
    rig.command("recover")


def test_a_sweep_of_strings_deletes_no_live_row_after_a_column_was_dropped(rig):
    rig.sql("""
        CREATE TABLE log (n int, old text) PARTITION BY LIST (n); ALTER TABLE log REPLICA IDENTITY FULL;
        CREATE TABLE log1 PARTITION OF log FOR VALUES IN (1); ALTER TABLE log1 REPLICA IDENTITY FULL;
        CREATE TABLE log2 PARTITION OF log DEFAULT; ALTER TABLE log2 REPLICA IDENTITY FULL
    """)
    rig.configure(format="debezium", tables=[{"table": "log", "backfill": False}])
    rig.use_encoding("string")
    for statement in (
        "SELECT",
        "INSERT INTO log VALUES (1, 'a'), (2, 'b')",
        "ALTER TABLE log DROP old",
        "DROP TABLE log1",
    ):
        rig.sql(statement)
        rig.run()
    assert not any(b"before=Struct{n=2" in message.value() for message in rig.judge.messages(rig.topic("log")))
    assert ops(rig, "log").startswith("cc")


def test_init_asks_who_reads_and_json_needs_no_registry(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    dsn, brokers = rig.settings["postgres"]["dsn"], rig.sandbox.kafka.address
    screen, terminal = pty.openpty()
    os.write(screen, b"what?\nconnect-json\n")
    command = [sys.executable, "-m", "connector", "init", dsn, "--kafka", brokers]
    config = subprocess.run(
        command, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert b"What will read the topics?" in os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    assert config.strip() == rig.command("init", dsn, "--kafka", brokers, "--readers", "connect-json").strip()
    assert "schema_registry" not in config

    rig.config_path.write_text(config.replace("${PGPASSWORD}", rig.sandbox.postgres.password) + "http: null\n")
    assert "id int" in rig.command("check")
    rig.sql("INSERT INTO t VALUES (1)")
    rig.run()
    (message,) = rig.judge.messages(rig.topic("t"))
    assert (json.loads(message.key())["payload"], ops(rig, "t")) == ({"id": 1}, "r")
