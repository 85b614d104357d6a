"""One table's fault holds that table, and its changes arrive once and in order when the cause is gone."""

import json
import threading
from contextlib import contextmanager

import pytest

from tests.support.judge import replay_keyless
from tests.support.kafka_proxy import END_TXN
from tests.support.waiting import DEADLINE_S, wait_for

pytestmark = pytest.mark.any_postgres

TABLES = """
    CREATE TABLE t (id int PRIMARY KEY, v int, large text); ALTER TABLE t ALTER large SET STORAGE EXTERNAL;
    CREATE TABLE other (id serial PRIMARY KEY);
    CREATE TABLE log (n int, note text); ALTER TABLE log REPLICA IDENTITY FULL;
    INSERT INTO t VALUES (1, 0, repeat('x', 5000))
"""
OVERSIZED = "repeat('y', 3000000)"


@pytest.fixture
def rig(rig):
    rig.sql(TABLES)
    rig.configure(kafka={"topics": {"partitions": 1}})
    return rig


def streamed(rig, table):
    return [(e.op, (e.key or {}).get("id")) for e in rig.events(table) if e.value and e.value["source"]["txId"]]


def assert_others_flow(rig):
    count = len(rig.events("other", settled=False))
    rig.sql("INSERT INTO other DEFAULT VALUES")
    rig.wait_for_events("other", count + 1)
    rig.wait_for_slot()


@contextmanager
def locked(rig, table):
    connection = rig.connect()
    with connection.transaction():
        connection.execute(f"LOCK {table}")
        yield


@pytest.fixture
def killed_midway(rig, kafka_proxy):
    """Kills the connector once one batch of the table's records is committed, and the next is written but is not."""
    rig.configure(kafka={"max_transaction_records": 50})

    @contextmanager
    def kill(table, phase="replaying"):
        topic = rig.topic(table)

        def size():
            return rig.judge.log_size(topic) if topic in rig.judge.topics() else 0

        before, has_committed, is_midway = size(), threading.Event(), threading.Event()

        def allow_one_commit(api, request):
            if api == END_TXN and has_committed.is_set():
                is_midway.set()
                return b""
            if api == END_TXN and size() > before:
                has_committed.set()
            return request

        kafka_proxy.on_request = allow_one_commit
        yield
        assert is_midway.wait(DEADLINE_S)
        for connector in rig.connectors:
            connector.end()
        kafka_proxy.on_request = lambda api, request: request
        rig.wait_for_phase(table, phase)

    return kill


def insert(rig, ids):
    """Returns what `streamed` must have for them."""
    rig.copy("t (id)", ids)
    return [("c", n) for n in ids]


class LargeRow:
    said = "too large for the topic"

    def cause(self, rig):
        rig.sql(f"UPDATE t SET large = {OVERSIZED} WHERE id = 1")

    def end(self, rig, connector):
        rig.set_topic_limit("t", 4_000_000)


class BreakingMigration:
    said = '"v" of public.t changed from integer to text'

    def cause(self, rig):
        rig.sql("ALTER TABLE t ALTER v TYPE text; UPDATE t SET large = 'z' WHERE id = 1")

    def end(self, rig, connector):
        rig.reload(connector, tables=[{"table": "t", "columns": {"v": {"accept_type": "text"}}}, "public.*"])


class MissingGrant:
    said = "GRANT SELECT ON public.t"

    def cause(self, rig):
        rig.sql(f"REVOKE SELECT ON t FROM {rig.name}; UPDATE t SET v = 1 WHERE id = 1")

    def end(self, rig, connector):
        rig.sql(f"GRANT SELECT ON t TO {rig.name}")


class UnfitKey:
    said = "has no unique index"

    def cause(self, rig):
        rig.sql("ALTER TABLE t REPLICA IDENTITY FULL, DROP CONSTRAINT t_pkey")
        rig.wait_for_phase("t", "held")
        rig.sql("ALTER TABLE t ALTER large SET STORAGE EXTERNAL; UPDATE t SET v = 1 WHERE id = 1")

    def end(self, rig, connector):
        rig.sql("ALTER TABLE t ADD PRIMARY KEY (id)")


