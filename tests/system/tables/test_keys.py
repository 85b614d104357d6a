"""A key is exact, frozen, and partitioned as Java would."""

import subprocess
from datetime import date

import pytest
from confluent_kafka.admin import NewPartitions

from connector.sandbox import programs
from connector.sandbox.servers import Registry

JAVA_PARTITIONER = """
    public class Partition {
        public static void main(String[] keys) {
            for (String key : keys)
                System.out.println(org.apache.kafka.clients.producer.internals.BuiltInPartitioner
                    .partitionForKey(java.util.HexFormat.of().parseHex(key), 12));
        }
    }
"""


@pytest.mark.any_postgres
def test_partitions_are_those_of_the_java_client(rig, tmp_path):
    rig.sql("CREATE TABLE t (id text PRIMARY KEY)")
    rig.configure(kafka={"topics": {"partitions": 12}})
    rig.run()
    rig.sql("INSERT INTO t SELECT repeat('é', n % 7) || n FROM generate_series(1, 300) n")
    rig.run()

    events = rig.events("t")
    (tmp_path / "Partition.java").write_text(JAVA_PARTITIONER)
    java = [programs.java(with_compiler=True), "-cp", f"{programs.kafka()}/*", tmp_path / "Partition.java"]
    chosen = subprocess.check_output([*java, *(event.raw_key.hex() for event in events)], text=True).split()
    assert [event.partition for event in events] == list(map(int, chosen))
    assert len(set(chosen)) == 12


def test_keys_are_bare_and_exact(rig):
    rig.sql("""
        CREATE TABLE t (s smallint, d date, at timestamptz, clock time, u uuid, n numeric(4,1), b bytea,
            PRIMARY KEY (d, s, at, clock, u, n, b))
    """)
    rig.run()
    token = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    for day, instant in [("infinity", "-infinity"), ("9999-12-31", "12000-01-01Z"), ("0001-12-31 BC", "epoch")]:
        rig.sql("INSERT INTO t VALUES (1, %s, %s, '24:00', %s, 'NaN', 'x')", [day, instant, token])
    rig.run()

    keys = [event.key for event in rig.events("t")]
    days = {day: (day - date(1970, 1, 1)).days for day in (date.min, date.max)}
    year_12000_us = int(rig.value("SELECT extract(epoch FROM timestamptz '12000-01-01Z')")) * 10**6
    assert [(key["d"], key["at"]) for key in keys] == [
        (2**63 - 1, -(2**63)),
        (days[date.max], year_12000_us),
        (days[date.min] - 1, 0),
    ]
    assert [keys[0][name] for name in ("clock", "u", "n", "b")] == [86_400_000_000, token, "NaN", b"x"]
    types = {"d": "long", "s": "long", "at": "long", "clock": "long", "u": "string", "n": "string", "b": "bytes"}
    assert rig.judge.schema(f"{rig.topic('t')}-key") == {
        "type": "record",
        "name": "Key",
        "namespace": rig.topic("t"),
        "fields": [{"name": name, "type": type_} for name, type_ in types.items()],
    }


def test_a_key_that_cannot_be_written_stops_after_all_before_it(rig):
    rig.sql("CREATE TABLE t (at timestamp PRIMARY KEY)")
    rig.configure(on_table_error="stop")
    rig.run()
    rig.sql("INSERT INTO t VALUES ('2020-01-01')")
    rig.sql("INSERT INTO t VALUES ('2021-01-01'), ('294276-01-01')")
    log = rig.run(exit_code=1)
    assert 'public.t with the key {"at": "294276-01-01 00:00:00"}, at ' in log
    assert 'The key column "at" cannot be written' in log
    assert len(rig.events("t")) == 1


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_harmless_changes_move_no_key(rig, identity):
    rig.sql(f"CREATE TABLE t (a int, v int, b int, PRIMARY KEY (b, a)); ALTER TABLE t REPLICA IDENTITY {identity}")
    rig.configure(kafka={"topics": {"partitions": 3}})
    rig.run()
    rig.sql("INSERT INTO t SELECT n, 0, -n FROM generate_series(1, 20) n")
    rig.run()
    rig.judge.admin.create_partitions([NewPartitions(rig.topic("t"), 7)])[rig.topic("t")].result()
    # The connector reads each of these only when the catalog has long moved on.
    for change in ("ALTER a TYPE bigint", "ALTER b SET DEFAULT 9", "RENAME a TO renamed", "ADD extra int"):
        rig.sql(f"ALTER TABLE t {change}")
        rig.sql("UPDATE t SET v = v + 1")
    assert "only the first 3 of 7 partitions" in rig.run()
    rig.sql("UPDATE t SET v = v + 1")
    rig.run()

    events = rig.assert_topic_equals_table("t")
    assert len({event.raw_key for event in events}) == 20
    assert all(event.key == {"b": -event.key["a"], "a": event.key["a"]} for event in events)


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE t ALTER id TYPE text",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (other)",
        "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, other); ALTER TABLE t REPLICA IDENTITY FULL",
    ],
)
def test_any_other_key_change_stops_and_a_new_topic_is_a_way_out(rig, change):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, other int NOT NULL)")
    rig.run()
    rig.sql(change)
    rig.sql("INSERT INTO t VALUES (1, 2)")
    assert "give the table a new `topic`" in rig.run(exit_code=1)
    assert rig.events("t") == []
    rig.configure(tables=[{"table": "t", "topic": rig.topic("t2")}])
    rig.run()
    assert [event.op for event in rig.assert_topic_equals_table("t", topic="t2")] == ["c", "r"]


