"""Compares the config with the catalog, and then brings the topics and the publication in line.

`survey` only reads, so tables that are refused leave nothing behind. If we die after `establish` and before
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
    Candidate,
    Fit,
    candidates_of,
    copy_problem,
    hidden_tables,
    remember_skipped_heir,
)
from connector.takeover import debezium

_TAKE_OVER = "to take over from Debezium, stop it and run `walferry recover --keep-slot --no-backfill`."


@dataclass
class Survey:
    digest: object
    first_start: bool
    began_lsn: int  # where WAL stood before the tables were read
    lsn: int = 0  # and after
    candidates: list[Candidate] = field(default_factory=list)
    refused: list[Candidate] = field(default_factory=list)
    problems: list[Fatal] = field(default_factory=list)
    skipped: dict[TableName, list[Fatal]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    left_out: list[tuple[TableName, str]] = field(default_factory=list)  # columns, as meant, in words
    doubtful: list[tuple[TableName, str]] = field(default_factory=list)  # columns that may be hidden ones
    missing_topics: set[str] = field(default_factory=set)  # that had been made before
    logs: dict[str, TopicLog] = field(default_factory=dict)  # of the topics that are new to this session
    compacted: set[str] = field(default_factory=set)  # those of them that have lost records, which compaction does not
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

    def restore_key_schemas(self, survey: Survey, lost: Iterable[losses.LostSchemas]) -> None:
        """Comes before any other schema is registered, and in the order of the ids, to get the same ones if it can."""
        wanted = {candidate.choice.topic: candidate for candidate in survey.candidates}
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

    def survey(self, states: Mapping[str, TopicState], *, first_start: bool, adopting: bool = False) -> Survey:
        """`adopting`: a topic that has records and no state is taken over, and not refused."""
        survey = self.look(states, first_start=first_start, adopting=adopting)
        raise_all(problem_groups.grouped(survey.problems))
        return survey

    def look(self, states: Mapping[str, TopicState], *, first_start: bool, adopting: bool = False) -> Survey:
        """Goes on past problems, so that all can be told at once."""
        survey = Survey(self.digest(states), first_start, self._server.present_lsn())
        listing = self._catalog.listing()
        choices = selection.choose(self._settings, listing, states.values())
        names = {choice.info.oid: choice.name for choice in choices if choice.info}
        tables = self._catalog.tables(names, with_partitions=True)
        if tables.keys() != names.keys():
            return self.look(states, first_start=first_start, adopting=adopting)  # one was dropped just now
        survey.lsn = self._server.present_lsn()
        takes_over = adopting and not states and self._settings.format == "debezium"
        unknown = [choice.topic for choice in choices if choice.topic not in states]
        used = self._ever_written(unknown) if takes_over else self._reader.with_records(unknown)
        messages = [InternalTopics.under(self._settings.topic_prefix).message]
        if first_start and (written := used or self._reader.with_records(messages)):
            raise Gap(
                f"There is no checkpoint, but the topic {written[0]} has records.",
                _TAKE_OVER if self._settings.format == "debezium" else None,
            )
        self._publication.read()
        with collecting(survey.problems):
            self._publication.check(first_start=first_start or (adopting and not states))

        all_ready = all(choice.topic in self._ready for choice in choices)
        existing = self._ready if all_ready else self._topics.partition_counts()
        survey.problems += selection.missing_tables(self._settings, listing, choices)
        survey.warnings = [f"No table matches {text} yet" for text in selection.idle_patterns(self._settings, listing)]
        claims = selection.TopicClaims(self._settings.topic_prefix, existing)
        candidates = candidates_of(choices, tables, states)
        originals = hidden_tables(candidates, states)
        for candidate in candidates:
            choice, state = candidate.choice, candidate.state
            copy = None if adopting and choice.topic in used else copy_problem(candidate, originals, candidates)
            if copy and state and state.captured:  # it has a captured table's name, which then counts as dropped
                survey.skipped[choice.name], candidate.table, copy = (
                    problem_groups.about(choice.name, [copy]),
                    None,
                    None,
                )
            if not candidate.table and not (state and choice.topic in existing):
                continue
            problems = (takes_over and self._leaf_topics(candidate)) or self._examine(candidate, names, survey)
            if copy:
                problems, candidate.fit = [copy], None
            with collecting(problems):
                if candidate.fit and choice.is_named and choice.topic in used and adopting:
                    columns.check_hidden_are_found(choice.entry, candidate.fit.binding)
                claims.claim(choice.topic, choice.name)
                if choice.topic in used and not adopting:
                    raise Fatal(
                        f"The topic {choice.topic} has records that this connector did not write.",
                        f"give {choice.name} another `topic`.",
                    )
                if choice.topic in used and not problems:
                    candidate.state = self._adopted(candidate, existing[choice.topic])
                    survey.adopted.add(choice.topic)
                elif not (state or problems):
                    self.check_schemas(candidate)
            (survey.refused if problems else survey.candidates).append(candidate)
            # Someone else's new table must not stop the tables that already flow.
            is_asked_for = (first_start or takes_over) and not (choice.inherits or copy)
            must_flow = (
                choice.is_named or is_asked_for or (adopting and choice.topic in used) or (state and state.captured)
            )
            if problems and not must_flow:
                survey.skipped[choice.name] = problem_groups.about(choice.name, problems)
                remember_skipped_heir(candidate, candidates)
            else:
                survey.problems += problem_groups.about(choice.name, problems)
            if state and not problems and choice.topic not in existing:
                survey.missing_topics.add(choice.topic)
        return survey

    def check_schemas(self, candidate: Candidate) -> None:
        """Whether the registry would take the table as it is now."""
        topic, table, fit, state = candidate.choice.topic, candidate.table, candidate.fit, candidate.state
        if not (table and fit):
            return
        for part, text in {"value": fit.layout.schema, "key": candidate.key_schema}.items():
            if not text or self._registry.would_take(f"{topic}-{part}", text):
                continue
            if part == "value" and state and state.types:
                raise evolution.refused(state, table.row_type, fit.layout)
            raise Fatal(
                f"{candidate.choice.name} is not compatible with the registry's schema for {topic}-{part}.",
                "give the table another `topic`. If nothing reads that subject, it can be deleted instead.",
            )

    def establish(self, survey: Survey, *, long_wait: bool = False) -> None:
        """Publishes the tables, makes their topics, and freezes the keys of new ones."""
        self._publish(survey, long_wait=long_wait)
        if wanted := [each.wanted_topic for each in survey.candidates if each.choice.topic not in self._ready]:
            counts, names = self._topics.ensure(wanted), [topic.name for topic in wanted]
            self._ready |= {name: counts[name] for name in names}
            survey.batch_limit = self._topics.smallest_batch_limit(names)
            survey.logs = self._topics.logs(names)
            states = filter(None, (each.state for each in survey.candidates))
            shortened = [state.topic for state in states if losses.may_be_purged(state, survey.logs.get(state.topic))]
            survey.compacted = self._topics.only_compacted(shortened)
        for candidate in survey.candidates:
            if candidate.table and candidate.fit and candidate.table.oid not in survey.locked:
                candidate.member = self._publication.member(candidate.table.oid)
                candidate.state = candidate.state or self._first_state(candidate, self._ready[candidate.choice.topic])

    def _publish(self, survey: Survey, *, long_wait: bool) -> None:
        fit = {each.table.oid: (each, each.table) for each in survey.candidates if each.table and each.fit}
        survey.locked, refused = self._publication.set_tables(
            {oid: (table, candidate.choice.entry.where) for oid, (candidate, table) in fit.items()},
            {oid for oid, (candidate, table) in fit.items() if self._is_published(candidate, table)},
            {oid for oid, (candidate, _) in fit.items() if _may_stay_out(candidate, first_start=survey.first_start)},
            long_wait=long_wait,
        )
        for oid, refusal in refused.items():
            candidate, _ = fit[oid]
            if candidate.state and candidate.state.captured:
                candidate.fit, candidate.suspension = None, refusal
            else:
                survey.candidates.remove(candidate)
                survey.skipped[candidate.choice.name] = [refusal]

    def _examine(self, candidate: Candidate, captured: Mapping[int, TableName], survey: Survey) -> list[Fatal]:
        problems: list[Fatal] = []
        if not (table := candidate.table):
            return problems
        entry, flowing = candidate.choice.entry, bool(candidate.state and candidate.state.captured)
        with collecting(problems):
            eligibility.check_publishable(table, captured)
            if (member := self._publication.member(table.oid)) and self._keeps_its_filter(candidate, table):
                check_filter(table, member.filter_columns)
            candidate.fit = self._fit(candidate, table, survey, flowing=flowing)
        # A stop would leave a harmful table published, and the application's writes failing.
        suspending = (UnsafeToPublish, Unlogged) if self._settings.postgres.manage_publication else Unlogged
        if problems and flowing and isinstance(problems[0], suspending):
            candidate.suspension = problems[0]
            return []
        try:
            self._publication.check_table(table, entry.where)
        except Fatal as problem:  # a table that must not be published as it is gets that fix only after the other
            problems.append(problem if candidate.fit else Fatal(problem.problem, f"only after that: {problem.fix}"))
        if entry.backfill and not flowing:
            with collecting(problems):
                eligibility.check_readable(table)
        return problems

    def _keeps_its_filter(self, candidate: Candidate, table: Table) -> bool:
        return not self._settings.postgres.manage_publication or self._is_published(candidate, table)

    def _fit(self, candidate: Candidate, table: Table, survey: Survey, *, flowing: bool) -> Fit:
        choice, entry, binding = candidate.choice, candidate.choice.entry, candidate.binding
        assert binding
        for name in columns.absent(entry, binding) if choice.is_named and not choice.inherits else ():
            survey.warnings.append(f'The config names the column "{name}", and {table.name} has none such yet')
        column_options = columns.present_options(columns.configured(self._settings, entry), binding)
        key = keys.key_columns(table, columns.chosen_key(entry, table, binding.numbers))
        names = [column.name for column in key]
        weak_partition = eligibility.weak_partition(table, names, filtered=bool(entry.where))
        if weak_partition and not flowing:
            raise weak_partition
        keys.check_key(table, key)
        keys.check_shown(table.name, key, column_options)
        layout = self._format.value_layout(choice.topic, table.row_type, column_options)
        _note_left_out(survey, choice.name, binding, layout)
        key_schema = self._format.first_key_schema(choice.topic, table.row_type, names, column_options) if key else None
        return Fit(binding, column_options, layout, key, key_schema, weak_partition)

    def _ever_written(self, topics: list[str]) -> list[str]:
        """Also those whose records have expired: their consumers still have the rows."""
        found = self._reader.with_records(topics)
        emptied = set(topics) - set(found) - self._topics.never_written(topics)  # or all that they got was aborted
        return found + [
            t for t in emptied if any(span.start for span in self._reader.spans(t, to_log_end=True).values())
        ]

    def _leaf_topics(self, candidate: Candidate) -> list[Fatal]:
        problems: list[Fatal] = []
        if (table := candidate.table) and not self._publication.goes_via_root:
            prefix = self._settings.topic_prefix
            leaves = {selection.default_topic(prefix, leaf.name): leaf.name for leaf in table.partitions}
            with collecting(problems):
                debezium.check_no_leaf_topics(table, [*leaves.values()] if self._ever_written([*leaves]) else [])
        return problems

    def _adopted(self, candidate: Candidate, partitions: int) -> TopicState:
        ends = self._reader.ends(candidate.choice.topic)
        if self._settings.format == "native":
            state = remap.adopted(self._first_state(candidate, partitions), ends)
        else:
            first = self._first_state(candidate, partitions, registering=False)
            key_id, _ = self._registry.latest(f"{first.topic}-key") or (None, None)
            state = debezium.adopted(first, ends, self._registry.schema, key_id, self._server.present_lsn())
        starts = self._topics.logs([state.topic])[state.topic].starts  # what has expired is no purge
        return state.model_copy(update={"value_schema_id": 0, "starts": starts, "keeps_rows": None})

    def _is_published(self, candidate: Candidate, table: Table) -> bool:
        member, where = self._publication.member(table.oid), candidate.choice.entry.where
        if member and member.all_columns and not (member.filtered or where):
            return True
        seen = candidate.state and candidate.state.seen
        return bool(member and seen and (seen.membership, seen.where) == (member.version, where))

    def _first_state(self, candidate: Candidate, partitions: int, *, registering: bool = True) -> TopicState:
        choice, table, fit = candidate.choice, candidate.table, candidate.fit
        assert table and fit
        frozen = None
        if text := candidate.key_schema:
            schema_id = 0
            if registering:
                schema_id, text = schemas.key_schema_to_freeze(self._settings, self._registry, choice.topic, text)
            frozen = FrozenKey(avro_schema=text, schema_id=schema_id, columns=fit.key)
        return TopicState(
            topic=choice.topic,
            topic_chosen=bool(choice.entry.topic),
            table=choice.name,
            oid=table.oid,
            captured=True,
            partitions=partitions if frozen else 1,
            key=frozen,
            keeps_rows=False,
        )


def _may_stay_out(candidate: Candidate, *, first_start: bool) -> bool:
    """Whether a table is left out if PostgreSQL refuses to publish it. A `where` that is new in the config is not."""
    choice, state = candidate.choice, candidate.state
    if state and state.captured:
        return bool(choice.entry.where and state.seen and state.seen.where == choice.entry.where)
    return not choice.is_named and bool(choice.inherits or not first_start)


def _note_left_out(survey: Survey, name: TableName, binding: Binding, layout: RecordLayout) -> None:
    table = binding.table
    for attribute in table.attributes:
        column = f'The column "{attribute.name}" of {table.name}'
        if not attribute.streamed:
            survey.left_out.append(
                (name, f"{column} is generated, and is left out since this server does not stream it")
            )
        elif withheld := binding.withheld.get(attribute.number):
            notes = survey.left_out if withheld.why == "derived" else survey.doubtful
            notes.append((name, hidden_columns.in_words(table.name, withheld)))
        elif attribute.name in layout.left_out:
            survey.left_out.append((name, f"{column} is left out, as Debezium leaves out its type"))
