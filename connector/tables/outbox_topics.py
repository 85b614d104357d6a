"""Opens the topic that an outbox event names, before the first such event of a session is encoded.

The name comes from a row, so it is checked before anything is made for it. A table's state has each of its topics,
with the count of partitions that it first had: an aggregate's events stay in order if partitions are added.

If we die here: a topic may be made that no state lists, and the same event opens it again.

Shown by tests/system/events/test_outbox.py.
"""

from collections.abc import Collection

from connector import ports
from connector.config import Settings
from connector.config.table_settings import OutboxRouting
from connector.config.topic_names import PLACEHOLDER, TOPIC_LENGTH_MAX, folded, is_legal, routed
from connector.delivery.journal import Journal
from connector.errors import BadEvent, Incompatible, SmallTopic, TableError
from connector.events.encodings import Encoding
from connector.events.plan import OutboxTopic
from connector.pgoutput import Row
from connector.state.topics import of_all_connectors, own_topics
from connector.tables import logs, losses, schemas
from connector.tables.captures import Capture, Captures
from connector.tables.encoder_factory import TableEncoder

TOPICS_MAX = 1000  # of one outbox, so that routing by a column with a value for each row does not fill the cluster
ROUTES_MAX = 10_000  # that an encoder remembers
_OTHER_NAME = "give it another name, with the outbox's `topic` or with `topic_routes`"


def topic_name(settings: Settings, outbox: OutboxRouting, route: object) -> str:
    """`route` is the column's value. Raises BadEvent."""
    if not isinstance(route, bytes) or not route:
        raise BadEvent(f'Its "{outbox.route_by}" is null or empty, so it names no topic.', "choose another `route_by`")
    values = {"value": route[: 2 * TOPIC_LENGTH_MAX].decode(errors="replace"), "prefix": settings.topic_prefix}
    name = routed(PLACEHOLDER.sub(lambda it: values[it[1]], outbox.topic), settings.topic_routes)
    if not is_legal(name):
        raise BadEvent(f"Its topic would be {name[:TOPIC_LENGTH_MAX]!r}, which Kafka does not allow.", _OTHER_NAME)
    return name


class OutboxTopics:
    def __init__(
        self,
        settings: Settings,
        captures: Captures,
        topics: ports.Topics,
        registry: ports.SchemaRegistry,
        journal: Journal,
        batch_bytes: int,
    ) -> None:
        self._settings = settings
        self._captures = captures
        self._topics = topics
        self._registry = registry
        self._journal = journal
        self._batch_bytes = batch_bytes
        self._of_messages: dict[str, int] = {}
        self.opened: dict[str, int] = {}  # with their counts of partitions. Replaced whole, for the topic watcher.

    def forget_routes(self, encoder: TableEncoder) -> None:
        """Bounds their memory. Call before `open_for`, when all rows that it was called for are encoded."""
        if (plan := encoder.plan.outbox) and len(plan.topics) >= ROUTES_MAX:
            plan.topics.clear()

    def open_for(self, encoder: TableEncoder, row: Row) -> None:
        """Raises BadEvent, or another TableError."""
        plan, layout = encoder.plan.outbox, encoder.outbox
        assert plan and layout
        route = row[plan.route.at]
        if route in plan.topics:
            return
        name = topic_name(self._settings, layout.settings, route)
        assert isinstance(route, bytes)
        partitions = self._pinned_partitions(encoder.capture, name)
        key, value = plan.key, plan.value
        key_id = 0
        if key.encoding.uses_registry:
            key_id, _ = schemas.key_schema_to_freeze(self._settings, self._registry, name, key.schema_text)
        value_schema = layout.value_schema(value, route.decode(errors="replace"))
        value_frame = layout.value_frame(value, value_schema, self._schema_id(name, value.encoding, value_schema))
        plan.topics[route] = OutboxTopic(name, partitions, key.encoding.framing(key.schema_text, key_id), value_frame)

    def open_for_message(self, route: bytes) -> tuple[str, int]:
        """Returns the topic and its count of partitions."""
        assert self._settings.outbox_messages
        name = topic_name(self._settings, self._settings.outbox_messages, route)
        if name not in self._of_messages:
            _check_room(self._of_messages)
            self._of_messages[name] = self._open(name, None)
        return name, self._of_messages[name]

    def _pinned_partitions(self, capture: Capture, name: str) -> int:
        known = capture.state.outbox_topics or {}
        if name not in known:
            _check_room(known)
        partitions = self._open(name, capture)
        if name not in known:
            self._captures.update(capture, outbox_topics=known | {name: partitions})
            self._journal.note("outbox_topic", capture.state.table, f"Events of {capture.state.table} go to {name}")
        return known.get(name, partitions)

    def _open(self, name: str, capture: Capture | None) -> int:
        """Returns the count of partitions that outboxes use of it."""
        states = self._captures.states.values()
        pinned = next(filter(None, ((each.outbox_topics or {}).get(name) for each in states)), None)
        if name not in self.opened:
            existing = self._topics.partition_counts()
            self._check_name(name, existing)
            wanted = [logs.outbox_topic(capture.entry if capture else None, name, pinned)]
            self._topics.check(wanted)  # a refused write would end the session for all tables
            if capture and pinned and name not in existing:
                self._note_loss(name)
            partitions = self._topics.ensure(wanted)[name]
            if (limit := self._topics.smallest_batch_limit([name])) and limit < self._batch_bytes:
                raise SmallTopic(name, limit)
            self.opened = self.opened | {name: partitions}
        return pinned or self.opened[name]

    def _note_loss(self, name: str) -> None:
        for capture in self._captures.active.values():
            if name in (capture.state.outbox_topics or ()):
                self._captures.say_events_may_be_missing(capture, losses.deleted(name).message)

    def _check_name(self, name: str, existing: Collection[str]) -> None:
        owners = {folded(topic): f"the topic {topic}" for topic in existing if topic != name}
        for names in of_all_connectors(existing):
            owners |= dict.fromkeys(map(folded, names), "a connector's own topic")
        owners |= dict.fromkeys(map(folded, own_topics(self._settings)), "Walferry's own topic")
        states = (state for state in self._captures.states.values() if not state.is_outbox)
        owners |= {folded(state.topic): f"the topic of {state.table}" for state in states}
        owner = "the names that Kafka and its tools use" if name.startswith("_") else owners.get(folded(name))
        if owner:
            raise BadEvent(f"Its topic would be {name}, which collides with {owner}.", _OTHER_NAME)

    def _schema_id(self, topic: str, encoding: Encoding, schema: str) -> int:
        try:
            return schemas.register(self._registry, topic, "value", schema) if encoding.uses_registry else 0
        except Incompatible:
            raise TableError(
                f"The registry finds the outbox's events incompatible with {topic}-value.", f"{_OTHER_NAME}."
            ) from None


def _check_room(known: dict[str, int]) -> None:
    if len(known) >= TOPICS_MAX:
        raise BadEvent(f"The outbox has {TOPICS_MAX:,} topics, and it names one more.", "check `route_by`")
