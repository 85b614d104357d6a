"""Each fault strikes, lasts for a time that the seed picks, and is healed."""

import signal
import time
from functools import partial

from tests.support.kafka_proxy import KafkaProxy
from tests.support.outages import frozen, frozen_pids
from tests.support.waiting import wait_for


def _last(chance, seconds_max):
    time.sleep(seconds_max * chance.random() ** 2)


def sigkill(stage, chance):
    stage.connector.end()
    stage.start_connector()


def sigstop(stage, chance):
    with frozen_pids([stage.connector.pid]):
        _last(chance, 10)


def rival(stage, chance):
    """The first instance loses its lock while it is frozen, and wakes up beside its successor."""
    stage.wait_for_delivery()
    first = stage.connector
    stage.start_connector()
    stage.rig.wait_for_log(stage.connector, "Waiting for the instance")
    with frozen_pids([first.pid]):
        stage.rig.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_type = 'logical'")
        _last(chance, 3)
    _last(chance, 3)
    assert first.exit_code is None, first.output()
    first.end(chance.choice([signal.SIGKILL, signal.SIGTERM]))


def postgres_crash(stage, chance):
    stage.cluster.primary.crash()
    stage.cluster.primary.start()
    stage.rig.reconnect()


def promotion(stage, chance):
    cluster, dsn, slot = stage.cluster, stage.rig.settings["postgres"]["dsn"], f"standby_{chance.randrange(10**9)}"
    stage.wait_for_delivery()
    standby = cluster.add_standby(slot)
    stage.rig.configure(postgres={"dsn": dsn})
    cluster.set("synchronized_standby_slots", slot)
    cluster.wait_for_synced_slot(standby)
    stage.wait_for_delivery()
    cluster.fail_over(standby)
    stage.to_postgres.target_port = standby.port


def broker_lost(topic, stage, chance):
    """The stream must go on without it."""
    stage.wait_for_delivery()
    stage.wait_for_replicas()
    broker = stage.brokers[chance.choice(stage.partitions(topic.format(stage.rig.name))).leader]
    broker.process.end()
    stage.wait_for_delivery()
    broker.start()
    stage.wait_for_replicas()


def registry_outage(stage, chance):
    """A start needs the registry."""
    if chance.random() < 0.3:
        stage.registry.process.end()
        sigkill(stage, chance)
        stage.registry.start()
        return
    with frozen(stage.registry):
        sigkill(stage, chance)
        _last(chance, 12)


def _proxies(server, stage, chance):
    return (
        [stage.to_postgres] if server == "PostgreSQL" else chance.sample(stage.to_kafka.proxies, chance.randint(1, 3))
    )


def cut(server, stage, chance):
    for proxy in _proxies(server, stage, chance):
        proxy.cut()


def delay(server, stage, chance):
    proxies = _proxies(server, stage, chance)
    for delay_s, seconds in ((chance.random() / 2, 4), (0, 0)):
        for proxy in proxies:
            proxy.delay_s = delay_s
        _last(chance, seconds)


def swallow(server, stage, chance):
    swallowed = {proxy: proxy.swallow(chance.choice([0, 100, 5000])) for proxy in _proxies(server, stage, chance)}
    _last(chance, 12)
    for proxy, links in swallowed.items():
        proxy.cut(links)


def in_a_commit(how, stage, chance):
    between = stage.to_kafka
    between.strike_next_commit(how)
    wait_for(lambda: between.struck, "a commit")
    _last(chance, 12 if "swallow" in how else 1.5)
    if chance.random() < 0.3:
        sigkill(stage, chance)
    if between.stray:
        between.stray.release()
    while between.swallowed:
        between.swallowed.pop().cut()


# Each with how often it is in the deck.
FAULTS = {
    "SIGKILL": (sigkill, 6),
    "SIGSTOP": (sigstop, 2),
    "a rival instance": (rival, 3),
    "PostgreSQL crashes": (postgres_crash, 2),
    "PostgreSQL is promoted": (promotion, 1),
    "a partition's leader dies": (partial(broker_lost, "{}.public.items"), 1),
    "the transaction coordinator dies": (partial(broker_lost, "__transaction_state"), 1),
    "the registry is away": (registry_outage, 1),
    **{
        f"{server} connections: {fault.__name__}": (partial(fault, server), count)
        for server in ("PostgreSQL", "Kafka")
        for fault, count in ((cut, 3), (delay, 1), (swallow, 1))
    },
    **{f"in a commit: {how}": (partial(in_a_commit, how), 1 if "swallow" in how else 3) for how in KafkaProxy.STRIKES},
}
