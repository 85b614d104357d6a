"""`exclude`, `mask`, `where` and `as` hold on every path."""

import hmac
from datetime import UTC, datetime

import pytest

from tests.support.load import fill

SECRET = "pepper-1234"


def hashed(text):
    return hmac.new(SECRET.encode(), text.encode(), "sha256").hexdigest()


def assert_nowhere(rig, *texts):
    written = [connector.output().encode() for connector in rig.connectors]
    for topic in rig.our_topics():
        written += [part or b"" for message in rig.judge.messages(topic) for part in (message.key(), message.value())]
    assert not [text for text in texts if any(text.encode() in each for each in written)]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_a_hidden_value_reaches_no_topic_and_no_log(rig, identity):
    card = "CARD" * 2000
    rig.sql(f"""
        CREATE TABLE t (id int PRIMARY KEY, ssn text, card text, born date, n int);
        ALTER TABLE t ALTER card SET STORAGE EXTERNAL, REPLICA IDENTITY {identity};
        INSERT INTO t VALUES (1, 'SSN1', '{card}', '0044-03-15 BC', 0), (2, 'SSN2', NULL, NULL, 0);
    """)
    masks = {"card": {"mask": "hash"}, "born": {"mask": "hash"}}
    rig.configure(tables=[{"table": "t", "exclude": ["ssn"], "columns": masks}], mask_secret=SECRET)
    rig.run()
    rig.sql("UPDATE t SET n = 1; DELETE FROM t WHERE id = 2")
    rig.command("backfill", "t")
    rig.run()
    row = {"id": 1, "card": hashed(card), "born": hashed("0044-03-15 BC"), "n": 1}
    assert rig.replay("t") == [row]

    for old, new in (("ssn", "tax_id"), ("tax_id", "number"), ("card", "pan")):
        rig.sql(f"ALTER TABLE t RENAME {old} TO {new}")
        rig.sql("UPDATE t SET n = 1")
    rig.run()
    rig.sql("CREATE TABLE t_new (LIKE t INCLUDING ALL); INSERT INTO t_new TABLE t")
    rig.sql("UPDATE t SET n = 1; DROP TABLE t; ALTER TABLE t_new RENAME TO t")
    rig.run()
    assert rig.replay("t") == [{"pan": row.pop("card"), **row}]
    assert_nowhere(rig, "SSN", "CARD", "0044-03", SECRET)


@pytest.mark.any_postgres
def test_a_hidden_key_a_mistyped_column_and_another_secret_are_refused(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, social_number text)")
    rig.configure(tables=[{"table": "t", "columns": {"id": {"mask": "hash"}}}], mask_secret=SECRET)
    assert "is masked or excluded" in rig.run(exit_code=1)
    rig.configure(tables=[{"table": "t", "exclude": ["planned"]}])
    assert 'names the column "planned"' in rig.run()
    rig.configure(tables=[{"table": "t", "exclude": ["social_numbr"]}])
    assert 'did you mean "social_number"?' in rig.run(exit_code=1)
    rig.configure(tables=["t"], mask_secret="another")
    assert "is not the secret" in rig.run(exit_code=2)


def test_a_row_filter_holds_for_both_paths_and_a_new_one_is_swept(rig):
    fill(rig, 4)
    rig.configure(tables=[{"table": "t", "where": "v = 0"}])
    if rig.version < 15:
        assert "needs PostgreSQL 15" in rig.run(exit_code=1)
        return
    assert "outside the replica identity" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()
    rig.configure(tables=[{"table": "t", "where": "id > 4"}])
    rig.run()
    rig.sql("UPDATE t SET id = 5 WHERE id = 2; UPDATE t SET id = 1 WHERE id = 8; INSERT INTO t VALUES (3), (9)")
    rig.run()
    assert sorted(row["id"] for row in rig.replay("t")) == [5, 6, 9]
    rig.configure(tables=[{"table": "t", "where": "id % 2 = 1"}])
    rig.run()
    assert sorted(row["id"] for row in rig.replay("t")) == [1, 3, 5, 9]


@pytest.mark.any_postgres
def test_as_millis_and_a_key_that_follows_its_column(rig):
    rig.sql("CREATE TABLE t (code int NOT NULL UNIQUE, at timestamptz); ALTER TABLE t REPLICA IDENTITY FULL")
    rig.sql("INSERT INTO t VALUES (1, '2020-01-02 03:04:05.678Z')")
    rig.configure(tables=[{"table": "t", "key": ["code"], "columns": {"at": {"as": "millis"}}}])
    rig.run()
    rig.sql("ALTER TABLE t RENAME code TO number; UPDATE t SET at = at + interval '9 us'")
    rig.run()
    exact, rounded, _ = rig.events("t")
    assert exact.after["at"] == rounded.after["at"] == datetime(2020, 1, 2, 3, 4, 5, 678000, UTC)
    assert exact.raw_key == rounded.raw_key
    assert (exact.value["remarks"], rounded.value["remarks"][0]["text"]) == ([], "2020-01-02 03:04:05.678009+00")


def test_a_hidden_column_stays_hidden_in_a_new_topic_and_in_copies_that_a_pattern_matches(rig):
    rig.sql("CREATE TABLE c (id int PRIMARY KEY, ssn text); INSERT INTO c VALUES (1, 'secret')")
    rig.configure(tables=["public.*", {"table": "c", "exclude": ["ssn"]}])
    rig.run()
    rig.sql("ALTER TABLE c RENAME ssn TO tax_id")
    rig.run()
    rig.configure(tables=["public.*", {"table": "c", "exclude": ["ssn"], "topic": rig.topic("second")}])
    rig.run()
    assert rig.replay("second") == [{"id": 1}]
    rig.sql("ALTER TABLE c RENAME TO c_old; CREATE TABLE c (LIKE c_old INCLUDING ALL)")
    for _ in range(2):
        assert "public.c_old looks like a copy" in rig.run()
    assert rig.topic("c_old") not in rig.our_topics()
