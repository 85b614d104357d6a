"""Writes the config, section by section."""

import re
from collections.abc import Iterator
from typing import get_args

from connector.commands.import_debezium.properties import Properties, Unhonoured
from connector.commands.import_debezium.tables import table_lines
from connector.config.settings import DebeziumSettings
from connector.config.writing import scalar
from connector.errors import BadUsage

_LIBPQ = {"hostname": "host", "port": "port", "dbname": "dbname", "user": "user"}
_LIBPQ |= {name: name for name in ("sslmode", "sslrootcert", "sslcert", "sslkey")}
_CONFLUENT_FRAMING = {"as-confluent": "true", "use-id": "contentId", "headers.enabled": "false"}


def imported(values: dict[str, str], brokers: str | None, registry: str | None) -> tuple[str, list[Unhonoured]]:
    properties = Properties(values)
    properties.take("connector.class", "tasks.max")
    if not (prefix := properties.take("topic.prefix", "database.server.name")):
        raise BadUsage("The connector has no `topic.prefix`.", "add the one that its topics begin with.")
    name = re.sub(r"[^A-Za-z0-9._-]", "-", properties.take("name", default=prefix)).lstrip("._-")[:63] or "walferry"
    snapshot_mode = properties.take("snapshot.mode", default="initial").lower()
    if snapshot_mode not in ("initial", "when_needed", "no_data", "never"):
        properties.refuse("snapshot.mode", "Walferry reads each table once, and then streams")
    lines = [
        f"name: {scalar(name)}",
        *_postgres(properties),
        *table_lines(properties, backfill=snapshot_mode not in ("no_data", "never")),
        *_events(properties),
        *_modes(properties),
        *_kafka(properties, prefix, brokers),
        *_registry(properties, registry),
    ]
    properties.name_the_rest()
    unhonoured = sorted(set(properties.unhonoured), key=lambda each: (each.is_visible, each.name))
    return "\n".join(
        ["# Try it with `walferry check`. docs/debezium.md has the steps of a takeover.", *lines]
    ), unhonoured


def _postgres(properties: Properties) -> Iterator[str]:
    options = []
    for theirs, ours in _LIBPQ.items():
        if value := properties.take(f"database.{theirs}"):
            value = re.sub(r"\$\{[^{}:]*+:[^{}:]*+:[^{}]*+\}", f"${{DATABASE_{theirs.upper()}}}", value)
            quoted = "'" + re.sub(r"(['\\])", r"\\\1", value) + "'"
            options.append(f"{ours}={value if re.fullmatch(r'[A-Za-z0-9_./:-]+', value) else quoted}")
        elif theirs in ("hostname", "dbname"):
            raise BadUsage(f"The connector has no `database.{theirs}`.", "add it.")
    options += ["sslpassword='${SSL_PASSWORD}'"] * bool(properties.take("database.sslpassword"))
    yield from ("postgres:", f"  dsn: {properties.as_yaml('database.hostname', ' '.join(options))}")
    if password := properties.take("database.password"):
        variable = re.fullmatch(r"\$\{env:(\w+)\}", password)
        yield f"  password: ${{{variable[1] if variable else 'PGPASSWORD'}}}"
    if properties.take("plugin.name", default="decoderbufs") != "pgoutput":
        properties.refuse("plugin.name", "only a pgoutput slot can be taken over. Move Debezium to one first")
    for theirs, ours, default in (
        ("slot.name", "slot", "debezium"),
        ("publication.name", "publication", "dbz_publication"),
    ):
        yield f"  {ours}: {properties.as_yaml(theirs, properties.take(theirs, default=default))}"
    properties.insist("slot.drop.on.stop", "false", "stopping Debezium would drop the slot. Set it to false first")
    properties.take(
        "publication.autocreate.mode", "publish.via.partition.root"
    )  # `check` judges the publication itself
    yield "  manage_publication: false  # it stays as Debezium needs it, for the way back"


