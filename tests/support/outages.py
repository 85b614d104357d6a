import os
import signal
from contextlib import contextmanager, suppress

from tests.support.rig import peak_memory_mb
from tests.support.waiting import holds_for, wait_for


@contextmanager
def frozen(*servers):
    for server in servers:
        server.process.send(signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            server.process.send(signal.SIGCONT)


@contextmanager
def frozen_pids(pids):
    """For single processes of a sandbox's PostgreSQL."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def sender_timeout(rig, seconds):
    rig.sql(f"ALTER DATABASE {rig.name} SET wal_sender_timeout = '{seconds}s'")


def assert_freeze_is_harmless(rig, sender_timeout_s, freeze_s):
    """While the broker is frozen, far more is written than the connector may hold."""
    rig.sql("CREATE TABLE wide (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v text)")
    sender_timeout(rig, sender_timeout_s)
    connector = rig.start(fresh=True)
    walsender = rig.slot("active_pid")
    with frozen(rig.sandbox.kafka):
        acknowledged = rig.wal_lsn()
        for _ in range(40):
            rig.sql("INSERT INTO wide (v) SELECT repeat('x', 50000) FROM generate_series(1, 100)")

        def check():
            assert rig.slot_lsn() <= acknowledged
            assert rig.slot("active_pid") == walsender
            assert peak_memory_mb(connector) < 150

        holds_for(freeze_s / 2, check)
        halfway_mb = peak_memory_mb(connector)
        holds_for(freeze_s / 2, check)
        assert peak_memory_mb(connector) < halfway_mb + 10
    written = rig.wal_lsn()
    wait_for(lambda: rig.slot_lsn() >= written, "the slot to catch up")
    rig.stop(connector)
    assert len({message.key() for message in rig.judge.messages(rig.topic("wide"))}) == 4000
    assert sum(1 for _ in rig.judge.messages(rig.topic("wide"))) == 4000
