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
from connector.config import Settings
from connector.delivery import resume
from connector.delivery.resume import Fault
from connector.delivery.slot_checks import check_features, check_free, check_two_phase
from connector.errors import Fatal, Gap
from connector.kafka.cluster import Kafka
from connector.kafka.writer import Writer
from connector.model.names import counted
from connector.model.server import ServerIdentity, Slot
from connector.model.wal import Lsn
from connector.runtime.connections import Connections, Postgres
from connector.runtime.slot_creation import create_slot
from connector.runtime.waiting import Waiter
from connector.runtime.wiring import Wiring, discoverer, fenced_writer
from connector.state.checkpoint import Checkpoint
from connector.state.tables import CaptureState, Job
from connector.state.topics import internal_topics
from connector.tables.captures import Captures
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
        moved = _moved_here(discovery)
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
        oids = {each.table.oid for each in discovery.tables if each.table}
        unpublished = {oid for oid in oids if self.keep_slot and not postgres.publication.member(oid)}
        if not (continued and assessment and assessment.faults.keys() <= {Fault.UNFINISHED_RECOVERY}):
            moved = set()  # these are more likely tables whose state was lost
        epoch = max(self._last_epoch(stored) + 1, int(time.time()))
        self._say_plan(fault, stored, slot, discovery, epoch, moved)
        for changes in held:
            self.say(f"{changes} will be {'given up' if self.discard_held else 'replayed first, at the next `run`'}.")
        loss = None
        if continued and not self.keep_slot:
            loss = f"The old slot's changes and messages since {Lsn(continued.confirm_lsn)} are given up."
            self.say(loss)

        provisioner = Provisioner(settings, postgres.publication, kafka.topics, self.registry)
        wire = partial(Wiring, settings, self.connections, postgres, kafka, self.registry, self.writer, provisioner)
        kafka.topics.ensure(internal_topics(settings))
        if stored:
            wire(stored.model_copy(update={"recovering": True}), tables).commit()
        provisioned = provisioner.provision(discovery, long_wait=True)
        if provisioned.locked:
            raise Fatal("A table is locked, and could not be published.", "run `walferry recover` again.")
        checkpoint = self._begin(continued, slot, epoch)
        carried = stored.model_dump(include=_CARRIED_OVER) if stored else {}
        carried["serial"] = max(carried.get("serial", 0), remap.highest_serial(remapped))
        carried["state_count"] = len(states)

        wiring = wire(resume.with_mask(checkpoint.model_copy(update=carried), settings), tables)
        beginning_at = f"Epoch {epoch} begins at {Lsn(checkpoint.confirm_lsn)}."
        wiring.journal.note("recovery", None, " ".join(filter(None, (beginning_at, fault, loss))))
        for state in remapped.values():
            wiring.captures.store(state)
        known = {each.table.oid for each in discovery.tables if each.table and each.state and each.state.seen}
        self._set_baselines(discovery, unpublished | moved | (known if is_exact else set()))
        wiring.catalog_watcher.apply(discovery, provisioned)
        for capture in wiring.captures.active.values():
            if self.discard_held and capture.state.hold:
                wiring.holds.discard(capture, backfill=self.backfill)
            if capture.state.oid in moved and capture.state.key:
                wiring.captures.plan_jobs(capture, Job(sweep=True))
            if capture.state.oid in moved and not (capture.entry.backfill or capture.state.is_outbox or self.backfill):
                wiring.captures.say_backfill_is_needed(capture)
        if stored and is_exact:
            wiring.note_failover(stored, self.identity)
        if self.backfill:
            _plan_repairs(wiring.captures)
        wiring.commit()
        self.say("Done. Start the connector with `walferry run`.")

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

    def _say_plan(
        self,
        fault: str | None,
        stored: Checkpoint | None,
        slot: Slot | None,
        discovery: Discovery,
        epoch: int,
        moved: set[int],
    ) -> None:
        name = self.settings.slot
        logs = [each for each in discovery.tables if each.table and each.log_reason]
        tables = sum(bool(each.table) for each in discovery.tables) - len(logs)
        is_takeover = not stored and any(each.state and each.state.takeover for each in discovery.tables)
        finding = fault or "The checkpoint fits this server and its slot."
        self.say(f"{finding} That is normal for a takeover from Debezium." if is_takeover else finding)
        self.say("Walferry will now:")
        if slot and self.keep_slot:
            self.say(f"  - go on from the slot {name}, which stands at {Lsn(slot.confirmed_lsn)};")
        else:
            self.say(f"  - {'drop the slot and make it again' if slot else 'make the slot'}: {name};")
        self.say(f"  - begin the epoch {epoch}, in the same topics and with the same keys;")
        if self.backfill:
            self.say(f"  - have {counted(tables, 'table')} backfilled and swept at the next `run`.")
        elif is_takeover and self.keep_slot:
            self.say("  - read no table again, since the topics have all that came before the slot's position.")
        elif moved:
            names = ", ".join(
                str(each.match.name) for each in discovery.tables if each.table and each.table.oid in moved
            )
            self.say(f"  - take over the topics of these tables, and read only those again: {names}.")
        else:
            self.say(
                "  - read no table again. What was written before the slot's position, and is not in Kafka, is lost."
            )
        if logs and not self.keep_slot:
            names = ", ".join(str(each.match.name) for each in logs)
            self.say(f"These are logs, whose missed changes are lost. `walferry backfill` sends their rows: {names}.")
        lacking = [each.match for each in discovery.tables if each.table and not _is_in_kafka(each, discovery)]
        if lacking and not self.backfill:
            names = ", ".join(str(match.name) for match in lacking)
            self.say(
                f"The topics of these tables may lack rows, so they are backfilled unless `backfill` is off: {names}."
            )
        if any(each.state and each.state.takeover for each in discovery.tables):
            self.say("Changes that Debezium has sent are skipped where its last records prove that.")
            if any(each.state and each.state.takeover and each.state.is_flat for each in discovery.tables):
                self.say(
                    "Flat rows show no position, so their changes since the slot's position may come again, in order."
                )
            if self.settings.reads_messages or self.settings.transaction_events:
                self.say(
                    "Any logical messages since the slot's position are sent again, and BEGIN or END events may be."
                )
        old = stored.slot if stored else self.settings.postgres.debezium_slot
        if old and old != name and self.postgres.server.slot(old):
            self.say(f"The old slot is left, and keeps WAL: SELECT pg_drop_replication_slot('{old}');")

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

    def _set_baselines(self, discovery: Discovery, left_alone: set[int]) -> None:
        """Keeps the catalog watcher from taking the new server for so many swapped tables."""
        for each in discovery.tables:
            state, table = each.state, each.table
            if not (state and table and each.mapping and each.member):
                continue
            # A table that is not whole in Kafka, or is new to the slot that is kept, is backfilled in any case.
            if _is_in_kafka(each, discovery) and table.oid not in left_alone:
                now = each.seen(each.member, state, discovery.ended_lsn)
                each.state = state.model_copy(update={"seen": remap.baseline(state.seen, now)})


def _moved_here(discovery: Discovery) -> set[int]:
    """The tables that are not captured, and whose topics have been written: by another connector, for all we know."""
    return {
        each.table.oid
        for each in discovery.tables
        if each.table and not each.is_captured and (each.state or each.match.topic in discovery.topics_to_adopt)
    }


def _is_in_kafka(discovered: DiscoveredTable, discovery: Discovery) -> bool:
    if not (state := discovered.state) or (state.takeover and state.takeover.lacks_rows):
        return False
    return bool(state.seen or state.is_outbox) or discovered.match.topic in discovery.topics_to_adopt


def _plan_repairs(captures: Captures) -> None:
    for capture in captures.active.values():
        if capture.published and capture.state.is_outbox:
            captures.say_events_may_be_missing(capture, "The stream has had a gap")
        elif capture.published:
            captures.plan_jobs(capture, Job(requested=True))
            if capture.state.key:
                captures.plan_jobs(capture, Job(sweep=True, requested=True))