@pytest.mark.parametrize(
    "fault",
    [
        BreakingMigration(),
        *(pytest.param(each, marks=pytest.mark.long) for each in (LargeRow(), MissingGrant(), UnfitKey())),
    ],
    ids=lambda f: type(f).__name__,
)
def test_a_held_table_loses_nothing_through_kills_while_the_others_flow(rig, killed_midway, fault):
    role = rig.connect_as_role()
    for table in ("t", "other", "log"):
        rig.sql(f"ALTER TABLE {table} OWNER TO {role}")
    rig.configure(tables=[{"table": "t", "key": ["id"]}, "public.*"] if isinstance(fault, UnfitKey) else ["public.*"])
    connector = rig.start()
    fault.cause(rig)
    rig.wait_for_phase("t", "held")
    assert fault.said in connector.output().partition(" ERROR public.t is held")[2]

    rig.copy("t", [f"{n}\t0\t{'x' * 5000 if n == 2 else ''}" for n in range(2, 302)])
    rig.sql("UPDATE t SET v = 7 WHERE id = 2; DELETE FROM t WHERE id = 3")
    assert_others_flow(rig)
    status = rig.wait_for_status(lambda status: status["held_changes"] == 303)
    assert [(each["table"], each["kind"]) for each in status["tables"] if each["kind"] == "held"] == [
        ("public.t", "held")
    ]
    assert fault.said in rig.command("status", exit_code=1)
    assert fault.said in rig.command("check", exit_code=1)
    assert rig.verify("t", exit_code=1)["public.t"]["outcome"] == "unverified"
    assert fault.said in rig.journal("table_held")[0]["message"]

    connector.end()
    rig.sql("ALTER TABLE t ADD later int; INSERT INTO t (id, later) VALUES (400, 1)")
    connector = rig.start(backfilled=False)
    assert_others_flow(rig)
    assert streamed(rig, "t") == []

    with killed_midway("t"):
        fault.end(rig, connector)
    assert "public.t goes on" in connector.output()
    rig.sql("INSERT INTO t (id) VALUES (401)")
    rig.run()
    inserts = [("c", n) for n in range(2, 302)]
    assert streamed(rig, "t") == [("u", 1), *inserts, ("u", 2), ("d", 3), ("c", 400), ("c", 401)]
    assert rig.verify("t")["public.t"]["outcome"] == "equal"
    assert rig.state("t")["phase"] == "streaming"


@pytest.mark.long
def test_a_lock_holds_the_table_whose_toast_value_it_keeps_and_a_kill_in_the_replay_doubles_nothing(rig):
    connector = rig.start()
    rig.command("pause", "t")
    rig.sql("INSERT INTO t (id) SELECT generate_series(2, 50); UPDATE t SET v = 1 WHERE id = 1")
    rig.sql("TRUNCATE log; INSERT INTO t (id) VALUES (51)")
    with locked(rig, "t"):
        rig.command("resume", "t")
        rig.wait_for_events("t", 50)  # the replay stands in the middle of a transaction
        connector.end()
        connector = rig.start(backfilled=False)
        rig.wait_for_phase("t", "held")
        assert "a lock on public.t" in rig.state("t")["reason"]
        assert_others_flow(rig)
    rig.wait_for_phase("t", "streaming")
    assert streamed(rig, "t") == [*(("c", n) for n in range(2, 51)), ("u", 1), ("c", 51)]
    rig.assert_topic_equals_table("t")


