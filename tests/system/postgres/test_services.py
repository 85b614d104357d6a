"""Stand-ins for managed services and extensions: only the settings and the catalogs by which each is known."""

import json
import re
from contextlib import closing

import pytest

from connector.config.settings import PostgresSettings
from connector.postgres.connect import connect

pytestmark = [pytest.mark.long, pytest.mark.any_postgres]


@pytest.mark.local_servers
def test_each_fix_is_in_the_terms_of_the_service(cluster):
    rig = cluster.rig
    cluster.restart_without_logical_decoding()
    for sign, fixes, elsewhere in (
        ("", ["ALTER SYSTEM SET wal_level", "ALTER SYSTEM SET max_replication_slots"], "REPLICATION;"),
        ("rds.logical_replication", ["rds.logical_replication to 1 in the parameter group"], "GRANT rds_replication"),
        ("cloudsql.logical_decoding", ["flag cloudsql.logical_decoding", "flag max_replication_slots"], "Cloud SQL"),
        ("azure.extensions", ["server parameter wal_level"], "Azure"),
        ("neon.tenant_id", ["in the project's settings"], "40 hours"),
        ("cnpg.config_sha256", ["spec.postgresql.parameters"], "synchronizeLogicalDecoding: true"),
    ):
        rig.sql(f"ALTER DATABASE {rig.name} RESET ALL")
        if sign:
            rig.sql(f"ALTER DATABASE {rig.name} SET {sign} = 'off'")
        output = rig.command("check", "--json", exit_code=1)
        said = " ".join(each["fix"] for each in json.loads(output)["problems"])
        assert [fix for fix in fixes if fix not in said] == []
        assert (elsewhere in output, "ALTER SYSTEM" in said) == (True, not sign)


def test_a_table_that_becomes_a_hypertable_is_held_and_its_chunks_get_no_topics(rig):
    rig.sql("""
        CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY);
        CREATE SCHEMA _timescaledb_catalog; CREATE SCHEMA _timescaledb_internal;
        CREATE TABLE _timescaledb_catalog.hypertable (schema_name name, table_name name)
    """)
    rig.configure(tables=["*.*"])
    connector = rig.start()
    rig.sql("""
        INSERT INTO _timescaledb_catalog.hypertable VALUES ('public', 't'); CREATE INDEX ON t (id DESC);
        CREATE TABLE _timescaledb_internal._hyper_1_1_chunk (PRIMARY KEY (id)) INHERITS (t)
    """)
    rig.wait_for_log(connector, "public.t is a hypertable")
    assert rig.verify(exit_code=1)["public.t"]["outcome"] == "unverified"
    assert not [topic for topic in rig.our_topics() if "timescale" in topic]


def test_a_table_of_citus_is_refused_by_name(rig):
    rig.sql("""
        SET allow_system_table_mods = on; CREATE TABLE pg_catalog.pg_dist_partition (logicalrelid regclass);
        CREATE TABLE t (id int PRIMARY KEY); INSERT INTO pg_dist_partition VALUES ('t')
    """)
    assert "public.t is a table of Citus" in rig.run(exit_code=1)
    rig.assert_nothing_was_made()
    rig.sql("DELETE FROM pg_dist_partition")
    connector = rig.start()
    rig.sql("INSERT INTO pg_dist_partition VALUES ('t')")
    rig.wait_for_log(connector, "public.t is a table of Citus")


def test_a_synchronous_standby_name_that_passes_is_waited_out(rig):
    rig.sql(f"ALTER DATABASE {rig.name} SET synchronous_commit = local; CREATE TABLE t (id int PRIMARY KEY)")
    connector = rig.start()
    with rig.server_setting("synchronous_standby_names", "*"):
        rig.wait_for_log(connector, "synchronous standby", 2)
        assert rig.slot("active") is False
    rig.sql("INSERT INTO t VALUES (1)")
    rig.wait_for_events("t", 1)


def test_a_process_id_that_a_proxy_makes_up_is_not_used(rig, proxy):
    def made_up(_, data):
        return re.sub(rb"(K\0\0\0\x0c)....", rb"\1neon", data, count=1, flags=re.DOTALL)

    proxy._from_server = made_up
    with closing(connect(PostgresSettings(dsn=rig.settings["postgres"]["dsn"]))) as connection:
        assert connection.pid == connection.value("SELECT pg_backend_pid()") != connection.info.backend_pid
    assert "A proxy stands before the server" in rig.command("check")
