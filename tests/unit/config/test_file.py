import subprocess
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

from connector.config import ConfigFile
from connector.config.patterns import pattern
from connector.errors import Fatal
from connector.model.names import TableName
from tests.support.published_schemas import published

GOOD = """\
name: my-shop
postgres:
  dsn: postgresql://cdc@127.0.0.1:1/shop
  password: 007
tables:
  - public.orders
  - table: sales.items
    key: [id, line]
kafka:
  bootstrap_servers: 127.0.0.1:1
  max_transaction_records: 500
schema_registry:
  url: http://127.0.0.1:1
"""


@pytest.fixture
def load(tmp_path):
    def settings(content):
        (tmp_path / "w.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return ConfigFile(tmp_path / "w.yaml").settings()

    return settings


def test_defaults_follow_the_name(load):
    settings = load(GOOD)
    assert (settings.slot, settings.publication, settings.topic_prefix) == ("my_shop", "my_shop", "my-shop")
    assert settings.postgres.password.get_secret_value() == "007"
    assert "007" not in repr(settings)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + GOOD,
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("\n", "\r\n").encode("utf-16"),
        ("\ufeff# a comment\n" + GOOD).encode("utf-16-be"),
        GOOD.rstrip(),
        f"---\n{GOOD}---\n",
        GOOD.replace("500", '"500"'),
        GOOD.replace("servers: 127.0.0.1:1", "servers: [127.0.0.1:1]"),
        GOOD.replace("[id, line]", "id, line"),
        GOOD.replace("kafka:\n", "kafka:\n  client:\n  topics: ~\n"),
        GOOD.replace("    key: [id, line]", "    <<: {key: [id, line]}"),
        GOOD.replace("    key: [id, line]", "    <<: [{key: [id, line], table: other}, {key: [id]}]"),
    ],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == load(GOOD)


def test_a_table_is_flat_as_the_top_level_unless_it_says_otherwise(load):
    for own, deletes in (("false", None), ("true", "tombstone"), ("{deletes: drop}", "drop"), ("~", "rewrite")):
        settings = load(GOOD.replace("key: [id, line]", f"flatten: {own}") + "flatten: {deletes: rewrite}\n")
        assert [entry.flatten and entry.flatten.deletes for entry in settings.tables] == ["rewrite", deletes]


@pytest.mark.parametrize(
    ("flatten", "said"),
    [
        ("rows", "flatten: this is not allowed"),
        ("{delete: drop}", "did you mean `deletes`"),
        ("{deletes: null-value}", "is for `format: debezium`"),
        ("{fields: [op, source.ts_ms]}", r"fields\[1\]: 'source.ts_ms' is not a part of an event"),
        ("{fields: [op, 'db:__op']}", "the name __op is taken"),
        ("{fields: ['op:__deleted']}", "the name __deleted is taken"),
        ("{headers: ['op:walferry.event']}", "the name walferry.event is taken"),
        ("{fields: ['op:a b']}", "cannot be a field's name"),
    ],
)
def test_a_mistake_under_flatten_is_explained(load, flatten, said):
    with pytest.raises(Fatal, match=said):
        load(f"{GOOD}flatten: {flatten}\n")


def test_brokers_as_a_list_or_with_commas(load):
    for written in ("a:1, b:2,", "[a:1, b:2]", '\n    - "a:1"\n    - b:2'):
        assert load(GOOD.replace("servers: 127.0.0.1:1", f"servers: {written}")).kafka.bootstrap_servers == [
            "a:1",
            "b:2",
        ]


