"""Reads of tables give each row once, with the grants on the root alone, and never stand in the application's way."""

import json
import threading
from contextlib import closing
from dataclasses import replace

import pytest
from psycopg import sql

from connector import pgoutput
from connector.config import Settings
from connector.errors import BadCondition, Fatal, TableBusy, Transient
from connector.model.reads import Cursor, KeyRange, RowQuery
from connector.model.tables import UniqueIndex
from connector.postgres import connect, read_locks
from connector.postgres.key_order import KeyOrder
from connector.postgres.table_reader import TableReader
from tests.support.waiting import holds_for, wait_for

MB = 1 << 20


@pytest.fixture
def rows_of():
    """Gives a reader with the rig's settings as they are then."""
    opened = []

    def make(rig):
        opened.append(TableReader(Settings.model_validate(rig.settings), {}))
        return opened[-1]

    yield make
    for rows in opened:
        rows.close()


def oid_of(rig, table):
    return rig.value(f"SELECT '{table}'::regclass::oid")


def numbers(lines):
    """From the last column."""
    return sorted(int(line.rpartition(b"\t")[2]) for line in lines)


def pages(rows, oid, row_query, rows_max=7, change=lambda table: table):
    """Each in a transaction of its own, with a cursor that has been stored."""
    cursor = None
    while True:
        with rows.reading(oid) as reading:
            reading.table = change(reading.table)
            reading.estimate(row_query, cursor)
            page = reading.page(row_query, KeyRange(cursor), rows_max, MB)
        yield page
        if not page.cursor:
            return
        order, values = json.loads(json.dumps(page.cursor, ensure_ascii=False).encode())
        cursor = Cursor(order, tuple(values))


def paged(*arguments, **options):
    return numbers(line for page in pages(*arguments, **options) for line in page.lines)


def scanned(rows, oid, bytes_max=MB):
    with rows.reading(oid) as reading:
        return numbers(line for batch in reading.everything(RowQuery(["n"]), bytes_max) for line in batch)


def assert_key_serves(rig, rows, table, key, change=lambda table: table):
    """For a table whose rows have n from 1 to 30."""
    oid, row_query = oid_of(rig, table), RowQuery([*key, "n"], key)
    read = list(pages(rows, oid, row_query, change=change))
    assert numbers(line for page in read for line in page.lines) == list(range(1, 31)), table
    keys = [page.cursor.values for page in read[:-1]]
    with rows.reading(oid) as reading:
        reading.table = change(reading.table)
        fetched = [line for batch in reading.everything(row_query._replace(keys=keys), MB) for line in batch]
        assert sorted(fetched) == sorted(page.lines[-1] for page in read[:-1]), table
        # The way that a search takes when few rows match.
        order = KeyOrder(reading._connection, reading.table, key)
        assert order.key_after(reading._source, sql.SQL("true"), 6) == read[0].cursor, table


def our_locks(rig, table="t"):
    query = "SELECT granted FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE application_name = 'walferry'"
    return rig.sql(f"{query} AND datname = current_database() AND relation = '{table}'::regclass")


