import json

import pytest

from connector.commands.import_debezium.config import imported
from connector.commands.import_debezium.converters import JSON, STRING, worker_with
from connector.commands.import_debezium.file import read_properties, read_worker
from connector.commands.import_debezium.unwrap import version_of
from connector.config import ConfigFile
from connector.config.patterns import pattern
from connector.errors import BadUsage, Fatal
from connector.model.names import TableName

AVRO = "io.confluent.connect.avro.AvroConverter"
CONNECTOR = {
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "database.hostname": "db",
    "database.port": "5433",
    "database.user": "cdc",
    "database.dbname": "my shop",
    "database.password": "hunter2",
    "plugin.name": "pgoutput",
    "topic.prefix": "shop",
    "slot.name": "s",
    "table.include.list": r"public.orders,sales\..*,audit\.log_\d+",
    "message.key.columns": "public.orders:tenant,id",
    "column.exclude.list": "public.orders.card",
    "decimal.handling.mode": "string",
    "tombstones.on.delete": "false",
    **{f"{side}.converter": AVRO for side in ("key", "value")},
    **{f"{side}.converter.schema.registry.url": "http://registry:8081" for side in ("key", "value")},
}
BARE = {name: value for name, value in CONNECTOR.items() if "converter" not in name}
AS_PROPERTIES = "".join(f"{name} = {value}\r\n" for name, value in CONNECTOR.items()).replace("\\", "\\\\")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "from the environment")

    def settings_and_findings(worker=(), connector=CONNECTOR, **changes):
        text, findings = imported(connector | changes, "kafka:9092", None, dict(worker))
        assert "hunter2" not in text + str(findings)
        (tmp_path / "w.yaml").write_text(text)
        return ConfigFile(tmp_path / "w.yaml").settings(), {each.name: each.is_visible for each in findings}

    return settings_and_findings


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CONNECTOR).encode(),
        json.dumps({"config": CONNECTOR | {"database.port": 5433, "tombstones.on.delete": False}}).encode("utf-16"),
        f"# a comment\r\n{AS_PROPERTIES}".replace(",sales", ",\\\r\n   sales").encode("utf-8-sig"),
        f"# a comment\r\n{AS_PROPERTIES}".encode("utf-16"),
        f"# für Köln\n{AS_PROPERTIES}".encode("latin-1"),
        f"// a comment\r\n{json.dumps(CONNECTOR)}".encode("utf-8-sig"),
        f"# a comment\n\n{json.dumps(CONNECTOR)}".encode(),
        f"/* a comment */ {json.dumps(CONNECTOR)} // another".encode(),
        json.dumps(CONNECTOR, indent=2).replace("\n}", ",\n}").encode(),
    ],
    ids=["bare", "wrapped", "properties", "utf-16", "latin-1 comment", "// first", "# first", "/* first", "last comma"],
)
def test_each_form_of_the_file_gives_the_same_properties(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert read_properties(tmp_path / "file") == CONNECTOR


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "connector.class"),
        ('// a comment\n{"a":\n1,,}', ":3: this is not valid JSON"),
        ("[]", "one connector"),
        ('{"a": "\\d"}', "each backslash"),
        ('{\n# a comment\n"a": 1}', ":2: JSON has no comment"),
        (f"```json\n{json.dumps(CONNECTOR)}\n```", ":1: this looks like JSON"),
        (json.dumps(CONNECTOR | {"column.exclude.list": {"a": "b"}}), "nested values"),
        (AS_PROPERTIES + 'table.exclude.list="public.secrets"', "has quotes"),
        (AS_PROPERTIES + "table.exclude.list=public.größe", "`table.exclude.list` is not UTF-8"),
        (AS_PROPERTIES + "database.sslkey=C:\\users", "four hexadecimal digits"),
    ],
    ids=range(10),
)
def test_another_file_is_refused(content, said, tmp_path):
    (tmp_path / "file").write_text(content, encoding="latin-1")
    with pytest.raises(BadUsage, match=said):
        read_properties(tmp_path / "file")


