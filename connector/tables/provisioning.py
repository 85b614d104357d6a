"""Brings the publication, the topics and the key schemas in line with a discovery.

If we die before the outcome is stored: the next discovery finds the same differences, and it comes before any row.

Shown by tests/system/runtime/test_start.py and tests/system/tables/test_lost_topics.py.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from connector import ports
from connector.config import Settings
from connector.errors import Fatal, collecting, raise_all
from connector.model.records import TopicLog
from connector.tables import losses, problem_groups, schemas
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose


@dataclass
class Provisioned:
    locked: dict[int, str]  # the tables that could not be published just now, and who has the lock
    # These cover only the topics that are new to this session:
    logs: dict[str, TopicLog] = field(default_factory=dict)
    lost_topics: dict[str, losses.Loss] = field(default_factory=dict)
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

    def provision(self, discovery: Discovery, *, long_wait: bool) -> Provisioned:
        """Publishes the tables, creates their topics, and freezes the keys of new ones."""
        provisioned = Provisioned(self._publish(discovery, long_wait=long_wait))
        if new := [each for each in discovery.tables if each.match.topic not in self.known_topics]:
            names = [each.match.topic for each in new]
            counts = self._topics.ensure([each.wanted_topic for each in new])
            self.known_topics |= {name: counts[name] for name in names}
            provisioned.batch_limit = self._topics.smallest_batch_limit(names)
            logs = self._topics.logs(names)
            provisioned.logs = logs
            states = [each.state for each in new if each.state and each.state.topic in logs]
            provisioned.lost_topics = losses.of_topics(states, logs, self._topics)
        for each in discovery.tables:
            if each.table and each.mapping and each.table.oid not in provisioned.locked:
                each.member = self._publication.member(each.table.oid)
                if not each.state:
                    key = schemas.frozen_key(self._settings, self._registry, each.match.topic, each.mapping)
                    each.state = each.first_state(self.known_topics[each.match.topic], key)
        return provisioned

    def restore_key_schemas(self, discovery: Discovery, lost: Iterable[losses.LostSchemas]) -> None:
        """Call before any other schema is registered. It goes in the order of the ids, to get the same ones again."""
        by_topic = {each.match.topic: each for each in discovery.tables}
        states = [each.state for each in lost if each.key and each.state.topic in by_topic]
        keyed = [(state.key, state) for state in states if state.key]
        logs = self._topics.logs([state.topic for _, state in keyed]) if keyed else {}
        problems: list[Fatal] = []
        for key, state in sorted(keyed, key=lambda each: each[0].schema_id):
            with collecting(problems):
                is_empty = losses.is_made_anew(state, logs.get(state.topic))
                schema_id = losses.key_schema_id(state, self._registry, is_empty=is_empty)
                restored = key.model_copy(update={"schema_id": schema_id})
                by_topic[state.topic].state = state.model_copy(update={"key": restored})
        raise_all(problem_groups.grouped(problems))

    def _publish(self, discovery: Discovery, *, long_wait: bool) -> dict[int, str]:
        """Returns the tables that are locked. One that PostgreSQL refuses is suspended or skipped in `discovery`."""
        by_oid = {}
        wanted = {}
        unchanged = set()
        optional = set()
        for each in discovery.tables:
            if not (each.table and each.mapping):
                continue
            oid = each.table.oid
            by_oid[oid] = each
            wanted[oid] = each.table, each.match.entry.where
            if each.is_published_as_configured(self._publication.member(oid)):
                unchanged.add(oid)
            if _may_stay_out(each, discovery.purpose):
                optional.add(oid)
        locked, refused = self._publication.set_tables(wanted, unchanged, optional, long_wait=long_wait)
        for oid, refusal in refused.items():
            each = by_oid[oid]
            if each.is_captured:
                each.mapping = None
                each.suspension = refusal
            else:
                discovery.tables.remove(each)
                discovery.skipped[each.match.name] = [refusal]
        return locked


def _may_stay_out(discovered: DiscoveredTable, purpose: Purpose) -> bool:
    """Whether a table is left out if PostgreSQL refuses to publish it. A captured one with a new `where` is not."""
    match, state = discovered.match, discovered.state
    if state and state.captured:
        return bool(match.entry.where and state.seen and state.seen.where == match.entry.where)
    return not match.is_named and (bool(match.inherits) or purpose is not Purpose.FIRST_START)
