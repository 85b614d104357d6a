"""The type table, by example. A new type gets a line here."""

from datetime import UTC, date, datetime, time
from decimal import Decimal
from math import inf, nan
from typing import Any, NamedTuple
from uuid import UUID

SET_UP = """
    CREATE EXTENSION vector;
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE TYPE price AS (currency text, amount numeric);
    CREATE DOMAIN cents AS numeric(8,2);
    CREATE DOMAIN positive_cents AS cents CHECK (VALUE > 0);
    CREATE DOMAIN pair AS int[];
"""
FIRST, LAST = datetime.min, datetime.max
TOKEN = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"


class Sample(NamedTuple):
    type: str
    literal: str
    decoded: Any
    remark: str | None = None  # the text of an `approximate` remark
    since: int = 14


def as_text(type_, text, since=14):
    return Sample(type_, text, text, since=since)


SAMPLES = [
    Sample("boolean", "true", True),
    Sample("boolean", "false", False),
    Sample("smallint", "-32768", -32768),
    Sample("integer", "2147483647", 2147483647),
    Sample("bigint", "-9223372036854775808", -(2**63)),
    Sample("oid", "4294967295", 2**32 - 1),
    Sample("real", "1.5", 1.5),
    Sample("real", "1e-45", 2**-149),
    Sample("real", "NaN", nan),
    Sample("float8", "0.30000000000000004", 0.30000000000000004),
    Sample("float8", "-0", -0.0),
    Sample("float8", "-Infinity", -inf),
    Sample("numeric(10,2)", "-1.28", Decimal("-1.28")),
    Sample("numeric(10,2)", "0", Decimal("0.00")),
    Sample("numeric(10,2)", "NaN", None, "NaN"),
    as_text("numeric", "Infinity"),
    as_text("numeric", "-1.500"),
    Sample("numeric(3,-2)", "12300", Decimal(12300), since=15),
    Sample("numeric(2,5)", "0.00012", Decimal("0.00012"), since=15),
    Sample("numeric(50,2)", "1", Decimal("1.00")),
    Sample("numeric(1000,500)", f"-{'9' * 500}.{'9' * 500}", Decimal(f"-{'9' * 500}.{'9' * 500}")),
    Sample("money", "-92233720368547758.08", Decimal("-92233720368547758.08")),
    Sample("money", "1234.5", Decimal("1234.50")),
    Sample("date", "2024-02-29", date(2024, 2, 29)),
    Sample("date", "0001-01-01", date.min),
    Sample("date", "0044-03-15 BC", date.min, "0044-03-15 BC"),
    Sample("date", "5874897-12-31", date.max, "5874897-12-31"),
    Sample("date", "infinity", date.max, "infinity"),
    Sample("date", "-infinity", date.min, "-infinity"),
    Sample("timestamp", "1969-12-31 23:59:59.999999", datetime(1969, 12, 31, 23, 59, 59, 999999)),
    Sample("timestamp", "9999-12-31 23:59:59.999999", LAST),
    Sample("timestamp", "12000-01-01", LAST, "12000-01-01 00:00:00"),
    Sample("timestamp", "294276-12-31", LAST, "294276-12-31 00:00:00"),
    Sample("timestamp", "-infinity", FIRST, "-infinity"),
    Sample("timestamptz", "2024-03-04 14:06:07.12+09", datetime(2024, 3, 4, 5, 6, 7, 120000, UTC)),
    Sample("timestamptz", "1800-01-01 00:00+00", datetime(1800, 1, 1, tzinfo=UTC)),
    Sample("timestamptz", "0044-03-15 12:00+00 BC", FIRST.replace(tzinfo=UTC), "0044-03-15 12:00:00+00 BC"),
    Sample("timestamptz", "infinity", LAST.replace(tzinfo=UTC), "infinity"),
    Sample("time", "01:02:03.04", time(1, 2, 3, 40000)),
    Sample("time", "24:00:00", time.max, "24:00:00"),
    as_text("timetz", "01:02:03+05:45"),
    Sample("interval", "1 year 2 months -3 days 04:05:06.7", "P1Y2M-3DT4H5M6.7S"),
    Sample("uuid", TOKEN, UUID(TOKEN)),
    Sample("bytea", r"\x005cff", b"\0\\\xff"),
    Sample("bytea", "", b""),
    as_text("text", 'größe 😀 "quoted"\t\\N\r\n\\.\n\b\f\v\x01'),
    as_text("text", ""),
    Sample("char(4)", "ab", "ab  "),
    as_text("varchar(9)", "NULL"),
    as_text("name", "n"),
    as_text("json", '{"a" :1.50}'),
    as_text("jsonb", '{"a": [1.50, null]}'),
    as_text("xml", "<a>b</a>"),
    as_text("mood", "glad"),
    Sample("vector(3)", "[1,-2.5,0.125]", [1.0, -2.5, 0.125]),
    Sample("vector(2)[]", '{"[1,2]",NULL}', [[1.0, 2.0], None]),
    Sample("halfvec(2)", "[1.5,2]", [1.5, 2.0], since=16),  # pgvector's builds for older servers lack it
    Sample("int[]", "{1,NULL}", [1, None]),
    Sample("int[]", "{}", []),
    Sample("int[]", "{{1,2},{3,NULL}}", [1, 2, 3, None], "{{1,2},{3,NULL}}"),
    Sample("int[]", "[0:1]={7,8}", [7, 8], "[0:1]={7,8}"),
    Sample("text[]", r'{"a,b","NULL",NULL,"","q\"\\","{ }",é}', ["a,b", "NULL", None, "", 'q"\\', "{ }", "é"]),
    Sample("numeric(4,1)[]", "{1.5,NaN}", [Decimal("1.5"), None], "{1.5,NaN}"),
    Sample("date[]", "{2020-01-02,infinity}", [date(2020, 1, 2), date.max], "{2020-01-02,infinity}"),
    Sample("timestamptz[]", '{"2020-01-02 03:04:05+00"}', [datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC)]),
    Sample("bytea[]", r'{"\\x00ff"}', [b"\0\xff"]),
    Sample("money[]", "{1234.5}", [Decimal("1234.50")]),
    Sample("uuid[]", f"{{{TOKEN}}}", [UUID(TOKEN)]),
    Sample("box[]", "{(1,1),(0,0);(2,2),(1,1)}", ["(1,1),(0,0)", "(2,2),(1,1)"]),
    Sample("mood[]", "{sad}", ["sad"]),
    Sample("price[]", '{"(EUR,5)"}', ["(EUR,5)"]),
    Sample("positive_cents", "12.3", Decimal("12.30")),
    Sample("cents[]", "{1}", [Decimal("1.00")]),
    Sample("pair[]", '{"{1,2}","{3}"}', [[1, 2], [3]]),
    as_text("price", "(EUR,5)"),
    as_text("varbit", "00101"),
    as_text("int4range", "empty"),
    as_text("int4multirange", "{[1,3),[5,)}"),
    as_text("tstzrange", '["2020-01-02 03:04:05+00",)'),
    as_text("point", "(1.5,2)"),
    as_text("int2vector", "1 2"),
    as_text("inet", "192.0.2.0/24"),
    as_text("regclass", "public.samples"),
    as_text("tsvector", "'a':1"),
]
