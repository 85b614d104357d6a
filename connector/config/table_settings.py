"""The settings of a table's entry: which topic it gets, and how its records are shaped."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from connector.config import topic_names
from connector.config.patterns import Pattern, pattern
from connector.config.section import (
    CommaSeparated,
    Count,
    FieldName,
    Names,
    Properties,
    Replicas,
    Section,
    TablePattern,
    Text,
    switch,
)


def _template(*placeholders: str) -> AfterValidator:
    return AfterValidator(lambda template: topic_names.check_template(template, placeholders))


def _valid_regex(regex: str) -> str:
    topic_names.compiled(regex)
    return regex


TopicRegex = Annotated[Text, AfterValidator(_valid_regex)]
DeleteMode = Literal[
    "tombstone", "null-value", "null-value-with-tombstone", "rewrite", "rewrite-with-tombstone", "drop"
]
CastType = Literal["int8", "int16", "int32", "int64", "float32", "float64", "boolean", "string"]
OnTruncate = Literal["delete", "ignore", "event"]
Operation = Literal["insert", "update", "delete"]
PayloadFormat = Literal["raw", "encoded", "expanded", "expanded-with-nulls"]


class ColumnSettings(Section):
    rename: FieldName | None = None
    """The name of its field."""
    as_: Literal["text", "millis"] | None = Field(None, alias="as")
    """`text` carries PostgreSQL's text as a string. `millis` carries a timestamp in milliseconds."""
    mask: Literal["hash", "nullify"] | None = None
    """`hash` carries only the HMAC-SHA256 of the value, under `mask_secret`. `nullify` carries null in its place."""
    publish: bool = False
    """True publishes a column though it is computed from an excluded or masked one, or may be one."""
    accept_type: Text | None = None
    """Lets the column change to this type, though its values then mean something else to a reader."""


class FlattenSettings(Section):
    deletes: DeleteMode = "tombstone"
    """How a delete is shown. With `rewrite`, it is the old row with `__deleted`."""
    fields: Names = []
    """Parts of the envelope to add to each row, such as `op`, `source.ts_us` or `source.table:name`."""
    headers: Names = []
    """The same, as headers."""
    cast: dict[str, CastType] = {}
    """Other types for columns' fields, by their names before `rename`. With `format: debezium`."""
    rename: dict[str, FieldName] = {}
    """Other names for fields of the value. Keys keep theirs."""


class SharedSettings(Section):
    keeps_nulls = True
    key_field: FieldName | None = "__table"
    """The field of each key that says which table the row is of. Null: there is none, and the topic is a log."""
    key_regex: TopicRegex | None = None
    """It is matched against the table's default topic, and gives `key_value` its groups."""
    key_value: Text = "{schema}.{table}"
    """A template for that field's value. A table keeps the one that it got first."""

    @field_validator("key_value")
    @classmethod
    def _has_known_placeholders(cls, template: str, info: ValidationInfo) -> str:
        regex = info.data.get("key_regex")
        return topic_names.check_template(
            template, topic_names.groups(regex) if regex else topic_names.TABLE_PLACEHOLDERS
        )


class OutboxRouting(Section):
    route_by: Text = "aggregatetype"
    """The column whose value chooses the topic."""
    topic: Annotated[str, _template("value", "prefix")] = "outbox.event.{value}"
    """The topic's name, with `{value}` for that value. `topic_routes` then apply."""
    key: Text = "aggregateid"
    """The column that is the record's key."""
    payload: Text = "payload"
    """The column that is the record's value."""
    id: Text = "id"
    """The column that becomes the header `id`."""
    headers: Names = []
    """Columns that become further headers, as `column` or `column:name`."""
    payload_format: PayloadFormat | None = None
    """Default: `raw` in the native format, and `encoded` in Debezium's."""
    empty_as_tombstone: bool = False
    """True: a payload that is null or blank gives a tombstone."""

    @property
    def named_headers(self) -> list[tuple[str, str]]:
        """Each header's column and its name."""
        return [(self.id, "id"), *map(_with_name, self.headers)]

    @property
    def named_fields(self) -> list[tuple[str, str]]:
        return []


