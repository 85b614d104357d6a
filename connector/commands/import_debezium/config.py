"""Writes the config, section by section."""

import re
from typing import Any, get_args

from pydantic import ValidationError
from ruamel.yaml.comments import CommentedMap

from connector.commands.import_debezium import converters, routes, tables, transforms
from connector.commands.import_debezium.chain import Chain, Entry
from connector.commands.import_debezium.properties import ENVIRONMENT, Properties, Unhonoured
from connector.commands.import_debezium.topic_creation import TopicCreation
from connector.commands.import_debezium.unwrap import Version
from connector.config.settings import HEARTBEAT_MS_MIN, DebeziumSettings, Settings
from connector.config.topic_names import applies, is_legal, routed
from connector.config.writing import WithReferences, add_comment, dump, flow_list
from connector.errors import BadSetting, BadUsage

_LIBPQ = {"hostname": "host", "port": "port", "dbname": "dbname", "user": "user"}
_LIBPQ |= {name: name for name in ("sslmode", "sslrootcert", "sslcert", "sslkey")}
_USUAL_BLOCKS = {
    "source.struct.version": "v2",
    "sourceinfo.struct.maker": "io.debezium.connector.postgresql.PostgresSourceInfoStructMaker",
    "transaction.metadata.factory": "io.debezium.pipeline.txmetadata.DefaultTransactionMetadataFactory",
}
_OPERATIONS = {"c": "insert", "u": "update", "d": "delete"}
_WITH_SCHEMAS = "avro", "json-with-schema"
_BOOLEANS = {"true": True, "false": False}


def imported(
    values: dict[str, str],
    brokers: str | None,
    registry: str | None,
    worker: dict[str, str],
    version: Version | None = None,
) -> tuple[str, list[Unhonoured]]:
    """`worker` has the properties of Connect's worker, as far as they are known."""
    properties = Properties(values)
    _inherit(properties, worker)
    properties.take("connector.class", "tasks.max")
    if not (version or properties.has("topic.prefix")):  # which Debezium needs from 2.0 on
        version = 1, 9
        if properties.has("transforms"):
            properties.assume("transforms", "Debezium is taken to be 1.9, since there is no `topic.prefix`")
    if not (prefix := properties.take("topic.prefix", "database.server.name")):
        raise BadUsage("The connector has no `topic.prefix`.", "add the one that its topics begin with.")
    name = re.sub(r"[^A-Za-z0-9._-]", "-", properties.take("name", default=prefix)).lstrip("._-")[:63] or "walferry"
    snapshot_mode = properties.take("snapshot.mode", default="initial").lower()
    if snapshot_mode not in ("initial", "exported", "when_needed", "no_data", "never"):
        properties.refuse("snapshot.mode", "Walferry reads each table once, and then streams")

    head = CommentedMap(name=name, postgres=_postgres(properties))
    head.yaml_set_start_comment("Try it with `walferry check`. docs/debezium.md has the steps of a takeover.")
    modes = _modes(properties)
    steps = transforms.steps(properties, version, has_tombstones=modes.get("tombstones.on.delete", True) is True)
    chain = Chain(properties, steps, prefix)
    if chain.drops_tombstones:
        modes["tombstones.on.delete"] = False
    chain.has_raw_values = converters.passes_bytes(properties)
    encodings = converters.encodings(properties, guess="avro" if registry else "json-with-schema")
    chain.has_key_schemas = encodings["key"] in _WITH_SCHEMAS
    if set(encodings.values()) == {"avro"}:
        properties.take("sanitize.field.names")  # Avro's names are adjusted in any case
    _check_schema_names(properties, chain, modes, encodings)
    topic_routes = routes.of_transaction_topic(properties, prefix) + chain.routes
    topics = TopicCreation(properties, prefix, topic_routes)
    listed = tables.table_settings(properties, topics, chain, prefix)
    skipped, sends_truncates = _skipped_operations(properties)
    is_pgoutput = "debezium_slot" not in head["postgres"]
    expects_messages = properties.has("message.prefix.include.list")
    tail = _events(properties, chain, is_pgoutput=is_pgoutput, sends_truncates=sends_truncates and is_pgoutput)
    if heartbeat := _heartbeat(properties, chain, prefix):
        tail["heartbeat"] = heartbeat
    suffixes = {"transaction_events": "transaction", "messages": "message"}
    own = [f"{prefix}.{suffix}" for setting, suffix in suffixes.items() if setting in tail]
    messages = f"{prefix}.message"
    if (
        messages in own
        and not expects_messages
        and routes.fault_of_own_topics(topic_routes, prefix, listed.names, [messages])
    ):
        properties.assume("transforms", "nothing is taken to call pg_logical_emit_message. No route renames its topic")
        topic_routes = [routes.sparing(route, messages) for route in topic_routes]
    if fault := routes.fault_of_own_topics(topic_routes, prefix, listed.names, own):
        properties.refuse("transforms", fault)
    tail["format"] = "debezium"
    if set(encodings.values()) != {"avro"}:
        tail["encoding"] = encodings["key"] if encodings["key"] == encodings["value"] else encodings
    if topic_routes:
        tail["topic_routes"] = [route.model_dump(exclude_unset=True) for route in topic_routes]
    if modes:
        tail["debezium"] = modes
    _check_loads(properties, chain, tail, uses_registry="avro" in encodings.values())
    _complete_entries(properties, listed.entries, tail, skipped, backfill=snapshot_mode not in ("no_data", "never"))
    if chain.has_raw_values:
        _check_all_are_outboxes(properties, listed.entries)
    tail["kafka"] = _kafka(properties, prefix, brokers, worker)
    if topics.for_all:
        tail["kafka"]["topics"] = topics.for_all
    if "avro" in encodings.values():
        tail["schema_registry"] = converters.registry(properties, registry)
    elif registry:
        raise BadUsage("--registry is only for Avro, which this connector does not write.", "leave it out.")
    text = dump(head) + tables.in_yaml(properties, listed) + dump(tail)

    properties.name_the_rest()
    unhonoured = sorted(set(properties.unhonoured), key=lambda each: (each.is_visible, each))
    return text.removesuffix("\n"), unhonoured


