"""Writes the config, section by section."""

import re
from typing import Any, get_args

from ruamel.yaml.comments import CommentedMap

from connector.commands.import_debezium.properties import Properties, Unhonoured
from connector.commands.import_debezium.tables import table_settings
from connector.config.settings import DebeziumSettings
from connector.config.writing import WithReferences, add_comment, dump, flow_list
from connector.errors import BadUsage

_LIBPQ = {"hostname": "host", "port": "port", "dbname": "dbname", "user": "user"}
_LIBPQ |= {name: name for name in ("sslmode", "sslrootcert", "sslcert", "sslkey")}
_CONFLUENT_FRAMING = {"as-confluent": "true", "use-id": "contentId", "headers.enabled": "false"}
_BOOLEANS = {"true": True, "false": False}


def imported(values: dict[str, str], brokers: str | None, registry: str | None) -> tuple[str, list[Unhonoured]]:
    properties = Properties(values)
    properties.take("connector.class", "tasks.max")
    if not (prefix := properties.take("topic.prefix", "database.server.name")):
        raise BadUsage("The connector has no `topic.prefix`.", "add the one that its topics begin with.")
    name = re.sub(r"[^A-Za-z0-9._-]", "-", properties.take("name", default=prefix)).lstrip("._-")[:63] or "walferry"
    snapshot_mode = properties.take("snapshot.mode", default="initial").lower()
    if snapshot_mode not in ("initial", "when_needed", "no_data", "never"):
        properties.refuse("snapshot.mode", "Walferry reads each table once, and then streams")

    head = CommentedMap(name=name, postgres=_postgres(properties))
    head.yaml_set_start_comment("Try it with `walferry check`. docs/debezium.md has the steps of a takeover.")
    tables = table_settings(properties, backfill=snapshot_mode not in ("no_data", "never"))
    tail = _events(properties)
    tail["format"] = "debezium"
    encodings = {side: _encoding(properties, f"{side}.converter") for side in ("key", "value")}
    if set(encodings.values()) != {"avro"}:
        tail["encoding"] = encodings["key"] if encodings["key"] == encodings["value"] else encodings
    if modes := _modes(properties):
        tail["debezium"] = modes
    tail["kafka"] = _kafka(properties, prefix, brokers)
    if "avro" in encodings.values():
        tail["schema_registry"] = _registry(properties, registry)
    elif registry:
        raise BadUsage("--registry is only for Avro, which this connector does not write.", "leave it out.")
    text = dump(head) + tables + dump(tail)

    properties.name_the_rest()
    unhonoured = sorted(set(properties.unhonoured), key=lambda each: (each.is_visible, each.name))
    return text.removesuffix("\n"), unhonoured


def _dsn(properties: Properties) -> WithReferences:
    options = []
    for theirs, ours in _LIBPQ.items():
        if value := properties.take(f"database.{theirs}"):
            value = re.sub(r"\$\{[^{}:]*+:[^{}:]*+:[^{}]*+\}", f"${{DATABASE_{theirs.upper()}}}", value)
            quoted = "'" + re.sub(r"(['\\])", r"\\\1", value) + "'"
            options.append(f"{ours}={value if re.fullmatch(r'[A-Za-z0-9_./:-]+', value) else quoted}")
        elif theirs in ("hostname", "dbname"):
            raise BadUsage(f"The connector has no `database.{theirs}`.", "add it.")
    if properties.take("database.sslpassword"):
        options.append("sslpassword='${SSL_PASSWORD}'")
    return properties.with_our_references("database.hostname", " ".join(options))


def _postgres(properties: Properties) -> CommentedMap:
    postgres = CommentedMap(dsn=_dsn(properties))
    if password := properties.take("database.password"):
        variable = re.fullmatch(r"\$\{env:(\w+)\}", password)
        postgres["password"] = WithReferences(f"${{{variable[1]}}}" if variable else "${PGPASSWORD}")
    if properties.take("plugin.name", default="decoderbufs") != "pgoutput":
        properties.refuse("plugin.name", "only a pgoutput slot can be taken over. Move Debezium to one first")
    for theirs, ours, default in (
        ("slot.name", "slot", "debezium"),
        ("publication.name", "publication", "dbz_publication"),
    ):
        postgres[ours] = properties.with_our_references(theirs, properties.take(theirs, default=default))
    properties.insist("slot.drop.on.stop", "false", "stopping Debezium would drop the slot. Set it to false first")
    # `walferry check` examines the publication itself, so these two do not matter.
    properties.take("publication.autocreate.mode", "publish.via.partition.root")
    postgres["manage_publication"] = False
    add_comment(postgres, "manage_publication", "it stays as Debezium needs it, for the way back")
    return postgres


