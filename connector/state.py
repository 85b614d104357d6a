"""What Walferry keeps in its own topics, as versioned JSON. schemas/ has the JSON Schemas of these models.

A release reads every format version up to its own, and refuses a later one.
"""

import json
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from connector.errors import Fatal
from connector.model.names import TableName
from connector.model.reads import Cursor
from connector.model.records import Record
from connector.model.tables import ColumnType
from connector.model.wal import Position

FORMAT_VERSION = 1
CHECKPOINT_KEY = b"checkpoint"


class OwnTopics(NamedTuple):
    checkpoint: str
    tables: str
    commands: str
    journal: str
    status: str
    sequences: str
    transaction: str
    message: str
    dead_letters: str

    @classmethod
    def under(cls, prefix: str) -> Self:
        return cls(*(f"{prefix}.{suffix.replace('_', '-')}" for suffix in cls._fields))


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)


class Stored(Frozen):
    version: int = FORMAT_VERSION

    @classmethod
    def parse(cls, content: bytes, topic: str) -> Self:
        try:
            version = json.loads(content)["version"]
            if version > FORMAT_VERSION:
                raise Fatal(
                    f"{topic} has format version {version}, and this release reads up to {FORMAT_VERSION}.",
                    "run the newer release of Walferry that wrote it.",
                )
            return cls.model_validate_json(content)
        except (ValidationError, ValueError, KeyError, TypeError):
            raise Fatal(
                f"{topic} holds a record that Walferry did not write.",
                "choose a `kafka.topic_prefix` that nothing else uses.",
            ) from None

    def to_json(self) -> bytes:
        return self.model_dump_json().encode()


class Cut(Frozen):
    """What is delivered of a transaction that was cut, besides its rows."""

    message_lsn: int
    counts: dict[str, int] | None
    """Its events so far by table, if transaction events were on."""


class Checkpoint(Stored):
    """How far the stream is delivered. It commits in one Kafka transaction with the records it covers."""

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
    """Topics with large values that were read ahead of `published_lsn`, and how far the WAL had come then."""
    sequence_floors: dict[str, int | None] | None = None
    """Sequences that a crash could take behind their published values, and how far at most. Null: all, any way."""
    recovering: bool = False
    """`walferry recover` has begun and not finished."""
    serial: int = 0
    """The last number given to a backfill or one of its chunks."""
    state_count: int = 0
    """How many topics have a record in the tables topic, so that its loss is noticed."""
    format: str = "native"
    binary_mode: str = "bytes"
    """Of Debezium's format. No schema tells hex from base64, so it is kept here."""
    mask_fingerprint: str | None = None
    config_fingerprint: str | None = None
    """Of the settings that decide what is published."""
    config_read_ms: int = 0
    """When an instance first read those settings."""

    @property
    def slot_lsn(self) -> int:
        """Streaming resumes here, and the slot never passes it."""
        return self.confirm_lsn if self.held_lsn is None else min(self.held_lsn, self.confirm_lsn)

    @property
    def is_cut(self) -> bool:
        return bool(self.position and self.position.commit_lsn >= self.confirm_lsn)

    def record(self, topics: OwnTopics) -> Record:
        return topics.checkpoint, self.to_json(), CHECKPOINT_KEY, 0


class KeyColumn(Frozen):
    name: str
    """As the stream last called it."""
    number: int
    """pg_attribute.attnum, which a rename leaves alone."""
    family: str
    """Types of one family give equal keys the same bytes."""


class FrozenKey(Frozen):
    avro_schema: str
    schema_id: int
    columns: tuple[KeyColumn, ...]


class FieldType(Frozen):
    declared: str
    avro: str


class SeenColumn(Frozen):
    name: str
    version: str
    labels: dict[int, str]
    field: str | None
    """What it becomes in an event; null if it is excluded, and empty if the format has no place for it."""
    type: str = ""
    """Its type, as far as that decides how a value is written. Empty if unknown."""
    type_parts: dict[str, str] = {}
    """A version for each enum label and composite type inside its type."""


class SeenPartition(Frozen):
    name: TableName
    storage: int
    attachment: str
    """Empty if only the stream has shown the partition, and may not have told all about it."""
    since_lsn: int = 0
    """Where WAL stood when it was first seen like this."""
    key_indexes: tuple[int, ...] | None = None
    """Where its root has no key of its own: the indexes that keep its key unique."""


class Seen(Frozen):
    """The table as the catalog watch last saw it."""

    name: TableName
    storage: int
    columns: dict[int, SeenColumn]
    partitions: dict[int, SeenPartition]
    membership: str
    where: str | None
    former_fields: tuple[str, ...] = ()
    """Of columns that are gone. Old events still have values under these names."""
    column_count: int = 0
    """With those that were dropped."""
    key_indexes: tuple[int, ...] | None = None
    """The indexes that keep the key unique."""
    columns_lsn: int | None = None
    """Where WAL stood when the columns and those indexes were first seen like this."""
    schema_version: str = ""
    label_edits: str = ""

    @property
    def hidden(self) -> set[str]:
        """The names of the columns that are excluded or masked."""
        return {c.name for c in self.columns.values() if c.field is None or c.field.endswith(" masked")}


class Withheld(Frozen):
    """A column that the config does not hide, and that is left out since it could show a hidden one."""

    why: Literal["derived", "suspect"]
    """It is or was computed from a hidden column, or it may be one."""
    hidden: tuple[str, ...]
    """The config's names for those columns."""
    name: str = ""
    """Its own last name."""


