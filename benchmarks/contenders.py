"""The programs that race. Each has a slot, a publication and a topic of its own."""

import json
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from connector.sandbox import Sandbox, programs
from connector.sandbox.processes import LOOPBACK, Process, free_port
from connector.sandbox.servers import answers, write_properties

TABLE = "public.events"
DEBEZIUM_VERSION = "3.7.1.Final"


@dataclass(frozen=True)
class Track:
    """Where one contender runs one workload."""

    sandbox: Sandbox
    database: str
    name: str
    snapshots: bool = False  # the table's rows are there before the slot

    @property
    def topic(self) -> str:
        return f"{self.name}.{TABLE}"

    def make_slot(self) -> None:
        with self.sandbox.postgres.connect(self.database) as connection:
            connection.execute(f"CREATE PUBLICATION {self.name} FOR TABLE {TABLE}")
            connection.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [self.name])


class Walferry:
    title = "Walferry, exactly once"

    def prepare(self, track: Track) -> None:
        sandbox = track.sandbox
        settings = {
            "name": track.name,
            "postgres": {"dsn": sandbox.postgres.dsn(track.database)},
            "tables": [TABLE],
            "kafka": {"bootstrap_servers": sandbox.kafka.address},
            "schema_registry": {"url": sandbox.registry.url},
            "http": None,
        }
        self._config(track).write_text(json.dumps(settings))
        if not track.snapshots:
            self.spawn(track, "run", "--until", "now").finish("make Walferry's slot")

    def start(self, track: Track) -> Process:
        return self.spawn(track, "run")

    def spawn(self, track: Track, command: str, *options: str) -> Process:
        words = [sys.executable, "-m", "connector", command, "-c", str(self._config(track)), *options]
        return track.sandbox.supervisor.spawn("walferry", words)

    @staticmethod
    def _config(track: Track) -> Path:
        return track.sandbox.supervisor.folder / f"{track.name}.yaml"


class RawForwarder:
    title = "Raw bytes from Python (no decoding)"

    def prepare(self, track: Track) -> None:
        track.make_slot()

    def start(self, track: Track) -> Process:
        sandbox = track.sandbox
        arguments = [sandbox.postgres.dsn(track.database), sandbox.kafka.address, track.name, track.topic]
        return sandbox.supervisor.spawn("raw", [sys.executable, Path(__file__).with_name("forward_raw.py"), *arguments])


@dataclass(frozen=True)
class Debezium:
    avro: bool
    exactly_once: bool
    low_latency: bool = False

    @property
    def title(self) -> str:
        return f"Debezium, {'Avro' if self.avro else 'JSON'}, {'exactly' if self.exactly_once else 'at least'} once"

    def prepare(self, track: Track) -> None:
        self._jars()
        track.make_slot()

    def start(self, track: Track) -> Process:
        sandbox, port = track.sandbox, free_port()
        connect, *plugins = self._jars()
        worker = sandbox.supervisor.folder / f"{track.name}.properties"
        restarted = worker.exists()
        write_properties(worker, self._worker(track, port, plugins))
        command: list[str | Path] = [programs.java(), "-Xms256m", "-Xmx2g", "-cp", f"{connect}/*"]
        command += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "org.apache.kafka.connect.cli.ConnectDistributed"]
        process = sandbox.supervisor.spawn("connect", [*command, worker])
        if not restarted:
            process.wait_until(lambda: answers(f"http://{LOOPBACK}:{port}/health"), "Kafka Connect to start")
            request = urllib.request.Request(
                f"http://{LOOPBACK}:{port}/connectors/{track.name}/config",
                json.dumps(self._connector(track)).encode(),
                {"Content-Type": "application/json"},
                method="PUT",
            )
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120).close()
        return process

    @staticmethod
    def _jars() -> list[Path]:
        kafka, registry = programs.KAFKA_VERSION, programs.REGISTRY_VERSION
        parts = [f"org.apache.kafka:connect-{part}:{kafka}" for part in ("runtime", "json", "transforms")]
        provided = ["org.apache.kafka:*", "org.slf4j:*"]
        debezium = programs.jars(
            f"debezium-{DEBEZIUM_VERSION}/plugin",
            [f"io.debezium:debezium-connector-postgres:{DEBEZIUM_VERSION}"],
            provided,
        )
        converter = programs.jars(
            f"apicurio-converter-{registry}/plugin",
            [f"io.apicurio:apicurio-registry-utils-converter:{registry}"],
            [*provided, "io.apicurio:apicurio-registry-serdes-jsonschema-serde"],
        )
        return [programs.jars(f"connect-{kafka}", [*parts, programs.SLF4J]), debezium.parent, converter.parent]

    def _worker(self, track: Track, port: int, plugins: list[Path]) -> dict[str, object]:
        properties: dict[str, object] = {
            "bootstrap.servers": track.sandbox.kafka.address,
            "group.id": track.name,
            "listeners": f"http://{LOOPBACK}:{port}",
            "plugin.path": ",".join(map(str, plugins if self.avro else plugins[:1])),
            "plugin.discovery": "hybrid_warn" if self.avro else "service_load",
            "scheduled.rebalance.max.delay.ms": 0,
            "exactly.once.source.support": "enabled" if self.exactly_once else "disabled",
            "offset.storage.partitions": 1,
            "status.storage.partitions": 1,
            "producer.batch.size": 1_000_000,
            "producer.linger.ms": 0 if self.low_latency else 20,
            "producer.compression.type": "lz4",
        }
        for store in ("config", "offset", "status"):
            properties[f"{store}.storage.topic"] = f"{track.name}-{store}"
            properties[f"{store}.storage.replication.factor"] = 1
        converter: dict[str, object] = {"": "org.apache.kafka.connect.json.JsonConverter", ".schemas.enable": "false"}
        if self.avro:
            converter = {
                "": "io.apicurio.registry.utils.converter.AvroConverter",
                ".apicurio.registry.url": f"{track.sandbox.registry.origin}/apis/registry/v2",
                ".apicurio.registry.auto-register": "true",
                ".apicurio.registry.as-confluent": "true",
                ".apicurio.registry.use-id": "contentId",
                ".apicurio.registry.headers.enabled": "false",
            }
        for side in ("key", "value"):
            properties |= {f"{side}.converter{name}": value for name, value in converter.items()}
        return properties

    def _connector(self, track: Track) -> dict[str, str]:
        postgres = track.sandbox.postgres
        return {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "database.hostname": LOOPBACK,
            "database.port": str(postgres.port),
            "database.user": "postgres",
            "database.password": postgres.password,
            "database.dbname": track.database,
            "plugin.name": "pgoutput",
            "slot.name": track.name,
            "publication.name": track.name,
            "publication.autocreate.mode": "disabled",
            "topic.prefix": track.name,
            "table.include.list": TABLE,
            "snapshot.mode": "initial" if track.snapshots else "no_data",
            "max.batch.size": "16384",
            "max.queue.size": "65536",
            "poll.interval.ms": "1" if self.low_latency else "10",
            "exactly.once.support": "required" if self.exactly_once else "requested",
        }


Contender = Walferry | RawForwarder | Debezium