TYPES = """
    CREATE EXTENSION citext; CREATE SCHEMA closed; CREATE EXTENSION ltree SCHEMA closed;
    CREATE FUNCTION fine(anyelement) RETURNS bool LANGUAGE sql AS 'SELECT true';
    CREATE FUNCTION is_fine(int) RETURNS bool LANGUAGE plpgsql AS 'BEGIN RETURN fine($1); END';
    CREATE DOMAIN checked AS int CHECK (is_fine(VALUE));
    CREATE DOMAIN short AS varchar(3); CREATE DOMAIN over_short AS short;
    CREATE TYPE closed.mood AS ENUM ('sad', 'glad', 'calm'); CREATE DOMAIN feeling AS closed.mood;
    CREATE TYPE pair AS (x int, y text); CREATE DOMAIN a_pair AS pair; CREATE TYPE checked_pair AS (x checked, y text);
    CREATE TYPE checked_range AS RANGE (subtype = checked);
    CREATE COLLATION closed.bytewise FROM "C";
    CREATE OPERATOR CLASS reversed FOR TYPE int USING btree AS OPERATOR 1 >, OPERATOR 2 >=, OPERATOR 3 =,
        OPERATOR 4 <=, OPERATOR 5 <, FUNCTION 1 reversed(int, int);
"""
MOOD = "(enum_range(NULL::closed.mood))[n % 3 + 1]"
# The types of the key's columns a and b, their values, the index, and whether it can give the order.
KEYS = {
    "by_checked": (["checked"], "n", "(a)", True),
    "by_invalid": (["over_short"], "n::text", "(a)", True),
    "by_enum": (["closed.mood", "int"], f"{MOOD}, n", "(a, b)", True),
    "by_enum_domain": (["feeling", "int"], f"{MOOD}, n", "(a, b)", True),
    "by_array": (["text[]"], "ARRAY[n::text, NULL, E'a\"\\t''']", "(a)", True),
    "by_composite": (["pair"], "(n % 4, nullif(n, 4))::pair", "(a)", True),
    "by_composite_domain": (["a_pair", "bool"], "(n / 2, NULL)::pair, n % 2 = 0", "(a, b)", True),
    "by_image": (["pair"], "(n, '')::pair", "(a record_image_ops)", True),
    "by_range": (["numrange", "int4multirange"], "numrange(n % 3, 9), int4multirange(int4range(0, n))", "(a, b)", True),
    "by_json": (["jsonb"], "jsonb_build_array(n % 2 = 0, n)", "(a)", True),
    "by_padded": (["char(5)", "bit(8)"], "n % 4, n::bit(8)", "(a, b)", True),
    "by_address": (["cidr", "bytea"], "'10.0.0.0/8', int4send(n * 99)", "(a, b)", True),
    "by_folded": (["citext", "int"], "chr(65 + n % 5 + n % 2 * 32), n", "(a, b)", True),
    "by_pattern": (["varchar"], "'%' || n", '(a COLLATE "POSIX" varchar_pattern_ops)', True),
    "by_reversed": (["int", "int"], "n % 4, n", "(a, b reversed)", False),
    "by_descending": (["int", "int"], "n % 4, n", "(a DESC, b) INCLUDE (n)", True),
    "by_mixed": (["int", "int"], "n % 4, n", "(a NULLS FIRST, b DESC NULLS LAST)", True),
    "by_checked_array": (["checked[]"], "ARRAY[n]", "(a)", False),
    "by_checked_field": (["int", "checked_pair"], "n % 2, (n, 'y')::checked_pair", "(a, b)", False),
    "by_checked_bound": (["checked_range"], "checked_range(n, 99)", "(a)", False),
    "by_closed_operators": (["closed.ltree"], "('a.' || n)::closed.ltree", "(a)", False),
    "by_closed_collation": (["text"], "n", "(a COLLATE closed.bytewise)", False),
}


def test_any_key_can_be_paged_through_and_fetched_by(rig, rows_of):
    rig.sql("CREATE FUNCTION reversed(int, int) RETURNS int LANGUAGE sql IMMUTABLE RETURN btint4cmp($2, $1)")
    rig.sql(TYPES)
    for table, (types, values, index, _) in KEYS.items():
        columns = ", ".join(f"{name} {type_} NOT NULL" for name, type_ in zip("ab", types, strict=False))
        rig.sql(f"CREATE TABLE {table} ({columns}, n int); CREATE UNIQUE INDEX ON {table} {index}")
        rig.sql(f"INSERT INTO {table} SELECT {values}, n FROM generate_series(1, 30) n")
    rig.sql("ALTER DOMAIN short ADD CHECK (false) NOT VALID")
    role = rig.connect_as_role()
    rig.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
    rows = rows_of(rig)
    for table, (types, _, _, is_indexed) in KEYS.items():
        key = ["a", "b"][: len(types)]
        assert_key_serves(rig, rows, table, key)
        cursor = next(pages(rows, oid_of(rig, table), RowQuery(key, key))).cursor
        with rows.reading(oid_of(rig, table)) as reading:
            order, ask = KeyOrder(reading._connection, reading.table, key), reading._connection.rows
            ask("SET LOCAL enable_sort = off; SET LOCAL enable_incremental_sort = off")
            beyond, by = order.beyond(cursor)[0].as_string(), order.by.as_string()
            plan = str(ask(f"EXPLAIN SELECT n FROM public.{table} WHERE {beyond} ORDER BY {by}"))
        assert ("Index Cond" in plan and "Sort" not in plan) == is_indexed, (table, plan)


