"""Values, judged by PostgreSQL: what a stock consumer decodes is what was stored."""

import os
import subprocess
from decimal import Decimal

import pytest

from connector.sandbox.servers import Postgres
from tests.support.samples import SAMPLES, SET_UP

HOSTILE_DEFAULTS = {
    "DateStyle": "SQL,DMY",
    "TimeZone": "Asia/Kathmandu",
    "IntervalStyle": "postgres_verbose",
    "bytea_output": "escape",
    "extra_float_digits": "-3",
    "quote_all_identifiers": "on",
    "client_encoding": "LATIN1",
}


@pytest.mark.local_servers
def test_every_sample_of_the_type_table(rig):
    samples = {f"c{number}": sample for number, sample in enumerate(SAMPLES) if sample.since <= rig.version}
    rig.sql(SET_UP)
    columns = ", ".join(f"{name} {sample.type}" for name, sample in samples.items())
    rig.sql(f"CREATE TABLE samples (id int PRIMARY KEY, {columns}); ALTER TABLE samples REPLICA IDENTITY FULL")
    for name, value in HOSTILE_DEFAULTS.items():
        rig.sql(f"ALTER DATABASE {rig.name} SET {name} = '{value}'")
    rig.run()
    rig.sql(
        f"INSERT INTO samples VALUES (1{', %s' * len(samples)}), (2{', NULL' * len(samples)})",
        [s.literal for s in samples.values()],
    )
    rig.sql("UPDATE samples SET id = 1 WHERE id = 1")
    rig.command("backfill", "samples")
    rig.run()

    filled, empty, updated, *read = rig.events("samples")
    # Up to `source`, which begins with the database's name, an event's bytes are its schema's id and its rows.
    rows = [(m.key(), m.value().partition(rig.name.encode())[0]) for m in rig.judge.messages(rig.topic("samples"))]
    assert rows[3:] == rows[:2]
    assert [(event.op, event.value["remarks"]) for event in read] == [("r", filled.value["remarks"]), ("r", [])]
    assert empty.after == {"id": 2} | dict.fromkeys(samples)
    remarks = {remark["column"]: remark for remark in filled.value["remarks"]}
    for name, sample in samples.items():
        decoded = filled.after[name]
        assert repr(decoded) == repr(sample.decoded) == repr(updated.value["before"][name]), sample
        expected = {"row": "after", "column": name, "kind": "approximate", "text": sample.remark}
        assert remarks.get(name) == (expected if sample.remark else None), sample
        # The value, or else its remark, casts back to what the table holds.
        if sample.remark or not isinstance(decoded, list):
            query = f"SELECT {name}::text = (%s::{sample.type})::text FROM samples WHERE id = 1"
            assert rig.sql(query, [sample.remark or (decoded if isinstance(decoded, bytes) else str(decoded))]) == [
                (True,)
            ], sample
    assert [remark["row"] for remark in updated.value["remarks"]] == ["before"] * len(remarks) + ["after"] * len(
        remarks
    )

    fields = rig.judge.schema(f"{rig.topic('samples')}-value")["fields"][0]["type"][1]["fields"]
    decimals = {
        f["pg.type"]: (f["type"][1]["precision"], f["type"][1]["scale"]) for f in fields if "scale" in f["type"][1]
    }
    assert decimals["numeric(50,2)"] == (50, 2)
    assert decimals["public.positive_cents"] == (8, 2)
    if rig.version >= 15:
        assert (decimals["numeric(3,-2)"], decimals["numeric(2,5)"]) == ((5, 0), (5, 5))


def test_random_values_equal_the_table(rig):
    rig.sql("""
        CREATE TABLE t (id int PRIMARY KEY, big bigint, single real, double float8, small numeric(12,2),
            large numeric(40,12), day date, moment timestamp, instant timestamptz, clock time, data bytea, words text[])
    """)
    rig.run()
    rig.sql("SELECT setseed(0.5)")
    rig.sql("""
        INSERT INTO t SELECT n, (random() - 0.5) * 2 ^ (n % 64), (random() - 0.5) * 10 ^ (n % 60 - 25),
            (random() - 0.5) * 10 ^ (n % 600 - 300), (random() - 0.5) * 10 ^ (n % 10),
            (random() - 0.5)::numeric * 7.1 ^ (n % 32), date '0001-01-01' + (random() * 3652058)::int,
            timestamp '0001-01-01' + random() * interval '3652058 days',
            timestamptz '0002-01-01' + random() * interval '3651000 days',
            time '00:00' + random() * interval '23:59:59',
            substr(sha512(n::text::bytea), 1, n % 64), ARRAY[chr(1 + n % 127), chr(128 + n * 7) || ' ', NULL]
        FROM generate_series(1, 3000) n
    """)
    rig.run()
    # In binary, the driver's reading shares nothing with the text that the connector reads.
    stored = rig.connection.execute("SELECT * FROM t ORDER BY id", binary=True).fetchall()
    for event, row in zip(rig.events("t"), stored, strict=True):
        assert tuple(event.after.values()) == row


