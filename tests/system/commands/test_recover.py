"""`walferry recover`, after each kind of gap."""

import subprocess

import pytest

from tests.support.waiting import wait_for

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t SELECT generate_series(1, 20), 'old';
    CREATE TABLE bag (v int); ALTER TABLE bag REPLICA IDENTITY FULL; INSERT INTO bag VALUES (1), (1), (2)
"""
IN_THE_GAP = "DELETE FROM t WHERE id = 5; UPDATE t SET v = 'new' WHERE id = 6; DELETE FROM bag WHERE v = 2"


@pytest.fixture
def rig(rig):
    rig.sql(TABLES)
    rig.configure(kafka={"topics": {"partitions": 3}})
    rig.run()
    rig.wait_for_free_slot()
    return rig


def drop_slot(rig):
    rig.sql("SELECT pg_drop_replication_slot(%s)", [rig.name])


def lose(*suffixes):
    return lambda rig: [rig.delete_topic(f"{rig.name}.{suffix}") for suffix in suffixes]


def assert_mended(rig):
    rig.sql("INSERT INTO t VALUES (100, 'after')")
    rig.run()
    rig.assert_topic_equals_table("bag")
    return rig.assert_topic_equals_table("t")


@pytest.mark.parametrize(
    "harm",
    [
        pytest.param(drop_slot, id="dropped_slot"),
        pytest.param(
            lambda rig: rig.sql("SELECT pg_replication_slot_advance(%s, pg_current_wal_lsn())", [rig.name]),
            id="advanced",
        ),
        pytest.param(lambda rig: rig.sql(f"DROP PUBLICATION {rig.name}"), id="dropped_publication"),
        pytest.param(lose("checkpoint"), id="lost_checkpoint"),
        pytest.param(lose("checkpoint", "tables", "journal"), id="lost_state"),
    ],
)
def test_after_a_gap_the_topics_equal_the_tables_again(rig, harm):
    epoch = rig.checkpoints()[-1]["epoch"]
    rig.sql(IN_THE_GAP)
    harm(rig)
    assert "walferry recover" in rig.run(exit_code=3)
    assert "have 2 tables backfilled and swept" in rig.command("recover")
    assert [event.position[0] > epoch for event in assert_mended(rig) if event.key == {"id": 100}][-1]
    assert len(rig.journal("recovery")) == 1


@pytest.mark.long
def test_a_shrinking_headroom_is_told_and_the_lost_slot_is_replaced(rig):
    def write():
        rig.sql("SELECT pg_logical_emit_message(true, 'filler', ''); SELECT pg_switch_wal()")

    with rig.server_setting("max_slot_wal_keep_size", "96MB"):
        connector, holder = rig.start(), rig.connect()
        holder.execute("BEGIN; INSERT INTO t VALUES (50)")  # keeps the slot's WAL
        for _ in range(5):
            write()
        rig.wait_for_log(connector, "over half of max_slot_wal_keep_size")
        rig.stop(connector)
        holder.execute("COMMIT")
        rig.sql(IN_THE_GAP)
        wait_for(lambda: write() or rig.sql("CHECKPOINT") or rig.slot("wal_status") == "lost", "the slot's loss")
    assert "invalidated" in rig.command("recover", "--keep-slot", exit_code=1)
    rig.command("recover")
    assert_mended(rig)


@pytest.mark.long
def test_it_refuses_beside_a_connector_and_does_nothing_where_nothing_is_asked(rig):
    connector = rig.start()
    assert "is running" in rig.command("recover", exit_code=1)
    assert "WARNING" not in rig.stop(connector)
    rig.sql(IN_THE_GAP)
    assert "nothing to do" in rig.command("recover", "--no-backfill")
    assert len({event.position[0] for event in assert_mended(rig) if event.value}) == 1


@pytest.mark.long
def test_a_sound_slot_is_kept_with_its_backlog_and_one_that_the_stream_cannot_pass_is_not(rig):
    rig.sql("UPDATE t SET v = 'for a moment' WHERE id = 6;" + IN_THE_GAP)
    rig.delete_topic(f"{rig.name}.tables")
    rig.run(exit_code=3)
    assert "go on from the slot" in rig.command("recover")
    assert {"id": 6, "v": "for a moment"} in [event.after for event in assert_mended(rig) if event.value]
    rig.sql(f"DROP PUBLICATION {rig.name}")
    rig.sql("DELETE FROM t WHERE id = 100")
    rig.sql(f"CREATE PUBLICATION {rig.name} FOR TABLE t, bag")
    rig.run(exit_code=3)
    assert "are given up" in rig.command("recover")
    assert_mended(rig)


@pytest.mark.long
def test_a_character_that_the_stream_cannot_pass_is_a_gap(make_rig):
    rig = make_rig(database_options="ENCODING WIN1252 TEMPLATE template0")
    rig.sql(TABLES)
    rig.run()
    rig.sql(r"UPDATE t SET v = convert_from('\x81', 'WIN1252') WHERE id = 1")
    assert "Correct the row first" in rig.run(exit_code=3)
    rig.sql("UPDATE t SET v = 'mended' WHERE id = 1")
    rig.command("recover")
    assert_mended(rig)


def recovery_that_waits_for_a_transaction(rig):
    rig.sql(IN_THE_GAP)
    drop_slot(rig)
    holder = rig.connect()
    holder.execute("BEGIN; INSERT INTO t VALUES (50)")
    recovery = rig.spawn(command="recover")
    rig.wait_for_log(recovery, "before the slot can be made")
    return recovery, holder


@pytest.mark.long
def test_it_can_be_killed_and_repeated(rig):
    recovery, holder = recovery_that_waits_for_a_transaction(rig)
    recovery.end()
    holder.execute("COMMIT")
    rig.wait_for_free_slot()
    assert "did not finish" in rig.run(exit_code=3)
    for _ in range(2):
        rig.command("recover")
    assert_mended(rig)


@pytest.mark.long
def test_a_connector_that_is_started_meanwhile_waits_for_it(rig):
    recovery, holder = recovery_that_waits_for_a_transaction(rig)
    connector = rig.spawn()
    rig.wait_for_log(connector, "Waiting for the instance")
    holder.execute("COMMIT")
    rig.finish(recovery)
    rig.wait_for_log(connector, "Streaming")
    rig.stop(connector)
    assert_mended(rig)


def test_keep_slot_takes_over_a_slot_with_its_backlog(make_rig):
    rig = make_rig()
    rig.sql(TABLES + "; CREATE PUBLICATION theirs FOR TABLE t")
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.name])
    rig.sql(IN_THE_GAP)
    assert "There is no publication" in rig.command("recover", "--keep-slot", exit_code=1)
    rig.configure(postgres={"publication": "theirs"}, tables=[{"table": "t", "backfill": False}, "bag"])
    rig.command("recover", "--keep-slot", "--no-backfill")
    rig.run()
    assert rig.ops("t") == [("d", {"id": 5}), ("tombstone", {"id": 5}), ("u", {"id": 6})]
    rig.assert_topic_equals_table("bag")


@pytest.mark.long
def test_a_restore_from_a_backup_loses_its_phantom_rows(cluster):
    rig = cluster.rig
    rig.sql(TABLES)
    backup = cluster.add_standby(syncing=False)
    backup.stop()
    rig.run()
    rig.sql(IN_THE_GAP + "; INSERT INTO t SELECT generate_series(21, 2000)")
    rig.run()
    cluster.primary.crash()
    backup.start()
    backup.promote()
    cluster.use(backup)
    rig.run(exit_code=3)
    rig.command("recover")
    assert_mended(rig)


@pytest.mark.long
def test_a_new_cluster_under_a_write_freeze_needs_no_backfill(cluster):
    rig, old = cluster.rig, cluster.primary
    rig.sql("""
        CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE filler AS SELECT generate_series(1, 300000); DROP TABLE filler;
        CREATE TABLE t (gone int, id serial PRIMARY KEY, secret text, m mood); ALTER TABLE t DROP gone;
        INSERT INTO t (secret, m) VALUES ('hidden', 'glad')
    """)
    rig.configure(tables=[{"table": "t", "exclude": ["secret"]}], sequences=["owned"])
    connector = rig.start()
    rig.sql("ALTER TABLE t RENAME secret TO renamed; INSERT INTO t (renamed) VALUES ('hidden')")
    wait_for(lambda: "renamed" in str(rig.state("t")["seen"]), "the watch")
    was, new = rig.state("t"), cluster.new_server()
    rig.configure(postgres={"dsn": new.dsn()})
    with new.connect() as connection:
        connection.execute("CREATE TABLE shifts_the_oids ()")
        connection.execute(f"CREATE DATABASE {rig.name}")
    assert "is running on" in rig.command("recover", exit_code=1)
    rig.stop(connector)
    assert "has none of the tables" in rig.command("recover", exit_code=1)
    rig.configure(postgres={"dsn": old.dsn(rig.name)})
    rig.run()

    dump = subprocess.run([old.programs / "pg_dump", old.dsn(rig.name)], capture_output=True, check=True).stdout
    restore = [new.programs / "psql", "-v", "ON_ERROR_STOP=1", new.dsn(rig.name)]
    subprocess.run(restore, input=dump, capture_output=True, check=True)
    cluster.use(new)
    rig.configure(postgres={"dsn": new.dsn(rig.name)})
    assert "The checkpoint is of" in rig.run(exit_code=3)
    rig.command("recover", "--no-backfill")
    rig.sql("INSERT INTO t (renamed, m) VALUES ('hidden', 'glad'); UPDATE t SET m = NULL WHERE id = 1")
    rig.run()

    now, events = rig.state("t"), rig.events("t")
    assert (now["oid"] != was["oid"], now["value_schema_id"]) == (True, was["value_schema_id"])
    assert [(event.op, event.key["id"]) for event in events] == [("r", 1), ("c", 2), ("c", 3), ("u", 1)]
    assert events[3].position[1] < events[0].position[1], "the LSNs should be lower"
    assert rig.replay("t") == [{"id": 1, "m": None}, {"id": 2, "m": None}, {"id": 3, "m": "glad"}]
    assert [event["last_value"] for event in rig.own_events("sequences")] == [1, 2, 3]
