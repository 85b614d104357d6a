"""The rules that span several settings."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from connector.config import added_fields, topic_names
from connector.config.patterns import pattern
from connector.config.section import FIELD_NAME
from connector.config.table_settings import ColumnSettings, FlattenSettings, OutboxRouting, TableSettings
from connector.errors import BadSetting, SettingPath

if TYPE_CHECKING:
    from connector.config.settings import Settings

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
        ("retry.backoff.ms", "retry.backoff.max.ms"),
        "Walferry relies on that pause to detect a commit that was sent twice",
    ),
    "partitioner": "keys must keep their partitions, which Java's murmur2 chooses",
    "allow.auto.create.topics": "a topic made by the broker would have the wrong settings",
    "delivery.report.only.error": "a report for each record would cost most of the speed",
}
_OF_A_TABLES_TOPIC = "topic", "shared", "flatten", "on_truncate"
_OF_ITS_RECORDS = "record_key", "bare_key", "partition_by", "skipped_operations"


def check(settings: Settings) -> None:
    if not (settings.tables or settings.outbox_messages):
        problem = "is empty." if "tables" in settings.model_fields_set else "is required."
        raise BadSetting(("tables",), problem, "list the tables to capture.")
    _check_kafka_client(settings.kafka.client)
    if settings.postgres.auth and settings.postgres.password is not None:
        raise BadSetting(("postgres", "password"), "has no effect with `auth`.", "remove one of them.")
    if settings.kafka.auth and (names := [name for name in settings.kafka.client if name.startswith("sasl.")]):
        raise BadSetting(("kafka", "client", names[0]), "has no effect with `kafka.auth`.", "remove one of them.")
    if settings.reads_messages and settings.postgres.streaming and "streaming" in settings.postgres.model_fields_set:
        raise BadSetting(
            ("postgres", "streaming"),
            "cannot be on with `messages`: a message that a savepoint rolled back would be published.",
            "remove it.",
        )
    if settings.postgres.debezium_slot and (
        settings.format != "debezium" or settings.postgres.debezium_slot == settings.slot
    ):
        raise BadSetting(
            ("postgres", "debezium_slot"),
            "is for a takeover in `format: debezium`, with another slot than Debezium's.",
            "remove it, or give `postgres.slot` another name.",
        )
    if settings.debezium.model_fields_set and settings.format != "debezium":
        raise BadSetting(("debezium",), "has no effect on the native format.", "add `format: debezium`.")
    _check_encoding(settings)
    if settings.flatten:
        _check_flatten(settings, ("flatten",), settings.flatten)
    if settings.outbox_messages:
        _check_outbox(settings, ("outbox_messages",), settings.outbox_messages)
        if settings.format == "debezium" and settings.encoding.uses_registry:
            raise BadSetting(("outbox_messages",), "has no schema for Debezium's Avro.", "choose another `encoding`.")
    if len(settings.topic_routes) > topic_names.ROUTES_MAX:
        raise BadSetting(("topic_routes",), f"has more than {topic_names.ROUTES_MAX} entries.", "join some.")
    seen = set()
    for at, entry in enumerate(settings.tables):
        if entry.pattern in seen:
            raise BadSetting(("tables", at), f"{entry.table} is listed twice.", "keep one entry.")
        seen.add(entry.pattern)
        _check_entry(settings, ("tables", at), entry)


def _check_kafka_client(properties: dict[str, str]) -> None:
    for name in properties:
        if reason := FIXED_CLIENT_PROPERTIES.get(name.removeprefix("topic.")):
            raise BadSetting(("kafka", "client", name), f"cannot be set: {reason}.", "remove it.")
    for name in ("batch.size", "message.max.bytes", "transaction.timeout.ms"):  # Walferry also reads these itself
        if not re.fullmatch("[0-9]{1,10}", properties.get(name, "0")):
            raise BadSetting(
                ("kafka", "client", name), "is not a whole number.", "write up to ten digits, with no unit."
            )


def _check_encoding(settings: Settings) -> None:
    encoding, modes = settings.encoding, settings.debezium
    if encoding.uses_registry and not settings.schema_registry:
        raise BadSetting(("schema_registry",), "is required for Avro.", "add it, or set `encoding: json`.")
    if settings.schema_registry and not encoding.uses_registry:
        raise BadSetting(("schema_registry",), "has no effect without Avro.", "remove it.")
    for side, name in (("key", encoding.key), ("value", encoding.value)):
        if settings.format == "native" and name not in ("avro", "json"):
            raise BadSetting(("encoding",), f"{name} is for `format: debezium`.", "add that, or choose `json`.")
        if f"{side}_decimals" in modes.model_fields_set and not name.startswith("json"):
            raise BadSetting(("debezium", f"{side}.converter.decimal.format"), "is for JSON.", "remove it.")
    if encoding.value == "string" and modes.time == "connect":
        raise BadSetting(
            ("debezium", "time.precision.mode"),
            "cannot be `connect` with values as strings: Java would print times without their milliseconds.",
            "choose another mode, or another `encoding`.",
        )


def _check_entry(settings: Settings, path: SettingPath, entry: TableSettings) -> None:
    exact = entry.pattern.name
    if exact and any(pattern(text).matches(exact) for text in settings.exclude_tables):
        raise BadSetting(path, f"{exact} is also in `exclude_tables`.", "remove it from one of them.")
    if entry.where and not settings.postgres.manage_publication:
        raise BadSetting(
            (*path, "where"),
            "needs `postgres.manage_publication`.",
            "have the publication's owner put the filter there. Backfills then follow it.",
        )
    if entry.outbox:
        for name in (*_OF_A_TABLES_TOPIC, *_OF_ITS_RECORDS):
            if getattr(entry, name):
                raise BadSetting((*path, name), "has no effect on an outbox.", "remove it.")
        _check_outbox(settings, (*path, "outbox"), entry.outbox)
    if entry.flatten and entry.flatten is not settings.flatten:
        _check_flatten(settings, (*path, "flatten"), entry.flatten)
    if settings.format == "native" and "event" in (settings.on_truncate, entry.on_truncate):
        place = ("on_truncate",) if settings.on_truncate == "event" else (*path, "on_truncate")
        raise BadSetting(place, "`event` is for `format: debezium`.", "choose `delete`.")
    if entry.flatten and entry.on_truncate == "event":
        raise BadSetting((*path, "on_truncate"), "cannot be `event` for flat rows.", "choose `ignore`.")
    if entry.drops_deletes and entry.on_truncate == "delete":
        raise BadSetting((*path, "on_truncate"), "has no effect where deletes give no record.", "remove it.")
    _check_keys(path, entry)
    excluded = set(entry.exclude)
    for name, column in entry.columns.items():
        _check_column(settings, (*path, "columns", name), column, excluded=name in excluded)


def _check_keys(path: SettingPath, entry: TableSettings) -> None:
    for name in ("key", "record_key", "partition_by"):
        if (columns := getattr(entry, name)) and len(set(columns)) < len(columns):
            raise BadSetting((*path, name), "names a column twice.", "name each column once.")
    if entry.bare_key and len(entry.record_key or entry.key or ()) > 1:
        raise BadSetting((*path, "bare_key"), "is for a key of one column.", "remove it.")


def _check_flatten(settings: Settings, path: SettingPath, flatten: FlattenSettings) -> None:
    if flatten.deletes.startswith("null-value") and settings.format == "native":
        raise BadSetting((*path, "deletes"), f"`{flatten.deletes}` is for `format: debezium`.", "choose `tombstone`.")
    if flatten.cast and settings.format == "native":
        raise BadSetting((*path, "cast"), "is for `format: debezium`.", "see `as` in a column's settings.")
    for setting, texts in (("fields", flatten.fields), ("headers", flatten.headers)):
        names = {added_fields.DELETED} if setting == "fields" else set()
        for at, text in enumerate(texts):
            name, part = added_fields.added_field(text, settings.format)
            place = (*path, setting, at)
            if not part:
                known = ", ".join(added_fields.PATHS[settings.format])
                raise BadSetting(place, f"{text[:300]!r} is not a part of an event.", f"choose from {known}.")
            if name in names or name.startswith("walferry."):
                raise BadSetting(place, f"the name {name[:300]} is taken.", f"give another, as `{part}:name`.")
            if setting == "fields":
                _check_field_name(place, name)
            names.add(name)
        if setting == "fields" and (added := sorted(names & {*flatten.cast, *flatten.rename})):
            problem = f"casts or renames {added[0]}, which is no column's field."
            raise BadSetting(path, problem, "remove that. An entry of `fields` can have a name after a colon.")


def _check_outbox(settings: Settings, path: SettingPath, outbox: OutboxRouting) -> None:
    payload_format = settings.payload_format(outbox)
    if payload_format != "raw" and settings.format == "native":
        raise BadSetting(
            (*path, "payload_format"),
            f"`{payload_format}` is for `format: debezium`.",
            "remove it. JSON text is then written as it is.",
        )
    if outbox.named_fields and payload_format == "raw":
        raise BadSetting((*path, "fields"), "has no place beside a raw payload.", "list those under `headers`.")
    if payload_format.startswith("expanded") and (
        settings.encoding.value == "avro" or (outbox.named_fields and settings.encoding.value == "json-with-schema")
    ):
        problem = "would need a schema for each event, which only `json-with-schema` without `fields` has."
        raise BadSetting((*path, "payload_format"), problem, "choose `encoded`, or another `encoding`.")
    for setting, named in (("headers", outbox.named_headers[1:]), ("fields", outbox.named_fields)):
        for at, (column, name) in enumerate(named):
            if name.startswith(("header:", "envelope:")) or (name in ("header", "envelope") and name != column):
                fix = f"write {column}, or {column}:name."
                raise BadSetting((*path, setting, at), "has a placement, as Debezium's entries do.", fix)
    registry = settings.schema_registry
    if registry and not registry.registers and settings.format == "debezium":
        problem = "makes topics as it goes, whose schemas nobody can register beforehand."
        raise BadSetting(path, problem, "remove `schema_registry.register`, or give the outbox another connector.")
    names = {"payload"}
    for at, (_, name) in enumerate(outbox.named_fields):
        _check_field_name((*path, "fields", at), name)
        if name in names:
            raise BadSetting((*path, "fields", at), f"the name {name} is taken.", "give another, as `column:name`.")
        names.add(name)
    for at, (_, name) in enumerate(outbox.named_headers[1:]):
        if name.startswith("walferry."):
            raise BadSetting((*path, "headers", at), "has a name of Walferry's.", "give another, as `column:name`.")


def _check_field_name(path: SettingPath, name: str) -> None:
    if not re.fullmatch(FIELD_NAME, name):
        fix = "use a letter or _, then letters, digits and _."
        raise BadSetting(path, f"{name[:300]!r} cannot be a field's name.", fix)


def _check_column(settings: Settings, path: SettingPath, column: ColumnSettings, *, excluded: bool) -> None:
    if excluded:
        raise BadSetting(path, "is also in `exclude`.", "remove it from one of them.")
    if column.mask and column.publish:
        raise BadSetting((*path, "publish"), "has no effect on a masked column.", "remove it.")
    if column.mask and column.as_:
        raise BadSetting((*path, "as"), "has no effect on a masked column.", "remove it.")
    if column.as_ == "millis" and settings.format == "debezium":
        raise BadSetting((*path, "as"), "is for the native format.", "use `time.precision.mode` under `debezium`.")
    if column.mask == "hash" and not settings.mask_secret:
        raise BadSetting((*path, "mask"), "needs a secret.", "add `mask_secret: ${MASK_SECRET}` at the top level.")
