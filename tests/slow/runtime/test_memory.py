"""The documented bound on memory holds on the paths that once broke it."""

import re
import signal
import socket
import statistics
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from connector.sandbox.processes import free_port
from tests.support.outages import frozen
from tests.support.rig import peak_memory_mb
from tests.support.waiting import holds_for, wait_for

BOUND_MB = 150


def test_a_truncate_of_many_partitions(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, v int) PARTITION BY LIST (id)")
    for first in range(0, 1500, 100):
        rig.sql("".join(f"CREATE TABLE t{n} PARTITION OF t FOR VALUES IN ({n});" for n in range(first, first + 100)))
    rig.sql("INSERT INTO t SELECT generate_series(0, 1499), 0")
    connector = rig.start(fresh=True)
    rig.sql("TRUNCATE t")
    rig.wait_for_log(connector, "was truncated or rewritten")
    wait_for(lambda: not rig.state("t")["jobs"] and not rig.replay("t"), "the sweep")
    assert peak_memory_mb(connector) < BOUND_MB


def test_reloads_take_no_further_arenas_of_the_allocator(rig):
    """Each arena keeps its own peak. One that is not the first has a heap of 64 MB, of which it has mapped a part."""
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    connector = rig.start(fresh=True)
    for number in range(5):
        rig.reload(connector, backfill={"rows_per_second": 1000 + number})
    maps = Path(f"/proc/{connector.pid}/maps").read_text()
    heaps = re.findall(r"^(\w+)-\w+ rw-p .*\n\w+-(\w+) ---p ", maps, re.MULTILINE)
    assert sum(int(end, 16) - int(start, 16) == 64 << 20 for start, end in heaps) == 1


def sockets_and_pipes(connector):
    return len(list(Path(f"/proc/{connector.pid}/fd").iterdir()))


@pytest.mark.timeout(600)
def test_starts_that_fail_while_kafka_is_away_leave_no_client(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    rig.configure(kafka={"bootstrap_servers": f"127.0.0.1:{free_port()}"})
    connector = rig.spawn(fresh=True)

    def usual_count_until(start):
        """A single count would also catch the sockets of a try to connect."""
        counts = []

        def has_begun():
            counts.append(sockets_and_pipes(connector))
            return connector.output().count("Kafka failed to answer") >= start

        wait_for(has_begun, "the next start")
        return statistics.median(counts)

    _, early, _, late = map(usual_count_until, range(1, 5))
    assert late < early + 4, "each client that is left has four"


def test_rejected_configs_leave_no_client(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE unfit (v int)")
    rig.configure(tables=["t"])
    connector = rig.start(fresh=True)
    before = sockets_and_pipes(connector)
    rig.configure(tables=["t", "unfit"])
    for number in range(1, 9):
        connector.send(signal.SIGHUP)
        rig.wait_for_log(connector, "The new config is not in use", number)
    wait_for(lambda: sockets_and_pipes(connector) < before + 8, "the clients to be closed", 8)


def test_fetched_values_while_the_broker_is_frozen(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY, n int, large text); ALTER TABLE t ALTER large SET STORAGE EXTERNAL")
    rig.sql("INSERT INTO t SELECT generate_series(1, 2000), 0, repeat('x', 384000)")
    rig.configure(tables=[{"table": "t", "backfill": False}])
    connector = rig.start(fresh=True)
    rig.sql("INSERT INTO t VALUES (0, 0, repeat('x', 384000))")
    rig.wait_for_events("t", 1)

    def check():
        assert peak_memory_mb(connector) < BOUND_MB

    with frozen(rig.sandbox.kafka):
        rig.sql("UPDATE t SET n = 1")
        written = rig.wal_lsn()
        holds_for(10, check)
    wait_for(lambda: rig.slot_lsn() >= written, "the slot to catch up")
    check()


def test_requests_whose_headers_never_end(rig):
    rig.sql("CREATE TABLE t (id int PRIMARY KEY)")
    port = free_port()
    rig.configure(http={"listen": f"127.0.0.1:{port}"})
    connector = rig.start(fresh=True)
    request = b"GET /metrics HTTP/1.1\r\n" + (b"X: " + b"x" * 63_000 + b"\r\n") * 95
    with ExitStack() as clients:
        for _ in range(30):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            with suppress(ConnectionError):  # it may hang up
                client.sendall(request)
        assert peak_memory_mb(connector) < BOUND_MB