@pytest.mark.long
def test_a_lock_that_outlasts_the_deadline_holds_a_streaming_table_which_loses_nothing_through_kills(
    rig, killed_midway
):
    rig.run()
    rig.sql("UPDATE t SET v = 1; INSERT INTO other DEFAULT VALUES")
    inserts = insert(rig, range(2, 302))
    with killed_midway("t"), locked(rig, "t"):
        assert "public.t is held" in rig.run(exit_code=1)
        assert rig.ids("other") == [1]
        connector = rig.start()
        assert_others_flow(rig)
        connector.end()
        rig.start()
        assert_others_flow(rig)
        assert streamed(rig, "t") == []
    inserts += insert(rig, [400])
    rig.run()
    assert streamed(rig, "t") == [("u", 1), *inserts]
    rig.assert_topic_equals_table("t")


@pytest.mark.long
def test_a_paused_table_loses_nothing_through_kills_while_the_others_flow(rig, killed_midway):
    connector = rig.start()
    rig.command("pause", "t")
    rig.sql("UPDATE t SET v = 1")
    inserts = insert(rig, range(2, 152))
    assert_others_flow(rig)
    connector.end()
    inserts += insert(rig, range(152, 302))
    rig.start()
    assert_others_flow(rig)
    assert (rig.state("t")["phase"], streamed(rig, "t")) == ("paused", [])

    with killed_midway("t"):
        rig.spawn("t", command="resume")
    inserts += insert(rig, [400])
    rig.run()
    assert streamed(rig, "t") == [("u", 1), *inserts]
    rig.assert_topic_equals_table("t")


def test_a_refused_topic_holds_its_keyless_table_with_a_truncate_and_a_migration(rig):
    connector = rig.start()
    rig.set_topic_config(rig.topic("log"), "cleanup.policy", "compact")
    rig.sql("INSERT INTO log VALUES (1), (1), (2); INSERT INTO other DEFAULT VALUES")
    rig.wait_for_phase("log", "held")
    rig.sql("DELETE FROM log WHERE n = 2; TRUNCATE log; ALTER TABLE log ADD later int; INSERT INTO log VALUES (3)")
    connector.end()
    connector = rig.start()
    rig.sql("UPDATE log SET later = 4")
    assert_others_flow(rig)
    assert "set cleanup.policy=delete" in rig.command("status", exit_code=1)

    rig.set_topic_config(rig.topic("log"), "cleanup.policy", "delete")
    rig.wait_for_phase("log", "streaming")
    assert [op for op, _ in streamed(rig, "log")] == [*"cccdtcu"]
    assert replay_keyless(rig.events("log")) == rig.rows("log")
    assert rig.ids("other") == [1, 2]


def test_a_table_that_is_made_again_with_another_key_takes_its_held_changes_to_a_new_topic(rig):
    connector = rig.start()
    rig.sql("DROP TABLE t; CREATE TABLE t (code text PRIMARY KEY)")
    rig.wait_for_phase("t", "held")
    rig.sql("INSERT INTO t VALUES ('a'), ('b'); DELETE FROM t WHERE code = 'a'")
    assert_others_flow(rig)
    rig.reload(connector, tables=[{"table": "t", "topic": rig.topic("t2")}, "public.*"])
    rig.wait_for_phase("t2", "streaming")
    changes = [(e.op, e.key["code"]) for e in rig.events("t2") if e.op != "r"]
    assert changes == [("c", "a"), ("c", "b"), ("d", "a"), ("tombstone", "a")]
    assert rig.state("t")["phase"] == "removed"
    assert rig.journal("backfill_failed") == []


@pytest.mark.long
def test_a_table_that_is_made_again_with_another_key_loses_nothing_through_kills(rig, killed_midway):
    connector = rig.start()
    rig.sql("DROP TABLE t; CREATE TABLE t (id int, part int DEFAULT 0, PRIMARY KEY (id, part))")
    rig.wait_for_phase("t", "held")
    inserts = insert(rig, range(2, 152))
    assert_others_flow(rig)
    connector.end()
    inserts += insert(rig, range(152, 302))
    rig.sql("DELETE FROM t WHERE id = 3")
    connector = rig.start(backfilled=False)
    assert_others_flow(rig)

    with killed_midway("t2"):
        rig.reload(connector, tables=[{"table": "t", "topic": rig.topic("t2")}, "public.*"])
    rig.sql("INSERT INTO t VALUES (400)")
    rig.run()
    assert (streamed(rig, "t"), streamed(rig, "t2")) == ([], [*inserts, ("d", 3), ("c", 400)])
    rig.assert_topic_equals_table("t", "t2")


