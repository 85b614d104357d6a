"""With the real timeouts: a frozen connector holds up no migration, and a slow one still finishes its read."""

import pytest

from tests.support.outages import frozen_pids


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (n int, body text); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.sql("INSERT INTO t SELECT n, repeat('x', 20000) FROM generate_series(1, 2000) n")
    rig.configure(backfill={"rows_per_second": 50})
    return rig


def test_ddl_passes_a_connector_that_froze_in_a_keyless_backfill(rig):
    connector = rig.start(backfilled=False)
    rig.wait_for_events("t", 2)
    with frozen_pids([connector.pid]):
        rig.sql("SET lock_timeout = '40s'; ALTER TABLE t ADD v int")
    rig.stop(connector)
    rig.configure(backfill={"rows_per_second": None})
    rig.run()
    rig.assert_topic_equals_table("t")


def test_a_keyless_backfill_that_outlasts_the_timeouts_is_read_once(rig):
    rig.run()
    assert [event.op for event in rig.assert_topic_equals_table("t")] == ["t"] + ["r"] * 2000
