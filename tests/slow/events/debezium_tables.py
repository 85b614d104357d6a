"""Debezium's table of types, by example: the tables and changes of the differential test."""

SET_UP = """
    CREATE EXTENSION vector; CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE EXTENSION ltree;
    CREATE EXTENSION isn; CREATE EXTENSION postgis;
    CREATE TYPE mood AS ENUM ('sad', 'glad'); ALTER TYPE mood ADD VALUE 'calm' BEFORE 'glad';
    CREATE TYPE price AS (currency text, amount int);
    CREATE DOMAIN cents AS numeric(8,2); CREATE DOMAIN some_cents AS cents; CREATE DOMAIN word AS text;
"""
TOKEN = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
MOMENTS = [
    "2020-01-02 03:04:05.12",
    "1969-12-31 23:59:59.999999",
    "infinity",
    "-infinity",
    "0044-03-15 BC",
    "12000-01-01",
]
TIMES = ["01:02:03.456789", "11:51", "24:00"]

# By table: each type's values. A row has the values of one place in these lists, and nulls.
SCALARS = {
    "numbers": {
        "boolean": ["t", "f"],
        "smallint": ["-32768"],
        "integer": ["7"],
        "bigint": ["-9223372036854775808"],
        "oid": ["4294967295"],
        "real": ["1.1", "NaN", "-Infinity"],
        "float8": ["0.1", "Infinity"],
        "numeric(10,2)": ["-1.28", "0", "NaN"],
        "numeric(40)": ["1" * 40],
        "money": ["1234.5", "-0.01"],
        "numeric": ["1.500", "1200", "0.00", "NaN", "Infinity", "-Infinity", "-0.000000001"],
        "some_cents": ["12.3"],
        "bit(1)": ["1", "0"],
        "bit(10)": ["1000000011", "0000000000"],
        "varbit": ["101", "000"],
        "varbit(9)": ["11"],
    },
    "texts": {
        "char(4)": ["ab"],
        "varchar(9)": ["größe 😀"],
        "text": ["", 'a"\\\n'],
        "citext": ["Ab"],
        '"char"': ["x"],
        "name": ["n"],
        "inet": ["192.0.2.1"],
        "cidr": ["192.0.2.0/24"],
        "macaddr": ["08:00:2b:01:02:03"],
        "macaddr8": ["08:00:2b:01:02:03:04:05"],
        "isbn": ["0-393-04002-X"],
        "bytea": ["\\xfbff00", ""],
        "json": ['{"a" :1.50}'],
        "jsonb": ['{"a": [1.50, null]}'],
        "xml": ["<a>b</a>"],
        "uuid": [TOKEN],
        "hstore": ["a=>1, b=>NULL", '"q\\""=>é', ""],
        "ltree": ["a.b"],
        "tsvector": ["a:1"],
        "mood": ["calm"],
        "int4range": ["[1,3)", "empty"],
        "int8range": ["[1,)"],
        "numrange": ["[1.5,2]"],
        "word": ["w"],
        "daterange": ["[2020-01-02,)"],
        "tsrange": ["[2020-01-02,)"],
        "tstzrange": ["[2020-01-02 03:00+02,)"],
    },
    "times": {
        "date": ["2020-01-02", "1500-01-01", "infinity", "-infinity", "0044-03-15 BC", "12000-01-01"],
        **dict.fromkeys(("time", "time(0)", "time(3)"), TIMES),
        **dict.fromkeys(("timestamp", "timestamp(0)", "timestamp(3)"), MOMENTS),
        **dict.fromkeys(("timestamptz", "timestamptz(0)", "timestamptz(3)"), MOMENTS),
        "timetz": ["13:51:30.12+02", "11:51+00", "24:00+00", "01:02:03+05:45"],
        "interval": ["1 year 2 months 3 days 04:05:06.78", "-3 days -00:00:01.5", "0", "infinity"],
    },
    "shapes": {
        "point": ["(1.5,2)"],
        "box": ["(3,4),(1,2)"],
        "lseg": ["[(1,2),(3,4)]"],
        "circle": ["<(1,2),3>"],
        "path": ["[(1,2),(3,4)]", "((1,2),(3,4),(5,0))"],
        "polygon": ["((1,2),(3,4),(5,0))"],
        "line": ["{1,2,3}"],
        "geometry": ["SRID=4326;POINT(1 2)", "LINESTRING(1 2,3 4)"],
        "geography": ["POINT(1 2)"],
        "vector(3)": ["[1,-2.5,0.1]"],
        "halfvec(2)": ["[1.5,2]"],
        "sparsevec(5)": ["{1:1.5,3:0.1}/5"],
    },
}
OTHERS = {
    # What Java spells in a way of its own.
    "spellings": {
        "real": ["-0", "0.001", "0.00099", "9999999", "1e7", "1.4e-45", "3.4028235e38", "0.3", "123456.79"],
        "float8": ["-0", "0.001", "0.00099", "9999999.5", "1e7", "4.9e-324", "1.7976931348623157e308", "100", "1e-5"],
        "numeric(12,10)": ["0", "0.0000001", "0.000001", "-0.00000012", "12.5"],
        "numeric(30,25)": ["0", "0.0000001", "-12345.5"],
        "text": ["\b\f\r\t\x01\x1f\x7f/\u2028\uffff", "😀", "a,c1=b"],
        "hstore": ["zeta=>1, alpha=>2, b=>3, id=>4, colour=>5", ",".join(f"key{n}=>{n}" for n in range(30))],
    },
    "lists": {
        "int[]": ["{1,NULL}", "{}", "[0:1]={7,8}", "{{1,2},{3,4}}"],
        "smallint[]": ["{1}"],
        "bigint[]": ["{1}"],
        "bool[]": ["{t}"],
        "oid[]": ["{1}"],
        "real[]": ["{1.5}"],
        "float8[]": ["{1.5}"],
        "numeric(4,1)[]": ["{1.5}"],
        "text[]": ['{"a,b",NULL,""}'],
        "varchar(3)[]": ["{a}"],
        "char(2)[]": ["{a}"],
        "bytea[]": ['{"\\\\x00ff"}'],
        "uuid[]": [f"{{{TOKEN}}}"],
        "json[]": ["{1}"],
        "jsonb[]": ["{1}"],
        "inet[]": ["{192.0.2.1}"],
        "date[]": ["{2020-01-02}"],
        "time[]": ["{01:02:03.5}"],
        "timetz[]": ["{01:02:03+01}"],
        **{name: ['{"2020-01-02 03:04:05.5"}'] for name in ("timestamp[]", "timestamptz[]")},
        "mood[]": ["{sad,glad}", "{sad,NULL}"],
        "int4range[]": ['{"[1,3)"}'],
        "citext[]": ["{A}"],
        "ltree[]": ["{a}"],
        "hstore[]": ["{a=>1}"],
        "bit(3)[]": ["{101}"],
        "box[]": ["{(1,1),(0,0)}"],
        "geometry[]": ["{POINT(1 2)}"],
    },
    "unknown": {
        "money[]": ["{1}"],
        "name[]": ["{a}"],
        "interval[]": ["{1 day}"],
        "varbit[]": ["{1}"],
        "xml[]": ["{<a/>}"],
        "point[]": ['{"(1,2)"}'],
        "price": ["(EUR,5)"],
        "int4multirange": ["{[1,3)}"],
        "word[]": ["{a}"],
        "pg_lsn": ["0/1"],
        "tsquery": ["a"],
        "jsonpath": ["$"],
        "xid": ["1"],
        "xid8": ["1"],
        "tid": ["(0,1)"],
        "regclass": ["pg_class"],
        "price[]": ['{"(EUR,5)"}'],
    },
}
DEFAULTS = [
    *("int DEFAULT 5", "int DEFAULT -5", "serial", "bigint DEFAULT 5", "smallint DEFAULT 5", "boolean DEFAULT true"),
    *("text DEFAULT 'it is'", "varchar(5) DEFAULT 'a'", "numeric(5,2) DEFAULT 1.5", "float8 DEFAULT 1.5"),
    *("date DEFAULT '2020-01-02'", "timestamp DEFAULT '2020-01-02 03:04:05'", "time DEFAULT '01:02:03'"),
    *("timestamptz DEFAULT '2020-01-02 03:04:05+00'", "interval DEFAULT '1 day'", "jsonb DEFAULT '[]'"),
    *("mood DEFAULT 'sad'", "timestamptz DEFAULT now()", "timestamp DEFAULT current_timestamp", "text DEFAULT md5('')"),
    *("date DEFAULT current_date", "uuid DEFAULT gen_random_uuid()", "jsonb DEFAULT jsonb_build_object()"),
    *("int GENERATED ALWAYS AS IDENTITY", "int DEFAULT (1+2)", "int[] DEFAULT '{1}'", "bytea DEFAULT 'a'"),
    *("numeric DEFAULT 1.5", "int NOT NULL DEFAULT 9", "text NOT NULL DEFAULT 'x'"),
]
TABLES = [
    *SCALARS,
    *OTHERS,
    *(f"{name}_not_null" for name in SCALARS),
    "defaults",
    "pairs",
    "odd-names",
    "bag",
    "large",
]


