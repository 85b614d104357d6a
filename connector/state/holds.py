"""How far a hold has got, and how its changes are described. held_records.py has their own format."""

from typing import Literal

from connector.model.records import Record
from connector.model.tables import RowType
from connector.state.base import Frozen, Stored
from connector.state.topics import InternalTopics

HOLD_KEY = b"hold/"


class HeldColumn(Frozen):
    numbers: tuple[int, ...]
    """Each attnum that it can have. None if its table was dropped already."""
    values: Literal["plain", "hashed", "removed"]


class HeldRelation(Stored):
    """Takes the place of a Relation message in the held topic. It has what only the catalog of that time could tell."""

    epoch: int
    row_type: RowType
    columns: tuple[HeldColumn, ...]
    has_narrow_partition: bool


class HoldProgress(Stored):
    """Its key in the tables topic is `hold/` and the hold's id."""

    id: str
    topic_id: str
    """Of the held topic."""
    held: int = 0
    """Changes that were written to the held topic. They are numbered from 0."""
    held_bytes: int = 0
    replayed: int = 0
    """So many of those are published, or were discarded."""
    replayed_bytes: int = 0
    offset: int
    """No record that is still needed lies below it."""
    relation: HeldRelation | None = None
    """The one in force at that offset."""
    oldest_us: int | None = None
    """About when the oldest change that is still held committed."""

    @property
    def changes(self) -> int:
        return self.held - self.replayed

    def record(self, topics: InternalTopics) -> Record:
        return topics.tables, self.to_json(), HOLD_KEY + self.id.encode(), 0
