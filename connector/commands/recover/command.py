"""`walferry recover`: begins a new epoch where the stream cannot go on, and leaves the repairs to `run`.

All that can be refused is refused first. Then the old checkpoint is marked, so that no `run` takes a new slot for
the old one. The new checkpoint, the tables' state and their backfills and sweeps commit in one Kafka transaction.

If we die here: either that transaction committed, or `run` exits 3 as before, and `recover` can be run again.

Shown by tests/system/commands/test_recover.py and tests/system/delivery/test_failover.py.
"""

import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from connector import ports
from connector.commands.exclusive import check_nobody_runs_elsewhere, held_changes, lock_or_refuse
from connector.commands.other_connectors import other_captures
from connector.commands.recover import remap
from connector.commands.recover.plan import Plan, Treatment, treatment, written_by_others
from connector.config import Settings
from connector.delivery import resume
from connector.delivery.resume import Fault
from connector.delivery.slot_checks import check_features, check_free, check_two_phase
from connector.errors import Fatal, Gap
from connector.kafka.cluster import Kafka
from connector.kafka.writer import Writer
from connector.model.server import ServerIdentity, Slot
from connector.model.wal import Lsn
from connector.runtime.connections import Connections, Postgres
from connector.runtime.slot_creation import create_slot
from connector.runtime.waiting import Waiter
from connector.runtime.wiring import Wiring, discoverer, fenced_writer
from connector.state.checkpoint import Checkpoint
from connector.state.stored_tables import StoredTables
from connector.state.tables import CaptureState, Job
from connector.state.topics import internal_topics
from connector.tables.captures import Capture, Captures
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose
from connector.tables.provisioning import Provisioner
from connector.takeover import other_plugin
from connector.takeover.adopt import TopicAdopter

_CARRIED_OVER = {"serial", "mask_fingerprint", "config_fingerprint", "config_read_ms"}


# What a new epoch repairs, in the order in which it is reported.
_REPAIRED = (Fault.OTHER_DATABASE, Fault.OTHER_SLOT, Fault.GAP, Fault.UNFINISHED_RECOVERY, Fault.LOST_TABLE_STATE)
# What it does not, since the topics would then mix two connectors or two formats.
_REFUSED = (Fault.OTHER_CONNECTOR, Fault.OTHER_FORMAT)


def recover(
    settings: Settings, *, backfill: bool, keep_slot: bool, discard_held: bool, say: Callable[[str], None]
) -> None:
    with closing(Connections(settings)) as connections:
        registry = connections.registry()
        postgres = connections.postgres()
        postgres.server.check()
        lock_or_refuse(postgres, settings.name)
        identity = postgres.identify()
        check_features(settings, identity)
        kafka = connections.kafka()
        if stored := kafka.store.checkpoint(to_log_end=False):
            assessment = resume.assess(stored, settings, identity)
            assessment.raise_first(_REFUSED)
            if Fault.OTHER_DATABASE in assessment.faults or stored.timeline != identity.timeline.number:
                check_nobody_runs_elsewhere(kafka.store)
        writer = fenced_writer(settings, connections, postgres, kafka)
        _Recovery(
            settings, connections, postgres, kafka, registry, writer, identity, backfill, keep_slot, discard_held, say
        ).run()


