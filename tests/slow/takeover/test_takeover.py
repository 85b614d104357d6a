"""Real Debezium hands its topics over under writes, and takes them back."""

import re
from collections import defaultdict

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

from connector.sandbox import connect, programs
from tests.slow.takeover.ledger import (
    LEDGER,
    PARTITIONS,
    ROWS,
    assert_no_key_moved,
    changes_by_key,
    committed,
    start_debezium,
    take_over,
    wait_for_more,
)
from tests.support import debezium, load
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.local_servers]


@pytest.mark.parametrize("encoding", ["avro", "json", "json-with-schema", "string"])
def test_a_live_takeover_and_the_way_back(rig, worker, encoding):
    topic = rig.topic("t")
    load.fill(rig, ROWS)
    rig.judge.admin.create_topics([NewTopic(topic, PARTITIONS, 1)])[topic].result()
    start_debezium(rig, worker, encoding)
    debezium.wait_for_debezium(worker, rig.name, lambda: rig.judge.log_size(topic) >= ROWS, "the snapshot")
    rig.sql(LEDGER)

    with debezium.consuming(rig, topic) as consumed:
        with load.churn(rig, ROWS):
            wait_for_more(rig)
            rig.copy("t", [f"{-n}\t0" for n in range(1, 400)])
            wait_for_more(rig, 800)
            assert "checked as a takeover" in rig.command("check")
            worker.process.end()  # the worst way to stop: its slot is now far behind its topic
            rig.wait_for_free_slot()
            theirs = len(debezium.read(rig, topic))
            assert "take over from Debezium" in rig.run(exit_code=3)
            connector, _ = take_over(rig)
        rig.stop(connector)
        rig.run()
        records = debezium.read(rig, topic)
        wait_for(lambda: len(consumed) == len(records), "the consumer")

    (taken_over,) = rig.journal("takeover")
    assert int(taken_over["message"].split("skipped ")[1].split()[0].replace(",", "")) > 1000
    assert "and 0 may be doubled" in taken_over["message"]
    assert len(records) > theirs + 300
    assert changes_by_key(consumed) == committed(rig)
    assert_no_key_moved(records)

    again = connect.Connect(rig.sandbox, f"{rig.name}-worker", avro=True)
    try:
        debezium.stop(again, rig, rig.name)
        rig.sql("UPDATE t SET v = v + 1 WHERE id < 0")
        again.request("DELETE", f"{rig.name}/offsets")
        start_debezium(rig, again, encoding, **{"snapshot.mode": "no_data"})
        again.request("PUT", f"{rig.name}/resume")
        wait_for(lambda: changes_by_key(debezium.read(rig, topic)) == committed(rig), "Debezium to go on")
    finally:
        again.process.end()
    assert_no_key_moved(debezium.read(rig, topic))


@pytest.mark.parametrize("deletes", ["rewrite", "tombstone"])
def test_a_live_takeover_of_flat_rows(rig, worker, deletes):
    def change(record):
        is_delete = not record.value or record.value.get("__deleted") == "true"
        return None if is_delete else record.value["v"]

    topic = rig.topic("t")
    load.fill(rig, ROWS)
    first = {row["id"]: row["v"] for row in rig.rows("t")}
    rig.judge.admin.create_topics([NewTopic(topic, PARTITIONS, 1)])[topic].result()
    unwrap = {"type": "io.debezium.transforms.ExtractNewRecordState", "delete.tombstone.handling.mode": deletes}
    chain = {"transforms": "flat"} | {f"transforms.flat.{name}": value for name, value in unwrap.items()}
    start_debezium(rig, worker, "json", **chain)
    debezium.wait_for_debezium(worker, rig.name, lambda: rig.judge.log_size(topic) >= ROWS, "the snapshot")
    rig.sql(LEDGER)

    with debezium.consuming(rig, topic) as consumed:
        with load.churn(rig, ROWS):
            wait_for_more(rig, 800)
            worker.process.end()
            rig.wait_for_free_slot()
            imported = rig.config_path.read_text()
            rig.config_path.write_text(re.sub("deletes: .*", "deletes: drop", imported))
            assert "unlike what `deletes`" in rig.command("recover", "--keep-slot", "--no-backfill", exit_code=1)
            rig.config_path.write_text(imported)
            connector, said = take_over(rig)
            assert "may come again" in said
        rig.stop(connector)
        rig.run()
        records = debezium.read(rig, topic)
        wait_for(lambda: len(consumed) == len(records), "the consumer")

    assert not rig.journal("backfill_planned")
    assert_no_key_moved(records)
    theirs, ours = defaultdict(list), defaultdict(list)
    for record in consumed:
        (ours if "walferry.event" in dict(record.headers) else theirs)[record.key["id"]].append(change(record))
    for id_, changes in committed(rig).items():  # Debezium has sent a start of them, and Walferry an end
        history = ([first[id_]] if id_ in first else []) + [v for _, v in changes]
        assert theirs[id_] == history[: len(theirs[id_])]
        assert ours[id_] == history[len(history) - len(ours[id_]) :]
        assert len(theirs[id_]) + len(ours[id_]) >= len(history)


