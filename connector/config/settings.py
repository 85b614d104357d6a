"""Every setting, with its default and its rules. schemas/config.schema.json is made from these models."""

import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from connector.config import added_fields, topic_names
from connector.config.patterns import Pattern, pattern
from connector.errors import BadSetting, SettingPath

# librdkafka properties that users cannot set because a guarantee depends on them, each with the reason.
FIXED_CLIENT_PROPERTIES = {
    **dict.fromkeys(("bootstrap.servers", "metadata.broker.list"), "`kafka.bootstrap_servers` sets it"),
    "transactional.id": "`name` sets it, so that a new instance fences the old one",
    **dict.fromkeys(
        ("acks", "request.required.acks", "enable.idempotence", "enable.gapless.guarantee"),
        "exactly-once delivery depends on it",
    ),
    **dict.fromkeys(
        ("isolation.level", "auto.offset.reset", "enable.partition.eof", "enable.auto.commit"),
        "reading the checkpoint depends on it",
    ),
    **dict.fromkeys(
        ("retry.backoff.ms", "retry.backoff.max.ms"), "a commit that was sent twice is known by that pause"
    ),
    "partitioner": "keys must keep their partitions, which Java's murmur2 chooses",
    "allow.auto.create.topics": "a topic made by the broker would have the wrong settings",
    "delivery.report.only.error": "a report for each record would cost most of the speed",
}


def _matching(regex: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(regex, text):
            raise ValueError(f"{text[:300]!r} is not allowed. Use {rule}")
        return text

    return AfterValidator(check)


def _valid_pattern(text: str) -> str:
    pattern(text)
    return text


def _table_topic(template: str) -> str:
    return topic_names.check_template(template, topic_names.TABLE_PLACEHOLDERS)


def _route_regex(regex: str) -> str:
    topic_names.compiled(regex)
    return regex


def _comma_separated(value: Any) -> Any:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        return value
    return [part.strip() for item in items for part in item.split(",") if part.strip()]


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


def _wrapped_string(wrap: Callable[[str], Any], accepted: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda value: wrap(value) if isinstance(value, str) else value, json_schema_input_type=accepted
    )


NAME = "[A-Za-z0-9][A-Za-z0-9._-]{0,62}"
_TOPIC_RULE = "up to {} letters, digits, dots, hyphens and underscores"
Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
Replicas = Annotated[int, Field(ge=1, le=32767)]
Size = Annotated[ByteSize, BeforeValidator(_size, json_schema_input_type=int | str)]
TablePattern = Annotated[str, AfterValidator(_valid_pattern)]
Names = Annotated[list[Text], _wrapped_string(lambda text: _comma_separated(text), str | list[str])]
Properties = dict[str, Annotated[str, BeforeValidator(lambda v: v, json_schema_input_type=str | float | bool)]]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)
    keeps_nulls: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, values: Any) -> Any:
        return values if cls.keeps_nulls else _without_nulls(cls, values)