@dataclass
class _Recovery:
    settings: Settings
    connections: Connections
    postgres: Postgres
    kafka: Kafka
    registry: ports.SchemaRegistry
    writer: Writer
    identity: ServerIdentity
    backfill: bool
    keep_slot: bool
    discard_held: bool
    say: Callable[[str], None]

    def run(self) -> None:
        settings, postgres, kafka = self.settings, self.postgres, self.kafka
        stored = kafka.store.checkpoint(to_log_end=True)
        slot = postgres.server.slot(settings.slot)
        tables = kafka.store.tables(to_log_end=True)
        states = tables.states
        for state in states.values():
            resume.check_format_settings(state.format_settings, settings)
        facts = resume.StreamFacts(slot, postgres.publication.read(), len(states))
        assessment = resume.assess(stored, settings, self.identity, facts) if stored else None
        continued = assessment.continued if assessment else None
        fault = self._fault(assessment, slot)
        stream_is_blocked = not fault and self._last_run_met_a_gap() and not self.discard_held
        if continued and slot and slot.two_phase == settings.postgres.two_phase and not stream_is_blocked:
            self.keep_slot = True  # nothing is wrong with it, and it may hold changes
        # Then the tables' state still holds, and migrations since the last run must be found as at any start.
        is_exact = bool(continued and self.keep_slot)
        same_cluster = bool(assessment and Fault.OTHER_DATABASE not in assessment.faults)
        remapped = dict(states) if is_exact else self._remapped(list(states.values()), same_cluster=same_cluster)
        discovery = discoverer(settings, postgres, kafka, self.registry).discover(remapped, Purpose.RECOVERY)
        moved = written_by_others(discovery)
        self._check_no_other_sends(discovery.tables)
        if not (fault or self.backfill or self.discard_held or moved):
            self.say("The stream can go on exactly from its checkpoint, so there is nothing to do.")
            return
        # Without a backfill, nothing would put right what a replay into a new epoch cannot deliver exactly.
        held = held_changes(tables, discard=self.discard_held or self.backfill)
        self._check_slot(slot, continues=continued is not None)
        if (their_name := settings.postgres.debezium_slot) and slot and self.keep_slot and not stored:
            theirs = other_plugin.checked(their_name, postgres.server.slot(their_name), self.identity.database)
            other_plugin.check_no_gap(their_name, theirs, slot)

        TopicAdopter(settings, postgres.server, kafka.topics, kafka.reader, self.registry).adopt(discovery)
        discovery.raise_problems()
        if not (stored or states or discovery.topics_to_adopt or self.keep_slot or (slot and settings.has_outbox)):
            self.say("This connector has never run, so there is nothing to do. `walferry run` makes its first start.")
            return
        if assessment:
            assessment.raise_first([Fault.OTHER_MASK])
        if not (continued and assessment and assessment.faults.keys() <= {Fault.UNFINISHED_RECOVERY}):
            moved = set()  # these are more likely tables whose state was lost
        treatments = self._treatments(discovery, moved, is_exact=is_exact)
        epoch = max(self._last_epoch(stored) + 1, int(time.time()))
        old_slot = self._old_slot(stored)
        plan = Plan(
            fault, stored, continued, slot, self.keep_slot, old_slot, epoch, self.backfill, discovery, treatments
        )
        for line in plan.lines(settings):
            self.say(line)
        for changes in held:
            self.say(f"{changes} will be {'given up' if self.discard_held else 'replayed first, at the next `run`'}.")
        if plan.loss:
            self.say(plan.loss)
        self._carry_out(plan, tables, remapped)
        self.say("Done. Start the connector with `walferry run`.")

    def _carry_out(self, plan: Plan, tables: StoredTables, remapped: dict[str, CaptureState]) -> None:
        settings, postgres, kafka = self.settings, self.postgres, self.kafka
        stored, discovery = plan.stored, plan.discovery
        provisioner = Provisioner(settings, postgres.publication, kafka.topics, self.registry)
        wire = partial(Wiring, settings, self.connections, postgres, kafka, self.registry, self.writer, provisioner)
        kafka.topics.ensure(internal_topics(settings))
        if stored:
            wire(stored.model_copy(update={"recovering": True}), tables).commit()
        provisioned = provisioner.provision(discovery, long_wait=True)
        if provisioned.locked:
            raise Fatal("A table is locked, and could not be published.", "run `walferry recover` again.")
        checkpoint = self._begin(plan.continued, plan.slot, plan.epoch)
        carried = stored.model_dump(include=_CARRIED_OVER) if stored else {}
        carried["serial"] = max(carried.get("serial", 0), remap.highest_serial(remapped))
        carried["state_count"] = len(tables.states)

        wiring = wire(resume.with_mask(checkpoint.model_copy(update=carried), settings), tables)
        beginning_at = f"Epoch {plan.epoch} begins at {Lsn(checkpoint.confirm_lsn)}."
        wiring.journal.note("recovery", None, " ".join(filter(None, (beginning_at, plan.fault, plan.loss))))
        for state in remapped.values():
            wiring.captures.store(state)
        for each in plan.tables(Treatment.REBASED):
            _rebase(each, discovery)
        wiring.catalog_watcher.apply(discovery, provisioned)
        for capture in wiring.captures.active.values():
            if self.discard_held and capture.state.hold:
                wiring.holds.discard(capture, backfill=self.backfill)
            if plan.treatments.get(capture.state.oid) is Treatment.MOVED:
                _plan_move(wiring.captures, capture, is_backfilled=self.backfill)
        if stored and plan.is_exact:
            wiring.note_failover(stored, self.identity)
        if self.backfill:
            _plan_repairs(wiring.captures)
        wiring.commit()

    def _check_no_other_sends(self, tables: list[DiscoveredTable]) -> None:
        destinations = {each.match.destination for each in tables}
        for theirs, state, is_running in other_captures(self.kafka, {each.match.topic for each in tables}):
            is_here = (theirs.system_id, theirs.database) == (self.identity.system_id, self.identity.database)
            if state.is_outbox and ("{prefix}" in state.topic or not is_here):
                continue  # those are other topics, or other events
            has_slot = is_here and self.postgres.server.slot(theirs.slot)
            if state.destination in destinations and (is_running or has_slot):
                raise Fatal(
                    f"The connector {theirs.name} still sends {state.table} to {state.topic}, so each change would "
                    "come twice.",
                    "remove the table from that connector's config, and let it run until its log says so. If it has no "
                    "other table, stop it and run `walferry teardown` with its config.",
                )

    def _fault(self, assessment: resume.Assessment | None, slot: Slot | None) -> str | None:
        """What keeps the stream from going on as it is, in words."""
        if not assessment:
            return "There is no checkpoint."
        if error := assessment.first((*_REFUSED, *_REPAIRED)):
            return error.finding if isinstance(error, Gap) else f"The config differs: {error.problem}"
        assert slot
        changes_mode = slot.two_phase != self.settings.postgres.two_phase and not self.keep_slot
        return "The slot was made for another `two_phase`." if changes_mode else None

    def _last_run_met_a_gap(self) -> bool:
        """Some gaps show only in the stream, such as a publication that was away for a change."""
        statuses = self.kafka.store.statuses()
        return bool(statuses) and statuses[0].state == "gap"

    def _check_slot(self, slot: Slot | None, *, continues: bool) -> None:
        name, without = self.settings.slot, "leave out --keep-slot, to make a new one."
        if self.keep_slot and (not slot or slot.lost):
            raise Fatal(f"The slot {name} {'was invalidated' if slot else 'is not there'}.", without)
        if self.keep_slot and not self.postgres.publication.read():
            problem = f"There is no publication {self.settings.publication}, and the slot cannot be read without it."
            raise Fatal(problem, f"set `postgres.publication` to the slot's own, or {without}")
        if self.keep_slot and slot and slot.two_phase and not continues:
            problem = f"The slot {name} decodes two-phase commits, and may be past the rows of an undecided one."
            raise Fatal(problem, without)
        if slot:
            check_free(name, replace(slot, lost=False), self.identity)
        else:
            self.postgres.server.check_room_for_slot()
        if slot and self.keep_slot:
            check_two_phase(self.settings, self.identity, slot)

    def _remapped(self, states: list[CaptureState], *, same_cluster: bool) -> dict[str, CaptureState]:
        catalog = self.postgres.catalog
        oids = remap.oids_by_name(states, catalog.listing())
        if not (same_cluster or oids) and any(state.captured for state in states):
            raise Fatal(
                f"The database {self.identity.database} has none of the tables that this connector captured.",
                "correct `postgres.dsn`, or restore the tables first.",
            )
        tables, lsn = catalog.tables(set(oids.values()), with_partitions=False), self.identity.flush_lsn
        return {
            state.destination: remap.remapped(
                state, tables.get(oids.get(state.destination, 0)), lsn, same_cluster=same_cluster
            )
            for state in states
        }

    def _last_epoch(self, stored: Checkpoint | None) -> int:
        last = stored or self.kafka.store.last_journal_entry()
        return last.epoch if last else int(time.time())

    def _treatments(self, discovery: Discovery, moved: set[int], *, is_exact: bool) -> dict[int, Treatment]:
        treatments = {}
        for each in discovery.tables:
            if each.table:
                is_new_to_slot = self.keep_slot and not self.postgres.publication.member(each.table.oid)
                treatments[each.table.oid] = treatment(
                    each, discovery, has_moved=each.table.oid in moved, is_exact=is_exact, is_new_to_slot=is_new_to_slot
                )
        return treatments

    def _old_slot(self, stored: Checkpoint | None) -> str | None:
        name = stored.slot if stored else self.settings.postgres.debezium_slot
        return name if name and name != self.settings.slot and self.postgres.server.slot(name) else None

    def _begin(self, continued: Checkpoint | None, slot: Slot | None, epoch: int) -> Checkpoint:
        if self.keep_slot and continued:
            return continued.model_copy(update={"epoch": epoch, "recovering": False})
        if self.keep_slot and slot:
            return resume.first_checkpoint(self.settings, self.identity, slot.confirmed_lsn, epoch)
        if slot:
            self.postgres.stream.drop_slot(self.settings.slot)
        return create_slot(
            self.settings, self.postgres.stream, self.postgres.server, self.identity, epoch, Waiter(threading.Event())
        )


def _rebase(discovered: DiscoveredTable, discovery: Discovery) -> None:
    """Keeps the catalog watcher from taking the new server for so many swapped tables."""
    if (state := discovered.state) and discovered.mapping and discovered.member:
        now = discovered.seen(discovered.member, state, discovery.ended_lsn)
        discovered.state = state.model_copy(update={"seen": remap.baseline(state.seen, now)})


def _plan_move(captures: Captures, capture: Capture, *, is_backfilled: bool) -> None:
    if capture.state.key:
        captures.plan_jobs(capture, Job(sweep=True))
    if not (capture.entry.backfill or capture.state.is_outbox or is_backfilled):
        captures.say_backfill_is_needed(capture)


def _plan_repairs(captures: Captures) -> None:
    for capture in captures.active.values():
        if capture.published and capture.state.is_outbox:
            captures.say_events_may_be_missing(capture, "The stream has had a gap")
        elif capture.published:
            captures.plan_jobs(capture, Job(requested=True))
            if capture.state.key:
                captures.plan_jobs(capture, Job(sweep=True, requested=True))
