"""Inputs that come close to a limit, or pass it only at their end, fit in the container's memory."""

import pytest

from tests.support.capped import CONFIG, PROPERTIES, capped, config_of, refusal

PROCESSOR_S = 60
ENTRIES = "".join(f"- {{table: t{n}, key: [a, b], exclude: [c]}}\n" for n in range(10_000))
EXCLUSIONS = "exclude_tables:\n" + "".join(f"- x{n}*\n" for n in range(1000))
CONFIGS = {
    "many values": ("a: [" + "a," * 2_000_000, "more than 120,000 keys and values"),
    "many documents": ("---\n" * 1_000_000, "more than 120,000 keys and values"),
    "many mistakes": (config_of(["t"]) + "".join(f"k{n}: v\n" for n in range(59_000)), "more mistakes"),
    "many names": (config_of(f"t{n}" for n in range(110_000)), "past 30,000 names and patterns"),
    "many commas": (f"a: '{',' * 200_000}'", "values between commas"),
    "many wildcards": (config_of(f"s{n}.*" for n in range(20_000)), "500,000 instructions"),
    "many counts": (config_of(f"/{n}{'a{0,990}' * 10}/" for n in range(300)), "500,000 instructions"),
    "many classes": (config_of(rf"/{n}\w{{1,100}}/" for n in range(300)), "500,000 instructions"),
    "many pairs": (config_of(f"t{n}" for n in range(1001)) + EXCLUSIONS, "1,000,000 pairs"),
    "an entry for each table, and one twice": (f"{CONFIG}tables:\n{ENTRIES}- t0", "listed twice"),
}
CONNECTORS = {
    "many references": "database.user=" + "${a:}" * 200_000,
    "many keys": "message.key.columns=" + ";".join(f"a.{n:x}:a" for n in range(100_000)),
    "many columns": "column.exclude.list=" + ",".join(f"a.t{n}.a" for n in range(30_000)),
    "a long continued value": "a=" + "\\" * 1_000_000 + "\\\n" * 190,
}


@pytest.mark.parametrize("case", CONFIGS)
def test_a_large_config_is_refused_with_its_cause(case, tmp_path):
    content, said = CONFIGS[case]
    (tmp_path / "w.yaml").write_text(content)
    assert said in refusal("run", "-c", tmp_path / "w.yaml", processor_s=PROCESSOR_S)


@pytest.mark.parametrize("case", CONNECTORS)
def test_a_large_connector_is_read_to_its_end(case, tmp_path):
    (tmp_path / "file").write_text(f"{PROPERTIES}{CONNECTORS[case]}\ntable.exclude.list=a.last")
    assert "/a.last/" in capped("import-debezium", tmp_path / "file", processor_s=PROCESSOR_S).stdout
