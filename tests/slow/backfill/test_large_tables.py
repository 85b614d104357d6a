import pytest

from tests.support import backfills
from tests.support.rig import peak_memory_mb

ROWS = 600_000
pytestmark = pytest.mark.timeout(900)


def test_a_backfill_under_load_is_exact_through_sigkills(rig):
    backfills.under_load_through_kills(rig, ROWS, kills=6)


def test_commits_that_an_absent_standby_keeps_invisible(rig):
    backfills.with_invisible_commits(rig, ROWS)


def test_a_transaction_open_across_the_tables_addition(rig):
    backfills.with_a_transaction_open_across_the_addition(rig, ROWS)


def test_a_sweep_of_many_keys_takes_little_memory(rig):
    rig.sql("CREATE TABLE t (id text PRIMARY KEY)")
    rig.sql("INSERT INTO t SELECT repeat(md5(n::text), 6) FROM generate_series(1, 700000) n")
    connector = rig.start(fresh=True)
    rig.sql("TRUNCATE t")
    rig.wait_for_log(connector, "700,000 rows deleted")
    assert peak_memory_mb(connector) < 200
