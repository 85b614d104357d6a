"""Keeps the publication equal to the captured tables, or only checks it if someone else owns it.

It is altered, and never dropped and created again, since a slot cannot decode changes made while it did not exist.

Tables are added in batches that wait for no lock. Where that fails, and for any other change, each table gets a
transaction of its own. So we hold no lock while we wait for one, and cannot deadlock with the application.
"""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from psycopg import sql

from connector.config import Settings
from connector.errors import BadCondition, Fatal, TableBusy, Transient
from connector.model.names import sql_name
from connector.model.publication import PublicationMember, Unpublished, check_filter, outside_identity
from connector.model.tables import Table
from connector.postgres.connect import LOCKED_OR_RENAMED, Connection, classified, sqlstate_of
from connector.postgres.row_filter import check_condition
from connector.postgres.sessions import lock_owner

log = logging.getLogger(__name__)

LOCK_TIMEOUT_MS = 200  # short, because the stream is not read while we wait
LONG_LOCK_TIMEOUT_MS = 1500  # autovacuum is cancelled only for a session that has waited for a second
BATCH_TABLES = 50  # below the default of max_locks_per_transaction
LOCK_WAITS_MAX = 5  # once so many tables were found locked, the others are tried without waiting
_NO_LONGER_LISTED = "42704"
_LISTED_ALREADY = "42710"
_MARK = "Managed by the Walferry connector "
_PUBLISH = "publish = 'insert, update, delete, truncate'"
_VIA_ROOT = "publish_via_partition_root = true"
_GENERATED = "publish_generated_columns = stored"
_ANOTHER = "choose another `postgres.publication`, or set `postgres.manage_publication: false`."

_FILTER_COLUMNS = """
    SELECT attname FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
    WHERE classid = 'pg_publication_rel'::regclass AND objid = r.oid AND refclassid = 'pg_class'::regclass
"""
# The catalog's rows are read as JSON, since later versions of PostgreSQL have more columns.
_READ = f"""
    SELECT to_jsonb(p), p.xmin::text, obj_description(p.oid, 'pg_publication'),
        (SELECT json_agg(json_build_array(prrelid::int8, prrelid::regclass::text, r.oid,
                                          to_jsonb(r) ->> 'prqual' IS NOT NULL, to_jsonb(r) ->> 'prattrs' IS NULL,
                                          ARRAY({_FILTER_COLUMNS})))
         FROM pg_publication_rel r WHERE prpubid = p.oid AND (%s::oid[] IS NULL OR prrelid = ANY (%s::oid[])))
    FROM pg_publication p WHERE pubname = %s
"""
_BY_SCHEMA = """
    SELECT c.oid, n.oid FROM pg_publication_namespace n LEFT JOIN pg_class c ON relnamespace = pnnspid
    WHERE pnpubid = %s::oid
"""
_COLUMNS_OF_FILTER = f"""
    SELECT ARRAY({_FILTER_COLUMNS}) FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid
    WHERE pubname = %s AND prrelid = %s::oid
"""
_LISTED_COUNT = """
    SELECT count(*) FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
    WHERE pubname = %s AND prrelid = ANY (%s::oid[])
"""
# The tables that PostgreSQL refuses updates and deletes on, in any partition, because they are in our publication.
_BLOCKING_WRITES = f"""
    WITH RECURSIVE part (root, oid, filter_columns) AS (
        SELECT prrelid, prrelid, ARRAY({_FILTER_COLUMNS})
        FROM pg_publication p JOIN pg_publication_rel r ON prpubid = p.oid
        WHERE pubname = %s AND obj_description(p.oid, 'pg_publication') = %s
        UNION ALL
        SELECT root, inhrelid, filter_columns FROM part JOIN pg_inherits ON inhparent = part.oid
        JOIN pg_class child ON child.oid = inhrelid AND child.relispartition
    )
    SELECT DISTINCT root, root::regclass::text FROM part JOIN pg_class c USING (oid)
    LEFT JOIN pg_index ON indrelid = c.oid AND indisvalid AND indimmediate
        AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
    WHERE relkind = 'r' AND CASE
        WHEN relreplident = 'f' THEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v')
        WHEN indexrelid IS NULL THEN true
        WHEN filter_columns <> '{{}}' THEN NOT filter_columns <@ ARRAY(
            SELECT attname FROM pg_attribute
            WHERE attrelid = c.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]))
        END
"""
_LOCK_HOLDER = """
    SELECT pid FROM pg_locks
    WHERE relation = %s::oid AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND granted AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'RowExclusiveLock')
    ORDER BY pid LIMIT 1
"""
_MAY_MANAGE = """
    SELECT coalesce((SELECT pg_has_role(pubowner, 'USAGE') FROM pg_publication WHERE pubname = %s),
                    has_database_privilege(current_database(), 'CREATE'))
"""


