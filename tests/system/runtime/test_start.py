"""A start that would do harm or lose changes is refused, with the fix, and leaves nothing behind."""

import signal

import pytest
from confluent_kafka.admin import NewTopic

from tests.support.waiting import wait_for


def test_tables_whose_writes_would_fail_are_not_published(rig):
    rig.sql("""
        CREATE TABLE fine (id int PRIMARY KEY);
        CREATE TABLE no_key (id int);
        CREATE TABLE nothing_set (id int PRIMARY KEY); ALTER TABLE nothing_set REPLICA IDENTITY NOTHING;
        CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE);
        CREATE TABLE parted (id int) PARTITION BY HASH (id); ALTER TABLE parted REPLICA IDENTITY FULL;
        CREATE TABLE leaf PARTITION OF parted FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    """)
    log = rig.run(exit_code=1)
    rig.assert_nothing_was_made()
    fixes = [
        *(f"ALTER TABLE public.{table} REPLICA IDENTITY FULL;" for table in ("no_key", "deferred", "leaf")),
        "ALTER TABLE public.nothing_set REPLICA IDENTITY DEFAULT;",
    ]
    for fix in fixes:
        assert fix in log
        rig.sql(fix)
    rig.run()
    for table in ("no_key", "nothing_set", "deferred", "parted"):
        rig.sql(
            f"INSERT INTO {table} VALUES (1), (3); UPDATE {table} SET id = id + 1; DELETE FROM {table} WHERE id = 2"
        )
    rig.sql("INSERT INTO deferred VALUES (5); UPDATE deferred SET id = id + 1")
    rig.run()
    for table in ("no_key", "nothing_set", "deferred", "parted"):
        rig.assert_topic_equals_table(table)


