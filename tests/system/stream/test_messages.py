"""Messages of pg_logical_emit_message, and transaction events."""

from collections import Counter

import pytest

from tests.support.waiting import wait_for


def emit(content, transactional=True, prefix="outbox"):
    return f"SELECT pg_logical_emit_message({transactional}, '{prefix}', '{content}');"


@pytest.fixture
def rig(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE SCHEMA other; CREATE TABLE other.u (id int)")
    rig.stream_early()
    rig.configure(messages=["outbox"], transaction_events=True)
    return rig


def test_each_message_appears_once_and_none_that_was_rolled_back(rig):
    rig.run()
    many = "INSERT INTO t SELECT generate_series(1, 3000);"
    rig.sql(
        f"BEGIN; {emit('kept')} SAVEPOINT s; {emit('undone')} {many} ROLLBACK TO s; {emit('x', prefix='no')} COMMIT"
    )
    rig.sql(f"BEGIN; {emit('aborted')} {emit('at once', transactional=False)} ROLLBACK")
    for _ in range(2):
        rig.run()
    rig.sql(emit("ünï"))
    rig.run()
    events = rig.judge.events(f"{rig.name}.message")
    assert [(e.key, e.value["content"].decode(), e.value["transactional"]) for e in events] == [
        ({"prefix": "outbox"}, "kept", True),
        ({"prefix": "outbox"}, "at once", False),
        ({"prefix": "outbox"}, "ünï", True),
    ]
    assert [event.position for event in events] == sorted({event.position for event in events})
    assert [event.value["source"]["txId"] is None for event in events] == [False, True, False]


def test_transaction_events_count_the_events_of_each_table(rig):
    rig.run()
    rig.sql("INSERT INTO other.u VALUES (1)")
    rig.sql(f"INSERT INTO t VALUES (1), (2); UPDATE t SET id = 3 WHERE id = 1; DELETE FROM t WHERE id = 2; {emit('m')}")
    rig.run()
    source = rig.events("t")[0].value["source"]
    shared = {"txId": source["txId"], "gid": None, "commit_lsn": source["commit_lsn"], "ts_us": source["ts_us"]}
    assert rig.own_events("transaction") == [
        shared | {"status": "BEGIN", "event_counts": None},
        shared | {"status": "END", "event_counts": {"public.t": 5, "message": 1}},
    ]


@pytest.mark.long
def test_both_are_exactly_once_through_kills_inside_a_transaction(rig):
    rig.configure(kafka={"max_transaction_records": 100})
    rig.run()
    message = "PERFORM pg_logical_emit_message(true, 'outbox', n::text);"
    rig.sql(f"DO $$ BEGIN FOR n IN 1..3000 LOOP {message} END LOOP; END $$")
    rig.sql(f"DO $$ BEGIN FOR n IN 3001..6000 LOOP {message} INSERT INTO t VALUES (n); END LOOP; END $$")
    for goal in (500, 3500, 4500):
        connector = rig.spawn()
        wait_for(lambda: rig.judge.log_size(f"{rig.name}.message") > goal, "some messages")  # noqa: B023
        connector.end()
    rig.run()
    assert sum(bool(checkpoint["cut"]) for checkpoint in rig.checkpoints()) > 50
    assert [int(message["content"]) for message in rig.own_events("message")] == list(range(1, 6001))
    assert rig.ids("t") == list(range(3001, 6001))
    assert [(event["status"], event["event_counts"]) for event in rig.own_events("transaction")] == [
        *(("BEGIN", None), ("END", {"message": 3000})),
        *(("BEGIN", None), ("END", {"message": 3000, "public.t": 3000})),
    ]


@pytest.mark.long
@pytest.mark.postgres_since(15)
def test_each_prepare_is_told_once_with_its_outcome(rig):
    rig.configure(postgres={"two_phase": True})
    rig.run()
    for gid, work in (("a", "INSERT INTO t VALUES (1);"), ("b", emit("undone")), ("c", emit("kept"))):
        rig.sql(f"BEGIN; {work} PREPARE TRANSACTION '{gid}'")
    for decision in ("ROLLBACK PREPARED 'b'", "COMMIT PREPARED 'c'", "COMMIT PREPARED 'a'"):
        rig.run()
        rig.sql(decision)
    rig.run()
    events = rig.own_events("transaction")
    assert " ".join(f"{event['status']}:{event['gid']}" for event in events) == (
        "PREPARE:a PREPARE:b PREPARE:c ROLLBACK:b BEGIN:c END:c BEGIN:a END:a"
    )
    assert sorted(Counter(event["txId"] for event in events).values()) == [2, 3, 3]
    assert [message["content"] for message in rig.own_events("message")] == [b"kept"]
