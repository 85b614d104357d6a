"""PostgreSQL, Apache Kafka and Apicurio Registry, each able to stop, crash, freeze and start again."""

import base64
import copy
import os
import secrets
import signal
import socket
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import psycopg

from connector.sandbox.processes import LOOPBACK, Process, Supervisor, free_port, unprivileged_user

QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx768m")
FULL_SPEED_JVM = ("-Xms1g", "-Xmx1g", "-XX:+AlwaysPreTouch")


def write_properties(path: Path, properties: Mapping[str, object]) -> Path:
    path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
    return path


def answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(url, timeout=10).close()
    except OSError:
        return False
    return True


class Postgres:
    SETTINGS: ClassVar[Mapping[str, object]] = {
        "listen_addresses": f"'{LOOPBACK}'",
        "unix_socket_directories": "''",
        "wal_level": "logical",
        "max_wal_senders": 30,
        "max_replication_slots": 30,
        "max_prepared_transactions": 10,
        "max_wal_size": "4GB",
        "fsync": "off",
    }
    process: Process

    def __init__(self, supervisor: Supervisor, programs: Path) -> None:
        self._supervisor = supervisor
        self._user = unprivileged_user()
        self.programs = programs
        self.port = free_port()
        self.password = secrets.token_hex(8)
        self.folder = supervisor.folder / f"postgres-{self.port}"
        self.data = self.folder / "data"
        self.environment: dict[str, str] = {}

    def dsn(self, database: str = "postgres") -> str:
        return f"postgresql://postgres:{self.password}@{LOOPBACK}:{self.port}/{database}"

    def connect(self, database: str = "postgres", **options: Any) -> psycopg.Connection[Any]:
        return psycopg.connect(self.dsn(database), autocommit=True, **options)

    def start(self) -> None:
        if not self.folder.exists():
            self._initialise()
        self.process = self._spawn("postgres", "-D", self.data, "-p", str(self.port))
        self.process.wait_until(self._accepts_connections, "PostgreSQL to start")

    def another(self) -> "Postgres":
        """A new cluster with the same password, not yet started."""
        other = Postgres(self._supervisor, self.programs)
        other.password = self.password
        return other

    def standby(self, slot: str, **settings: object) -> "Postgres":
        """A copy of this running server that follows it through a physical slot, not yet started."""
        standby = self.another()
        standby._make_folder()
        options = ["--checkpoint=fast", "--no-sync", "--write-recovery-conf", "--create-slot", f"--slot={slot}"]
        standby._spawn("pg_basebackup", "-D", standby.data, "-d", self.dsn(), *options).finish("copy the primary")
        with (standby.data / "postgresql.auto.conf").open("a") as config:
            config.writelines(f"{name} = '{value}'\n" for name, value in settings.items())
        return standby

    def promote(self) -> None:
        with self.connect() as connection:
            connection.execute("SELECT pg_promote()")

    def stop(self) -> None:
        """A fast shutdown, as `pg_ctl stop` does by default."""
        self.process.end(signal.SIGINT)

    def crash(self) -> None:
        """An immediate shutdown: the next start recovers from WAL."""
        self.process.end(signal.SIGQUIT)

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700)
        if self._user:
            os.chown(self.folder, self._user.pw_uid, self._user.pw_gid)

    def _initialise(self) -> None:
        self._make_folder()
        password_file = self.folder / "password"
        password_file.write_text(self.password)
        password_file.chmod(0o644)  # the folder is the server's alone
        options = ["--username=postgres", f"--pwfile={password_file}", "--auth=scram-sha-256"]
        options += ["--encoding=UTF8", "--locale=C", "--no-sync"]
        self._spawn("initdb", "-D", self.data, *options).finish("create a PostgreSQL cluster")
        write_properties(self.data / "sandbox.conf", self.SETTINGS).chmod(0o644)
        with (self.data / "postgresql.conf").open("a") as config:
            config.write("include 'sandbox.conf'\n")

    def _spawn(self, program: str, *arguments: str | Path) -> Process:
        return self._supervisor.spawn(
            program,
            [self.programs / program, *arguments],
            env={"LC_ALL": "C", **self.environment},
            user=self._user,
            last_signal=signal.SIGQUIT,  # SIGKILL would orphan the backends
        )

    def _accepts_connections(self) -> bool:
        try:
            self.connect(connect_timeout=10).close()
        except psycopg.OperationalError:
            return False
        return True


