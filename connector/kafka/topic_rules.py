"""The settings that each kind of topic is created with, and those that an existing one must have."""

from collections.abc import Iterator, Mapping

from connector.config.settings import TopicSettings
from connector.errors import TopicRefused
from connector.model.records import TopicKind, WantedTopic

_HOUR_MS = 3600 * 1000
_DAY_MS = str(24 * _HOUR_MS)
_WEEK_MS = str(7 * 24 * _HOUR_MS)
NEVER_EXPIRES = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_CONFIGS = {
    TopicKind.KEYED: {
        "cleanup.policy": "compact",
        "min.compaction.lag.ms": _WEEK_MS,
        "delete.retention.ms": _WEEK_MS,
    },
    TopicKind.KEYLESS: {"cleanup.policy": "delete"},
    TopicKind.LOG: {"cleanup.policy": "delete"},
    # The active segment is never compacted, so it is kept small.
    TopicKind.STATE: {"cleanup.policy": "compact", "segment.bytes": str(4 << 20)},
    TopicKind.JOURNAL: NEVER_EXPIRES,
    TopicKind.EVENTS: {"cleanup.policy": "delete"},
    TopicKind.STATUS: {"cleanup.policy": "delete", "retention.ms": _DAY_MS, "segment.ms": _DAY_MS},
    # A broker frees its disk by whole segments.
    TopicKind.HELD: NEVER_EXPIRES | {"segment.bytes": str(100 << 20), "segment.ms": str(_HOUR_MS)},
}


def first_config(topic: WantedTopic, settings: TopicSettings) -> dict[str, str]:
    config = _CONFIGS[topic.kind]
    chosen = settings.config | dict(topic.config)
    if topic.kind is TopicKind.KEYED:
        return config | chosen
    if topic.kind is TopicKind.LOG:  # compaction would remove its events, so only its own entry can ask for that
        return settings.config | config | dict(topic.config)
    if topic.kind in (TopicKind.KEYLESS, TopicKind.EVENTS):
        return chosen | config
    return config


def refusal(topic: WantedTopic, config: Mapping[str, str], partitions: int) -> TopicRefused | None:
    name, kind = topic.name, topic.kind
    policy = config["cleanup.policy"]
    if kind is TopicKind.STATE and (policy != "compact" or partitions != 1):
        problem = (
            f"The topic {name} has {partitions} partitions and cleanup.policy={policy}, so Walferry's state could "
            "expire or be read out of order."
        )
        return TopicRefused(problem, "it needs one partition and cleanup.policy=compact.", name)
    if kind is TopicKind.HELD and (wrong := [key for key in NEVER_EXPIRES if config.get(key) != NEVER_EXPIRES[key]]):
        problem = f"The topic {name} has {wrong[0]}={config.get(wrong[0])}, so held changes could be lost from it."
        return TopicRefused(problem, f"set {', '.join(f'{key}={NEVER_EXPIRES[key]}' for key in wrong)}.", name)
    if kind in (TopicKind.KEYLESS, TopicKind.JOURNAL) and "compact" in policy:
        problem = f"The topic {name} is compacted, and its records have no key."
        return TopicRefused(problem, "set cleanup.policy=delete.", name)
    if kind is TopicKind.EVENTS and "compact" in policy:
        problem = f"The topic {name} is compacted, which would remove events."
        return TopicRefused(problem, "set cleanup.policy=delete.", name)
    if (pinned := topic.pinned_partitions) and partitions < pinned:
        problem = f"The topic {name} has {partitions} partitions, and its keys are spread over {pinned}."
        return TopicRefused(problem, f"raise it to {pinned} partitions.", name)
    return None


def warnings(topic: WantedTopic, config: Mapping[str, str], partitions: int, settings: TopicSettings) -> Iterator[str]:
    policy = config["cleanup.policy"]
    if (pinned := topic.pinned_partitions) and partitions > pinned:
        yield f"{topic.name}: only the first {pinned} of {partitions} partitions are used, so that no key moves"
    is_as_asked = "cleanup.policy" in settings.config or "cleanup.policy" in topic.config
    if topic.kind is TopicKind.KEYED and "delete" in policy and not is_as_asked:
        yield f"{topic.name} has cleanup.policy={policy}, so rows that never change will expire from it"
