"""Every setting, with its default and its rules. schemas/config.schema.json is made from these models."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, TypeAdapter, model_validator

from connector.config import consistency, topic_names
from connector.config.section import (
    Count,
    Properties,
    Replicas,
    Section,
    TablePattern,
    Text,
    comma_separated,
    matching,
    switch,
    without_nulls,
    wrapped_string,
)
from connector.config.table_settings import (
    Flatten,
    OnTruncate,
    OutboxMessages,
    OutboxRouting,
    PayloadFormat,
    TableSettings,
    TopicRoute,
)


def _broker(address: str) -> str:
    parts = re.fullmatch(r"(\w+://)?(\[[0-9a-fA-F:]+\]|[\w.-]+)(:(\d{1,5}))?", address)
    if not parts or not 0 < int(parts[4] or 9092) < 65536:
        raise ValueError(f"{address[:300]!r} is not a broker's address. Write host:port")
    return address


def _listen_address(address: str) -> str:
    parts = re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[\w.-]*):(\d{1,5})", address)
    if not parts or not 0 < int(parts[2]) < 65536:
        raise ValueError(f"{address[:300]!r} is not an address. Write host:port, such as 0.0.0.0:9187")
    return address


def _registry_url(urls: str) -> str:
    for url in urls.split(","):
        try:
            parts = urlsplit(url.strip())
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise ValueError("this is not a URL. Write it as http://host:port or https://host:port")
    return urls


def _size(value: Any) -> Any:
    try:
        return TypeAdapter(ByteSize).validate_python(value)
    except (ValueError, OverflowError):
        raise ValueError(f"{value!r:.300} is not a size. Write it as 500MB, 20GiB or a number of bytes") from None


HEARTBEAT_MS_MIN = 100
WORKERS_MAX = 16
NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
_TOPIC_RULE = "up to {} letters, digits, dots, hyphens and underscores"
SlotName = Annotated[str, matching("[a-z0-9_]{1,63}", "up to 63 small letters, digits and _")]
Size = Annotated[ByteSize, BeforeValidator(_size, json_schema_input_type=int | str)]


class PostgresSettings(Section):
    dsn: Annotated[SecretStr, Field(min_length=1)]
    """A libpq connection string or URL."""
    password: SecretStr | None = None
    """Replaces the password in `dsn`. It also serves a standby's DSN that has none."""
    stream_dsn: Annotated[SecretStr, Field(min_length=1)] | None = None
    """A standby that has the slot and sends the stream. PostgreSQL 16+. Default: the primary."""
    auth: Literal["aws-rds-iam", "gcp", "azure"] | None = None
    """Log in with a token from that cloud, in place of a password."""
    slot: SlotName | None = None
    """The replication slot. Default: `name` in small letters, with _ for each dot and hyphen."""
    publication: Annotated[str, matching("[!-~][ -~]{0,62}", "up to 63 ASCII characters")] | None = None
    """The publication. Default: as for `slot`."""
    debezium_slot: SlotName | None = None
    """For a takeover from decoderbufs or wal2json: Debezium's own slot, which Walferry cannot read."""
    manage_publication: bool = True
    """False: someone else owns the publication, and Walferry only checks it."""
    streaming: bool = True
    """Receive large transactions while they run. `messages` turns this off."""
    two_phase: bool = False
    """Receive prepared transactions at PREPARE. They are published at their commit either way. PostgreSQL 15+."""


class TopicSettings(Section):
    partitions: Count | None = None
    """Default: the broker's."""
    replication_factor: Replicas | None = None
    """Default: the broker's. It also applies to Walferry's own topics."""
    config: Properties = {}
    """Kafka's topic settings, such as `max.message.bytes`."""


class KafkaSettings(Section):
    bootstrap_servers: Annotated[
        list[Annotated[str, AfterValidator(_broker)]],
        Field(min_length=1),
        BeforeValidator(comma_separated, json_schema_input_type=str | list[str]),
    ]
    """`host:port` of some brokers, as a list or with commas."""
    auth: Literal["aws-msk-iam", "gcp"] | None = None
    """Log in with a token from that cloud."""
    max_transaction_records: Count = 100_000
    """A source transaction with more records than this is cut into several Kafka transactions."""
    topic_prefix: Annotated[str, matching("[A-Za-z0-9._-]{1,200}", _TOPIC_RULE.format(200))] | None = None
    """Default: `name`."""
    topics: TopicSettings = Field(default_factory=TopicSettings)
    """How the tables' topics are created. Topics that exist are not changed."""
    client: Properties = Field({}, repr=False)
    """librdkafka properties. Those that would break a promise are refused."""


