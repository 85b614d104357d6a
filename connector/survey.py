"""Compares the config with the catalog, and then brings the topics and the publication in line.

`survey` only reads, so tables that are refused leave nothing behind. If we die after `establish` and before
its outcome is stored, the next survey finds the same differences, and it comes before any row does.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from connector import ports
from connector.avro.plan import Layout
from connector.avro.schema import Treatment
from connector.config import Settings
from connector.core import columns, fitness, formats, keys, rebinding, selection, takeover
from connector.core.selection import Choice
from connector.errors import Fatal, Gap, Harmful, collecting, raise_all
from connector.model import Member, Table, TableName, TopicKind, WantedTopic
from connector.state import FrozenKey, KeyColumn, OwnTopics, TopicState

_TAKE_OVER = "to take over from Debezium, stop it and run `walferry recover --keep-slot --no-backfill`."


@dataclass
class Fit:
    """What a table that can be captured comes to."""

    numbers: dict[str, int]
    treatments: dict[str, Treatment]
    layout: Layout
    key: tuple[KeyColumn, ...]
    key_schema: str | None  # as a new topic would get it
    weak_partition: Fatal | None


@dataclass
class Candidate:
    choice: Choice
    table: Table | None  # None once it is dropped
    state: TopicState | None  # `establish` gives a new one its first
    fit: Fit | None = None
    earlier: TopicState | None = None  # of the topic that the table goes to now, if that is another
    harm: Harmful | None = None
    topic_id: str | None = None
    member: Member | None = None  # set once it is published as it should be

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


@dataclass
class Survey:
    digest: object
    first_start: bool
    candidates: list[Candidate] = field(default_factory=list)
    refused: list[Candidate] = field(default_factory=list)
    problems: list[Fatal] = field(default_factory=list)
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
        server: ports.Server,
        catalog: ports.Catalog,
        publication: ports.Publication,
        topics: ports.Topics,
        reader: ports.Reader,
        registry: ports.Registry,
    ) -> None:
        self._settings = settings
        self._format = formats.format_of(settings)
        self._server = server
        self._catalog = catalog
        self._publication = publication
        self._topics = topics
        self._reader = reader
        self._registry = registry
        self._ready: dict[str, int] = {}  # topics that are made and checked, so that most surveys need no broker
        self._ids: dict[str, str] = {}

    def emptied(self, states: Iterable[TopicState]) -> set[str]:
        """The topics that hold none of what was written to them."""
        written = {state.topic: state for state in states if state.value_schema_id is not None}
        ids = self._topics.ids(empty := self._topics.never_written(written))
        return {topic for topic in empty if topic not in ids or ids[topic] != written[topic].topic_id}

    def digest(self, states: Mapping[str, TopicState]) -> object:
        """While this stays the same, so does a survey."""
        return self._catalog.digest([state.oid for state in states.values()])

    def survey(self, states: Mapping[str, TopicState], *, first_start: bool, adopting: bool = False) -> Survey:
        """`adopting`: a topic that has records and no state is taken over, and not refused."""
        survey = self.look(states, first_start=first_start, adopting=adopting)
        raise_all(survey.problems)
        return survey

    def look(self, states: Mapping[str, TopicState], *, first_start: bool, adopting: bool = False) -> Survey:
        """Goes on past problems, so that all can be told at once."""
        survey = Survey(self.digest(states), first_start)
        listing = self._catalog.listing()
        choices = selection.choose(self._settings, listing, states.values())
        names = {choice.listed.oid: choice.name for choice in choices if choice.listed}
        tables = self._catalog.tables(names, with_partitions=True)
        if tables.keys() != names.keys():
            return self.look(states, first_start=first_start, adopting=adopting)  # one was dropped just now
        takes_over = adopting and not states and self._settings.format == "debezium"
        unknown = [choice.topic for choice in choices if choice.topic not in states]
        used = self._ever_written(unknown) if takes_over else self._reader.with_records(unknown)
        messages = [OwnTopics.under(self._settings.topic_prefix).message]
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
        flowing = {state.oid: state for state in states.values() if state.captured}
        hiding = [state for state in states.values() if state.seen and state.seen.hidden]
        for choice in choices:
            state = states.get(choice.topic)
            if not choice.listed and not (state and choice.topic in existing):
                continue
            candidate = Candidate(choice, tables[choice.listed.oid] if choice.listed else None, state)
            candidate.earlier = (
                flowing.get(choice.listed.oid) if choice.listed and not (state and state.captured) else None
            )
            problems = (takes_over and self._leaf_topics(candidate)) or self._examine(candidate, names, survey)
            with collecting(problems):
                if candidate.table and candidate.fit and choice.by_pattern and not state:
                    columns.check_not_a_copy(candidate.table, candidate.fit.treatments, hiding)
                if candidate.table and candidate.fit and not choice.by_pattern and choice.topic in used and adopting:
                    columns.check_hidden_are_found(choice.entry, candidate.table, candidate.fit.numbers)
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
            must_flow = first_start or takes_over or (adopting and choice.topic in used) or (state and state.captured)
            if problems and choice.by_pattern and not must_flow:
                survey.skipped[choice.name] = problems[0]
            else:
                survey.problems += problems
            if state and not problems and choice.topic not in existing:
                survey.missing_topics.add(choice.topic)
        return survey

    def check_schemas(self, candidate: Candidate) -> None:
        """Whether the registry would take the table as it is now."""
        topic, fit = candidate.choice.topic, candidate.fit
        schemas = {"value": fit.layout.schema, "key": candidate.key_schema} if fit else {}
        for part, text in schemas.items():
            if text and not self._registry.would_take(f"{topic}-{part}", text):
                raise Fatal(
                    f"{candidate.choice.name} is not compatible with the registry's schema for {topic}-{part}.",
                    "give the table another `topic`. If nothing reads that subject, it can be deleted instead.",
                )

    def establish(self, survey: Survey, *, patient: bool = False) -> None:
        """Publishes the tables, makes their topics, and freezes the keys of new ones."""
        fit = [(candidate, candidate.table) for candidate in survey.candidates if candidate.table and candidate.fit]
        survey.locked = self._publication.set_tables(
            {table.oid: (table, candidate.choice.entry.where) for candidate, table in fit},
            {table.oid for candidate, table in fit if self._is_published(candidate, table)},
            patient=patient,
        )
        if wanted := [each.wanted_topic for each in survey.candidates if each.choice.topic not in self._ready]:
            counts = self._topics.ensure(wanted)
            self._ready |= {topic.name: counts[topic.name] for topic in wanted}
            survey.batch_limit = self._topics.smallest_batch_limit([topic.name for topic in wanted])
            self._ids |= self._topics.ids([topic.name for topic in wanted])
        for candidate, table in fit:
            candidate.topic_id = self._ids.get(candidate.choice.topic)
            if table.oid not in survey.locked:
                candidate.member = self._publication.member(table.oid)
                candidate.state = candidate.state or self._first_state(candidate, self._ready[candidate.choice.topic])

    def _examine(self, candidate: Candidate, captured: Mapping[int, TableName], survey: Survey) -> list[Fatal]:
        problems: list[Fatal] = []
        if not (table := candidate.table):
            return problems
        entry, flowing = candidate.choice.entry, bool(candidate.state and candidate.state.captured)
        with collecting(problems):
            fitness.check_publishable(table, captured)
            candidate.fit = self._fit(candidate, table, survey, flowing=flowing)
        if problems and isinstance(problems[0], Harmful) and flowing and self._settings.postgres.manage_publication:
            candidate.harm = problems[0]  # a stop would leave it published, and the application's writes failing
            return []
        if candidate.fit:  # or its fix would be to publish a table that must not be
            with collecting(problems):
                self._publication.check_table(table, entry.where)
        if entry.backfill and not flowing:
            with collecting(problems):
                fitness.check_readable(table)
        return problems

    def _fit(self, candidate: Candidate, table: Table, survey: Survey, *, flowing: bool) -> Fit:
        choice, entry, state = candidate.choice, candidate.choice.entry, candidate.state
        numbers = columns.numbers(entry, table, candidate.earlier or state)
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
        layout, names = (
            self._format.value_layout(choice.topic, table.shape, treatments),
            [column.name for column in key],
        )
        for name in layout.left_out:
            survey.warnings.append(f'The column "{name}" of {table.name} is left out, as Debezium leaves out its type')
        key_schema = self._format.first_key_schema(choice.topic, table.shape, names, treatments) if key else None
        return Fit(numbers, treatments, layout, key, key_schema, weak_partition)

    def _ever_written(self, topics: list[str]) -> list[str]:
        """Also those whose records have expired: their consumers still have the rows."""
        found = self._reader.with_records(topics)
        emptied = set(topics) - set(found) - self._topics.never_written(topics)  # or all that they got was aborted
        return found + [t for t in emptied if any(span.start for span in self._reader.spans(t, settled=True).values())]

    def _leaf_topics(self, candidate: Candidate) -> list[Fatal]:
        problems: list[Fatal] = []
        if (table := candidate.table) and not self._publication.goes_via_root:
            prefix = self._settings.topic_prefix
            leaves = {selection.default_topic(prefix, leaf.name): leaf.name for leaf in table.partitions}
            with collecting(problems):
                takeover.check_no_leaf_topics(table, [*leaves.values()] if self._ever_written([*leaves]) else [])
        return problems

    def _adopted(self, candidate: Candidate, partitions: int) -> TopicState:
        ends = self._reader.ends(candidate.choice.topic)
        if self._settings.format == "native":
            state = rebinding.adopted(self._first_state(candidate, partitions), ends)
        else:
            first = self._first_state(candidate, partitions, registering=False)
            key_id, _ = self._registry.latest(f"{first.topic}-key") or (None, None)
            state = takeover.adopted(first, ends, self._registry.schema, key_id, self._server.present_lsn())
        return state.model_copy(update={"value_schema_id": 0})

    def _is_published(self, candidate: Candidate, table: Table) -> bool:
        member, where = self._publication.member(table.oid), candidate.choice.entry.where
        if member and member.all_columns and not (member.filtered or where):
            return True
        seen = candidate.state and candidate.state.seen
        return bool(member and seen and (seen.membership, seen.where) == (member.token, where))

    def _first_state(self, candidate: Candidate, partitions: int, *, registering: bool = True) -> TopicState:
        choice, table, fit = candidate.choice, candidate.table, candidate.fit
        assert table and fit
        frozen = None
        if text := candidate.key_schema:
            schema_id = 0
            if registering:
                schema_id, text = formats.key_schema_to_freeze(self._settings, self._registry, choice.topic, text)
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
