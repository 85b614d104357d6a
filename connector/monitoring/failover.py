"""Says beforehand whether the slot would survive a failover, and what is missing if not."""

from collections.abc import Iterator

from connector.model.server import FAILOVER_SINCE, FailoverFacts, PrimaryFacts, StandbyFacts
from connector.state.status import Failover


def check_failover(facts: FailoverFacts) -> Failover:
    primary, standbys = facts
    if primary.version < FAILOVER_SINCE:
        reason = f"PostgreSQL {FAILOVER_SINCE} or later: this version does not copy a slot to a standby"
        return Failover(survives="no", missing=(reason,))
    missing = list(_on_primary(primary))
    for host, standby in standbys.items():
        if standby:
            missing += [f"{what} on {host}" for what in _on_standby(standby, primary)]
    if missing:
        return Failover(survives="no", missing=tuple(missing))
    unseen = [f"an answer from the standby {host}" for host, standby in standbys.items() if not standby]
    if not standbys:
        unseen = ["the standby among the hosts of `postgres.dsn`, so that its copy of the slot can be checked"]
    return Failover(survives="unknown" if unseen else "yes", missing=tuple(unseen))


def _on_primary(primary: PrimaryFacts) -> Iterator[str]:
    if not primary.failover_slot:
        yield "a failover slot, which `walferry recover` makes"
    if not primary.physical_slots:
        yield "a standby that streams through a physical slot (primary_slot_name)"
    if not primary.awaited:
        yield "synchronized_standby_slots on the primary, without which Kafka can get ahead of the standby"
    for name in primary.awaited:
        if not primary.physical_slots.get(name):
            yield f"a standby on the slot {name}, for which synchronized_standby_slots makes the stream wait"


def _on_standby(standby: StandbyFacts, primary: PrimaryFacts) -> Iterator[str]:
    if not standby.syncs_slots:
        yield "sync_replication_slots = on"
    if not standby.feedback:
        yield "hot_standby_feedback = on"
    if not standby.slot_name:
        yield "primary_slot_name"
    elif primary.awaited and standby.slot_name not in primary.awaited:
        yield f"{standby.slot_name} in the primary's synchronized_standby_slots, for the standby"
    if not standby.has_our_slot:
        yield "a synced copy of the slot (it needs a dbname in primary_conninfo)"
    for name in standby.awaited_but_missing:
        yield f"the removal of {name} from synchronized_standby_slots, which would stall the stream once promoted,"