@pytest.mark.long
def test_a_new_table_that_lacks_the_column_of_a_patterns_filter_stops_no_other_and_loses_no_row(rig, killed_midway):
    rig.configure(tables=[{"table": "public.o*", "where": "id > 0"}], backfill={"rows_per_second": 200})
    connector = rig.start()
    rig.sql("CREATE TABLE orders (n int PRIMARY KEY); INSERT INTO orders SELECT generate_series(0, 200)")
    skipped = wait_for(lambda: rig.journal("table_skipped"), "the journal's entry")
    assert 'column "id" does not exist' in skipped[0]["message"]
    assert_others_flow(rig)
    connector.end()
    rig.sql("INSERT INTO orders SELECT generate_series(201, 300); DELETE FROM orders WHERE n = 1")
    rig.start()
    assert_others_flow(rig)

    with killed_midway("orders", "backfilling"):
        rig.sql("ALTER TABLE orders RENAME n TO id")
    rig.configure(backfill={"rows_per_second": None})
    rig.run()
    rig.sql("INSERT INTO orders VALUES (-1), (400)")
    rig.run()
    assert [(e.op, e.key["id"]) for e in rig.events("orders")] == [*(("r", n) for n in range(2, 301)), ("c", 400)]


def test_jobs_wait_for_the_hold_and_a_truncate_is_swept_after_the_replay(rig):
    connector = rig.start()
    rig.command("pause", "t")
    rig.sql("INSERT INTO t VALUES (2); TRUNCATE t; INSERT INTO t VALUES (3)")
    rig.command("backfill", "t")
    assert_others_flow(rig)
    assert rig.ops("t") == [("r", {"id": 1})]
    assert "ERROR" not in connector.output()
    rig.command("status")
    rig.command("resume", "t")
    rig.wait_for_phase("t", "streaming")
    assert [(e.op, e.key["id"]) for e in rig.assert_topic_equals_table("t") if e.value][:4] == [
        ("r", 1),
        ("c", 2),
        ("c", 3),
        ("r", 3),
    ]


def test_a_table_rejoins_the_stream_under_writes_that_never_pause(rig):
    rig.start()
    rig.command("pause", "other")
    writer = rig.connect()
    writer.pgconn.send_query(
        b"DO $$ BEGIN WHILE NOT EXISTS (SELECT FROM log) LOOP INSERT INTO other DEFAULT VALUES; COMMIT; "
        b"PERFORM pg_sleep(0.001); END LOOP; END $$"
    )
    rig.wait_for_status(lambda status: status["held_changes"])
    rig.command("resume", "other")
    rig.wait_for_phase("other", "streaming")
    rig.sql("INSERT INTO log VALUES (1)")
    writer.pgconn.get_result()
    count = rig.value("SELECT count(*) FROM other")
    assert [event.key["id"] for event in rig.wait_for_events("other", count)] == list(range(1, count + 1))


@pytest.mark.parametrize(
    "settings", [{"on_table_error": "stop"}, {"on_bad_row": "stop"}, {"transaction_events": True}], ids=str
)
@pytest.mark.long
def test_the_connector_stops_instead_where_the_config_says_so(rig, settings):
    rig.configure(**settings)
    connector = rig.start()
    rig.sql(f"INSERT INTO t VALUES (2, 0, {OVERSIZED})")
    assert "too large" in rig.finish(connector, exit_code=1)
    assert (rig.state("t")["phase"], rig.held_bytes()) == ("streaming", b"")


