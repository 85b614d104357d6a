"""Tells a log from a mirror.

A mirror's latest records equal its table, and backfills and sweeps keep that so. A log only has the table's changes.
It is never swept or verified, and after its first backfill it gets one only on request.
"""

from collections.abc import Collection

from connector.config import TableSettings
from connector.model.records import TopicKind, WantedTopic
from connector.state.tables import CaptureState
from connector.tables.destinations import Destination

_TAKEN_OVER = "its earlier records do not say which table they are of"


def reason(entry: TableSettings, to: Destination, key: Collection[str], was: str | None = None) -> str | None:
    """None for a mirror. `was` is the reason that is stored."""
    reasons = {
        "it is an outbox": entry.outbox,
        "its keys do not say which table they are of": to.share is not None and not to.key_field,
        _TAKEN_OVER: was == _TAKEN_OVER,
        "its `record_key` need not be unique": entry.record_key,
        "a row can move to another partition": set(entry.partition_by) - set(key),
        "inserts or updates are skipped": set(entry.skipped_operations) - {"delete"},
    }
    return next((text for text, holds in reasons.items() if holds), None)


def why_rows_are_kept(entry: TableSettings, state: CaptureState, on_truncate: str) -> str | None:
    """Why truncated rows stay in the topic, if they do. `on_truncate` is the top level's."""
    if state.log_reason:
        return state.log_reason
    if entry.drops_deletes:
        return "deletes give no record"
    choice = entry.on_truncate or on_truncate
    is_cleared = choice == "delete" or (choice == "event" and not state.key)  # a `t` is how such rows are deleted
    return None if is_cleared else f"`on_truncate` is `{choice}`"


def taken_over_without_keys(state: CaptureState) -> CaptureState:
    return state.model_copy(update={"log_reason": state.log_reason or _TAKEN_OVER})


def has_record_keys(entry: TableSettings) -> bool:
    """Whether its records are spread over partitions by something else than the table's key."""
    return bool(entry.record_key or entry.partition_by)


def wanted_topic(
    entry: TableSettings, to: Destination, *, is_keyed: bool, is_log: bool, pinned: int | None
) -> WantedTopic:
    kind = TopicKind.KEYED if is_keyed else TopicKind.KEYLESS
    is_spread = is_keyed or has_record_keys(entry) or not (to.share is None or to.key_field)
    if is_spread and (is_log or entry.on_truncate == "event"):  # a compacted topic would refuse a `t`
        kind = TopicKind.LOG
    return WantedTopic(to.topic, kind, pinned, entry.partitions, entry.replication_factor, entry.topic_config)


def outbox_topic(entry: TableSettings | None, topic: str, pinned: int | None) -> WantedTopic:
    """`entry` is None for messages."""
    if not entry:
        return WantedTopic(topic, TopicKind.LOG, pinned)
    return WantedTopic(topic, TopicKind.LOG, pinned, entry.partitions, entry.replication_factor, entry.topic_config)


def wanted_topics(entry: TableSettings, state: CaptureState) -> list[WantedTopic]:
    if state.outbox_topics is not None:
        return [outbox_topic(entry, topic, pinned) for topic, pinned in state.outbox_topics.items()]
    to = Destination(state.topic, state.share, state.key_field)
    return [wanted_topic(entry, to, is_keyed=bool(state.key), is_log=bool(state.log_reason), pinned=state.partitions)]
