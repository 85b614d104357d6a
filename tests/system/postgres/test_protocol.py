import psycopg
import pytest

from connector import pgoutput
from connector.postgres import copy_data
from tests.support import wire


def test_the_test_writers_and_our_readers_agree_with_a_real_server(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v varchar(9)); CREATE PUBLICATION p FOR TABLE t")
    rig.sql("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [rig.name])
    rig.sql("INSERT INTO t VALUES (1, NULL); UPDATE t SET v = 'a'; UPDATE t SET id = 2; DELETE FROM t; TRUNCATE t")
    sent = rig.sql(
        "SELECT data, (lsn - '0/0')::int8, xid::text::int8"
        " FROM pg_logical_slot_peek_binary_changes(%s, NULL, NULL, 'proto_version', '1', 'publication_names', 'p')",
        [rig.name],
    )
    oid, (_, end_lsn, xid) = rig.value("SELECT 't'::regclass::oid"), sent[-1]
    _, commit_lsn, commit_us, _ = pgoutput.begin(wire.xlog(0, sent[0][0]))
    commit_us -= pgoutput.POSTGRES_EPOCH_US
    columns = ((True, "id", 23, -1), (False, "v", 1043, 13))
    relation = wire.relation(oid, "public", "t", columns)

    assert list(dict.fromkeys(data for data, _, _ in sent)) == [
        wire.begin(commit_lsn, xid, commit_us),
        relation,
        wire.insert(oid, [b"1", None]),
        wire.update(oid, [b"1", b"a"]),
        wire.update(oid, [b"2", b"a"], [b"1", None]),
        wire.delete(oid, [b"2", None]),
        wire.truncate(oid),
        wire.commit(commit_lsn, end_lsn, commit_us),
    ]
    assert pgoutput.relation(wire.xlog(0, relation)) == (oid, ("public", "t"), "d", columns)


def test_both_takers_of_copy_data_give_the_same_rows_and_fail_alike(rig):
    assert copy_data.take_copy_data is not copy_data._one_by_one, "the compiled one is not in use"
    for take in (copy_data.take_copy_data, copy_data._one_by_one):
        pgconn = rig.connect().pgconn
        pgconn.exec_(b"COPY (SELECT repeat('x', n) FROM generate_series(0, 999) n) TO STDOUT")
        lines, sizes, ended = [], [], False
        while not ended:
            pgconn.consume_input()
            size_bytes, ended = take(pgconn, lines, 5000)
            sizes.append(size_bytes)
        assert lines == [b"x" * n + b"\n" for n in range(1000)]
        assert (sum(sizes), max(sizes) < 6000) == (500_500, True)
        pgconn.finish()
        with pytest.raises(psycopg.OperationalError):
            take(pgconn, lines, 5000)
