"""The record of the checkpoint topic."""

from connector.model.records import Record
from connector.model.wal import Position
from connector.state import version1
from connector.state.base import Document, Frozen, Stored
from connector.state.topics import InternalTopics

CHECKPOINT_KEY = b"checkpoint"


class Cut(Frozen):
    """What is delivered of a transaction that was cut, besides its rows."""

    message_lsn: int
    counts: dict[str, int] | None
    """Its events so far by table, if transaction events were on."""
    held_tables: tuple[str, ...] = ()
    """The tables whose changes in it are held so far, if transaction events were on."""


class Checkpoint(Stored):
    """How far the stream is delivered. It commits in one Kafka transaction with the records it covers."""

    version: int = 2
    name: str
    system_id: str
    timeline: int
    timeline_lsn: int = 0
    """Where that timeline began."""
    database: str
    slot: str
    publication: str
    epoch: int
    position: Position | None
    """The last change delivered. Its transaction was cut if its commit is not below `confirm_lsn`."""
    published_lsn: int
    """The end of the last transaction that had a change; for one that was cut, its commit."""
    published_us: int | None = None
    """When that transaction committed."""
    confirm_lsn: int
    """Each transaction that commits below it is delivered."""
    held_lsn: int | None = None
    """Set while a prepared transaction's rows would not come again from `confirm_lsn`: they do from here."""
    cut: Cut | None = None
    fetched_lsns: dict[str, int] = {}
    """By capture id: where WAL stood when TOAST values were read ahead of `published_lsn`."""
    sequence_floors: dict[str, int | None] | None = None
    """Sequences that a crash could take behind their published values, and how far at most. Null: all, any way."""
    recovering: bool = False
    """`walferry recover` has begun and not finished."""
    serial: int = 0
    """The last number given to a backfill or one of its chunks."""
    state_count: int = 0
    """How many captures have their state in the tables topic, so that its loss is noticed."""
    format: str = "native"
    encoding: str = "avro"
    """Of keys and values: one name for both, or each as in the config."""
    binary_mode: str = "bytes"
    """Of Debezium's format. No schema tells hex from base64, so it is kept here."""
    key_decimals: str = "base64"
    """Of Debezium's format in JSON, and so is the next."""
    value_decimals: str = "base64"
    mask_fingerprint: str | None = None
    config_fingerprint: str | None = None
    """Of the settings that decide what is published."""
    config_read_ms: int = 0
    """When an instance first read those settings."""

    @classmethod
    def upgraded(cls, document: Document) -> Document:
        return version1.checkpoint(document)

    @property
    def slot_lsn(self) -> int:
        """Streaming resumes here, and the slot never passes it."""
        return self.confirm_lsn if self.held_lsn is None else min(self.held_lsn, self.confirm_lsn)

    @property
    def is_cut(self) -> bool:
        return bool(self.position and self.position.commit_lsn >= self.confirm_lsn)

    def record(self, topics: InternalTopics) -> Record:
        return topics.checkpoint, self.to_json(), CHECKPOINT_KEY, 0