def test_null_is_not_the_default_and_as_text_keeps_the_text(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, s text DEFAULT 'new', n numeric(4,1) NOT NULL DEFAULT 1)")
    rig.configure(tables=[{"table": "t", "columns": {"n": {"as": "text"}}}])
    rig.run()
    rig.sql("INSERT INTO t VALUES (1, NULL, 'NaN')")
    rig.run()
    (event,) = rig.events("t")
    assert (event.after, event.value["remarks"]) == ({"id": 1, "s": None, "n": "NaN"}, [])
    fields = rig.judge.schema(f"{rig.topic('t')}-value")["fields"][0]["type"][1]["fields"]
    assert [(field["type"][0], field["default"]) for field in fields] == [("null", None)] * 3


@pytest.mark.parametrize(
    ("encoding", "decoded", "remarks"),
    [("LATIN1", "café", []), ("SQL_ASCII", "caf\ufffd", [("v", "636166e9"), ("vs", "7b636166e97d")])],
)
def test_text_of_other_database_encodings_arrives_intact(make_rig, encoding, decoded, remarks):
    rig = make_rig(database_options=f"ENCODING '{encoding}' TEMPLATE template0")
    rig.sql('CREATE TABLE t (id int PRIMARY KEY, v text, vs text[], "é" text)')
    rig.run()
    rig.sql(r"INSERT INTO t VALUES (1, E'caf\xe9', ARRAY[E'caf\xe9'], 'ü')")
    rig.command("backfill", "t")
    rig.run()
    streamed, read = rig.events("t")
    for event in (streamed, read):
        assert event.after == {"id": 1, "v": decoded, "vs": [decoded], "_u00e9": "ü"}
        assert [(remark["column"], remark["text"]) for remark in event.value["remarks"]] == remarks


def test_generated_columns_come_where_the_server_sends_them(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (id * 2) STORED)")
    rig.sql("ALTER TABLE t REPLICA IDENTITY FULL")
    rig.sql("INSERT INTO t VALUES (1)")
    assert ('"twice" of public.t is generated' in rig.run()) == (rig.version < 18)
    rig.sql("UPDATE t SET id = 2")
    rig.run()
    assert rig.events("t")[0].after.keys() == rig.events("t")[-1].after.keys()
    assert rig.events("t")[-1].after == ({"id": 2, "twice": 4} if rig.version >= 18 else {"id": 2})


def test_money_has_the_scale_of_the_databases_locale(sandbox, rig):
    # A currency with three decimals, in a locale built here, since a machine need not have any.
    locales = sandbox.supervisor.folder / "locales"
    locales.mkdir(mode=0o755)
    characters = "".join(f"<U{code:04X}> /x{code:02x}\n" for code in range(128))
    (locales / "map").write_text(f"<code_set_name> UTF-8\n<escape_char> /\nCHARMAP\n{characters}END CHARMAP\n")
    (locales / "source").write_text(
        'LC_MONETARY\ncurrency_symbol "D"\nmon_decimal_point ","\nmon_thousands_sep "."\n'
        "frac_digits 3\nEND LC_MONETARY\n"
    )
    command = ["localedef", "-c", "-f", locales / "map", "-i", locales / "source", locales / "dinar"]
    subprocess.run(command, capture_output=True, check=False, umask=0o022)  # it warns of the missing categories
    server = Postgres(sandbox.supervisor, sandbox.postgres.programs)
    server.environment["LOCPATH"] = os.fspath(locales)
    server.start()
    with server.connect() as connection:
        connection.execute(
            "ALTER DATABASE postgres SET lc_monetary = dinar; CREATE TABLE t (id int PRIMARY KEY, m money)"
        )
    rig.configure(postgres={"dsn": server.dsn()})
    rig.run()
    with server.connect() as connection:
        connection.execute("INSERT INTO t VALUES (1, -1234.567::numeric)")
    rig.run()
    server.stop()
    assert rig.events("t")[0].after["m"] == Decimal("-1234.567")