def test_the_config_loads_and_says_the_same(load):
    settings, findings = load()
    assert findings == {}
    assert settings.postgres.dsn.get_secret_value() == "host=db port=5433 dbname='my shop' user=cdc"
    assert settings.postgres.password.get_secret_value() == "from the environment"
    assert (settings.slot, settings.publication, settings.topic_prefix) == ("s", "dbz_publication", "shop")
    assert (settings.format, settings.debezium.decimal, settings.debezium.tombstones) == ("debezium", "string", False)
    assert settings.schema_registry.url == "http://registry:8081"
    orders, *patterns = settings.tables
    assert (orders.table, orders.key, orders.exclude) == ("public.orders", ["tenant", "id"], ["card"])
    names = [TableName("sales", "x"), TableName("audit", "LOG_12"), TableName("audit", "log_12_old")]
    assert [any(each.pattern.matches(name) for each in patterns) for name in names] == [True, True, False]


def test_case_counts_as_little_as_it_does_for_debezium(load):
    settings, _ = load(**{"column.exclude.list": "public.Orders.card", "table.exclude.list": "sales.Secrets"})
    assert (settings.tables[0].table, settings.tables[0].exclude) == ("public.orders", ["card"])
    assert pattern(settings.exclude_tables[0]).matches(TableName("sales", "secrets"))
    settings, _ = load(**{"table.include.list": "", "schema.include.list": "Sales"})
    assert settings.tables[0].pattern.matches(TableName("sales", "a"))


def test_a_list_of_schemas_narrows_the_list_of_tables(load):
    settings, _ = load(**{"schema.include.list": "public,sales", "table.exclude.list": ".*_tmp"})
    names = [TableName("audit", "log_1"), TableName("sales", "a_tmp"), TableName("sales", "a")]
    left_out = [any(pattern(each).matches(name) for each in settings.exclude_tables) for name in names]
    assert left_out == [True, True, False]


@pytest.mark.parametrize(
    ("name", "value", "consumers_notice"),
    [
        ("value.converter", "io.confluent.connect.protobuf.ProtobufConverter", True),
        ("time.precision.mode", "structured", True),
        ("column.mask.with.12.chars", "public.orders.name", True),
        ("message.key.columns", r".*:id", True),
        ("slot.drop.on.stop", "true", True),
        ("skipped.operations", "x", True),
        ("slot.stream.params", "origin=none", True),
        ("header.converter", "org.apache.kafka.connect.json.JsonConverter", True),
        ("value.converter.value.subject.name.strategy", "io.confluent.RecordNameStrategy", True),
        ("producer.override.partitioner.class", "com.example.Own", True),
        ("post.processors", "reselect", True),
        ("datatype.propagate.source.type", ".*", True),
        ("include.schema.comments", "true", True),
        ("snapshot.include.collection.list", "public.orders", True),
        ("database.server.id", "hunter2", False),
        ("transforms.unlisted.type", "com.example.Scrub", False),
        ("value.converter.apicurio.registry.as-confluent", "true", False),
        ("heartbeat.action.query", "SELECT 1", False),
        ("max.batch.size", "1", False),
        ("producer.override.sasl.jaas.config", "password=hunter2", False),
    ],
)
def test_what_cannot_be_honoured_is_named(load, name, value, consumers_notice):
    assert load(**{name: value})[1] == {name: consumers_notice}


@pytest.mark.parametrize(
    ("key", "value", "options", "encoding"),
    [
        ("json.JsonConverter", "json.JsonConverter", {}, ("json-with-schema", "json-with-schema")),
        ("storage.StringConverter", "json.JsonConverter", {"schemas.enable": "false"}, ("string", "json")),
    ],
)
def test_converters_become_the_encoding(load, key, value, options, encoding):
    converters = {"key.converter": key, "value.converter": value}
    properties = {name: "" for name in CONNECTOR if "converter" in name}
    properties |= {name: f"org.apache.kafka.connect.{converter}" for name, converter in converters.items()}
    properties |= {f"value.converter.{name}": text for name, text in (options | {"decimal.format": "NUMERIC"}).items()}
    settings, findings = load(**properties)
    assert (findings, settings.schema_registry, (settings.encoding.key, settings.encoding.value)) == (
        {},
        None,
        encoding,
    )
    assert (settings.debezium.key_decimals, settings.debezium.value_decimals) == ("base64", "numeric")


