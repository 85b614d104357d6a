"""Writes the config, section by section."""

import re
from typing import Any, get_args

from ruamel.yaml.comments import CommentedMap

from connector.commands.import_debezium import converters, routes, transforms
from connector.commands.import_debezium.properties import ENVIRONMENT, Properties, Unhonoured
from connector.commands.import_debezium.tables import table_settings
from connector.commands.import_debezium.topic_creation import TopicCreation
from connector.config.settings import DebeziumSettings
from connector.config.writing import WithReferences, add_comment, dump, flow_list
from connector.errors import BadUsage

_LIBPQ = {"hostname": "host", "port": "port", "dbname": "dbname", "user": "user"}
_LIBPQ |= {name: name for name in ("sslmode", "sslrootcert", "sslcert", "sslkey")}
_USUAL_BLOCKS = {
    "source.struct.version": "v2",
    "sourceinfo.struct.maker": "io.debezium.connector.postgresql.PostgresSourceInfoStructMaker",
    "transaction.metadata.factory": "io.debezium.pipeline.txmetadata.DefaultTransactionMetadataFactory",
}
_BOOLEANS = {"true": True, "false": False}


def imported(
    values: dict[str, str],
    brokers: str | None,
    registry: str | None,
    worker: dict[str, str],
    version: transforms.Version | None = None,
) -> tuple[str, list[Unhonoured]]:
    """`worker` has the properties of Connect's worker, as far as they are known."""
    properties = Properties(values)
    _inherit(properties, worker)
    properties.take("connector.class", "tasks.max")
    if not (prefix := properties.take("topic.prefix", "database.server.name")):
        raise BadUsage("The connector has no `topic.prefix`.", "add the one that its topics begin with.")
    name = re.sub(r"[^A-Za-z0-9._-]", "-", properties.take("name", default=prefix)).lstrip("._-")[:63] or "walferry"
    snapshot_mode = properties.take("snapshot.mode", default="initial").lower()
    if snapshot_mode not in ("initial", "when_needed", "no_data", "never"):
        properties.refuse("snapshot.mode", "Walferry reads each table once, and then streams")

    head = CommentedMap(name=name, postgres=_postgres(properties))
    head.yaml_set_start_comment("Try it with `walferry check`. docs/debezium.md has the steps of a takeover.")
    modes = _modes(properties)
    chain = transforms.chain(properties, version, has_tombstones=modes.get("tombstones.on.delete", True) is True)
    topic_routes = routes.of_transaction_topic(properties, prefix) + chain.routes
    topics = TopicCreation(properties, prefix, topic_routes)
    tables, names = table_settings(properties, topics, backfill=snapshot_mode not in ("no_data", "never"))
    tail = _events(properties)
    if chain.routes:
        suffixes = {"transaction_events": "transaction", "messages": "message"}
        own = [f"{prefix}.{suffix}" for setting, suffix in suffixes.items() if setting in tail]
        routes.check_topics(properties, topic_routes, prefix, names, own)
    tail["format"] = "debezium"
    encodings = converters.encodings(properties, guess="avro" if registry else "json-with-schema")
    if set(encodings.values()) != {"avro"}:
        tail["encoding"] = encodings["key"] if encodings["key"] == encodings["value"] else encodings
    if chain.flatten:
        tail["flatten"] = chain.flatten
    if topic_routes:
        tail["topic_routes"] = [route.model_dump() for route in topic_routes]
    if modes:
        tail["debezium"] = modes
    tail["kafka"] = _kafka(properties, prefix, brokers, worker)
    if topics.for_all:
        tail["kafka"]["topics"] = topics.for_all
    if "avro" in encodings.values():
        tail["schema_registry"] = converters.registry(properties, registry)
    elif registry:
        raise BadUsage("--registry is only for Avro, which this connector does not write.", "leave it out.")
    text = dump(head) + tables + dump(tail)

    properties.name_the_rest()
    unhonoured = sorted(set(properties.unhonoured), key=lambda each: (each.is_visible, each.name))
    return text.removesuffix("\n"), unhonoured


