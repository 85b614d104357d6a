"""`encoding: json` in the native format, as a strict parser reads it."""

import base64
import json
import re
from decimal import Decimal

import jsonschema
import pytest

from tests.support.published_schemas import published
from tests.support.samples import SAMPLES, SET_UP


def parsed(rig, topic):
    def strictly(record):
        return record and json.loads(record.decode(), parse_float=Decimal, parse_constant=pytest.fail)

    return [(strictly(message.key()), strictly(message.value())) for message in rig.judge.messages(topic)]


def as_literal(type_, value):
    """What PostgreSQL takes for the value, made with no more than the docs say."""
    if type_ in ("json", "jsonb"):
        return re.sub(r'"<(.*?)>"', r"\1", json.dumps(value, default="<{}>".format))
    if type_.endswith("[]"):
        element_type = {"pair": "int[]"}.get(type_[:-2], type_[:-2])

        def element(each):
            if isinstance(each, list) and element_type == "int":  # a further dimension
                return as_literal(type_, each)
            return "NULL" if each is None else '"' + re.sub(r'["\\]', r"\\\g<0>", as_literal(element_type, each)) + '"'

        return "{" + (";" if type_ == "box[]" else ",").join(map(element, value)) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(str, value))}]"
    if type_ == "bytea":
        return "\\x" + base64.b64decode(value, validate=True).hex()
    if type_.startswith(("date", "timestamp")) and (dated := re.fullmatch(r"([+-]\d+)(-.*)", value)):
        year = int(dated[1])
        return f"{year}{dated[2]}" if year > 0 else f"{1 - year:04}{dated[2]} BC"
    return str(value)


@pytest.mark.local_servers
def test_every_sample_reads_back_as_what_postgresql_has(rig):
    samples = {f"c{number}": sample for number, sample in enumerate(SAMPLES) if sample.since <= rig.version}
    rig.sql(SET_UP)
    rig.sql(f"CREATE TABLE samples (id int PRIMARY KEY, {', '.join(f'{n} {s.type}' for n, s in samples.items())})")
    rig.use_encoding("json")
    rig.run()
    rig.sql(f"INSERT INTO samples VALUES (1{', %s' * len(samples)})", [each.literal for each in samples.values()])
    rig.command("backfill", "samples")
    rig.run()

    (key, streamed), (_, read) = parsed(rig, rig.topic("samples"))
    assert (key, read["after"]) == ({"id": 1}, streamed["after"])
    remarks = {remark["column"]: remark["text"] for remark in streamed["remarks"]}
    assert list(remarks.values()) == ["[0:1]={7,8}"]
    for name, sample in samples.items():
        literal = remarks.get(name) or as_literal(sample.type, streamed["after"][name])
        cast = "jsonb" if sample.type == "json" else sample.type
        ((theirs, ours),) = rig.sql(f"SELECT {name}::{cast}::text, %s::{cast}::text FROM samples", [literal])
        assert ours == theirs, sample
    assert rig.verify()["public.samples"]["outcome"] == "equal"


@pytest.mark.any_postgres
def test_events_are_for_people_and_fit_their_published_schemas(rig):
    rig.sql("""CREATE TABLE t (id serial PRIMARY KEY, "unit price" numeric(6,2), at timestamptz, doc jsonb, raw bytea,
        ratio float8, grid int[], large text)""")
    rig.use_encoding("json")
    rig.configure(sequences=["owned"], messages="*", transaction_events=True, on_bad_row="dead_letter")
    rig.run()
    rig.sql("""INSERT INTO t VALUES
        (DEFAULT, 12.5, '2020-01-02 04:04:05.6+01', '{"a": [1, "é"]}', 'hi', 'NaN', '{{1},{2}}');
        SELECT pg_logical_emit_message(true, 'app', 'hi'); INSERT INTO t (large) VALUES (repeat('x', 2000000))""")
    rig.run()

    (message,) = rig.judge.messages(rig.topic("t"))
    assert message.key() == b'{"id":1}'
    assert (
        message.value()
        .decode()
        .startswith(
            '{"before":null,"after":{"id":1,"unit price":"12.50","at":"2020-01-02T03:04:05.6Z","doc":{"a": [1, "é"]},'
            '"raw":"aGk=","ratio":"NaN","grid":[[1],[2]],"large":null},"source":{"db":'
        )
    )
    topics = {name: f"{rig.name}.{name}" for name in ("sequences", "message", "transaction", "dead-letters")}
    for name, topic in (topics | {"event": rig.topic("t")}).items():
        records = parsed(rig, topic)
        assert records, name
        for _, value in records:
            jsonschema.validate(value, published(f"{name}.schema.json"))
