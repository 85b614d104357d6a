"""Past each stated limit there is a clear refusal. The inputs that take seconds are under tests/slow."""

import pytest

from connector.config import Settings
from connector.errors import BadSetting
from connector.model.names import TableName
from connector.model.tables import RelationInfo
from connector.tables import selection
from tests.support.capped import CONFIG, PROPERTIES, capped, config_of, refusal


def test_more_tables_than_the_limit_are_refused():
    servers = {"kafka": {"bootstrap_servers": "k:1"}, "schema_registry": {"url": "http://r"}, "postgres": {"dsn": "x"}}
    settings = Settings(name="n", tables=["public.*"], **servers)
    listing = [RelationInfo(n, TableName("public", f"t{n}"), "r", True, ()) for n in range(10_001)]
    assert len(selection.match_tables(settings, listing[1:], [])) == 10_000
    with pytest.raises(BadSetting, match="matches 10,001 tables"):
        selection.match_tables(settings, listing, [])


MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 40}]}}\n" for n in range(6))
CONFIGS = {
    "nested merges": (MERGES, "more than 120,000 keys and values"),
    "a long aliased scalar": (f"a: &a {'x' * 50_000}${{HOME}}\nb: [{'*a, ' * 20_000}]", "more than 8 MB of text"),
    "a file referred to often": ("a: " + "${file:large}" * 1000, "past 8 MB of text"),
    "a reference without end": ("a: ${file:/dev/zero}", "larger than 1 MB"),
    "brackets": ("a: " + "[" * 100_000, "more than 20 levels"),
    "a large file": (CONFIG + "#" * (4 << 20), "larger than 4 MB"),
    "a long key": (f"? {'k' * 2000}\n: 1", "more than 1,024 characters"),
    "a long number": (config_of(["t"]) + f"spool: {{max_bytes: {'9' * 10_000}}}", "is not a size"),
    "a large count": (config_of(["/a{99999999999}/"]), "more than 1,000 times"),
    "many counts": (config_of([f"/{'a{0,1000}' * 100}/"]), "is too large"),
    "nested groups": (config_of([f"/{'(' * 3000}a{')' * 3000}/"]), "more than 100 groups"),
    "a long pattern": (config_of([f"/{'a' * 10_001}/"]), "longer than 10,000 characters"),
}
CONNECTORS = {
    "a large file": (PROPERTIES + "#" * (1 << 20) + "\ncolumn.exclude.list=a.b.c", "larger than 1 MB"),
    "continuation lines": (PROPERTIES + "a=" + "\\\n" * 500_000, "lines that end in a backslash"),
    "a long number": (f'{{"a": {"9" * 10_000}}}', "Number too big"),
    "brackets": ('{"a": ' + "[" * 100_000, "nests too deeply"),
    "a long list": (PROPERTIES + "table.exclude.list=" + "a," * 30_001, "more than 30,000 entries"),
    "many properties": (PROPERTIES + "".join(f"a{n}=1\n" for n in range(10_000)), "more than 10,000 properties"),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_a_config_past_a_limit_is_refused(case, tmp_path):
    content, said = CONFIGS[case]
    (tmp_path / "w.yaml").write_text(content)
    (tmp_path / "large").write_text("x" * 1_000_000)
    assert said in refusal("run", "-c", tmp_path / "w.yaml")


@pytest.mark.parametrize("case", CONNECTORS)
def test_a_connector_past_a_limit_is_refused(case, tmp_path):
    content, said = CONNECTORS[case]
    (tmp_path / "file").write_text(content)
    assert said in refusal("import-debezium", tmp_path / "file")


def test_a_pattern_that_would_backtrack_is_matched_against_a_long_name(tmp_path):
    name = "public." + "a" * 59
    lists = f"table.include.list=public\\\\.(\\\\w+_?)+_log\ncolumn.exclude.list={name}.c,{name}_log.c"
    (tmp_path / "file").write_text(PROPERTIES + lists)
    config = capped("import-debezium", tmp_path / "file").stdout
    assert f"table: {name}_log\n" in config
    assert f"table: {name}\n" not in config