def test_an_imported_config_gains_no_descendants(load):
    assert load()[0].include_descendants is False


def test_a_look_ahead_in_a_list_of_schemas_is_carried_over(load):
    settings, findings = load(**{"table.include.list": "", "schema.include.list": "^(?!audit).*$"})
    captured = [settings.tables[-1].pattern.matches(TableName(schema, "t")) for schema in ("audit", "sales")]
    assert (captured, findings) == ([False, True], {})


@pytest.mark.parametrize(
    "name", ["column.mask.with.12.chars", "column.truncate.to.4.chars", "column.mask.hash.v2.SHA-256.with.salt.hunter2"]
)
def test_a_column_that_debezium_masks_is_excluded(load, name):
    settings, findings = load(**{name: r"public.orders.name,sales\.Items\.note"})
    assert list(findings.values()) == [True]
    for table, excluded in (("public.orders", ["card", "name"]), ("sales.items", ["note"])):
        entry = next(each for each in settings.tables if each.pattern.matches(pattern(table).name))
        assert entry.exclude == excluded


@pytest.mark.parametrize(
    "changes",
    [
        {"column.exclude.list": r".*\.ssn"},
        {"column.exclude.list": "${file:/lists:hidden}"},
        {"column.include.list": "public.orders.id"},
        {"column.mask.with.3.chars": r"public\.orders\.(name|card)"},
        {"column.exclude.lists": "public.orders.name"},
        {"table.exclude.list": ".*(?<!_public)"},
        {"table.exclude.list": "${file:/lists:hidden}"},
        {"table.exclude.list": r"audit\.log_\d{1,3}"},
        {"table.exclude.list": r"sales\.[a-z&&a-f]+"},
        {"table.include.list": r"((?!secret).)*"},
        {"table.include.list": "${env:TABLE}"},  # it may name the table that has a hidden column
        {"schema.exclude.list": "^audit$|^sales$"},
        {"schema.include.list": "(public"},
        {"transforms.a.type": "org.apache.kafka.connect.transforms.MaskField$Value", "transforms": "a"},
        {"transforms.b.type": "com.example.Scrub", "transforms": "a, b"},
    ],
    ids=str,
)
def test_a_config_that_could_publish_what_debezium_hides_does_not_load(load, changes):
    text, findings = imported(CONNECTOR | changes, "kafka:9092", None, {})
    name = next(iter(changes))
    assert (name, True) in [(each.name, each.is_visible) for each in findings]
    assert f"#   {name}\n" in text
    with pytest.raises(Fatal, match="tables: is required"):
        load(**changes)


def test_a_transform_that_hides_nothing_is_named_and_the_config_loads(load):
    transform = {"transforms": "a", "transforms.a.type": "org.apache.kafka.connect.transforms.TimestampRouter"}
    assert load(**transform)[1] == {"transforms.a.type": True}


def unwrap(**options):
    options = {"type": "io.debezium.transforms.ExtractNewRecordState"} | options
    return {"transforms": "u"} | {f"transforms.u.{name.replace('_', '.')}": value for name, value in options.items()}


