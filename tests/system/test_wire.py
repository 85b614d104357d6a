from connector import pgoutput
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
    begin = pgoutput.begin(wire.xlog(0, sent[0][0]))
    commit_us = begin.commit_us - pgoutput.POSTGRES_EPOCH_US
    columns = ((True, "id", 23, -1), (False, "v", 1043, 13))
    relation = wire.relation(oid, "public", "t", columns)

    assert list(dict.fromkeys(data for data, _, _ in sent)) == [
        wire.begin(begin.commit_lsn, xid, commit_us),
        relation,
        wire.insert(oid, [b"1", None]),
        wire.update(oid, [b"1", b"a"]),
        wire.update(oid, [b"2", b"a"], [b"1", None]),
        wire.delete(oid, [b"2", None]),
        wire.truncate(oid),
        wire.commit(begin.commit_lsn, end_lsn, commit_us),
    ]
    assert pgoutput.relation(wire.xlog(0, relation)) == (oid, ("public", "t"), "d", columns)
