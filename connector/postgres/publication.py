"""The publication: kept equal to the captured tables, or only checked where someone else owns it.

It is altered, and never dropped and made again, since a slot cannot decode a time without it.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from psycopg import sql

from connector.config import Settings
from connector.errors import BadCondition, Fatal, Transient
from connector.model import Member, Table, sql_name
from connector.postgres.conditions import check_condition
from connector.postgres.connect import LOCKED_OR_RENAMED, Connection, classified, sqlstate_of

log = logging.getLogger(__name__)

# The stream waits meanwhile. Autovacuum gives way only to someone who has waited for a second.
LOCK_TIMEOUT, PATIENT_LOCK_TIMEOUT = "200ms", "1500ms"
_MARK = "Managed by the Walferry connector "
_PUBLISH = "publish = 'insert, update, delete, truncate'"
_VIA_ROOT = "publish_via_partition_root = true"
_GENERATED = "publish_generated_columns = stored"
_ANOTHER = "choose another `postgres.publication`, or set `postgres.manage_publication: false`."

# Rows as JSON, since later versions have more columns.
_READ = """
    SELECT to_jsonb(p), p.xmin::text, obj_description(p.oid, 'pg_publication'),
        (SELECT json_agg(json_build_array(prrelid::int8, prrelid::regclass::text, r.oid,
                                          to_jsonb(r) ->> 'prqual' IS NOT NULL, to_jsonb(r) ->> 'prattrs' IS NULL))
         FROM pg_publication_rel r WHERE prpubid = p.oid)
    FROM pg_publication p WHERE pubname = %s
"""
_BY_SCHEMA = """
    SELECT c.oid, n.oid FROM pg_publication_namespace n LEFT JOIN pg_class c ON relnamespace = pnnspid
    WHERE pnpubid = %s::oid
"""
_FILTER_COLUMNS = """
    SELECT attname FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid
    JOIN pg_depend ON classid = 'pg_publication_rel'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass
    JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
    WHERE pubname = %s AND prrelid = %s::oid
"""


_MAY_MANAGE = """
    SELECT coalesce((SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = %s),
                    has_database_privilege(current_database(), 'CREATE'))
