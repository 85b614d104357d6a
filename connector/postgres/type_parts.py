"""The enum labels and composite types inside a column's type, whose changes alter how stored values are written."""

from dataclasses import replace

from connector.model.tables import ALTERED, COMPOSITE, LABEL, Attribute, Table
from connector.postgres.connect import Connection

FIRST_USER_OID = 16384  # lower ones are built in

# Finds the labels and composites in these types, through domains, arrays, ranges and composites, to any depth.
_TYPE_PARTS = f"""
    WITH RECURSIVE part (outer_type, oid) AS (
        SELECT oid, oid FROM unnest(%s::oid[]) oid
        UNION
        SELECT outer_type, inner_type FROM part JOIN pg_type t USING (oid), LATERAL (
            SELECT typbasetype UNION ALL SELECT typelem
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
            UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        ) AS inside (inner_type)
        WHERE inner_type >= {FIRST_USER_OID}
    )
    SELECT outer_type, '{LABEL} ' || e.oid, e.xmin::text FROM part JOIN pg_enum e ON enumtypid = part.oid
    UNION ALL
    SELECT outer_type, '{COMPOSITE} ' || typrelid,
        count(*) || ' ' || count(*) FILTER (WHERE attisdropped) || ' '
        || CASE WHEN count(DISTINCT a.xmin::text || ' ' || a.cmin::text) > 1 OR bool_or(attisdropped)
                THEN '{ALTERED}' ELSE '' END
    FROM part JOIN pg_type USING (oid) JOIN pg_attribute a ON attrelid = typrelid AND attnum > 0
    GROUP BY outer_type, typrelid
"""

# Nothing in a label's row says that it was renamed. But a rename leaves a dead row in pg_enum, and a new label none.
# After a vacuum, a new label can fill such a place and so hide a rename. Then each new label counts as an edit.
_LABEL_EDITS = """
    SELECT count(*) || ' ' || coalesce(sum(dead), 0) || CASE WHEN sum(dead) > 0 AND (
        SELECT vacuum_count + autovacuum_count > 0 FROM pg_stat_sys_tables WHERE relid = 'pg_enum'::regclass
    ) THEN ' ' || sum(live) ELSE '' END
    FROM (
        SELECT max(place[1]) - count(*), count(*) FROM pg_enum, CAST(ctid::text AS point) place GROUP BY place[0]
    ) AS each_page (dead, live)
"""


def with_type_parts(connection: Connection, tables: dict[int, Table]) -> dict[int, Table]:
    def oid_of(attribute: Attribute) -> int:
        return int(attribute.type.source.partition("/")[0] or 0)

    # Read first, so that a label which is renamed in between shows as an edit at the next read of the catalog.
    label_edits = connection.value(_LABEL_EDITS)
    user_types = {oid_of(attribute) for table in tables.values() for attribute in table.attributes} - {0}
    parts: dict[int, dict[str, str]] = {}
    if user_types:
        for oid, part, version in connection.rows(_TYPE_PARTS, list(user_types)):
            parts.setdefault(oid, {})[part] = version
    completed = {}
    for oid, table in tables.items():
        attributes = (replace(a, type_parts=parts[oid_of(a)]) if oid_of(a) in parts else a for a in table.attributes)
        completed[oid] = replace(table, attributes=tuple(attributes), label_edits=label_edits)
    return completed
