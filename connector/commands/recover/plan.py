"""What a recovery will do, and the words in which it says so before it begins. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from connector.config import Settings
from connector.model.names import counted
from connector.model.server import Slot
from connector.model.wal import Lsn
from connector.state.checkpoint import Checkpoint
from connector.tables.discovered import DiscoveredTable, Discovery


class Treatment(Enum):
    """What becomes of one table."""

    AS_AT_A_START = auto()  # the catalog watcher compares it with its state, and plans what repairs that needs
    MOVED = auto()  # it comes from another connector, so it is backfilled and swept
    REBASED = auto()  # its topic is taken to be whole, although its OID and storage may be new


def written_by_others(discovery: Discovery) -> set[int]:
    """The tables that are not captured, and whose topics have been written. Call before those topics are adopted."""
    return {
        each.table.oid
        for each in discovery.tables
        if each.table and not each.is_captured and (each.state or each.match.topic in discovery.topics_to_adopt)
    }


def treatment(
    discovered: DiscoveredTable, discovery: Discovery, *, has_moved: bool, is_exact: bool, is_new_to_slot: bool
) -> Treatment:
    if has_moved:
        return Treatment.MOVED
    is_continued = is_exact and discovered.state and discovered.state.seen
    if is_continued or is_new_to_slot or not _is_in_kafka(discovered, discovery):
        return Treatment.AS_AT_A_START
    return Treatment.REBASED


@dataclass(frozen=True)
class Plan:
    fault: str | None  # what keeps the stream from going on as it is
    stored: Checkpoint | None
    continued: Checkpoint | None  # the stored one, if it is of this database and slot
    slot: Slot | None
    keeps_slot: bool
    old_slot: str | None  # of another name, which is left behind
    epoch: int
    backfill: bool
    discovery: Discovery
    treatments: dict[int, Treatment]  # by OID

    @property
    def is_exact(self) -> bool:
        return bool(self.continued and self.keeps_slot)

    @property
    def loss(self) -> str | None:
        if not self.continued or self.keeps_slot:
            return None
        return f"The old slot's changes and messages since {Lsn(self.continued.confirm_lsn)} are given up."

    def tables(self, wanted: Treatment) -> list[DiscoveredTable]:
        return [each for each in self.discovery.tables if each.table and self.treatments[each.table.oid] is wanted]

    def lines(self, settings: Settings) -> Iterator[str]:
        tables = [each for each in self.discovery.tables if each.table]
        logs = [each for each in tables if each.log_reason]
        taken_over = [each.state for each in self.discovery.tables if each.state and each.state.takeover]
        is_takeover = bool(taken_over and not self.stored)
        finding = self.fault or "The checkpoint fits this server and its slot."
        yield f"{finding} That is normal for a takeover from Debezium." if is_takeover else finding
        yield "Walferry will now:"
        if self.slot and self.keeps_slot:
            yield f"  - go on from the slot {settings.slot}, which stands at {Lsn(self.slot.confirmed_lsn)};"
        else:
            yield f"  - {'drop the slot and make it again' if self.slot else 'make the slot'}: {settings.slot};"
        yield f"  - begin the epoch {self.epoch}, in the same topics and with the same keys;"
        if self.backfill:
            yield f"  - have {counted(len(tables) - len(logs), 'table')} backfilled and swept at the next `run`."
        elif is_takeover and self.keeps_slot:
            yield "  - read no table again, since the topics have all that came before the slot's position."
        elif moved := self.tables(Treatment.MOVED):
            yield f"  - take over the topics of these tables, and read only those again: {_names(moved)}."
        else:
            yield "  - read no table again. What was written before the slot's position, and is not in Kafka, is lost."

        if logs and not self.keeps_slot:
            names = _names(logs)
            yield f"These are logs, whose missed changes are lost. `walferry backfill` sends their rows: {names}."
        names = _names(each for each in tables if not _is_in_kafka(each, self.discovery))
        if names and not self.backfill:
            yield f"The topics of these tables may lack rows, so they are backfilled unless `backfill` is off: {names}."
        if taken_over:
            yield "Changes that Debezium has sent are skipped where its last records prove that."
        if any(state.is_flat for state in taken_over):
            yield "Flat rows show no position, so their changes since the slot's position may come again, in order."
        if taken_over and (settings.reads_messages or settings.transaction_events):
            yield "Any logical messages since the slot's position are sent again, and BEGIN or END events may be."
        if self.old_slot:
            yield f"The old slot is left, and keeps WAL: SELECT pg_drop_replication_slot('{self.old_slot}');"


def _is_in_kafka(discovered: DiscoveredTable, discovery: Discovery) -> bool:
    if not (state := discovered.state) or (state.takeover and state.takeover.lacks_rows):
        return False
    return bool(state.seen or state.is_outbox) or discovered.match.topic in discovery.topics_to_adopt


def _names(tables: Iterable[DiscoveredTable]) -> str:
    return ", ".join(str(each.match.name) for each in tables)