def test_a_later_table_that_is_unfit_stops_nothing(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    rig.sql("CREATE TABLE scratch (n int); CREATE UNLOGGED TABLE cache (id int PRIMARY KEY); INSERT INTO t VALUES (1)")
    rig.run()
    rig.sql("DELETE FROM scratch")
    assert sorted(entry["table"] for entry in rig.journal("table_skipped")) == ["public.cache", "public.scratch"]
    assert len(rig.events("t")) == 1


@pytest.mark.any_postgres
def test_colliding_topics_are_refused_until_one_is_named(rig):
    rig.sql("CREATE SCHEMA a; CREATE SCHEMA a_b")
    tables = ['public."pay$run"', 'public."pay#run"', "a.b_c", "a_b.c"]
    for table in tables:
        rig.sql(f"CREATE TABLE {table} (id int PRIMARY KEY)")
    rig.configure(tables=tables)
    assert rig.run(exit_code=1).count("collides with") == 2
    rig.assert_nothing_was_made()
    rig.configure(tables=[tables[0], {"table": tables[1], "topic": f"{rig.name}.journal"}])
    assert "Walferry's own topic" in rig.run(exit_code=1)
    rig.configure(tables=[tables[0], {"table": tables[1], "topic": f"{rig.name}-hash"}])
    rig.run()
    rig.sql(f"INSERT INTO {tables[0]} VALUES (1); INSERT INTO {tables[1]} VALUES (2)")
    rig.run()
    assert rig.ops("pay_run") == [("c", {"id": 1})]
    assert [event.key for event in rig.judge.events(f"{rig.name}-hash")] == [{"id": 2}]


def test_names_that_the_database_lacks_get_the_nearest(rig):
    rig.sql("CREATE TABLE orders (id int PRIMARY KEY, total int); CREATE VIEW recent AS SELECT 1")
    rig.configure(tables=["public.ordres", "recent", {"table": "orders", "columns": {"totl": {"as": "text"}}}])
    log = rig.run(exit_code=2)
    for words in (".yaml:7: tables[0]", "did you mean public.orders?", "is a view", 'did you mean "total"?'):
        assert words in log


def test_a_wrong_password_is_named_and_not_shown(rig):
    rig.configure(postgres={"password": "hunter2"})
    log = rig.run(exit_code=1)
    assert "password authentication failed" in log
    assert "hunter2" not in log


def test_it_refuses_to_be_a_synchronous_standby(rig):
    with rig.server_setting("synchronous_standby_names", "ANY 1 (*)"):
        assert "synchronous standby" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()


@pytest.mark.any_postgres
@pytest.mark.parametrize(("suffix", "policy"), [("checkpoint", "delete"), ("public.bare", "compact")])
def test_a_topic_that_would_lose_records_is_refused(rig, suffix, policy):
    rig.sql("CREATE TABLE bare (n int); ALTER TABLE bare REPLICA IDENTITY FULL")
    topic = f"{rig.name}.{suffix}"
    rig.judge.admin.create_topics([NewTopic(topic, 1, 1, config={"cleanup.policy": policy})])[topic].result()
    assert f"The topic {topic}" in rig.run(exit_code=1)
    assert rig.slot("slot_name") is None


@pytest.mark.long
@pytest.mark.any_postgres
def test_batches_fit_a_small_topic_and_a_record_that_cannot_stops(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v text)")
    rig.configure(kafka={"topics": {"config": {"max.message.bytes": 50_000}}})
    rig.run()
    noise = "(SELECT string_agg(md5(n || ' ' || part), '') FROM generate_series(1, {}) part)"
    rig.sql(f"INSERT INTO t SELECT n, {noise.format(30)} FROM generate_series(1, 1000) n")
    rig.run()
    rig.sql(f"INSERT INTO t SELECT n, {noise.format(9000)} FROM generate_series(0, 0) n")
    assert f"too large for the topic {rig.topic('t')}" in rig.run(exit_code=1)

    rig.set_topic_limit("t", 1_000_000)
    rig.run()
    rig.assert_topic_equals_table("t")


def test_a_second_instance_waits_and_then_takes_over(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    first, second = rig.start(), rig.spawn()
    rig.wait_for_log(second, "Waiting for the instance")
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 1)
    assert "WARNING" not in first.output(), "the second instance fenced the first"
    first.end()
    rig.sql("INSERT INTO t VALUES (2)")
    rig.wait_for_events("t", 2)
    rig.stop(second)
    assert len(rig.assert_topic_equals_table("t")) == 2


@pytest.mark.long
def test_a_second_instance_is_not_ready_with_a_wrong_config_and_does_not_undo_a_newer_one(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, ssn text); INSERT INTO t VALUES (1, 'old')")
    first, stale = rig.start(), rig.spawn()
    rig.wait_for_log(stale, "Waiting for the instance")
    rig.config_path = rig.config_path.with_stem(f"{rig.name}-newer")  # so that those two have nothing to reload
    rig.configure(tables=["typo"])
    assert "no table public.typo" in rig.run(exit_code=2)

    stale.send(signal.SIGSTOP)
    rig.stop(first)
    rig.configure(tables=[{"table": "t", "exclude": ["ssn"]}])
    rig.sql("INSERT INTO t VALUES (2, 'secret')")
    rig.run()
    stale.send(signal.SIGCONT)
    assert "newer config" in rig.finish(stale, 1)
    assert "secret" not in str(rig.events("t"))


def test_a_first_start_says_what_it_waits_for_and_leaves_no_slot_if_stopped(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    blocker = rig.connect()
    blocker.execute("BEGIN; INSERT INTO t VALUES (1)")
    connector = rig.spawn()
    rig.wait_for_log(connector, f"Waiting for the transaction of process {blocker.info.backend_pid}")
    connector.send(signal.SIGTERM)
    rig.finish(connector)
    wait_for(lambda: rig.slot("slot_name") is None, "the unfinished slot to go")


def test_another_connectors_publication_is_left_alone(make_rig):
    rig, other = make_rig(), make_rig()
    rig.sql(
        "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); CREATE PUBLICATION dba FOR TABLE a"
    )
    rig.run()
    for publication, said in ((rig.name, "belongs to the connector"), ("dba", "was not made by this connector")):
        other.configure(postgres=rig.settings["postgres"] | {"publication": publication}, tables=["b"])
        assert said in other.run(exit_code=1)
    assert rig.value("SELECT count(*) FROM pg_publication_tables") == 3


@pytest.mark.any_postgres
def test_a_mistyped_topic_prefix_does_not_take_over_the_slot(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.run()
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_free_slot()
    before = rig.slot_lsn()
    rig.configure(kafka={"topic_prefix": f"{rig.name}x"})
    assert "kafka.topic_prefix" in rig.run(exit_code=1)
    assert rig.slot_lsn() == before


@pytest.mark.long
def test_the_widest_table_that_postgresql_allows(rig):
    rig.sql(f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{n} int' for n in range(1599))})")
    rig.sql("INSERT INTO t (id, c1598) VALUES (1, 1)")
    rig.run()
    rig.sql("UPDATE t SET c1598 = 2")
    rig.run()
    assert len(rig.assert_topic_equals_table("t")) == 2
