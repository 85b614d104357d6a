"""Reads the current definitions of tables and types from the catalog."""

import sys
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from connector.model.names import TableName
from connector.model.partition_keys import with_partitions_key
from connector.model.tables import (
    Attribute,
    CatalogVersions,
    ColumnType,
    RelationInfo,
    ReplicaIdentity,
    Table,
    UniqueIndex,
)
from connector.model.wal import xid_precedes
from connector.pgoutput import Type
from connector.postgres.connect import Connection
from connector.postgres.extension_tables import row_keepers
from connector.postgres.sessions import xid_status
from connector.postgres.type_parts import FIRST_USER_OID, with_type_parts

TABLES_AT_ONCE = 500
READS_BEFORE_PREPARING = 3
XMIN_KEPT_S = 10.0

_LISTED = """
    c.oid, n.nspname, c.relname, c.relkind, c.relpersistence = 'p',
    CASE WHEN c.relispartition
         THEN ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid) END,
    CASE WHEN NOT c.relispartition
         THEN ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno) END
"""

_LISTING = f"""
    SELECT {_LISTED} FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND c.relpersistence <> 't'
      AND n.nspname NOT IN ('pg_catalog', 'information_schema') AND n.nspname !~ '^_timescaledb_'
    ORDER BY 2, 3
"""

# A partition can compute a column in its own way. pg_partition_tree would find them too, but it takes locks.
_SOURCES = r"""
    WITH RECURSIVE tree (oid) AS (SELECT c.oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
                                  WHERE c.relkind = 'p')
    SELECT json_agg(DISTINCT source.attname) FROM tree
    JOIN pg_attribute made ON made.attrelid = tree.oid AND made.attname = a.attname AND made.attgenerated <> ''
    JOIN pg_attrdef ON adrelid = tree.oid AND adnum = made.attnum
    CROSS JOIN regexp_matches(adbin::text, ':varattno (\d+)', 'g') used
    JOIN pg_attribute source ON source.attrelid = tree.oid AND source.attnum = used[1]::int2
"""

# Before PostgreSQL 16, a partition can compute a column that is plain in its root.
_GENERATED_NAMES = """
    SELECT made.attname FROM pg_attrdef JOIN pg_attribute made ON made.attrelid = adrelid AND made.attnum = adnum
    WHERE made.attgenerated <> '' AND current_setting('server_version_num')::int < 160000
"""

# One statement, so that it sees one state of a table and its partitions. It takes no lock on any table.
_TABLES = f"""
    WITH RECURSIVE wanted (oid) AS (
        SELECT unnest(%s::oid[])
        UNION
        SELECT inhrelid FROM wanted JOIN pg_inherits ON inhparent = wanted.oid
        JOIN pg_class child ON child.oid = inhrelid AND child.relispartition WHERE %s
    )
    SELECT {_LISTED}, c.relfilenode,
        coalesce((SELECT string_agg(xmin::text, ' ' ORDER BY inhrelid) FROM pg_inherits
                  WHERE c.relispartition AND inhrelid = ANY (ARRAY(SELECT pg_partition_ancestors(c.oid)))), ''),
        -- Attaching updates the columns' rows, and leaves those of the system columns alone.
        (SELECT count(DISTINCT xmin::text || ' ' || cmin::text) = 1 FROM pg_attribute WHERE attrelid = c.oid),
        pg_has_role(c.relowner, 'USAGE') AND has_schema_privilege(n.oid, 'USAGE'),
        coalesce(has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'), false),
        c.relrowsecurity AND NOT (SELECT rolsuper OR rolbypassrls FROM pg_roles WHERE rolname = current_user)
            AND (c.relforcerowsecurity OR NOT pg_has_role(c.relowner, 'USAGE')),
        c.relreplident,
        (SELECT json_agg(json_build_array(attnum, attname, atttypid::int8, atttypmod, attnotnull, attgenerated,
                    a.xmin::text, atthasmissing,
                    (SELECT json_agg(json_build_array(e.oid::int8, enumlabel) ORDER BY enumsortorder) FROM pg_enum e
                     WHERE atttypid >= {FIRST_USER_OID} AND enumtypid IN (atttypid, typelem, typbasetype)),
                    (SELECT pg_get_expr(adbin, 0) FROM pg_attrdef
                     WHERE atthasdef AND attgenerated = '' AND adrelid = attrelid AND adnum = attnum),
                    CASE WHEN attgenerated <> '' OR c.relkind = 'p' AND attname IN ({_GENERATED_NAMES})
                         THEN ({_SOURCES}) END)
                ORDER BY attnum)
         FROM pg_attribute a JOIN pg_type t ON t.oid = atttypid
         WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
        (SELECT json_agg(json_build_array(ic.relname, (indkey::int2[])[0:indnkeyatts - 1], indisprimary,
                    indimmediate, indisreplident,
                    coalesce((SELECT min(oid) FROM pg_constraint
                              WHERE conrelid = c.oid AND conindid = indexrelid AND contype <> 'f'), indexrelid)::int8)
                ORDER BY indexrelid)
         FROM pg_index JOIN pg_class ic ON ic.oid = indexrelid
         WHERE indrelid = c.oid AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL),
        (SELECT json_agg(json_build_array(attnum, xmin::text)) FROM pg_attribute
         WHERE attrelid = c.oid AND attisdropped),
        (SELECT partattrs::int2[] FROM pg_partitioned_table WHERE partrelid = c.oid),
        pg_get_userbyid(c.relowner),
        (SELECT min(xmin::text) FROM pg_depend
         WHERE classid = 'pg_class'::regclass AND objid = c.oid AND refclassid = 'pg_namespace'::regclass),
        (SELECT catalog_xmin::text::int8 FROM pg_replication_slots
         WHERE database = current_database() AND catalog_xmin IS NOT NULL ORDER BY age(catalog_xmin) DESC LIMIT 1)
    FROM wanted JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = c.relnamespace
    ORDER BY 2, 3
"""

