"""Where the stream of a new epoch begins. The publication must be there already."""

import logging

from connector.delivery import resume
from connector.errors import Fatal
from connector.model.server import ServerIdentity, Slot
from connector.runtime.connections import Links
from connector.runtime.waiting import Patience
from connector.state.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def on_new_slot(links: Links, server: ServerIdentity, epoch: int, patience: Patience) -> Checkpoint:
    def still_waiting() -> None:
        oldest = next(iter(links.facts.writers(in_any_database=True).values()), None)
        patience.still_waiting(oldest and f"{oldest}, before the slot can be made")

    settings = links.settings
    lsn = links.stream.create_slot(settings.slot, still_waiting, two_phase=settings.postgres.two_phase)
    return resume.first_checkpoint(settings, server, lsn, epoch)


def from_the_present(links: Links, server: ServerIdentity, slot: Slot, epoch: int, patience: Patience) -> Checkpoint:
    name = links.settings.slot
    check_free(name, slot, server)
    resume.check_two_phase(links.settings, server, slot)
    log.warning("The slot %s is already there. It is used from the present on, and its backlog is passed over", name)
    # A transaction that began before the publication was made could not be decoded.
    lsn = _after_running_transactions(links, patience)
    if not slot.two_phase:
        return resume.first_checkpoint(links.settings, server, lsn, epoch)
    # One that is prepared by now would come without its rows, so the first delivered commit is after those too.
    first = resume.first_checkpoint(links.settings, server, _after_running_transactions(links, patience), epoch)
    return first.model_copy(update={"held_lsn": lsn})


def check_free(name: str, slot: Slot, server: ServerIdentity) -> None:
    resume.check_usable(name, slot, server.database)
    if slot.active_pid:
        raise Fatal(
            f"The slot {name} is in use by process {slot.active_pid}.",
            "stop what reads it, or choose another `postgres.slot`.",
        )


def _after_running_transactions(links: Links, patience: Patience) -> int:
    facts = links.facts
    earlier = facts.writers().keys()
    patience.wait(lambda: next((description for xid, description in facts.writers().items() if xid in earlier), False))
    lsn = links.present_lsn()
    patience.wait(lambda: facts.wal().flush_lsn < lsn)
    return lsn