def test_under_a_written_hold_the_end_of_a_transaction_names_the_held_tables(rig):
    rig.configure(transaction_events=True, on_table_error="hold")
    rig.run()
    rig.sql(f"INSERT INTO t VALUES (2, 0, {OVERSIZED}); INSERT INTO other DEFAULT VALUES")
    rig.sql("INSERT INTO t VALUES (3)")
    rig.run(exit_code=1)
    rig.set_topic_limit("t", 4_000_000)
    rig.run()
    ends = [(each["event_counts"], each["held"]) for each in rig.own_events("transaction") if each["status"] == "END"]
    assert ends == [({"public.other": 1}, ["public.t"]), ({}, ["public.t"])]
    assert rig.ids("t") == [1, 2, 3]


@pytest.mark.long
def test_a_backfill_that_fails_leaves_its_table_streaming_and_goes_on_after_the_fix(rig):
    rig.sql(f"INSERT INTO t VALUES (2, 0, {OVERSIZED})")
    assert "The backfill of public.t has failed" in rig.run(exit_code=1)
    rig.start(backfilled=False)
    rig.sql("INSERT INTO t VALUES (3)")
    rig.wait_for_status(lambda status: status["table_problem_counts"].get("failed"))
    assert [(e.op, e.key["id"]) for e in rig.wait_for_events("t", 2)] == [("r", 1), ("c", 3)]
    rig.set_topic_limit("t", 4_000_000)
    rig.wait_for_phase("t", "streaming")
    rig.assert_topic_equals_table("t")


@pytest.mark.long
def test_a_read_that_the_server_fails_stops_only_its_backfill_which_ends_when_the_cause_is_gone(make_rig):
    rig = make_rig(database_options="ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0")
    rig.sql(TABLES)
    rig.sql("INSERT INTO t VALUES (2, 0, chr(129)); INSERT INTO other DEFAULT VALUES")  # which UTF-8 lacks
    assert "The backfill of public.t has failed" in rig.run(exit_code=1)
    assert "has no equivalent in encoding" in rig.journal("backfill_failed")[0]["message"]
    assert (rig.ops("other"), rig.state("other")["phase"]) == ([("r", {"id": 1})], "streaming")

    rig.start(backfilled=False)
    rig.wait_for_status(lambda status: status["table_problem_counts"].get("failed"))
    rig.sql("INSERT INTO t VALUES (3)")
    assert_others_flow(rig)
    assert (streamed(rig, "t"), rig.state("t")["phase"]) == ([("c", 3)], "backfilling")

    rig.sql("DELETE FROM t WHERE id = 2")
    rig.wait_for_phase("t", "streaming")
    rig.assert_topic_equals_table("t")
    assert rig.journal("table_held") == []


@pytest.mark.long
def test_until_fails_if_kafka_refuses_a_write_of_a_backfill(rig):
    rig.sql("INSERT INTO log VALUES (1), (2)")
    rig.run()
    rig.command("backfill", "log")
    with locked(rig, "log"):  # so that the topic changes after the start has checked it, and before the write
        connector = rig.spawn("--until", "now")
        rig.wait_for_log(connector, "Streaming")
        rig.set_topic_config(rig.topic("log"), "cleanup.policy", "compact")
    assert "set cleanup.policy=delete" in rig.finish(connector, exit_code=1)
    assert rig.state("log")["jobs"]
    rig.set_topic_config(rig.topic("log"), "cleanup.policy", "delete")
    rig.run()
    assert [event.op for event in rig.assert_topic_equals_table("log")] == [*"trrtrr"]


