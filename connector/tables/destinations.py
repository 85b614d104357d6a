"""Chooses where a table's records go: a topic of its own, a share of a topic, or an outbox's topics.

Whether a topic is shared decides its keys. So that is settled when the topic is made, and stays.

Shown by tests/unit/config/test_topic_names.py and tests/system/tables/test_shared_topics.py.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from connector.config import Settings, TableSettings, topic_names
from connector.config.table_settings import SharedSettings
from connector.config.topic_names import TOPIC_LENGTH_MAX, default_topic, folded, from_template, is_legal
from connector.errors import Fatal
from connector.model.names import TableName
from connector.state.tables import CaptureState, destination_of


class Destination(NamedTuple):
    topic: str  # of an outbox, the template for its topics
    share: str | None = None
    key_field: str | None = None
    is_chosen: bool = False  # the config names or routes the topic
    may_be_shared: bool = False  # it is not yet, and the config does not say
    # The topics after which schemas are named, if they are others:
    key_namespace: str | None = None
    value_namespace: str | None = None

    @property
    def name(self) -> str:
        return destination_of(self.topic, self.share)


class DestinationChooser:
    def __init__(self, settings: Settings, states: Iterable[CaptureState] = ()) -> None:
        self._settings = settings
        self._by_topic = {state.topic: state for state in states if not state.is_outbox}

    def choose(
        self, name: TableName, entry: TableSettings, state: CaptureState | None = None, *, is_wanted_twice: bool = False
    ) -> Destination:
        """`state` is the one that the table has had so far."""
        default = default_topic(self._settings.topic_prefix, name)
        if entry.outbox:
            share = state.share if state and state.is_outbox else str(name)
            return Destination(entry.outbox.topic, share, is_chosen=True, value_namespace=default)
        found, shared, is_stated = self._named(name, entry) if entry.topic else self._routed(default, entry)
        if not found.is_chosen and state and not state.topic_chosen:
            found = Destination(state.topic)
        stored = self._by_topic.get(found.topic)
        if is_stated or not found.is_chosen:
            pass
        elif stored:
            shared = None if stored.share is None else SharedSettings(key_field=stored.key_field)
        elif is_wanted_twice or _has_no_name_for_each(entry):
            # Routes are Connect's RegexRouter there, which leaves keys as they are.
            is_as_debezium = self._settings.format == "debezium" and not entry.topic
            shared = SharedSettings(key_field=None) if is_as_debezium else SharedSettings()
        else:
            return found._replace(may_be_shared=True)
        if not shared:
            return found
        if shared.key_field and not is_stated:
            found = found._replace(key_namespace=None, value_namespace=None)
        kept = state.share if state and state.topic == found.topic else None
        return found._replace(share=kept or self._share(name, shared), key_field=shared.key_field)

    def _named(self, name: TableName, entry: TableSettings) -> tuple[Destination, SharedSettings | None, bool]:
        """Also returns how it is shared, and whether the config states that."""
        topic = from_template(entry.topic or "", self._settings.topic_prefix, name)
        return Destination(topic, is_chosen=True), entry.shared, "shared" in entry.model_fields_set

    def _routed(self, default: str, entry: TableSettings) -> tuple[Destination, SharedSettings | None, bool]:
        topic = keys = values = default
        shared, is_stated = entry.shared, "shared" in entry.model_fields_set
        for route in self._settings.topic_routes:
            if not topic_names.applies(route, topic):
                continue
            topic = topic_names.replaced(topic, route.regex, route.topic)
            if "shared" in route.model_fields_set and "shared" not in entry.model_fields_set:
                shared, is_stated = route.shared, True
            how = entry.shared or route.shared
            renamed = route.rename_schemas or ("all" if how and how.key_field else "none")
            keys = keys if renamed == "none" else topic
            values = topic if renamed == "all" else values
        namespaces = (None if each == topic else each for each in (keys, values))
        return Destination(topic, None, None, topic != default, False, *namespaces), shared, is_stated

    def _share(self, name: TableName, shared: SharedSettings) -> str:
        prefix = self._settings.topic_prefix
        if not shared.key_regex:
            return from_template(shared.key_value, prefix, name)
        default = default_topic(prefix, name)
        if not topic_names.matches(shared.key_regex, default):
            return default
        return topic_names.replaced(default, shared.key_regex, shared.key_value)


def _has_no_name_for_each(entry: TableSettings) -> bool:
    """Whether the entry's template gives the same topic to tables that its pattern tells apart."""
    if not entry.topic or entry.pattern.name:
        return False
    missing = {part for part in ("schema", "table") if f"{{{part}}}" not in entry.topic}
    return len(missing) == 2 or not missing.isdisjoint(entry.pattern.wild_parts)