def test_references_are_expanded_anew_each_time(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP", "shop")
    text = GOOD.replace("007", "${file:secret}$${x}").replace("my-shop", "${SHOP}").replace("500", "${UNSET:-9}")
    (tmp_path / "w.yaml").write_text(text)
    config = ConfigFile(tmp_path / "w.yaml")
    for secret in ("first", "${SHOP}"):
        (tmp_path / "secret").write_text(secret + "\r\n")
        settings = config.settings()
        assert settings.postgres.password.get_secret_value() == secret + "${x}"
    assert (settings.name, settings.kafka.max_transaction_records) == ("shop", 9)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("bootstrap_servers", "bootstrap_server", ["w.yaml:10: kafka.bootstrap_server:", "`bootstrap_servers`?"]),
        ("    key:", "    kye:", ["w.yaml:8: tables[1].kye:", "`key`?"]),
        ("  password", "password", ["w.yaml:4: password:", "`postgres.password`?"]),
        ("kafka:", "zzz: 1\nkafka:", ["w.yaml:9: zzz:", "`schema_registry`"]),
        ("kafka:", "name: again\nkafka:", ["w.yaml:9: name: is set twice, first on line 1"]),
        ("500", "many", ["w.yaml:11: kafka.max_transaction_records:", "a whole number"]),
        ("500", "0", ["w.yaml:11:", "greater than or equal to 1"]),
        ("my-shop", "my shop", ["w.yaml:1: name:", "letters, digits"]),
        ("  url: http://127.0.0.1:1\n", "", ["w.yaml:12: schema_registry", "is required"]),
        ("kafka:", "encoding: json\nkafka:", ["w.yaml:13: schema_registry", "no effect without Avro"]),
        ("kafka:", "encoding: {key: string}\nkafka:", ["w.yaml:9: encoding", "`format: debezium`"]),
        ("kafka:", "encoding: jsno\nkafka:", ["w.yaml:9: encoding", "'json'"]),
        ("kafka:", "format: debezium\ndebezium: {key.converter.decimal.format: numeric}\nkafka:", ["is for JSON"]),
        ("http://", "", ["w.yaml:13: schema_registry.url:", "http://host:port"]),
        ("servers: 127.0.0.1:1", "servers: 127.0.0.1:99999", ["w.yaml:10:", "host:port"]),
        ("public.orders", "a.b.c", ["w.yaml:6: tables[0]", "not a table name"]),
        ("public.orders", "public.a, public.b", ["w.yaml:6: tables[0]", "not a table name"]),
        ("public.orders", "sales.items", ["w.yaml:7: tables[1]:", "listed twice"]),
        (
            "public.orders",
            "{table: t, topic: a, outbox: true}",
            ["w.yaml:6: tables[0].topic:", "no effect on an outbox"],
        ),
        ("public.orders", "{table: t, outbox: {headers: ['type:header:kind']}}", ["headers[0]:", "type:name"]),
        ("public.orders", "{table: t, outbox: {topic: 'a.${routedByValue}'}}", ["write {value}"]),
        ("public.orders", "*.orders", ["w.yaml:6:", "quotes"]),
        ("kafka:", "exclude_tables: [sales.*]\nkafka:", ["w.yaml:7: tables[1]:", "also in `exclude_tables`"]),
        ("kafka:", "kafka:\n  client: {acks: 1}", ["w.yaml:10: kafka.client.acks: cannot be set"]),
        ("007", "${NOT_SET_ANYWHERE}", ["w.yaml:4: postgres.password:", "NOT_SET_ANYWHERE is not set"]),
        ("007", "${file:absent}", ["w.yaml:4: postgres.password:", "cannot read"]),
        ("007", "hunter2${", ["w.yaml:4: postgres.password:", "$${"]),
        ("007", "!hunter2", ["w.yaml:4: postgres.password:", "quotes"]),
        ("007", "*hunter2", ["w.yaml:4:", "quotes"]),
        ("007", "[hunter2]", ["w.yaml:4: postgres.password:", "a single value"]),
        ("007", '"hunter2', ["w.yaml:4:", "not valid YAML"]),
        ("  dsn", "\tdsn", ["w.yaml:3:", "tab"]),
        ("    key: [id, line]", "    <<:\n      kye: a", ["w.yaml:9: tables[1].kye:"]),
        ("    key: [id, line]", "    <<: {}\n    key: a\n    key: b", ["w.yaml:10: tables[1].key: is set twice"]),
        ("    key: [id, line]", "    <<: hunter2", ["w.yaml:8:", "cannot merge"]),
        ("007", '"hunter2\\ud800"', ["w.yaml:4: postgres.password:", "not valid Unicode"]),
        ("007", '"hunter2\\UFFFFFFFF"', ["w.yaml:4:", "bad escape"]),
        ("007", "hunter2\x01", ["w.yaml:4:", "a character that YAML forbids"]),
        ("public.orders", "/.*(?<!_tmp)/", ["w.yaml:6: tables[0]:", "look-around", "`exclude_tables`"]),
        (GOOD, f"```yaml\n{GOOD}```", ["w.yaml:1:", "Markdown fence"]),
        (GOOD, "", ["w.yaml:1: name: is required"]),
        (GOOD, "- a", ["w.yaml:1:", "a mapping"]),
        (GOOD, "a: &a [*a]", ["nests too deeply"]),
    ],
)
def test_a_mistake_is_placed_and_explained(load, old, new, said):
    with pytest.raises(Fatal) as caught:
        load(GOOD.replace(old, new))
    assert caught.value.exit_code == 2
    assert "hunter2" not in str(caught.value)
    for words in said:
        assert words in str(caught.value)