class OutboxSettings(OutboxRouting):
    fields: Names = []
    """Columns that go into the value beside `payload`, as `column` or `column:name`. Not for a raw payload."""
    timestamp: Text | None = None
    """The column that is the record's time. Default: when it is sent."""
    partition: Text | None = None
    """The column that has the partition's number. Default: the key chooses it."""

    @property
    def named_fields(self) -> list[tuple[str, str]]:
        return list(map(_with_name, self.fields))


def _with_name(text: str) -> tuple[str, str]:
    column, _, name = (part.strip() for part in text.partition(":"))
    return column, name or column


class OutboxMessages(OutboxRouting):
    prefixes: Annotated[Names, Field(min_length=1)] = ["outbox"]
    """Of the messages, or `*` for all. Each message is a JSON object, whose members stand for the columns."""


Flatten = Annotated[FlattenSettings | None, switch(FlattenSettings, "{deletes: rewrite}")]
Shared = Annotated[SharedSettings | None, switch(SharedSettings, "{key_field: tenant}")]


class TableSettings(Section):
    table: TablePattern
    """`schema.table`, where `*` stands for any characters."""
    topic: Annotated[str, _template(*topic_names.TABLE_PLACEHOLDERS)] | None = None
    """The topic's whole name, or a template. Default: `{prefix}.{schema}.{table}`."""
    shared: Shared = None
    """Whether other tables, and its descendants, may have the same topic. Default: if the config shows that."""
    outbox: Annotated[OutboxSettings | None, switch(OutboxSettings, "{route_by: topic}")] = None
    """Each inserted row is an event, which names its own topic, key and value."""
    key: Names | None = None
    """The key's columns, or `[]` for none. Default: the replica identity index, or the primary key."""
    record_key: Names = []
    """Columns for the records' keys that need not be unique. The topic is then a log."""
    bare_key: bool = False
    """True: a record's key is the value of its one column, with no struct around it."""
    partition_by: Names = []
    """Columns that choose the partition. The topic is a log unless they are all in the key."""
    skipped_operations: Annotated[list[Operation], CommaSeparated] = []
    """Those that give no record. Without its inserts or its updates, the topic is a log."""
    exclude: Names = []
    """Columns to leave out."""
    where: Text | None = None
    """An SQL condition on the replica identity's columns. Other rows are left out. PostgreSQL 15 and later."""
    backfill: bool = True
    """False: rows are read from the table only on request."""
    on_truncate: OnTruncate | None = None
    """Default: the top level's. It also covers partitions that are dropped or detached."""
    flatten: Flatten = None
    """Default: the top level's."""
    partitions: Count | None = None
    """Of its topic, when that is created. Default: `kafka.topics.partitions`."""
    replication_factor: Replicas | None = None
    """Of its topic, when that is created. Default: `kafka.topics.replication_factor`."""
    topic_config: Properties = {}
    """Kafka's settings for its topic, when that is created. They win over `kafka.topics.config`."""
    columns: dict[str, ColumnSettings] = {}
    """Settings for single columns, by their names in PostgreSQL."""

    @property
    def pattern(self) -> Pattern:
        return pattern(self.table)

    @property
    def drops_deletes(self) -> bool:
        return "delete" in self.skipped_operations or (self.flatten is not None and self.flatten.deletes == "drop")

    @property
    def key_settings(self) -> dict[str, str]:
        """Those besides `key` that decide where a row's records go, as far as they are set."""
        chosen = {
            "record_key": ", ".join(self.record_key),
            "bare_key": "true" if self.bare_key else "",
            "partition_by": ", ".join(self.partition_by),
        }
        return {name: value for name, value in chosen.items() if value}


class TopicRoute(Section):
    regex: TopicRegex
    """It must match a topic's whole name. Case counts."""
    topic: Text
    """The new name, with `{1}` or `{name}` for a group."""
    when: TopicRegex | None = None
    """The topic must match this too."""
    unless: TopicRegex | None = None
    """The topic must not match this."""
    shared: Shared = None
    """Whether several tables may get the same topic by this route. Default: if they do at its creation."""
    rename_schemas: Literal["none", "keys", "all"] | None = None
    """Which schemas are named after the new topic. Default: `all` if keys say which table they are of."""

    @field_validator("topic")
    @classmethod
    def _has_those_groups(cls, template: str, info: ValidationInfo) -> str:
        regex = info.data.get("regex")
        return topic_names.check_template(template, topic_names.groups(regex)) if regex else template
