"""Finds the encoder for a row, by the Relation message of the row's own time and never by today's catalog.

A held change is described at its own time too, and gets its encoder when it is replayed.

Shown by tests/system/tables/test_migrations.py.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from connector import pgoutput, ports
from connector.errors import MalformedMessage, TableBusy, TableError
from connector.events.plan import ColumnOptions, OptionsByColumn
from connector.model.tables import Attribute, Column, ReplicaIdentity, RowType, Table
from connector.model.wal import TransactionInfo
from connector.state.holds import HeldRelation
from connector.tables import column_numbers, columns, evolution, held_relations, relation_changes
from connector.tables.captures import Capture
from connector.tables.encoder_factory import EncoderFactory, TableEncoder
from connector.tables.jobs import BACKFILL, SWEEP
from connector.tables.layouts import Layouts
from connector.tables.relation_watcher import RelationWatcher


class _UncertainColumns(NamedTuple):
    """A row's values may belong to hidden columns. The doubt ends at `until_lsn`, taken after `table` was read."""

    until_lsn: int
    table: Table
    encoder: TableEncoder | None  # used until then; None if even the key is in doubt


class _HeldDescription(NamedTuple):
    """It holds for the changes that commit below `until_lsn`. From there on, `table` describes them."""

    relation: HeldRelation | None  # None if they are left out
    until_lsn: float = float("inf")
    table: Table | None = None


class _ReplayEncoder(NamedTuple):
    relation: HeldRelation
    encoder: TableEncoder | None
    until_lsn: float = float("inf")


