"""For `recover` and `teardown`, which must not work beside a running connector, or lose held changes unasked."""

import time

from connector.errors import Fatal
from connector.kafka.state_store import StateStore
from connector.model.names import counted
from connector.model.timing import polls
from connector.runtime.connections import Postgres
from connector.state.stored_tables import StoredTables

LOCK_WAIT_S = 2.0  # for the server to notice that a connector has just gone
POLL_S = 0.1
NAMED_MAX = 20


def lock_or_refuse(postgres: Postgres, name: str) -> None:
    if not any(postgres.try_lock(name, is_for_a_command=True) for _ in polls(time, LOCK_WAIT_S, POLL_S)):
        raise Fatal(f"The connector {name} is running.", "stop each instance first.")


def check_nobody_runs_elsewhere(store: StateStore) -> None:
    """The lock says nothing of a connector that reads another server."""
    for status in store.statuses():
        if status.is_running(time.time()):
            raise Fatal(
                f"The connector {status.name} is running on {status.instance}, against another server.",
                "stop each instance first. One that was killed counts as running for 20 s.",
            )


def held_changes(stored: StoredTables, *, discard: bool) -> list[str]:
    """Describes the changes that are in the held topic and in no table's topic. Raises unless they may be discarded."""
    held = [f"{counted(count, 'held change')} of {state.table}" for state, count in stored.held_changes()]
    if held and not discard:
        raise Fatal(
            f"This would lose {', '.join(held[:NAMED_MAX])}{', and more' if held[NAMED_MAX:] else ''}.",
            "run the connector, and end those holds and pauses first. Or add --discard-held.",
        )
    return held