def test_a_key_that_only_the_partitions_have_serves_for_their_root(rig, rows_of):
    rig.sql("""
        CREATE EXTENSION citext;
        CREATE TABLE t (a varchar(9) NOT NULL, b citext NOT NULL, n int) PARTITION BY LIST (a);
        CREATE TABLE t1 PARTITION OF t (PRIMARY KEY (a, b)) FOR VALUES IN ('0');
        CREATE TABLE t2 PARTITION OF t (PRIMARY KEY (a, b)) DEFAULT;
        INSERT INTO t SELECT n % 3, chr(65 + n / 3 + n % 2 * 32), n FROM generate_series(1, 30) n
    """)
    synthetic = UniqueIndex("", ("a", "b"), primary=True, immediate=True, is_identity=False)
    assert_key_serves(rig, rows_of(rig), "t", ["a", "b"], lambda table: replace(table, indexes=(synthetic,)))


def test_keys_with_bytes_that_are_not_utf8_are_all_read(make_rig, rows_of):
    rig = make_rig(database_options="ENCODING 'SQL_ASCII' TEMPLATE template0")
    rig.sql(r"""
        CREATE TABLE "é" (a text PRIMARY KEY, n int) PARTITION BY RANGE (a);
        CREATE TABLE low PARTITION OF "é" FOR VALUES FROM (MINVALUE) TO (E'\xc42');
        CREATE TABLE high PARTITION OF "é" DEFAULT;
        INSERT INTO "é" SELECT E'\xc4' || n || 'é''\', n FROM generate_series(1, 30) n
    """)
    rows = rows_of(rig)
    assert_key_serves(rig, rows, '"é"', ["a"])
    assert scanned(rows, oid_of(rig, '"é"'), bytes_max=10) == list(range(1, 31))


def test_a_key_that_no_row_can_have_is_a_bad_condition(rig, rows_of):
    rig.sql("CREATE TABLE t (a int, b text, PRIMARY KEY (a, b))")
    rows, oid = rows_of(rig), oid_of(rig, "t")
    for key in [(None, "x"), ("1", "\0"), ("", "x"), ("1",), ("1", "x", "2"), ("1" * 30, "x"), ("1", "\0c4")]:
        row_query = RowQuery(["a", "b"], ["a", "b"], keys=[("1", "sound"), key])
        with pytest.raises(BadCondition, match=r"public\.t"), rows.reading(oid) as reading:
            reading.estimate(row_query, None)
        with pytest.raises(BadCondition, match=r"public\.t"), rows.reading(oid) as reading:
            reading.page(row_query, KeyRange(), 9, MB)


def test_a_cursor_that_its_type_no_longer_takes_begins_again(rig, rows_of):
    rig.sql("CREATE TYPE e AS ENUM ('x', 'y'); CREATE TABLE t (a e PRIMARY KEY); INSERT INTO t VALUES ('x'), ('y')")
    rows, oid, row_query = rows_of(rig), oid_of(rig, "t"), RowQuery(["a"], ["a"])
    cursor = next(pages(rows, oid, row_query, rows_max=1)).cursor
    rig.sql("ALTER TYPE e RENAME VALUE 'x' TO 'z'")
    with rows.reading(oid) as reading:
        assert reading.page(row_query, KeyRange(cursor), 9, MB).lines == [b"z\n", b"y\n"]


def test_an_error_of_the_server_names_the_table(rig, rows_of):
    rig.sql("CREATE TABLE t (a int)")
    with pytest.raises(Fatal, match=r"Cannot read public\.t\."), rows_of(rig).reading(oid_of(rig, "t")) as reading:
        reading._connection.rows("SELECT 1 / 0")


