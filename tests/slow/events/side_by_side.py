"""Real Debezium and its imported config read the same WAL, one after the other, into topics of the same names."""

import json
import re
from collections import defaultdict
from itertools import zip_longest
from typing import NamedTuple

import pytest

from connector.sandbox import connect
from tests.support import debezium

LAST = "finale"  # the last change has this in its value
_CLOCK = re.compile(r"""((?:ts_[mun]s|sequence)["']?[:=] ?)(?:\d+|['"]?\[.*?\]['"]?)""")


class Case(NamedTuple):
    """In `properties`, `@` stands for the topic prefix."""

    properties: dict
    encoding: str = "json"


def assert_alike(rig, cases, write):
    """The publication `shared` must be there."""
    names = {title: f"{rig.name}_{at}" for at, title in enumerate(cases)}
    configs = {}
    for title, case in cases.items():
        rig.sql(f"SELECT pg_create_logical_replication_slot('{names[title]}_theirs', 'pgoutput')")
        connector = {"name": names[title], "config": _properties(rig, names[title], case)}
        debezium.use_imported_config(rig, connector, "--debezium-version", "3.7.1")
        rig.run()
        configs[title] = rig.config_path.read_text()
    worker = connect.Connect(rig.sandbox, f"{rig.name}-worker", avro=any(c.encoding == "avro" for c in cases.values()))
    write()
    found = []
    try:
        for title, case in cases.items():
            name = names[title]
            rig.config_path.write_text(configs[title])
            rig.run()
            ours = _records(rig, name, case)
            for deletion in rig.judge.admin.delete_topics(_topics(rig, name)).values():
                deletion.result()
            _run_debezium(rig, worker, name, case)
            theirs = _records(rig, name, case)
            assert theirs
            for place in sorted(theirs.keys() | ours.keys(), key=str):
                pairs = zip_longest(theirs[place], ours[place])
                found += [f"{title}, {place}:\n  {one}\n  {other}" for one, other in pairs if one != other]
    finally:
        worker.process.end()
    if found:
        pytest.fail("\n".join(found), pytrace=False)


def _properties(rig, name, case):
    fixed = {"publication.name": "shared", "publication.autocreate.mode": "disabled", "snapshot.mode": "no_data"}
    fixed |= {"topic.creation.default.partitions": "5", "topic.creation.default.replication.factor": "1"}
    own = {option: value.replace("@", name) for option, value in case.properties.items()}
    usual = debezium.properties(rig, name, case.encoding, **fixed)
    return {
        option: value for option, value in usual.items() if option.partition(".converter.")[0] + ".converter" not in own
    } | own


def _run_debezium(rig, worker, name, case):
    def has_last():
        values = (each.value() for topic in _topics(rig, name) for each in rig.judge.messages(topic))
        return any(LAST.encode() in (value or b"") for value in values)

    slot = f"{name}_theirs"
    worker.request("PUT", f"{slot}/config", _properties(rig, name, case) | {"slot.name": slot})
    debezium.wait_for_debezium(worker, slot, has_last, "Debezium's last record")
    debezium.stop(worker, rig, slot)


def _topics(rig, name):
    own = re.compile(rf"{name}\.(checkpoint|tables|commands|journal|status|held)")
    return [topic for topic in rig.judge.topics() if re.search(rf"{name}(?!\d)", topic) and not own.fullmatch(topic)]


def _records(rig, name, case):
    """By topic and partition. That of a null key is any, and that of an Avro key depends on its schema's id."""
    found = defaultdict(list)
    for topic in _topics(rig, name):
        messages = list(rig.judge.messages(topic))
        parts = [[_text(raw) for raw in (each.key(), each.value())] for each in messages]
        if case.encoding == "avro":
            read = debezium.read(rig, topic)
            messages = read
            parts = [
                [repr(each.key), repr(each.value), _text(each.key_schema), _text(each.value_schema)] for each in read
            ]
        for message, texts in zip(messages, parts, strict=True):
            is_read = isinstance(message, debezium.Read)
            headers = message.headers if is_read else message.headers() or ()
            kept = [each for each in headers if not each[0].startswith(("walferry.", "__debezium.context.runId"))]
            place = None if texts[0] is None else (texts[0], texts[2]) if is_read else message.partition()
            time_ms = None if is_read or message.timestamp()[1] > 1.7e12 else message.timestamp()[1]
            record = [text and _CLOCK.sub(r"\1", text) for text in texts], kept, time_ms
            if "heartbeat" not in topic or not found[topic, place]:
                found[topic, place].append(record)
    for (_, place), records in found.items():
        if place is None:
            records.sort(key=str)
    return found


def _text(part):
    if part is None or isinstance(part, bytes):
        return part and part.decode(errors="backslashreplace")
    return json.dumps(part, sort_keys=True)
