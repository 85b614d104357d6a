"""Recognises a managed service or a cluster manager, so that each fix is given in its terms.

Shown by tests/system/postgres/test_services.py and tests/slow/managed/test_patroni.py.
"""

import json
from typing import NamedTuple

from connector.model.server import FAILOVER_SINCE
from connector.postgres.connect import Connection


class Service(NamedTuple):
    name: str
    sign: str  # a setting that only it has
    how_to_set: str  # with {name} and {value}
    for_wal_level: str | None = None  # where that is no setting like the others
    replication_grant: str = "ALTER ROLE {role} REPLICATION;"
    remark: str | None = None

    def setting_fix(self, name: str, value: str) -> str:
        return self.how_to_set.format(name=name, value=value)

    @property
    def wal_level_fix(self) -> str:
        return self.for_wal_level or self.setting_fix("wal_level", "logical")


def _with_flags(name: str, flag: str) -> Service:
    how = "set the database flag {name} to {value}, and restart the instance."
    return Service(name, flag, how, how.format(name=flag, value="on"))


_IN_GROUP = "set {name} to {value} in the parameter group, and reboot the instance."
PLAIN = Service("PostgreSQL", "", "ALTER SYSTEM SET {name} = {value}; and restart the server.")
PATRONI = Service("Patroni", "", "patronictl edit-config --pg {name}={value}; and then patronictl restart.")
CLOUD_NATIVE = Service(
    "CloudNativePG", "cnpg.config_sha256", 'add {name}: "{value}" to spec.postgresql.parameters of the Cluster.'
)
RDS = Service(
    "Amazon RDS or Aurora",
    "rds.logical_replication",
    _IN_GROUP,
    _IN_GROUP.format(name="rds.logical_replication", value=1),
    "GRANT rds_replication TO {role};",
)
_WITH_SIGNS = (
    RDS,
    _with_flags("AlloyDB", "alloydb.logical_decoding"),
    _with_flags("Cloud SQL", "cloudsql.logical_decoding"),
    Service("Azure", "azure.extensions", "set the server parameter {name} to {value}, and restart the server."),
    Service(
        "Neon",
        "neon.tenant_id",
        "ask Neon to set {name} to {value}.",
        "enable logical replication in the project's settings.",
        "-- Create {role} in Neon's console, which gives it REPLICATION.",
        "Neon drops a slot that is inactive for about 40 hours, so the connector must not stay stopped that long.",
    ),
    Service(
        "Supabase",
        "supautils.reserved_roles",
        "supabase postgres-config update --config {name}={value}",
        remark="Supabase's pooler carries no replication, so use the project's direct connection.",
    ),
    CLOUD_NATIVE,
)
_SIGNS = "SELECT sign FROM unnest(%s::text[]) sign WHERE current_setting(sign, true) IS NOT NULL"
# Patroni gives these on the command line, so that nothing can override them.
_IS_PATRONI = """
    SELECT count(*) = 3 FROM pg_settings
    WHERE name IN ('cluster_name', 'max_replication_slots', 'wal_log_hints') AND source = 'command line'
"""


def recognised(connection: Connection) -> Service:
    signs = {sign for (sign,) in connection.rows(_SIGNS, [each.sign for each in _WITH_SIGNS])}
    found = next((each for each in _WITH_SIGNS if each.sign in signs), None)
    return found or (PATRONI if connection.value(_IS_PATRONI) else PLAIN)


def slot_advice(service: Service, version: int, slot: str, database: str) -> str | None:
    """What a cluster manager needs, to keep the slot. Its own config cannot be read through SQL."""
    has_failover_slots = version >= FAILOVER_SINCE
    if service is PATRONI:
        kind = f"type: logical, plugin: pgoutput, database: {json.dumps(database)}"
        if has_failover_slots:
            return (
                "Patroni before 4.1 drops the slot whenever the connector is away, and no version keeps it through a "
                "switchover unasked. Unless its config has this, add it with `patronictl edit-config`: "
                f'{{ignore_slots: [{{name: "{slot}", {kind}}}], '
                'postgresql: {parameters: {sync_replication_slots: "on", hot_standby_feedback: "on"}}}'
            )
        return (
            "Patroni drops the slot whenever the connector is away, and does not copy it to standbys. Unless its "
            "config has this, add it before the first start, with `patronictl edit-config`: "
            f'{{slots: {{"{slot}": {{{kind}}}}}}}'
        )
    if service is CLOUD_NATIVE:
        needs = 'sync_replication_slots: "on"' if has_failover_slots else "pg_failover_slots.synchronize_slot_names"
        return (
            "CloudNativePG 1.27 or later keeps the slot through a switchover only if the Cluster has "
            "spec.replicationSlots.highAvailability.synchronizeLogicalDecoding: true, and under "
            f'spec.postgresql.parameters: hot_standby_feedback: "on", {needs}.'
        )
    return None