_ONE_TABLE = _TABLES % ("ARRAY[$1]", "false")

# Any change to a catalog row gives it another xmin. Statistics are updated in place, which keeps the xmin.
_DIGEST = """
    SELECT count(*), sum(hashtextextended(id::text || ' ' || version::text, 0)) FROM (
        SELECT oid, xmin FROM pg_class WHERE relkind IN ('r', 'p', 'f') AND relpersistence <> 't'
        UNION ALL SELECT oid, xmin FROM pg_namespace WHERE nspname !~ '^pg_'
        UNION ALL SELECT inhrelid, xmin FROM pg_inherits
        UNION ALL SELECT oid, xmin FROM pg_enum
        UNION ALL SELECT oid, xmin FROM pg_publication
        UNION ALL SELECT oid, xmin FROM pg_publication_rel
        UNION ALL SELECT roleid, xmin FROM pg_auth_members
        UNION ALL SELECT oid, rolbypassrls::int::text::xid FROM pg_roles WHERE rolname = current_user
        UNION ALL SELECT attrelid, xmin FROM pg_attribute WHERE attrelid = ANY (%s::oid[]) AND attnum > 0
        UNION ALL SELECT indexrelid, i.xmin FROM pg_index i JOIN pg_class c ON c.oid = indrelid
                  WHERE indisunique AND relkind IN ('r', 'p') AND relpersistence <> 't'
        {}
    ) AS each_row (id, version)
"""

# The same rows by table. What belongs to no single one of these tables has the root 0.
_VERSIONS = """
    WITH RECURSIVE part (root, oid) AS (
        SELECT oid, oid FROM unnest(%s::oid[]) oid
        UNION ALL
        SELECT root, inhrelid FROM part JOIN pg_inherits ON inhparent = part.oid
        JOIN pg_class child ON child.oid = inhrelid AND child.relispartition
    )
    SELECT root, sum(hashtextextended(id::text || ' ' || version::text, 0)) FROM (
        SELECT root, c.oid, c.xmin FROM part JOIN pg_class c USING (oid)
        UNION ALL SELECT root, n.oid, n.xmin
                  FROM part JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
        UNION ALL SELECT root, inhparent, i.xmin FROM part JOIN pg_inherits i ON inhrelid = part.oid
        UNION ALL SELECT root, attrelid, a.xmin FROM part JOIN pg_attribute a ON attrelid = part.oid AND attnum > 0
        UNION ALL SELECT root, indexrelid, i.xmin FROM part JOIN pg_index i ON indrelid = part.oid AND indisunique
        UNION ALL SELECT coalesce(root, 0), r.oid, r.xmin FROM pg_publication_rel r LEFT JOIN part ON prrelid = part.oid
        UNION ALL SELECT 0, attrelid, xmin FROM pg_attribute WHERE attrelid = ANY (%s::oid[]) AND attnum > 0
        UNION ALL SELECT 0, oid, xmin FROM pg_enum
        UNION ALL SELECT 0, oid, xmin FROM pg_publication
        UNION ALL SELECT 0, roleid, xmin FROM pg_auth_members
        UNION ALL SELECT 0, oid, rolbypassrls::int::text::xid FROM pg_roles WHERE rolname = current_user
        {}
    ) AS each_row (root, id, version) GROUP BY root
"""