class RegistrySettings(Section):
    url: Annotated[str, AfterValidator(_registry_url)] = Field(repr=False)
    """The root of a registry with Confluent's API."""
    registers: bool = Field(True, alias="register")
    """False: schemas are only looked up. `walferry schemas` prints them for someone else to register."""
    client: Properties = Field({}, repr=False)
    """SchemaRegistryClient properties."""


class BackfillSettings(Section):
    rows_per_second: Count | None = None
    """A limit for all backfills together. Default: none."""
    workers: Annotated[int, Field(ge=1, le=WORKERS_MAX)] = 1
    """How many connections read tables at once. Several share a large table with a key."""
    dsn: Annotated[SecretStr, Field(min_length=1)] | None = None
    """A standby from which backfills, sweeps and `verify` read tables with a key. Default: the primary."""


class SpoolSettings(Section):
    directory: Text | None = None
    """For the temporary files of undecided transactions, backfills and sweeps. Default: the system's."""
    max_bytes: Size = ByteSize(20 * 10**9)
    """For all undecided transactions together, such as `500MB` or `20GiB`."""


NameMode = Literal["none", "avro", "avro_unicode"]


DecimalFormat = Literal["base64", "numeric"]
EncodingName = Literal["avro", "json", "json-with-schema", "string"]


class EncodingSettings(Section):
    key: EncodingName = "avro"
    value: EncodingName = "avro"

    @property
    def uses_registry(self) -> bool:
        return "avro" in (self.key, self.value)


class DebeziumSettings(Section):
    """Debezium's properties of these names."""

    decimal: Literal["precise", "double", "string"] = Field("precise", alias="decimal.handling.mode")
    time: Literal["adaptive", "adaptive_time_microseconds", "microseconds", "nanoseconds", "connect", "isostring"] = (
        Field("adaptive", alias="time.precision.mode")
    )
    interval: Literal["numeric", "string"] = Field("numeric", alias="interval.handling.mode")
    binary: Literal["bytes", "hex", "base64", "base64-url-safe"] = Field("bytes", alias="binary.handling.mode")
    hstore: Literal["json", "map"] = Field("json", alias="hstore.handling.mode")
    unknown_types: bool = Field(False, alias="include.unknown.datatypes")
    schema_names: NameMode = Field("none", alias="schema.name.adjustment.mode")
    field_names: NameMode = Field("none", alias="field.name.adjustment.mode")
    tombstones: bool = Field(True, alias="tombstones.on.delete")
    extended_headers: bool = Field(True, alias="extended.headers.enabled")
    key_decimals: DecimalFormat = Field("base64", alias="key.converter.decimal.format")
    value_decimals: DecimalFormat = Field("base64", alias="value.converter.decimal.format")


class HeartbeatSettings(Section):
    interval_ms: Annotated[int, Field(ge=HEARTBEAT_MS_MIN, le=2**31 - 1)] = 10_000
    topic: Annotated[str, AfterValidator(lambda name: topic_names.check_template(name, ["prefix"]))] = (
        "{prefix}.heartbeat"
    )


class HttpSettings(Section):
    keeps_nulls = True
    listen: Annotated[str, AfterValidator(_listen_address)] | None = "127.0.0.1:9187"
    """`host:port` for /metrics, /healthz and /readyz. Null turns them off."""