def _complete_entries(
    properties: Properties, entries: dict[str, Entry], tail: CommentedMap, skipped: list[str], *, backfill: bool
) -> None:
    """Adds what holds for all tables, and moves a `flatten` that all have to the top level."""
    if not entries:
        properties.refuse("transforms", "its steps leave no table")
    outboxes = [table for table, entry in entries.items() if "outbox" in entry]
    if len(outboxes) > 1 or any("*" in table or table.startswith("/") for table in outboxes):
        properties.assume(
            "transforms", "EventRouter takes several tables. Remove any that is no outbox, such as a heartbeat table"
        )
    first = next(iter(entries.values()), {}).get("flatten")
    if first and all(entry.get("flatten") == first for entry in entries.values()):
        tail["flatten"] = {
            name: flow_list(value) if isinstance(value, list) else value for name, value in first.items()
        }
    for entry in entries.values():
        if "flatten" in tail:
            del entry["flatten"]
        if "outbox" in entry:
            entry["outbox"] = entry["outbox"] or True
            if "insert" in skipped:
                properties.refuse("skipped.operations", "without its inserts, an outbox has no events")
        elif skipped:
            entry["skipped_operations"] = skipped
        if backfill == ("outbox" in entry):  # which is not the default
            entry["backfill"] = backfill


def _check_all_are_outboxes(properties: Properties, entries: dict[str, Entry]) -> None:
    if all("outbox" in entry for entry in entries.values()):
        properties.assume("value.converter", "the outbox's payload is taken to be a bytea")
    else:
        properties.refuse("value.converter", "Walferry passes bytes on only for an outbox")


def _check_schema_names(properties: Properties, chain: Chain, modes: dict[str, Any], encodings: dict[str, str]) -> None:
    for step in chain.steps:
        if step.kind is not transforms.Kind.LOGICAL_ROUTE or set(encodings.values()).isdisjoint(_WITH_SCHEMAS):
            continue
        is_plain = all(re.fullmatch(r"[A-Za-z][A-Za-z0-9.]*", route.topic) for route in step.routes)
        if step.options["names"] != modes.get("schema.name.adjustment.mode", "none") and not is_plain:
            step.refuse(properties, "its `schema.name.adjustment.mode` is not the connector's")
        if any(each.kind is transforms.Kind.UNWRAP and each.gate for each in chain.steps[: chain.steps.index(step)]):
            step.refuse(properties, "it would rename the schemas of some tables' values, and not of others")


def _check_loads(properties: Properties, chain: Chain, tail: CommentedMap, *, uses_registry: bool) -> None:
    """Steps that are honoured one by one may still make settings that do not go together."""
    trial = {"name": "x", "postgres": {"dsn": "x"}, "kafka": {"bootstrap_servers": "x"}, **tail}
    trial["tables"] = [{"table": f"t{at}", **entry} for at, entry in enumerate(chain.entries or [{}])]
    if uses_registry:
        trial["schema_registry"] = {"url": "http://x"}
    try:
        Settings.model_validate(trial)
    except BadSetting as error:
        properties.refuse(
            "transforms" if chain.steps else "the config", f"`{error.path[-1]}` {error.problem.rstrip('.')}"
        )
    except ValidationError as error:
        place = next(part for part in reversed(error.errors()[0]["loc"]) if isinstance(part, str))
        properties.refuse("transforms", f"its steps give `{place}` a value that Walferry does not take")


