"""Keeps the publication equal to the captured tables. It is altered, and never dropped and made again."""

from collections.abc import Mapping
from typing import NamedTuple

from psycopg import sql

from connector.errors import Fatal, Transient
from connector.model import TableName
from connector.postgres.connect import Connection, classified

LOCK_TIMEOUT = "5s"
_MARK = "Managed by the Walferry connector "

# Rows as JSON, since later versions have more columns.
_READ = """
    SELECT to_jsonb(p), obj_description(p.oid, 'pg_publication'),
        (SELECT json_agg(json_build_array(prrelid::int8, prrelid::regclass::text,
                                          jsonb_strip_nulls(to_jsonb(r)) ?| '{prqual,prattrs}'))
         FROM pg_publication_rel r WHERE prpubid = p.oid)
    FROM pg_publication p WHERE pubname = %s
"""
_HAS_SCHEMAS = """
    SELECT EXISTS (SELECT FROM pg_publication_namespace JOIN pg_publication p ON p.oid = pnpubid WHERE pubname = %s)
"""
_FLAGS = ("pubinsert", "pubupdate", "pubdelete", "pubtruncate", "pubviaroot")


class _Found(NamedTuple):
    options_right: bool
    ours: bool
    members: dict[int, str]
    whole: set[int]  # members with no row filter and no column list


class Publication:
    def __init__(self, connection: Connection, name: str, connector: str) -> None:
        self._connection = connection
        self._name = name
        self._mark = _MARK + connector

    def tables(self) -> set[int] | None:
        """The tables whose changes are all published. None if there is no publication."""
        found = self._read()
        return None if found is None else found.whole if found.options_right else set()

    def set_tables(self, tables: Mapping[int, TableName]) -> None:
        found = self._read()
        if found and found.options_right and found.members.keys() == found.whole == tables.keys():
            return
        name = sql.Identifier(self._name)
        options = "publish = 'insert, update, delete, truncate', publish_via_partition_root = true"
        if self._connection.version >= 18:
            options += ", publish_generated_columns = stored"
        members, kept = (found.members, found.whole & tables.keys()) if found else ({}, set())
        unwanted = [members[oid] for oid in members.keys() - kept]
        if found and unwanted and not found.ours:
            raise Fatal(
                f"The publication {self._name} was not made by this connector, and also serves {unwanted[0]}.",
                "choose another `postgres.publication`.",
            )
        create = "ALTER PUBLICATION {} SET ({})" if found else "CREATE PUBLICATION {} WITH ({})"
        statements = [
            sql.SQL("SET LOCAL lock_timeout = {}").format(LOCK_TIMEOUT),
            sql.SQL(create).format(name, sql.SQL(options)),
            sql.SQL("COMMENT ON PUBLICATION {} IS {}").format(name, self._mark),
        ]
        changes: dict[str, list[sql.Composable]] = {
            "DROP": [sql.SQL(quoted) for quoted in unwanted],
            "ADD": [sql.Identifier(*tables[oid]) for oid in sorted(tables.keys() - kept)],
        }
        for verb, names in changes.items():
            if names:
                # Without ONLY, tables that inherit from these would be published too.
                listed = sql.SQL(", ").join(sql.SQL("ONLY {}").format(table) for table in names)
                statements.append(sql.SQL("ALTER PUBLICATION {} {} TABLE {}").format(name, sql.SQL(verb), listed))
        with classified(), self._connection.transaction():
            for statement in statements:
                self._connection.rows(statement)
            if self.tables() != set(tables):
                raise Transient("A table was renamed while it was being published")

    def _read(self) -> _Found | None:
        for row, comment, members in self._connection.rows(_READ, self._name):
            if row["puballtables"] or (
                self._connection.version >= 15 and self._connection.value(_HAS_SCHEMAS, self._name)
            ):
                raise Fatal(
                    f"The publication {self._name} covers whole schemas, and Walferry lists its tables one by one.",
                    "choose another `postgres.publication`.",
                )
            if comment and comment.startswith(_MARK) and comment != self._mark:
                raise Fatal(
                    f"The publication {self._name} belongs to the connector {comment.removeprefix(_MARK)}.",
                    "choose another `postgres.publication`.",
                )
            return _Found(
                all(row[flag] for flag in _FLAGS) and row.get("pubgencols", "s") == "s",
                comment == self._mark,
                {oid: quoted for oid, quoted, _ in members or ()},
                {oid for oid, _, narrowed in members or () if not narrowed},
            )
        return None