class _Found(NamedTuple):
    row: dict[str, Any]
    version: str
    comment: str | None
    members: dict[int, PublicationMember]
    names: dict[int, str]  # of the tables that are listed one by one
    by_schema: bool

    @property
    def all_operations(self) -> bool:
        return all(self.row[f"pub{operation}"] for operation in ("insert", "update", "delete", "truncate"))

    @property
    def generated(self) -> bool:
        return bool(self.row.get("pubgencols", "s") == "s")

    def member(self, oid: int) -> PublicationMember | None:
        return (
            PublicationMember(self.version, False, True, listed=False)
            if self.row["puballtables"]
            else self.members.get(oid)
        )


class Publication:
    def __init__(self, connection: Connection, settings: Settings) -> None:
        self._connection = connection
        self._name = settings.publication
        self._managed = settings.postgres.manage_publication
        self._mark = f"{_MARK}{settings.name}, with topics under {settings.topic_prefix}"
        self._found: _Found | None = None
        self._foreign = False

    def read(self) -> bool:
        """Reads the publication from the catalog, for the methods below. False if it does not exist."""
        return self._read(None)

    def take_reading(self, other: "Publication") -> None:
        """In place of `read`, after another connection has read it."""
        self._found = other._found

    def _read(self, among: list[int] | None) -> bool:
        """With `among`, only those tables' entries are read anew."""
        earlier, self._found = self._found, None
        for row, version, comment, listed in self._connection.rows(_READ, among, among, self._name):
            members = {
                oid: PublicationMember(
                    f"{version}/{place}", filtered, whole, filter_columns=frozenset(columns if whole else ())
                )
                for oid, _, place, filtered, whole, columns in listed or ()
            }
            by_schema = self._connection.rows(_BY_SCHEMA, row["oid"]) if self._connection.version >= 15 else []
            members |= {
                oid: PublicationMember(f"{version}/{place}", False, True, listed=False, by_schema=True)
                for oid, place in by_schema
            }
            names = {oid: name for oid, name, *_ in listed or ()}
            if earlier and among is not None:
                if earlier.version != version:
                    return self._read(None)
                members = {oid: each for oid, each in earlier.members.items() if oid not in among} | members
                names = {oid: name for oid, name in earlier.names.items() if oid not in among} | names
            self._found = _Found(row, version, comment, members, names, bool(by_schema))
        return self._found is not None

    def member(self, oid: int) -> PublicationMember | None:
        return self._found.member(oid) if self._found else None

    def check(self, *, first_start: bool) -> None:
        found = self._found
        name = self._name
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
        alter = f"ALTER PUBLICATION {sql_name(self._name)}"
        member = found.member(table.oid)
        if not member:
            raise Fatal(f"{table.name} is not in the publication {self._name}.", f"{alter} ADD TABLE {table.name};")
        if not member.all_columns:
            raise Fatal(
                f"The publication {self._name} has a column list for {table.name}.",
                f"{alter} DROP TABLE {table.name}; {alter} ADD TABLE {table.name}; and use `exclude` for the columns.",
            )
        if table.info.kind == "p" and not found.row["pubviaroot"]:
            raise self._lacks(f"Changes of {table.name} would come under the names of its partitions.", _VIA_ROOT)
        if not found.generated and any(attribute.generated == "s" for attribute in table.attributes):
            raise self._lacks(f"Changes of {table.name} would lack its generated columns.", _GENERATED)

    def try_where(self, table: Table, where: str) -> None:
        """Checks the row filter as publishing would, without changing anything. Needs an open transaction."""
        target = sql.Identifier(*table.name)
        identity = sql.SQL(", ").join(map(sql.Identifier, table.identity_columns))
        identity_only = sql.SQL("(SELECT {} FROM {}) {}").format(identity, target, sql.Identifier(table.name.table))
        for source in (target, identity_only):
            try:
                with classified(), self._connection.transaction(force_rollback=True):  # the rollback frees the lock
                    self._connection.rows("SET LOCAL lock_timeout = %s", LOCK_TIMEOUT_MS)
                    check_condition(self._connection, source, where)
            except Transient as error:
                if sqlstate_of(error) not in LOCKED_OR_RENAMED:
                    raise
            except BadCondition as error:
                if source is target:
                    raise _wrong_where(table, error) from None
                raise outside_identity(table, "a column") from None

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
        with self._transaction(LONG_LOCK_TIMEOUT_MS):
            self._ddl(sql.SQL("DROP PUBLICATION IF EXISTS {}").format(sql.Identifier(self._name)))

    def blocking_writes(self) -> dict[int, str]:
        """The tables whose updates and deletes fail because we publish them: their names, by their OIDs."""
        return dict(self._connection.rows(_BLOCKING_WRITES, self._name, self._mark))

    def withdraw(self, oid: int, name: str) -> str | None:
        """Drops a table from the publication. If a lock prevents that, returns who holds it."""
        try:
            self._replace(oid, name, None, LOCK_TIMEOUT_MS)
        except TableBusy:
            return self._lock_holder(oid)
        return None

    def set_tables(
        self,
        tables: Mapping[int, tuple[Table, str | None]],
        unchanged: set[int],
        optional: Collection[int],
        *,
        long_wait: bool,
    ) -> Unpublished:
        """`tables` come with their row filters. Those in `unchanged` are already published as they should be.

        A table that PostgreSQL refuses to publish is Fatal, unless it is `optional`.
        """
        found = self._found
        options_ok = bool(found and found.all_operations and found.generated and found.row["pubviaroot"])
        listed = found.names if found else {}
        ours = bool(found and found.comment == self._mark)
        if not self._managed or (options_ok and ours and listed.keys() == unchanged == tables.keys()):
            return Unpublished({}, {})
        if self._foreign and (uncaptured := listed.keys() - tables.keys()):
            raise Fatal(
                f"The publication {self._name} was not made by this connector, and also serves "
                f"{listed[min(uncaptured)]}.",
                _ANOTHER,
            )
        if self._foreign:
            log.warning("Taking over the publication %s. From now on it follows `tables`", self._name)
        if not (options_ok and ours):
            self._set_options(exists=bool(found), options_ok=options_ok)
        self._foreign = False
        try:
            unpublished = self._replace_all(listed, tables, unchanged, optional, long_wait=long_wait)
        except Fatal:
            if not found:  # so that a start which is refused leaves nothing behind
                self.drop()
            raise
        changed = list((listed.keys() | tables.keys()) - unchanged)
        if not self._read(changed if found and len(changed) <= BATCH_TABLES else None):
            raise Transient("The publication was dropped while it was being altered")
        return unpublished

    def _set_options(self, *, exists: bool, options_ok: bool) -> None:
        name = sql.Identifier(self._name)
        with self._transaction(LONG_LOCK_TIMEOUT_MS):
            if not options_ok:
                command = "ALTER PUBLICATION {} SET ({})" if exists else "CREATE PUBLICATION {} WITH ({})"
                self._ddl(sql.SQL(command).format(name, sql.SQL(self._options())))
            self._ddl(sql.SQL("COMMENT ON PUBLICATION {} IS {}").format(name, self._mark))

    def _replace_all(
        self,
        listed: Mapping[int, str],
        tables: Mapping[int, tuple[Table, str | None]],
        unchanged: set[int],
        optional: Collection[int],
        *,
        long_wait: bool,
    ) -> Unpublished:
        unpublished = Unpublished({}, {})
        plain = [table for oid, (table, where) in tables.items() if not (where or oid in listed or oid in unchanged)]
        added = {
            table.oid
            for at in range(0, len(plain) if len(plain) > 1 else 0, BATCH_TABLES)
            for table in self._add_together(plain[at : at + BATCH_TABLES])
        }
        for oid in sorted((listed.keys() | tables.keys()) - unchanged - added, key=lambda oid: (oid in tables, oid)):
            timeout_ms = LONG_LOCK_TIMEOUT_MS if long_wait else LOCK_TIMEOUT_MS
            try:
                self._replace(
                    oid, listed.get(oid), tables.get(oid), timeout_ms if len(unpublished.locked) < LOCK_WAITS_MAX else 1
                )
            except TableBusy:
                unpublished.locked[oid] = self._lock_holder(oid)
            except Fatal as refusal:
                if oid not in optional:
                    raise
                unpublished.refused[oid] = refusal
        return unpublished

    def _add_together(self, tables: Sequence[Table]) -> Sequence[Table]:
        """Returns all of them, or none if any is locked, renamed or refused."""
        names = sql.SQL(", ").join(sql.SQL("ONLY {}").format(sql.Identifier(*table.name)) for table in tables)
        try:
            with self._transaction(1):
                # Even a timeout of 1 ms would wait for one table while it holds the others.
                self._connection.rows(sql.SQL("LOCK TABLE {} IN SHARE UPDATE EXCLUSIVE MODE NOWAIT").format(names))
                self._ddl(sql.SQL("ALTER PUBLICATION {} ADD TABLE {}").format(sql.Identifier(self._name), names))
                if self._connection.value(_LISTED_COUNT, self._name, [table.oid for table in tables]) != len(tables):
                    raise TableBusy
        except (Transient, Fatal, TableBusy) as error:
            if isinstance(error, Transient) and not sqlstate_of(error):
                raise
            return ()
        return tables

    def _replace(
        self, oid: int, listed_as: str | None, wanted: tuple[Table, str | None] | None, timeout_ms: int
    ) -> None:
        """Drops `listed_as` and adds `wanted`. Raises TableBusy if the table is locked, or changed since we read it."""
        table, where = wanted or (None, None)
        publication = sql.Identifier(self._name)
        try:
            if table and where:
                with self._transaction(timeout_ms):
                    self._check_where(table, where)
            with self._transaction(timeout_ms):
                # Without ONLY, tables that inherit from this one would be included too.
                if listed_as:
                    self._ddl(
                        sql.SQL("ALTER PUBLICATION {} DROP TABLE ONLY {}").format(publication, sql.SQL(listed_as))
                    )
                if table:
                    add = sql.SQL("ALTER PUBLICATION {} ADD TABLE ONLY {}").format(
                        publication, sql.Identifier(*table.name)
                    )
                    self._ddl(add + sql.SQL(f" WHERE ({where}\n)") if where else add)
                published = self._connection.rows(_COLUMNS_OF_FILTER, self._name, oid)
                if bool(published) != bool(table):
                    raise TableBusy  # another table has taken its name
                if table:
                    check_filter(table, published[0][0])
        except (Transient, Fatal) as error:
            if sqlstate_of(error) in (*LOCKED_OR_RENAMED, _NO_LONGER_LISTED, _LISTED_ALREADY):
                raise TableBusy from None
            raise

    def _check_where(self, table: Table, where: str) -> None:
        try:
            check_condition(self._connection, sql.Identifier(*table.name), where)
        except BadCondition as error:
            if error.problem.startswith("relation "):  # it was renamed or dropped just now
                raise TableBusy from None
            raise _wrong_where(table, error) from None

    @contextmanager
    def _transaction(self, lock_timeout_ms: int) -> Iterator[None]:
        with classified(), self._connection.transaction():
            self._connection.rows("SET LOCAL lock_timeout = %s", lock_timeout_ms)
            yield

    def _ddl(self, statement: sql.Composable) -> None:
        """Runs DDL with the session's original search_path and with row security, as event triggers may expect.

        So the names in `statement` must be qualified.
        """
        self._connection.rows(
            sql.SQL(
                "SELECT set_config('search_path', {}, true), set_config('row_security', 'on', true); {};"
                " SET LOCAL search_path = pg_catalog"
            ).format(self._connection.own_search_path, statement)
        )

    def _lock_holder(self, oid: int) -> str:
        return next((lock_owner(pid) for (pid,) in self._connection.rows(_LOCK_HOLDER, oid)), "another session")

    def _options(self) -> str:
        options = [_PUBLISH, _VIA_ROOT]
        if self._connection.version >= 18:
            options.append(_GENERATED)
        return ", ".join(options)

    def _lacks(self, problem: str, option: str) -> Fatal:
        return Fatal(problem, f"ALTER PUBLICATION {sql_name(self._name)} SET ({option});")


def _wrong_where(table: Table, error: BadCondition) -> Fatal:
    return Fatal(f"The `where` of {table.name} is wrong: {error.problem}", error.fix)
