"""The phases of a captured table, and which may follow which.

pending      It has a topic, and is yet to be published.
backfilling  Its changes are published, and it has a backfill or a sweep to do.
streaming    Its changes are published.
held         A fault of its own keeps its changes in the held topic.
paused       The same, on request.
replaying    Its held changes are being published. New ones queue behind them.
suspended    It is out of the publication, since being in it would harm the application.
dropped      It is gone from the database.
removed      It is gone from the config.

Shown by tests/unit/tables/test_lifecycle.py.
"""

from connector.state.tables import Phase, TableState

FLOWING: set[Phase] = {"backfilling", "streaming"}
ABSENT: set[Phase] = {"suspended", "dropped"}
HOLDING: set[Phase] = {"held", "paused", "replaying"}

# The WAL can still have changes of an absent table, so it can be held too. Only a replay ends a hold.
_WITHOUT_HOLD: set[Phase] = {*FLOWING, *ABSENT, "held", "paused", "removed"}
TRANSITIONS: dict[Phase, set[Phase]] = {
    "pending": _WITHOUT_HOLD,
    "backfilling": _WITHOUT_HOLD,
    "streaming": _WITHOUT_HOLD,
    "held": {"paused", "replaying", "removed"},
    "paused": {"replaying", "removed"},
    "replaying": _WITHOUT_HOLD,
    "suspended": _WITHOUT_HOLD,
    "dropped": _WITHOUT_HOLD,
    "removed": {*FLOWING, "suspended", "held"},
}


def flowing_phase(state: TableState) -> Phase:
    return "backfilling" if state.jobs else "streaming"


def check_transition(was: TableState | None, now: TableState) -> None:
    if was and was.phase != now.phase and now.phase not in TRANSITIONS[was.phase]:
        raise RuntimeError(f"{now.table} cannot go from {was.phase} to {now.phase}")
    if (now.phase in HOLDING) != bool(now.hold):
        raise RuntimeError(f"{now.table} cannot be {now.phase} {'with' if now.hold else 'without'} a hold")