class Kafka:
    process: Process

    def __init__(self, supervisor: Supervisor, java: Path, jars: Path, *, full_speed: bool) -> None:
        self._supervisor = supervisor
        self._java: list[str | Path] = [java, *(FULL_SPEED_JVM if full_speed else QUICK_JVM)]
        self._java += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{jars}/*"]
        self.port = free_port()
        self._controller = f"{LOOPBACK}:{free_port()}"
        self._cluster_id = base64.urlsafe_b64encode(b"w" + secrets.token_bytes(15)).decode().rstrip("=")
        self._node_id = 1
        self.java_options: list[str] = []
        self.appended: dict[str, str] = {}  # to the broker's properties of these names

    def another_broker(self, node_id: int) -> "Kafka":
        """A further broker of this cluster, not yet started."""
        broker = copy.copy(self)
        broker._node_id, broker.port = node_id, free_port()
        return broker

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    @property
    def _config(self) -> Path:
        return self._supervisor.folder / f"kafka-{self.port}.properties"

    def start(self) -> None:
        if not self._config.exists():
            self._format()
        self.process = self._supervisor.spawn("kafka", [*self._java, *self.java_options, "kafka.Kafka", self._config])
        self.process.wait_until(self._answers, "Kafka to start")

    def properties(self) -> dict[str, object]:
        controls = self._node_id == 1
        return {
            "process.roles": "broker,controller" if controls else "broker",
            "node.id": self._node_id,
            "listeners": f"PLAINTEXT://{self.address}" + (f",CONTROLLER://{self._controller}" if controls else ""),
            "advertised.listeners": f"PLAINTEXT://{self.address}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{self._controller}",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "broker.session.timeout.ms": 6000,
            "broker.heartbeat.interval.ms": 500,
            "log.cleaner.backoff.ms": 3000,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "log.index.size.max.bytes": 1 << 20,
        }

    def _format(self) -> None:
        properties = self.properties() | {"log.dirs": self._config.with_suffix("")}
        for name, text in self.appended.items():
            properties[name] = f"{properties[name]},{text}" if name in properties else text
        write_properties(self._config, properties)
        command = [
            *self._java,
            *self.java_options,
            "kafka.tools.StorageTool",
            "format",
            "-t",
            self._cluster_id,
            "-c",
            self._config,
        ]
        self._supervisor.spawn("kafka-format", command).finish("format Kafka's storage")

    def _answers(self) -> bool:
        # The port opens before the broker serves, so ask something: ApiVersions, in its first version.
        request = bytes.fromhex("0000000a 0012 0000 00000001 ffff")
        try:
            with socket.create_connection((LOOPBACK, self.port), timeout=2) as connection:
                connection.sendall(request)
                return bool(connection.recv(4096))
        except OSError:
            return False


class Registry:
    process: Process

    def __init__(self, supervisor: Supervisor, java: Path, jar: Path) -> None:
        self._supervisor = supervisor
        self.port = free_port()
        self.origin = f"http://{LOOPBACK}:{self.port}"
        self.url = f"{self.origin}/apis/ccompat/v6"
        # Without WRITE_DELAY=0 a kill loses the last schema, and its id goes to another.
        database = f"jdbc:h2:file:{supervisor.folder}/registry-{self.port};WRITE_DELAY=0"
        self._command: list[str | Path] = [
            java,
            *QUICK_JVM,
            f"-Dquarkus.http.host={LOOPBACK}",
            f"-Dquarkus.http.port={self.port}",
            f"-Dquarkus.datasource.jdbc.url={database}",
            "-Dquarkus.log.level=WARN",
            "-jar",
            jar,
        ]

    def start(self) -> None:
        self.process = self._supervisor.spawn("registry", self._command)
        self.process.wait_until(lambda: answers(f"{self.url}/subjects"), "the schema registry to start")