def _without_nulls(section: type[Section], values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    known = {field.alias or name for name, field in section.model_fields.items()}
    return {name: value for name, value in values.items() if value is not None or name not in known}


class PostgresSettings(Section):
    dsn: Annotated[SecretStr, Field(min_length=1)]
    """A libpq connection string or URL."""
    password: SecretStr | None = None
    """Replaces the password in `dsn`."""
    slot: Annotated[str, _matching("[a-z0-9_]{1,63}", "up to 63 small letters, digits and _")] | None = None
    """The replication slot. Default: `name` in small letters, with _ for each dot and hyphen."""
    publication: Annotated[str, _matching("[!-~][ -~]{0,62}", "up to 63 ASCII characters")] | None = None
    """The publication. Default: as for `slot`."""
    manage_publication: bool = True
    """False: someone else owns the publication, and Walferry only checks it."""
    streaming: bool = True
    """Receive large transactions while they run. `messages` turns this off."""
    two_phase: bool = False
    """Receive prepared transactions at PREPARE. They are published at their commit either way. PostgreSQL 15+."""


class ColumnSettings(Section):
    rename: Annotated[str, _matching("[A-Za-z_][A-Za-z0-9_]*", "a letter or _, then letters, digits and _")] | None = (
        None
    )
    """The name of its field."""
    as_: Literal["text", "millis"] | None = Field(None, alias="as")
    """`text` carries PostgreSQL's text as a string. `millis` carries a timestamp in milliseconds."""
    mask: Literal["hash", "nullify"] | None = None
    """`hash` carries only the HMAC-SHA256 of the value, under `mask_secret`. `nullify` carries null in its place."""
    publish: bool = False
    """True publishes a column though it is computed from an excluded or masked one, or may be one."""
    accept_type: Text | None = None
    """Lets the column change to this type, though its values then mean something else to a reader."""


DeleteMode = Literal[
    "tombstone", "null-value", "null-value-with-tombstone", "rewrite", "rewrite-with-tombstone", "drop"
]


class FlattenSettings(Section):
    deletes: DeleteMode = "tombstone"
    """How a delete is shown. With `rewrite`, it is the old row with `__deleted`."""
    fields: Names = []
    """Parts of the envelope to add to each row, such as `op`, `source.ts_us` or `source.table:name`."""
    headers: Names = []
    """The same, as headers."""


def _switch(value: Any) -> Any:
    if isinstance(value, dict | FlattenSettings):
        return value
    try:
        return {} if TypeAdapter(bool).validate_python(value) else None
    except ValueError:
        raise ValueError("this is not allowed. Write true, false, or settings such as `{deletes: rewrite}`") from None


Flatten = Annotated[FlattenSettings | None, BeforeValidator(_switch, json_schema_input_type=bool | FlattenSettings)]


class TableSettings(Section):
    table: TablePattern
    """`schema.table`, where `*` stands for any characters."""
    topic: Annotated[str, AfterValidator(_table_topic)] | None = None
    """The topic's whole name, or a template. Default: `{prefix}.{schema}.{table}`."""
    key: Names | None = None
    """The key's columns, or `[]` for none. Default: the replica identity index, or the primary key."""
    exclude: Names = []
    """Columns to leave out."""
    where: Text | None = None
    """An SQL condition on the replica identity's columns. Other rows are left out. PostgreSQL 15 and later."""
    backfill: bool = True
    """False: rows are read from the table only on request."""
    on_truncate: Literal["delete", "ignore"] | None = None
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
    def has_topic_for_each(self) -> bool:
        return any(name in (self.topic or "") for name in ("{schema}", "{table}"))

    @property
    def drops_deletes(self) -> bool:
        return self.flatten is not None and self.flatten.deletes == "drop"


class TopicRoute(Section):
    regex: Annotated[Text, AfterValidator(_route_regex)]
    """It must match a topic's whole name. Case counts."""
    topic: Text
    """The new name, with `{1}` or `{name}` for a group."""

    @field_validator("topic")
    @classmethod
    def _has_those_groups(cls, template: str, info: ValidationInfo) -> str:
        regex = info.data.get("regex")
        return topic_names.check_template(template, topic_names.groups(regex)) if regex else template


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
        BeforeValidator(_comma_separated, json_schema_input_type=str | list[str]),
    ]
    """`host:port` of some brokers, as a list or with commas."""
    max_transaction_records: Count = 100_000
    """A source transaction with more records than this is cut into several Kafka transactions."""
    topic_prefix: Annotated[str, _matching("[A-Za-z0-9._-]{1,200}", _TOPIC_RULE.format(200))] | None = None
    """Default: `name`."""
    topics: TopicSettings = Field(default_factory=TopicSettings)
    """How the tables' topics are created. Topics that exist are not changed."""
    client: Properties = Field({}, repr=False)
    """librdkafka properties. Those that would break a promise are refused."""


class RegistrySettings(Section):
    url: Annotated[str, AfterValidator(_registry_url)] = Field(repr=False)
    """The root of a registry with Confluent's API."""
    client: Properties = Field({}, repr=False)
    """SchemaRegistryClient properties."""


class BackfillSettings(Section):
    rows_per_second: Count | None = None
    """A limit for all backfills together. Default: none."""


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


class HttpSettings(Section):
    keeps_nulls = True
    listen: Annotated[str, AfterValidator(_listen_address)] | None = "127.0.0.1:9187"
    """`host:port` for /metrics, /healthz and /readyz. Null turns them off."""


