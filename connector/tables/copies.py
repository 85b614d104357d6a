"""Keeps a pattern from capturing a table that holds the hidden values of another, such as a backup or a swap's copy.

Shown by tests/system/tables/test_hidden_columns.py.
"""

from collections.abc import Mapping, Sequence

from connector.errors import Fatal
from connector.state.tables import CaptureState
from connector.tables import columns, hidden_columns
from connector.tables.discovered import DiscoveredTable


class CopyDetector:
    def __init__(self, tables: Sequence[DiscoveredTable], states: Mapping[str, CaptureState]) -> None:
        self._tables = tables
        originals = {
            destination: hidden_columns.hidden_table(state, state.table, None, ())
            for destination, state in states.items()
        }
        for each in tables:
            if each.binding and (names := columns.hidden_now(each.match.entry, each.binding)):
                originals[each.match.destination] = hidden_columns.hidden_table(
                    each.state, each.match.name, each.table, names
                )
        self._originals = {destination: table for destination, table in originals.items() if table.hidden_names}

    def refusal(self, discovered: DiscoveredTable) -> Fatal | None:
        """Why a table that the config does not name, and that is new to its topic, must not be captured.

        A copy is noted in its original's `copies`, so that it is still known after either of them has changed.
        """
        match, table, state = discovered.match, discovered.table, discovered.state
        if not (table and discovered.binding) or match.is_named:
            return None
        if state and state.captured and state.oid == table.oid:
            return None
        hidden = columns.hidden_now(match.entry, discovered.binding)
        # A table that is made again as it was shows no name that its topic has not shown.
        shown = {column.name for column in state.seen.columns.values()} if state and state.seen else None
        is_as_before = shown == set(table.row_type.column_names)
        for destination, original in self._originals.items():
            if destination == match.destination or original.name in match.inherits:
                continue
            if is_as_before and table.oid not in original.oids:
                continue
            if hidden_columns.is_copy_of(table, hidden, original):
                for each in self._tables:
                    if each.match.destination == destination:
                        each.copies.append(table.oid)
                return hidden_columns.as_a_problem(table, original)
        return None

    def note_skipped(self, skipped: DiscoveredTable) -> None:
        """A descendant keeps its ancestors' hidden values if it stops inheriting, and a skipped one has no state."""
        if not (skipped.table and skipped.match.inherits):
            return
        for each in self._tables:
            if each.match.name in skipped.match.inherits and hidden_columns.hidden_names(each.match.entry):
                each.copies.append(skipped.table.oid)
