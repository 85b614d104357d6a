"""The rules for those columns of an outbox that are not written into a record. Both transcoders use them."""

from connector.errors import BadEvent
from connector.events import pg_text
from connector.events.plan import Field, Kind, OutboxTopic

NO_TOPIC = "It names no topic that is open."
AHEAD_MS_MAX = 3_000_000  # by default, a broker refuses a record that is an hour ahead of its clock


def is_blank(text: bytes) -> bool:
    """As Java's `trim` has it."""
    return max(text, default=0) <= ord(" ")


def stated_partition(text: bytes, topic: OutboxTopic) -> int:
    if not (text.isdigit() and len(text) < 11 and int(text) < topic.partitions):
        raise BadEvent(
            f"It names a partition that {topic.name} does not have, or did not have at its first event.",
            "remove `outbox.partition`",
        )
    return int(text)


def stated_time_ms(field: Field, text: bytes, now_ms: int) -> int:
    """0 leaves the time to the producer."""
    try:
        time_ms = pg_text.micros_of_timestamp(text, zoned=field.codec.kind is Kind.TIMESTAMPTZ) // 1000
    except pg_text.Unreadable:
        return 0
    return time_ms if 0 < time_ms <= now_ms + AHEAD_MS_MAX else 0
