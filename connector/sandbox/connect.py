"""Kafka Connect with Debezium, as the peer in benchmarks and tests."""

import json
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from connector.sandbox import Sandbox, programs
from connector.sandbox.processes import LOOPBACK, Process, free_port
from connector.sandbox.servers import answers, write_properties

DEBEZIUM_VERSION = "3.7.1.Final"
JSON = {"": "org.apache.kafka.connect.json.JsonConverter", ".schemas.enable": "false"}


def jars() -> list[Path]:
    """The folders of Connect, of Debezium and of the Avro converter."""
    kafka, registry = programs.KAFKA_VERSION, programs.REGISTRY_VERSION
    parts = [f"org.apache.kafka:connect-{part}:{kafka}" for part in ("runtime", "json", "transforms")]
    provided = ["org.apache.kafka:*", "org.slf4j:*"]
    debezium = programs.jars(
        f"debezium-{DEBEZIUM_VERSION}/plugin", [f"io.debezium:debezium-connector-postgres:{DEBEZIUM_VERSION}"], provided
    )
    converter = programs.jars(
        f"apicurio-converter-{registry}/plugin",
        [f"io.apicurio:apicurio-registry-utils-converter:{registry}"],
        [*provided, "io.apicurio:apicurio-registry-serdes-jsonschema-serde"],
    )
    return [programs.jars(f"connect-{kafka}", [*parts, programs.SLF4J]), debezium.parent, converter.parent]


def converters(sandbox: Sandbox, *, avro: bool) -> dict[str, str]:
    with_confluent_framing = {
        "": "io.apicurio.registry.utils.converter.AvroConverter",
        ".apicurio.registry.url": f"{sandbox.registry.origin}/apis/registry/v2",
        ".apicurio.registry.auto-register": "true",
        ".apicurio.registry.as-confluent": "true",
        ".apicurio.registry.use-id": "contentId",
        ".apicurio.registry.headers.enabled": "false",
    }
    chosen = with_confluent_framing if avro else JSON
    return {f"{side}.converter{name}": value for side in ("key", "value") for name, value in chosen.items()}


def debezium(sandbox: Sandbox, database: str, name: str) -> dict[str, str]:
    """A connector whose slot, publication and topic prefix have this name."""
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": LOOPBACK,
        "database.port": str(sandbox.postgres.port),
        "database.user": "postgres",
        "database.password": sandbox.postgres.password,
        "database.dbname": database,
        "plugin.name": "pgoutput",
        **dict.fromkeys(("slot.name", "publication.name", "topic.prefix"), name),
    }


class Connect:
    """One worker. Another of the same group goes on with its connectors."""

    def __init__(self, sandbox: Sandbox, group: str, *, avro: bool, settings: Mapping[str, object] = {}) -> None:
        connect, *plugins = jars()
        self._url = f"http://{LOOPBACK}:{free_port()}"
        properties: dict[str, object] = {
            "bootstrap.servers": sandbox.kafka.address,
            "group.id": group,
            "listeners": self._url,
            "plugin.path": ",".join(map(str, plugins if avro else plugins[:1])),
            "plugin.discovery": "hybrid_warn" if avro else "service_load",
            "scheduled.rebalance.max.delay.ms": 0,
            "offset.storage.partitions": 1,
            "status.storage.partitions": 1,
            **converters(sandbox, avro=avro),
            **settings,
        }
        for store in ("config", "offset", "status"):
            properties |= {f"{store}.storage.topic": f"{group}-{store}", f"{store}.storage.replication.factor": 1}
        worker = write_properties(sandbox.supervisor.folder / f"{group}.properties", properties)
        command: list[str | Path] = [programs.java(), "-Xms256m", "-Xmx2g", "-cp", f"{connect}/*"]
        command += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "org.apache.kafka.connect.cli.ConnectDistributed"]
        self.process: Process = sandbox.supervisor.spawn("connect", [*command, worker])

    def request(self, method: str, path: str, body: Mapping[str, str] | None = None) -> Any:
        return self._request(method, f"connectors/{path}", body)

    def property_names(self) -> list[str]:
        """Those that Debezium's connector declares."""
        return [each["name"] for each in self._request("GET", "connector-plugins/PostgresConnector/config", None)]

    def _request(self, method: str, path: str, body: Mapping[str, str] | None) -> Any:
        self.process.wait_until(lambda: answers(f"{self._url}/health"), "Kafka Connect to start")
        content, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/{path}", content, headers, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
            return json.loads(answer.read() or "null")
