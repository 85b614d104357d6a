"""The records of the commands topic."""

from typing import Literal

from connector.state.base import Stored


class Command(Stored):
    """A request to the connector, which commits a tombstone for it together with its outcome."""

    version: int = 2
    command: Literal["backfill", "repair", "cancel", "pause", "resume", "discard", "erase", "trim_held", "erased"]
    captures: tuple[str, ...] = ()
    """The ids of the captures that it is for."""
    topic: str | None = None
    """Instead of those: the topic whose table it is for, as in version 1."""
    where: str | None = None
    keys: tuple[tuple[str, ...], ...] | None = None
    """Of a repair: the rows to send again, as PostgreSQL's text. Null: all."""
    sweep: bool = False
    """Of a repair: whether the topic has keys that the table has not."""
    finding: str = ""
    """Of a repair: what `verify` found, for the journal."""
    starts: int = 0
    """Of an erasure: the sum of the offsets below which the topic's records will be deleted. Of `trim_held`: the
    offset below which those of the held topic must go."""
    columns: tuple[str, ...] = ()
    """Of `erased`: those that were hidden before the erasure began."""
    topic_config: dict[str, str | None] = {}
    """Of an erasure: the topic's own settings that will be changed for a moment."""
