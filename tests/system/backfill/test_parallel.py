"""Several workers share tables, and ranges of one table."""

import pytest

from tests.support import backfills
from tests.support.load import fill
from tests.support.waiting import wait_for

ROWS = 20_000


def ranges(rig):
    return [key_range for job in rig.state("t")["jobs"] for key_range in job["ranges"]]


def stop_amid_ranges(rig):
    rig.configure(backfill={"workers": 3, "rows_per_second": 1000})
    connector = rig.start(backfilled=False)
    wait_for(lambda: len(ranges(rig)) > 3 and backfills.rows_sent(rig) > 1000, "several ranges")
    connector.end()


@pytest.mark.long
def test_each_range_resumes_by_itself_under_writes_and_kills(rig):
    rig.configure(backfill={"workers": 4})
    backfills.under_load_through_kills(rig, ROWS, kills=2)
    stored = rig.judge.documents(f"{rig.name}.tables")
    assert max(len(job["ranges"]) for state in stored for job in state.get("jobs", ())) > 4


@pytest.mark.long
def test_no_worker_overwrites_a_commit_that_is_invisible(rig):
    rig.configure(backfill={"workers": 3})
    backfills.with_invisible_commits(rig, ROWS)


@pytest.mark.long
def test_ranges_go_by_the_order_of_the_index_and_one_worker_finishes_them(rig):
    rig.sql(f"""
        CREATE TABLE t (a text COLLATE "C" NOT NULL, b int NOT NULL) PARTITION BY HASH (b);
        CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        ALTER TABLE t ADD PRIMARY KEY (a, b);
        INSERT INTO t SELECT E'it''s\\t' || n % 7, n FROM generate_series(1, {ROWS}) n; ANALYZE t
    """)
    stop_amid_ranges(rig)
    rig.configure(backfill={"workers": 1})
    backfills.finish_at_full_speed(rig)
    assert len(backfills.assert_backfilled_once(rig, ROWS)) == ROWS


@pytest.mark.long
@pytest.mark.postgres_since(15)
def test_no_range_ends_at_a_key_that_the_filter_leaves_out(rig):
    fill(rig, 2 * ROWS)
    rig.configure(tables=[{"table": "t", "where": "id % 3 <> 0"}])
    stop_amid_ranges(rig)
    assert all(int(bound[1][0]) % 3 for key_range in ranges(rig) for bound in key_range if bound)


@pytest.mark.long
def test_a_key_with_another_order_is_read_once_more_and_not_once_for_each_range(rig):
    rig.sql("CREATE TABLE t (id int NOT NULL, b int NOT NULL, PRIMARY KEY (id, b))")
    rig.sql(f"INSERT INTO t SELECT n, -n FROM generate_series(1, {ROWS}) n; ANALYZE t")
    rig.configure(tables=[{"table": "t", "key": ["id", "b"]}])
    stop_amid_ranges(rig)
    rig.sql("CREATE UNIQUE INDEX other ON t (b, id); ALTER TABLE t REPLICA IDENTITY USING INDEX other")
    rig.sql("ALTER TABLE t DROP CONSTRAINT t_pkey")
    backfills.finish_at_full_speed(rig)
    assert len(rig.assert_topic_equals_table("t")) < 2 * ROWS


@pytest.mark.long
def test_no_chunk_from_before_a_migration_follows_another_workers_from_after_it(rig):
    fill(rig, ROWS)
    rig.configure(backfill={"workers": 4, "rows_per_second": 2000})
    connector = rig.start(backfilled=False)
    wait_for(lambda: len(ranges(rig)) > 3, "several ranges")
    for number in range(3):
        rig.sql(f"ALTER TABLE t ADD c{number} int")
        wait_for(lambda: f"c{number}" in rig.events("t", settled=False)[-1].after, "rows with the new column")  # noqa: B023
    rig.stop(connector)
    backfills.finish_at_full_speed(rig)
    widths = [len(event.after) for event in rig.events("t")]
    assert widths == sorted(widths)
    assert (set(widths), len(widths)) == ({2, 3, 4, 5}, ROWS)


@pytest.mark.long
def test_a_few_tables_are_read_at_a_time_and_locked_ones_keep_no_other_back(rig):
    tables = [f"t{number:02}" for number in range(12)]
    for table in tables:
        fill(rig, 10_000 if table in tables[:5] else 10, table)
    rig.configure(backfill={"workers": 2, "rows_per_second": 500})
    connector = rig.start(backfilled=False)
    wait_for(lambda: backfills.rows_sent(rig, "t00"), "the first rows")
    assert "is finished" not in connector.output()
    locker = rig.connect()
    locker.execute(f"BEGIN; LOCK {', '.join(tables[:5])}")
    connector.wait_until(lambda: connector.output().count("is finished") >= 7, "the tables that are free")
    locker.execute("COMMIT")
    rig.stop(connector)
    backfills.finish_at_full_speed(rig)
    for table in tables:
        assert rig.assert_topic_equals_table(table)


@pytest.mark.long
def test_a_table_without_a_key_says_why_it_begins_again(rig):
    rig.sql(
        "CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t SELECT generate_series(1, 5000)"
    )
    rig.configure(backfill={"workers": 2, "rows_per_second": 200})
    connector = rig.start(backfilled=False)
    wait_for(lambda: backfills.rows_sent(rig), "the first rows")
    assert "begins again" not in rig.stop(connector)
    rig.configure(backfill={"rows_per_second": None})
    assert "begins again at its first row. The table has no key" in rig.run()
    rig.assert_topic_equals_table("t")
