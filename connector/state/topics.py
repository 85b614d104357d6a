"""The internal topics: those that hold Walferry's state, and events that are not rows."""

from collections.abc import Collection
from typing import NamedTuple, Self

from connector.config import Settings
from connector.config.topic_names import folded, is_legal, routed
from connector.errors import BadSetting
from connector.model.records import TopicKind, WantedTopic


class InternalTopics(NamedTuple):
    checkpoint: str
    tables: str
    commands: str
    journal: str
    status: str
    held: str
    sequences: str
    transaction: str
    message: str
    dead_letters: str

    @classmethod
    def under(cls, prefix: str) -> Self:
        return cls(*(f"{prefix}.{suffix.replace('_', '-')}" for suffix in cls._fields))

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Routes also rename the topics of transactions and messages, if those are on.

        They must stay under the prefix, since no state records that they are ours.
        """
        names = cls.under(settings.topic_prefix)
        for field, is_on in (("transaction", settings.transaction_events), ("message", settings.messages)):
            was = getattr(names, field)
            if is_on and (topic := routed(was, settings.topic_routes)) != was:
                if not is_legal(topic) or folded(topic) in map(folded, names):
                    problem = f"renames {was} to {topic[:300]!r}, which is taken or is no topic's name."
                    raise BadSetting(("topic_routes",), problem, "change that route.")
                if not topic.startswith(f"{settings.topic_prefix}."):
                    problem = f"renames {was} to {topic}, and that topic must stay under `kafka.topic_prefix`."
                    raise BadSetting(("topic_routes",), problem, "make the route's `regex` match only tables' topics.")
                names = names._replace(**{field: topic})
        return names


def of_all_connectors(existing: Collection[str]) -> list[InternalTopics]:
    """The internal topics of each connector that has its state among the `existing` topics."""
    prefixes = (topic.removesuffix(".checkpoint") for topic in existing if topic.endswith(".checkpoint"))
    return [names for names in map(InternalTopics.under, prefixes) if names.tables in existing]


def internal_topics(settings: Settings) -> list[WantedTopic]:
    own = InternalTopics.of(settings)
    kinds = {
        **dict.fromkeys((own.checkpoint, own.tables, own.commands), TopicKind.STATE),
        own.journal: TopicKind.JOURNAL,
        own.status: TopicKind.STATUS,
        own.held: TopicKind.HELD,
        own.sequences: TopicKind.STATE if settings.sequences else None,
        own.transaction: TopicKind.EVENTS if settings.transaction_events else None,
        own.message: TopicKind.EVENTS if settings.messages else None,
        own.dead_letters: TopicKind.JOURNAL if settings.on_bad_row == "dead_letter" else None,
    }
    wanted = [WantedTopic(name, kind) for name, kind in kinds.items() if kind]
    if heartbeat := heartbeat_topic(settings):
        wanted.append(WantedTopic(heartbeat, TopicKind.LOG, partitions=1))
    return wanted


def heartbeat_topic(settings: Settings) -> str | None:
    if not settings.heartbeat:
        return None
    topic = settings.heartbeat.topic.replace("{prefix}", settings.topic_prefix)
    if not is_legal(topic) or folded(topic) in map(folded, InternalTopics.of(settings)):
        raise BadSetting(("heartbeat", "topic"), "is taken, or is no topic's name.", "choose another.")
    return topic


def own_topics(settings: Settings) -> list[str]:
    """The names that no table and no outbox may have."""
    return [*InternalTopics.of(settings), *filter(None, [heartbeat_topic(settings)])]