"""


class _Found(NamedTuple):
    row: dict[str, Any]
    version: str
    comment: str | None
    members: dict[int, Member]
    names: dict[int, str]  # of the tables that are listed one by one
    by_schema: bool

    @property
    def all_operations(self) -> bool:
        return all(self.row[f"pub{operation}"] for operation in ("insert", "update", "delete", "truncate"))

    @property
    def generated(self) -> bool:
        return bool(self.row.get("pubgencols", "s") == "s")

    def member(self, oid: int) -> Member | None:
        return Member(self.version, False, True) if self.row["puballtables"] else self.members.get(oid)


class Publication:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection = connection
        self._name = settings.publication
        self._managed = settings.postgres.manage_publication
        self._mark = f"{_MARK}{settings.name}, with topics under {settings.topic_prefix}"
        self._found: _Found | None = None
        self._foreign = False

    def read(self) -> bool:
        """Reads it anew, for the methods below. False if there is none."""
        self._found = None
        for row, version, comment, listed in self._connection.rows(_READ, self._name):
            members = {oid: Member(f"{version}/{place}", *flags) for oid, _, place, *flags in listed or ()}
            by_schema = self._connection.rows(_BY_SCHEMA, row["oid"]) if self._connection.version >= 15 else []
            members |= {oid: Member(f"{version}/{place}", False, True) for oid, place in by_schema}
            names = {oid: name for oid, name, *_ in listed or ()}
            self._found = _Found(row, version, comment, members, names, bool(by_schema))
        return self._found is not None

    def member(self, oid: int) -> Member | None:
        return self._found.member(oid) if self._found else None

    def check(self, *, first_start: bool) -> None:
        found, name = self._found, self._name
        if not self._managed and not found:
            create = f"CREATE PUBLICATION {sql_name(name)} FOR TABLE ... WITH ({self._options()});"
            raise Fatal(f"There is no publication {name}.", f"have it made: {create} `walferry check` prints it whole.")
        if self._managed and first_start and not self._connection.value(_MAY_MANAGE, name):
            raise Fatal(
                f"This role may not {'alter' if found else 'create'} the publication {name}.",
                f"{'make it the owner' if found else 'GRANT CREATE ON DATABASE to it'}, or set "
                "`postgres.manage_publication: false` and have an administrator make the publication.",
            )
        if not found:
            return
        if not self._managed and not found.all_operations:
            raise self._lacks(f"The publication {name} leaves out some kinds of change.", _PUBLISH)
        if self._managed and (found.row["puballtables"] or found.by_schema):
            raise Fatal(f"The publication {name} covers whole schemas, and Walferry lists tables one by one.", _ANOTHER)
        if self._managed:
            self.check_not_anothers()
        self._foreign = self._managed and first_start and found.comment != self._mark
        if self._foreign and not (
            found.all_operations and all(m.all_columns and not m.filtered for m in found.members.values())
        ):
            raise Fatal(f"The publication {name} was not made by this connector, and has limits of its own.", _ANOTHER)

    def check_not_anothers(self) -> None:
        comment = (self._found.comment if self._found else None) or ""
        if comment.startswith(_MARK) and comment != self._mark:
            raise Fatal(
                f"The publication {self._name} belongs to the connector {comment.removeprefix(_MARK)}.",
                f"check `name` and `kafka.topic_prefix`. Or {_ANOTHER}",
            )

    def check_table(self, table: Table, where: str | None) -> None:
        if where and self._connection.version < 15:
            raise Fatal(f"The `where` of {table.name} needs PostgreSQL 15 or later.", "remove it.")
        if self._managed and not (table.may_publish or self.member(table.oid)):
            raise Fatal(
                f"This role does not own {table.name}, so it cannot publish it.",
                "make it a member of the table's owner, or set `postgres.manage_publication: false`.",
            )
        if self._managed or not (found := self._found):
            return
        alter, member = f"ALTER PUBLICATION {sql_name(self._name)}", found.member(table.oid)
        if not member:
            raise Fatal(f"{table.name} is not in the publication {self._name}.", f"{alter} ADD TABLE {table.name};")
        if not member.all_columns:
            raise Fatal(
                f"The publication {self._name} has a column list for {table.name}.",
                f"{alter} DROP TABLE {table.name}; {alter} ADD TABLE {table.name}; and use `exclude` for the columns.",
            )
        if table.listed.kind == "p" and not found.row["pubviaroot"]:
            raise self._lacks(f"Changes of {table.name} would come under the names of its partitions.", _VIA_ROOT)
        if not found.generated and any(attribute.generated == "s" for attribute in table.attributes):
            raise self._lacks(f"Changes of {table.name} would lack its generated columns.", _GENERATED)

    def try_where(self, table: Table, where: str) -> None:
        """What publishing would find, without changing anything. Needs an open transaction."""
        target = sql.Identifier(*table.name)
        identity = sql.SQL(", ").join(map(sql.Identifier, table.identity_columns))
        identity_only = sql.SQL("(SELECT {} FROM {}) {}").format(identity, target, sql.Identifier(table.name.table))
        for source in (target, identity_only):
            try:
                with classified(), self._connection.transaction():
                    check_condition(self._connection, source, where)
            except BadCondition as error:
                raise _wrong_where(table, error) if source is target else _outside_identity(table, "a column") from None

    def as_sql(self, tables: Sequence[tuple[Table, str | None]]) -> str:
        listed = ",\n    ".join(
            f"ONLY {table.name}" + (f" WHERE ({where})" if where else "") for table, where in tables
        )
        return f"CREATE PUBLICATION {sql_name(self._name)} FOR TABLE\n    {listed}\n    WITH ({self._options()});"

    @property
    def goes_via_root(self) -> bool:
        return bool(self._found and self._found.row["pubviaroot"])

    @property
    def is_ours(self) -> bool:
        return bool(self._managed and self._found and self._found.comment == self._mark)

    def drop(self) -> None:
        self._connection.rows(sql.SQL("DROP PUBLICATION IF EXISTS {}").format(sql.Identifier(self._name)))

    def set_tables(
        self, tables: Mapping[int, tuple[Table, str | None]], unchanged: set[int], *, patient: bool
    ) -> set[int]:
        """`tables` come with their row filters. Those in `unchanged` are already published as they should be.

        Returns the tables that were left as they are, because of someone's lock.
        """
        found, name = self._found, sql.Identifier(self._name)
        right = bool(found and found.all_operations and found.generated and found.row["pubviaroot"])
        listed = found.names if found else {}
        ours = bool(found and found.comment == self._mark)
        if not self._managed or (right and ours and listed.keys() == unchanged == tables.keys()):
            return set()
        if self._foreign and (strangers := listed.keys() - tables.keys()):
            raise Fatal(
                f"The publication {self._name} was not made by this connector, and also serves "
                f"{listed[min(strangers)]}.",
                _ANOTHER,
            )
        if self._foreign:
            log.warning("Taking over the publication %s. From now on it follows `tables`", self._name)
        run = self._connection.rows
        with classified(), self._connection.transaction():
            run("SET LOCAL lock_timeout = %s", PATIENT_LOCK_TIMEOUT if patient else LOCK_TIMEOUT)
            if not right:
                command = "ALTER PUBLICATION {} SET ({})" if found else "CREATE PUBLICATION {} WITH ({})"
                run(sql.SQL(command).format(name, sql.SQL(self._options())))
            run(sql.SQL("COMMENT ON PUBLICATION {} IS {}").format(name, self._mark))
            locked = {
                oid
                for oid in sorted((listed.keys() | tables.keys()) - unchanged)
                if not self._replace(listed.get(oid), tables.get(oid))
            }
            if not self.read() or (self._found and self._found.names.keys() - locked != tables.keys() - locked):
                raise Transient("A table was renamed while it was being published")
        return locked

    def _replace(self, listed_as: str | None, wanted: tuple[Table, str | None] | None) -> bool:
        try:
            with self._connection.transaction():
                # Without ONLY, tables that inherit from this one would be meant too.
                if listed_as:
                    drop = sql.SQL("ALTER PUBLICATION {} DROP TABLE ONLY {}")
                    self._connection.rows(drop.format(sql.Identifier(self._name), sql.SQL(listed_as)))
                if wanted:
                    self._add(*wanted)
        except (Transient, Fatal) as error:
            if sqlstate_of(error) in LOCKED_OR_RENAMED:
                return False
            raise
        return True

    def _add(self, table: Table, where: str | None) -> None:
        target = sql.Identifier(*table.name)
        command = sql.SQL("ALTER PUBLICATION {} ADD TABLE ONLY {}").format(sql.Identifier(self._name), target)
        if not where:
            self._connection.rows(command)
            return
        try:
            check_condition(self._connection, target, where)
        except BadCondition as error:
            raise _wrong_where(table, error) from None
        self._connection.rows(command + sql.SQL(f" WHERE ({where}\n)"))
        for (column,) in self._connection.rows(_FILTER_COLUMNS, self._name, table.oid):
            if column not in table.identity_columns:
                raise _outside_identity(table, f'"{column}"')

    def _options(self) -> str:
        return ", ".join([_PUBLISH, _VIA_ROOT, *([_GENERATED] if self._connection.version >= 18 else [])])

    def _lacks(self, problem: str, option: str) -> Fatal:
        return Fatal(problem, f"ALTER PUBLICATION {sql_name(self._name)} SET ({option});")


def _wrong_where(table: Table, error: BadCondition) -> Fatal:
    return Fatal(f"The `where` of {table.name} is wrong: {error.problem}", error.fix)


def _outside_identity(table: Table, column: str) -> Fatal:
    return Fatal(
        f"The `where` of {table.name} uses {column}, which is outside the replica identity. Publishing that would "
        "make the application's updates and deletes fail.",
        f"use only the identity's columns, or ALTER TABLE {table.name} REPLICA IDENTITY FULL;",
    )
