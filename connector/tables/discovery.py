"""Compares the config with the catalog, the publication and the topics. It only reads: provisioning.py writes.

So a table that is refused leaves nothing behind. A discovery goes on past each problem, so that all are reported at
once. `run`, `check`, `init`, `verify` and `recover` all judge tables here.

Shown by tests/system/runtime/test_start.py and tests/system/commands/test_check.py.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from connector import ports
from connector.config import Settings
from connector.config.topic_names import default_topic, routed
from connector.errors import Fatal, Gap, NotRegistered, TopicRefused, Unlogged, UnsafeToPublish, collecting
from connector.events.formats import format_of
from connector.model.names import TableName
from connector.model.publication import check_filter
from connector.model.tables import CatalogVersions, RelationInfo, Table
from connector.state.tables import CaptureState
from connector.state.topics import InternalTopics, own_topics
from connector.tables import columns, eligibility, evolution, hidden_columns, keys, problem_groups, schemas, selection
from connector.tables.catalog_poller import composites, read_versions
from connector.tables.copies import CopyDetector
from connector.tables.destinations import TopicClaims
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose, with_their_states
from connector.tables.mapping import TableMapping, map_table

_TAKE_OVER = "to take over from Debezium, stop it and run `walferry recover --keep-slot --no-backfill`."


@dataclass(frozen=True)
class _Context:
    """What one discovery judges each table against."""

    names: Mapping[int, TableName]  # of all matched tables
    partition_counts: Mapping[str, int]  # of the topics that exist
    used_topics: Collection[str]  # they have records, and we have no state for them
    is_takeover: bool  # from Debezium
    claims: TopicClaims
    copies: CopyDetector
    unchanged: Mapping[int, DiscoveredTable]  # by OID, from the discovery before


class Discoverer:
    def __init__(
        self,
        settings: Settings,
        server: ports.WalEnd,
        catalog: ports.Catalog,
        publication: ports.PublicationReader,
        topics: ports.TopicList,
        reader: ports.TopicUse,
        registry: ports.CompatibilityCheck,
    ) -> None:
        self._settings = settings
        self._format = format_of(settings)
        self._server = server
        self._catalog = catalog
        self._publication = publication
        self._topics = topics
        self._reader = reader
        self._registry = registry

    def versions(self, states: Mapping[str, CaptureState]) -> CatalogVersions:
        return read_versions(self._catalog, self._settings, states.values())

    def discover(
        self,
        states: Mapping[str, CaptureState],
        purpose: Purpose,
        *,
        known_topics: Mapping[str, int] = {},
        among: Sequence[RelationInfo] | None = None,
        earlier: Discovery | None = None,
    ) -> Discovery:
        """While all topics are among `known_topics`, no broker is asked. `among` limits the tables that can match.

        The tables of `earlier` are read again only if they have changed.
        """
        while True:
            began_lsn = self._server.present_lsn()
            listing = self._catalog.listing() if among is None else among
            matches = selection.match_tables(self._settings, listing, states.values())
            infos = [match.info for match in matches if match.info]
            names = {match.info.oid: match.name for match in matches if match.info}
            versions = self._catalog.versions(names, composites(states.values()))
            unchanged = _unchanged(earlier, versions) if earlier else {}
            tables = {oid: each.table for oid, each in unchanged.items() if each.table}
            tables |= self._catalog.tables([oid for oid in names if oid not in tables], with_partitions=True)
            # A table that has changed since the listing would have its new version under its old match.
            is_as_listed = among is not None or all(tables.get(i.oid) and tables[i.oid].info == i for i in infos)
            if tables.keys() == names.keys() and is_as_listed:
                break
            earlier = None
            if among is not None:  # one was dropped just now
                among = [info for info in among if info.oid in tables or info.oid not in names]
        discovery = Discovery(purpose, versions, began_lsn, self._server.present_lsn())

        topics = list(dict.fromkeys(match.topic for match in matches if not match.entry.outbox))
        with_state = {state.topic for state in states.values()}
        has_lost_all_state = purpose is Purpose.RECOVERY and not states
        is_takeover = has_lost_all_state and self._settings.format == "debezium"
        used_topics = self._used(
            [topic for topic in topics if topic not in with_state], purpose, is_takeover=is_takeover
        )
        self._publication.read()
        with collecting(discovery.problems):
            self._publication.check(first_start=purpose is Purpose.FIRST_START or has_lost_all_state)
        counts = known_topics if all(topic in known_topics for topic in topics) else self._topics.partition_counts()
        discovery.problems += selection.missing_tables(self._settings, listing, matches)
        discovery.problems += selection.stranded_holds(matches, states.values())
        for text in selection.idle_patterns(self._settings, listing):
            discovery.warnings.append(f"No table matches {text} yet")
        discovery.warnings += selection.excluded_heirs(self._settings, listing, matches)

        found = with_their_states(matches, tables, states)
        captured = {each.match.destination: each.match.name for each in found if each.is_captured}
        claims = TopicClaims(own_topics(self._settings), counts, captured, states.values())
        context = _Context(names, counts, set(used_topics), is_takeover, claims, CopyDetector(found, states), unchanged)
        for discovered in found:
            self._judge(discovered, context, discovery)
        return discovery

    def check_next_change(self, discovered: DiscoveredTable) -> None:
        """Raises problems that a start lets pass, and that the table's publishing, next change or read would hit."""
        match, table, mapping, state = discovered.match, discovered.table, discovered.mapping, discovered.state
        if discovered.suspension:
            raise discovered.suspension
        if not (table and mapping):
            return
        if match.entry.where and table.may_publish:
            self._publication.try_where(table, match.entry.where)
        if state and not state.is_outbox:
            chosen_key = columns.chosen_key(match.entry, table, mapping.binding.numbers)
            keys.follow_key(state, table.row_type, table, chosen_key)
            self._check_schemas(discovered)
            evolution.next_types(state, table.row_type, mapping.layout, mapping.column_options)
        if discovered.is_captured and match.entry.backfill:
            eligibility.check_readable(table)

    def _used(self, topics: list[str], purpose: Purpose, *, is_takeover: bool) -> list[str]:
        used = self._reader.ever_written(topics) if is_takeover else self._reader.with_records(topics)
        if purpose is Purpose.FIRST_START:
            messages = InternalTopics.of(self._settings).message
            if written := used or self._reader.with_records([messages]):
                fix = _TAKE_OVER if self._settings.format == "debezium" else None
                raise Gap(f"There is no checkpoint, but the topic {written[0]} has records.", fix)
        return used

    def _may_exist(self, topic: str) -> bool:
        """The list leaves out a topic that an ACL hides. A dropped table's last changes must wait for it."""
        try:
            return self._topics.exists(topic)
        except TopicRefused:
            return True

    def _judge(self, discovered: DiscoveredTable, context: _Context, discovery: Discovery) -> None:
        """Files the table in `discovery`: as fit to be captured, as skipped, or as a reason to stop."""
        match = discovered.match
        has_topic = bool(match.entry.outbox) or match.topic in context.partition_counts
        is_adopted = discovery.purpose is Purpose.RECOVERY and match.topic in context.used_topics
        copy = None if is_adopted else context.copies.refusal(discovered)
        if copy and discovered.is_captured:  # it has taken a captured table's name, which then counts as dropped
            discovery.skipped[match.name] = problem_groups.about(match.name, [copy])
            discovered.table = None
            copy = None
        if not discovered.table and not (discovered.state and (has_topic or self._may_exist(match.topic))):
            return

        problems = self._leaf_topic_problems(discovered) if context.is_takeover else []
        problems = problems or self._table_problems(discovered, context, discovery)
        may_hold = self._settings.holds_tables and discovery.purpose is Purpose.RUNNING
        if copy:
            problems = [copy]
            discovered.mapping = None
        topic_problems: list[Fatal] = []
        with collecting(topic_problems):
            self._check_topic(discovered, context, is_adopted=is_adopted)
            if not (problems or discovered.state or is_adopted):
                self._check_schemas(discovered)
        discovery.must_be_repeated |= any(isinstance(each, NotRegistered) for each in topic_problems)
        discovered.problems = problem_groups.about(match.name, problems + topic_problems)

        # A captured table that has lost its claim to its topic is a mistake in the config.
        is_held = bool(problems) and may_hold and discovered.is_captured and not topic_problems
        if is_held:
            discovered.mapping = None
        if is_held or not discovered.problems:
            discovery.tables.append(discovered)
            if is_adopted:
                discovery.topics_to_adopt[match.topic] = context.partition_counts[match.topic]
            if discovered.state and not has_topic:
                discovery.missing_topics.add(match.topic)
            return
        discovery.refused.append(discovered)
        # A table that someone else adds later must not stop those that are captured already.
        is_first_config = discovery.purpose is Purpose.FIRST_START or context.is_takeover
        is_asked_for = (match.is_named and not may_hold) or (is_first_config and not (match.inherits or copy))
        # To skip a table that the config moves to a topic which it cannot have would end its capture.
        was = discovered.previous_state
        is_moved = bool(topic_problems and was and was.table == match.name)
        if is_asked_for or is_adopted or is_moved or discovered.is_captured:
            discovery.problems += discovered.problems
        else:
            discovery.skip(discovered, discovered.problems)
            context.copies.note_skipped(discovered)

    def _table_problems(self, discovered: DiscoveredTable, context: _Context, discovery: Discovery) -> list[Fatal]:
        """Also gives the table its mapping, or its suspension."""
        problems: list[Fatal] = []
        if not (table := discovered.table):
            return problems
        entry = discovered.match.entry
        is_managed = self._settings.postgres.manage_publication
        with collecting(problems):
            eligibility.check_publishable(table, context.names)
            member = self._publication.member(table.oid)
            keeps_its_filter = not is_managed or discovered.is_published_as_configured(member)
            if member and keeps_its_filter:
                check_filter(table, member.filter_columns)
            if discovered.state:
                evolution.check_shape(discovered.state, entry)
            discovered.mapping = self._mapping(discovered, table, context.unchanged.get(table.oid), discovery)
        # A stop would leave an unsafe table published, and the application's writes failing.
        suspending = (UnsafeToPublish, Unlogged) if is_managed else Unlogged
        if problems and discovered.is_captured and isinstance(problems[0], suspending):
            discovered.suspension = problems[0]
            return []
        try:
            self._publication.check_table(table, entry.where)
        except Fatal as problem:  # if the table must not be published as it is, its other problem is fixed first
            later = Fatal(problem.problem, f"only after that: {problem.fix}")
            problems.append(problem if discovered.mapping else later)
        if entry.backfill and not discovered.is_captured:
            with collecting(problems):
                eligibility.check_readable(table)
        return problems

    def _mapping(
        self, discovered: DiscoveredTable, table: Table, earlier: DiscoveredTable | None, discovery: Discovery
    ) -> TableMapping:
        match, binding = discovered.match, discovered.binding
        assert binding
        if match.is_named and not match.inherits:
            for name in columns.absent(match.entry, binding):
                discovery.warnings.append(
                    f'The config names the column "{name}", and {table.name} has no such column yet'
                )
        if earlier and earlier.mapping and (earlier.match, earlier.binding) == (match, binding):
            discovered.is_unchanged = True
            mapping = earlier.mapping
        else:
            if state := discovered.state:  # its schemas keep their names
                match = replace(match, to=match.to._replace(value_namespace=state.unrouted))
            mapping = map_table(self._settings, self._format, match, binding, is_captured=discovered.is_captured)
        _note_left_out_columns(discovery, match.name, mapping)
        return mapping

    def _leaf_topic_problems(self, discovered: DiscoveredTable) -> list[Fatal]:
        problems: list[Fatal] = []
        goes_via_root = self._publication.goes_via_root and not self._settings.postgres.debezium_slot
        if (table := discovered.table) and not goes_via_root:
            prefix, routes = self._settings.topic_prefix, self._settings.topic_routes
            leaves = {routed(default_topic(prefix, leaf.name), routes): leaf.name for leaf in table.partitions}
            if discovered.match.to.key_field is None:  # then the root's records can follow theirs in its own topic
                leaves.pop(discovered.match.topic, None)
            with collecting(problems):
                eligibility.check_no_leaf_topics(table, [*leaves.values()] if self._reader.ever_written(leaves) else [])
        return problems

    def _check_topic(self, discovered: DiscoveredTable, context: _Context, *, is_adopted: bool) -> None:
        match = discovered.match
        if is_adopted and match.is_named and discovered.mapping:
            columns.check_hidden_are_found(match.entry, discovered.mapping.binding)
        is_keyed = bool(discovered.key_schema) if discovered.state or discovered.mapping else None
        is_log = bool(discovered.log_reason) if is_keyed and not discovered.state else None
        context.claims.claim(match.to, match.name, is_keyed=is_keyed, is_log=is_log, is_outbox=bool(match.entry.outbox))
        if match.topic in context.used_topics and not is_adopted:
            raise Fatal(
                f"The topic {match.topic} has records that this connector did not write.",
                f"give {match.name} another `topic`. To move it here from another connector, remove it there, "
                "stop this one, and run `walferry recover --no-backfill`.",
            )

    def _check_schemas(self, discovered: DiscoveredTable) -> None:
        """Whether the registry would take the table as it is now."""
        match, table, mapping, state = discovered.match, discovered.table, discovered.mapping, discovered.state
        if not (table and mapping):
            return
        for subject, text in schemas.of_table(self._format, match, mapping, discovered.key_schema).items():
            if self._registry.would_take(subject, text):
                continue
            if subject.endswith("-value") and state and state.types:
                raise evolution.refused(state, table.row_type, mapping.layout)
            raise Fatal(
                f"{discovered.match.name} is not compatible with the registry's schema for {subject}.",
                "give the table another `topic`. If nothing reads that subject, it can be deleted instead.",
            )


def _unchanged(earlier: Discovery, now: CatalogVersions) -> dict[int, DiscoveredTable]:
    """The tables that were published, and that no DDL has touched since."""
    then = earlier.versions
    if then.shared != now.shared:
        return {}
    published = {each.table.oid: each for each in earlier.tables if each.table and each.member}
    return {oid: each for oid, each in published.items() if then.tables.get(oid, 0) == now.tables.get(oid)}


def _note_left_out_columns(discovery: Discovery, name: TableName, mapping: TableMapping) -> None:
    table = mapping.binding.table
    for attribute in table.attributes:
        column = f'The column "{attribute.name}" of {table.name}'
        if not attribute.streamed:
            note = f"{column} is generated, and is left out since this server does not stream it"
            discovery.left_out.append((name, note))
        elif withheld := mapping.binding.withheld.get(attribute.number):
            notes = discovery.left_out if withheld.why == "derived" else discovery.doubtful
            notes.append((name, hidden_columns.in_words(table.name, withheld)))
        elif attribute.name in mapping.layout.left_out:
            discovery.left_out.append((name, f"{column} is left out, as Debezium leaves out its type"))
