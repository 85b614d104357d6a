"""Brings the publication, the topics and the key schemas in line with a discovery.

If we die before the outcome is stored: the next discovery finds the same differences, and it comes before any row.

Shown by tests/system/runtime/test_start.py and tests/system/tables/test_lost_topics.py.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain

from connector import ports
from connector.config import Settings
from connector.errors import Fatal, TableError, TopicRefused, raise_all
from connector.model.records import TopicLog
from connector.model.tables import Table
from connector.state.tables import CaptureState
from connector.tables import losses, problem_groups, schemas
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose


@dataclass
class Provisioned:
    locked: dict[int, str]  # the tables that could not be published just now, and who has the lock
    # These cover only the topics that are new to this session:
    logs: dict[str, TopicLog] = field(default_factory=dict)
    lost_topics: dict[str, losses.Loss] = field(default_factory=dict)  # by destination
    batch_limit: int | None = None  # the smallest of their batch size limits, in bytes


class Provisioner:
    def __init__(
        self, settings: Settings, publication: ports.Publication, topics: ports.Topics, registry: ports.SchemaRegistry
    ) -> None:
        self._settings = settings
        self._publication = publication
        self._topics = topics
        self._registry = registry
        self.known_topics: dict[str, int] = {}  # created or checked in this session, with their counts of partitions
        self._lost_keys: dict[str, TableError] = {}  # by destination: the registry has lost its key's schema

    def provision(self, discovery: Discovery, *, long_wait: bool) -> Provisioned:
        """Publishes the tables, creates their topics, and freezes the keys of new ones."""
        provisioned = Provisioned(self.publish(discovery, long_wait=long_wait))
        if new := self._create_topics(discovery):
            names = [each.match.topic for each in new]
            provisioned.batch_limit = self._topics.smallest_batch_limit(names)
            logs = self._topics.logs(names)
            provisioned.logs = logs
            states = [each.state for each in new if each.state and each.state.topic in logs]
            provisioned.lost_topics = losses.of_topics(states, logs, self._topics)
        # The tables of a shared topic spread their keys alike.
        siblings = {each.state.topic: each.state for each in discovery.tables if each.state and each.state.key}
        for each in list(discovery.tables):
            if each.table and each.mapping and each.table.oid not in provisioned.locked:
                try:
                    self._freeze_key(each, siblings.get(each.match.topic))
                    each.member = self._publication.member(each.table.oid)
                except TableError as error:
                    self._refuse(each, error, discovery)
        discovery.raise_problems()
        return provisioned

    def restore_key_schemas(self, discovery: Discovery, lost: Iterable[losses.LostSchemas]) -> None:
        """Call before any other schema is registered. It goes in the order of the ids, to get the same ones again."""
        by_destination = {each.match.destination: each for each in discovery.tables}
        states = [each.state for each in lost if each.key and each.state.destination in by_destination]
        keyed = [(state.key, state) for state in states if state.key]
        logs = self._topics.logs([state.topic for _, state in keyed]) if keyed else {}
        for key, state in sorted(keyed, key=lambda each: each[0].schema_id):
            try:
                is_empty = losses.is_made_anew(state, logs.get(state.topic))
                schema_id = losses.key_schema_id(state, self._registry, is_empty=is_empty)
            except TableError as error:
                self._lost_keys[state.destination] = error
            else:
                restored = key.model_copy(update={"schema_id": schema_id})
                by_destination[state.destination].state = state.model_copy(update={"key": restored})
        if not self._settings.holds_tables:
            raise_all(problem_groups.grouped(self._lost_keys.values()))

    def _create_topics(self, discovery: Discovery) -> list[DiscoveredTable]:
        """Returns the tables whose topics are new to this session, without those that Kafka refuses."""
        new: dict[str, list[DiscoveredTable]] = {}
        for each in discovery.tables:
            if each.wanted_topics and each.match.topic not in self.known_topics:
                new.setdefault(each.match.topic, []).append(each)
        while new:
            try:
                counts = self._topics.ensure([topic for each in chain(*new.values()) for topic in each.wanted_topics])
            except Fatal as error:
                refusals = [each for each in error.each if isinstance(each, TopicRefused)]
                if len(refusals) < len(error.each):
                    raise
                for refusal in refusals:
                    discovery.missing_topics.discard(refusal.topic)  # it may only be hidden from us
                    for each in new.pop(refusal.topic):
                        self._refuse(each, refusal if each.table else _for_dropped_table(each, refusal), discovery)
            else:
                self.known_topics |= {name: counts[name] for name in new}
                break
        return list(chain(*new.values()))

    def _freeze_key(self, discovered: DiscoveredTable, sibling: CaptureState | None) -> None:
        destination, state = discovered.match.destination, discovered.state
        assert discovered.mapping
        if not state:
            key = schemas.frozen_key(self._settings, self._registry, discovered.match, discovered.mapping)
            partitions = sibling.partitions if sibling else self.known_topics.get(discovered.match.topic, 1)
            discovered.state = discovered.first_state(partitions, key, self._settings)
            if discovered.match.to.share is not None and not discovered.state.is_outbox:
                discovered.state = self._with_log(discovered.state)
        elif state.key and not state.key.schema_id and state.takeover:  # Debezium had no key of this table there
            key = schemas.frozen_key(self._settings, self._registry, discovered.match, discovered.mapping)
            if key and key.schema_id:
                discovered.state = state.model_copy(update={"key": key})
        elif destination in self._lost_keys:
            self._registry.forget()
            if any(lost.key for lost in losses.in_registry([state], self._registry)):
                raise self._lost_keys[destination]
            del self._lost_keys[destination]

    def _with_log(self, state: CaptureState) -> CaptureState:
        """Other tables' records may have been deleted from a shared topic before this table joins it."""
        log = self._topics.logs([state.topic]).get(state.topic)
        return state.model_copy(update={"topic_id": log.id, "starts": log.starts}) if log else state

    def _refuse(self, discovered: DiscoveredTable, error: Fatal, discovery: Discovery) -> None:
        """Has a captured table held, and a new one skipped, where the config allows that."""
        problems = problem_groups.about(discovered.match.name, [error])
        discovered.mapping = None
        discovery.must_be_repeated = True
        if not self._may_hold(discovery):
            discovery.problems += problems
        elif discovered.is_captured:
            discovered.problems += problems
        else:
            discovery.tables.remove(discovered)
            discovery.skip(discovered, problems)

    def _may_hold(self, discovery: Discovery) -> bool:
        return self._settings.holds_tables and discovery.purpose is Purpose.RUNNING

    def publish(self, discovery: Discovery, *, long_wait: bool) -> dict[int, str]:
        """Returns the tables that are locked. One that PostgreSQL refuses is suspended or skipped in `discovery`."""
        by_oid = {}
        wanted: dict[int, tuple[Table, str | None]] = {}
        unchanged = set()
        optional = set()
        for each in discovery.tables:
            if not each.table:
                continue
            oid = each.table.oid
            if not each.mapping:
                if each.problems and self._publication.member(oid):  # a held table's changes must keep coming
                    wanted[oid] = each.table, None
                    unchanged.add(oid)
                continue
            by_oid[oid] = each
            wanted[oid] = each.table, each.match.entry.where
            if each.is_published_as_configured(self._publication.member(oid)):
                unchanged.add(oid)
            if self._may_hold(discovery) or _may_stay_out(each, discovery.purpose):
                optional.add(oid)
        locked, refused = self._publication.set_tables(wanted, unchanged, optional, long_wait=long_wait)
        for oid, refusal in refused.items():
            each = by_oid[oid]
            if not _may_stay_out(each, discovery.purpose):
                self._refuse(each, refusal, discovery)
            elif each.is_captured:
                each.mapping = None
                each.suspension = refusal
            else:
                discovery.tables.remove(each)
                discovery.skip(each, [refusal])
        return locked


def _for_dropped_table(discovered: DiscoveredTable, refusal: TopicRefused) -> TopicRefused:
    """Kafka gives the same refusal for a hidden topic as for one that was deleted along with its ACLs."""
    return TopicRefused(
        f"{discovered.match.name} is gone, but its last changes may still need its topic. {refusal.problem}",
        f"if you have retired the topic, take the table out of the config or add it to `exclude_tables`. "
        f"Otherwise, {refusal.fix}",
        refusal.topic,
    )


def _may_stay_out(discovered: DiscoveredTable, purpose: Purpose) -> bool:
    """Whether a table is left out if PostgreSQL refuses to publish it. A captured one with a new `where` is not."""
    match, state = discovered.match, discovered.state
    if state and state.captured:
        return bool(match.entry.where and state.seen and state.seen.where == match.entry.where)
    return not match.is_named and (bool(match.inherits) or purpose is not Purpose.FIRST_START)
