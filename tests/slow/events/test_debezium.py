"""Real Debezium and Walferry on the same WAL give equal schemas and records, but see docs/debezium-reference.md."""

import json
import re

import pytest

from connector.sandbox import Sandbox, programs
from tests.slow.events.debezium_race import MODES, Run, race
from tests.slow.events.debezium_tables import column_type
from tests.support.rig import Rig

pytestmark = pytest.mark.timeout(900)

CLOCK = ("ts_ms", "ts_us", "ts_ns")


def remarks_on(ours, field):
    listed = json.loads(dict(ours.headers).get("walferry.remarks", "[]"))
    return [each["kind"] for each in listed if each["column"] == field]


def default_of(record, field):
    fields = record.value_schema["fields"][0]["type"][1]["fields"]
    default = next(each.get("default") for each in fields if each["name"] == field)
    return [default, default.encode("latin-1")] if isinstance(default, str) else [default]


def as_map(hstore):
    return json.loads(hstore) if isinstance(hstore, str) else hstore


def listed_difference(name, topic, ours, path, their_value, our_value):
    """Its name, or None for one that is not meant."""
    part, field = (*path, None)[:2]
    kind = column_type(topic.removeprefix("public."), field) if part in ("before", "after") and field else None
    differences = {
        "a NULL stays NULL": lambda: kind and our_value is None and their_value in default_of(ours, field),
        "a large value is fetched": lambda: their_value == "__debezium_unavailable_value" and our_value == "x" * 5000,
        "a name is sent": lambda: kind == "name" and not their_value and our_value == "n",
        "a box[] is sent": lambda: kind == "box[]" and their_value is None,
        "an array is flattened": lambda: our_value == [1, 2, 3, 4] and remarks_on(ours, field) == ["approximate"],
        "nanoseconds end at a long's limits": lambda: name == "nanos" and our_value in (-(2**63), 2**63 - 1),
        "the first sequence is whole": lambda: field == "sequence" and their_value.startswith("[null,"),
        "a lone message has its own time": lambda: field in CLOCK and ours.value["source"]["txId"] is None,
        "a key's header is valid JSON": lambda: '"d":2020-01-02' in str(their_value) and '"d":18263' in str(our_value),
        "an hstore keeps PostgreSQL's order": lambda: kind == "hstore" and as_map(their_value) == as_map(our_value),
        "a BEGIN has its LSN": lambda: path == ("id",) and their_value == our_value.split(":")[0] + ":0",
        "messages are counted as `message`": lambda: our_value == "message" and "Monitor$" in their_value,
    }
    return next((words for words, holds in differences.items() if holds()), None), differences.keys()


def unequal(theirs, ours, path=()):
    if isinstance(theirs, dict) and isinstance(ours, dict) and list(theirs) == list(ours):
        return [each for name in theirs for each in unequal(theirs[name], ours[name], (*path, name))]
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return [each for at, pair in enumerate(zip(theirs, ours, strict=True)) for each in unequal(*pair, (*path, at))]
    return [] if repr(theirs) == repr(ours) else [(path, theirs, ours)]  # by repr, so that NaN equals itself


def normalised(schema, name):
    """Without what Apicurio's converter spells otherwise than Confluent's: docs, and a decimal's `connect.default`."""

    def cleaned(node):
        unwanted = ("doc", "connect.default") if node.get("logicalType") == "decimal" else ("doc",)
        return {key: node[key] for key in sorted(node) if key not in unwanted}

    text = re.sub(rf'"[dw]{name}\.', '"prefix.', json.dumps(schema))
    text = re.sub(r'("Source"|"Message"), "namespace": "io.debezium.connector.postgresql"', r"\1", text)  # inlined
    return json.loads(text, object_hook=cleaned)


def comparable(record, topic):
    """Without the connector's name, run and clock."""
    value = record.value
    if value and topic != "transaction":
        value = value | {each: None for each in CLOCK if each in value} | {"source": value["source"] | {"name": None}}
    own = ("connectorLogicalName", "runId")
    headers = [(name, None if name.endswith(own) else text) for name, text in record.headers if "walferry" not in name]
    return record.key, value, headers


def with_events(records):
    """Debezium also frames a transaction that touched no captured table."""
    empty = {record.key["id"].split(":")[0] for record in records if record.value["event_count"] == 0}
    return [record for record in records if record.key["id"].split(":")[0] not in empty]


def judge(raced):
    """Returns the faults, and the listed differences that were not seen."""
    faults, seen, listed = [], set(), set()
    for (name, topic), (all_theirs, all_ours) in raced.items():
        all_theirs = with_events(all_theirs) if topic == "transaction" else all_theirs
        assert len(all_theirs) == len(all_ours) > 0, (name, topic)
        for theirs, ours in zip(all_theirs, all_ours, strict=True):
            schemas = (normalised([each.key_schema, each.value_schema], name) for each in (theirs, ours))
            faults += [(name, topic, *each) for each in unequal(*schemas)]
            for their_part, our_part in zip(comparable(theirs, topic), comparable(ours, topic), strict=True):
                for difference in unequal(their_part, our_part):
                    words, listed = listed_difference(name, topic, ours, *difference)
                    seen.add(words)
                    faults += [] if words else [(name, topic, *difference)]
    return faults, listed - seen


def test_each_type_in_each_mode(monkeypatch):
    with_postgis = programs.from_conda_forge("postgis-18", ["postgresql=18", "pgvector", "postgis"])
    monkeypatch.setattr(programs, "postgres", lambda _: with_postgis / "bin")
    with Sandbox() as sandbox:
        raced = {(run.name, topic): records for (run, topic), records in race(Rig(sandbox), [*map(Run, MODES)]).items()}
    assert {name for name, _ in raced} == MODES.keys()
    faults, unseen = judge(raced)
    assert (faults[:10], unseen) == ([], set())
