"""More tables than one request or one transaction takes, and DDL among them."""

import threading

import pytest

from connector.tables.catalog_watcher import FOREGROUND_TABLES_MAX
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.long, pytest.mark.any_postgres, pytest.mark.timeout(900)]

TABLES = FOREGROUND_TABLES_MAX + 20


@pytest.fixture
def rig(rig):
    rig.sql("".join(f"CREATE TABLE t{n} (id int PRIMARY KEY); INSERT INTO t{n} VALUES (1);" for n in range(TABLES)))
    rig.use_encoding("json")
    return rig


def count(rig, table):
    return len(list(rig.judge.messages(rig.topic(table), settled=False)))


def test_they_are_published_in_batches_and_a_locked_one_by_itself(rig):
    rig.configure(tables=["t0"])
    rig.run()
    rig.configure(tables=["public.*"])
    (locker := rig.connect()).execute("BEGIN; LOCK t7 IN SHARE MODE")
    connector = rig.start(backfilled=False)
    rig.wait_for_log(connector, "Waiting for a lock, to publish public.t7")
    assert rig.value("SELECT count(*) FROM pg_publication_rel") == TABLES - 1
    assert rig.value("SELECT count(DISTINCT xmin::text) FROM pg_publication_rel") < 55
    locker.execute("COMMIT")
    rig.wait_for_log(connector, "is finished", TABLES - 1)
    rig.stop(connector)
    assert {verdict["outcome"] for verdict in rig.verify("t7*").values()} == {"equal"}


def test_a_discovery_that_waits_keeps_no_other_table_back_and_misses_nothing(rig, proxy):
    def wait_in_discovery(link, data):
        """Only a discovery reads the whole publication."""
        if is_armed and b"obj_description" in data and b"to_jsonb" in data:
            is_waiting.set()
            may_go_on.wait(120)
        return data

    is_armed, is_waiting, may_go_on = False, threading.Event(), threading.Event()
    proxy._from_client = wait_in_discovery
    rig.configure(tables=[{"table": "t1", "exclude": ["secret"]}, "public.*"])
    rig.sql("ALTER TABLE t1 ADD secret text")
    connector = rig.start()
    is_armed = True
    try:
        rig.sql("ALTER TABLE t2 ADD v int DEFAULT 7; CREATE TABLE fresh AS SELECT 1 id")
        rig.sql("ALTER TABLE fresh ADD PRIMARY KEY (id)")
        assert is_waiting.wait(120)
        rig.sql("INSERT INTO t3 VALUES (2)")
        wait_for(lambda: count(rig, "t3") == 2, "another table's change")
        # These outdate what the discovery has read so far.
        rig.sql("ALTER TABLE t1 RENAME secret TO hidden; INSERT INTO t1 VALUES (2, 'a secret'); TRUNCATE t4")
        rig.sql("ALTER TABLE t2 RENAME v TO w; INSERT INTO t2 VALUES (2); CREATE TABLE copy AS TABLE t1")
        rig.sql("ALTER TABLE copy ADD PRIMARY KEY (id)")
        wait_for(lambda: count(rig, "t2") == 2, "the change after the second migration")
    finally:
        may_go_on.set()
    rig.wait_for_log(connector, "public.copy is not captured")
    for table in ("t1", "t2", "t4", "fresh"):
        assert rig.verify(table)[f"public.{table}"]["outcome"] == "equal"
    assert "Starting again" not in rig.stop(connector)
    assert not any(b"a secret" in message.value() for message in rig.judge.messages(rig.topic("t1")))


def test_a_publication_that_was_taken_over_can_lose_a_table(rig):
    rig.sql(f"CREATE PUBLICATION {rig.name} FOR TABLE t0")
    connector = rig.start()
    rig.sql("ALTER TABLE t3 DROP CONSTRAINT t3_pkey")
    rig.wait_for_log(connector, "public.t3 is out of the publication")
    rig.stop(connector)


def test_more_partitions_than_the_controller_makes_at_once(rig):
    """The broker only tries it, since making them would take minutes."""
    rig.configure(kafka={"topics": {"partitions": 100}})
    assert "No problems" in rig.command("check")
