"""For `recover` and `teardown`, which must not work beside a running connector."""

import time

from connector.errors import Fatal
from connector.kafka.state_store import StateStore
from connector.postgres.replication import Replication

LOCK_WAIT_S = 2.0  # for the server to notice that a connector has just gone
POLL_S = 0.1


def lock_or_refuse(stream: Replication, name: str) -> None:
    deadline = time.monotonic() + LOCK_WAIT_S
    while not stream.try_lock(name):
        if time.monotonic() > deadline:
            raise Fatal(f"The connector {name} is running.", "stop each instance first.")
        time.sleep(POLL_S)


def check_nobody_runs_elsewhere(store: StateStore) -> None:
    """The lock says nothing of a connector that reads another server."""
    for status in store.statuses():
        if status.state in ("streaming", "idle", "stuck") and not status.is_silent(time.time()):
            raise Fatal(
                f"The connector {status.name} is running on {status.instance}, against another server.",
                "stop each instance first. One that was killed counts as running for 20 s.",
            )