def _quoted(name):
    return '"' + name.replace('"', '""') + '"'


def create(rig):
    rig.sql(SET_UP)
    for table, types in (SCALARS | OTHERS).items():
        for suffix, rule in (("", ""), *[("_not_null", "NOT NULL")] * (table in SCALARS)):
            columns = ", ".join(f"c{at} {type_} {rule}" for at, type_ in enumerate(types))
            rig.sql(f"CREATE TABLE {table}{suffix} (id int PRIMARY KEY, {columns})")
    rig.sql("ALTER TABLE shapes_not_null REPLICA IDENTITY FULL")  # or a delete fails Debezium's task
    with_defaults = ", ".join(f"c{at} {each}" for at, each in enumerate(DEFAULTS))
    rig.sql(f"CREATE TABLE defaults (id serial PRIMARY KEY, {with_defaults})")
    rig.sql("""
        CREATE TABLE pairs (
            b text, v int, a int, d date DEFAULT '2020-01-02', n numeric(5,2) DEFAULT 1.5, PRIMARY KEY (a, b, d, n));
        CREATE TABLE "odd-names" (id int PRIMARY KEY, "2fa" int, "unit price" int, größe int, a_b int);
        CREATE TABLE bag (v int, w text NOT NULL); ALTER TABLE bag REPLICA IDENTITY FULL;
        CREATE TABLE large (id int PRIMARY KEY, v int, big text); ALTER TABLE large ALTER big SET STORAGE EXTERNAL""")
    rig.sql(f"CREATE PUBLICATION shared FOR TABLE {', '.join(map(_quoted, TABLES))}")


