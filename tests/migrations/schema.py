"""The application's schema, as PostgreSQL's catalog has it now.

A column that holds secrets is known by its default, which follows it through renames, copies and inheritance.
A table's part in the game is in its name: `people_old` and `people_c1` are of the family `people`.
"""

import re
from dataclasses import dataclass, field

MARKER = "XSECRETX"  # in every hidden value
PATTERN_SCHEMA = "auto"  # its tables are captured by a pattern, and those of `public` by name
PATTERN_FAMILIES = ("one", "two")
PUBLISHED = "checksum"  # the name of a column that is computed from a hidden one, and has `publish: true`

SETUP = f"""
CREATE SCHEMA {PATTERN_SCHEMA};
CREATE TYPE mood AS ENUM ('calm', 'glad', 'sad');
CREATE DOMAIN inner_mood AS mood;
CREATE DOMAIN outer_mood AS inner_mood;
CREATE TYPE pair AS (m inner_mood, n int);
CREATE DOMAIN boxed_pair AS pair;
CREATE TYPE mood_range AS RANGE (subtype = mood);
CREATE FUNCTION excluded_value() RETURNS text IMMUTABLE RETURN '{MARKER}-e';
CREATE FUNCTION masked_value() RETURNS text IMMUTABLE RETURN '{MARKER}-m';
CREATE FUNCTION large(n int) RETURNS text
    RETURN (SELECT string_agg(md5(n || '-' || g), '') FROM generate_series(1, 90) g)
"""

_TABLES = f"""
SELECT c.oid, c.relnamespace::regnamespace || '.' || c.relname, c.relkind = 'p', c.relispartition,
       c.relpersistence = 'p', c.relreplident::text,
       (SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid),
       pg_get_expr(c.relpartbound, c.oid),
       (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
       EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisreplident)
FROM pg_class c
WHERE c.relkind IN ('r', 'p') AND c.relnamespace IN ('public'::regnamespace, '{PATTERN_SCHEMA}'::regnamespace)
ORDER BY 2
"""
_COLUMNS = """
SELECT attrelid, attnum, attname, format_type(atttypid, atttypmod), attgenerated::text,
       coalesce(pg_get_expr(adbin, adrelid), '')
FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
WHERE attrelid = ANY(%s::oid[]) AND attnum > 0 AND NOT attisdropped
ORDER BY attrelid, attnum
"""
_TYPES = """
SELECT ARRAY(SELECT enumlabel::text FROM pg_enum ORDER BY enumsortorder),
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = 'pair'::regclass AND NOT attisdropped
             ORDER BY attnum)
"""


@dataclass(frozen=True)
class Column:
    number: int
    name: str
    type: str
    generated: str  # "s" for stored, "v" for virtual
    expression: str  # its default, or what it is computed from

    @property
    def secret(self):
        """How its values must be hidden: "excluded", "masked", or None."""
        match = re.search(r"(excluded|masked)_value", self.expression)
        return match[1] if match else None

    @property
    def from_secret(self):
        return self.name.startswith("derived")

    def reads(self, other):
        return bool(self.generated and re.search(rf"\b{other.name}\b", self.expression))


@dataclass(eq=False)
class Table:
    oid: int
    name: str
    partitioned: bool
    is_partition: bool
    logged: bool
    identity: str  # as pg_class.relreplident
    parent_oid: int | None
    bound: str | None
    primary_key: str | None  # the constraint's name
    has_identity_index: bool
    columns: list[Column] = field(default_factory=list)
    children: list["Table"] = field(default_factory=list)  # partitions or heirs

    @property
    def schema(self):
        return self.name.split(".")[0]

    @property
    def bare_name(self):
        return self.name.split(".")[1]

    @property
    def family(self):
        return self.bare_name.split("_")[0]

    @property
    def suffix(self):
        return self.bare_name.partition("_")[2]

    def relative(self, suffix):
        return f"{self.schema}.{self.family}_{suffix}"

    @property
    def id(self):
        return self.columns[0].name

    @property
    def payload(self):
        """The columns after `id` and `zone`, which every table begins with, less the generated ones."""
        return [column for column in self.columns[2:] if not column.generated]

    @property
    def secrets(self):
        return {column.name: column.secret for column in self.columns if column.secret}

    @property
    def descendants(self):
        return [each for child in self.children for each in (child, *child.descendants)]

    @property
    def leaves(self):
        """The tables that store this one's own rows."""
        return [each for each in self.descendants if not each.partitioned] if self.partitioned else [self]

    @property
    def own_rows(self):
        return self.name if self.partitioned else f"ONLY {self.name}"

    @property
    def zones(self):
        """The values of `zone` that it takes."""
        if self.partitioned:
            return [int(re.search(r"\d+", child.bound)[0]) for child in self.children]
        detached = re.match(r"p(\d)", self.suffix)
        return [int(detached[1])] if detached else [0, 1, 2]

    @property
    def has_virtual_column(self):
        return any(column.generated == "v" for column in self.columns)

    @property
    def has_identity(self):
        if self.partitioned and self.leaves:
            return all(leaf.has_identity for leaf in self.leaves)
        if self.identity == "f":
            return not self.has_virtual_column
        return self.has_identity_index or (self.identity == "d" and bool(self.primary_key))


class Schema:
    def __init__(self, connection):
        self.by_oid = {row[0]: Table(*row) for row in connection.execute(_TABLES)}
        for oid, *column in connection.execute(_COLUMNS, [list(self.by_oid)]):
            self.by_oid[oid].columns.append(Column(*column))
        self.tables = list(self.by_oid.values())
        self.by_name = {table.name: table for table in self.tables}
        for table in self.tables:
            if table.parent_oid:
                self.by_oid[table.parent_oid].children.append(table)
        self.labels, self.attributes = connection.execute(_TYPES).fetchone()

    @property
    def main_tables(self):
        """Those that get migrations, unlike retired tables, copies, partitions and heirs."""
        return [table for table in self.tables if table.suffix in ("", "moved")]
