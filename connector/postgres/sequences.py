"""Reads sequences, on a connection of its own that waits for no lock."""

from collections.abc import Collection
from itertools import islice
from typing import Any

from psycopg import sql

from connector.config.settings import PostgresSettings
from connector.errors import Fatal, Transient
from connector.model import ListedSequence, SequenceValue, TableName
from connector.postgres.connect import LOCKED_OR_RENAMED, connect, sqlstate_of

LOCK_TIMEOUT = "50ms"
AT_ONCE = 100

_LISTING = """
    WITH used AS (
        SELECT objid AS oid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype IN ('a', 'i')
            AND refclassid = 'pg_class'::regclass AND refobjid = ANY (%s::oid[])
        UNION
        SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
        WHERE refclassid = 'pg_class'::regclass AND adrelid = ANY (%s::oid[])
    )
    SELECT c.oid, nspname, relname, c.oid IN (SELECT oid FROM used),
        coalesce(has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'), true)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'S' AND relpersistence <> 't'
"""
_VALUES = """
    SELECT s.oid, last_value, seqincrement, is_called OR last_value <> seqstart, relpersistence = 'p'
    FROM ({}) s JOIN pg_sequence ON seqrelid = s.oid JOIN pg_class c ON c.oid = s.oid
"""
_LOCKED = """
    SELECT relation FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE datname = current_database() AND mode = 'AccessExclusiveLock' AND relation IS NOT NULL
"""


class SequenceReader:
    def __init__(self, settings: PostgresSettings, place: dict[str, Any], *, traceless: bool = False) -> None:
        self._connection = connect(settings, place=place, traceless=traceless)
        self._met_a_lock = False
        self._connection.rows("SELECT set_config('lock_timeout', %s, %s)", LOCK_TIMEOUT, traceless)

    def digest(self) -> object:
        """Changes when a sequence is made or dropped."""
        return self._connection.rows("SELECT count(*), sum(seqrelid::int8) FROM pg_sequence")

    def listing(self, table_oids: Collection[int]) -> list[ListedSequence]:
        rows = self._connection.rows(_LISTING, list(table_oids), list(table_oids))
        return [ListedSequence(oid, TableName(schema, name), *flags) for oid, schema, name, *flags in rows]

    def values(self, sequences: Collection[ListedSequence]) -> dict[int, SequenceValue] | None:
        """By OID, without those that are locked. None if one is newly locked, or not what the listing said."""
        locked = {oid for (oid,) in self._connection.rows(_LOCKED)} if self._met_a_lock else set()
        self._met_a_lock = any(sequence.oid in locked for sequence in sequences)
        free = (sequence for sequence in sequences if sequence.oid not in locked)
        one = sql.SQL("SELECT tableoid AS oid, last_value, is_called FROM {}")
        values: dict[int, SequenceValue] = {}
        while chunk := list(islice(free, AT_ONCE)):
            union = sql.SQL(" UNION ALL ").join(one.format(sql.Identifier(*sequence.name)) for sequence in chunk)
            try:
                rows = self._connection.rows(sql.SQL(_VALUES).format(union))
            except (Transient, Fatal) as error:
                if sqlstate_of(error) not in (*LOCKED_OR_RENAMED, "42501", "42703"):
                    raise
                self._met_a_lock = True
                return None
            values |= {oid: SequenceValue(*fields) for oid, *fields in rows}
        return values

    def close(self) -> None:
        self._connection.close()
