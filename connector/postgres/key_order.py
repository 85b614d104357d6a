"""SQL that sorts and compares keys exactly as their unique index does.

The operators and collations are the index's own, by their full names. Left to the search path, `>` on a
citext key would compare as text while ORDER BY sorts as citext, and rows between two chunks would be lost.

Where the index is no B-tree, or only the partitions have one, each type's default order is used. A column with no
order that we may use is sorted by its text, which is correct but cannot use an index.

No value is ever cast to a domain, since its checks may fail for a row that the table does hold.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from psycopg import sql

from connector import pgoutput
from connector.errors import BadCondition, Fatal, TableBusy
from connector.model import key_values
from connector.model.reads import Cursor, KeyRange
from connector.model.tables import Table
from connector.postgres.connect import Connection
from connector.postgres.copy_out import copy_all

# Operators come in the order of a B-tree's strategies: <, <=, =, >=, >.
_PARTS = """
    WITH RECURSIVE key AS (
        SELECT attname, attnum, atttypid, attcollation, place
        FROM unnest(%s::text[]) WITH ORDINALITY named (name, place)
        JOIN pg_attribute ON attrelid = %s::oid AND attname = name
    ), indexed AS (
        SELECT part.* FROM pg_index JOIN pg_class ic ON ic.oid = indexrelid JOIN pg_am am ON am.oid = relam,
            unnest(indclass::oid[], indcollation::oid[], indoption::int2[])
                WITH ORDINALITY part (class_id, collation_id, options, place)
        WHERE indrelid = %s::oid AND ic.relname = %s AND amname = 'btree'
    ), types (place, type_id, nested) AS (
        SELECT place, atttypid, false FROM key
        UNION
        SELECT place, inner_id, nested OR typtype <> 'd' FROM types JOIN pg_type t ON t.oid = type_id, LATERAL (
            VALUES (typbasetype), (typelem)
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
            UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        ) inside (inner_id)
        WHERE inner_id <> 0
    )
    SELECT attname, attnum, base.oid <> atttypid AND base.typtype = 'e',
        co.oid::regcollation::text, coalesce(co.oid <> attcollation, false),
        ARRAY(SELECT format('OPERATOR(%%s.%%s)', oprnamespace::regnamespace, oprname)
              FROM pg_amop JOIN pg_operator o ON o.oid = amopopr
              WHERE amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
                AND has_schema_privilege(oprnamespace, 'USAGE')
              ORDER BY amopstrategy),
        coalesce(options, 0),
        EXISTS (SELECT FROM types JOIN pg_type t ON t.oid = type_id WHERE place = key.place AND nested
                AND (typnotnull OR EXISTS (SELECT FROM pg_constraint WHERE contypid = t.oid)))
            OR coalesce(co.oid <> attcollation AND NOT has_schema_privilege(collnamespace, 'USAGE'), false)
    FROM key LEFT JOIN indexed USING (place)
    JOIN types USING (place) JOIN pg_type base ON base.oid = type_id AND NOT nested AND typtype <> 'd'
    LEFT JOIN pg_collation co ON co.oid = coalesce(collation_id, attcollation)
    LEFT JOIN LATERAL (
        SELECT opcfamily, opcintype FROM pg_opclass c JOIN pg_am am ON am.oid = opcmethod AND amname = 'btree'
        JOIN pg_type taken ON taken.oid = opcintype
        WHERE c.oid = class_id OR class_id IS NULL AND opcdefault AND (
            opcintype = base.oid
            OR opcintype = CASE base.typtype WHEN 'e' THEN 'anyenum' WHEN 'r' THEN 'anyrange'
                WHEN 'm' THEN 'anymultirange' WHEN 'c' THEN 'record' END::regtype
            OR opcintype = 'anyarray'::regtype AND base.typcategory = 'A'
            OR EXISTS (SELECT FROM pg_cast WHERE (castsource, casttarget) = (base.oid, opcintype)
                       AND castmethod = 'b' AND castcontext = 'i'))
        ORDER BY opcintype = base.oid DESC, taken.typispreferred DESC
        LIMIT 1
    ) class ON true
    ORDER BY place
