"""A backfill and the stream agree, whatever is written meanwhile. tests/slow has these at 600,000 rows."""

import pytest

from tests.support import backfills
from tests.support.load import churn, fill
from tests.support.waiting import wait_for

ROWS = 12_000


@pytest.mark.long
def test_a_backfill_under_load_is_exact_through_sigkills(rig):
    backfills.under_load_through_kills(rig, ROWS, kills=3)


@pytest.mark.long
def test_commits_that_an_absent_standby_keeps_invisible(rig):
    backfills.with_invisible_commits(rig, ROWS)


@pytest.mark.long
def test_a_transaction_open_across_the_tables_addition(rig):
    backfills.with_a_transaction_open_across_the_addition(rig, ROWS)


@pytest.mark.long
def test_live_tables_flow_and_the_slot_advances_beside_a_throttled_backfill(rig):
    fill(rig, 0, "orders")
    rig.configure(tables=["orders"])
    rig.run()
    backfills.add_throttled(rig, ROWS, seconds=600)
    rig.configure(tables=["orders", "t"])
    with churn(rig, ROWS):
        for order in (1, 2):
            connector = rig.start(backfilled=False)
            rig.sql(f"INSERT INTO orders VALUES ({order})")
            written = rig.wal_lsn()
            rig.wait_for_events("orders", order)
            wait_for(lambda: rig.slot_lsn() >= written, "the slot to advance")  # noqa: B023
            if order == 1:
                rig.wait_for_log(connector, " left")
                assert "The backfill of public.t: " in connector.output()
                assert " a second, 0:" in connector.output()
            connector.end()
    assert 0 < backfills.rows_sent(rig) < ROWS / 4
    backfills.finish_at_full_speed(rig)
    backfills.assert_backfilled_once(rig, ROWS)


@pytest.mark.long
def test_a_transaction_with_more_keys_than_are_remembered(rig):
    backfills.add_throttled(rig, 1000, seconds=20)
    rig.configure(tables=[{"table": "t", "exclude": ["v"]}])
    connector = rig.start(backfilled=False)
    wait_for(lambda: backfills.rows_sent(rig), "the first chunk")
    rig.sql("BEGIN; INSERT INTO t SELECT generate_series(-210000, -1); DELETE FROM t WHERE id > 1000; COMMIT")
    rig.wait_for_log(connector, "No backfill or sweep is left")
    live = set()
    for message in rig.judge.messages(rig.topic("t")):
        (live.add if message.value() else live.discard)(message.key())
    assert len(live) == rig.value("SELECT count(*) FROM t")
