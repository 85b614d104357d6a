"""Finds the encoder for a row, by the Relation message of the row's own time and never by today's catalog.

A schema is registered here just before its first row is encoded, so schemas are registered in the stream's order.

If we die here: a schema may be registered that no event has yet, and the next start gets the same id for it.
Shown by tests/system/tables/test_migrations.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from connector import pgoutput, ports
from connector.delivery.journal import Journal
from connector.errors import Fatal, Incompatible, MalformedMessage, TableBusy
from connector.events.encodings.avro.wire import fingerprint
from connector.events.formats import Format
from connector.events.plan import ColumnOptions, EncodingPlan, RecordLayout
from connector.events.transcoder import Transcoder
from connector.model.tables import Attribute, Column, ReplicaIdentity, RowType, Table
from connector.model.wal import TransactionInfo
from connector.state.tables import KeyColumn
from connector.tables import columns, evolution, keys, losses, relation_changes
from connector.tables.captures import Capture, Captures
from connector.tables.jobs import BACKFILL, SWEEP
from connector.tables.relation_watcher import RelationWatcher


@dataclass(frozen=True, slots=True)
class TableEncoder:
    """Encodes the rows of one row type for their topic."""

    topic: str
    transcoder: Transcoder
    capture: Capture
    row_type: RowType
    column_options: Mapping[str, ColumnOptions]
    plan: EncodingPlan


class _UncertainColumns(NamedTuple):
    """A row's values may belong to hidden columns. The doubt ends at `until_lsn`, taken after `table` was read."""

    until_lsn: int
    table: Table
    encoder: TableEncoder | None  # used until then; None if even the key is in doubt


