"""The rest of Walferry in Debezium's format. tests/slow compares it with Debezium itself."""

import json

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic
from confluent_kafka.schema_registry import Schema

from tests.support import debezium, load


@pytest.fixture(autouse=True)
def in_their_format(rig):
    rig.configure(format="debezium")


def read(rig, table):
    return debezium.read(rig, rig.topic(table))


def remarks(record):
    listed = json.loads(dict(record.headers).get("walferry.remarks", "[]"))
    return [(each["column"], each["kind"], each["text"]) for each in listed]


def test_what_debezium_gets_wrong_is_true_or_remarked(rig):
    rig.sql("""CREATE TABLE t (id serial PRIMARY KEY, state text DEFAULT 'new', big text, price numeric(4,1), l pg_lsn);
        ALTER TABLE t ALTER big SET STORAGE EXTERNAL; INSERT INTO t VALUES (1, NULL, repeat('x', 5000), 1.5)""")
    assert 'The column "l" of public.t is left out' in rig.command("check")
    rig.run()
    rig.sql("UPDATE t SET price = 'NaN'")
    rig.run()
    rig.sql("UPDATE t SET id = 2, big = ''")
    rig.run()

    backfilled, updated, deleted, tombstone, created = read(rig, "t")
    assert (backfilled.value["op"], backfilled.value["source"]["snapshot"]) == ("r", "incremental")
    assert updated.value["after"] == {"id": 1, "state": None, "big": "x" * 5000, "price": None}
    assert remarks(updated) == [("big", "fetched", None), ("price", "approximate", "NaN")]
    assert deleted.headers[0] == tombstone.headers[0] == ("__debezium.newkey", b'{"id":2}')
    assert created.headers[0] == ("__debezium.oldkey", b'{"id":1}')
    assert rig.verify()["public.t"]["outcome"] == "equal"


@pytest.mark.long
def test_a_backfill_a_cut_transaction_and_a_sweep_go_through_kills(rig):
    load.fill(rig, 3000)
    rig.configure(kafka={"max_transaction_records": 200, "topics": {"partitions": 3}})
    rig.run()
    rig.sql("UPDATE t SET v = 1; TRUNCATE t; INSERT INTO t SELECT n, 2 FROM generate_series(1, 1000) n")
    for _ in range(2):
        enough, connector = rig.judge.log_size(rig.topic("t")) + 500, rig.spawn()
        connector.wait_until(lambda: rig.judge.log_size(rig.topic("t")) >= enough, "records")  # noqa: B023
        connector.end()
    rig.run()

    ops = [(record.value["op"] if record.value else "-", record.key["id"]) for record in read(rig, "t")]
    assert len(ops) == len(set(ops))
    assert [sum(op == kind for op, _ in ops) for kind in "rucd-"] == [3000, 3000, 1000, 2500, 2500]
    assert rig.verify()["public.t"]["outcome"] == "equal"


@pytest.mark.parametrize("modes", [{}, {"time.precision.mode": "isostring", "decimal.handling.mode": "string"}])
def test_a_sweep_reads_each_kind_of_key_back(rig, modes):
    rig.configure(debezium=modes | {"binary.handling.mode": "hex", "tombstones.on.delete": False})
    rig.sql("""CREATE TABLE t (a date, b timestamp(3), c timestamptz, d time, e numeric(5,2), f numeric, g bytea,
            h uuid, i money, PRIMARY KEY (a, b, c, d, e, f, g, h, i));
        INSERT INTO t SELECT at::date, at::timestamp, at::timestamptz, '01:02:03.4', -1.5, 1200, 'a',
            gen_random_uuid(), 1 FROM unnest(ARRAY['2020-01-02 03:04:05.6', 'infinity', '0044-03-15 BC']) at""")
    rig.run()
    rig.sql("TRUNCATE t")
    rig.run()

    records = read(rig, "t")
    assert [record.value["op"] for record in records] == list("rrrddd")
    assert {record.raw_key for record in records[:3]} == {record.raw_key for record in records[3:]}


def test_keys_keep_the_registrys_id_and_their_bytes_when_the_column_is_widened(rig):
    theirs = {"type": "record", "name": "Key", "namespace": rig.topic("t"), "fields": [{"name": "id", "type": "int"}]}
    schema_id = rig.judge.registry.register_schema(f"{rig.topic('t')}-key", Schema(json.dumps(theirs), "AVRO"))
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t DEFAULT VALUES")
    rig.run()
    rig.sql("ALTER TABLE t ALTER id TYPE bigint; DELETE FROM t")
    rig.run()
    assert {record.raw_key for record in read(rig, "t")} == {b"\0" + schema_id.to_bytes(4) + b"\2"}

    rig.sql(f"INSERT INTO t VALUES ({2**31})")
    assert 'The key column "id" cannot be written' in rig.run(exit_code=1)


