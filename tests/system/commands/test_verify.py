import pytest
from confluent_kafka import Producer

from tests.support.load import absent_standby, churn, fill
from tests.support.outages import frozen_pids
from tests.support.terminal import on_terminal
from tests.support.waiting import wait_for


def forge(rig, table, key, value, partition):
    producer = Producer({"bootstrap.servers": rig.sandbox.kafka.address})
    producer.produce(rig.topic(table), value, key, partition)
    assert producer.flush(60) == 0


def send_again(rig, table, event, *, as_tombstone=False):
    (message,) = (m for m in rig.judge.messages(rig.topic(table)) if (m.partition(), m.offset()) == event[2:4])
    forge(rig, table, message.key(), None if as_tombstone else message.value(), message.partition())


def keys(named):
    return [(each["key"], *each["columns"]) for each in named["keys"]]


@pytest.mark.long
def test_a_removed_a_stale_and_a_resurrected_record_are_named_and_mended_under_live_writes(rig):
    fill(rig, 3000)
    rig.sql("ALTER TABLE t ADD note text; INSERT INTO t VALUES (-1, 0), (-2, 0), (-3, 0)")
    rig.configure(kafka={"topics": {"partitions": 3}})
    connector = rig.start()
    first = {event.key["id"]: event for event in rig.events("t")}
    rig.sql("UPDATE t SET v = 7 WHERE id = -2; DELETE FROM t WHERE id = -3")
    rig.wait_for_events("t", 3006)
    with churn(rig, 3000):
        assert rig.verify()["public.t"]["outcome"] == "equal"
        for key in (-1, -2, -3):
            send_again(rig, "t", first[key], as_tombstone=key == -1)

        verdict = rig.verify("t", exit_code=1)["public.t"]
        assert keys(verdict["missing"]) == [({"id": "-1"},)]
        assert keys(verdict["differing"]) == [({"id": "-2"}, "v")]
        assert keys(verdict["extra"]) == [({"id": "-3"},)]

        said = rig.command("verify", "--repair")
        assert "1 missing, 1 extra, 1 differing, now repaired" in said
        assert "differs  id=-2: v" in said
        assert "What this cannot prove" in said
        assert rig.verify()["public.t"]["outcome"] == "equal"
    rig.stop(connector)

    (entry,) = rig.journal("repair")
    assert "1 missing (-1), 1 extra (-3), 1 differing (-2)" in entry["message"]
    first_chunk = max(event.position for event in first.values())
    unstreamed = [e for e in rig.events("t") if e.value and not e.value["source"]["txId"] and e.position > first_chunk]
    assert sorted((event.op, event.key["id"]) for event in unstreamed) == [("d", -3), ("r", -2), ("r", -1)]


@pytest.mark.postgres_since(15)
def test_filters_masks_remarks_older_schemas_and_large_values_raise_no_alarm(rig):
    rig.sql("""
        CREATE TABLE t (id int PRIMARY KEY, card text, ssn text, day date, gone int, n int, tags text[], big text);
        ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
        INSERT INTO t SELECT n, 'c' || n, 's', 'infinity', n, 0, '{a,NULL}', repeat('x', 5000)
        FROM generate_series(-5, 50) n""")
    entry = {"table": "t", "where": "id > 0", "exclude": ["ssn"], "columns": {"card": {"mask": "hash"}}}
    rig.configure(tables=[entry], mask_secret="pepper")
    connector = rig.start()
    rig.sql(
        "UPDATE t SET n = 1 WHERE id < 10; ALTER TABLE t DROP gone, ADD later int; UPDATE t SET later = 1 WHERE id = 3"
    )

    assert (rig.verify()["public.t"]["outcome"], rig.verify()["public.t"]["rows"]) == ("equal", 50)

    # Both dates become the last one that Avro's readers hold, and differ only in the remark.
    old = next(event for event in rig.events("t") if event.key["id"] == 20)
    rig.sql("UPDATE t SET day = '12000-01-01', card = 'other', ssn = 'other' WHERE id = 20")
    wait_for(lambda: rig.events("t", settled=False)[-1].key["id"] == 20, "the update")
    send_again(rig, "t", old)
    assert keys(rig.verify(exit_code=1)["public.t"]["differing"]) == [({"id": "20"}, "card", "day")]

    rig.configure(tables=["t"])
    assert "another config" in rig.command("verify", exit_code=1)
    rig.stop(connector)


@pytest.mark.local_servers
def test_commits_that_are_streamed_and_not_yet_visible_raise_no_alarm(rig):
    fill(rig, 10)
    rig.sql("CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1), (1)")
    connector = rig.start()
    with absent_standby(rig) as commit_invisibly:
        commit_invisibly("UPDATE t SET v = 1 WHERE id = 2; DELETE FROM t WHERE id = 4; UPDATE bag SET v = 2")
        rig.wait_for_events("bag", 5)
        verdicts = rig.verify()
    rig.stop(connector)
    assert [verdict["outcome"] for verdict in verdicts.values()] == ["equal", "equal"]


def test_a_keyless_table_is_a_multiset(rig):
    rig.sql("CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (9)")
    connector = rig.start()
    rig.sql("TRUNCATE bag; INSERT INTO bag VALUES (1), (1), (2), (3); DELETE FROM bag WHERE v = 3")
    rig.sql("UPDATE bag SET v = 4 WHERE v = 2")
    events = rig.wait_for_events("bag", 9)
    assert rig.verify()["public.bag"]["rows"] == 3

    send_again(rig, "bag", events[3])
    verdict = rig.verify("--repair")["public.bag"]

    assert (verdict["outcome"], verdict["extra"]["count"], verdict["missing"]["count"]) == ("repaired", 1, 0)
    rig.stop(connector)
    truncate, *rows = rig.events("bag")[-4:]
    assert (truncate.op, sorted(event.after["v"] for event in rows)) == ("t", [1, 1, 4])