@pytest.mark.long
def test_a_sequence_that_may_not_be_read_is_published_late_and_fails_until(rig):
    role = rig.connect_as_role()
    rig.sql(f"ALTER TABLE other OWNER TO {role}")
    rig.configure(tables=["other"], sequences=["public.*"])
    rig.run()
    rig.sql("CREATE SEQUENCE later; SELECT nextval('later'); INSERT INTO other DEFAULT VALUES")
    assert "GRANT SELECT ON SEQUENCE public.later" in rig.run(exit_code=1)
    assert ([each["name"] for each in rig.own_events("sequences")], rig.ids("other")) == (["other_id_seq"], [1])
    rig.start()
    rig.sql(f"GRANT SELECT ON SEQUENCE later TO {role}")
    wait_for(lambda: "later" in json.dumps(rig.own_events("sequences", settled=False)), "the sequence")


@pytest.mark.long
def test_while_a_keyless_backfill_fails_no_delete_comes_for_a_row_that_the_topic_lacks(rig):
    rig.sql(f"INSERT INTO log VALUES (1, {OVERSIZED}), (2, '')")
    rig.run(exit_code=1)
    rig.sql("DELETE FROM log WHERE n = 2")
    rig.run(exit_code=1)
    assert streamed(rig, "log") == []
    rig.set_topic_limit("log", 4_000_000)
    rig.run()
    rig.assert_topic_equals_table("log")


@pytest.mark.long
def test_a_named_table_that_cannot_be_captured_stops_no_other_and_flows_after_its_fix(rig):
    rig.run()
    rig.sql("CREATE TABLE new (id int UNIQUE); ALTER TABLE new REPLICA IDENTITY FULL; INSERT INTO other DEFAULT VALUES")
    rig.configure(tables=[{"table": "new", "key": ["id"]}, "public.*"])
    assert "SET NOT NULL" in rig.run(exit_code=1)
    assert rig.ids("other") == [1]
    rig.start()
    rig.wait_for_status(lambda status: status["state"] == "idle")
    rig.sql("ALTER TABLE new ALTER id SET NOT NULL")
    rig.wait_for_phase("new", "streaming")


def test_a_named_table_that_was_left_out_and_then_dropped_does_not_stop_the_next_session(rig):
    rig.run()
    rig.sql("CREATE TABLE new (id int UNIQUE); ALTER TABLE new REPLICA IDENTITY FULL")
    rig.configure(tables=[{"table": "new", "key": ["id"]}, "public.*"])
    connector = rig.start()
    rig.sql("DROP TABLE new")
    rig.sql(f"SELECT pg_terminate_backend({rig.slot('active_pid')})")
    rig.wait_for_log(connector, "Streaming", times=2)
    assert_others_flow(rig)


@pytest.mark.long
def test_a_table_without_a_key_gets_no_delete_of_a_row_whose_insert_was_given_up(rig):
    rig.sql("INSERT INTO log VALUES (0)")
    rig.start()
    rig.command("pause", "log")
    rig.sql("INSERT INTO log VALUES (1)")
    rig.wait_for_slot()
    rig.command("discard", "log", "--yes")
    rig.sql("DELETE FROM log WHERE n = 1")
    rig.wait_for_slot()
    rig.command("resume", "log")
    rig.wait_for_phase("log", "streaming")
    assert [event.op for event in rig.assert_topic_equals_table("log")] == [*"trtr"]


@pytest.mark.long
def test_a_replay_that_waits_for_a_lock_keeps_no_other_waiting(rig):
    rig.configure(on_table_error="stop")  # so the lock never makes a hold, whose tries are rarer
    connector = rig.start()
    rig.command("pause", "t")
    rig.sql("UPDATE t SET v = 1")
    for n in range(2, 302):
        rig.sql(f"INSERT INTO t VALUES ({n})")
    rig.wait_for_slot()
    rig.stop(connector)
    rig.start()  # which knows the held topic's end, so that the next hold begins there
    rig.command("pause", "other")
    rig.sql("INSERT INTO other DEFAULT VALUES")
    rig.wait_for_slot()
    with locked(rig, "t"):
        rig.command("resume", "*")
        rig.wait_for_events("other", 1)