# The type of k, its values, the partition key, and the bounds of two partitions.
SCHEMES = {
    "ranged": (
        "date",
        "'2020-01-01'::date + n",
        "RANGE (k)",
        "FOR VALUES FROM (MINVALUE) TO ('2020-01-09')",
        "DEFAULT",
    ),
    "listed": ("int", "nullif(n % 3, 0)", "LIST (k)", "FOR VALUES IN (1, NULL)", "DEFAULT"),
    "computed": ("int", "n", "LIST ((k % 2))", "FOR VALUES IN (0)", "FOR VALUES IN (1)"),
    "hashed": ("int", "n", "HASH (k)", *(f"FOR VALUES WITH (MODULUS 2, REMAINDER {n})" for n in (0, 1))),
    "by_domain": ("closed.number", "n", "RANGE (k)", "FOR VALUES FROM (0) TO (9)", "DEFAULT"),
    "by_function": ("int", "n", "LIST (closed.parity(k))", "FOR VALUES IN (0)", "DEFAULT"),
    "collated": (
        "text COLLATE linguistic",
        "chr(65 + n % 9 + n % 2 * 32)",
        'RANGE (k COLLATE "C")',
        "FOR VALUES FROM ('A') TO ('a')",
        "DEFAULT",
    ),
}


def test_partitions_are_read_with_select_on_the_root_alone(rig, rows_of):
    collation = rig.value("SELECT collname FROM pg_collation WHERE collname = 'und-x-icu'") or "POSIX"
    rig.sql(f'CREATE COLLATION linguistic FROM "{collation}"; CREATE SCHEMA closed; CREATE DOMAIN closed.number AS int')
    rig.sql("CREATE FUNCTION closed.parity(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1 % 2")
    role = rig.connect_as_role()
    rows = rows_of(rig)
    synthetic = UniqueIndex("", ("n",), primary=True, immediate=True, is_identity=False)
    for table, (type_, values, key, first, second) in SCHEMES.items():
        rig.sql(f"""
            CREATE TABLE {table} (k {type_}, n int) PARTITION BY {key};
            GRANT SELECT ON {table} TO {role};
            CREATE TABLE closed.{table}_1 (n int, k {type_});
            ALTER TABLE {table} ATTACH PARTITION closed.{table}_1 {first};
            CREATE TABLE {table}_2 PARTITION OF {table} {second} PARTITION BY RANGE (n);
            CREATE TABLE {table}_21 PARTITION OF {table}_2 FOR VALUES FROM (0) TO (20);
            CREATE TABLE {table}_22 PARTITION OF {table}_2 DEFAULT;
            INSERT INTO {table} SELECT {values}, n FROM generate_series(1, 30) n
        """)
        oid = oid_of(rig, table)
        assert scanned(rows, oid) == list(range(1, 31)), table
        for partition in (f"closed.{table}_1", f"{table}_2", f"{table}_22"):
            row_query = RowQuery(["n"], ["n"], partition=oid_of(rig, partition))
            read = paged(rows, oid, row_query, change=lambda table: replace(table, indexes=(synthetic,)))
            assert read == [n for (n,) in rig.sql(f"SELECT n FROM {partition} ORDER BY n")], partition
    rig.sql("ALTER TABLE ranged DETACH PARTITION ranged_2")
    assert paged(rows, oid_of(rig, "ranged"), RowQuery(["n"], ["n"], partition=oid_of(rig, "ranged_2"))) == []


@pytest.mark.long
def test_a_whole_table_comes_in_bounded_batches_from_one_snapshot(rig, rows_of):
    rig.sql("""
        CREATE TABLE t (body text, n int);
        INSERT INTO t SELECT repeat('x', CASE WHEN n = 20100 THEN 900000 WHEN n / 500 = 40 THEN 20000 ELSE 1 END), n
        FROM generate_series(1, 30000) n
    """)
    read = []
    with rows_of(rig).reading(oid_of(rig, "t")) as reading:
        for batch in reading.everything(RowQuery(["body", "n"]), 200_000):
            if not read:
                rig.sql("UPDATE t SET n = -n WHERE n % 7 = 0")
            assert sum(map(len, batch)) < 400_000 or len(batch) == 1
            read += [int(pgoutput.copy_row(line, 2)[1]) for line in batch]
    assert sorted(read) == list(range(1, 30001))