def _dsn(properties: Properties) -> WithReferences:
    options = []
    for theirs, ours in _LIBPQ.items():
        if value := properties.take(f"database.{theirs}", f"driver.{theirs}"):
            value = re.sub(r"\$\{[^{}:]*+:[^{}:]*+:[^{}]*+\}", f"${{DATABASE_{theirs.upper()}}}", value)
            quoted = "'" + re.sub(r"(['\\])", r"\\\1", value) + "'"
            options.append(f"{ours}={value if re.fullmatch(r'[A-Za-z0-9_./:-]+', value) else quoted}")
        elif theirs in ("hostname", "dbname"):
            raise BadUsage(f"The connector has no `database.{theirs}`.", "add it.")
    if properties.take("database.sslpassword", "driver.sslpassword"):
        options.append("sslpassword='${SSL_PASSWORD}'")
    return properties.with_our_references("database.hostname", " ".join(options))


def _postgres(properties: Properties) -> CommentedMap:
    postgres = CommentedMap(dsn=_dsn(properties))
    if password := properties.take("database.password"):
        variable = ENVIRONMENT.fullmatch(password)
        postgres["password"] = WithReferences(f"${{{variable[1]}}}" if variable else "${PGPASSWORD}")
    if properties.take("plugin.name", default="decoderbufs") != "pgoutput":
        properties.refuse("plugin.name", "only a pgoutput slot can be taken over. Move Debezium to one first")
    for theirs, ours, default in (
        ("slot.name", "slot", "debezium"),
        ("publication.name", "publication", "dbz_publication"),
    ):
        postgres[ours] = properties.with_our_references(theirs, properties.take(theirs, default=default))
    for name in ("slot.drop.on.stop", "slot.drop_on_stop"):
        properties.insist(name, "false", "stopping Debezium would drop the slot. Set it to false first")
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
    properties.insist(
        "topic.naming.strategy", "io.debezium.schema.SchemaTopicNamingStrategy", "name each table's `topic`"
    )
    properties.insist("skip.messages.without.change", "false", "Walferry sends each update")
    properties.insist("money.fraction.digits", "2", "Walferry follows the database's lc_monetary")
    properties.insist("truncate.handling.mode", "skip", "Walferry sends no keyed `t` event")
    properties.insist("snapshot.query.mode", "select_all", "see `where` in a table's entry")
    properties.insist("sanitize.field.names", "false", "see `field.name.adjustment.mode` under `debezium`")
    properties.insist("include.schema.comments", "false", "Walferry's schemas have no comments")
    for name, usual in _USUAL_BLOCKS.items():
        properties.insist(name, usual, "Walferry writes the usual `source` and `transaction` blocks")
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


def _kafka(properties: Properties, prefix: str, brokers: str | None, worker: dict[str, str]) -> dict[str, Any]:
    own = properties.take("producer.override.bootstrap.servers")
    history = properties.take("schema.history.internal.kafka.bootstrap.servers")
    brokers = brokers or own or worker.get("bootstrap.servers") or history or "${KAFKA_BOOTSTRAP_SERVERS}"
    return {
        "bootstrap_servers": properties.with_our_references("bootstrap.servers", brokers),
        "topic_prefix": properties.with_our_references("topic.prefix", prefix),
    }


def _inherit(properties: Properties, worker: dict[str, str]) -> None:
    converters.inherit(properties, worker)
    producer = {name.removeprefix("producer."): value for name, value in worker.items() if name.startswith("producer.")}
    properties.add({f"producer.override.{name}": value for name, value in producer.items()})
    if worker.get("topic.creation.enable", "").lower() == "false":
        properties.remark_on(r"topic\.creation\..*", "the worker ignores it, since `topic.creation.enable` is false")
