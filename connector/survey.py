"""Compares the config with the catalog, and then brings the topics and the publication in line.

`survey` only reads, so tables that are refused leave nothing behind. If we die after `establish` and before
its outcome is stored, the next survey finds the same differences, and it comes before any row does.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from connector import ports
from connector.avro import schema
from connector.avro.plan import Layout
from connector.avro.schema import Treatment
from connector.config import Settings
from connector.core import columns, fitness, keys, rebinding, selection
from connector.core.selection import Choice
from connector.errors import Fatal, Gap, Harmful, raise_all
from connector.model import Member, Table, TableName, TopicKind, WantedTopic
from connector.state import FrozenKey, KeyColumn, TopicState


@dataclass
class Fit:
    """What a table that can be captured comes to."""

    numbers: dict[str, int]
    treatments: dict[str, Treatment]
    layout: Layout
    key: tuple[KeyColumn, ...]
    weak_partition: Fatal | None


@dataclass
class Candidate:
    choice: Choice
    table: Table | None  # None once it is dropped
    state: TopicState | None  # `establish` gives a new one its first
    fit: Fit | None = None
    harm: Harmful | None = None
    member: Member | None = None  # set once it is published as it should be


@dataclass
class Survey:
    digest: object
    candidates: list[Candidate] = field(default_factory=list)
    skipped: dict[TableName, Fatal] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    missing_topics: set[str] = field(default_factory=set)  # that had been made before
    adopted: set[str] = field(default_factory=set)  # topics with records and no state
    locked: set[int] = field(default_factory=set)
    batch_limit: int | None = None  # the least that a topic takes at once, in bytes


class Surveyor:
    def __init__(
        self,
        settings: Settings,
        catalog: ports.Catalog,
        publication: ports.Publication,
        topics: ports.Topics,
        reader: ports.Reader,
        registry: ports.Registry,
    ) -> None:
        self._settings = settings
        self._catalog = catalog
        self._publication = publication
        self._topics = topics
        self._reader = reader
        self._registry = registry
        self._ready: dict[str, int] = {}  # topics that are made and checked, so that most surveys need no broker

    def digest(self, states: Mapping[str, TopicState]) -> object:
        """While this stays the same, so does a survey."""
        return self._catalog.digest([state.oid for state in states.values()])

    def survey(self, states: Mapping[str, TopicState], *, first_start: bool, adopting: bool = False) -> Survey:
        """`adopting`: a topic that has records and no state is taken over, and not refused."""
        survey = Survey(self.digest(states))
        listing = self._catalog.listing()
        choices = selection.choose(self._settings, listing, states.values())
        names = {choice.listed.oid: choice.name for choice in choices if choice.listed}
        tables = self._catalog.tables(names, with_partitions=True)
        if tables.keys() != names.keys():
            return self.survey(states, first_start=first_start, adopting=adopting)  # one was dropped just now
        used = self._reader.with_records([choice.topic for choice in choices if choice.topic not in states])
        if used and first_start:
            raise Gap(f"There is no checkpoint, but the topic {used[0]} has records.")
        self._publication.read()
        self._publication.check(first_start=first_start or (adopting and not states))

        all_ready = all(choice.topic in self._ready for choice in choices)
        existing = self._ready if all_ready else self._topics.partition_counts()
        problems = selection.missing_tables(self._settings, listing, choices)
        survey.warnings = [f"No table matches {text} yet" for text in selection.idle_patterns(self._settings, listing)]
        claims = selection.TopicClaims(self._settings.topic_prefix, existing)
        for choice in choices:
            state = states.get(choice.topic)
            if not choice.listed and not (state and choice.topic in existing):
                continue
            candidate = Candidate(choice, tables[choice.listed.oid] if choice.listed else None, state)
            try:
                claims.claim(choice)
                if choice.topic in used and adopting:
                    survey.adopted.add(choice.topic)
                elif choice.topic in used:
                    raise Fatal(
                        f"The topic {choice.topic} has records that this connector did not write.",
                        f"give {choice.name} another `topic`.",
                    )
                self._examine(candidate, names, survey)
                if choice.topic in survey.adopted:
                    first = self._first_state(candidate, existing[choice.topic])
                    candidate.state = rebinding.adopted(first, self._reader.sample(choice.topic))
            except Fatal as problem:
                # Someone else's new table must not stop the tables that already flow.
                if choice.by_pattern and not (
                    first_start or choice.topic in survey.adopted or (state and state.captured)
                ):
                    survey.skipped[choice.name] = problem
                else:
                    problems.append(problem)
                continue
            survey.candidates.append(candidate)
            if state and choice.topic not in existing:
                survey.missing_topics.add(choice.topic)
        raise_all(problems)
        return survey

    def establish(self, survey: Survey, *, patient: bool = False) -> None:
        """Publishes the tables, makes their topics, and freezes the keys of new ones."""
        fit = [(candidate, candidate.table) for candidate in survey.candidates if candidate.table and candidate.fit]
        survey.locked = self._publication.set_tables(
            {table.oid: (table, candidate.choice.entry.where) for candidate, table in fit},
            {table.oid for candidate, table in fit if self._is_published(candidate, table)},
            patient=patient,
        )
        if wanted := [self._wanted(each) for each in survey.candidates if each.choice.topic not in self._ready]:
            counts = self._topics.ensure(wanted)
            self._ready |= {topic.name: counts[topic.name] for topic in wanted}
            survey.batch_limit = self._topics.smallest_batch_limit([topic.name for topic in wanted])
        for candidate, table in fit:
            if table.oid not in survey.locked:
                candidate.member = self._publication.member(table.oid)
                candidate.state = candidate.state or self._first_state(candidate, self._ready[candidate.choice.topic])

    def _examine(self, candidate: Candidate, captured: Mapping[int, TableName], survey: Survey) -> None:
        if not (table := candidate.table):
            return
        flowing = bool(candidate.state and candidate.state.captured)
        try:
            fitness.check_publishable(table, captured)
            candidate.fit = self._fit(candidate, table, survey, flowing=flowing)
        except Harmful as harm:
            # A stop would leave it published, and the application's writes failing.
            if not (flowing and self._settings.postgres.manage_publication):
                raise
            candidate.harm = harm

    def _fit(self, candidate: Candidate, table: Table, survey: Survey, *, flowing: bool) -> Fit:
        choice, entry, state = candidate.choice, candidate.choice.entry, candidate.state
        numbers = columns.numbers(entry, table, state)
        if not choice.by_pattern:
            for name in columns.absent(entry, table, numbers):
                survey.warnings.append(f'The config names the column "{name}", and {table.name} has none such yet')
        for attribute in table.attributes:
            if not attribute.streamed:
                column = f'The column "{attribute.name}" of {table.name}'
                survey.warnings.append(f"{column} is generated, and is left out since this server does not stream it")
        wanted = columns.configured(self._settings, entry)
        treatments = columns.treatments_in(table.shape, wanted, numbers, table.streamed_names)
        key = keys.key_columns(table, columns.chosen_key(entry, table, numbers))
        weak_partition = fitness.weak_partition(table, [column.name for column in key], filtered=bool(entry.where))
        if weak_partition and not flowing:
            raise weak_partition
        keys.check_key(table, key)
        keys.check_shown(table.name, key, treatments)
        self._publication.check_table(table, entry.where)
        if entry.backfill and not flowing:
            fitness.check_readable(table)
        return Fit(numbers, treatments, schema.value_layout(choice.topic, table.shape, treatments), key, weak_partition)

    def _is_published(self, candidate: Candidate, table: Table) -> bool:
        member, where = self._publication.member(table.oid), candidate.choice.entry.where
        if member and member.all_columns and not (member.filtered or where):
            return True
        seen = candidate.state and candidate.state.seen
        return bool(member and seen and (seen.membership, seen.where) == (member.token, where))

    @staticmethod
    def _wanted(candidate: Candidate) -> WantedTopic:
        state = candidate.state
        keyed = state.key if state else candidate.fit and candidate.fit.key
        kind = TopicKind.KEYED if keyed else TopicKind.KEYLESS
        return WantedTopic(candidate.choice.topic, kind, state.partitions if state else None)

    def _first_state(self, candidate: Candidate, partitions: int) -> TopicState:
        choice, table, fit = candidate.choice, candidate.table, candidate.fit
        assert table and fit
        frozen = None
        if fit.key:
            names = [column.name for column in fit.key]
            text = schema.first_key_schema(choice.topic, table.shape, names, fit.treatments)
            schema_id = keys.registered(self._registry, choice.topic, text)
            frozen = FrozenKey(avro_schema=text, schema_id=schema_id, columns=fit.key)
        return TopicState(
            topic=choice.topic,
            topic_chosen=bool(choice.entry.topic),
            table=choice.name,
            oid=table.oid,
            captured=True,
            partitions=partitions if frozen else 1,
            key=frozen,
        )