class EncoderCache:
    def __init__(
        self,
        captures: Captures,
        format_: Format,
        database: str,
        server: ports.Server,
        catalog: ports.Catalog,
        registry: ports.SchemaRegistry,
        journal: Journal,
        *,
        is_shared_publication: bool,
    ) -> None:
        self._captures = captures
        self.format = format_
        self._database = database
        self._server = server
        self._catalog = catalog
        self._registry = registry
        self._journal = journal
        self._is_shared_publication = is_shared_publication  # we do not manage it, so it may have uncaptured tables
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
        self.by_oid: dict[int, TableEncoder] = {}

    def clear(self) -> None:
        for cache in (self.by_oid, self._reads, self._left_out, self._uncertain):
            cache.clear()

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
            for cache in (self.by_oid, self._left_out, self._uncertain, self._leaves):
                cache.pop(relation.oid, None)
        root = self._just_announced
        self._just_announced = relation
        if not (root and self._may_be_partition(relation, root)):
            return
        self._leaves[root.oid] = relation
        self.by_oid.pop(root.oid, None)
        self._uncertain.pop(root.oid, None)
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
        """None if the change is to be left out. Raises TableBusy while the catalog is older than the change."""
        commit_lsn = transaction.commit_lsn
        capture = self.capture(oid)
        if oid in self.by_oid or commit_lsn < self._left_out.get(oid, 0):
            return self.by_oid.get(oid)
        if not capture:
            self._leave_out(oid)
            return None
        uncertain = self._uncertain.get(oid)
        if uncertain and commit_lsn < uncertain.until_lsn:
            return uncertain.encoder
        leaf = self._leaves.get(oid)
        oids = (oid, leaf.oid) if leaf else (oid,)
        if any(self._catalog.is_altered_invisibly(each, transaction.xid or 0) for each in oids):
            raise TableBusy
        if leaf and oid == capture.state.oid:
            self._relation_watcher.partition(capture, leaf, transaction)
            if leaf.oid in self._narrow_partitions.get(oid, ()) and not capture.state.key:
                self._captures.plan_jobs(capture, BACKFILL)  # its deletes cannot be matched to rows
        self._leaves.pop(oid, None)
        if oid != capture.state.oid and not self._admits_other_table(capture, oid):
            self._left_out[oid] = float("inf")
            return None
        row_type, table = self._row_type_and_table(capture, oid, commit_lsn)
        if uncertain and uncertain.table.row_type == row_type:
            # No Relation message has come since `uncertain.table` was read, so that table describes this row.
            column_options = capture.column_options(uncertain.table)
        else:
            column_options = capture.streamed_options(row_type, table, commit_lsn)
        if commit_lsn < capture.state.since_lsn and self._is_outdated(capture, row_type, table, column_options):
            self._leave_to_backfill(capture, oid)
            return None
        return self._streamed_encoder(capture, row_type, table, column_options, transaction)

    def note_truncate(self, capture: Capture, oid: int) -> None:
        """The table that was truncated under this capture's name may be another capture's."""
        if oid != capture.state.oid:
            if owner := self._captures.with_oid(oid):
                self._captures.truncated(owner)
            self._admits_other_table(capture, oid)

    def for_read(self, capture: Capture, table: Table) -> TableEncoder:
        encoder, attributes = self._reads.get(capture.state.topic, (None, None))
        if not encoder or (encoder.row_type, attributes) != (table.row_type, table.attributes):
            encoder = self._new_encoder(capture, table.row_type, table, capture.column_options(table))
            self._reads[capture.state.topic] = encoder, table.attributes
        return encoder

    def _may_be_partition(self, relation: pgoutput.Relation, root: pgoutput.Relation) -> bool:
        """Order alone does not tell: a replay can put the Relation messages of unrelated tables next to each other."""
        above = self._captures.find(root.name, root.oid)
        if above and above.table and above.table.oid == root.oid and above.table.info.kind != "p":
            return False
        names = {column[1] for column in relation.columns}
        root_names = {column[1] for column in root.columns}
        return relation.oid != root.oid and names == root_names

    def _leave_out(self, oid: int) -> None:
        self._left_out[oid] = float("inf")
        if not self._is_shared_publication and oid not in self._reported:
            self._reported.add(oid)
            name = self._relations[oid].name
            self._journal.note("table_skipped", name, f"Changes of {name} are left out: it is not in `tables`")

    def _admits_other_table(self, capture: Capture, oid: int) -> bool:
        """Whether to send changes of another table that has the captured one's name.

        A table that no discovery has seen under that name may hold hidden values.
        """
        if any(seen.oid == oid for seen in capture.state.column_history):
            return True
        self._relation_watcher.other_table(capture, oid)
        return not self._captures.any_hides

    def _row_type_and_table(self, capture: Capture, oid: int, commit_lsn: int) -> tuple[RowType, Table | None]:
        """The change's row type, and its table as the catalog has it at that time or later."""
        row_type = self._row_type(self._relations[oid], capture)
        table = capture.table
        shows_all = not (row_type.identity is ReplicaIdentity.FULL or self.format.shows_constraints or capture.hides)
        may_be_newer = oid in self._unchecked and commit_lsn >= capture.discovered_lsn
        self._unchecked.discard(oid)
        if may_be_newer or not (shows_all and table and table.row_type == row_type):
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
        narrow = bool(self._narrow_partitions.get(row_type.oid))
        is_its_table = table is not None and table.oid == capture.state.oid
        if (
            table
            and is_its_table
            and capture.hides
            and self._relation_watcher.hidden_names(capture, row_type, table, transaction)
        ):
            self._reads.pop(capture.state.topic, None)
        present = capture.column_options(table) if table else {}
        # No further Relation message need come for the table's present row type, so doubt about its columns must end
        # at an LSN. That LSN is taken before any backfill is planned.
        until_lsn = None
        if table and table.row_type == row_type and present != column_options:
            until_lsn = self._server.present_lsn()
        encoder = None
        if (
            table
            and _hides_key(capture, row_type, table, column_options)
            and not _hides_key(capture, table.row_type, table, present)
        ):
            self._captures.plan_jobs(capture, BACKFILL, SWEEP)
        else:
            encoder = self._new_encoder(capture, row_type, table, column_options, doubts_old_nulls=narrow)
        if encoder and table and is_its_table:
            is_present = table.row_type == row_type and present == column_options
            layout = (
                encoder.plan.value if is_present else self.format.value_layout(encoder.topic, table.row_type, present)
            )
            self._relation_watcher.columns(capture, row_type, encoder.plan.value, table, layout, transaction)
        if table and until_lsn is not None:
            self._uncertain[row_type.oid] = _UncertainColumns(until_lsn, table, encoder)
        elif encoder:
            self.by_oid[row_type.oid] = encoder
        else:
            self._left_out[row_type.oid] = float("inf")  # until the next migration's Relation message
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
        try:
            capture.key(row_type, table)
        except Fatal:
            return True
        if not (now := capture.table):
            return False
        topic = capture.state.topic
        layout = self.format.value_layout(topic, row_type, column_options)
        present = self.format.value_layout(topic, now.row_type, capture.column_options(now))
        return evolution.is_outdated(capture.state, layout, present)

    def _leave_to_backfill(self, capture: Capture, oid: int) -> None:
        state = capture.state
        self._left_out[oid] = state.since_lsn
        message = (
            f"Changes of {state.table} from before its migration do not fit {state.topic}, and are left to a backfill"
        )
        self._journal.note("table_skipped", state.table, message)
        self._captures.plan_jobs(capture, BACKFILL, SWEEP)

    def _new_encoder(
        self,
        capture: Capture,
        row_type: RowType,
        table: Table | None,
        column_options: Mapping[str, ColumnOptions],
        *,
        doubts_old_nulls: bool = False,
    ) -> TableEncoder:
        state = capture.state
        key = capture.key(row_type, table)
        keys.check_shown(state.table, key, column_options)
        value = self.format.value_layout(state.topic, row_type, column_options)
        types = evolution.next_types(state, row_type, value, column_options)
        key_layout = self._key_layout(capture, row_type, key)
        try:
            schema_id = self._registry.register(f"{state.topic}-value", value.schema)
        except Incompatible:
            raise evolution.refused(state, row_type, value) from None
        if schema_id != state.value_schema_id:
            self._journal.note("schema", state.table, f"Events in {state.topic} now have the schema {schema_id}")
        changes: dict[str, Any] = {"own_types": state.own_types | columns.user_defined_types(row_type)}
        if schema_id not in state.value_schemas:
            changes["value_schemas"] = state.value_schemas | {schema_id: fingerprint(value.schema)}
        if state.key and row_type.oid == state.oid:
            changes["key_columns"] = key
        self._captures.update(capture, types=types, written=True, value_schema_id=schema_id, **changes)
        plan = EncodingPlan(
            topic=state.topic,
            partitions=state.partitions,
            database=self._database,
            table=row_type.name,
            width=len(row_type.columns),
            value=value,
            value_schema_id=schema_id,
            key=key_layout,
            key_schema_id=state.key.schema_id if state.key else 0,
            doubts_old_nulls=doubts_old_nulls,
        )
        return TableEncoder(state.topic, Transcoder(plan), capture, row_type, column_options, plan)

    def _key_layout(self, capture: Capture, row_type: RowType, key: tuple[KeyColumn, ...]) -> RecordLayout | None:
        state = capture.state
        if not (frozen := state.key):
            return None
        if self._registry.schema(frozen.schema_id) != frozen.schema_text:
            losses.key_schema_id(state, self._registry, is_empty=False)
        return self.format.key_layout(frozen.schema_text, row_type, [column.name for column in key])


def _hides_key(capture: Capture, row_type: RowType, table: Table, column_options: Mapping[str, ColumnOptions]) -> bool:
    return capture.hides and any(
        column_options.get(c.name, ColumnOptions()).hides for c in capture.key(row_type, table)
    )
