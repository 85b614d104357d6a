import json

import pytest

from connector.commands.import_debezium.config import imported
from connector.commands.import_debezium.file import read_properties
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
AS_PROPERTIES = "".join(f"{name} = {value}\r\n" for name, value in CONNECTOR.items()).replace("\\", "\\\\")


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "from the environment")

    def settings_and_findings(**changes):
        text, findings = imported(CONNECTOR | changes, "kafka:9092", None)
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
        ("transforms", "unwrap", True),
        ("value.converter", "io.confluent.connect.protobuf.ProtobufConverter", True),
        ("time.precision.mode", "structured", True),
        ("column.mask.with.12.chars", "public.orders.name", True),
        ("message.key.columns", r".*:id", True),
        ("slot.drop.on.stop", "true", True),
        ("skipped.operations", "none", True),
        ("a.property.of.next.year", "hunter2", True),
        ("heartbeat.interval.ms", "1000", False),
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
        {"schema.exclude.list": "^audit$|^sales$"},
        {"schema.include.list": "(public"},
        {"transforms.a.type": "org.apache.kafka.connect.transforms.MaskField$Value", "transforms": "a"},
        {"transforms.b.type": "com.example.Scrub", "transforms": "a, b"},
    ],
    ids=str,
)
def test_a_config_that_could_publish_what_debezium_hides_does_not_load(load, changes):
    text, findings = imported(CONNECTOR | changes, "kafka:9092", None)
    name = next(iter(changes))
    assert (name, True) in [(each.name, each.is_visible) for each in findings]
    assert f"#   {name}\n" in text
    with pytest.raises(Fatal, match="tables: is required"):
        load(**changes)


def test_a_transform_that_hides_nothing_is_named_and_the_config_loads(load):
    transform = {"transforms": "a", "transforms.a.type": "io.debezium.transforms.ExtractNewRecordState"}
    assert load(**transform)[1] == dict.fromkeys(transform, True)


def test_a_long_list_of_tables_keeps_each_entry_in_its_order(load):
    names = [f"public.t{n}" for n in range(1001)]
    settings, _ = load(**{"table.include.list": ",".join(names)})
    assert [entry.table for entry in settings.tables] == names


def test_only_a_whole_reference_becomes_one_of_ours():
    text, _ = imported(CONNECTOR | {"slot.name": "${env:SLOT}_${a", "publication.name": "\0{HOME}"}, "kafka:9092", None)
    assert "  slot: ${SLOT}_$${a\n" in text
    assert "${HOME}" not in text
