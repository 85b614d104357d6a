"""The settings that each kind of topic is created with, and those that an existing one must have."""

from collections.abc import Collection, Iterator, Mapping

from connector.config.settings import TopicSettings
from connector.errors import TopicRefused
from connector.model.records import TopicKind, WantedTopic

_HOUR_MS = 3600 * 1000
_DAY_MS = str(24 * _HOUR_MS)
_WEEK_MS = str(7 * 24 * _HOUR_MS)
NEVER_EXPIRES = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
_LOST_EARLY = {"min.compaction.lag.ms": "all but the last change of a row", "delete.retention.ms": "deletes"}
READ = *NEVER_EXPIRES, *_LOST_EARLY, "max.message.bytes", "unclean.leader.election.enable"  # of a topic that exists
_OF_TABLES = TopicKind.KEYED, TopicKind.KEYLESS, TopicKind.LOG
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


def optional_settings(topic: WantedTopic, settings: TopicSettings) -> dict[str, str]:
    """Those of Walferry's own that the topic can do without, if a broker refuses them."""
    needed = {"cleanup.policy", *(NEVER_EXPIRES if topic.kind is TopicKind.HELD else ())}
    optional = {name: value for name, value in _CONFIGS[topic.kind].items() if name not in needed}
    rest = first_config(topic, settings, refused=optional.items())
    return {name: value for name, value in optional.items() if name not in rest}


def first_config(
    topic: WantedTopic, settings: TopicSettings, refused: Collection[tuple[str, str]] = ()
) -> dict[str, str]:
    """`refused` are some of the `optional_settings`."""
    config = {name: value for name, value in _CONFIGS[topic.kind].items() if (name, value) not in refused}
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
    if kind is TopicKind.STATE and partitions != 1:
        problem = f"The topic {name} has {partitions} partitions, so Walferry's state could be read out of order."
        fix = (
            "delete it, and make it again with one partition and cleanup.policy=compact. If the connector has run "
            "before, `walferry recover` must follow."
        )
        return TopicRefused(problem, fix, name)
    if kind is TopicKind.STATE and policy != "compact":
        problem = f"The topic {name} has cleanup.policy={policy}, so Walferry's state could expire."
        return TopicRefused(problem, "set cleanup.policy=compact.", name)
    if kind is TopicKind.HELD and (wrong := _expiring(config)):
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
        yield (
            f"{topic.name} has cleanup.policy={policy} and retention.ms={config.get('retention.ms')}, so rows that "
            "never change will expire from it. To keep them, set cleanup.policy=compact"
        )
    if topic.kind is TopicKind.JOURNAL and (expiring := _expiring(config)):
        yield f"{topic.name} has {expiring[0]}={config.get(expiring[0])}, so its record of what went wrong will expire"
    if topic.kind is TopicKind.KEYED and "compact" in policy:
        for name, loss in _LOST_EARLY.items():
            is_short = int(config.get(name) or _WEEK_MS) < int(_DAY_MS)
            if is_short and name not in settings.config and name not in topic.config:
                yield f"Tables' topics have {name}={config[name]}, so a consumer that is behind can miss {loss}"
    if config.get("unclean.leader.election.enable") == "true":
        whose = "Tables' topics have" if topic.kind in _OF_TABLES else f"{topic.name} has"
        yield f"{whose} unclean.leader.election.enable=true, so Kafka can lose records that it has acknowledged"


def loss_without(setting: str) -> str | None:
    if setting in _LOST_EARLY:
        return f"a consumer that is behind may miss {_LOST_EARLY[setting]} sooner than after 7 days"
    return "the journal and dead letters may expire" if setting in NEVER_EXPIRES else None


def _expiring(config: Mapping[str, str]) -> list[str]:
    return [name for name, value in NEVER_EXPIRES.items() if config.get(name, value) != value]
