"""Two real Patroni nodes with etcd, in strict synchronous mode."""

import copy
import json
import os
import signal
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import psycopg
import pytest
from ruamel.yaml import YAML

from connector.sandbox import programs
from connector.sandbox.processes import free_port, unprivileged_user
from connector.sandbox.servers import answers
from tests.support.rig import Rig
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.local_servers]

VERSION = "4.1.6"


class Node:
    def __init__(self, sandbox, name, version, etcd_address, tools, packages):
        self.name, self.server, self.url = name, sandbox.postgres.another(), f"http://127.0.0.1:{free_port()}"
        self._supervisor, folder = sandbox.supervisor, self.server.folder
        folder.mkdir()
        if user := unprivileged_user():
            os.chown(folder, user.pw_uid, user.pw_gid)
        api, address = self.url.removeprefix("http://"), f"127.0.0.1:{self.server.port}"
        login = {"username": "postgres", "password": self.server.password}
        shared = {"ttl": 60, "loop_wait": 1, "retry_timeout": 20, "synchronous_mode": True}
        shared |= {"synchronous_mode_strict": True, "postgresql": {"parameters": {"wal_level": "logical"}}}
        config = {
            "scope": "shop",
            "name": name,
            "restapi": {"listen": api, "connect_address": api},
            "etcd3": {"hosts": etcd_address},
            "bootstrap": {"dcs": shared, "initdb": ["no-sync", {"encoding": "UTF8"}, {"locale": "C"}]},
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "data_dir": str(self.server.data),
                "bin_dir": str(programs.postgres(version)),
                "pgpass": str(folder / "pgpass"),
                "authentication": {"superuser": login, "replication": login},
                "parameters": {"unix_socket_directories": str(folder), "fsync": "off"},
                "pg_hba": [f"host {each} all 127.0.0.1/32 scram-sha-256" for each in ("all", "replication")],
            },
        }
        (path := folder / "patroni.yaml").write_text(json.dumps(config))
        self._command = [tools / "python", "-m", "patroni", path]
        self._environment = {"PYTHONPATH": str(packages), "LC_ALL": "C", "no_proxy": "127.0.0.1"}

    def start(self, role):
        # After SIGTERM, Patroni stops its PostgreSQL.
        options = {"env": self._environment, "user": unprivileged_user(), "last_signal": signal.SIGTERM}
        self.process = self._supervisor.spawn("patroni", self._command, **options)
        self.wait_to_be(role)

    def wait_to_be(self, role):
        self.process.wait_until(lambda: answers(f"{self.url}/{role}"), f"{self.name} to be {role}")

    def ask(self, method, path, body):
        request = urllib.request.Request(f"{self.url}/{path}", json.dumps(body).encode(), method=method)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120).close()


@pytest.fixture
def patroni(sandbox, request):
    def install(folder):
        wanted = f"patroni[etcd3,psycopg3]=={VERSION}"
        subprocess.run([tools / "python", "-m", "pip", "install", "--quiet", "--target", folder, wanted], check=True)

    tools = programs.from_conda_forge("etcd", ["python=3.12", "pip", "etcd"]) / "bin"
    packages = programs.cached(f"patroni-{VERSION}", install)
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    options = {"listen-client-urls": client, "advertise-client-urls": client, "listen-peer-urls": peer}
    options |= {"initial-advertise-peer-urls": peer, "initial-cluster": f"default={peer}"}
    options |= {"data-dir": f"etcd-{client.rpartition(':')[2]}", "unsafe-no-fsync": "true"}
    etcd = sandbox.supervisor.spawn("etcd", [tools / "etcd", *(f"--{name}={each}" for name, each in options.items())])
    etcd.wait_until(lambda: answers(f"{client}/health"), "etcd to start")
    one, two = (Node(sandbox, name, request.param, client[7:], tools, packages) for name in ("one", "two"))
    one.start("primary")
    two.start("sync")
    servers = copy.copy(sandbox)
    servers.postgres = one.server
    rig = Rig(servers)
    hosts = f"127.0.0.1:{one.server.port},127.0.0.1:{two.server.port}"
    dsn = f"postgresql://postgres:{one.server.password}@{hosts}/{rig.name}?target_session_attrs=primary"
    rig.configure(postgres={"dsn": dsn})
    rig.sql("CREATE TABLE t (id serial PRIMARY KEY)")
    yield SimpleNamespace(rig=rig, one=one, two=two, dsn=dsn)
    rig.end_connectors()
    for node in (two, one):
        node.process.end(signal.SIGTERM)
        print(f"--- Patroni {node.name}\n{node.process.output()[-3000:]}")
    etcd.end()
    rig.delete_topics()