class Settings(Section):
    """Walferry's config file."""

    name: Annotated[str, matching(NAME, _TOPIC_RULE.format(63))]
    """Names the slot, the publication, the topic prefix and the transactional id."""
    postgres: PostgresSettings
    tables: list[Annotated[TableSettings, wrapped_string(lambda text: {"table": text}, str | TableSettings)]] = []
    """The tables to capture: names, patterns, or entries with settings. Required without `outbox_messages`."""
    exclude_tables: list[TablePattern] = []
    """Names or patterns to leave out of the patterns in `tables`, and of their descendants."""
    include_descendants: bool = True
    """Also capture the tables that inherit from a captured one, each in a topic of its own."""
    topic_routes: list[TopicRoute] = []
    """Each in turn renames the topics that it matches, unless a table's entry names its topic."""
    mask_secret: Annotated[SecretStr, Field(min_length=1)] | None = None
    """The key of `mask: hash`. It cannot change later."""
    sequences: Annotated[list[TablePattern], wrapped_string(lambda text: [text], str | list[str])] = []
    """Sequences to publish: names, patterns, or `owned` for those of the captured tables."""
    messages: Annotated[list[str], wrapped_string(lambda text: [text], str | list[str])] = []
    """The prefixes of pg_logical_emit_message to carry, or `*` for all."""
    outbox_messages: Annotated[OutboxMessages | None, switch(OutboxMessages, "{prefixes: [outbox]}")] = None
    """Messages of `pg_logical_emit_message` that are outbox events."""
    heartbeat: Annotated[HeartbeatSettings | None, switch(HeartbeatSettings, "{interval_ms: 10000}")] = None
    """Write a record at each interval, for as long as the stream flows."""
    transaction_events: bool = False
    """Publish where each transaction begins and ends, with its counts of events."""
    format: Literal["native", "debezium"] = "native"
    """`debezium` writes what Debezium's consumers expect. It cannot change later."""
    encoding: Annotated[
        EncodingSettings, wrapped_string(lambda name: {"key": name, "value": name}, EncodingName | EncodingSettings)
    ] = Field(default_factory=EncodingSettings)
    """One name, or one each for `key` and `value`. The native format has `avro` and `json`. It cannot change later."""
    debezium: DebeziumSettings = Field(default_factory=DebeziumSettings)
    """With that format: how values and names are mapped."""
    flatten: Flatten = None
    """Write each row by itself, with no envelope. A topic cannot change to that or back."""
    on_truncate: OnTruncate = "delete"
    """Whether rows that a TRUNCATE or a detached partition takes away are deleted from the topic.

    With `event` they stay, and a TRUNCATE gives Debezium's `t` event, which has no key.
    """
    on_table_error: Literal["hold", "stop"] | None = None
    """Whether one table's fault holds that table, or stops all. Default: `hold`, but `stop` with transaction events."""
    on_bad_row: Literal["stop", "dead_letter"] | None = None
    """For a row that is too large for its topic, or whose key cannot be written. Default: as `on_table_error`."""
    max_held_bytes: Size = ByteSize(20 * 10**9)
    """The connector stops when held changes take more than this."""
    backfill: BackfillSettings = Field(default_factory=BackfillSettings)
    spool: SpoolSettings = Field(default_factory=SpoolSettings)
    kafka: KafkaSettings
    schema_registry: RegistrySettings | None = None
    """Needed for Avro alone."""
    http: HttpSettings = Field(default_factory=HttpSettings)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("http", {}) is None:
            values = values | {"http": {"listen": None}}
        return without_nulls(cls, values)

    @property
    def slot(self) -> str:
        return self.postgres.slot or self._sql_name

    @property
    def publication(self) -> str:
        return self.postgres.publication or self._sql_name

    @property
    def topic_prefix(self) -> str:
        return self.kafka.topic_prefix or self.name

    @property
    def format_settings(self) -> dict[str, str]:
        """Those that decide the bytes of events and that no schema shows, each with its value as in the config."""
        key, value = self.encoding.key, self.encoding.value
        return {
            "format": self.format,
            "encoding": key if key == value else f"{{key: {key}, value: {value}}}",
            "binary.handling.mode": self.debezium.binary,
            "key.converter.decimal.format": self.debezium.key_decimals,
            "value.converter.decimal.format": self.debezium.value_decimals,
        }

    @property
    def reads_messages(self) -> bool:
        return bool(self.messages or self.outbox_messages)

    @property
    def has_outbox(self) -> bool:
        return bool(self.outbox_messages) or any(entry.outbox for entry in self.tables)

    def payload_format(self, outbox: OutboxRouting) -> PayloadFormat:
        return outbox.payload_format or ("raw" if self.format == "native" else "encoded")

    @property
    def holds_tables(self) -> bool:
        """The consumers of transaction events count on whole transactions, so they get no hold unless they ask."""
        return self.on_table_error == "hold" if self.on_table_error else not self.transaction_events

    @property
    def _sql_name(self) -> str:
        return re.sub("[.-]", "_", self.name.lower())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.tables[:] = map(self._completed, self.tables)
        consistency.check(self)
        return self

    def _completed(self, entry: TableSettings) -> TableSettings:
        """With the defaults that depend on other settings."""
        if entry.outbox:
            defaults: dict[str, Any] = {"backfill": False}
        else:
            defaults = {"flatten": self.flatten} if self.flatten else {}
            if self.on_truncate == "event" and not (
                entry.flatten if "flatten" in entry.model_fields_set else self.flatten
            ):
                defaults["on_truncate"] = "event"
        return entry.model_copy(update={name: defaults[name] for name in defaults.keys() - entry.model_fields_set})
