"""Creates the slot, or takes one that is there, and gives the first checkpoint of an epoch.

The publication must be there already, since a slot cannot decode WAL from a time without it.
"""

import logging
import time
from functools import partial

from connector.backfill.barrier import TransactionBarrier
from connector.config import Settings
from connector.delivery import resume
from connector.delivery.slot_checks import check_free, check_two_phase
from connector.model.server import ServerIdentity, Slot
from connector.postgres.replication import Replication
from connector.postgres.server import ServerQueries
from connector.runtime.waiting import Waiter
from connector.state.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def create_slot(
    settings: Settings, stream: Replication, server: ServerQueries, identity: ServerIdentity, epoch: int, waiter: Waiter
) -> Checkpoint:
    def still_waiting() -> None:
        server.hasten_slot()
        oldest = next(iter(server.writers(in_any_database=True).values()), None)
        waiter.still_waiting(oldest and f"{oldest}, before the slot can be made")

    if stream.is_on_standby:  # its slot begins where its replay stands, which must be past the publication
        published_lsn = server.present_lsn(hasten=True)
        waiter.wait_while(lambda: server.stream_lacks(published_lsn) and "the standby to catch up with the primary")
    lsn = stream.create_slot(settings.slot, still_waiting, two_phase=settings.postgres.two_phase)
    return resume.first_checkpoint(settings, identity, lsn, epoch)


def use_slot_from_now(
    settings: Settings, slot: Slot, server: ServerQueries, identity: ServerIdentity, epoch: int, waiter: Waiter
) -> Checkpoint:
    name = settings.slot
    check_free(name, slot, identity)
    check_two_phase(settings, identity, slot)
    log.warning("The slot %s is already there. Walferry uses it from now on, and skips its backlog", name)
    # A transaction that began before the publication was made could not be decoded.
    lsn = _after_running_transactions(server, waiter)
    if not slot.two_phase:
        return resume.first_checkpoint(settings, identity, lsn, epoch)
    # One that is prepared by now would come without its rows, so the first delivered commit is after those too.
    first = resume.first_checkpoint(settings, identity, _after_running_transactions(server, waiter), epoch)
    return first.model_copy(update={"held_lsn": lsn})


def _after_running_transactions(server: ServerQueries, waiter: Waiter) -> int:
    waiter.wait_while(partial(TransactionBarrier(time).poll, server))
    lsn = server.present_lsn(hasten=True)
    waiter.wait_while(lambda: server.wal().flush_lsn < lsn)
    return lsn
