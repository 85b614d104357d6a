"""Workloads with milliseconds between the contender and its servers."""

import copy
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from benchmarks import workloads
from benchmarks.contenders import Contender, Walferry
from connector.sandbox import Sandbox, programs
from connector.sandbox.processes import LOOPBACK, free_port
from connector.sandbox.servers import Kafka


class _FarBroker(Kafka):
    """It has a second listener, which clients reach through a proxy. Brokers reach each other directly."""

    count = 1
    hidden_port = far_port = 0

    def properties(self) -> dict[str, object]:
        near = super().properties()
        copies = ("default.replication.factor", "transaction.state.log.replication.factor")
        return near | {
            "listeners": f"{near['listeners']},FAR://{LOOPBACK}:{self.hidden_port}",
            "advertised.listeners": f"{near['advertised.listeners']},FAR://{LOOPBACK}:{self.far_port}",
            "listener.security.protocol.map": f"{near['listener.security.protocol.map']},FAR:PLAINTEXT",
            "num.partitions": 1 if self.count == 1 else 12,
            "offsets.topic.replication.factor": self.count,
            **dict.fromkeys(copies, self.count),
        }


def far_snapshot(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> workloads.Results:
    """The snapshot with 5 ms of round trip to PostgreSQL and to Kafka, and then on loopback."""
    far = _far(sandbox, brokers=1, round_trip_ms=5)
    near = Walferry("Walferry, one worker, on loopback")
    return workloads.snapshot(far, contenders, scale) + workloads.snapshot(sandbox, [near], scale)


def cluster(sandbox: Sandbox, contenders: Sequence[Contender], scale: float) -> workloads.Results:
    """The drain into 12 partitions with 3 replicas on 3 brokers, with 2 ms of round trip to each server."""
    return workloads.drain(_far(sandbox, brokers=3, round_trip_ms=2), contenders, scale)


@cache
def _far(sandbox: Sandbox, *, brokers: int, round_trip_ms: int) -> Sandbox:
    """The sandbox's PostgreSQL and new brokers, behind a delay. They last as long as the sandbox."""
    first = _FarBroker(sandbox.supervisor, programs.java(), programs.kafka(), full_speed=True)
    first.count = brokers
    everyone = [first, *(first.another_broker(number) for number in range(2, brokers + 1))]
    far = copy.copy(sandbox)
    far.postgres = copy.copy(sandbox.postgres)
    far.postgres.port = free_port()
    ports = [f"{far.postgres.port}:{sandbox.postgres.port}"]
    for broker in everyone:
        assert isinstance(broker, _FarBroker)
        broker.hidden_port, broker.far_port = free_port(), free_port()
        ports.append(f"{broker.far_port}:{broker.hidden_port}")
        broker.start()
    proxy = sandbox.supervisor.spawn(
        "delay", [sys.executable, Path(__file__).with_name("delay.py"), str(round_trip_ms), *ports]
    )
    proxy.wait_until(lambda: proxy.output().count("listening") == len(ports), "the proxy")
    far.kafka = copy.copy(first)
    far.kafka.port = first.far_port
    workloads.drain(far, [Walferry()] * 4, 0.3)  # warms the brokers up
    return far
