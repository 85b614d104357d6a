"""Compares the config with the catalog, and then brings the topics and the publication in line.

`discovery` only reads, so tables that are refused leave nothing behind. If we die after `establish` and before
its outcome is stored, the next survey finds the same differences, and it comes before any row does.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from connector import ports
from connector.commands.recover import remap
from connector.config import Settings
from connector.errors import Fatal, Gap, Unlogged, UnsafeToPublish, collecting, raise_all
from connector.events.formats import format_of
from connector.events.plan import RecordLayout
from connector.model.names import TableName
from connector.model.publication import check_filter
from connector.model.records import TopicLog
from connector.model.tables import COMPOSITE, Table
from connector.state.tables import FrozenKey, TopicState
from connector.state.topics import InternalTopics
from connector.tables import (
    columns,
    eligibility,
    evolution,
    hidden_columns,
    keys,
    losses,
    problem_groups,
    schemas,
    selection,
)
from connector.tables.columns import Binding
from connector.tables.discovered import (
    DiscoveredTable,
    TableMapping,
    copy_problem,
    discovered_tables,
    hidden_tables,
    remember_skipped_descendant,
)
from connector.takeover import debezium

_TAKE_OVER = "to take over from Debezium, stop it and run `walferry recover --keep-slot --no-backfill`."


@dataclass
class Discovery:
    digest: object
    first_start: bool
    began_lsn: int  # where WAL stood before the tables were read
    lsn: int = 0  # and after
    tables: list[DiscoveredTable] = field(default_factory=list)
    refused: list[DiscoveredTable] = field(default_factory=list)
    problems: list[Fatal] = field(default_factory=list)
    skipped: dict[TableName, list[Fatal]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    left_out: list[tuple[TableName, str]] = field(default_factory=list)  # columns, as meant, in words
    doubtful: list[tuple[TableName, str]] = field(default_factory=list)  # columns that may be hidden ones
    missing_topics: set[str] = field(default_factory=set)  # that had been made before
    logs: dict[str, TopicLog] = field(default_factory=dict)  # of the topics that are new to this session
    lost_topics: dict[str, losses.Loss] = field(default_factory=dict)
    adopted: set[str] = field(default_factory=set)  # topics with records and no state
    locked: dict[int, str] = field(default_factory=dict)  # tables, and who has the lock
    batch_limit: int | None = None  # the least that a topic takes at once, in bytes


class Surveyor:
    def __init__(
        self,
        settings: Settings,
        server: ports.Server,
        catalog: ports.Catalog,
        publication: ports.Publication,
        topics: ports.Topics,
        reader: ports.Reader,
        registry: ports.SchemaRegistry,
    ) -> None:
        self._settings = settings
        self._format = format_of(settings)
        self._server = server
        self._catalog = catalog
        self._publication = publication
        self._topics = topics
        self._reader = reader
        self._registry = registry
        self._ready: dict[str, int] = {}  # topics that are made and checked, so that most surveys need no broker

    def lost_schemas(self, states: Iterable[TopicState], *, thorough: bool) -> list[losses.LostSchemas]:
        """A registry loses many at once, so a start looks at a few topics, and at all if one of those is hit."""
        captured = [state for state in states if state.captured]
        sample = captured if thorough else captured[: losses.SAMPLE_TOPICS]
        lost = losses.in_registry(sample, self._registry)
        return lost + (losses.in_registry(captured[len(sample) :], self._registry) if lost else [])

    def restore_key_schemas(self, discovery: Discovery, lost: Iterable[losses.LostSchemas]) -> None:
        """Comes before any other schema is registered, and in the order of the ids, to get the same ones if it can."""
        wanted = {discovered.match.topic: discovered for discovered in discovery.tables}
        keyed = [(s.key, s) for s in (each.state for each in lost if each.key) if s.key and s.topic in wanted]
        logs = self._topics.logs([state.topic for _, state in keyed]) if keyed else {}
        problems: list[Fatal] = []
        for key, state in sorted(keyed, key=lambda each: each[0].schema_id):
            with collecting(problems):
                schema_id = losses.key_schema_id(
                    state, self._registry, is_empty=losses.is_made_anew(state, logs.get(state.topic))
                )
                wanted[state.topic].state = state.model_copy(
                    update={"key": key.model_copy(update={"schema_id": schema_id})}
                )
        raise_all(problem_groups.grouped(problems))

    def digest(self, states: Mapping[str, TopicState]) -> object:
        """While this stays the same, so does a survey."""
        oids = {state.oid for state in states.values()}
        for seen in filter(None, (state.seen for state in states.values())):
            parts = (part for column in seen.columns.values() for part in column.type_parts)
            oids |= {int(part.removeprefix(COMPOSITE)) for part in parts if part.startswith(COMPOSITE)}
        return self._catalog.digest(oids)

    def discovery(self, states: Mapping[str, TopicState], *, first_start: bool, adopting: bool = False) -> Discovery:
        """`adopting`: a topic that has records and no state is taken over, and not refused."""
        discovery = self.look(states, first_start=first_start, adopting=adopting)
        raise_all(problem_groups.grouped(discovery.problems))
        return discovery

    def look(self, states: Mapping[str, TopicState], *, first_start: bool, adopting: bool = False) -> Discovery:
        """Goes on past problems, so that all can be told at once."""
        discovery = Discovery(self.digest(states), first_start, self._server.present_lsn())
        listing = self._catalog.listing()
        matches = selection.match_tables(self._settings, listing, states.values())
        names = {match.info.oid: match.name for match in matches if match.info}
        tables = self._catalog.tables(names, with_partitions=True)
        if tables.keys() != names.keys():
            return self.look(states, first_start=first_start, adopting=adopting)  # one was dropped just now
        discovery.lsn = self._server.present_lsn()
        takes_over = adopting and not states and self._settings.format == "debezium"
        unknown = [match.topic for match in matches if match.topic not in states]
        used = self._reader.ever_written(unknown) if takes_over else self._reader.with_records(unknown)
        messages = [InternalTopics.under(self._settings.topic_prefix).message]
        if first_start and (written := used or self._reader.with_records(messages)):
            raise Gap(
                f"There is no checkpoint, but the topic {written[0]} has records.",
                _TAKE_OVER if self._settings.format == "debezium" else None,
            )
        self._publication.read()
        with collecting(discovery.problems):
            self._publication.check(first_start=first_start or (adopting and not states))

        all_ready = all(match.topic in self._ready for match in matches)
        existing = self._ready if all_ready else self._topics.partition_counts()
        discovery.problems += selection.missing_tables(self._settings, listing, matches)
        discovery.warnings = [
            f"No table matches {text} yet" for text in selection.idle_patterns(self._settings, listing)
        ]
        claims = selection.TopicClaims(self._settings.topic_prefix, existing)
        all_tables = discovered_tables(matches, tables, states)
        originals = hidden_tables(all_tables, states)
        for discovered in all_tables:
            match, state = discovered.match, discovered.state
            copy = None if adopting and match.topic in used else copy_problem(discovered, originals, all_tables)
            if copy and state and state.captured:  # it has a captured table's name, which then counts as dropped
                discovery.skipped[match.name], discovered.table, copy = (
                    problem_groups.about(match.name, [copy]),
                    None,
                    None,
                )
            if not discovered.table and not (state and match.topic in existing):
                continue
            problems = (takes_over and self._leaf_topics(discovered)) or self._examine(discovered, names, discovery)
            if copy:
                problems, discovered.mapping = [copy], None
            with collecting(problems):
                if discovered.mapping and match.is_named and match.topic in used and adopting:
                    columns.check_hidden_are_found(match.entry, discovered.mapping.binding)
                claims.claim(match.topic, match.name)
                if match.topic in used and not adopting:
                    raise Fatal(
                        f"The topic {match.topic} has records that this connector did not write.",
                        f"give {match.name} another `topic`.",
                    )
                if match.topic in used and not problems:
                    discovered.state = self._adopted(discovered, existing[match.topic])
                    discovery.adopted.add(match.topic)
                elif not (state or problems):
                    self.check_schemas(discovered)
            (discovery.refused if problems else discovery.tables).append(discovered)
            # Someone else's new table must not stop the tables that already flow.
            is_asked_for = (first_start or takes_over) and not (match.inherits or copy)
            must_flow = (
                match.is_named or is_asked_for or (adopting and match.topic in used) or (state and state.captured)
            )
            if problems and not must_flow:
                discovery.skipped[match.name] = problem_groups.about(match.name, problems)
                remember_skipped_descendant(discovered, all_tables)
            else:
                discovery.problems += problem_groups.about(match.name, problems)
            if state and not problems and match.topic not in existing:
                discovery.missing_topics.add(match.topic)
        return discovery

    def check_schemas(self, discovered: DiscoveredTable) -> None:
        """Whether the registry would take the table as it is now."""
        topic, table, mapping, state = discovered.match.topic, discovered.table, discovered.mapping, discovered.state
        if not (table and mapping):
            return
        for part, text in {"value": mapping.layout.schema, "key": discovered.key_schema}.items():
            if not text or self._registry.would_take(f"{topic}-{part}", text):
                continue
            if part == "value" and state and state.types:
                raise evolution.refused(state, table.row_type, mapping.layout)
            raise Fatal(
                f"{discovered.match.name} is not compatible with the registry's schema for {topic}-{part}.",
                "give the table another `topic`. If nothing reads that subject, it can be deleted instead.",
            )

    def establish(self, discovery: Discovery, *, long_wait: bool = False) -> None:
        """Publishes the tables, makes their topics, and freezes the keys of new ones."""
        self._publish(discovery, long_wait=long_wait)
        if wanted := [each.wanted_topic for each in discovery.tables if each.match.topic not in self._ready]:
            counts, names = self._topics.ensure(wanted), [topic.name for topic in wanted]
            self._ready |= {name: counts[name] for name in names}
            discovery.batch_limit = self._topics.smallest_batch_limit(names)
            discovery.logs = self._topics.logs(names)
            states = [each.state for each in discovery.tables if each.state and each.state.topic in discovery.logs]
            discovery.lost_topics = losses.of_topics(states, discovery.logs, self._topics)
        for discovered in discovery.tables:
            if discovered.table and discovered.mapping and discovered.table.oid not in discovery.locked:
                discovered.member = self._publication.member(discovered.table.oid)
                discovered.state = discovered.state or self._first_state(
                    discovered, self._ready[discovered.match.topic]
                )

    def _publish(self, discovery: Discovery, *, long_wait: bool) -> None:
        mapping = {each.table.oid: (each, each.table) for each in discovery.tables if each.table and each.mapping}
        discovery.locked, refused = self._publication.set_tables(
            {oid: (table, discovered.match.entry.where) for oid, (discovered, table) in mapping.items()},
            {oid for oid, (discovered, table) in mapping.items() if self._is_published(discovered, table)},
            {
                oid
                for oid, (discovered, _) in mapping.items()
                if _may_stay_out(discovered, first_start=discovery.first_start)
            },
            long_wait=long_wait,
        )
        for oid, refusal in refused.items():
            discovered, _ = mapping[oid]
            if discovered.state and discovered.state.captured:
                discovered.mapping, discovered.suspension = None, refusal
            else:
                discovery.tables.remove(discovered)
                discovery.skipped[discovered.match.name] = [refusal]

    def _examine(
        self, discovered: DiscoveredTable, captured: Mapping[int, TableName], discovery: Discovery
    ) -> list[Fatal]:
        problems: list[Fatal] = []
        if not (table := discovered.table):
            return problems
        entry, flowing = discovered.match.entry, bool(discovered.state and discovered.state.captured)
        with collecting(problems):
            eligibility.check_publishable(table, captured)
            if (member := self._publication.member(table.oid)) and self._keeps_its_filter(discovered, table):
                check_filter(table, member.filter_columns)
            discovered.mapping = self._fit(discovered, table, discovery, flowing=flowing)
        # A stop would leave a harmful table published, and the application's writes failing.
        suspending = (UnsafeToPublish, Unlogged) if self._settings.postgres.manage_publication else Unlogged
        if problems and flowing and isinstance(problems[0], suspending):
            discovered.suspension = problems[0]
            return []
        try:
            self._publication.check_table(table, entry.where)
        except Fatal as problem:  # a table that must not be published as it is gets that fix only after the other
            problems.append(
                problem if discovered.mapping else Fatal(problem.problem, f"only after that: {problem.fix}")
            )
        if entry.backfill and not flowing:
            with collecting(problems):
                eligibility.check_readable(table)
        return problems

    def _keeps_its_filter(self, discovered: DiscoveredTable, table: Table) -> bool:
        return not self._settings.postgres.manage_publication or self._is_published(discovered, table)

    def _fit(self, discovered: DiscoveredTable, table: Table, discovery: Discovery, *, flowing: bool) -> TableMapping:
        match, entry, binding = discovered.match, discovered.match.entry, discovered.binding
        assert binding
        for name in columns.absent(entry, binding) if match.is_named and not match.inherits else ():
            discovery.warnings.append(f'The config names the column "{name}", and {table.name} has none such yet')
        column_options = columns.present_options(columns.configured(self._settings, entry), binding)
        key = keys.key_columns(table, columns.chosen_key(entry, table, binding.numbers))
        names = [column.name for column in key]
        narrow_partition = eligibility.narrow_partition(table, names, filtered=bool(entry.where))
        if narrow_partition and not flowing:
            raise narrow_partition
        keys.check_key(table, key)
        keys.check_shown(table.name, key, column_options)
        layout = self._format.value_layout(match.topic, table.row_type, column_options)
        _note_left_out(discovery, match.name, binding, layout)
        key_schema = self._format.first_key_schema(match.topic, table.row_type, names, column_options) if key else None
        return TableMapping(binding, column_options, layout, key, key_schema, narrow_partition)

    def _leaf_topics(self, discovered: DiscoveredTable) -> list[Fatal]:
        problems: list[Fatal] = []
        if (table := discovered.table) and not self._publication.goes_via_root:
            prefix = self._settings.topic_prefix
            leaves = {selection.default_topic(prefix, leaf.name): leaf.name for leaf in table.partitions}
            with collecting(problems):
                debezium.check_no_leaf_topics(table, [*leaves.values()] if self._reader.ever_written([*leaves]) else [])
        return problems

    def _adopted(self, discovered: DiscoveredTable, partitions: int) -> TopicState:
        ends = self._reader.ends(discovered.match.topic)
        if self._settings.format == "native":
            state = remap.adopted(self._first_state(discovered, partitions), ends)
        else:
            first = self._first_state(discovered, partitions, registering=False)
            key_id, _ = self._registry.latest(f"{first.topic}-key") or (None, None)
            state = debezium.adopted(first, ends, self._registry.schema, key_id, self._server.present_lsn())
        starts = self._topics.logs([state.topic])[state.topic].starts  # what has expired is no purge
        return state.model_copy(update={"value_schema_id": 0, "starts": starts, "keeps_rows": None})

    def _is_published(self, discovered: DiscoveredTable, table: Table) -> bool:
        member, where = self._publication.member(table.oid), discovered.match.entry.where
        if member and member.all_columns and not (member.filtered or where):
            return True
        seen = discovered.state and discovered.state.seen
        return bool(member and seen and (seen.membership, seen.where) == (member.version, where))

    def _first_state(self, discovered: DiscoveredTable, partitions: int, *, registering: bool = True) -> TopicState:
        match, table, mapping = discovered.match, discovered.table, discovered.mapping
        assert table and mapping
        frozen = None
        if text := discovered.key_schema:
            schema_id = 0
            if registering:
                schema_id, text = schemas.key_schema_to_freeze(self._settings, self._registry, match.topic, text)
            frozen = FrozenKey(avro_schema=text, schema_id=schema_id, columns=mapping.key)
        return TopicState(
            topic=match.topic,
            topic_chosen=bool(match.entry.topic),
            table=match.name,
            oid=table.oid,
            captured=True,
            partitions=partitions if frozen else 1,
            key=frozen,
            keeps_rows=False,
        )


def _may_stay_out(discovered: DiscoveredTable, *, first_start: bool) -> bool:
    """Whether a table is left out if PostgreSQL refuses to publish it. A `where` that is new in the config is not."""
    match, state = discovered.match, discovered.state
    if state and state.captured:
        return bool(match.entry.where and state.seen and state.seen.where == match.entry.where)
    return not match.is_named and bool(match.inherits or not first_start)


def _note_left_out(discovery: Discovery, name: TableName, binding: Binding, layout: RecordLayout) -> None:
    table = binding.table
    for attribute in table.attributes:
        column = f'The column "{attribute.name}" of {table.name}'
        if not attribute.streamed:
            discovery.left_out.append(
                (name, f"{column} is generated, and is left out since this server does not stream it")
            )
        elif withheld := binding.withheld.get(attribute.number):
            notes = discovery.left_out if withheld.why == "derived" else discovery.doubtful
            notes.append((name, hidden_columns.in_words(table.name, withheld)))
        elif attribute.name in layout.left_out:
            discovery.left_out.append((name, f"{column} is left out, as Debezium leaves out its type"))
