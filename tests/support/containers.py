"""`pytest --servers=containers`: PostgreSQL, Kafka and the registry from their official images, on loopback."""

import signal
from contextlib import ExitStack

from testcontainers.core.container import DockerContainer

from connector.sandbox import programs
from connector.sandbox.processes import LOOPBACK, Supervisor, free_port
from connector.sandbox.servers import Kafka, Postgres, Registry, answers
from tests.support.waiting import wait_for


class ContainerProcess:
    """As much of a Process as tests use of a server. Signals reach the container's first process."""

    def __init__(self, opened, image, environment, command=None):
        container = DockerContainer(image, command=command, env=environment).with_kwargs(network_mode="host")
        self._container = opened.enter_context(container).get_wrapped_container()

    def send(self, number):
        self._container.kill(signal.Signals(number).name)

    def end(self, number=signal.SIGKILL):
        if self._is_running():
            self.send(number)
        return self._container.wait(timeout=300)["StatusCode"]

    def run_until(self, ready):
        if not self._is_running():
            self._container.start()

        def is_ready():
            assert self._is_running(), self._container.logs().decode()
            return ready()

        wait_for(is_ready, "a container's server")

    def _is_running(self):
        self._container.reload()
        return self._container.status == "running"


class PostgresContainer(Postgres):
    """Clients such as pgbench, and the further servers of failover tests, are still the sandbox's programs."""

    def __init__(self, opened, supervisor, version):
        super().__init__(supervisor, programs.postgres(version))
        settings = [f"--{name}={value}".replace("'", "") for name, value in self.SETTINGS.items()]
        settings = [each for each in settings if "unix_socket" not in each]  # the image's set-up needs that
        environment = {
            "POSTGRES_PASSWORD": self.password,
            "POSTGRES_INITDB_ARGS": "--encoding=UTF8 --locale=C --auth-host=scram-sha-256",
            "PGPORT": str(self.port),
        }
        self.process = ContainerProcess(opened, f"postgres:{version}", environment, settings)

    def start(self):
        self.process.run_until(self._accepts_connections)


class KafkaContainer(Kafka):
    def __init__(self, opened):
        self.port, self._controller, self._node_id = free_port(), f"{LOOPBACK}:{free_port()}", 1
        environment = {f"KAFKA_{name.upper().replace('.', '_')}": str(v) for name, v in self.properties().items()}
        self.process = ContainerProcess(opened, f"apache/kafka:{programs.KAFKA_VERSION}", environment)

    def start(self):
        self.process.run_until(self._answers)


class RegistryContainer(Registry):
    def __init__(self, opened, supervisor):
        super().__init__(supervisor, None, None)
        environment = {
            "QUARKUS_HTTP_HOST": LOOPBACK,
            "QUARKUS_HTTP_PORT": str(self.port),
            "QUARKUS_DATASOURCE_JDBC_URL": "jdbc:h2:file:/tmp/registry;WRITE_DELAY=0",
        }
        image = f"apicurio/apicurio-registry-mem:{programs.REGISTRY_VERSION}"
        self.process = ContainerProcess(opened, image, environment)

    def start(self):
        self.process.run_until(lambda: answers(f"{self.url}/subjects"))


class ContainerSandbox:
    def __init__(self, postgres_version):
        self._version = postgres_version

    def __enter__(self):
        with ExitStack() as opened:
            self.supervisor = opened.enter_context(Supervisor())
            self.postgres = PostgresContainer(opened, self.supervisor, self._version)
            self.kafka = KafkaContainer(opened)
            self.registry = RegistryContainer(opened, self.supervisor)
            for server in (self.postgres, self.kafka, self.registry):
                server.start()
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *_):
        self._opened.close()
