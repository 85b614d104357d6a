"""What a discovery finds: each table that the config asks for, tied to its stored state and its hidden columns."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from connector.config import Settings
from connector.errors import BadSetting, Fatal, raise_all
from connector.model.names import TableName
from connector.model.publication import PublicationMember
from connector.model.records import WantedTopic
from connector.model.tables import CatalogVersions, Table
from connector.state.tables import CaptureState, FrozenKey, Seen
from connector.tables import catalog_changes, columns, logs, problem_groups
from connector.tables.columns import Binding
from connector.tables.mapping import TableMapping
from connector.tables.selection import TableMatch


class Purpose(Enum):
    FIRST_START = auto()  # there is no checkpoint, so no topic may have records
    RUNNING = auto()  # there is a checkpoint. A new table's topic must be empty.
    RECOVERY = auto()  # a topic that has records and no state is taken over


@dataclass(eq=False)
class DiscoveredTable:
    match: TableMatch
    table: Table | None  # None once it is dropped
    state: CaptureState | None  # a new table gets its first one from provisioning
    previous_state: CaptureState | None = None  # of the topic that the table has gone to so far, if that is another
    binding: Binding | None = None
    mapping: TableMapping | None = None  # None if the table cannot be captured as it is
    problems: list[Fatal] = field(default_factory=list)  # for a table that is captured already, these hold it
    suspension: Fatal | None = None  # why a captured table must be out of the publication for now
    copies: list[int] = field(default_factory=list)  # tables that were left out for holding its hidden values
    member: PublicationMember | None = None  # set once it is published as it should be
    is_unchanged: bool = False  # since the discovery before

    @property
    def is_captured(self) -> bool:
        """Whether it was captured before this discovery."""
        return bool(self.state and self.state.captured)

    @property
    def wanted_topics(self) -> list[WantedTopic]:
        """An outbox's are made when their first events come."""
        entry = self.match.entry
        if entry.outbox:
            return []
        if self.state:
            return logs.wanted_topics(entry, self.state)
        is_keyed = bool(self.mapping and self.mapping.key)
        return [logs.wanted_topic(entry, self.match.to, is_keyed=is_keyed, is_log=bool(self.log_reason), pinned=None)]

    @property
    def log_reason(self) -> str | None:
        key = [column.name for column in self.mapping.key] if self.mapping else []
        return logs.reason(self.match.entry, self.match.to, key, self.state.log_reason if self.state else None)

    @property
    def key_schema(self) -> str | None:
        if self.state:
            return self.state.key.schema_text if self.state.key else None
        return self.mapping.key_schema if self.mapping else None

    def is_published_as_configured(self, member: PublicationMember | None) -> bool:
        if not member:
            return False
        where = self.match.entry.where
        if member.all_columns and not (member.filtered or where):
            return True
        seen = self.state and self.state.seen
        return bool(seen and (seen.membership, seen.where) == (member.version, where))

    def seen(self, member: PublicationMember, state: CaptureState, lsn: int) -> Seen:
        assert self.table and self.mapping
        key = [column.name for column in self.mapping.key]
        where = self.match.entry.where
        return catalog_changes.snapshot(self.table, self.mapping.layout, key, member, where, state, lsn)

    def first_state(self, partitions: int, key: FrozenKey | None, settings: Settings) -> CaptureState:
        assert self.table and self.mapping
        to, entry = self.match.to, self.match.entry
        particulars = f"{to.name} {self.table.oid}"
        if entry.partition_by:  # the hash is divided by this count, whatever the topic has
            partitions = min(partitions, entry.partitions or partitions)
        return CaptureState(
            id=hashlib.sha256(particulars.encode()).hexdigest()[:12],
            topic=to.topic,
            share=to.share,
            key_field=to.key_field,
            key_settings=entry.key_settings,
            outbox_topics={} if entry.outbox else None,
            log_reason=self.log_reason,
            topic_chosen=to.is_chosen,
            unrouted=to.value_namespace,
            table=self.match.name,
            oid=self.table.oid,
            phase="pending",
            partitions=partitions if key or logs.has_record_keys(entry) else 1,
            key=key,
            key_columns=self.mapping.key,
            keeps_rows=False,
            is_flat=bool(entry.flatten),
            format_settings=settings.format_settings,
        )


