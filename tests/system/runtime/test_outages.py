"""Servers freeze, crash and restart, and the connector needs no help."""

import signal
import time

import pytest

from tests.support.outages import assert_freeze_is_harmless, frozen, sender_timeout
from tests.support.waiting import wait_for


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v text)")
    return rig


def insert(rig, rows=100, size=10):
    rig.sql(f"INSERT INTO t (v) SELECT repeat('x', {size}) FROM generate_series(1, {rows})")


def assert_all_arrives(rig, connector):
    rows = rig.value("SELECT count(*) FROM t")
    rig.wait_for_events("t", rows)
    rig.stop(connector)
    assert len(rig.assert_topic_equals_table("t")) == rows


@pytest.mark.long
def test_a_frozen_broker_moves_no_slot_and_drops_no_connection(rig):
    assert_freeze_is_harmless(rig, sender_timeout_s=3, freeze_s=10)


@pytest.mark.long
@pytest.mark.any_postgres
def test_a_frozen_registry_drops_no_connection(rig):
    sender_timeout(rig, 3)
    connector = rig.start()
    walsender = rig.slot("active_pid")
    with frozen(rig.sandbox.registry):
        insert(rig)
        heard = "SELECT reply_time > now() - interval '1 s' AND now() > %s + interval '5 s' FROM pg_stat_replication"
        since = rig.value("SELECT now()")
        wait_for(lambda: rig.sql(heard, [since]) == [(True,)], "a status update past the server's timeout")
    assert rig.slot("active_pid") == walsender
    assert_all_arrives(rig, connector)


@pytest.mark.long
def test_the_slot_advances_while_only_others_write(rig, make_rig):
    neighbour = make_rig()
    rig.configure(tables=["t"])
    rig.run()
    # From here on, the connector's sessions cannot write.
    rig.sql(f"ALTER DATABASE {rig.name} SET default_transaction_read_only = on")
    connector = rig.start()
    neighbour.sql("CREATE TABLE busy AS SELECT generate_series(1, 100000)")
    rig.sql("CREATE TABLE uncaptured AS SELECT generate_series(1, 1000)")
    written = rig.wal_lsn()
    confirmed = wait_for(lambda: (lsn := rig.slot_lsn()) >= written and lsn, "the slot's advance")
    assert rig.checkpoints()[-1]["confirm_lsn"] >= confirmed
    assert rig.checkpoints()[-1]["position"] is None
    assert "WARNING" not in rig.stop(connector)


@pytest.mark.parametrize("end", [pytest.param("stop", marks=pytest.mark.long), "crash"])
def test_nothing_is_lost_or_doubled_when_postgres_restarts(rig, end):
    connector, postgres = rig.start(), rig.sandbox.postgres
    insert(rig)
    rig.wait_for_events("t", 100)
    insert(rig, 20_000)
    getattr(postgres, end)()
    rig.wait_for_log(connector, "Cannot connect to PostgreSQL")
    postgres.start()
    rig.reconnect()
    insert(rig)
    assert_all_arrives(rig, connector)


@pytest.mark.parametrize("rows", [1, 1000], ids=["reading", "held back"])
@pytest.mark.long
def test_postgres_shuts_down_while_kafka_is_frozen(rig, rows):
    connector, postgres = rig.start(), rig.sandbox.postgres
    with frozen(rig.sandbox.kafka):
        insert(rig, rows, size=50_000)
        postgres.process.send(signal.SIGINT)
        try:
            postgres.process.wait(60)  # half of the Kafka transaction's timeout, which would also free it
        finally:
            postgres.crash()
            postgres.start()
    rig.reconnect()
    assert_all_arrives(rig, connector)


@pytest.mark.any_postgres
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["clean", "killed"])
@pytest.mark.long
def test_kafka_restarts(rig, number):
    connector, kafka = rig.start(), rig.sandbox.kafka
    insert(rig)
    rig.wait_for_events("t", 100)
    insert(rig, 20_000)
    kafka.process.end(number)
    insert(rig)
    kafka.start()
    insert(rig)
    assert_all_arrives(rig, connector)


@pytest.mark.any_postgres
def test_an_outage_past_the_transaction_timeout_leaves_no_hole(rig):
    rig.configure(kafka={"client": {"transaction.timeout.ms": 2000}})
    connector = rig.start()
    insert(rig)
    with frozen(rig.sandbox.kafka):
        insert(rig)
        rig.wait_for_log(connector, "Starting again")
        insert(rig)
    insert(rig)
    assert_all_arrives(rig, connector)


@pytest.mark.any_postgres
@pytest.mark.long
def test_the_registry_restarts(rig):
    connector, registry = rig.start(), rig.sandbox.registry
    registry.process.end()
    try:
        insert(rig)
        rig.wait_for_log(connector, "Cannot reach the schema registry")
    finally:
        registry.start()
    assert_all_arrives(rig, connector)


@pytest.mark.long
def test_a_connection_that_swallows_traffic_is_given_up(rig, proxy):
    sender_timeout(rig, 3)
    connector = rig.start()
    proxy.swallow()
    insert(rig)
    rig.wait_for_log(connector, "PostgreSQL has been silent")
    assert_all_arrives(rig, connector)


@pytest.mark.long
@pytest.mark.any_postgres
@pytest.mark.parametrize("phase", ["starting", "committing"])
def test_sigterm_exits_0_within_five_seconds_while_kafka_is_frozen(rig, phase):
    connector = rig.start() if phase == "committing" else None
    with frozen(rig.sandbox.kafka):
        if connector:
            insert(rig, 1000, size=20_000)
        else:
            connector = rig.spawn()
            wait_for(lambda: rig.value("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"), "the connector's lock")
        asked_at = time.monotonic()
        rig.stop(connector)
        assert time.monotonic() - asked_at < 5
    rig.run()
    rig.assert_topic_equals_table("t")