def test_schemas_follow_not_null_and_defaults(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v int NOT NULL); INSERT INTO t VALUES (1, 1)")
    rig.run()
    rig.sql("ALTER TABLE t ALTER v DROP NOT NULL, ADD w text NOT NULL DEFAULT 'w'; INSERT INTO t VALUES (2, NULL)")
    rig.run()

    assert read(rig, "t")[-1].value["after"] == {"id": 2, "v": None, "w": "w"}
    assert rig.verify()["public.t"]["outcome"] == "equal"


@pytest.mark.any_postgres
def test_a_nullified_column_is_null_though_it_is_not_null_and_has_a_default(rig):
    rig.sql("""CREATE TABLE t (id int PRIMARY KEY, email text NOT NULL DEFAULT 'none', age int NOT NULL DEFAULT 7);
        ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'a@example', 30)""")
    rig.run()
    rig.configure(tables=[{"table": "t", "columns": {name: {"mask": "nullify"} for name in ("email", "age")}}])
    rig.run()
    rig.sql("INSERT INTO t VALUES (2, 'b@example', 40); UPDATE t SET age = 41 WHERE id = 2; DELETE FROM t WHERE id = 2")
    rig.run()

    records = sorted((record for record in read(rig, "t") if record.value), key=lambda record: record.key["id"])[1:]
    one, two = ({"id": n, "email": None, "age": None} for n in (1, 2))
    assert [(record.value["op"], record.value["before"], record.value["after"]) for record in records] == [
        ("r", None, one),
        ("c", None, two),
        ("u", two, two),
        ("d", two, None),
    ]
    # Connect's converter gives a sink the field's default in place of a null.
    for record in records:
        fields = record.value_schema["fields"][0]["type"][1]["fields"][1:]
        assert [(field["type"], field["default"]) for field in fields] == [
            (["null", "string"], None),
            (["null", "int"], None),
        ]
    assert rig.verify()["public.t"]["outcome"] == "equal"


def test_what_would_move_or_merge_keys_is_refused(rig):
    rig.sql("CREATE TABLE t (at timestamp PRIMARY KEY, v int); INSERT INTO t VALUES ('2020-01-02')")
    rig.run()
    rig.sql("UPDATE t SET v = 1")
    rig.configure(debezium={"time.precision.mode": "isostring"})
    assert "would misread its values" in rig.run(exit_code=1)
    rig.configure(debezium=None, format="native")
    assert "was debezium for the events so far" in rig.run(exit_code=2)
    rig.sql("CREATE TABLE rounded (id numeric PRIMARY KEY)")
    rig.configure(format="debezium", debezium={"decimal.handling.mode": "double"})
    assert "Two rows could get one key" in rig.command("check", exit_code=1)


@pytest.mark.any_postgres
def test_import_debezium_exits_1_if_consumers_would_notice(rig):
    debezium.use_imported_config(rig, properties := debezium.properties(rig, rig.name))
    rig.sql(f"CREATE TABLE t (id int PRIMARY KEY); CREATE PUBLICATION {rig.name} FOR ALL TABLES")
    assert "No problems" in rig.command("check")

    (file := rig.config_path.with_suffix(".json")).write_text(json.dumps(properties | {"transforms": "unwrap"}))
    assert "transforms.unwrap.type is not honoured, and consumers" in rig.command("import-debezium", file, exit_code=1)


@pytest.mark.any_postgres
def test_a_topic_whose_records_were_all_aborted_is_not_taken_for_whole(rig):
    load.fill(rig, 50)
    rig.sql("CREATE PUBLICATION theirs FOR TABLE t")
    rig.sql(f"SELECT pg_create_logical_replication_slot('{rig.name}', 'pgoutput')")
    rig.configure(postgres={"publication": "theirs", "manage_publication": False})
    rig.judge.admin.create_topics([NewTopic(rig.topic("t"), 1, 1)])[rig.topic("t")].result()
    producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address, "transactional.id": f"{rig.name}-theirs"})
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(rig.topic("t"), b"a row", b"its key")
    producer.flush()
    producer.abort_transaction()

    assert "are backfilled unless" in rig.command("recover", "--keep-slot", "--no-backfill")
    rig.run()
    assert len(read(rig, "t")) == 50


@pytest.mark.any_postgres
def test_a_transaction_whose_changes_are_all_held_ends_with_no_events(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(transaction_events=True, on_table_error="hold")
    rig.run()
    rig.command("pause", "t")
    rig.sql("INSERT INTO t VALUES (1)")
    assert "1 change held" in rig.run(exit_code=1)
    ends = [
        (event["status"], event["event_count"], event["data_collections"]) for event in rig.own_events("transaction")
    ]
    assert ends == [("BEGIN", None, None), ("END", 0, [])]