def _skipped_operations(properties: Properties) -> tuple[list[str], bool]:
    """Also returns whether a TRUNCATE gives an event."""
    codes = {each.lower() for each in properties.take_list("skipped.operations") or ["t"]}
    if codes - {*_OPERATIONS, "t", "none"}:
        properties.refuse("skipped.operations", "it takes only c, u, d, t and none")
    return [name for code, name in _OPERATIONS.items() if code in codes], "t" not in codes


def _heartbeat(properties: Properties, chain: Chain, prefix: str) -> dict[str, Any] | None:
    interval = properties.peek("heartbeat.interval.ms").strip()
    if not re.fullmatch("[1-9][0-9]{0,8}", interval):
        return None
    properties.take("heartbeat.interval.ms")
    start = properties.take("topic.heartbeat.prefix", "heartbeat.topics.prefix", default="__debezium-heartbeat")
    template = properties.take("topic.heartbeat.name") or f"{start}.{{prefix}}"
    own = template.replace("{prefix}", prefix)
    if any(step.kind is transforms.Kind.FILTER and transforms.passes(step.gate, own) for step in chain.steps):
        return None
    topic = routed(own, chain.routes)
    is_reshaped = any(route.shared and applies(route, own) for route in chain.routes)
    if is_reshaped or not is_legal(topic if topic != own else template.replace("{prefix}", "x")):
        properties.refuse(
            "heartbeat.interval.ms", "a route would make the heartbeats share a topic, or their topic has no plain name"
        )
        return None
    return {"interval_ms": max(int(interval), HEARTBEAT_MS_MIN), "topic": template if topic == own else topic}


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
    for name in ("slot.drop.on.stop", "slot.drop_on_stop"):
        properties.insist(name, "false", "stopping Debezium would drop the slot. Set it to false first")
    # `walferry check` examines the publication itself, so these two do not matter.
    properties.take("publication.autocreate.mode", "publish.via.partition.root")
    if properties.take("plugin.name", default="decoderbufs").strip().lower() != "pgoutput":
        return _with_own_slot(properties, postgres)
    for theirs, ours, default in (
        ("slot.name", "slot", "debezium"),
        ("publication.name", "publication", "dbz_publication"),
    ):
        postgres[ours] = properties.with_our_references(theirs, properties.take(theirs, default=default))
    postgres["manage_publication"] = False
    add_comment(postgres, "manage_publication", "it stays as Debezium needs it, for the way back")
    return postgres


def _with_own_slot(properties: Properties, postgres: CommentedMap) -> CommentedMap:
    properties.take("publication.name")
    properties.assume(
        "plugin.name", "Walferry cannot read its slot, so the takeover begins with `walferry create-slot`"
    )
    theirs = properties.with_our_references("slot.name", properties.take("slot.name", default="debezium"))
    postgres["slot"] = WithReferences(f"{theirs if '${' in theirs else theirs[:54]}_walferry")
    postgres["debezium_slot"] = theirs
    return postgres


def _events(properties: Properties, chain: Chain, *, is_pgoutput: bool, sends_truncates: bool) -> CommentedMap:
    sends_truncates |= properties.take("truncate.handling.mode").strip().lower() == "include"
    events = CommentedMap(on_truncate="event" if sends_truncates else "ignore")
    add_comment(events, "on_truncate", "as Debezium does; `delete` keeps the topic equal to the table")
    if properties.take("provide.transaction.metadata").lower() == "true":
        events["transaction_events"] = True
    prefixes = properties.take_list("message.prefix.include.list")
    unwanted = properties.take_list("message.prefix.exclude.list")
    if unwanted not in ([], [".*"]) or not all(re.fullmatch(r"[\w-]+|\.\*", prefix) for prefix in prefixes):
        properties.refuse("message.prefix lists", "list the exact prefixes under `messages`")
    elif is_pgoutput and not unwanted:
        listed = flow_list(prefix.replace(".*", "*") for prefix in prefixes or ["*"])
        if (outbox := chain.of_messages()) is not None:
            events["outbox_messages"] = {"prefixes": listed, **outbox}
        else:
            events["messages"] = listed
            add_comment(events, "messages", "remove it if nothing calls pg_logical_emit_message")
    properties.insist("topic.delimiter", ".", "name each table's `topic` instead")
    properties.insist(
        "topic.naming.strategy", "io.debezium.schema.SchemaTopicNamingStrategy", "name each table's `topic`"
    )
    properties.insist("skip.messages.without.change", "false", "Walferry sends each update")
    properties.insist("money.fraction.digits", "2", "Walferry follows the database's lc_monetary")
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