def test_a_takeover_in_another_encoding_or_with_other_json_keys_is_refused(rig, worker):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL UNIQUE); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.sql("INSERT INTO t VALUES (1, 1)")
    topic = rig.topic("t")
    rig.judge.admin.create_topics([NewTopic(topic, 1, 1)])[topic].result()
    start_debezium(rig, worker, "json")
    debezium.wait_for_debezium(worker, rig.name, lambda: rig.judge.log_size(topic), "the snapshot")
    debezium.stop(worker, rig, rig.name)
    imported = rig.config_path.read_text()
    for old, new, said in (
        ("encoding: json", "encoding: {key: json, value: json-with-schema}", "are not Debezium's envelopes"),
        ("encoding: json", "encoding: {key: json-with-schema, value: json}", "are not JSON with one schema"),
        ("encoding: json", "encoding: {key: string, value: json}", "has keys such as"),
        ("- public.t", "- {table: public.t, key: [code]}", "has keys such as"),
    ):
        rig.config_path.write_text(imported.replace(old, new))
        assert said in rig.command("recover", "--keep-slot", "--no-backfill", exit_code=1)


def test_a_takeover_that_would_move_keys_is_refused(rig, worker):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL UNIQUE); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.sql("INSERT INTO t SELECT n, n FROM generate_series(1, 3) n")
    topic = rig.topic("t")
    rig.judge.admin.create_topics([NewTopic(topic, 1, 1)])[topic].result()
    start_debezium(rig, worker)
    debezium.wait_for_debezium(worker, rig.name, lambda: rig.judge.log_size(topic) == 3, "the snapshot")
    debezium.stop(worker, rig, rig.name)
    imported = rig.config_path.read_text()

    rig.config_path.write_text(imported.replace("- public.t", "- {table: public.t, key: [code]}"))
    refusal = rig.command("recover", "--keep-slot", "--no-backfill", exit_code=1)
    assert "has the key (id int32), and the table would get (code int32)" in refusal

    rig.config_path.write_text(imported)
    rig.judge.admin.create_partitions([NewPartitions(topic, 50)])[topic].result()
    wait_for(lambda: rig.judge.topics()[topic] == 50, "the new partitions")
    refusal = rig.command("recover", "--keep-slot", "--no-backfill", exit_code=1)
    assert "that Java's partitioner now puts in" in refusal
    assert f"{rig.name}.checkpoint" not in rig.judge.topics()


def test_a_snapshot_that_debezium_did_not_finish_is_done_again(rig, worker):
    load.fill(rig, 20_000)
    start_debezium(rig, worker, **{"max.batch.size": "100", "max.queue.size": "200", "poll.interval.ms": "1000"})
    debezium.wait_for_debezium(worker, rig.name, lambda: rig.topic("t") in rig.judge.topics(), "the topic")
    wait_for(lambda: rig.judge.log_size(rig.topic("t")), "the first rows")
    worker.process.end()
    rig.wait_for_free_slot()
    assert len(debezium.read(rig, rig.topic("t"))) < 20_000

    assert "are backfilled unless `backfill` is off: public.t" in rig.command("recover", "--keep-slot", "--no-backfill")
    rig.run()
    assert rig.verify()["public.t"]["outcome"] == "equal"