_IS_ALTERING = f"""
    SELECT CASE {xid_status("%s")}
        WHEN 'in progress' THEN
            EXISTS (SELECT FROM pg_locks WHERE relation = %s::oid AND mode = 'AccessExclusiveLock' AND granted
                     AND database = (SELECT oid FROM pg_database WHERE datname = current_database())) END,
        pg_snapshot_xmin(pg_current_snapshot())::text
"""

# Only a type that array_out prints is an array: int2vector and point have an element type too.
_TYPE = """
    SELECT format_type(t.oid, %s), typname, typdelim, typbasetype, typtypmod,
        CASE WHEN typoutput = 'array_out'::regproc THEN typelem END,
        typtype = 'e', CASE WHEN typnamespace = 'pg_catalog'::regnamespace THEN 'pg_catalog' ELSE (
            SELECT extname FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
            WHERE classid = 'pg_type'::regclass AND objid = t.oid AND deptype = 'e') END
    FROM pg_type t WHERE t.oid = %s
"""


class Catalog:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._types: dict[str, ColumnType] = {}
        self._single_reads = 0
        self._ended_below: tuple[int, float] | None = None  # the oldest running transaction, and when it was that

    def listing(self) -> list[RelationInfo]:
        return [_listed(row) for row in self._connection.rows(_LISTING)]

    def digest(self, oids: Collection[int]) -> object:
        """A cheap value that changes with any DDL that could affect these tables, or what a pattern matches."""
        schemas = "UNION ALL SELECT oid, xmin FROM pg_publication_namespace" if self._connection.version >= 15 else ""
        return self._connection.rows(_DIGEST.format(schemas), list(oids)), row_keepers(self._connection, oids)

    def versions(self, oids: Collection[int], composites: Collection[int]) -> CatalogVersions:
        """`composites` are the relations behind the composite types that these tables use."""
        has_schemas = self._connection.version >= 15
        query = _VERSIONS.format("UNION ALL SELECT 0, oid, xmin FROM pg_publication_namespace" if has_schemas else "")
        found = {root: int(version) for root, version in self._connection.rows(query, list(oids), list(composites))}
        shared = found.pop(0)
        found |= {oid: found[oid] + 1 for oid in row_keepers(self._connection, found)}
        return CatalogVersions(found, shared)

    def tables(self, oids: Collection[int], *, with_partitions: bool) -> dict[int, Table]:
        """The tables that still exist. `with_partitions` also reads their partitions and their `type_parts`."""
        found = {row[0]: self._table(row) for row in self._table_rows(list(oids), with_partitions=with_partitions)}
        below: dict[int, list[Table]] = {}
        for table in found.values():
            for ancestor in table.info.ancestors:
                below.setdefault(ancestor, []).append(table)
        tables = {oid: found[oid] for oid in oids if oid in found}
        if not with_partitions:
            keyed_by_partitions = [oid for oid, t in tables.items() if t.partition_key and not t.identity_columns]
            return tables | (self.tables(keyed_by_partitions, with_partitions=True) if keyed_by_partitions else {})
        tables = {oid: with_partitions_key(table, below.get(oid, ())) for oid, table in tables.items()}
        tables |= {
            oid: replace(tables[oid], row_keeper=its) for oid, its in row_keepers(self._connection, tables).items()
        }
        return with_type_parts(self._connection, tables)

    def writes(self) -> dict[int, int]:
        """The rows that each table has had inserted, updated or deleted since the statistics were reset."""
        return dict(self._connection.rows("SELECT relid, n_tup_ins + n_tup_upd + n_tup_del FROM pg_stat_user_tables"))

    def is_altered_invisibly(self, oid: int, xid: int) -> bool:
        """Whether this streamed transaction has DDL on the table that the catalog does not show yet."""
        now = time.monotonic()
        # In a backlog, one answer serves for all tables. An old one could be from before the ids wrapped around.
        if (ended := self._ended_below) and now - ended[1] < XMIN_KEPT_S and xid_precedes(xid, ended[0]):
            return False
        ((is_altering, xmin),) = self._connection.rows(_IS_ALTERING, xid, oid)
        self._ended_below = int(xmin), now
        return bool(is_altering)

    def _table_rows(self, oids: list[int], *, with_partitions: bool) -> Iterator[tuple[Any, ...]]:
        """Reads of rows ask for one table again and again, and planning takes longer than the query."""
        connection = self._connection
        if len(oids) == 1 and not with_partitions and not connection.is_pooler_safe:
            self._single_reads += 1
            if self._single_reads > READS_BEFORE_PREPARING:
                connection.prepare_once("one_table (oid)", _ONE_TABLE)
                yield from connection.rows("EXECUTE one_table (%s)", oids[0])
                return
        for at in range(0, len(oids), TABLES_AT_ONCE):
            yield from connection.rows(_TABLES, oids[at : at + TABLES_AT_ONCE], with_partitions)

    def column_type(
        self, oid: int, modifier: int, remembered: Mapping[str, ColumnType] = {}, announced: Type | None = None
    ) -> ColumnType:
        """For a dropped type, falls back on `remembered`, and then on the name that the stream `announced`."""
        source = f"{oid}/{modifier}"
        if source not in self._types and (found := self._read_type(oid, modifier)):
            self._types[source] = replace(found, source=source if oid >= FIRST_USER_OID else "")
        return self._types.get(source) or remembered.get(source) or self._dropped_type(oid, announced)

    def _read_type(self, oid: int, modifier: int) -> ColumnType | None:
        rows = self._connection.rows(_TYPE, modifier, oid)
        for declared, name, delimiter, base, base_modifier, element, is_enum, provider in rows:
            if base:
                return replace(self.column_type(base, base_modifier), declared=declared, is_domain=True)
            if element:
                return ColumnType(declared, "", element=self.column_type(element, modifier))
            if provider in ("pg_catalog", "vector"):
                modifier = self._connection.money_digits if name == "money" else modifier
                return ColumnType(declared, name, modifier, delimiter=delimiter)
            own_base = "enum" if is_enum else name if provider else ""
            return ColumnType(declared, "", modifier, delimiter=delimiter, own_base=own_base)
        return None

    def _dropped_type(self, oid: int, announced: Type | None) -> ColumnType:
        if announced and announced.namespace == "pg_catalog":  # the stream names a domain by its base type
            base = self._connection.value("SELECT to_regtype(quote_ident(%s))::oid", announced.name)
            if base:
                return self.column_type(base, -1)
        return ColumnType(str(TableName(*announced[1:])) if announced else f"type {oid}", "")

    def _table(self, row: tuple[Any, ...]) -> Table:
        identity, attribute_rows, index_rows, dropped, partition_key, owner, schema_version, slots_xmin = row[13:]
        attributes = {attribute.number: attribute for attribute in map(self._attribute, attribute_rows or ())}
        indexes = tuple(
            UniqueIndex(name, tuple(attributes[number].name for number in numbers), *flags)
            for name, numbers, *flags in index_rows or ()
        )
        table = Table(_listed(row), ReplicaIdentity(identity), tuple(attributes.values()), indexes, *row[7:13])
        return replace(
            table,
            dropped=dict(dropped or ()),
            partition_key=tuple(attributes[number].name if number else "" for number in partition_key or ()),
            owner=owner,
            schema_version=schema_version or "",
            slots_xmin=slots_xmin if self._connection.may_have_our_slot else None,
        )

    def _attribute(self, row: list[Any]) -> Attribute:
        number, name, type_oid, modifier, not_null, generated, version, filled, labels, default, sources = row
        return Attribute(
            number=number,
            name=sys.intern(name),
            type=self.column_type(type_oid, modifier),
            not_null=not_null,
            generated=generated,
            streamed=generated == "" or (generated == "s" and self._connection.version >= 18),
            version=sys.intern(version),
            filled=filled,
            labels=dict(labels or ()),
            default=default,
            sources=tuple(sources or ()),
        )


def _listed(row: tuple[Any, ...]) -> RelationInfo:
    oid, schema, table, kind, logged, ancestors, parents = row[:7]
    return RelationInfo(oid, TableName(schema, table), kind, logged, tuple(ancestors or ()), tuple(parents or ()))
