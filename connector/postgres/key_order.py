"""SQL that sorts and compares keys exactly as their unique index does.

The operators and collations are the index's own, by their full names. Left to the search path, `>` on a
citext key would compare as text while ORDER BY sorts as citext, and rows between two chunks would be lost.
"""

from collections.abc import Sequence
from typing import NamedTuple

from psycopg import sql

from connector.errors import Busy
from connector.model import Cursor, Table
from connector.postgres.connect import Connection

# Operators come in the order of a B-tree's strategies: <, <=, =, >=, >.
_PARTS = """
    SELECT attname, format_type(atttypid, atttypmod), nullif(part.collation_id, 0)::regcollation::text,
        ARRAY(SELECT format('OPERATOR(%%s.%%s)', oprnamespace::regnamespace, oprname)
              FROM pg_amop JOIN pg_operator o ON o.oid = amopopr
              WHERE amopfamily = opcfamily AND amoplefttype = opcintype AND amoprighttype = opcintype
              ORDER BY amopstrategy),
        attnum
    FROM pg_index JOIN pg_class ic ON ic.oid = indexrelid,
        unnest(indkey::int2[], indclass::oid[], indcollation::oid[])
            WITH ORDINALITY part (number, class_id, collation_id, place),
        pg_opclass c, pg_attribute
    WHERE indrelid = %s::oid AND ic.relname = %s AND c.oid = class_id AND attrelid = indrelid AND attnum = number
    ORDER BY place
"""
_LESS, _EQUAL, _AT_LEAST, _GREATER = 0, 2, 3, 4
_PLAIN_GREATER = "OPERATOR(pg_catalog.>)"


class _Part(NamedTuple):
    name: str
    type: str
    collation: str | None
    operators: list[str]
    number: int

    @property
    def column(self) -> str:
        return sql.Identifier(self.name).as_string() + (f" COLLATE {self.collation}" if self.collation else "")

    def literal(self, text: str) -> str:
        return f"{sql.Literal(text).as_string()}::{self.type}"

    def compared(self, strategy: int, other: str) -> str:
        return f"{self.column} {self.operators[strategy]} {other}"


class KeyOrder:
    def __init__(self, connection: Connection, table: Table, key: Sequence[str]) -> None:
        self._connection = connection
        indexes = [index for index in table.indexes if index.immediate and set(index.columns) <= set(key)]
        if not indexes:
            raise Busy  # it is being replaced, or the catalog watch is about to say that it is gone
        self._parts = [_Part(*row) for row in connection.rows(_PARTS, table.oid, indexes[0].name)]
        self.columns = [part.name for part in self._parts]
        self.by = sql.SQL(", ".join(f"{part.column} USING {part.operators[_LESS]}" for part in self._parts))
        self._name = "; ".join(f"{part.number} {part.collation} {part.operators[_LESS]}" for part in self._parts)

    def cursor(self, values: Sequence[str]) -> Cursor:
        return Cursor(self._name, tuple(values))

    def beyond(self, cursor: Cursor | None) -> list[sql.Composable]:
        """No condition at the start, or if the cursor is from another order: the read then begins again."""
        return [sql.SQL(self._greater(cursor))] if cursor and cursor.order == self._name else []

    def up_to(self, cursor: Cursor | None) -> list[sql.Composable]:
        if not cursor:
            return []
        first = self._parts[0]
        at_most = f"{first.literal(cursor.values[0])} {first.operators[_AT_LEAST]} {first.column}"  # for the index
        return [sql.SQL(f"{at_most} AND NOT {self._greater(cursor)}")]

    def key_after(self, source: sql.Composable, condition: sql.Composable, rows: int) -> Cursor | None:
        texts = sql.SQL(", ").join(sql.SQL("concat({})").format(sql.Identifier(name)) for name in self.columns)
        query = sql.SQL("SELECT {} FROM (SELECT {} FROM {} WHERE {} ORDER BY {} OFFSET {} LIMIT 1) last")
        names = sql.SQL(", ").join(map(sql.Identifier, self.columns))
        found = self._connection.rows(query.format(texts, names, source, condition, self.by, rows))
        return self.cursor(found[0]) if found else None

    def among(self, key: Sequence[str], keys: Sequence[Sequence[str]]) -> sql.Composable:
        places = [key.index(part.name) for part in self._parts]
        rows = (
            ", ".join(part.literal(each[at]) for part, at in zip(self._parts, places, strict=True)) for each in keys
        )
        names = [f'"wanted key {at}"' for at in places]
        equal = " AND ".join(part.compared(_EQUAL, name) for part, name in zip(self._parts, names, strict=True))
        return sql.SQL(f"EXISTS (SELECT FROM (VALUES ({'), ('.join(rows)})) wanted ({', '.join(names)}) WHERE {equal})")

    def _greater(self, cursor: Cursor) -> str:
        pairs = [(part, part.literal(text)) for part, text in zip(self._parts, cursor.values, strict=True)]
        if all(part.operators[_GREATER] == _PLAIN_GREATER for part in self._parts):
            columns, literals = ", ".join(part.column for part, _ in pairs), ", ".join(literal for _, literal in pairs)
            return f"(({columns}) > ({literals}))"
        *leading, (part, literal) = pairs
        condition = f"({part.compared(_GREATER, literal)})"
        for part, literal in reversed(leading):
            condition = f"({part.compared(_AT_LEAST, literal)} AND ({part.compared(_GREATER, literal)} OR {condition}))"
        return condition
