"""One test's world: a database of its own, a config, connectors run as users run them, and a judge."""

import json
import secrets
import signal
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource
from psycopg.rows import dict_row

from connector.model.wal import Lsn
from tests.support.judge import Judge, in_order, replay, replay_keyless
from tests.support.launcher import Connector, Forked, Launcher
from tests.support.waiting import wait_for

launcher_of = cache(Launcher)


def merged(base, changes):
    nested = {name: merged(base.get(name) or {}, value) for name, value in changes.items() if isinstance(value, dict)}
    return base | changes | nested


def peak_memory_mb(process):
    assert not isinstance(process, Forked), "a fork's count leaves out shared pages: start it with `fresh=True`"
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


class Rig:
    def __init__(self, sandbox, database_options=""):
        self.sandbox = sandbox
        self.name = f"t{secrets.token_hex(4)}"
        self.config_path = sandbox.supervisor.folder / f"{self.name}.yaml"
        self.judge = Judge(sandbox.kafka.address, sandbox.registry.url)
        self.connectors = []
        self._connections = []
        with sandbox.postgres.connect() as connection:
            connection.execute(f"CREATE DATABASE {self.name} {database_options}")
            self.version = connection.info.server_version // 10000
        self.reconnect()
        self.settings = {
            "name": self.name,
            "postgres": {"dsn": sandbox.postgres.dsn(self.name)},
            "tables": ["public.*"],
            "kafka": {"bootstrap_servers": sandbox.kafka.address},
            "schema_registry": {"url": sandbox.registry.url},
            "http": None,
        }
        self.configure()

    # PostgreSQL

    def connect(self):
        self._connections.append(self.sandbox.postgres.connect(self.name, client_encoding="UTF8"))
        return self._connections[-1]

    def reconnect(self):
        self.connection = self.connect()

    def sql(self, statement, parameters=None):
        cursor = self.connection.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None

    def value(self, query):
        rows = self.sql(query)
        return rows[0][0] if rows else None

    def copy(self, table, lines, connection=None):
        with (connection or self.connection).cursor().copy(f"COPY {table} FROM STDIN") as copy:
            copy.write("".join(f"{line}\n" for line in lines))

    def rows(self, table):
        return self.connection.cursor(row_factory=dict_row).execute(f"SELECT * FROM {table}").fetchall()

    def wal_lsn(self):
        return Lsn.parse(self.value("SELECT pg_current_wal_insert_lsn()::text"))

    def slot(self, column):
        return self.value(f"SELECT {column} FROM pg_replication_slots WHERE slot_name = '{self.name}'")

    def slot_lsn(self):
        return Lsn.parse(self.slot("confirmed_flush_lsn::text"))

    def wait_for_free_slot(self):
        wait_for(lambda: not self.slot("active"), "the slot's release")

    @contextmanager
    def server_setting(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
        try:
            self.sql("SELECT pg_reload_conf()")
            wait_for(lambda: self.value(f"SHOW {name}") == value, "the setting")
            yield
        finally:
            self.sql(f"ALTER SYSTEM RESET {name}")
            self.sql("SELECT pg_reload_conf()")

    def connect_as_role(self):
        """From now on the connector is no superuser. Returns its role."""
        role, postgres = self.name, self.sandbox.postgres
        self.sql(f"CREATE ROLE {role} LOGIN REPLICATION PASSWORD '{postgres.password}'")
        self.sql(f"GRANT CREATE ON DATABASE {self.name} TO {role}")
        self.configure(postgres={"dsn": postgres.dsn(self.name).replace("//postgres:", f"//{role}:")})
        return role

    # The connector

    def configure(self, **changes):
        self.settings = merged(self.settings, changes)
        draft = self.config_path.with_suffix(".draft")  # so that a process which starts now reads a whole file
        draft.write_text(json.dumps(self.settings, indent=1))
        draft.replace(self.config_path)

    def use_encoding(self, encoding):
        self.settings.pop("schema_registry", None)
        registry = {"schema_registry": {"url": self.sandbox.registry.url}} if "avro" in str(encoding) else {}
        self.configure(encoding=encoding, **registry)

    def reload(self, connector, **changes):
        reloads = connector.output().count("The config is reloaded")
        self.configure(**changes)
        connector.send(signal.SIGHUP)
        self.wait_for_log(connector, "The config is reloaded", reloads + 1)

    def spawn(self, *arguments, command="run", fresh=False):
        config = [] if command in ("init", "import-debezium") else ["-c", self.config_path]
        words, supervisor = [command, *config, *arguments], self.sandbox.supervisor
        if fresh:
            process = supervisor.spawn("walferry", [sys.executable, "-m", "connector", *words])
            self.connectors.append(Connector(process._popen, process.log))
        else:
            self.connectors.append(launcher_of(supervisor).spawn(words))
        return self.connectors[-1]

    def start(self, *, backfilled=True, fresh=False):
        connector = self.spawn(fresh=fresh)
        self.wait_for_log(connector, "Streaming")
        if backfilled and "sweeps to do" in connector.output():
            self.wait_for_log(connector, "No backfill or sweep")
        return connector

    def run(self, until="now", *, exit_code=0):
        """Runs to the end, and returns the log."""
        return self.finish(self.spawn("--until", str(until)), exit_code)

    def command(self, command, *arguments, exit_code=0):
        return self.finish(self.spawn(*arguments, command=command), exit_code)

    def verify(self, *arguments, exit_code=0):
        """The verdicts, by table."""
        output = self.command("verify", "--json", *arguments, exit_code=exit_code)
        return {verdict["table"]: verdict for verdict in json.loads(output[output.index("{\n") :])["tables"]}

    def finish(self, connector, exit_code=0):
        assert connector.wait(240) == exit_code, connector.output()
        assert "Traceback" not in connector.output()
        return connector.output()

    def stop(self, connector):
        connector.send(signal.SIGTERM)
        return self.finish(connector)

    def wait_for_log(self, connector, text, times=1):
        connector.wait_until(lambda: connector.output().count(text) >= times, f"{text!r} in the log")

    # Kafka

    def topic(self, table):
        return f"{self.name}.{table if '.' in table else f'public.{table}'}"

    def events(self, table, **options):
        return self.judge.events(self.topic(table), **options)

    def wait_for_events(self, table, count):
        def enough():
            return events if len(events := self.events(table, settled=False)) >= count else None

        return wait_for(enough, f"{count} events of {table}")

    def ops(self, table):
        return [(event.op, event.key) for event in self.events(table)]

    def checkpoints(self, **options):
        return self.judge.documents(f"{self.name}.checkpoint", **options)

    def journal(self, event):
        entries = self.judge.documents(f"{self.name}.journal", settled=False)
        return [entry for entry in entries if entry["event"] == event]

    def status(self):
        topic = f"{self.name}.status"
        return [{}, *self.judge.documents(topic, settled=False)][-1]

    def wait_for_status(self, condition):
        return wait_for(lambda: (status := self.status()) and condition(status) and status, "a status")

    def own_events(self, suffix, **options):
        return [event.value for event in self.judge.events(f"{self.name}.{suffix}", **options)]

    def ids(self, table):
        return [event.key["id"] for event in self.events(table)]

    def stream_early(self):
        """Has the server stream each transaction of more than a few hundred rows."""
        self.sql(f"ALTER DATABASE {self.name} SET logical_decoding_work_mem = '64kB'")

    def streamed_transactions(self):
        return self.value(f"SELECT stream_txns FROM pg_stat_replication_slots WHERE slot_name = '{self.name}'")

    def state(self, table):
        """The stored state of the table and of its topic, as one."""
        state = {}
        for record in self.judge.documents(f"{self.name}.tables", settled=False):
            if record.get("topic") == self.topic(table):
                state |= record
        return state

    def wait_for_phase(self, table, phase):
        wait_for(lambda: self.state(table).get("phase") == phase, f"{table} to be {phase}")

    def wait_for_slot(self):
        """Until the slot has passed all that is committed now. A captured table must have had the last change."""
        lsn = Lsn.parse(self.value("SELECT pg_current_wal_flush_lsn()::text"))
        wait_for(lambda: self.slot_lsn() >= lsn, "the slot to advance")

    def topic_config(self, name):
        topic = ConfigResource("topic", name)
        return {
            key: (e.value, e.source) for key, e in self.judge.admin.describe_configs([topic])[topic].result().items()
        }

    def set_topic_config(self, name, key, value):
        entry = ConfigEntry(key, str(value), incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource("topic", name, incremental_configs=[entry])
        self.judge.admin.incremental_alter_configs([topic])[topic].result()
        wait_for(lambda: self.topic_config(name)[key][0] == str(value), "the topic's new setting")

    def set_topic_limit(self, table, size_bytes):
        self.set_topic_config(self.topic(table), "max.message.bytes", size_bytes)

    def held_bytes(self):
        """All that the held topic has now."""
        return b"".join(message.value() for message in self.judge.messages(f"{self.name}.held", settled=False))

    def delete_topic(self, topic):
        self.judge.admin.delete_topics([topic])[topic].result()
        wait_for(lambda: topic not in self.judge.topics(), "the topic's deletion")

    def replay(self, table):
        return replay(self.events(table))

    def our_topics(self):
        return sorted(topic for topic in self.judge.topics() if topic.startswith(self.name))

    def assert_topic_equals_table(self, table, topic=None):
        events = self.events(topic or table)
        keyless = bool(events) and events[0].raw_key is None
        replayed, stored = in_order((replay_keyless if keyless else replay)(events)), in_order(self.rows(table))
        # One pair at a time, since a difference between long lists takes minutes to print.
        for ours, theirs in zip(replayed, stored, strict=False):
            assert ours == theirs
        assert len(replayed) == len(stored)
        return events

    def assert_nothing_was_made(self):
        assert self.slot("slot_name") is None
        assert self.value("SELECT count(*) FROM pg_publication") == 0
        assert self.our_topics() == []

    # The end

    def end_connectors(self):
        for connector in self.connectors:
            connector.end()
            print(f"--- the log of connector {connector.pid}\n{connector.output()}")

    def close(self):
        for connection in self._connections:
            connection.close()
        with self.sandbox.postgres.connect() as connection:
            slots = f"FROM pg_replication_slots WHERE database = '{self.name}'"
            connection.execute(f"SELECT pg_terminate_backend(active_pid, 60000) {slots}")
            connection.execute(f"SELECT pg_drop_replication_slot(slot_name) {slots}")
            connection.execute(f"DROP DATABASE {self.name} WITH (FORCE)")
        self.delete_topics()

    def delete_topics(self):
        if topics := self.our_topics():
            for deletion in self.judge.admin.delete_topics(topics).values():
                deletion.result()