class EncoderCache:
    def __init__(
        self,
        factory: EncoderFactory,
        server: ports.Server,
        catalog: ports.Catalog,
    ) -> None:
        self._factory = factory
        self._captures = captures = factory.captures
        self.format = factory.format
        self._server = server
        self._catalog = catalog
        self._journal = journal = factory.journal
        # One that we do not manage may have uncaptured tables.
        self._is_shared_publication = not factory.settings.postgres.manage_publication
        self._relations: dict[int, pgoutput.Relation] = {}
        self._message_numbers: dict[int, bytes] = {}
        self._unchecked: set[int] = set()  # announced, and not yet compared with the catalog
        self._types: dict[int, pgoutput.Type] = {}
        self._relation_watcher = RelationWatcher(captures, catalog, journal)
        self._just_announced: pgoutput.Relation | None = None
        self._leaves: dict[int, pgoutput.Relation] = {}  # by root OID: the partition whose first row is next
        self._narrow_partitions: dict[int, set[int]] = {}  # by root OID
        self._left_out: dict[int, float] = {}  # by OID: changes that commit below this LSN are left out
        self._uncertain: dict[int, _UncertainColumns] = {}
        self._reported: set[int] = set()
        self._reads: dict[str, tuple[TableEncoder, tuple[Attribute, ...]]] = {}
        self._held: dict[int, _HeldDescription] = {}
        self._replays: dict[str, _ReplayEncoder] = {}  # by destination
        self.by_oid: dict[int, TableEncoder] = {}
        self.uncaptured: dict[int, None] = {}  # the OIDs of tables that are published, and not in `tables`

    def clear(self, kept: Container[str] = ()) -> None:
        """Forgets all encoders but those of the `kept` destinations. A table that has a hold must have none."""
        for oid, encoder in list(self.by_oid.items()):
            is_still_its_own = self._captures.find(self._relations[oid].name, oid) is encoder.capture
            if encoder.destination not in kept or encoder.capture.state.hold or not is_still_its_own:
                del self.by_oid[oid]
        for cache in (self._reads, self._left_out, self._uncertain, self._held, self._replays, self.uncaptured):
            cache.clear()

    def forget_held_tables(self) -> None:
        """Call when a hold has begun."""
        self.clear(kept=self._captures.active)

    def announce_relation(self, relation: pgoutput.Relation, number: bytes) -> None:
        """Records a Relation message. No encoder is built yet, since the relation may be a partition.

        A partition is announced right after its root, and its rows come as the root's.

        An equal message can follow a migration that gave the names to other columns. So only a replay of the very
        same message, which has the same `number`, keeps the cached encoder.
        """
        if (self._relations.get(relation.oid), self._message_numbers.get(relation.oid)) != (relation, number):
            self._relations[relation.oid] = relation
            self._message_numbers[relation.oid] = number
            self._unchecked.add(relation.oid)
            for cache in (self.by_oid, self._left_out, self._uncertain, self._held, self._leaves, self.uncaptured):
                cache.pop(relation.oid, None)
        root = self._just_announced
        self._just_announced = relation
        # A replay can put the Relation messages of unrelated tables next to each other.
        came_next = root and int.from_bytes(number) == int.from_bytes(self._message_numbers[root.oid]) + 1
        if not (root and came_next and self._may_be_partition(relation, root)):
            return
        self._leaves[root.oid] = relation
        for cache in (self.by_oid, self._uncertain, self._held):
            cache.pop(root.oid, None)
        if root.identity is ReplicaIdentity.FULL:
            narrow = self._narrow_partitions.setdefault(root.oid, set())
            if relation_changes.shows_its_index(relation):
                narrow.add(relation.oid)
            else:
                narrow.discard(relation.oid)

    def announce_type(self, type_: pgoutput.Type) -> None:
        self._types[type_.oid] = type_

    def capture(self, oid: int) -> Capture | None:
        self._just_announced = None
        if oid not in self._relations:
            raise MalformedMessage(f"a change came for the relation {oid} before its description")
        return self._captures.find(self._relations[oid].name, oid)

    def for_change(self, oid: int, transaction: TransactionInfo) -> TableEncoder | None:
        """None if the change is left out or held. Raises TableBusy while the catalog is older than the change."""
        commit_lsn = transaction.commit_lsn
        capture = self.capture(oid)
        if capture and capture.state.hold:
            return None
        if oid in self.by_oid or commit_lsn < self._left_out.get(oid, 0):
            return self.by_oid.get(oid)
        if not capture:
            self._leave_out(oid)
            return None
        uncertain = self._uncertain.get(oid)
        if uncertain and commit_lsn < uncertain.until_lsn:
            return uncertain.encoder
        if not self._admits(capture, oid, transaction):
            self._left_out[oid] = float("inf")
            return None
        row_type, table = self._row_type_and_table(capture, oid, commit_lsn)
        if uncertain and uncertain.table.row_type == row_type:
            # No Relation message has come since `uncertain.table` was read, so that table describes this row.
            column_options = capture.column_options(uncertain.table)
        else:
            column_options = capture.streamed_options(row_type, table, commit_lsn)
        if commit_lsn < capture.state.since_lsn and self._is_outdated(capture, row_type, table, column_options):
            self._left_out[oid] = capture.state.since_lsn
            self._leave_to_backfill(capture)
            return None
        return self._streamed_encoder(capture, row_type, table, column_options, transaction)

    def for_hold(self, capture: Capture, oid: int, transaction: TransactionInfo) -> HeldRelation | None:
        """As `for_change`, for a change that goes to the held topic. It raises no TableError."""
        commit_lsn = transaction.commit_lsn
        earlier = self._held.get(oid)
        if earlier and commit_lsn < earlier.until_lsn:
            return earlier.relation
        if not self._admits(capture, oid, transaction):
            self._held[oid] = _HeldDescription(None)
            return None
        row_type, table = self._row_type_and_table(capture, oid, commit_lsn, read_anew=True)
        numbers = None
        if earlier and earlier.table:
            numbers = [{number} for number in earlier.table.streamed_names]
            column_options = capture.column_options(earlier.table)
        else:
            if table:
                before = relation_changes.columns_before(capture.state, oid, commit_lsn)
                numbers = column_numbers.possible_numbers(row_type.column_names, table, before)
            column_options = capture.streamed_options(row_type, table, commit_lsn, numbers)
        self._note_hidden_names(capture, row_type, table, transaction)
        doubtful = set()
        if capture.entry.pattern.name and not capture.state.inherits:  # a pattern may name other tables' columns
            doubtful = columns.mistyped_hidden(capture.entry, capture.state.numbers, row_type.column_names)
        relation = HeldRelation(
            epoch=transaction.epoch,
            row_type=row_type,
            columns=held_relations.held_columns(row_type, numbers, column_options, doubtful),
            has_narrow_partition=bool(self._narrow_partitions.get(oid)),
        )
        self._held[oid] = _HeldDescription(relation)
        if table and numbers and table.row_type == row_type:
            is_certain = all(len(each) == 1 for each in numbers) and column_options == capture.column_options(table)
            if not is_certain:
                self._held[oid] = _HeldDescription(relation, self._server.present_lsn(), table)
        return relation

    def for_replay(
        self, capture: Capture, relation: HeldRelation, transaction: TransactionInfo, epoch: int
    ) -> TableEncoder | None:
        """None if the held change is left to a backfill. `epoch` is the present one."""
        state = capture.state
        commit_lsn = transaction.commit_lsn
        cached = self._replays.get(state.destination)
        if cached and cached.relation is relation and commit_lsn < cached.until_lsn:
            return cached.encoder
        row_type = relation.row_type
        # In another epoch, OIDs, column numbers and LSNs may be those of another server.
        is_same_epoch = relation.epoch == epoch
        numbers = held_relations.column_numbers(relation)
        table = None
        if is_same_epoch and numbers:
            table = self._catalog.tables([row_type.oid], with_partitions=False).get(row_type.oid)
        if table:
            table = replace(table, slots_xmin=None)  # the slot has passed these changes, so it says nothing of them
        present = capture.streamed_options(row_type, table, commit_lsn, numbers)
        if not table and row_type.oid == state.oid:
            present |= held_relations.hidden_by_number(relation, present, capture.entry, state)
        column_options = held_relations.replay_options(relation, present)

        is_older = is_same_epoch and commit_lsn < state.since_lsn
        if is_older and self._is_outdated(capture, row_type, table, column_options):
            self._leave_to_backfill(capture)
            self._replays[state.destination] = _ReplayEncoder(relation, None, state.since_lsn)
            return None
        encoder = None
        if _hides_key(capture, row_type, table, column_options) and not _hides_key(capture, row_type, table, present):
            self._leave_to_backfill(capture)
        else:
            narrow = relation.has_narrow_partition
            encoder = self._checked_encoder(
                capture, row_type, table, column_options, transaction, numbers, narrow=narrow
            )
        if encoder and not is_same_epoch:
            encoder = replace(encoder, may_fetch=False)
        self._replays[state.destination] = _ReplayEncoder(relation, encoder)
        return encoder

    def note_truncate(self, capture: Capture, oid: int) -> None:
        """The table that was truncated under this capture's name may be another capture's."""
        if oid != capture.state.oid:
            if owner := self._captures.with_oid(oid):
                self._captures.truncated(owner)
            self._admits_other_table(capture, oid)

    def for_read(self, capture: Capture, table: Table) -> TableEncoder:
        encoder, attributes = self._reads.get(capture.state.destination, (None, None))
        if not encoder or (encoder.row_type, attributes) != (table.row_type, table.attributes):
            encoder = self._factory.encoder(capture, table.row_type, table, capture.column_options(table))
            self._reads[capture.state.destination] = encoder, table.attributes
        return encoder

    def _may_be_partition(self, relation: pgoutput.Relation, root: pgoutput.Relation) -> bool:
        above = self._captures.find(root.name, root.oid)
        if above and above.table and above.table.oid == root.oid and above.table.info.kind != "p":
            return False
        names = {column[1] for column in relation.columns}
        root_names = {column[1] for column in root.columns}
        return relation.oid != root.oid and names == root_names

    def _leave_out(self, oid: int) -> None:
        self.uncaptured[oid] = None
        if not self._is_shared_publication and oid not in self._reported:
            self._reported.add(oid)
            name = self._relations[oid].name
            self._journal.note("table_skipped", name, f"Changes of {name} are left out: it is not in `tables`")

    def _admits(self, capture: Capture, oid: int, transaction: TransactionInfo) -> bool:
        """Whether the change is one of this capture. It also acts on what the change shows of a partition."""
        leaf = self._leaves.get(oid)
        oids = (oid, leaf.oid) if leaf else (oid,)
        if any(self._catalog.is_altered_invisibly(each, transaction.xid or 0) for each in oids):
            raise TableBusy
        if leaf and oid == capture.state.oid:
            self._relation_watcher.partition(capture, leaf, transaction)
            if leaf.oid in self._narrow_partitions.get(oid, ()) and not capture.state.key:
                self._captures.plan_jobs(capture, BACKFILL)  # its deletes cannot be matched to rows
        self._leaves.pop(oid, None)
        return oid == capture.state.oid or self._admits_other_table(capture, oid)

    def _admits_other_table(self, capture: Capture, oid: int) -> bool:
        """Whether to send changes of another table that has the captured one's name.

        A table that no discovery has seen under that name may hold hidden values.
        """
        if any(seen.oid == oid for seen in capture.state.column_history):
            return True
        self._relation_watcher.other_table(capture, oid)
        return not self._captures.any_hides

    def _row_type_and_table(
        self, capture: Capture, oid: int, commit_lsn: int, *, read_anew: bool = False
    ) -> tuple[RowType, Table | None]:
        """The change's row type, and its table as the catalog has it at that time or later."""
        row_type = self._row_type(self._relations[oid], capture)
        table = capture.table
        shows_all = not (row_type.identity is ReplicaIdentity.FULL or self.format.shows_constraints or capture.hides)
        may_be_newer = oid in self._unchecked and commit_lsn >= capture.discovered_lsn
        if not read_anew:  # when the hold ends, the stream's own encoder has yet to be checked
            self._unchecked.discard(oid)
        if read_anew or may_be_newer or not (shows_all and table and table.row_type == row_type):
            table = self._catalog.tables([oid], with_partitions=False).get(oid)
        if later := table or capture.table:
            row_type = row_type.completed_by(later.row_type)
        return row_type, table

    def _streamed_encoder(
        self,
        capture: Capture,
        row_type: RowType,
        table: Table | None,
        column_options: Mapping[str, ColumnOptions],
        transaction: TransactionInfo,
    ) -> TableEncoder | None:
        self._note_hidden_names(capture, row_type, table, transaction)
        present = capture.column_options(table) if table else {}
        # No further Relation message need come for the table's present row type, so doubt about its columns must end
        # at an LSN. That LSN is taken before any backfill is planned.
        until_lsn = None
        if table and table.row_type == row_type and present != column_options:
            until_lsn = self._server.present_lsn()
        narrow = bool(self._narrow_partitions.get(row_type.oid))
        encoder = self._checked_encoder(capture, row_type, table, column_options, transaction, None, narrow=narrow)
        if table and until_lsn is not None:
            self._uncertain[row_type.oid] = _UncertainColumns(until_lsn, table, encoder)
        elif encoder:
            self.by_oid[row_type.oid] = encoder
        else:
            self._left_out[row_type.oid] = float("inf")  # until the next migration's Relation message
        return encoder

    def _note_hidden_names(
        self, capture: Capture, row_type: RowType, table: Table | None, transaction: TransactionInfo
    ) -> None:
        if not (table and table.oid == capture.state.oid and capture.hides):
            return
        if self._relation_watcher.hidden_names(capture, row_type, table, transaction):
            self._reads.pop(capture.state.destination, None)
            self._replays.pop(capture.state.destination, None)

    def _checked_encoder(
        self,
        capture: Capture,
        row_type: RowType,
        table: Table | None,
        column_options: OptionsByColumn,
        transaction: TransactionInfo,
        numbers: Sequence[set[int]] | None,
        *,
        narrow: bool,
    ) -> TableEncoder | None:
        """Plans a backfill if the events differ from what the table would give now. None if the key is in doubt."""
        present = capture.column_options(table) if table else {}
        if (
            table
            and _hides_key(capture, row_type, table, column_options)
            and not _hides_key(capture, table.row_type, table, present)
        ):
            self._captures.plan_jobs(capture, BACKFILL, SWEEP)
            return None
        possible = numbers
        if table and not numbers and table.row_type.column_names != row_type.column_names:
            before = relation_changes.columns_before(capture.state, row_type.oid, transaction.commit_lsn)
            possible = column_numbers.possible_numbers(row_type.column_names, table, before)
        encoder = self._factory.encoder(
            capture, row_type, table, column_options, doubts_old_nulls=narrow, numbers=possible
        )
        if table and table.oid == capture.state.oid and not encoder.outbox:
            layout = encoder.plan.value
            is_present = table.row_type == row_type and present == column_options
            now = layout if is_present else self._layouts(capture).value(table.row_type, present)
            self._relation_watcher.columns(capture, row_type, layout, table, now, transaction, numbers)
        return encoder

    def _row_type(self, relation: pgoutput.Relation, capture: Capture) -> RowType:
        remembered = capture.state.own_types
        streamed = (
            Column(name, self._catalog.column_type(oid, modifier, remembered, self._types.get(oid)), in_identity)
            for in_identity, name, oid, modifier in relation.columns
        )
        return RowType(relation.oid, relation.name, relation.identity, tuple(streamed))

    def _is_outdated(
        self, capture: Capture, row_type: RowType, table: Table | None, column_options: Mapping[str, ColumnOptions]
    ) -> bool:
        """Whether rows from before a new topic or field still have the key or type conflict that it was to resolve."""
        if capture.state.log_reason:  # no backfill can take the place of its events
            return False
        try:
            capture.key(row_type, table)
        except TableError:
            return True
        if not (now := capture.table):
            return False
        layouts = self._layouts(capture)
        present = layouts.value(now.row_type, capture.column_options(now))
        return evolution.is_outdated(capture.state, layouts.value(row_type, column_options), present)

    def _layouts(self, capture: Capture) -> Layouts:
        return Layouts.of(self.format, capture.entry, capture.state)

    def _leave_to_backfill(self, capture: Capture) -> None:
        state = capture.state
        message = (
            f"Changes of {state.table} from before its migration do not fit {state.topic}, and are left to a backfill"
        )
        self._journal.note("table_skipped", state.table, message)
        self._captures.plan_jobs(capture, BACKFILL, SWEEP)


def _hides_key(capture: Capture, row_type: RowType, table: Table | None, column_options: OptionsByColumn) -> bool:
    hidden = {name for name, options in column_options.items() if options.hides}
    if capture.state.is_outbox:
        return False
    return bool(hidden) and any(column.name in hidden for column in capture.key(row_type, table))