class Settings(Section):
    """Walferry's config file."""

    name: Annotated[str, _matching(NAME, _TOPIC_RULE.format(63))]
    """Names the slot, the publication, the topic prefix and the transactional id."""
    postgres: PostgresSettings
    tables: Annotated[
        list[Annotated[TableSettings, _wrapped_string(lambda text: {"table": text}, str | TableSettings)]],
        Field(min_length=1),
    ]
    """The tables to capture: names, patterns, or entries with settings."""
    exclude_tables: list[TablePattern] = []
    """Names or patterns to leave out of the patterns in `tables`, and of their descendants."""
    include_descendants: bool = True
    """Also capture the tables that inherit from a captured one, each in a topic of its own."""
    topic_routes: list[TopicRoute] = []
    """Each in turn renames the topics that it matches, unless a table's entry names its topic."""
    mask_secret: Annotated[SecretStr, Field(min_length=1)] | None = None
    """The key of `mask: hash`. It cannot change later."""
    sequences: Annotated[list[TablePattern], _wrapped_string(lambda text: [text], str | list[str])] = []
    """Sequences to publish: names, patterns, or `owned` for those of the captured tables."""
    messages: Annotated[list[str], _wrapped_string(lambda text: [text], str | list[str])] = []
    """The prefixes of pg_logical_emit_message to carry, or `*` for all."""
    transaction_events: bool = False
    """Publish where each transaction begins and ends, with its counts of events."""
    format: Literal["native", "debezium"] = "native"
    """`debezium` writes what Debezium's consumers expect. It cannot change later."""
    encoding: Annotated[
        EncodingSettings, _wrapped_string(lambda name: {"key": name, "value": name}, EncodingName | EncodingSettings)
    ] = Field(default_factory=EncodingSettings)
    """One name, or one each for `key` and `value`. The native format has `avro` and `json`. It cannot change later."""
    debezium: DebeziumSettings = Field(default_factory=DebeziumSettings)
    """With that format: how values and names are mapped."""
    flatten: Flatten = None
    """Write each row by itself, with no envelope. A topic cannot change to that or back."""
    on_truncate: Literal["delete", "ignore"] = "delete"
    """Whether rows that a TRUNCATE or a detached partition takes away are deleted from the topic."""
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
        return _without_nulls(cls, values)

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
    def holds_tables(self) -> bool:
        """The consumers of transaction events count on whole transactions, so they get no hold unless they ask."""
        return self.on_table_error == "hold" if self.on_table_error else not self.transaction_events

    @property
    def _sql_name(self) -> str:
        return re.sub("[.-]", "_", self.name.lower())

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.kafka.client:
            if reason := FIXED_CLIENT_PROPERTIES.get(name.removeprefix("topic.")):
                raise BadSetting(("kafka", "client", name), f"cannot be set: {reason}.", "remove it.")
        for name in ("batch.size", "message.max.bytes", "transaction.timeout.ms"):  # Walferry also reads these itself
            if not re.fullmatch("[0-9]{1,10}", self.kafka.client.get(name, "0")):
                raise BadSetting(
                    ("kafka", "client", name), "is not a whole number.", "write up to ten digits, with no unit."
                )
        if self.messages and self.postgres.streaming and "streaming" in self.postgres.model_fields_set:
            raise BadSetting(
                ("postgres", "streaming"),
                "cannot be on with `messages`: a message that a savepoint rolled back would be published.",
                "remove it.",
            )
        if self.debezium.model_fields_set and self.format != "debezium":
            raise BadSetting(("debezium",), "has no effect on the native format.", "add `format: debezium`.")
        self._check_encoding()
        self._check_flatten((), self)
        if len(self.topic_routes) > topic_names.ROUTES_MAX:
            raise BadSetting(("topic_routes",), f"has more than {topic_names.ROUTES_MAX} entries.", "join some.")
        seen = set()
        for at, entry in enumerate(self.tables):
            path = ("tables", at)
            exact = entry.pattern.name
            if entry.pattern in seen:
                raise BadSetting(path, f"{entry.table} is listed twice.", "keep one entry.")
            seen.add(entry.pattern)
            if entry.topic and not (exact or entry.has_topic_for_each):
                raise BadSetting(
                    (*path, "topic"),
                    "tables cannot share a topic.",
                    "put `{table}` in the name, or give each its own entry.",
                )
            if exact and any(pattern(text).matches(exact) for text in self.exclude_tables):
                raise BadSetting(path, f"{exact} is also in `exclude_tables`.", "remove it from one of them.")
            if entry.key and len(set(entry.key)) < len(entry.key):
                raise BadSetting((*path, "key"), "names a column twice.", "name each column once.")
            if entry.where and not self.postgres.manage_publication:
                raise BadSetting(
                    (*path, "where"),
                    "needs `postgres.manage_publication`.",
                    "have the publication's owner put the filter there. Backfills then follow it.",
                )
            if "flatten" in entry.model_fields_set:
                self._check_flatten(path, entry)
            elif self.flatten:
                self.tables[at] = entry.model_copy(update={"flatten": self.flatten})
            if self.tables[at].drops_deletes and entry.on_truncate == "delete":
                raise BadSetting((*path, "on_truncate"), "has no effect with `deletes: drop`.", "remove it.")
            excluded = set(entry.exclude)
            for name, column in entry.columns.items():
                self._check_column((*path, "columns", name), column, excluded=name in excluded)
        return self

    def _check_encoding(self) -> None:
        encoding, modes = self.encoding, self.debezium
        if encoding.uses_registry and not self.schema_registry:
            raise BadSetting(("schema_registry",), "is required for Avro.", "add it, or set `encoding: json`.")
        if self.schema_registry and not encoding.uses_registry:
            raise BadSetting(("schema_registry",), "has no effect without Avro.", "remove it.")
        for side, name in (("key", encoding.key), ("value", encoding.value)):
            if self.format == "native" and name not in ("avro", "json"):
                raise BadSetting(("encoding",), f"{name} is for `format: debezium`.", "add that, or choose `json`.")
            if f"{side}_decimals" in modes.model_fields_set and not name.startswith("json"):
                raise BadSetting(("debezium", f"{side}.converter.decimal.format"), "is for JSON.", "remove it.")
        if encoding.value == "string" and modes.time == "connect":
            raise BadSetting(
                ("debezium", "time.precision.mode"),
                "cannot be `connect` with values as strings: Java would print times without their milliseconds.",
                "choose another mode, or another `encoding`.",
            )

    def _check_flatten(self, path: SettingPath, owner: "Settings | TableSettings") -> None:
        if not (flatten := owner.flatten):
            return
        path = (*path, "flatten")
        if flatten.deletes.startswith("null-value") and self.format == "native":
            raise BadSetting(
                (*path, "deletes"), f"`{flatten.deletes}` is for `format: debezium`.", "choose `tombstone`."
            )
        for setting, texts in (("fields", flatten.fields), ("headers", flatten.headers)):
            names = {added_fields.DELETED} if setting == "fields" else set()
            for at, text in enumerate(texts):
                name, part = added_fields.added_field(text, self.format)
                place = (*path, setting, at)
                if not part:
                    known = ", ".join(added_fields.PATHS[self.format])
                    raise BadSetting(place, f"{text[:300]!r} is not a part of an event.", f"choose from {known}.")
                if name in names or name.startswith("walferry."):
                    raise BadSetting(place, f"the name {name[:300]} is taken.", f"give another, as `{part}:name`.")
                if setting == "fields" and not added_fields.FIELD_NAME.fullmatch(name):
                    fix = "use a letter or _, then letters, digits and _."
                    raise BadSetting(place, f"{name[:300]!r} cannot be a field's name.", fix)
                names.add(name)

    def _check_column(self, path: SettingPath, column: ColumnSettings, *, excluded: bool) -> None:
        if excluded:
            raise BadSetting(path, "is also in `exclude`.", "remove it from one of them.")
        if column.mask and column.publish:
            raise BadSetting((*path, "publish"), "has no effect on a masked column.", "remove it.")
        if column.mask and column.as_:
            raise BadSetting((*path, "as"), "has no effect on a masked column.", "remove it.")
        if column.as_ == "millis" and self.format == "debezium":
            raise BadSetting((*path, "as"), "is for the native format.", "use `time.precision.mode` under `debezium`.")
        if column.mask == "hash" and not self.mask_secret:
            raise BadSetting((*path, "mask"), "needs a secret.", "add `mask_secret: ${MASK_SECRET}` at the top level.")