def test_partitions_unfit_tables_and_expired_topics_are_not_passed_over(rig, worker):
    rig.sql("""CREATE TABLE p (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE p1 PARTITION OF p DEFAULT;
        CREATE TABLE log (v int); CREATE TABLE t (id int PRIMARY KEY, code int NOT NULL UNIQUE);
        ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO p VALUES (1); INSERT INTO t VALUES (1, 7)""")
    start_debezium(rig, worker, **{"table.include.list": "", "message.key.columns": "public.t:code"})
    debezium.wait_for_debezium(worker, rig.name, lambda: rig.topic("t") in rig.judge.topics(), "the topics")
    rig.sql("INSERT INTO p VALUES (2)")
    wait_for(lambda: rig.judge.log_size(rig.topic("p1")) == 2, "the change")
    debezium.stop(worker, rig, rig.name)
    for deletion in rig.judge.admin.delete_records([TopicPartition(rig.topic("t"), 0, -1)]).values():
        deletion.result()
    rig.sql("INSERT INTO p VALUES (3)")
    imported = rig.config_path.read_text()

    rig.config_path.write_text(imported.replace('["code"]', '["id"]'))
    refusal = rig.command("recover", "--keep-slot", "--no-backfill", exit_code=1)
    assert "list each partition in `tables`: public.p1" in refusal
    assert "public.log has no replica identity" in refusal
    assert "has the key (code int32), and the table would get (id int32)" in refusal

    rig.config_path.write_text(imported.replace("tables:", "exclude_tables: [p, log]\ntables:\n  - public.p1"))
    rig.command("recover", "--keep-slot", "--no-backfill")
    rig.run()
    assert [record.key["id"] for record in debezium.read(rig, rig.topic("p1"))][-1] == 3
    assert debezium.read(rig, rig.topic("t")) == []
    assert len(rig.journal("takeover")) == 2


READER = """
import java.nio.file.*;
import java.util.*;
import org.apache.kafka.connect.json.JsonConverter;

public class Read {
    public static void main(String[] arguments) throws Exception {
        var avro = new io.apicurio.registry.utils.converter.AvroConverter<Object>();
        avro.configure(Map.of("apicurio.registry.url", arguments[0], "apicurio.registry.as-confluent", "true",
            "apicurio.registry.use-id", "contentId", "apicurio.registry.headers.enabled", "false"), false);
        var json = new JsonConverter();
        json.configure(Map.of("schemas.enable", "true", "replace.null.with.default", "false"), false);
        for (String line : Files.readAllLines(Path.of(arguments[1]))) {
            var read = avro.toConnectData("topic", HexFormat.of().parseHex(line));
            System.out.println(new String(json.fromConnectData("topic", read.schema(), read.value())));
        }
        System.exit(0);
    }
}
"""


def test_connects_avro_converter_reads_our_records(rig):
    rig.sql("""CREATE TABLE t (id serial PRIMARY KEY, name text NOT NULL, price numeric(5,2), exact numeric,
        at timestamptz, day date, tags text[], details jsonb, place point)""")
    rig.configure(format="debezium", transaction_events=True, messages="*")
    rig.run()
    rig.sql("""INSERT INTO t VALUES (1, 'a', 1.5, 2.5, '2020-01-02 03:04+00', '1970-01-03', '{x,NULL}', '{}', '(1,2)');
        SELECT pg_logical_emit_message(true, 'outbox', 'hello'); DELETE FROM t""")
    rig.run()
    topics, folder = [rig.topic("t"), f"{rig.name}.transaction", f"{rig.name}.message"], rig.sandbox.supervisor.folder
    parts = [part for topic in topics for m in rig.judge.messages(topic) for part in (m.key(), m.value()) if part]
    (folder / "records").write_text("\n".join(part.hex() for part in parts))
    (folder / "Read.java").write_text(READER)
    runtime, _, converter = connect.jars()
    command = [programs.java(with_compiler=True), "-cp", f"{converter}/plugin/*:{runtime}/*", folder / "Read.java"]
    reader = rig.sandbox.supervisor.spawn(
        "read", [*command, f"{rig.sandbox.registry.origin}/apis/registry/v2", "records"]
    )
    reader.finish("read the records")

    key, created, _, deleted, _, _, begin, _, end, _, message = read = debezium.json_lines(reader.output())
    assert len(read) == len(parts)
    assert (key["schema"]["name"], key["payload"]) == (f"{rig.topic('t')}.Key", {"id": 1})
    after = created["payload"]["after"]
    assert after | {"place": after["place"]["y"]} == {
        "id": 1,
        "name": "a",
        "price": "AJY=",
        "exact": {"scale": 1, "value": "GQ=="},
        "day": 2,
        "at": "2020-01-02T03:04:00.000000Z",
        "tags": ["x", None],
        "details": "{}",
        "place": 2.0,
    }
    names = {field["field"]: field.get("name") for field in created["schema"]["fields"][1]["fields"]}
    assert (names["price"], names["day"]) == ("org.apache.kafka.connect.data.Decimal", "io.debezium.time.Date")
    assert (deleted["payload"]["op"], deleted["payload"]["source"]["table"]) == ("d", "t")
    assert (begin["payload"]["status"], end["payload"]["event_count"]) == ("BEGIN", 3)
    assert message["payload"]["message"] == {"prefix": "outbox", "content": "aGVsbG8="}