@pytest.fixture
def parted(rig):
    rig.sql("""
        CREATE TABLE t (n int PRIMARY KEY, body text) PARTITION BY LIST (n);
        CREATE TABLE t1 PARTITION OF t DEFAULT;
        ALTER TABLE t1 ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t VALUES (1, repeat('x', 9000))
    """)
    return oid_of(rig, "t")


@pytest.mark.parametrize("locked", ["partition", "index", "toast"])
def test_a_read_that_holds_a_lock_does_not_wait_for_another(rig, rows_of, parted, locked, monkeypatch):
    monkeypatch.setattr(read_locks, "FIRST_LOCK_TIMEOUT", "1h")
    toast = rig.value("SELECT reltoastrelid::regclass::text FROM pg_class WHERE relname = 't1'")
    statement = {"partition": "LOCK t1", "index": "REINDEX INDEX t1_pkey", "toast": f"REINDEX TABLE {toast}"}[locked]
    migration = rig.connect()
    migration.execute(f"BEGIN; {statement}")
    with pytest.raises(TableBusy) as busy:
        list(pages(rows_of(rig), parted, RowQuery(["body", "n"], ["n"])))
    pid = migration.info.backend_pid
    assert str(busy.value) == f"a lock on public.t, which process {pid} holds on its partition public.t1"
    migration.execute("LOCK t NOWAIT")


def test_a_long_read_gives_way_and_the_next_names_the_queue(rig, rows_of, parted, monkeypatch):
    monkeypatch.setattr(read_locks, "FIRST_LOCK_TIMEOUT", "10ms")
    rows, report, migration = rows_of(rig), rig.connect(), rig.connect()
    first, second = report.info.backend_pid, migration.info.backend_pid
    report.execute("BEGIN; LOCK t IN ACCESS SHARE MODE")
    waiting = threading.Thread(target=migration.execute, args=["ALTER TABLE t ADD secret int"])
    with pytest.raises(TableBusy, match=f"public.t, to let process {second} go"), rows.reading(parted) as reading:
        next(reading.everything(RowQuery(["n"]), MB))
        waiting.start()
        wait_for(rows.abort_if_blocking, "the migration to wait")
    with pytest.raises(TableBusy) as busy:
        scanned(rows, parted)
    assert str(busy.value) == f"a lock on public.t, which process {second} waits for, behind process {first}"
    report.execute("COMMIT")
    waiting.join()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connect, "SILENCE_S_MAX", 1.0)


def test_the_server_ends_a_read_that_is_silent_between_statements(rig, rows_of, parted, impatient):
    rows = rows_of(rig)
    with pytest.raises((TableBusy, Transient)), rows.reading(parted) as reading:
        wait_for(lambda: not our_locks(rig), "the server to end the read")
        reading.estimate(RowQuery(["n"]), None)
    assert scanned(rows, parted) == [1]


@pytest.mark.local_servers  # a forwarded port has buffers of its own
def test_the_server_ends_a_read_that_takes_no_more_rows(rig, rows_of, impatient):
    rig.sql("CREATE TABLE t (n int PRIMARY KEY, body text)")
    rig.sql("INSERT INTO t SELECT n, repeat('x', 1000000) FROM generate_series(1, 60) n")
    with rows_of(rig).reading(oid_of(rig, "t")) as reading:
        reading.page(RowQuery(["n", "body"], ["n"]), KeyRange(), 60, MB)
        wait_for(lambda: not our_locks(rig), "the server to end the read")


def test_a_slow_consumer_keeps_its_read_until_someone_waits_for_it(rig, rows_of, monkeypatch):
    monkeypatch.setattr(connect, "SILENCE_S_MAX", 1.5)
    rig.sql("CREATE TABLE t (n int); INSERT INTO t SELECT generate_series(1, 9000)")
    settings = Settings.model_validate(rig.settings).postgres
    with rows_of(rig).reading(oid_of(rig, "t")) as reading:
        with closing(connect.connect(settings, pooler_safe=True)) as connection:
            batches = reading.everything(RowQuery(["n"]), 1000)
            next(batches)

            def check():
                assert our_locks(rig) == [(True,)]

            holds_for(2, check)
            assert connection.value("SELECT 1") == 1
        rig.sql("SET lock_timeout = '120s'; ALTER TABLE t ADD v int")
