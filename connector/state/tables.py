"""The records of the tables topic: the state of each captured table, and that of each table's topic."""

import dataclasses
from typing import Annotated, Literal

from pydantic import AfterValidator

from connector.model.field_types import FieldSchema, shared
from connector.model.names import TableName
from connector.model.reads import KeyRange
from connector.model.records import Record
from connector.model.tables import ColumnType
from connector.state import version1
from connector.state.base import Document, Frozen, Stored
from connector.state.topics import InternalTopics

Phase = Literal["pending", "backfilling", "streaming", "held", "paused", "replaying", "suspended", "dropped", "removed"]
TABLE_KEY = b"table/"
TOPIC_KEY = b"topic/"


def destination_of(topic: str, share: str | None) -> str:
    """Names where one table's records go: a topic, or the table's share of one. No topic's name has a slash."""
    return topic if share is None else f"{topic}/{share}"


class KeyColumn(Frozen):
    name: str
    """As the stream last called it."""
    number: int
    """pg_attribute.attnum, which a rename leaves alone."""
    family: str
    """Types of one family give equal keys the same bytes."""


class FrozenKey(Frozen):
    """What decides the bytes of a topic's keys, besides their values."""

    schema_text: str
    schema_id: int
    """0 if the encoding needs no registry."""


class FieldType(Frozen):
    declared: str
    field_schema: FieldSchema


@dataclasses.dataclass(frozen=True, slots=True)  # a tenth of the size of a model
class SeenColumn:
    name: str
    version: str
    labels: dict[int, str]
    field: str | None
    """Its field's name; null if it is excluded, and empty if the format has no place for it."""
    field_schema: Annotated[FieldSchema | None, AfterValidator(shared)] = None
    """Of a field that is not masked."""
    mask: str | None = None
    type: str = ""
    """Its type, as far as that decides how a value is written. Empty if unknown."""
    type_parts: dict[str, str] = dataclasses.field(default_factory=dict)
    """A version for each enum label and composite type inside its type."""

    @property
    def is_hidden(self) -> bool:
        return self.field is None or self.mask is not None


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
    """The table as the catalog watcher last saw it."""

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
        return {column.name for column in self.columns.values() if column.is_hidden}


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
    ranges: tuple[KeyRange, ...] = (KeyRange(),)
    """What a backfill has yet to read, in the key's order. Each range begins after the last row that was sent of it."""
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


class Hold(Frozen):
    """The table's changes wait in the held topic. This lasts from the start of a hold or pause to the replay's end."""

    id: str
    """The key of its records in the held topic."""
    since_ms: int
    lsn: int
    """No held change commits below it."""
    absence: str | None = None
    """Why the table is also dropped or suspended, if it is."""


class TableState(Stored):
    """One captured table. Its key in the tables topic is `table/` and its id."""

    version: int = 2
    id: str
    """Given once. A table gets another only with another topic."""
    table: TableName
    """The name under which the table is configured, which a rename leaves alone."""
    oid: int
    topic: str
    """Of an outbox: the template for its topics."""
    share: str | None = None
    """Names the table among those that share its topic, and in their keys. An outbox has one too."""
    topic_chosen: bool
    """Whether the config named or routed the topic."""
    phase: Phase
    reason: str | None = None
    """Why it is held, suspended or dropped."""
    hold: Hold | None = None
    key_columns: tuple[KeyColumn, ...] = ()
    since_lsn: int = 0
    """Where WAL stood when the topic, or the name of one of its fields, was new."""
    numbers: dict[str, int] = {}
    """The attnum of each column that the config names, so that its settings follow it through a rename."""
    own_types: dict[str, ColumnType] = {}
    """What the table's user-defined types were made of, for rows that are read after such a type is dropped."""
    seen: Seen | None = None
    jobs: tuple[Job, ...] = ()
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
    log_reason: str | None = None
    """Why its topic is a log, which is neither swept nor verified, and is backfilled again only on request."""

    @property
    def destination(self) -> str:
        return destination_of(self.topic, self.share)

    @property
    def captured(self) -> bool:
        return self.phase != "removed"

    @property
    def absence(self) -> str | None:
        """Why the table is dropped or suspended, if it is."""
        if self.hold:
            return self.hold.absence
        return self.reason if self.phase in ("suspended", "dropped") else None

    @property
    def key_names(self) -> list[str]:
        return [column.name for column in self.key_columns]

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


class TopicState(Stored):
    """What must stay true of a topic, whichever table writes to it. Its key is `topic/` and the topic's name.

    Each share of a topic has one of its own, with a slash and the share at the end of its key.
    """

    version: int = 2
    topic: str
    share: str | None = None
    partitions: int
    key: FrozenKey | None
    key_field: str | None = None
    """The field in which keys have the share. Records without a key have it in a header."""
    key_settings: dict[str, str] = {}
    """The entry's `record_key`, `bare_key` and `partition_by`, as far as they are set."""
    outbox_topics: dict[str, int] | None = None
    """Of an outbox: the topics that it has written to, and over how many partitions their keys are spread."""
    types: dict[str, Annotated[FieldType, AfterValidator(shared)]] = {}
    """The last type of each field that an event ever had."""
    format_settings: dict[str, str] = {"encoding": "avro"}
    """Those that decide its bytes. The checkpoint has them too, but can be lost."""
    unrouted: str | None = None
    """Its name before `topic_routes`, from which its schemas have their names."""
    is_flat: bool = False
    """Whether its events have no envelope."""
    written: bool = False
    """Whether it may have events."""
    is_adopted: bool = False
    """Whether it had records before it had this state, such as Debezium's."""
    topic_id: str | None = None
    """Kafka's own, which tells a topic that was made again from one that never got an event."""
    starts: int = 0
    """The sum of the first offsets of a compacted topic's partitions, which grows only when records are purged."""
    takeover: Takeover | None = None
    value_schema_id: int | None = None
    """Of its latest events, if that is known."""
    value_schema_hash: str | None = None
    """Of that schema's exact text, so that it need not be registered again."""
    value_schemas: dict[int, str] = {}
    """The ids that its events have, with a hash of what each must mean."""
    lost_schemas: dict[int, str] = {}
    """The same for ids that the registry has lost. Old events have them until compaction or retention ends that."""
    hidden_values: tuple[str, ...] = ()
    """Columns that are hidden now, and whose values are in earlier events."""
    config_before_erasure: dict[str, str | None] | None = None
    """While `walferry erase` is at work: the topic's own settings that it changes. Null for one that was not set."""


class CaptureState(TableState, TopicState):
    """A table's state joined with its topic's, as the code uses them. They are stored apart."""

    @property
    def is_outbox(self) -> bool:
        return self.outbox_topics is not None

    @property
    def topics(self) -> list[str]:
        return [self.topic] if self.outbox_topics is None else list(self.outbox_topics)

    @classmethod
    def joined(cls, table: TableState, topic: TopicState) -> "CaptureState":
        return cls.model_construct(set(), **(vars(table) | vars(topic)))

    @classmethod
    def upgraded(cls, document: Document) -> Document:
        return version1.capture(document)

    def records(self, topics: InternalTopics, stored: "CaptureState | None") -> list[Record]:
        """The records of the parts that differ from those of `stored`."""
        records: list[Record] = []
        for part, key in (
            (TopicState, TOPIC_KEY + self.destination.encode()),
            (TableState, TABLE_KEY + self.id.encode()),
        ):
            if not stored or any(getattr(self, name) != getattr(stored, name) for name in part.model_fields):
                content = self.model_dump_json(include=set(part.model_fields))
                records.append((topics.tables, content.encode(), key, 0))
        return records
