"""The records of the commands topic."""

from typing import Literal

from connector.state.base import Stored


class Command(Stored):
    """A request to the connector, which commits a tombstone for it together with the job that it makes."""

    command: Literal["backfill", "repair"]
    topic: str
    where: str | None = None
    keys: tuple[tuple[str, ...], ...] | None = None
    """Of a repair: the rows to send again, as PostgreSQL's text. Null: all."""
    sweep: bool = False
    """Of a repair: whether the topic has keys that the table has not."""
    finding: str = ""
    """Of a repair: what `verify` found, for the journal."""