def test_a_key_that_changed_and_changed_back_is_noticed(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, other int NOT NULL)")
    rig.run()
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (other)")
    rig.sql("INSERT INTO t VALUES (1, 2)")
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id)")
    assert 'no longer includes "id"' in rig.run(exit_code=1)


@pytest.mark.any_postgres
@pytest.mark.long
def test_a_registry_with_other_ids_stops_the_connector(sandbox, rig):
    rig.sql("CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY)")
    rig.run()
    rig.sql("INSERT INTO b VALUES (1)")
    empty = Registry(sandbox.supervisor, programs.java(), programs.registry())
    empty.start()
    rig.configure(schema_registry={"url": empty.url})
    assert "all rows would move" in rig.run(exit_code=1)
    empty.process.end()
    rig.configure(schema_registry={"url": sandbox.registry.url})
    rig.run()
    assert rig.ops("b") == [("c", {"id": 1})]


def test_the_key_is_the_identity_index(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, code text NOT NULL); CREATE UNIQUE INDEX by_code ON t (code)")
    rig.sql("ALTER TABLE t REPLICA IDENTITY USING INDEX by_code")
    rig.configure(tables=[{"table": "t", "key": ["id"]}])
    assert "outside the replica identity" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()
    rig.configure(tables=["t"])
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, 'a'); UPDATE t SET id = 2; DELETE FROM t")
    rig.run()
    assert rig.ops("t") == [(op, {"code": "a"}) for op in ("c", "u", "d", "tombstone")]


def test_a_chosen_key_needs_a_sound_index(rig):
    indexes = {
        "nullable": "CREATE UNIQUE INDEX ON {} (k); ALTER TABLE {} ALTER k DROP NOT NULL",
        "partial": "CREATE UNIQUE INDEX ON {} (k) WHERE k > 0",
        "deferred": "ALTER TABLE {} ADD UNIQUE (k) DEFERRABLE",
        "sound": "CREATE UNIQUE INDEX ON {} (k) INCLUDE (id)",
    }
    for table, index in indexes.items():
        rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, k int NOT NULL); ALTER TABLE {table} REPLICA IDENTITY FULL")
        rig.sql(index.format(table, table))
    rig.configure(tables=[{"table": table, "key": ["k"]} for table in indexes])
    log = rig.run(exit_code=1)
    assert [table for table in indexes if f"of public.{table}" in log] == ["nullable", "partial", "deferred"]
    rig.configure(tables=[{"table": "sound", "key": ["k"]}])
    rig.run()
    rig.sql("INSERT INTO sound VALUES (1, 5); UPDATE sound SET id = 2")
    rig.run()
    assert rig.ops("sound") == [("c", {"k": 5}), ("u", {"k": 5})]


def test_a_key_stored_out_of_line_is_taken_from_the_old_row(rig):
    rig.sql("CREATE TABLE t (id text, n int); ALTER TABLE t ALTER id SET STORAGE EXTERNAL, ADD PRIMARY KEY (id)")
    rig.run()
    rig.sql("INSERT INTO t VALUES (repeat('k', 2500), 0); UPDATE t SET n = 1")
    rig.run()
    assert [event.op for event in rig.assert_topic_equals_table("t")] == ["c", "u"]


@pytest.mark.postgres_since(18)
def test_a_key_without_overlaps_is_backfilled_and_fetched_by(rig):
    rig.sql("""
        CREATE EXTENSION btree_gist;
        CREATE TABLE t (id int, during int4range, n int, body text, PRIMARY KEY (id, during WITHOUT OVERLAPS));
        ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t SELECT n % 3, int4range(n, n + 1), n, repeat('x', 9000) FROM generate_series(1, 40) n
    """)
    rig.configure(kafka={"max_transaction_records": 7})
    rig.run()
    rig.sql("UPDATE t SET n = -n")
    rig.run()
    events = rig.events("t")
    assert sorted(event.after["n"] for event in events) == [*range(-40, 0), *range(1, 41)]
    assert {event.after["body"] for event in events} == {"x" * 9000}


def test_a_chunk_that_ends_on_a_byte_that_is_not_utf8_skips_no_key(make_rig):
    rig = make_rig(database_options="ENCODING 'SQL_ASCII' TEMPLATE template0")
    rig.sql("CREATE TABLE t (id text PRIMARY KEY, n int, body text); ALTER TABLE t ALTER body SET STORAGE EXTERNAL")
    for n, key in enumerate(["'a'", r"E'b\xc4'", "'bő'", r"E'b\xc5\xc5'", "'b€'", "'c'"]):
        rig.sql(f"INSERT INTO t VALUES ({key}, {n}, repeat('x', 9000))")
    rig.configure(kafka={"max_transaction_records": 2}, on_bad_row="dead_letter")
    rig.run()
    rig.sql("UPDATE t SET n = n + 10")
    rig.run()
    events = rig.events("t")
    assert [event.key["id"] for event in events] == ["a", "bő", "b€", "c"] * 2
    assert {event.after["body"] for event in events} == {"x" * 9000}
