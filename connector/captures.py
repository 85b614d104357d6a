"""Brings the topics, the stored table state and the publication in line with the config.

A survey only reads, so a start that is refused changes nothing. Then topics are made and keys frozen.
A table joins the publication only after its state is committed, so the stream never brings a row that
the next start could not place.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from connector import ports
from connector.avro import schema
from connector.config import Settings, TableSettings
from connector.core import fitness, keys, selection
from connector.core.journal import Journal
from connector.core.selection import Choice
from connector.errors import Fatal, Gap, Transient, raise_all
from connector.model import Table, TableName, TopicKind, WantedTopic
from connector.state import FrozenKey, KeyColumn, TopicState


@dataclass
class Capture:
    """One table on its way to one topic."""

    entry: TableSettings
    state: TopicState
    table: Table | None  # None once it is dropped


@dataclass
class Survey:
    choices: list[Choice] = field(default_factory=list)
    tables: dict[int, Table] = field(default_factory=dict)
    new_keys: dict[str, tuple[KeyColumn, ...]] = field(default_factory=dict)  # of topics with no state yet
    skipped: dict[TableName, Fatal] = field(default_factory=dict)
    published: set[int] = field(default_factory=set)

    def table(self, choice: Choice) -> Table | None:
        return self.tables[choice.listed.oid] if choice.listed else None


def treatments(entry: TableSettings) -> dict[str, schema.Treatment]:
    return {name: schema.Treatment(column.rename, column.as_ == "text") for name, column in entry.columns.items()}


class Captures:
    def __init__(
        self,
        settings: Settings,
        states: Iterable[TopicState],
        catalog: ports.Catalog,
        publication: ports.Publication,
        topics: ports.Topics,
        reader: ports.Reader,
        registry: ports.Registry,
    ) -> None:
        self._settings = settings
        self._states = {state.topic: state for state in states}
        self._catalog = catalog
        self._publication = publication
        self._topics = topics
        self._reader = reader
        self._registry = registry
        self.active: list[Capture] = []

    def survey(self, *, first_start: bool) -> Survey:
        listing = self._catalog.listing()
        choices = selection.choose(self._settings, listing, self._states.values())
        names = {choice.listed.oid: choice.name for choice in choices if choice.listed}
        survey = Survey(tables=self._catalog.tables(names, with_partitions=True))
        if survey.tables.keys() != names.keys():
            raise Transient("A table was dropped while the catalog was being read")
        survey.published = self._publication.tables() or set()
        used = self._reader.with_records([choice.topic for choice in choices if choice.topic not in self._states])
        if used and first_start:
            raise Gap(f"There is no checkpoint, but the topic {used[0]} has records.")

        problems = selection.missing_tables(self._settings, listing, choices)
        claims = selection.TopicClaims(self._settings.topic_prefix, self._topics.partition_counts())
        for choice in choices:
            try:
                claims.claim(choice)
                if choice.topic in used:
                    raise Fatal(
                        f"The topic {choice.topic} has records that this connector did not write.",
                        f"give {choice.name} another `topic`.",
                    )
                if table := survey.table(choice):
                    fitness.check_publishable(table, names)
                    key = keys.key_columns(table, choice.entry.key)
                    keys.check_key(table, key)
                    if choice.topic not in self._states:
                        self._check_new(choice, table)
                        survey.new_keys[choice.topic] = key
                survey.choices.append(choice)
            except Fatal as problem:
                # Someone else's new table must not stop the tables that already flow.
                if choice.by_pattern and not first_start and choice.topic not in self._states:
                    survey.skipped[choice.name] = problem
                else:
                    problems.append(problem)
        raise_all(problems)
        return survey

    def prepare(self, survey: Survey) -> None:
        """Makes the topics, and freezes the keys of new ones."""
        choices = [c for c in survey.choices if c.topic in self._states or c.topic in survey.new_keys]
        counts = self._topics.ensure([self._wanted(choice.topic, survey) for choice in choices])
        self.active = []
        for choice in choices:
            table = survey.table(choice)
            if known := self._states.get(choice.topic):
                changes = {"table": choice.name, "captured": True, "topic_chosen": bool(choice.entry.topic)}
                state = known.model_copy(update=changes | {"oid": table.oid if table else known.oid})
            else:
                assert table
                state = self._first_state(choice, table, survey.new_keys[choice.topic], counts[choice.topic])
            self.active.append(Capture(choice.entry, state, table))

    def record(self, survey: Survey, journal: Journal) -> None:
        """Stores what `prepare` changed, and says so."""
        for name, problem in survey.skipped.items():
            journal.note("table_skipped", name, f"{name} is not captured. {problem}")
        for capture in self.active:
            state, known = capture.state, self._states.get(capture.state.topic)
            if capture.table and (capture.table.oid not in survey.published or not (known and known.captured)):
                message = f"{state.table} goes to {state.topic} from now on; its earlier rows and changes do not"
                journal.note("table_added", state.table, message)
            if state != known:
                self.keep(state, journal)
        active = {capture.state.topic for capture in self.active}
        for state in list(self._states.values()):
            if state.captured and state.topic not in active:
                journal.note("table_removed", state.table, f"{state.table} no longer goes to {state.topic}")
                self.keep(state.model_copy(update={"captured": False}), journal)

    def publish(self) -> None:
        self._publication.set_tables({c.table.oid: c.table.name for c in self.active if c.table})

    def keep(self, state: TopicState, journal: Journal) -> None:
        self._states[state.topic] = state
        journal.keep(state)

    @staticmethod
    def _check_new(choice: Choice, table: Table) -> None:
        if not choice.by_pattern:
            fitness.check_columns(table, choice.entry)
        schema.value_layout(choice.topic, table.shape, treatments(choice.entry))

    def _wanted(self, topic: str, survey: Survey) -> WantedTopic:
        known = self._states.get(topic)
        keyed = known.key if known else survey.new_keys[topic]
        return WantedTopic(topic, TopicKind.KEYED if keyed else TopicKind.KEYLESS, known.partitions if known else None)

    def _first_state(self, choice: Choice, table: Table, key: tuple[KeyColumn, ...], partitions: int) -> TopicState:
        frozen = None
        if key:
            names = [column.name for column in key]
            text = schema.first_key_schema(choice.topic, table.shape, names, treatments(choice.entry))
            schema_id = self._registry.register(f"{choice.topic}-key", text)
            frozen = FrozenKey(avro_schema=text, schema_id=schema_id, columns=key)
        return TopicState(
            topic=choice.topic,
            topic_chosen=bool(choice.entry.topic),
            table=choice.name,
            oid=table.oid,
            captured=True,
            partitions=partitions if key else 1,
            key=frozen,
        )
