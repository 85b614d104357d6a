"""Finds the tables whose rows an extension keeps elsewhere, so that their own changes are never in the stream."""

from collections.abc import Collection

from connector.model.tables import RowKeeper
from connector.postgres.connect import Connection

_CATALOGS = """
    SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE (nspname, relname) IN (('_timescaledb_catalog', 'hypertable'), ('pg_catalog', 'pg_dist_partition'))
      AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
"""
_BY_CATALOG: dict[str, tuple[RowKeeper, str]] = {
    "hypertable": (
        "TimescaleDB",
        """SELECT c.oid FROM _timescaledb_catalog.hypertable JOIN pg_namespace n ON nspname = schema_name
           JOIN pg_class c ON relnamespace = n.oid AND relname = table_name WHERE c.oid = ANY (%s::oid[])""",
    ),
    "pg_dist_partition": (
        "Citus",
        "SELECT logicalrelid::oid FROM pg_dist_partition WHERE logicalrelid = ANY (%s::oid[])",
    ),
}


def row_keepers(connection: Connection, oids: Collection[int]) -> dict[int, RowKeeper]:
    catalogs = (_BY_CATALOG[name] for (name,) in connection.rows(_CATALOGS)) if oids else ()
    return {oid: keeper for keeper, query in catalogs for (oid,) in connection.rows(query, list(oids))}