def _events(properties: Properties) -> Iterator[str]:
    if {each.lower() for each in properties.take_list("skipped.operations") or ["t"]} != {"t"}:
        properties.refuse("skipped.operations", "Walferry sends each insert, update and delete, and no keyed `t` event")
    yield "on_truncate: ignore  # as Debezium does; `delete` keeps the topic equal to the table"
    if properties.take("provide.transaction.metadata").lower() == "true":
        yield "transaction_events: true"
    prefixes, unwanted = map(properties.take_list, ("message.prefix.include.list", "message.prefix.exclude.list"))
    if unwanted not in ([], [".*"]) or not all(re.fullmatch(r"[\w-]+|\.\*", prefix) for prefix in prefixes):
        properties.refuse("message.prefix lists", "list the exact prefixes under `messages`")
    elif not unwanted:
        listed = ", ".join(scalar(prefix.replace(".*", "*")) for prefix in prefixes or ["*"])
        yield f"messages: [{listed}]  # remove it if nothing calls pg_logical_emit_message"
    properties.insist("topic.delimiter", ".", "name each table's `topic` instead")
    properties.insist("topic.transaction", "transaction", "that topic's name is fixed")
    properties.insist(
        "topic.naming.strategy", "io.debezium.schema.SchemaTopicNamingStrategy", "name each table's `topic`"
    )
    properties.insist("skip.messages.without.change", "false", "Walferry sends each update")
    properties.insist("money.fraction.digits", "2", "Walferry follows the database's lc_monetary")


def _modes(properties: Properties) -> Iterator[str]:
    lines = []
    for field in DebeziumSettings.model_fields.values():
        assert field.alias
        allowed = get_args(field.annotation) or ("true", "false")
        if (value := properties.take(field.alias).lower()) in allowed:
            lines.append(f"  {field.alias}: {value}")
        elif value:
            properties.refuse(field.alias, f"Walferry has only {', '.join(allowed)}")
    yield from ("format: debezium", *["debezium:"] * bool(lines), *lines)


def _kafka(properties: Properties, prefix: str, brokers: str | None) -> Iterator[str]:
    theirs = properties.take("producer.override.bootstrap.servers", "schema.history.internal.kafka.bootstrap.servers")
    yield "kafka:"
    brokers = brokers or theirs or "${KAFKA_BOOTSTRAP_SERVERS}"
    yield f"  bootstrap_servers: {properties.as_yaml('bootstrap.servers', brokers)}"
    yield f"  topic_prefix: {properties.as_yaml('topic.prefix', prefix)}"
    names = {"partitions": "partitions", "replication.factor": "replication_factor"}
    counts = {ours: properties.take(f"topic.creation.default.{name}") for name, ours in names.items()}
    if lines := [f"    {ours}: {count}" for ours, count in counts.items() if count.isdecimal()]:
        yield from ("  topics:", *lines)


def _registry(properties: Properties, chosen: str | None) -> Iterator[str]:
    url = user_info = ""
    for side in ("key.converter", "value.converter"):
        converter = properties.take(side)
        if not converter:
            properties.remark(side, "the worker sets it. It must be an Avro converter with Confluent's framing")
        elif not converter.endswith("AvroConverter"):
            properties.refuse(side, "Walferry writes only Avro")
        for name, value in _CONFLUENT_FRAMING.items() if "apicurio" in converter else ():
            if properties.take(f"{side}.apicurio.registry.{name}").lower() != value.lower():
                properties.refuse(f"{side}.apicurio.registry.{name}", f"Walferry frames records as with `{value}`")
        apicurio = re.sub(
            r"/apis/registry/v\d/?$", "/apis/ccompat/v6", properties.take(f"{side}.apicurio.registry.url")
        )
        url = properties.take(f"{side}.schema.registry.url") or apicurio or url
        user_info += properties.take(f"{side}.basic.auth.user.info", f"{side}.schema.registry.basic.auth.user.info")
        properties.take(f"{side}.basic.auth.credentials.source")
    url = chosen or (url if url and "@" not in url else "${SCHEMA_REGISTRY_URL}")
    yield from ("schema_registry:", f"  url: {properties.as_yaml('schema.registry.url', url)}")
    if user_info:
        yield from ("  client:", "    basic.auth.user.info: ${SCHEMA_REGISTRY_USER_INFO}")
