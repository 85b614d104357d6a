"""The tables that the config asks for, each tied to its stored state and to the hidden columns that it has."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from connector.errors import Fatal
from connector.events.plan import ColumnOptions, RecordLayout
from connector.model.names import TableName
from connector.model.publication import PublicationMember
from connector.model.records import TopicKind, WantedTopic
from connector.model.tables import Table
from connector.state.tables import KeyColumn, Seen, TopicState
from connector.tables import catalog_changes, columns, hidden_columns
from connector.tables.columns import Binding
from connector.tables.selection import TableMatch


@dataclass
class TableMapping:
    """What a table that can be captured comes to."""

    binding: Binding
    column_options: dict[str, ColumnOptions]
    layout: RecordLayout
    key: tuple[KeyColumn, ...]
    key_schema: str | None  # as a new topic would get it
    narrow_partition: Fatal | None


@dataclass(eq=False)
class DiscoveredTable:
    match: TableMatch
    table: Table | None  # None once it is dropped
    state: TopicState | None  # `establish` gives a new one its first
    mapping: TableMapping | None = None
    earlier: TopicState | None = None  # of the topic that the table goes to now, if that is another
    binding: Binding | None = None
    suspension: Fatal | None = None  # why a table that has flowed must be out of the publication for now
    copies: list[int] = field(default_factory=list)  # tables that were left out for holding its hidden values
    member: PublicationMember | None = None  # set once it is published as it should be

    def seen(self, member: PublicationMember, state: TopicState, lsn: int) -> Seen:
        assert self.table and self.mapping
        key = [column.name for column in self.mapping.key]
        return catalog_changes.snapshot(
            self.table, self.mapping.layout, key, member, self.match.entry.where, state, lsn
        )

    @property
    def wanted_topic(self) -> WantedTopic:
        keyed = self.state.key if self.state else self.mapping and self.mapping.key
        kind = TopicKind.KEYED if keyed else TopicKind.KEYLESS
        return WantedTopic(self.match.topic, kind, self.state.partitions if self.state else None)

    @property
    def key_schema(self) -> str | None:
        if self.state:
            return self.state.key.avro_schema if self.state.key else None
        return self.mapping.key_schema if self.mapping else None


def discovered_tables(
    matches: Iterable[TableMatch], tables: Mapping[int, Table], states: Mapping[str, TopicState]
) -> list[DiscoveredTable]:
    flowing = {state.oid: state for state in states.values() if state.captured}
    last_of = {state.oid: state for state in states.values()} | flowing
    flowing_by_name = {state.table: state for state in flowing.values()}
    by_name: dict[TableName, DiscoveredTable] = {}
    all_tables = []
    for match in matches:
        state, table = states.get(match.topic), tables[match.info.oid] if match.info else None
        all_tables.append(discovered := DiscoveredTable(match, table, state))
        if table:
            if not (state and state.captured):
                discovered.earlier = flowing.get(table.oid) or flowing_by_name.get(match.name)
            known = discovered.earlier or state
            above = (by_name.get(name) for name in match.inherits if table.info.parents)
            donors = [each.binding for each in above if each and each.binding]
            if (former := last_of.get(table.oid)) and former is not known:  # the same table, in another topic
                donors.append(columns.bind(match.entry, table, former.column_history))
            key = [column.name for column in known.key.columns] if known and known.key else []
            discovered.binding = columns.bind(match.entry, table, known.column_history if known else (), key, donors)
            by_name[match.name] = discovered
    return all_tables


def hidden_tables(
    all_tables: Iterable[DiscoveredTable], states: Mapping[str, TopicState]
) -> dict[str, hidden_columns.HiddenTable]:
    """By topic."""
    found = {topic: hidden_columns.hidden_table(state, state.table, None, ()) for topic, state in states.items()}
    for each in all_tables:
        if each.binding and (names := columns.hidden_now(each.match.entry, each.binding)):
            found[each.match.topic] = hidden_columns.hidden_table(each.state, each.match.name, each.table, names)
    return {topic: table for topic, table in found.items() if table.hidden_names}


def copy_problem(
    discovered: DiscoveredTable,
    originals: Mapping[str, hidden_columns.HiddenTable],
    all_tables: Iterable[DiscoveredTable],
) -> Fatal | None:
    """Why a table that the config does not name, and that is new to its topic, must not be captured."""
    match, table, state = discovered.match, discovered.table, discovered.state
    if not (table and discovered.binding) or match.is_named or (state and state.captured and state.oid == table.oid):
        return None
    hidden = columns.hidden_now(match.entry, discovered.binding)
    # A table that is made again as it was shows no name that its topic has not shown.
    shown = {column.name for column in state.seen.columns.values()} if state and state.seen else None
    is_as_before = shown == set(table.row_type.column_names)
    for topic, original in originals.items():
        if is_as_before and table.oid not in original.oids:
            continue
        if (
            topic != match.topic
            and original.name not in match.inherits
            and hidden_columns.is_copy_of(table, hidden, original)
        ):
            for each in all_tables:
                each.copies += [table.oid] if each.match.topic == topic else []
            return hidden_columns.as_a_problem(table, original)
    return None


def remember_skipped_descendant(descendant: DiscoveredTable, all_tables: Iterable[DiscoveredTable]) -> None:
    """It has no state of its own to keep its ancestors' hidden columns in, should it stop inheriting."""
    for each in all_tables if descendant.table and descendant.match.inherits else ():
        if (
            descendant.table
            and each.match.name in descendant.match.inherits
            and hidden_columns.hidden_names(each.match.entry)
        ):
            each.copies.append(descendant.table.oid)
