"""Acts on DDL that Relation messages show, and that two discoveries would miss. tables/relation_changes.py detects it.

It plans a backfill or a sweep, or notes what it saw in the table's state for the next discovery. Either
commits with the change that showed it. So if we die here, that change comes again.

Shown by tests/system/tables/test_undone_migrations.py.
"""

from collections.abc import Sequence

from connector import pgoutput, ports
from connector.delivery.journal import Journal
from connector.events.plan import ColumnOptions, RecordLayout
from connector.model.tables import RowType, Table
from connector.model.wal import TransactionInfo
from connector.state.journal import JournalEvent
from connector.state.tables import Job, Withheld
from connector.tables import catalog_changes, column_numbers, relation_changes
from connector.tables.captures import Capture, Captures
from connector.tables.jobs import BACKFILL, SWEEP


class RelationWatcher:
    def __init__(self, captures: Captures, catalog: ports.Catalog, journal: Journal) -> None:
        self._captures = captures
        self._catalog = catalog
        self._journal = journal

    def columns(
        self,
        capture: Capture,
        row_type: RowType,
        layout: RecordLayout,
        table: Table,
        present: RecordLayout,
        transaction: TransactionInfo,
        numbers: Sequence[set[int]] | None,
    ) -> None:
        """Compares a streamed change (`row_type`, `layout`) with the catalog's later view (`table`, `present`).

        A held change has the `numbers` that its columns can have.
        """
        state = capture.state
        fields = catalog_changes.field_names(layout)
        earlier = relation_changes.columns_before(state, row_type.oid, transaction.commit_lsn)
        numbers = numbers or column_numbers.likely_numbers(row_type.column_names, table, earlier, transaction.xid or 0)
        differs = relation_changes.rows_differ(row_type, fields, numbers, table, catalog_changes.field_names(present))
        if not (differs or state.key):
            seen = {number for each in state.column_history if each.oid == table.oid for number in each.columns}
            differs = relation_changes.has_passing_column(row_type, fields, numbers, table, seen)
        if differs:
            message = f"Changes of {state.table} came with other columns than it has now"
            self._repair(capture, "columns_changed", message, BACKFILL)
        elif state.seen and (unseen := relation_changes.unseen_fields(row_type, fields, numbers, table, state.seen)):
            self._captures.update(capture, streamed_fields=tuple(sorted({*state.streamed_fields, *unseen})))
            self._captures.to_rediscover.add(state.destination)
        numbered = table.streamed_names
        key = [numbered.get(column.number, "") for column in state.key_columns]
        if relation_changes.key_was_away(row_type, key, table, earlier):
            message = f"The key of {state.table} was dropped for a while, so two rows may have had the same one"
            self._repair(capture, "columns_changed", message, BACKFILL, SWEEP)

    def hidden_names(self, capture: Capture, row_type: RowType, table: Table, transaction: TransactionInfo) -> bool:
        """Keeps a column hidden that once had a hidden name, even if the catalog watcher missed that.

        Returns whether it found a new such column.
        """
        state = capture.state
        live = table.streamed_names
        earlier = relation_changes.columns_before(state, row_type.oid, transaction.commit_lsn)
        likely = column_numbers.likely_numbers(row_type.column_names, table, earlier, transaction.xid or 0)
        present = capture.column_options(table)
        numbers = dict(state.numbers)
        withheld = dict(state.withheld)
        for name, candidates in zip(row_type.column_names, likely, strict=True):
            if not capture.wanted.get(name, ColumnOptions()).hides:
                continue
            for number in candidates & live.keys():
                is_hidden = present.get(live[number], ColumnOptions()).hides
                if is_hidden and live[number] != name:
                    continue
                if len(candidates) == 1 and numbers.get(name) not in live:
                    numbers[name] = number  # also if its name hides it now, since a rename may come at any moment
                elif not is_hidden:
                    withheld[number] = Withheld(why="suspect", hidden=(name,), name=live[number])
        is_new = (numbers, withheld) != (state.numbers, state.withheld)
        if is_new:
            self._captures.update(capture, numbers=numbers, withheld=withheld)
            self._captures.to_rediscover.add(state.destination)
        return is_new

    def other_table(self, capture: Capture, oid: int) -> None:
        """A change came under the captured table's name, from a table that the catalog watcher has not seen there."""
        message = f"Changes of another table came under the name {capture.state.table}"
        for each in filter(None, (capture, self._captures.with_oid(oid))):
            self._repair(each, "table_swapped", message, BACKFILL, SWEEP)
        # With an absence or a fault, a discovery has already found that the table cannot be captured.
        is_known = capture.fault and capture.table and capture.table.oid == oid
        if not (capture.state.absence or is_known):
            self._captures.to_rediscover.add(capture.state.destination)

    def partition(self, capture: Capture, leaf: pgoutput.Relation, transaction: TransactionInfo) -> None:
        """Call when the current change is to a row of the partition `leaf`."""
        state = capture.state
        if not state.seen:
            return
        key = set(state.key_names)
        if relation_changes.lacks_key(leaf, key):
            message = f"For a while, the replica identity of {leaf.name} lacked the key of {state.table}"
            self._repair(capture, "partition_identity", message, Job(partition=leaf.oid), SWEEP)
        known = state.seen.partitions.get(leaf.oid)
        if known and known.since_lsn <= transaction.commit_lsn:
            return  # the catalog watcher sees whatever happens to the partition from `since_lsn` on
        if capture.table and capture.table.is_keyed_by_partitions and not relation_changes.shows_its_index(leaf):
            message = f"{leaf.name} may have been without its key for a while"
            self._repair(capture, "partition_identity", message, Job(partition=leaf.oid), SWEEP)
        if leaf_capture := self._captures.with_oid(leaf.oid):
            message = f"{leaf_capture.state.table} was a partition of {state.table} for a while"
            self._repair(leaf_capture, "partition_detached", message, BACKFILL, SWEEP)
        table = self._catalog.tables([leaf.oid], with_partitions=False).get(leaf.oid)
        if not table or state.oid not in table.info.ancestors:
            self._truncated(
                capture, "partition_detached", f"{leaf.name} had rows of {state.table}, and is gone from it"
            )
        elif not known:
            partitions = state.seen.partitions | {leaf.oid: relation_changes.as_streamed(table, transaction.commit_lsn)}
            self._captures.update(capture, seen=state.seen.model_copy(update={"partitions": partitions}))
            self._captures.to_rediscover.add(state.destination)
        elif not table.is_as_created:
            self._truncated(capture, "partition_truncated", f"{leaf.name} may have lost rows since they were streamed")
        if table and table.is_as_created and relation_changes.was_made_by(table, transaction.xid or 0):
            self._captures.may_be_truncated(capture)

    def _truncated(self, capture: Capture, event: JournalEvent, message: str) -> None:
        self._journal.note_once(event, capture.state.table, message)
        self._captures.truncated(capture)

    def _repair(self, capture: Capture, event: JournalEvent, message: str, *jobs: Job) -> None:
        if not (capture.state.jobs or capture.state.absence):  # else the catalog watcher has journaled the cause
            self._journal.note_once(event, capture.state.table, message)
        self._captures.plan_jobs(capture, *jobs)
