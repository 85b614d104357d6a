"""Connect's `topic.creation.*` becomes `kafka.topics`, and settings in the tables' entries."""

import re
from dataclasses import dataclass
from typing import Any

from connector.commands.import_debezium.properties import Properties
from connector.config.patterns import PatternBudget, pattern
from connector.config.regex import BadRegex
from connector.config.table_settings import TopicRoute
from connector.config.topic_names import default_topic, routed
from connector.config.writing import WithReferences
from connector.errors import BadUsage
from connector.model.names import TableName

GROUPS_MAX = 30  # each table is compared with each

_GROUPS = "topic.creation.groups"
_COUNTS = {"partitions": "partitions", "replication.factor": "replication_factor"}
_BROKERS_DEFAULT = "-1"


@dataclass(frozen=True)
class _Group:
    include: str
    exclude: str
    counts: dict[str, Any]
    config: dict[str, WithReferences]


class TopicCreation:
    """A topic is in the first group that matches it. It gets the default's counts, but not the default's config."""

    def __init__(self, properties: Properties, prefix: str, routes: list[TopicRoute]) -> None:
        self._routes = routes
        self._properties = properties
        self._prefix = prefix
        names = [name for name in dict.fromkeys(properties.take_list(_GROUPS)) if name != "default"]
        if len(names) > GROUPS_MAX:
            raise BadUsage(f"`{_GROUPS}` has more than {GROUPS_MAX} entries.", "shorten the list.")
        self._default = self._group("default", {})
        self._groups = [self._group(name, self._default.counts) for name in names]
        budget = PatternBudget()
        try:
            for group in self._groups:
                budget.compile(group.include)
                budget.compile(group.exclude)
        except BadRegex as error:
            self._refuse(str(error))
        if self._groups and "${" in prefix:
            self._refuse("the topics' names depend on a reference")

    @property
    def for_all(self) -> dict[str, Any]:
        """`kafka.topics`."""
        config = {"config": self._default.config} if self._default.config and not self._groups else {}
        return self._default.counts | config

    def for_entry(self, table: TableName | None) -> dict[str, Any]:
        """What a table's entry adds to that. None stands for a pattern."""
        if not self._groups:
            return {}
        if table is None:
            self._properties.refuse(_GROUPS, "a pattern's tables may be in any of them. See `topic_config`")
            return {}
        topic = routed(default_topic(self._prefix, table), self._routes)
        group = next((each for each in self._groups if _is_in(topic, each)), self._default)
        counts = {} if group is self._default else group.counts
        return counts | ({"topic_config": group.config} if group.config else {})

    def _refuse(self, problem: str) -> None:
        self._properties.refuse(_GROUPS, f"{problem}. See `topic_config`")
        self._groups = []

    def _group(self, name: str, default_counts: dict[str, Any]) -> _Group:
        properties, start = self._properties, f"topic.creation.{name}."
        include, exclude = (_any_of(properties.take_list(start + each)) for each in ("include", "exclude"))
        counts: dict[str, Any] = {}
        for theirs, ours in _COUNTS.items():
            count = properties.take(start + theirs)
            if count == _BROKERS_DEFAULT and ours in default_counts:
                properties.refuse(start + theirs, f"write the broker's default as `{ours}` in those tables' entries")
            elif re.fullmatch("[0-9]{1,10}", count):
                counts[ours] = int(count)
            elif count not in ("", _BROKERS_DEFAULT):  # loading the config validates it
                counts[ours] = properties.with_our_references(start + theirs, count)
        config = {
            each.removeprefix(start): properties.with_our_references(each, properties.take(each))
            for each in properties.names(re.escape(start) + ".+")
        }
        if any(each.startswith("retention.") for each in config):
            # Walferry would compact the topic, and Kafka then applies no retention.
            config.setdefault("cleanup.policy", WithReferences("delete"))
        return _Group(include, exclude, counts, config)


def _any_of(regexes: list[str]) -> str:
    """A pattern in which case counts, as it does for Connect."""
    return f"/(?-i)(?:{'|'.join(regexes)})/"


def _is_in(topic: str, group: _Group) -> bool:
    return pattern(group.include).matches_text(topic) and not pattern(group.exclude).matches_text(topic)
