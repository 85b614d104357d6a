"""Reads sequences, on a connection of its own.

Each is read in a transaction of its own, so the reader holds no lock while it waits for one, and cannot be part of a
deadlock. It waits only for a moment, and from then on skips the sequences that pg_locks shows as locked.
"""

from collections.abc import Collection
from typing import Any

from psycopg import sql

from connector.config.settings import PostgresSettings
from connector.errors import Fatal, Transient
from connector.model.names import TableName
from connector.model.sequences import ListedSequence, SequenceValue
from connector.postgres.connect import LOCKED_OR_RENAMED, classified, connect, sqlstate_of
from connector.postgres.sessions import lock_owner

LOCK_TIMEOUT = "50ms"
AT_ONCE = 100

_LISTING = """
    WITH used AS (
        SELECT refobjid AS oid FROM pg_attribute JOIN pg_depend ON classid = 'pg_type'::regclass AND objid = atttypid
        WHERE refclassid = 'pg_class'::regclass AND NOT atthasdef AND attrelid = ANY (%s::oid[])
        UNION
        SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype IN ('a', 'i')
            AND refclassid = 'pg_class'::regclass AND refobjid = ANY (%s::oid[])
        UNION
        SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = d.oid
        WHERE refclassid = 'pg_class'::regclass AND adrelid = ANY (%s::oid[])
    )
    SELECT c.oid, nspname, relname, c.oid IN (SELECT oid FROM used),
        coalesce(has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'), true)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind = 'S' AND relpersistence <> 't'
"""
_DEFINITIONS = """
    SELECT seqrelid, seqincrement, seqstart, relpersistence = 'p'
    FROM pg_sequence JOIN pg_class c ON c.oid = seqrelid WHERE seqrelid = ANY (%s::oid[])
"""
# A lock request that is still waiting blocks readers too.
_LOCKS = """
    SELECT DISTINCT ON (relation) relation, pid, CASE WHEN NOT granted THEN pg_blocking_pids(pid) END
    FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE datname = current_database() AND mode = 'AccessExclusiveLock' AND relation = ANY (%s::oid[])
    ORDER BY relation, granted DESC, waitstart
"""
_ONE = sql.SQL("BEGIN; SELECT tableoid, last_value, is_called FROM {}; COMMIT")
# The added SQLSTATEs: the role has lost the privilege, or the name now belongs to something other than a sequence.
_NOT_AS_LISTED = (*LOCKED_OR_RENAMED, "42501", "42703", "42809")


class SequenceReader:
    def __init__(self, settings: PostgresSettings, endpoint: dict[str, Any], *, pooler_safe: bool = False) -> None:
        self._connection = connect(settings, endpoint=endpoint, pooler_safe=pooler_safe)
        self._met_a_lock = False
        self.locks: dict[int, str] = {}  # by OID: describes the lock that kept a sequence out of the last `values`
        self._connection.rows("SELECT set_config('lock_timeout', %s, %s)", LOCK_TIMEOUT, pooler_safe)

    def digest(self) -> object:
        """Changes when a sequence is made or dropped."""
        return self._connection.rows("SELECT count(*), sum(seqrelid::int8) FROM pg_sequence")

    def listing(self, table_oids: Collection[int]) -> list[ListedSequence]:
        rows = self._connection.rows(_LISTING, *[list(table_oids)] * 3)
        return [ListedSequence(oid, TableName(schema, name), *flags) for oid, schema, name, *flags in rows]

    def values(self, sequences: Collection[ListedSequence]) -> dict[int, SequenceValue] | None:
        """The values by OID, without locked sequences. None if one is newly locked, or differs from the listing."""
        oids = [sequence.oid for sequence in sequences]
        locks = self._connection.rows(_LOCKS, oids) if self._met_a_lock else []
        self.locks = {oid: _describe_lock(pid, blockers) for oid, pid, blockers in locks}
        self._met_a_lock = bool(locks)
        free = [sequence for sequence in sequences if sequence.oid not in self.locks]
        try:
            rows = [row for at in range(0, len(free), AT_ONCE) for row in self._read(free[at : at + AT_ONCE])]
        except (Transient, Fatal) as error:
            if sqlstate_of(error) not in _NOT_AS_LISTED:
                raise
            self._connection.rows("ROLLBACK")
            self._met_a_lock = True
            return None
        definitions = {oid: rest for oid, *rest in self._connection.rows(_DEFINITIONS, oids)} if rows else {}
        if [oid for oid, _, _ in rows if oid in definitions] != [sequence.oid for sequence in free]:
            return None
        values = {}
        for oid, last_value, is_called in rows:
            increment, start, logged = definitions[oid]
            values[oid] = SequenceValue(last_value, increment, is_called or last_value != start, logged)
        return values

    def close(self) -> None:
        self._connection.close()

    def _read(self, sequences: list[ListedSequence]) -> list[tuple[Any, ...]]:
        """Reads these sequences in one round trip."""
        script = sql.SQL("; ").join(_ONE.format(sql.Identifier(*sequence.name)) for sequence in sequences)
        with classified():
            results = self._connection.execute(script).results()
            return [row for result in results if result.rownumber is not None for row in result.fetchmany(1)]


def _describe_lock(pid: int | None, blockers: list[int] | None) -> str:
    if blockers:
        return f"a lock that {lock_owner(pid)} waits for, behind {lock_owner(blockers[0])}"
    return f"a lock that {lock_owner(pid)} holds"