class SeenColumns(Frozen):
    """A table's columns at one time. Changes that commit from `lsn` on were written at that time or later."""

    oid: int
    lsn: int | None
    count: int
    columns: dict[int, SeenColumn]
    numbers: dict[str, int]
    withheld: dict[int, Withheld]
    key_indexes: tuple[int, ...] | None


class Job(Frozen):
    """A backfill or sweep that is not finished. With no `where`, `partition` or `keys`, it is of the whole table."""

    serial: int = 0
    sweep: bool = False
    requested: bool = False
    """It runs even where `backfill` is off."""
    where: str | None = None
    partition: int | None = None
    keys: tuple[tuple[str, ...], ...] = ()
    cursor: Cursor | None = None
    rows: int = 0
    """Rows sent or deleted so far."""


class LastSent(Frozen):
    """The last change that Debezium sent to one partition."""

    xid: int
    ts_us: int
    lsn: int
    previous_lsn: int | None
    """The end of the commit before its transaction."""
    records: tuple[str, ...]
    """Those at that LSN: their keys in hex, with `-` for a tombstone."""
    skips: bool = True
    """False once a change was sent behind it, or if it proves nothing."""


class Takeover(Frozen):
    until_lsn: int
    """Debezium had stopped by then."""
    marks: dict[int, LastSent]
    lacks_rows: bool = False
    """Debezium's snapshot of the table may be unfinished."""


class TopicState(Stored):
    """What must stay true of one table's topic. Its key in the tables topic is the topic's name."""

    topic: str
    topic_chosen: bool
    """Whether the config named the topic."""
    table: TableName
    """The name under which the table is configured, which a rename leaves alone."""
    oid: int
    captured: bool
    """False once the table has left the config."""
    partitions: int
    key: FrozenKey | None
    since_lsn: int = 0
    """Where WAL stood when the topic, or the name of one of its fields, was new."""
    numbers: dict[str, int] = {}
    """The attnum of each column that the config names, so that its settings follow it through a rename."""
    types: dict[str, FieldType] = {}
    """The last type of each field that an event ever had."""
    own_types: dict[str, ColumnType] = {}
    """What the table's user-defined types were made of, for rows that are read after such a type is dropped."""
    value_schema_id: int | None = None
    topic_id: str | None = None
    """Kafka's own, which tells a topic that was made again from one that never got an event."""
    seen: Seen | None = None
    absence: str | None = None
    """Why the table is not flowing, as the journal was told."""
    jobs: tuple[Job, ...] = ()
    takeover: Takeover | None = None
    live_offsets: dict[int, tuple[int, ...]] = {}
    """By partition, where the next sweep must read: the starts and ends of spans, and last an open start."""
    withheld: dict[int, Withheld] = {}
    earlier_columns: tuple[SeenColumns, ...] = ()
    """From before the last migrations, for the changes that the stream has yet to bring. The oldest first."""
    streamed_fields: tuple[tuple[int, str], ...] = ()
    """Column numbers with the fields that events have had for them since `seen`, where that says otherwise."""
    inherits: tuple[TableName, ...] = ()
    """Other tables whose hidden columns are hidden in this one too."""
    hidden_names: tuple[str, ...] = ()
    """Each name that a hidden column has had."""
    copies: tuple[int, ...] = ()
    """Tables that are known to hold its hidden values, and that no pattern may capture."""
    keeps_rows: bool | None = None
    """Whether the topic has rows that `on_truncate: ignore` has kept. Null: it may."""
    is_whole: bool = False
    """False until a backfill has sent all rows, and again from a keyless table's `t` until its last row."""
    lacks_rows: str | None = None
    """Why the topic needs a backfill that was not planned."""
    starts: int = 0
    """The sum of the first offsets of a compacted topic's partitions, which grows only when records are purged."""
    value_schemas: dict[int, str] = {}
    """The ids that its events have, with a hash of what each must mean."""
    lost_schemas: dict[int, str] = {}
    """The same for ids that the registry has lost. Old events have them until compaction or retention ends that."""

    @property
    def column_history(self) -> tuple[SeenColumns, ...]:
        """The oldest first. It may have tables whose place this one has taken."""
        if not (seen := self.seen):
            return self.earlier_columns
        last = SeenColumns(
            oid=self.oid,
            lsn=seen.columns_lsn,
            count=max([seen.column_count, *seen.columns]),
            columns=seen.columns,
            numbers=self.numbers,
            withheld=self.withheld,
            key_indexes=seen.key_indexes,
        )
        return *self.earlier_columns, last

    def record(self, topics: OwnTopics) -> Record:
        return topics.tables, self.to_json(), self.topic.encode(), 0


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


JournalEvent = Literal[
    "start",
    "failover",
    "recovery",
    "takeover",
    "overlap",
    "schema",
    "truncate",
    "repair",
    "rows_set_aside",
    "records_foreign",
    "table_added",
    "table_removed",
    "table_renamed",
    "table_skipped",
    "table_dropped",
    "table_suspended",
    "table_swapped",
    "table_rewritten",
    "columns_changed",
    "partition_attached",
    "partition_detached",
    "partition_truncated",
    "partition_identity",
    "publication_changed",
    "topic_recreated",
    "topic_purged",
    "schema_lost",
    "backfill_planned",
    "backfill_finished",
    "backfill_failed",
    "backfill_needed",
    "sweep_planned",
    "sweep_skipped",
    "sweep_finished",
]


class JournalEntry(Stored):
    """Something that an operator or an auditor may need to know. Later releases may add events."""

    ts_ms: int
    event: JournalEvent
    message: str
    table: str | None
    epoch: int
    lsn: int
    """Where the stream stood."""

    def record(self, topics: OwnTopics) -> Record:
        return topics.journal, self.to_json(), None, 0