def test_a_file_in_another_encoding_is_refused_by_its_line(load):
    with pytest.raises(Fatal, match=r"w\.yaml:6: the file: is not UTF-8"):
        load(GOOD.replace("orders", "größe").encode("latin-1"))


def test_all_mistakes_are_told_at_once(load):
    with pytest.raises(Fatal) as caught:
        load(GOOD.replace("dsn", "dns").replace("500", "x"))
    assert str(caught.value).count("w.yaml:") == 2


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("kafka:", "kafak:", "w.yaml:9: kafak: is not a setting"),
        ("postgresql://cdc@", "hunter2 ", "w.yaml:3: postgres.dsn:"),
        ("cdc@", "cdc:a@hunter2@", "w.yaml:3: postgres.dsn:"),
        ("kafka:", "kafka:\n  client: {lingr.ms: 1}", "w.yaml:10: kafka.client.lingr.ms:"),
        ("schema_registry:", "schema_registry:\n  client: {nonsense: 1}", "w.yaml:13: schema_registry.client:"),
    ],
)
def test_the_command_exits_2_before_it_connects(tmp_path, old, new, said):
    (tmp_path / "w.yaml").write_text(GOOD.replace(old, new))
    command = [sys.executable, "-m", "connector", "run", "-c", tmp_path / "w.yaml"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (2, "")
    assert said in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("text", "matched", "unmatched"),
    [
        ("orders", ("public", "orders"), ("sales", "orders")),
        ("sales.*", ("sales", "a.b"), ("sales2", "a")),
        ("*.log_*", ("x", "log_1"), ("x", "blog_1")),
        ('"a.b"."c*"', ("a.b", "c*"), ("a.b", "cd")),
        ("public.pay$run", ("public", "pay$run"), ("public", "Pay$run")),
    ],
)
def test_patterns(text, matched, unmatched):
    assert pattern(text).matches(TableName(*matched))
    assert not pattern(text).matches(TableName(*unmatched))


def test_the_json_schema_agrees():
    validator = jsonschema.Draft202012Validator(published("config.schema.json"))
    good = GOOD.replace("007", "'007'")
    for text in (good, good.replace("500", '"500"'), good.replace("500", "${N}")):
        validator.validate(YAML(typ="safe").load(text))
    for text in (good.replace("dsn", "dns"), good.replace("500", "many"), good.replace("key:", "kye:")):
        assert not validator.is_valid(YAML(typ="safe").load(text))
