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
from connector.tables.selection import Choice


@dataclass
class Fit:
    """What a table that can be captured comes to."""

    binding: Binding
    column_options: dict[str, ColumnOptions]
    layout: RecordLayout
    key: tuple[KeyColumn, ...]
    key_schema: str | None  # as a new topic would get it
    weak_partition: Fatal | None


@dataclass(eq=False)
class Candidate:
    choice: Choice
    table: Table | None  # None once it is dropped
    state: TopicState | None  # `establish` gives a new one its first
    fit: Fit | None = None
    earlier: TopicState | None = None  # of the topic that the table goes to now, if that is another
    binding: Binding | None = None
    suspension: Fatal | None = None  # why a table that has flowed must be out of the publication for now
    copies: list[int] = field(default_factory=list)  # tables that were left out for holding its hidden values
    member: PublicationMember | None = None  # set once it is published as it should be

    def seen(self, member: PublicationMember, state: TopicState, lsn: int) -> Seen:
        assert self.table and self.fit
        key = [column.name for column in self.fit.key]
        return catalog_changes.see(self.table, self.fit.layout, key, member, self.choice.entry.where, state, lsn)

    @property
    def wanted_topic(self) -> WantedTopic:
        keyed = self.state.key if self.state else self.fit and self.fit.key
        kind = TopicKind.KEYED if keyed else TopicKind.KEYLESS
        return WantedTopic(self.choice.topic, kind, self.state.partitions if self.state else None)

    @property
    def key_schema(self) -> str | None:
        if self.state:
            return self.state.key.avro_schema if self.state.key else None
        return self.fit.key_schema if self.fit else None


def candidates_of(
    choices: Iterable[Choice], tables: Mapping[int, Table], states: Mapping[str, TopicState]
) -> list[Candidate]:
    flowing = {state.oid: state for state in states.values() if state.captured}
    last_of = {state.oid: state for state in states.values()} | flowing
    flowing_by_name = {state.table: state for state in flowing.values()}
    by_name: dict[TableName, Candidate] = {}
    candidates = []
    for choice in choices:
        state, table = states.get(choice.topic), tables[choice.info.oid] if choice.info else None
        candidates.append(candidate := Candidate(choice, table, state))
        if table:
            if not (state and state.captured):
                candidate.earlier = flowing.get(table.oid) or flowing_by_name.get(choice.name)
            known = candidate.earlier or state
            above = (by_name.get(name) for name in choice.inherits if table.info.parents)
            donors = [each.binding for each in above if each and each.binding]
            if (former := last_of.get(table.oid)) and former is not known:  # the same table, in another topic
                donors.append(columns.bind(choice.entry, table, former.column_history))
            key = [column.name for column in known.key.columns] if known and known.key else []
            candidate.binding = columns.bind(choice.entry, table, known.column_history if known else (), key, donors)
            by_name[choice.name] = candidate
    return candidates


def hidden_tables(
    candidates: Iterable[Candidate], states: Mapping[str, TopicState]
) -> dict[str, hidden_columns.HiddenTable]:
    """By topic."""
    found = {topic: hidden_columns.hidden_table(state, state.table, None, ()) for topic, state in states.items()}
    for each in candidates:
        if each.binding and (names := columns.hidden_now(each.choice.entry, each.binding)):
            found[each.choice.topic] = hidden_columns.hidden_table(each.state, each.choice.name, each.table, names)
    return {topic: table for topic, table in found.items() if table.hidden_names}


def copy_problem(
    candidate: Candidate, originals: Mapping[str, hidden_columns.HiddenTable], candidates: Iterable[Candidate]
) -> Fatal | None:
    """Why a table that the config does not name, and that is new to its topic, must not be captured."""
    choice, table, state = candidate.choice, candidate.table, candidate.state
    if not (table and candidate.binding) or choice.is_named or (state and state.captured and state.oid == table.oid):
        return None
    hidden = columns.hidden_now(choice.entry, candidate.binding)
    # A table that is made again as it was shows no name that its topic has not shown.
    shown = {column.name for column in state.seen.columns.values()} if state and state.seen else None
    is_as_before = shown == set(table.row_type.column_names)
    for topic, original in originals.items():
        if is_as_before and table.oid not in original.oids:
            continue
        if (
            topic != choice.topic
            and original.name not in choice.inherits
            and hidden_columns.is_copy_of(table, hidden, original)
        ):
            for each in candidates:
                each.copies += [table.oid] if each.choice.topic == topic else []
            return hidden_columns.as_a_problem(table, original)
    return None


def remember_skipped_heir(heir: Candidate, candidates: Iterable[Candidate]) -> None:
    """It has no state of its own to keep its ancestors' hidden columns in, should it stop inheriting."""
    for each in candidates if heir.table and heir.choice.inherits else ():
        if heir.table and each.choice.name in heir.choice.inherits and hidden_columns.hidden_names(each.choice.entry):
            each.copies.append(heir.table.oid)