@pytest.mark.long
@pytest.mark.any_postgres
def test_foreign_records_are_named_and_thousands_of_keys_are_repaired_by_a_whole_backfill(rig):
    fill(rig, 2500)
    rig.configure(tables=[{"table": "t", "backfill": False}], kafka={"topics": {"partitions": 2}})
    connector = rig.start()
    verdict = rig.verify("--repair")["public.t"]
    assert (verdict["outcome"], verdict["missing"]["count"], len(verdict["missing"]["keys"])) == (
        "repaired",
        2500,
        2000,
    )
    assert "`backfill` is off" in verdict["notes"][0]

    one, two = list(rig.judge.messages(rig.topic("t")))[:2]
    forge(rig, "t", one.key(), b"not Avro", one.partition())
    forge(rig, "t", two.key(), two.value(), 1 - two.partition())
    forge(rig, "t", b"stranger", two.value(), 0)
    for body in (b"", one.key()[5:] + b"\0"):
        forge(rig, "t", one.key()[:5] + body, two.value(), 0)
    verdict = rig.verify(exit_code=1)["public.t"]
    rig.sql("TRUNCATE t")
    rig.wait_for_log(connector, "2,500 rows deleted")

    assert "the sweep leaves them" in rig.stop(connector)
    assert [each["foreign"] for each in verdict["extra"]["keys"]] == [True] * 4
    assert [each["columns"] for each in verdict["differing"]["keys"]] == [[]]


@pytest.mark.long
@pytest.mark.any_postgres
def test_it_says_when_the_connector_is_not_running_or_is_behind(rig):
    fill(rig, 10)
    assert "has never run" in rig.command("verify", exit_code=1)
    rig.run()
    assert "not running" in rig.command("verify")  # nothing has changed, so it can still be shown

    rig.sql("UPDATE t SET v = 1")
    assert "public.t: not verified, since the connector is not running" in rig.command("verify", exit_code=1)

    connector = rig.start()
    rig.wait_for_events("t", 20)
    with frozen_pids([connector.pid]):
        rig.sql("UPDATE t SET v = 2")
        assert "bytes of WAL behind" in rig.command("verify", "--wait", "1", exit_code=1)
    assert "does not capture" in rig.command("verify", "other", exit_code=2)
    rig.stop(connector)


def test_it_waits_for_the_backfill_and_the_sweep_that_a_migration_needs(rig):
    fill(rig, 100)
    connector = rig.start()
    rig.sql("TRUNCATE t; INSERT INTO t VALUES (1, 1); ALTER TABLE t ADD filled int DEFAULT 5")
    assert rig.verify()["public.t"]["outcome"] == "equal"
    rig.stop(connector)


@pytest.mark.any_postgres
def test_a_compacted_topic(rig):
    fill(rig, 50)
    quickly = {"min.compaction.lag.ms": 0, "delete.retention.ms": 0, "segment.ms": 100, "min.cleanable.dirty.ratio": 0}
    rig.configure(kafka={"topics": {"config": quickly}})
    connector = rig.start()
    rig.sql("UPDATE t SET v = 1; DELETE FROM t WHERE id > 50")

    def compacted():
        rig.sql("UPDATE t SET v = v + 1 WHERE id = 2")
        return not any(event.op == "r" for event in rig.events("t", settled=False))

    wait_for(compacted, "compaction")
    assert rig.verify()["public.t"]["rows"] == 25
    rig.stop(connector)


@pytest.mark.any_postgres
def test_a_terminal_shows_a_bar(rig):
    fill(rig, 10)
    rig.run()
    with on_terminal(rig, "verify") as screen:
        wait_for(lambda: "1 table: 1 equal" in screen(), "the verdict")
        assert "━" in screen()
        assert "read of " in screen()


@pytest.mark.any_postgres
def test_a_repair_keeps_the_rows_that_on_truncate_ignore_keeps(rig):
    fill(rig, 5)
    rig.sql("CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (9)")
    fill(rig, 3, "u")
    rig.configure(tables=[*({"table": table, "on_truncate": "ignore"} for table in ("t", "bag")), "u"])
    connector = rig.start()
    rig.sql("TRUNCATE t, bag, u")
    verdicts = rig.verify("--repair")
    rig.stop(connector)
    assert [(each["outcome"], each["kept"]) for each in verdicts.values()] == [("equal", 1), ("equal", 5), ("equal", 0)]
    assert rig.replay("u") == []
    assert (len(rig.events("t")), len(rig.events("bag"))) == (5, 2)


@pytest.mark.any_postgres
def test_tables_that_cannot_be_compared_are_never_passed_over(rig):
    for table in ("t", "dropped"):
        fill(rig, 1, table)
    rig.run()
    rig.sql("DROP TABLE dropped")
    rig.run()
    rig.sql("CREATE TABLE new (id int PRIMARY KEY); CREATE TABLE unfit (v int)")
    outcomes = {table.removeprefix("public."): each["outcome"] for table, each in rig.verify(exit_code=1).items()}
    assert outcomes == {"t": "equal", **dict.fromkeys(("dropped", "new", "unfit"), "unverified")}


@pytest.mark.any_postgres
def test_tail_names_another_producers_record_and_goes_on(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    forge(rig, "t", b"junk", b"not Avro", 0)
    rig.sql("INSERT INTO t VALUES (42)")
    rig.run()
    tail = rig.spawn("--from-beginning", command="tail")
    rig.wait_for_log(tail, "id=42")
    assert "partition 0, offset 0 cannot be decoded" in rig.stop(tail)