@pytest.mark.parametrize(
    ("options", "version", "deletes", "assumed"),
    [
        ({}, None, "null-value", "3.2 or newer"),
        ({}, "3.2.0.Final", "null-value", None),
        ({}, "3.1", "drop", None),
        ({"drop_tombstones": "false"}, None, "tombstone", "3.1 or older"),
        ({"drop_tombstones": "false"}, "3.7", "null-value", None),
        ({"delete_handling_mode": "none"}, "2.7", "null-value", None),
        ({"delete_handling_mode": "none", "drop_tombstones": "false"}, "2.7", "null-value-with-tombstone", None),
        ({"delete_handling_mode": "rewrite"}, "1.9", "rewrite", None),
        ({"delete_handling_mode": "Rewrite", "drop_tombstones": "false"}, "1.9", "rewrite-with-tombstone", None),
        ({"delete_tombstone_handling_mode": "delete-to-tombstone"}, None, "tombstone", None),
        ({"delete_tombstone_handling_mode": "rewrite", "drop_tombstones": "false"}, "2.5", "rewrite", None),
        ({"delete_tombstone_handling_mode": "rewrite"}, "2.4", "drop", None),
    ],
)
def test_flat_rows_show_deletes_as_that_version_of_debezium_does(options, version, deletes, assumed):
    connector = CONNECTOR | {"tombstones.on.delete": "true"} | unwrap(**options)
    text, findings = imported(connector, "kafka:9092", None, {}, version_of(version))
    assert f"flatten:\n  deletes: {deletes}\n" in text
    assert not any(each.is_visible for each in findings)
    assert [assumed in each.reason for each in findings if each.is_assumption] == [True] * bool(assumed)


def router(regex, replacement, tables="public.orders,sales.orders", **more):
    options = {"type": "org.apache.kafka.connect.transforms.RegexRouter", "regex": regex, "replacement": replacement}
    chain = {f"transforms.r.{name}": value for name, value in (options | more).items()}
    return {"transforms": "r", "table.include.list": tables} | chain


@pytest.mark.parametrize(
    ("regex", "replacement", "topic"),
    [
        (r"(.*\..*\..*)", "a.$1", "a.{1}"),
        ("(.*)", "$10", "{1}0"),
        ("(?<n>.*)", r"${n}\.b", "{n}.b"),
        ("shop.public.orders", "o", "o"),
    ],
)
def test_a_regex_router_becomes_a_route(load, regex, replacement, topic):
    settings, findings = load(**router(regex, replacement), **{"topic.transaction": "tx"})
    assert not any(findings.values())
    routes = [(route.regex, route.topic) for route in settings.topic_routes]
    assert routes == [(r"shop\.transaction", "shop.tx"), (regex, topic)]


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        (router(r".*\.sales\..*", "shop.message"), "transforms"),
        (router("(.*)", "cdc.$1") | {"message.prefix.include.list": "a"}, "transforms"),
        (router("(.*)", "cdc.$1") | {"provide.transaction.metadata": "true"}, "transforms"),
        (router("(?!a)(.*)", "$1"), "transforms.r.regex"),
        (router("([a-z&&b].*)", "$1"), "transforms.r.regex"),
        (router("(.*)", "$2"), "transforms.r.replacement"),
        (router("(.*)", "{1}"), "transforms.r.replacement"),
        (router("(.*)", "x$1", predicate="p"), "transforms.r.type"),
    ],
)
def test_what_a_route_cannot_honour_is_named(load, changes, refused):
    assert load(**changes)[1][refused]


def test_added_fields_and_headers_keep_their_names(load):
    added = {"add_fields": "op, source.ts_ms,table:name", "add_headers": "db,lsn:at", "add_headers_prefix": ""}
    settings, findings = load(**unwrap(**added, drop_tombstones="false"))
    assert not any(findings.values())
    assert settings.tables[0].flatten.model_dump() == {
        "deletes": "drop",  # the connector makes no tombstones that could be kept
        "fields": ["op", "source.ts_ms", "table:__name"],
        "headers": ["db:db", "lsn:at"],
        "cast": {},
        "rename": {},
    }


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"predicate": "p"}, "type"),
        ({"route_by_field": "kind"}, "route.by.field"),
        ({"add_fields": "op,nothing"}, "add.fields"),
        ({"add_fields": "op:a-b"}, "add.fields"),
        ({"add_headers": "op,db:op"}, "add.headers"),
        ({"delete_tombstone_handling_mode": "other"}, "delete.tombstone.handling.mode"),
    ],
)
def test_what_flat_rows_cannot_honour_is_named(load, options, refused):
    assert load(**unwrap(**options))[1][f"transforms.u.{refused}"]