def write_until(done, dsn):
    while not done.is_set():
        with suppress(psycopg.Error), psycopg.connect(dsn, autocommit=True, connect_timeout=10) as connection:
            while not done.wait(0.01):
                connection.execute("INSERT INTO t DEFAULT VALUES")
        done.wait(0.1)


def follow_advice(rig, node):
    """Adds the very lines that `check` prints."""
    (advice,) = (note for note in json.loads(rig.command("check", "--json"))["notes"] if "edit-config" in note)
    node.ask("PATCH", "config", YAML(typ="safe").load(advice.rpartition("edit-config`: ")[2]))


@pytest.mark.parametrize("patroni", [15, 18], indirect=True)
def test_a_switchover_under_writes_loses_and_doubles_nothing(patroni):
    def has_copy():
        # Patroni restarts a standby to give it a logical slot.
        with suppress(psycopg.OperationalError), two.server.connect() as standby:
            query = "SELECT 1 FROM pg_replication_slots WHERE slot_name = %s AND confirmed_flush_lsn > %s"
            query += " AND NOT temporary"
            return standby.execute(query, [rig.name, str(started_at)]).fetchall()

    def wait_for_more():
        count = len(rig.events("t", settled=False))
        connector.wait_until(lambda: len(rig.events("t", settled=False)) > count + 100, "more events")

    rig, one, two, done = patroni.rig, patroni.one, patroni.two, threading.Event()
    follow_advice(rig, one)
    wait_for(lambda: rig.version >= 17 or rig.slot("slot_name"), "Patroni to make the slot")
    connector = rig.start(backfilled=False)
    rig.wait_for_phase("t", "streaming")  # the standby's restart for its slot can end a session before its last line
    with ThreadPoolExecutor() as pool:
        pool.submit(write_until, done, patroni.dsn)
        try:
            started_at = rig.wal_lsn()
            wait_for(lambda: answers(f"{two.url}/sync") and has_copy(), "the slot's copy", 240)
            one.ask("POST", "switchover", {"leader": "one", "candidate": "two"})
            two.wait_to_be("primary")
            one.wait_to_be("sync")
            wait_for_more()
        finally:
            done.set()
    rig.sandbox.postgres = two.server
    rig.reconnect()
    rig.stop(connector)
    rig.run()
    assert rig.ids("t") == [id_ for (id_,) in rig.sql("SELECT id FROM t ORDER BY id")]
    assert rig.journal("failover")


@pytest.mark.parametrize("patroni", [18], indirect=True)
def test_it_never_stands_in_for_a_missing_standby(patroni):
    rig = patroni.rig
    connector = rig.start()
    patroni.two.process.end(signal.SIGTERM)
    wait_for(lambda: rig.value("SHOW synchronous_standby_names") == "*", "Patroni to take any standby")
    with ThreadPoolExecutor() as pool:
        commit = pool.submit(rig.connect().execute, "INSERT INTO t DEFAULT VALUES")
        try:
            rig.wait_for_log(connector, "Waiting for Patroni to name a standby", 3)
            connector.end()
            connector = rig.spawn()
            rig.wait_for_log(connector, "Waiting for Patroni to name a standby", 2)
            assert "bring a standby back" in rig.command("check", exit_code=1)
            assert not commit.done()
        finally:
            patroni.two.start("sync")
    rig.wait_for_log(connector, "Streaming")
    assert [event.key["id"] for event in rig.wait_for_events("t", 1)] == [1]
