"""Three brokers, a PostgreSQL that can be promoted, and a registry, with proxies between them and the connector."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import psycopg
from confluent_kafka import KafkaException

from connector.sandbox import programs
from connector.sandbox.processes import LOOPBACK, Supervisor, free_port
from connector.sandbox.servers import Kafka, Postgres, Registry
from tests.chaos import workload
from tests.support.cluster import Cluster
from tests.support.kafka_proxy import KafkaProxy
from tests.support.proxy import Proxy
from tests.support.waiting import wait_for

STALL_S = 120


class Voter(Kafka):
    """A broker that is a controller too, so that any one of the three may die."""

    def properties(self):
        controllers = {number: f"{LOOPBACK}:{port}" for number, port in self.controller_ports.items()}
        return super().properties() | {
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controllers[self._node_id]}",
            "controller.quorum.voters": ",".join(f"{number}@{address}" for number, address in controllers.items()),
            "default.replication.factor": 3,
            "offsets.topic.replication.factor": 3,
            "transaction.state.log.replication.factor": 3,
            "min.insync.replicas": 2,
            "transaction.state.log.min.isr": 2,
            "broker.session.timeout.ms": 4000,
        }


class Stage(ExitStack):
    def open(self, *, two_phase, key_in_json):
        supervisor, java = self.enter_context(Supervisor()), programs.java()
        self._logs = supervisor.folder
        first = Voter(supervisor, java, programs.kafka(), full_speed=False)
        first.controller_ports = {number: free_port() for number in (1, 2, 3)}
        self.brokers = {number: first.another_broker(number) for number in first.controller_ports}
        self.registry = Registry(supervisor, java, programs.registry())
        with ThreadPoolExecutor() as pool:
            for start in [pool.submit(server.start) for server in (*self.brokers.values(), self.registry)]:
                start.result()
        servers = SimpleNamespace(
            supervisor=supervisor,
            postgres=Postgres(supervisor, programs.postgres(18)),
            kafka=SimpleNamespace(address=",".join(broker.address for broker in self.brokers.values())),
            registry=self.registry,
        )
        self.cluster = Cluster(servers)
        self.rig = rig = self.cluster.rig
        self.to_postgres = self.enter_context(closing(Proxy(self.cluster.primary.port)))
        self.to_kafka = self.enter_context(closing(KafkaProxy([broker.port for broker in self.brokers.values()])))
        rig.stream_early()
        rig.sql(f"ALTER DATABASE {rig.name} SET wal_sender_timeout = '4s'")
        dsn = rig.settings["postgres"]["dsn"].replace(f":{self.cluster.primary.port}/", f":{self.to_postgres.port}/")
        rig.configure(
            postgres={"dsn": dsn, "two_phase": two_phase},
            tables=workload.TABLES,
            encoding={"key": "json", "value": "avro"} if key_in_json else {"key": "avro", "value": "json"},
            backfill={"rows_per_second": 800, "workers": 3},
            kafka={
                "bootstrap_servers": self.to_kafka.address,
                "max_transaction_records": 150,
                "topics": {"partitions": 3},
                "client": {"transaction.timeout.ms": 8000},
            },
        )
        wait_for(lambda: len(rig.judge.admin.list_topics(timeout=60).brokers) == 3, "three brokers")

    def start_connector(self):
        self.connector = self.rig.spawn()

    def wait_for_delivery(self):
        """Until Kafka has all that is committed now. A connector that stops, or takes too long, fails the run."""
        rig = self.rig
        rig.sql("INSERT INTO pulse DEFAULT VALUES")
        lsn = rig.wal_lsn()

        def delivered():
            assert self.connector.exit_code is None, f"the connector stopped:\n{self.connector.output()[-3000:]}"
            return rig.slot_lsn() >= lsn

        wait_for(delivered, "the stream to go on", STALL_S)

    def wait_for_replicas(self):
        def are_in_sync():
            for broker in self.brokers.values():
                assert broker.process.exit_code is None, f"a broker stopped:\n{broker.process.output()[-3000:]}"
            return all(len(partition.isrs) == 3 and partition.leader > 0 for partition in self.partitions(None))

        wait_for(are_in_sync, "all replicas")

    def save_logs(self, folder):
        """Of the servers and the connectors, whose own folder is deleted at the end."""
        folder.mkdir(parents=True, exist_ok=True)
        for log in self._logs.glob("*.log"):
            shutil.copy(log, folder)

    def partitions(self, topic):
        def listed():
            with suppress(KafkaException):
                topics = self.rig.judge.admin.list_topics(timeout=10).topics
                return [part for name in topics if topic in (None, name) for part in topics[name].partitions.values()]

        return wait_for(listed, "the cluster's metadata")

    def connect(self):
        """To whichever server is the primary."""

        def connection():
            with suppress(psycopg.OperationalError):
                return self.cluster.primary.connect(self.rig.name, target_session_attrs="primary")

        return wait_for(connection, "PostgreSQL")