"""
_LESS, _AT_MOST, _EQUAL, _AT_LEAST, _GREATER = range(5)
_PLAIN_OPERATORS = [f"OPERATOR(pg_catalog.{name})" for name in ("<", "<=", "=", ">=", ">")]
# The flags in pg_index.indoption.
_DESCENDING = 1
_NULLS_FIRST = 2
_PLAIN = re.compile(r"[0-9A-Za-z_. :+-]*")


class _CatalogColumn(NamedTuple):
    name: str
    number: int
    is_enum_domain: bool
    collation: str | None
    has_own_collation: bool  # the index's collation differs from the column's
    operators: list[str]
    options: int
    # Sort by text: parsing a value would run the checks of a nested domain, or the role may not use the collation.
    needs_text: bool


class _Part(NamedTuple):
    """One column of the key, in SQL."""

    name: str
    column: str
    typed_null: str
    operators: list[str]
    sorting: str  # for ORDER BY
    identity: str  # names this column's sort order, for `Cursor.order`

    def literal(self, text: str) -> str:
        """COALESCE gives the literal the column's base type, with no length limit and without naming its schema."""
        return f"COALESCE({_quoted(text)}, {self.typed_null})"

    def compared(self, strategy: int, other: str) -> str:
        return f"{self.column} {self.operators[strategy]} {other}"