def wanted_twice(destinations: Sequence[Destination]) -> set[str]:
    """The topics that are yet to be made, and that the config gives to several tables."""
    counts = Counter(each.topic for each in destinations if each.may_be_shared)
    shared = {each.topic for each in destinations if each.share is not None}
    return {topic for topic, count in counts.items() if count > 1 or topic in shared}


class TopicClaims:
    """Refuses topics that would collide, and tables that cannot share one."""

    def __init__(
        self,
        own: Iterable[str],
        existing: Iterable[str],
        captured: Mapping[str, TableName],
        states: Iterable[CaptureState] = (),
    ) -> None:
        """The `captured` tables, by their destinations, keep those, whoever claims first."""
        self._existing = {folded(topic): topic for topic in existing}
        self._reserved = {folded(topic): "Walferry's own" for topic in own}
        self._owners = dict(captured)
        self._first: dict[str, tuple[Destination, TableName]] = {}  # by folded topic
        self._are_keyed: dict[str, bool] = {}
        self._are_logs: dict[str, bool] = {}
        for state in states:
            if state.is_outbox:
                self._reserved |= {folded(topic): f"the outbox {state.table}'s" for topic in state.topics}
                continue
            self._first[folded(state.topic)] = Destination(state.topic, state.share, state.key_field), state.table
            if state.key_field:
                self._are_keyed[state.topic] = bool(state.key)
                self._are_logs.setdefault(state.topic, bool(state.log_reason))

    def claim(
        self, destination: Destination, table: TableName, *, is_keyed: bool | None, is_log: bool | None, is_outbox: bool
    ) -> None:
        """`is_keyed` and `is_log` are None where they are not to be checked."""
        topic = destination.topic
        first, first_table = self._first.get(folded(topic), (destination, table))
        owner = self._owners.get(destination.name, table)
        fix = "give the table an entry with another `topic`."
        if is_outbox and owner == table:
            return
        if len(topic) > TOPIC_LENGTH_MAX:
            fault = f"is longer than Kafka's {TOPIC_LENGTH_MAX} characters"
        elif not (is_outbox or is_legal(topic)):
            fault = "is not a name that Kafka allows"
        elif folded(topic) in self._reserved:
            fault = f"collides with {self._reserved[folded(topic)]} topic"
        elif owner != table and destination.share is not None:
            fault = f"has {owner}'s rows under the same name, {destination.share}"
            fix = "choose a `key_value` under `shared` that tells them apart, or give the table another `topic`."
        elif owner != table or first.topic != topic:
            fault = f"collides with {owner if owner != table else first_table}'s topic"
            if destination.is_chosen and first.topic == topic:
                fix = f"{fix} To share one, give them all a new topic, with `shared: true`."
        elif self._existing.get(folded(topic), topic) != topic:
            fault = f"collides with the topic {self._existing[folded(topic)]}"
        elif _sharing(first) != _sharing(destination):
            fault = f"is {_sharing(first)} for {first_table}, and would now be {_sharing(destination)}"
            fix = "set `shared` as it was, and alike for all its tables. Or give them a new `topic`."
        elif destination.key_field and is_keyed is not None and self._are_keyed.setdefault(topic, is_keyed) != is_keyed:
            fault = f"is shared by tables {'without' if is_keyed else 'with'} a key"
            fix = f"give {'those' if is_keyed else 'it'} a primary key too, or {fix}"
        elif destination.key_field and is_log is not None and self._are_logs.setdefault(topic, is_log) != is_log:
            fault = "would be both a log and compacted, which loses records of one of its tables"
            fix = f"set `record_key`, `partition_by` and `skipped_operations` alike for its tables, or {fix}"
        else:
            self._owners[destination.name] = table
            self._first.setdefault(folded(topic), (destination, table))
            return
        raise Fatal(f"The topic of {table}, {topic}, {fault}.", fix)


def _sharing(destination: Destination) -> str:
    if destination.share is None:
        return "not shared"
    return f"shared with the key field {destination.key_field}" if destination.key_field else "shared with no key field"