def write(rig):
    for table, types in (SCALARS | OTHERS).items():
        marks = ", ".join(f"%s::{type_}" for type_ in types)
        for at in range(1 + max(map(len, types.values()))):
            row = [texts[at] if at < len(texts) else None for texts in types.values()]
            rig.sql(f"INSERT INTO {table} VALUES ({at}, {marks})", row)
        if table in SCALARS:
            rig.sql(f"INSERT INTO {table}_not_null SELECT * FROM {table} WHERE id = 0; DELETE FROM {table}_not_null")
    for statement in (
        "INSERT INTO defaults DEFAULT VALUES; INSERT INTO defaults (c0) VALUES (NULL)",
        "DELETE FROM defaults WHERE id = 1",
        "INSERT INTO pairs VALUES ('x', 0, 1); UPDATE pairs SET v = 1; UPDATE pairs SET a = 2;"
        " INSERT INTO bag VALUES (0, '')",
        "INSERT INTO bag VALUES (1, 'a'); UPDATE bag SET v = 2 WHERE v = 1; DELETE FROM bag WHERE v = 2",
        "INSERT INTO large VALUES (1, 0, repeat('x', 5000)); UPDATE large SET v = 1",
        "SELECT pg_logical_emit_message(true, 'outbox', 'within')",
        "SELECT pg_logical_emit_message(false, 'outbox', 'alone')",
        "BEGIN; INSERT INTO bag VALUES (3, 'prepared'); PREPARE TRANSACTION 'g'",
        "COMMIT PREPARED 'g'",
        f"SELECT pg_replication_origin_create('{rig.name}'), pg_replication_origin_session_setup('{rig.name}')",
        "SELECT pg_replication_origin_xact_setup('0/AB', now()); INSERT INTO bag VALUES (4, 'replicated')",
        "SELECT pg_replication_origin_session_reset()",
    ):
        rig.sql(statement)
    rig.copy('"odd-names"', ["1\t1\t1\t1\t1", "2\t2\t2\t2\t2"])


def column_type(table, field):
    types = list((SCALARS | OTHERS).get(table.removesuffix("_not_null"), DEFAULTS if table == "defaults" else ()))
    return types[int(field[1:])] if types and field != "id" else field