class KeyOrder:
    """The sort order of one table's key. Use it only within the transaction of a read."""

    def __init__(self, connection: Connection, table: Table, key: Sequence[str]) -> None:
        self._connection = connection
        self._table = table.name
        indexes = table.key_indexes(key)
        if not indexes:
            # The index is being replaced, or the catalog watcher is about to report that it is gone.
            raise TableBusy(f"a unique index on the key of {table.name}")
        rows = connection.rows(_PARTS, list(indexes[0].columns), table.oid, table.oid, indexes[0].name)
        columns = [_CatalogColumn(*row) for row in rows]
        backwards = bool(columns[0].options & _DESCENDING)
        self._parts = [_part(table, each, backwards=backwards) for each in columns]
        self._name = "; ".join(part.identity for part in self._parts)
        self.columns = [part.name for part in self._parts]
        self.by = sql.SQL(", ".join(part.sorting for part in self._parts))

    def cursor(self, values: Sequence[bytes | None]) -> Cursor:
        if None in values:
            raise TableBusy(f"the key of {self._table} to be NOT NULL again")
        return Cursor(self._name, tuple(map(key_values.to_text, values)))

    def beyond(self, cursor: Cursor | None) -> list[sql.Composable]:
        """The condition for the rows after `cursor`.

        Empty without a cursor, or if it no longer fits the order or the types. The read then starts at the first row.
        """
        return self.within(KeyRange(cursor))

    def within(self, key_range: KeyRange) -> list[sql.Composable]:
        """Bounds that no longer fit are left out, which only widens the range."""
        after, until = (bound if bound and bound.order == self._name else None for bound in key_range)
        if (bounds := [bound.values for bound in (after, until) if bound]) and not self._can_read(bounds):
            after, until = (bound if bound and self._can_read([bound.values]) else None for bound in (after, until))
        return [*([sql.SQL(self._greater(after))] if after else []), *self.up_to(until)]

    def up_to(self, cursor: Cursor | None) -> list[sql.Composable]:
        if not cursor:
            return []
        first = self._parts[0]
        at_most = first.compared(_AT_MOST, first.literal(cursor.values[0]))  # redundant, but the index can use it
        return [sql.SQL(f"{at_most} AND NOT {self._greater(cursor)}")]

    def key_after(self, source: sql.Composable, condition: sql.Composable, rows: int) -> Cursor | None:
        names = sql.SQL(", ").join(map(sql.Identifier, self.columns))
        query = sql.SQL("SELECT {} FROM {} WHERE {} ORDER BY {} OFFSET {} LIMIT 1")
        lines = copy_all(self._connection, query.format(names, source, condition, self.by, rows))
        return self.cursor(pgoutput.copy_row(lines[0], len(self.columns))) if lines else None

    def dividers(self, source: sql.Composable, condition: sql.Composable, percent: float, parts: int) -> list[Cursor]:
        """Distinct keys in order, which divide the rows about evenly. They come from `percent` of the blocks."""
        names = sql.SQL(", ").join(map(sql.Identifier, self.columns))
        query = sql.SQL("SELECT {} FROM {} TABLESAMPLE SYSTEM ({}) WHERE {} ORDER BY {}")
        lines = copy_all(self._connection, query.format(names, source, percent, condition, self.by))
        chosen = dict.fromkeys(lines[len(lines) * part // parts] for part in range(1, parts) if lines)
        return [self.cursor(pgoutput.copy_row(line, len(self.columns))) for line in chosen]

    def among(self, key: Sequence[str], keys: Sequence[Sequence[str]]) -> sql.Composable:
        """Raises BadCondition if no row of the table could have one of the keys."""
        if any(len(each) != len(key) for each in keys):
            raise self._bad_key(f"does not have one value for each of {', '.join(key)}")
        places = [key.index(part.name) for part in self._parts]
        rows = [[each[at] for at in places] for each in keys]
        if not self._can_read(rows):
            raise self._bad_key("has a NULL, or a value that its column's type cannot hold")
        names = [f'"wanted key {at}"' for at in range(len(places))]
        equal = " AND ".join(part.compared(_EQUAL, name) for part, name in zip(self._parts, names, strict=True))
        return sql.SQL(f"EXISTS (SELECT FROM ({self._values(rows)}) wanted ({', '.join(names)}) WHERE {equal})")

    def _bad_key(self, fault: str) -> BadCondition:
        return BadCondition(
            f"a key to be read from {self._table} {fault}.", f"to send all rows again: walferry backfill {self._table}"
        )

    def _can_read(self, rows: Sequence[Sequence[str]]) -> bool:
        """Whether the key's types accept these values. A refusal does not abort the transaction."""
        if any(len(row) != len(self._parts) or None in map(key_values.to_bytes, row) for row in rows):
            return False
        self._connection.rows("SAVEPOINT keys")  # sent alone: an invalid byte fails all statements sent with it
        try:
            self._connection.rows(sql.SQL(f"{self._values(rows)} LIMIT 0; RELEASE keys"))
        except Fatal:
            self._connection.rows("ROLLBACK TO keys")
            return False
        return True

    def _values(self, rows: Sequence[Sequence[str]]) -> str:
        """The first row gives the others their types."""
        first = ", ".join(part.literal(text) for part, text in zip(self._parts, rows[0], strict=True))
        others = (", ".join(map(_quoted, row)) for row in rows[1:])
        return f"VALUES ({'), ('.join([first, *others])})"

    def _greater(self, cursor: Cursor) -> str:
        pairs = [(part, part.literal(text)) for part, text in zip(self._parts, cursor.values, strict=True)]
        if all(part.operators == _PLAIN_OPERATORS for part in self._parts):
            columns = ", ".join(part.column for part, _ in pairs)
            literals = ", ".join(literal for _, literal in pairs)
            return f"(({columns}) > ({literals}))"
        *leading, (part, literal) = pairs
        condition = f"({part.compared(_GREATER, literal)})"
        for part, literal in reversed(leading):
            condition = f"({part.compared(_AT_LEAST, literal)} AND ({part.compared(_GREATER, literal)} OR {condition}))"
        return condition


def _part(table: Table, column: _CatalogColumn, *, backwards: bool) -> _Part:
    """The first column always ascends, so an index in which it descends is read `backwards`."""
    name = sql.Identifier(column.name).as_string()
    if column.needs_text or len(column.operators) != len(_PLAIN_OPERATORS):
        text = f'concat({name}) COLLATE "C"'
        return _Part(column.name, text, "NULL::text", _PLAIN_OPERATORS, text, f"{column.number} text")
    descends = bool(column.options & _DESCENDING) != backwards
    operators = column.operators[::-1] if descends else column.operators
    nulls_first = bool(column.options & _NULLS_FIRST) != backwards  # as in the index, or it would not be used
    value = f"{name} COLLATE {column.collation}" if column.has_own_collation else name
    sorting = f"{value} USING {operators[_LESS]}"
    if column.is_enum_domain:
        # The operators of enums take no domain. CASE strips it, and the planner reduces that to the column.
        value = f"(CASE WHEN true THEN {name} END)"
        sorting = f"{name} DESC" if descends else name
    return _Part(
        name=column.name,
        column=value,
        typed_null=f"(NULL::{sql.Identifier(*table.name).as_string()}).{name}",
        operators=operators,
        sorting=f"{sorting} NULLS {'FIRST' if nulls_first else 'LAST'}",
        identity=f"{column.number} {column.collation} {operators[_LESS]}",
    )


def _quoted(text: str) -> str:
    if _PLAIN.fullmatch(text):  # a TOAST fetch has a thousand keys, and psycopg takes 5 µs for each
        return f"'{text}'"
    if "\0" not in text:
        return sql.Literal(text).as_string()
    escaped = "".join(f"\\x{byte:02x}" for byte in key_values.to_bytes(text) or b"")
    return f"E'{escaped}'"
