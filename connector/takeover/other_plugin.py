"""A takeover from decoderbufs or wal2json, whose slot Walferry cannot read.

Walferry's own slot is made while Debezium still runs. Once Debezium has confirmed a position past its start, each
change is in Debezium's topics or in our slot. Those that are in both are skipped as in any takeover.

Shown by tests/slow/takeover/test_other_plugin.py.
"""

from connector.errors import Fatal
from connector.model.server import Slot
from connector.model.wal import Lsn

TAKE_OVER_PLUGIN = (
    "run `walferry create-slot` while Debezium runs. Then stop Debezium, and run "
    "`walferry recover --keep-slot --no-backfill`."
)


def checked(name: str, theirs: Slot | None, database: str) -> Slot:
    if not theirs or theirs.lost or theirs.database != database:
        raise Fatal(
            f"{database} has no usable slot {name}, so nothing shows how far Debezium has come.",
            "correct `postgres.debezium_slot`. If that slot is gone, `walferry recover` goes on with backfills.",
        )
    return theirs


def has_passed(theirs: Slot, ours: Slot) -> bool:
    return theirs.confirmed_lsn >= ours.confirmed_lsn


def check_no_gap(name: str, theirs: Slot, ours: Slot) -> None:
    if not has_passed(theirs, ours):
        raise Fatal(
            f"Debezium has confirmed {Lsn(theirs.confirmed_lsn)}, and Walferry's slot begins at "
            f"{Lsn(ours.confirmed_lsn)}. The changes between them would be lost.",
            "let Debezium run until `walferry create-slot` exits 0.",
        )
    if theirs.active_pid:
        raise Fatal(f"Debezium still reads its slot {name}.", "stop it first.")
