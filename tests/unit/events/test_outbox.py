"""Outbox events and shaped keys: the twins agree, and a payload is expanded as Debezium does it."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connector.config import TableSettings
from connector.config.table_settings import CastType, FlattenSettings
from connector.errors import TableError
from connector.events import column_records
from connector.events.envelopes.flat import flattened
from connector.events.plan import EncodingPlan
from connector.tables.destinations import Destination
from connector.tables.layouts import Layouts
from tests.support import twins, wire
from tests.support.twins import FORMATS, INT, TEXT, TIME, outbox_twins, row_type

DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(st.sampled_from("abé"), parts, max_size=3),
    max_leaves=8,
)


def value_of(pair, payload):
    ((_, value, *_),) = pair.agree(wire.xlog(100, wire.insert(1, [b"r", b"1", b"k", payload])))
    return value


@pytest.mark.parametrize("name", FORMATS)
def test_the_twins_write_the_same_events(name):
    outcomes = Counter()

    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        types = [*data.draw(st.lists(st.sampled_from(twins.TYPES), min_size=3, max_size=3)), TIME, INT]
        payload_format = "raw" if "native" in name else data.draw(st.sampled_from(["raw", "encoded"]))
        options = {"empty_as_tombstone": True, "timestamp": "c4", "partition": "c5", "headers": ["c2:h", "c4"]}
        options |= {} if payload_format == "raw" else {"fields": ["c1"]}
        chosen = {each: options[each] for each in data.draw(st.sets(st.sampled_from(sorted(options))))}
        try:
            pair = outbox_twins(FORMATS[name], types, payload_format, **chosen)
        except TableError:
            return
        row = [data.draw(st.one_of(*[twins.texts(type_)] * 4, st.none())) for type_ in types[:-1]]
        row = [
            data.draw(st.sampled_from([b"r"] * 9 + [None, b"x"])),
            *row,
            data.draw(st.sampled_from([b"2"] * 5 + [None, b"3"])),
        ]
        outcomes[type(pair.agree(wire.xlog(100, wire.insert(1, row)), numbers=(4, 5, 2**41)))] += 1
        assert pair.agree(wire.xlog(100, wire.update(1, row))) == pair.agree(wire.xlog(100, wire.delete(1, row))) == []
        pair.agree_on_rows([b"r\t1\t1\t\\N\t\\N\t0\n"])

    check()
    assert outcomes[list] > outcomes[str] > 0


@pytest.mark.parametrize("name", FORMATS)
def test_the_twins_shape_keys_alike(name):
    outcomes = Counter()

    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        types = [INT, data.draw(st.sampled_from(twins.TYPES)), TEXT]
        rows, format_ = row_type(types), FORMATS[name]
        record_key = data.draw(st.sampled_from([[], ["c1"], ["c2", "c1"]]))
        entry = TableSettings(table="t", record_key=record_key, bare_key=data.draw(st.booleans()))
        layouts = Layouts(format_, entry, Destination("p", "s.t", data.draw(st.sampled_from([None, "__table"]))))
        try:
            key = layouts.key(layouts.first_key_schema(rows, ["c0"], {}), rows, ["c0"])
            value = layouts.value(rows, {})
            if "native" not in name and data.draw(st.booleans()):
                casts = {"c1": data.draw(st.sampled_from(CastType.__args__))}
                value = flattened(value, FlattenSettings(deletes="rewrite", cast=casts), rows.name)
            plan = EncodingPlan("p", 7, "db", rows.name, 3, value, 9, key, 8, record_key=layouts.record_key(rows, {}))
        except TableError:
            return
        by = column_records.partition_fields(rows, data.draw(st.sampled_from([[], ["c2", "c0"]])), {})
        plan = replace(plan, partition_by=by, skipped=data.draw(st.sampled_from(["", "", "c", "u", "d"])))
        new, old = (
            [data.draw(st.sampled_from([b"1", b"-2"])), *(data.draw(st.none() | twins.texts(t)) for t in types[1:])]
            for _ in range(2)
        )
        change = data.draw(
            st.sampled_from([wire.insert(1, new), wire.update(1, new, old, b"O"), wire.delete(1, old, b"O")])
        )
        outcomes[type(twins.Twins(plan).agree(wire.xlog(100, change)))] += 1

    check()
    assert outcomes[list] > outcomes[str]


def test_compiled_code_expands_a_payload_as_python_does():
    pair = outbox_twins(FORMATS["json"], [TEXT] * 3, "expanded")

    @settings(max_examples=600)
    @given(DOCUMENTS, st.booleans(), st.sampled_from([None, 1]), st.randoms(use_true_random=True))
    def check(document, ensure_ascii, indent, random):
        text = json.dumps({"a": document, "b": [document] * 2}, ensure_ascii=ensure_ascii, indent=indent).encode()
        json.loads(value_of(pair, text))
        for _ in range(5):
            garbled = bytearray(text)
            garbled[random.randrange(len(text))] = random.choice(b'01-.e,:"a[]{}\\ \xff')
            json.loads(value_of(pair, bytes(garbled)))

    check()


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (
            '{"a": 1.50, "b": null, "c": [], "d": [{"e": 1}, {"f": true}]}',
            '{"a":1.5,"d":[{"e":1,"f":null},{"e":null,"f":true}]}',
        ),
        ('{"a": [1, 2.5]}', None),
        ('{"a": [{"b": 1}, null, {"c": 1}]}', None),
        ('{"a": [{"b": []}, {"b": 1}]}', None),
        ('{"a": 9223372036854775808}', None),
        ('{"a": "\\ud800"}', None),
        ('{"a":' * 5000 + "1" + "}" * 5000, None),
    ],
    ids=range(7),
)
def test_a_payload_that_no_schema_fits_stays_a_string(payload, expected):
    value = value_of(outbox_twins(FORMATS["json"], [TEXT] * 3, "expanded"), payload.encode())
    assert value.decode() == (expected or json.dumps(payload))
