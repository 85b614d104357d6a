"""Each change arrives once and in order, wherever the connector is killed."""

import random
import signal
from collections import Counter

import pytest

from tests.support.rig import peak_memory_mb
from tests.support.waiting import wait_for

COPIED_ROWS = 150_000


def is_cut(checkpoint):
    return bool(checkpoint["position"]) and checkpoint["position"][0] >= checkpoint["confirm_lsn"]


@pytest.mark.long
def test_pgbench_and_a_large_copy_through_sigkills(rig):
    chance, postgres = random.Random(20261225), rig.sandbox.postgres

    def pgbench(*options):
        return rig.sandbox.supervisor.spawn(
            "pgbench", [postgres.programs / "pgbench", *options, postgres.dsn(rig.name)]
        )

    def kill_after(table, records):
        """Counts uncommitted records too, so a kill can fall anywhere in a Kafka transaction."""
        target = rig.judge.log_size(rig.topic(table)) + records
        connector = rig.spawn()
        wait_for(lambda: rig.judge.log_size(rig.topic(table)) >= target, f"{records} more records of {table}")
        assert connector.end() == -signal.SIGKILL

    pgbench("--initialize", "--init-steps=dtp").finish("make pgbench's tables")
    rig.sql("ALTER TABLE pgbench_history REPLICA IDENTITY FULL; CREATE TABLE copied (id int PRIMARY KEY, v text)")
    rig.configure(kafka={"max_transaction_records": 4000, "topics": {"partitions": 3}})
    rig.run()
    seeded = {"branches": 1, "tellers": 10, "accounts": 100_000}
    rig.sql("""
        INSERT INTO pgbench_branches VALUES (1, 0);
        INSERT INTO pgbench_tellers SELECT generate_series(1, 10), 1, 0;
        INSERT INTO pgbench_accounts SELECT generate_series(1, 100000), 1, 0
    """)
    traffic = pgbench("--no-vacuum", "--client=4", "--rate=200", "--time=280", "--random-seed=1")

    for _ in range(4):
        kill_after("pgbench_history", chance.randint(1, 400))
    rig.copy("copied", (f"{number}\trow {number}" for number in range(COPIED_ROWS)))
    for _ in range(5):
        kill_after("copied", chance.randint(1, 12_000))
    for _ in range(3):
        kill_after("pgbench_history", chance.randint(1, 400))
    traffic.end()
    wait_for(
        lambda: not rig.value("SELECT 1 FROM pg_stat_activity WHERE application_name = 'pgbench'"), "pgbench's end"
    )
    rig.run()

    transactions = len(rig.assert_topic_equals_table("pgbench_history")) - 1  # the first backfill's `t`
    assert transactions == rig.value("SELECT count(*) FROM pgbench_history") > 0
    for table, rows in seeded.items():
        events = rig.assert_topic_equals_table(f"pgbench_{table}")
        assert Counter(event.op for event in events) == {"c": rows, "u": transactions}
    copied = rig.assert_topic_equals_table("copied")
    assert len(copied) == COPIED_ROWS

    # A start's checkpoint repeats the one before it, so a repeat that is cut shows a restart inside the COPY.
    cuts = [each["position"] for each in rig.checkpoints() if is_cut(each)]
    inside = Counter(tuple(cut) for cut in cuts if cut[0] == copied[0].value["source"]["commit_lsn"])
    assert sum(count - 1 for count in inside.values()) >= 2


def test_deduplicating_by_wal_start_alone_would_lose_rows(rig, proxy):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(postgres={"dsn": rig.settings["postgres"]["dsn"] + "?options=-cwal_sender_timeout%3D5s"})
    rig.configure(kafka={"max_transaction_records": 100})
    connector = rig.start()
    proxy.swallow(after_bytes=15_000)
    early = rig.connect()
    early.execute("BEGIN; INSERT INTO t VALUES (-1)")
    rig.copy("t", range(1000))
    early.execute("COMMIT")
    wait_for(lambda: is_cut(rig.checkpoints(settled=False)[-1]), "a checkpoint inside the COPY")
    connector.end()
    rig.sql("SELECT pg_terminate_backend(%s)", [rig.slot("active_pid")])
    rig.run()

    events = rig.assert_topic_equals_table("t")
    assert len(events) == 1001
    _, cut_lsn, cut_ordinal = next(filter(is_cut, rig.checkpoints()))["position"]
    assert any(event.position[2:] == (cut_lsn, cut_ordinal + 1) for event in events), "the cut split one WAL record"
    kept, highest = 0, 0
    for event in events:
        kept += event.value["source"]["lsn"] > highest
        highest = max(highest, event.value["source"]["lsn"])
    assert kept < 20
    assert events[-1].key == {"id": -1}
    assert events[-1].value["source"]["lsn"] < events[0].value["source"]["lsn"]


def test_a_slot_that_is_behind_the_checkpoint_repeats_nothing(rig):
    """As after a kill between the broker's acknowledgement and the confirmation."""
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    rig.wait_for_free_slot()
    names = [rig.name, f"{rig.name}_earlier"]
    rig.sql("SELECT pg_copy_logical_replication_slot(%s, %s)", names)
    rig.sql("INSERT INTO t VALUES (1)")
    rig.run()
    rig.wait_for_free_slot()
    rig.sql("SELECT pg_drop_replication_slot(%s)", [rig.name])
    rig.sql("SELECT pg_copy_logical_replication_slot(%s, %s)", names[::-1])
    assert rig.slot_lsn() < rig.checkpoints()[-1]["confirm_lsn"]
    rig.sql("INSERT INTO t VALUES (2)")
    rig.run()
    assert len(rig.assert_topic_equals_table("t")) == 2


@pytest.mark.long
def test_a_frozen_instance_that_wakes_up_is_fenced(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    zombie = rig.start()
    zombie.send(signal.SIGSTOP)
    rig.sql("INSERT INTO t VALUES (1)")
    after = rig.wal_lsn()
    sent = "SELECT (sent_lsn - '0/0')::int8 FROM pg_stat_replication WHERE application_name = 'walferry'"
    wait_for(lambda: rig.value(sent) >= after, "the row to lie in the zombie's socket")
    rig.sql("SELECT pg_terminate_backend(%s)", [rig.slot("active_pid")])
    successor = rig.start()
    rig.wait_for_events("t", 1)
    zombie.send(signal.SIGCONT)
    rig.wait_for_log(zombie, "Starting again")
    rig.sql("INSERT INTO t VALUES (2)")
    rig.wait_for_events("t", 2)
    rig.stop(zombie)
    assert "WARNING" not in rig.stop(successor)
    assert len(rig.assert_topic_equals_table("t")) == 2


@pytest.mark.long
def test_a_transaction_of_many_bytes_is_atomic_in_little_memory(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    connector = rig.start(fresh=True)
    rig.sql("INSERT INTO t SELECT generate_series(1, 3000), repeat('x', 100000)")
    wait_for(lambda: rig.checkpoints(settled=False)[-1]["position"], "the transaction's delivery")
    assert peak_memory_mb(connector) < 150
    assert not any(map(is_cut, rig.checkpoints()))
    assert sum(1 for _ in rig.judge.messages(rig.topic("t"))) == 3000