def test_a_long_list_of_tables_keeps_each_entry_in_its_order(load):
    names = [f"public.t{n}" for n in range(1001)]
    settings, _ = load(**{"table.include.list": ",".join(names)})
    assert [entry.table for entry in settings.tables] == names


def test_only_a_whole_reference_becomes_one_of_ours():
    text, _ = imported(
        CONNECTOR | {"slot.name": "${env:SLOT}_${a", "publication.name": "\0{HOME}"}, "kafka:9092", None, {}
    )
    assert "  slot: ${SLOT}_$${a\n" in text
    assert "${HOME}" not in text


def encodings(settings):
    return settings.encoding.key, settings.encoding.value


def test_a_converter_that_is_not_known_is_no_yes(load):
    settings, findings = load(connector=BARE)
    assert findings == {"key.converter": True, "value.converter": True}
    assert encodings(settings) == ("json-with-schema", "json-with-schema")


@pytest.mark.parametrize(
    ("flag", "expected"), [("json", ("json", "json")), ("string, json-with-schema", ("string", "json-with-schema"))]
)
def test_the_flag_names_the_workers_converters(load, flag, expected):
    settings, findings = load(worker_with(flag), BARE)
    assert (encodings(settings), findings) == (expected, {})


@pytest.mark.parametrize("flag", ["protobuf", "json,json,json", "json,"])
def test_another_flag_is_refused(flag):
    with pytest.raises(BadUsage, match="write one of avro, json"):
        worker_with(flag)


def test_each_side_has_either_the_connectors_converter_and_options_or_the_workers(load):
    worker = worker_with("json") | {"value.converter.decimal.format": "NUMERIC"}
    own = {"key.converter.schemas.enable": "true", "value.converter": "JsonConverter"}
    settings, findings = load(worker, BARE, **own)
    assert (encodings(settings), settings.debezium.value_decimals) == (("json", "json-with-schema"), "base64")
    assert findings == {"key.converter.schemas.enable": False}


def test_the_workers_partitioner_and_header_converter_count(load):
    worker = {"producer.partitioner.class": "com.example.Own", "header.converter": JSON, "group.id": "connect"}
    assert load(worker)[1] == {"producer.override.partitioner.class": True, "header.converter": True}


SERVER = "debezium.source.connector.class=PostgresConnector\n"
STRIMZI = """\
apiVersion: kafka.strimzi.io/v1
kind: KafkaConnect
metadata: {name: connect}
spec:
  bootstrapServers: brokers:9092
  config:
    value.converter.schemas.enable: false
---
apiVersion: kafka.strimzi.io/v1
kind: KafkaConnector
metadata:
  name: shop
spec:
  class: io.debezium.connector.postgresql.PostgresConnector
  tasksMax: 1
  config:
    database.hostname: ${strimzienv:DB_HOST}
    database.port: 5433
    database.dbname: shop
    database.password: ${secrets:cdc/login:password}
    plugin.name: pgoutput
    topic.prefix: shop
    tombstones.on.delete: false
"""


