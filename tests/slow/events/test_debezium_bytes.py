"""Under the JSON and string converters, real Debezium and Walferry write the same bytes from the same WAL.

A record is cut into parts that together are all of its bytes, so that a difference which
docs/debezium-reference.md lists hides no other.
"""

import json
import re

import pytest

from connector.sandbox import Sandbox, programs
from tests.slow.events.debezium_race import MODES, Run, race
from tests.slow.events.debezium_tables import column_type
from tests.support.rig import Rig

pytestmark = pytest.mark.timeout(900)

RUNS = {
    **{
        encoding: [*(Run(modes, encoding) for modes in MODES), Run("adaptive", encoding, "numeric")]
        for encoding in ("json", "json-with-schema")
    },
    "string": [Run(modes, "string") for modes in MODES if modes != "strings"],  # which has `connect` for times
}
CLOCK = ("ts_ms", "ts_us", "ts_ns")
TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[][{}:,]|[^][{}:,"]+')


def raw(rig, topic):
    return [(message.key(), message.value(), message.headers() or []) for message in rig.judge.messages(topic)]


def json_parts(text, path=()):
    """By path. A column is one part, and so is each value outside the rows."""
    is_column = path[-2:-1] in (("before",), ("after",))
    if is_column or text[0] not in "[{":
        return {path: text}
    parts, depth = [""], 0
    for token in TOKEN.findall(text[1:-1]):
        depth += (token in "[{") - (token in "]}")
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    assert ",".join(parts) == text[1:-1]
    if text[0] == "[":
        named = dict(enumerate(filter(None, parts)))
    else:
        named = {name[1:-1]: part[len(name) + 1 :] for part in parts if part for name in [TOKEN.match(part)[0]]}
    found = {(*path, "<order>"): f"{text[0]}{list(named)}{text[-1]}"}
    for name, part in named.items():
        found |= json_parts(part, path if name == "payload" else (*path, name))
    return found


def string_parts(text):
    """As far as the columns of the tables of types, the source and the times can be told apart. Nulls are missing."""
    found, struct = {}, ()
    names = r"before|after|source|c\d+(?==[^b])|big|sequence|ts_.s|op|id|schema|db|data_collection|txId|snapshot"
    text = re.sub(r"\},(?=after=Struct|source=Struct)", ",<end>=},", text)
    pieces = re.split(rf"(?:(?<=\{{)|,)({names}|<end>)=", text)
    for at, (name, part) in enumerate(zip(pieces[1::2], pieces[2::2], strict=True)):
        struct = (name,) if name in ("before", "after", "source") else () if name == "op" else struct
        path = (*struct, name)
        found[(*path, at) if path in found else path] = part
    return found | {("<start>",): pieces[0]}


def parts_of(record, run, topic):
    key, value, headers = record
    split = string_parts if run.encoding == "string" else json_parts

    def named_alike(text):
        return re.sub(rf"\b[dw]{run.name}\b", "prefix", text.decode())

    found = split(named_alike(value)) if value else {}
    if topic != "transaction":
        found = {path: re.sub(r"\d", "0", text) if path[0] in CLOCK else text for path, text in found.items()}
    ours_alone = ("walferry.remarks", "__debezium.context.runId")
    found |= {("<header>", name): named_alike(text) for name, text in headers if name not in ours_alone}
    return found | {
        ("<key>",): key and named_alike(key),
        ("<headers>",): [n for n, _ in headers if "walferry" not in n],
    }


def listed_difference(run, topic, record, path, theirs, ours):
    """Its name, or None for one that is not meant."""
    part, field = (*path, None)[:2]
    kind = column_type(topic.removeprefix("public."), field) if part in ("before", "after") and field else ""
    remarks = json.loads(dict(record[2]).get("walferry.remarks", "[]"))
    theirs, ours = theirs or "null", ours or "null"
    differences = {
        "a NULL stays NULL": lambda: ours == "null" and (topic == "public.defaults" or "DEFAULT" in kind),
        "a large value is fetched": lambda: "__debezium_unavailable_value" in theirs and "x" * 5000 in ours,
        "a name is sent": lambda: kind == "name" and ours.strip('"') == "n",
        "a box[] is sent": lambda: kind == "box[]" and theirs == "null",
        "an array is flattened": lambda: (
            [each["text"] for each in remarks if each["column"] == field] == ["{{1,2},{3,4}}"]
        ),
        "nanoseconds end at a long's limits": lambda: run.modes == "nanos" and ours in (str(-(2**63)), str(2**63 - 1)),
        "the first sequence is whole": lambda: field == "sequence" and "[null," in theirs,
        "a lone message has its own time": lambda: (
            field in CLOCK and re.search(rb"alone|YWxvbmU|616c6f6e65", record[1])
        ),
        "a key's header is valid JSON": lambda: '"d":2020-01-02' in theirs and '"d":18263' in ours,
        "a BEGIN has its LSN": lambda: part in ("id", "<key>") and theirs == re.sub(r"(?<=\d):\d+", ":0", ours),
        "messages are counted as `message`": lambda: "message" in ours and "Monitor$" in theirs,
        "bytes in a string are base64": lambda: run.encoding == "string" and re.search(r"\[B@|ByteBuffer\[", theirs),
    }
    return next((words for words, holds in differences.items() if holds()), None)


def with_events(records):
    """Debezium also frames a transaction that touched no captured table."""

    def xid(record):
        return re.search(rb"(\d+):\d+", record[0].rpartition(b"id")[2])[1]

    empty = {xid(record) for record in records if re.search(rb'event_count"?[:=]0,', record[1])}
    return [record for record in records if xid(record) not in empty]


def faults_of(raced):
    for (run, topic), (all_theirs, all_ours) in raced.items():
        all_theirs = with_events(all_theirs) if topic == "transaction" else all_theirs
        assert len(all_theirs) == len(all_ours) > 0, (run, topic)
        for their_record, our_record in zip(all_theirs, all_ours, strict=True):
            theirs, ours = parts_of(their_record, run, topic), parts_of(our_record, run, topic)
            for path in theirs | ours:
                difference = path, theirs.get(path), ours.get(path)
                if difference[1] != difference[2] and not listed_difference(run, topic, our_record, *difference):
                    yield run.name, topic, *difference


@pytest.mark.parametrize("encoding", RUNS)
def test_each_type_in_each_mode(encoding, monkeypatch):
    with_postgis = programs.from_conda_forge("postgis-18", ["postgresql=18", "pgvector", "postgis"])
    monkeypatch.setattr(programs, "postgres", lambda _: with_postgis / "bin")
    with Sandbox() as sandbox:
        raced = race(Rig(sandbox), RUNS[encoding], raw)
    assert list(faults_of(raced))[:10] == []