def _events(properties: Properties) -> CommentedMap:
    if {each.lower() for each in properties.take_list("skipped.operations") or ["t"]} != {"t"}:
        properties.refuse("skipped.operations", "Walferry sends each insert, update and delete, and no keyed `t` event")
    events = CommentedMap(on_truncate="ignore")
    add_comment(events, "on_truncate", "as Debezium does; `delete` keeps the topic equal to the table")
    if properties.take("provide.transaction.metadata").lower() == "true":
        events["transaction_events"] = True
    prefixes = properties.take_list("message.prefix.include.list")
    unwanted = properties.take_list("message.prefix.exclude.list")
    if unwanted not in ([], [".*"]) or not all(re.fullmatch(r"[\w-]+|\.\*", prefix) for prefix in prefixes):
        properties.refuse("message.prefix lists", "list the exact prefixes under `messages`")
    elif not unwanted:
        events["messages"] = flow_list(prefix.replace(".*", "*") for prefix in prefixes or ["*"])
        add_comment(events, "messages", "remove it if nothing calls pg_logical_emit_message")
    properties.insist("topic.delimiter", ".", "name each table's `topic` instead")
    properties.insist("topic.transaction", "transaction", "that topic's name is fixed")
    properties.insist(
        "topic.naming.strategy", "io.debezium.schema.SchemaTopicNamingStrategy", "name each table's `topic`"
    )
    properties.insist("skip.messages.without.change", "false", "Walferry sends each update")
    properties.insist("money.fraction.digits", "2", "Walferry follows the database's lc_monetary")
    return events


def _modes(properties: Properties) -> dict[str, str | bool]:
    modes: dict[str, str | bool] = {}
    for field in DebeziumSettings.model_fields.values():
        assert field.alias
        allowed = get_args(field.annotation) or ("true", "false")
        if (value := properties.take(field.alias).lower()) in allowed:
            modes[field.alias] = _BOOLEANS.get(value, value)
        elif value:
            properties.refuse(field.alias, f"Walferry has only {', '.join(allowed)}")
    return modes


def _kafka(properties: Properties, prefix: str, brokers: str | None) -> dict[str, Any]:
    theirs = properties.take("producer.override.bootstrap.servers", "schema.history.internal.kafka.bootstrap.servers")
    brokers = brokers or theirs or "${KAFKA_BOOTSTRAP_SERVERS}"
    kafka: dict[str, Any] = {
        "bootstrap_servers": properties.with_our_references("bootstrap.servers", brokers),
        "topic_prefix": properties.with_our_references("topic.prefix", prefix),
    }
    for name, ours in (("partitions", "partitions"), ("replication.factor", "replication_factor")):
        count = properties.take(f"topic.creation.default.{name}")
        if count.isdecimal():
            # int() refuses thousands of digits, so an unusual count stays text. Loading the config validates it.
            kafka.setdefault("topics", {})[ours] = int(count) if re.fullmatch("[0-9]{1,10}", count) else count
    return kafka


def _encoding(properties: Properties, side: str) -> str:
    """A converter's options count only if the connector names that converter too."""
    converter = properties.take(side)
    has_schemas = properties.take(f"{side}.schemas.enable").lower() != "false"
    if converter == "org.apache.kafka.connect.json.JsonConverter":
        return "json-with-schema" if has_schemas else "json"
    properties.take(f"{side}.decimal.format")
    if converter == "org.apache.kafka.connect.storage.StringConverter":
        return "string"
    if not converter:
        properties.remark(side, "the worker sets it. Unless that is Avro with Confluent's framing, set `encoding`")
    elif not converter.endswith("AvroConverter"):
        properties.refuse(side, "Walferry writes what the Avro, JSON and string converters do")
    if "apicurio" in converter:
        for name, value in _CONFLUENT_FRAMING.items():
            if properties.take(f"{side}.apicurio.registry.{name}").lower() != value.lower():
                properties.refuse(f"{side}.apicurio.registry.{name}", f"Walferry frames records as with `{value}`")
    return "avro"


def _registry(properties: Properties, chosen: str | None) -> dict[str, Any]:
    url = ""
    user_info = ""
    for side in ("key.converter", "value.converter"):
        apicurio = re.sub(
            r"/apis/registry/v\d/?$", "/apis/ccompat/v6", properties.take(f"{side}.apicurio.registry.url")
        )
        url = properties.take(f"{side}.schema.registry.url") or apicurio or url
        user_info += properties.take(f"{side}.basic.auth.user.info", f"{side}.schema.registry.basic.auth.user.info")
        properties.take(f"{side}.basic.auth.credentials.source")
    url = chosen or (url if url and "@" not in url else "${SCHEMA_REGISTRY_URL}")
    registry: dict[str, Any] = {"url": properties.with_our_references("schema.registry.url", url)}
    if user_info:
        registry["client"] = {"basic.auth.user.info": WithReferences("${SCHEMA_REGISTRY_USER_INFO}")}
    return registry