def test_strimzis_resources_give_the_connector_and_its_worker(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_text(STRIMZI)
    text, findings = imported(read_properties(file), None, None, read_worker(file))
    file.write_text(text)
    monkeypatch.setenv("DB_HOST", "db")
    monkeypatch.setenv("PGPASSWORD", "secret")
    settings = ConfigFile(file).settings()
    assert (findings, settings.name, settings.debezium.tombstones) == ([], "shop", False)
    assert settings.postgres.dsn.get_secret_value() == "host='db' port=5433 dbname=shop"
    assert (encodings(settings), settings.kafka.bootstrap_servers) == (("json-with-schema", "json"), ["brokers:9092"])


def test_a_resource_as_json_gives_the_same(tmp_path):
    spec = {"class": CONNECTOR["connector.class"], "config": CONNECTOR | {"connector.class": None}}
    (file := tmp_path / "file").write_text(json.dumps({"kind": "KafkaConnector", "spec": spec}))
    assert read_properties(file) == CONNECTOR


@pytest.mark.parametrize(
    ("content", "read", "said"),
    [
        (f"{STRIMZI}---\n{STRIMZI}", read_properties, "has 2 KafkaConnector resources"),
        (f"{STRIMZI}    topic.prefix: other\n", read_properties, ":24: spec.config.topic.prefix is set twice"),
        (STRIMZI.partition("---")[2], read_worker, "has no `key.converter`"),
        (f"{SERVER}debezium.sink.type=redis", read_properties, "not `kafka`"),
        (f"{SERVER}%prod.debezium.source.table.exclude.list=a.b", read_properties, "Quarkus's profiles"),
        (f'{SERVER}DEBEZIUM_SOURCE_TABLE_EXCLUDE_LIST="a.b"', read_properties, "has quotes"),
    ],
    ids=range(6),
)
def test_a_file_with_no_one_connector_or_worker_is_refused(content, read, said, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(BadUsage, match=said):
        read(tmp_path / "file")


def test_debezium_servers_properties_are_read_as_connects(load, tmp_path):
    lines = [f"debezium.source.{name}={value}".replace("\\", "\\\\") for name, value in BARE.items()]
    lines += ["DEBEZIUM_SOURCE_SLOT_NAME=other", "debezium.sink.type=kafka", "quarkus.log.level=INFO"]
    lines += ["debezium.format.key=simplestring", "debezium.format.schemas.enable=false"]
    lines += ["debezium.sink.kafka.producer.key.serializer=org.apache.kafka.common.serialization.StringSerializer"]
    (tmp_path / "file").write_text("\n".join(reversed(lines)))
    properties = read_properties(tmp_path / "file")
    settings, findings = load(connector=properties)
    assert (properties["key.converter"], encodings(settings), settings.slot) == (STRING, ("string", "json"), "other")
    assert findings == {"header.converter": True}


def test_a_reference_in_the_list_of_tables_stays_one(load, monkeypatch):
    lists = {"table.include.list": r"${env:SCHEMA}\.orders,${ONE},a.b", "message.key.columns": ""}
    lists["column.exclude.list"] = ""
    monkeypatch.setenv("SCHEMA", "sales")
    monkeypatch.setenv("ONE", "public.t")
    settings, findings = load(**lists)
    assert [each.table for each in settings.tables] == ["a.b", "sales.orders", "public.t"]
    assert findings == {"table.include.list": False}
    monkeypatch.setenv("ONE", "public.t,public.u")
    with pytest.raises(Fatal, match="is not a table name"):
        load(**lists)


def creation(**groups):
    return {f"topic.creation.{group}.{name}": text for group in groups for name, text in groups[group].items()}


def test_the_default_group_becomes_the_settings_of_all_topics(load):
    settings, findings = load(**creation(default={"partitions": "6", "replication.factor": "-1", "retention.ms": "9"}))
    topics = settings.kafka.topics
    assert (topics.partitions, topics.replication_factor, findings) == (6, None, {})
    assert topics.config == {"retention.ms": "9", "cleanup.policy": "delete"}


def test_a_topic_is_in_the_first_group_that_matches_it_with_its_case(load):
    properties = creation(
        default={"partitions": "2", "compression.type": "lz4"},
        big={"include": r"shop\.public\.o.*, shop.public.items", "exclude": ".*old", "partitions": "12"},
        rest={"include": r".*\.[a-z]+", "cleanup.policy": "compact"},
    )
    properties["table.include.list"] = "public.orders,public.items,public.old,public.Orders2,public.Items"
    settings, findings = load(**properties, **{"topic.creation.groups": "big,rest"})
    assert (findings, settings.kafka.topics.partitions, settings.kafka.topics.config) == ({}, 2, {})
    assert [(each.partitions, each.topic_config) for each in settings.tables] == [
        (12, {}),
        (12, {}),
        (None, {"cleanup.policy": "compact"}),
        (None, {"compression.type": "lz4"}),
        (None, {"compression.type": "lz4"}),
    ]


def test_groups_cannot_be_given_to_a_pattern_of_tables(load):
    properties = creation(big={"include": ".*", "partitions": "12"}) | {"topic.creation.groups": "big"}
    assert load(**properties)[1] == {"topic.creation.groups": True}
