"""PostgreSQL servers of one test's own, to promote, restore and replace. Kafka and the registry are shared."""

import copy
import shutil

from tests.support.rig import Rig
from tests.support.waiting import wait_for


class Cluster:
    def __init__(self, sandbox):
        self._sandbox = copy.copy(sandbox)
        self._servers = []
        self.primary = self._sandbox.postgres = self.new_server()
        self.rig = Rig(self._sandbox)

    def new_server(self):
        return self.started(self._sandbox.postgres.another())

    def add_standby(self, slot="standby", *, syncing=True):
        """The connector's DSN gets its host too. `syncing` has it copy failover slots, where the version can."""
        settings = {"hot_standby_feedback": "on"}
        if syncing and self.rig.version >= 17:
            settings["sync_replication_slots"] = "on"
            settings["primary_conninfo"] = self.primary.dsn()
        standby = self.started(self.primary.standby(slot, **settings))
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in (standby, self.primary))
        self.rig.configure(postgres={"dsn": f"postgresql://postgres:{standby.password}@{hosts}/{self.rig.name}"})
        return standby

    def set(self, name, value):
        self.rig.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        self.rig.sql("SELECT pg_reload_conf()")
        wait_for(lambda: self.rig.value(f"SHOW {name}") == value, "the setting")

    def restart_without_logical_decoding(self):
        self.rig.sql("ALTER SYSTEM SET wal_level = replica")
        self.rig.sql("ALTER SYSTEM SET max_replication_slots = 0")
        self.primary.stop()
        self.primary.start()
        self.rig.reconnect()

    def wait_for_synced_slot(self, standby):
        """A connector must be running: the copy is kept only once the slot has moved past the standby's horizon."""

        def synced():
            self.rig.sql("SELECT pg_log_standby_snapshot()")
            self.rig.sql("INSERT INTO pulse DEFAULT VALUES")
            return connection.execute("SELECT 1 FROM pg_replication_slots WHERE synced AND NOT temporary").fetchall()

        with standby.connect() as connection:
            wait_for(synced, "the slot's copy")

    def wait_for_replay(self, standby):
        lsn = self.rig.value("SELECT pg_current_wal_flush_lsn()::text")
        with standby.connect() as connection:
            wait_for(lambda: connection.execute("SELECT pg_last_wal_replay_lsn() >= %s", [lsn]).fetchone()[0], "replay")

    def fail_over(self, standby):
        self.primary.crash()
        standby.promote()
        self.use(standby)

    def use(self, server):
        self.primary = self._sandbox.postgres = server
        self.rig.reconnect()

    def close(self):
        self.rig.end_connectors()
        for server in self._servers:
            server.crash()
            shutil.rmtree(server.folder)
        self.rig.delete_topics()

    def started(self, server):
        server.start()
        self._servers.append(server)
        return server