@dataclass
class Discovery:
    purpose: Purpose
    versions: CatalogVersions
    began_lsn: int  # where WAL stood before the tables were read
    ended_lsn: int  # and after
    tables: list[DiscoveredTable] = field(default_factory=list)
    refused: list[DiscoveredTable] = field(default_factory=list)
    problems: list[Fatal] = field(default_factory=list)  # these stop the connector
    skipped: dict[TableName, list[Fatal]] = field(default_factory=dict)  # these only keep a new table out
    wanted_by_name: set[TableName] = field(default_factory=set)  # those of the skipped tables that the config names
    warnings: list[str] = field(default_factory=list)
    left_out: list[tuple[TableName, str]] = field(default_factory=list)  # notes on columns that are rightly left out
    doubtful: list[tuple[TableName, str]] = field(default_factory=list)  # notes on columns that may be hidden ones
    missing_topics: set[str] = field(default_factory=set)  # that had been created before
    topics_to_adopt: dict[str, int] = field(default_factory=dict)  # they have records and no state: their partitions
    must_be_repeated: bool = False  # Kafka or the registry has refused a table, and no DDL will tell when that ends

    def raise_problems(self) -> None:
        raise_all(problem_groups.grouped(self.problems))

    def warn_of_missing_tables(self) -> None:
        """Under a config that is running, a missing table was skipped and then dropped. It is no typing mistake."""
        self.warnings += [each.problem for each in self.problems if isinstance(each, BadSetting)]
        self.problems = [each for each in self.problems if not isinstance(each, BadSetting)]

    def skip(self, discovered: DiscoveredTable, problems: list[Fatal]) -> None:
        """Leaves a new table out. If it would take over held changes, those would be lost, so the connector stops."""
        if discovered.previous_state and discovered.previous_state.hold:
            self.problems += problems
            return
        self.skipped[discovered.match.name] = problems
        if discovered.match.is_named:
            self.wanted_by_name.add(discovered.match.name)


def with_their_states(
    matches: Sequence[TableMatch], tables: Mapping[int, Table], states: Mapping[str, CaptureState]
) -> list[DiscoveredTable]:
    captured_by_oid = {state.oid: state for state in states.values() if state.captured}
    captured_by_name = {state.table: state for state in captured_by_oid.values()}
    last_by_oid = {state.oid: state for state in states.values()} | captured_by_oid
    bindings: dict[TableName, Binding] = {}
    # Where tables would get the same destination, its state stays with the one that has had it.
    owners = {match.destination: match for match in reversed(matches)}
    owners |= {m.destination: m for m in matches if m.destination in states and states[m.destination].table == m.name}
    found = []
    for match in matches:
        table = tables[match.info.oid] if match.info else None
        state = states.get(match.destination) if owners[match.destination] is match else None
        discovered = DiscoveredTable(match, table, state)
        found.append(discovered)
        if not table:
            continue
        if not discovered.is_captured:
            discovered.previous_state = captured_by_oid.get(table.oid) or captured_by_name.get(match.name)
        known = discovered.previous_state or discovered.state
        # The table also has the hidden columns of its ancestors, and those that it had under another topic.
        sources = [bindings[name] for name in match.inherits if table.info.parents and name in bindings]
        last = last_by_oid.get(table.oid)
        if last and last is not known:
            sources.append(columns.bind(match.entry, table, last.column_history))
        key = known.key_names if known else []
        history = known.column_history if known else ()
        discovered.binding = bindings[match.name] = columns.bind(match.entry, table, history, key, sources)
    return found
