"""What the encodings write, by example, and that both twins' JSON is valid whatever PostgreSQL's text holds."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connector.errors import TableError
from connector.events.encodings import Encodings, java
from connector.events.envelopes.native.format import Native
from connector.events.key_reader import KeyReader
from connector.events.plan import EncodingPlan
from connector.model.field_types import from_avro
from connector.model.names import TableName
from connector.model.tables import Column, ColumnType, ReplicaIdentity, RowType
from connector.tables.evolution import may_follow
from tests.support import wire
from tests.support.twins import (
    CONNECT_ENCODINGS,
    MODES,
    SCALARS,
    TYPES,
    Twins,
    changes,
    debezium,
    debezium_changes,
    debezium_plan,
    numeric,
    plan_for,
    texts,
)

REAL, DOUBLE = ColumnType("real", "float4"), ColumnType("double precision", "float8")
TEXT, JSON = ColumnType("text", "text"), ColumnType("json", "json")


def inserted(plan, *values):
    return Twins(plan).agree(wire.xlog(1, wire.insert(1, values)))


def strictly(record):
    return json.loads(record.decode(), parse_constant=pytest.fail)


def keyed_plan(encoding, *types):
    row_type = RowType(1, TableName("s", "t"), ReplicaIdentity.DEFAULT, tuple(map(Column, "ab", types)))
    format_, names = debezium(encoding), row_type.column_names
    key = format_.key_layout(format_.first_key_schema("p.t", row_type, names, {}), row_type, names)
    return EncodingPlan("p.t", 1, "db", row_type.name, len(types), format_.value_layout("p.t", row_type, {}), 1, key, 1)


@pytest.mark.parametrize(
    ("type_", "text", "written"),
    [
        *((DOUBLE, text, text) for text in ("1.0", "-0.0", "0.001", "9999999.5", "123.456")),
        (DOUBLE, "1e+07", "1.0E7"),
        (DOUBLE, "0.00099", "9.9E-4"),
        (DOUBLE, "2e+23", "2.0E23"),
        (DOUBLE, "5e-324", "4.9E-324"),
        (DOUBLE, "-Infinity", '"-Infinity"'),
        (REAL, "0.1", "0.1"),
        (REAL, "1e-45", "1.4E-45"),
        (REAL, "3.4028235e+38", "3.4028235E38"),
        (numeric(12, 10), "0.0000000000", "0E-10"),
        (numeric(12, 10), "-0.0000001200", "-1.200E-7"),
        (numeric(12, 10), "0.0000010000", "0.0000010000"),
        (numeric(30, 25), "12.5", "12.5" + "0" * 24),
        (TEXT, "\x1f\x7f/\né😀", '"\\u001F\x7f/\\né\\uD83D\\uDE00"'),
    ],
)
def test_connects_json_spells_values_as_java_does(type_, text, written):
    ((_, value, *_),) = inserted(debezium_plan([type_], encoding="numeric"), text.encode())
    assert f'"after":{{"c0":{written}}}'.encode() in value


@settings(max_examples=500)
@given(st.floats(allow_nan=False, allow_infinity=False), st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_a_float_in_javas_spelling_reads_back_as_itself(double, single):
    assert repr(float(java.float_text(double, single=False))) == repr(double)
    plan = plan_for([REAL])
    assert inserted(
        plan, java.float_text(single, single=True).replace("E-", "e-").replace("E", "e+").encode()
    ) == inserted(plan, repr(single).encode())


@pytest.mark.long
@settings(max_examples=500)
@given(
    changes("json") | debezium_changes("numeric") | debezium_changes("json-with-schema"),
    st.randoms(use_true_random=True),
)
def test_each_record_is_valid_json_even_of_garbled_text(change, random):
    plan, message = change
    twins, garbled = Twins(plan), bytearray(message)
    garbled[random.randrange(30, len(garbled))] = random.choice(b'01"\\{}[],\n\xff')
    for records in (twins.agree(message), twins.agree(bytes(garbled))):
        for _, value, key, *_ in records if isinstance(records, list) else ():
            assert all(isinstance(strictly(each), dict) for each in (value, key) if each)


@pytest.mark.parametrize(
    ("text", "is_embedded"),
    [("[" * 200 + "]" * 200, True), ("[" * 201 + "]" * 201, False), ("[" * 9999 + "]" * 9999, False), (" null", False)],
    ids=["deep", "too deep", "far too deep", "null"],
)
def test_json_that_a_parser_would_refuse_or_take_for_sqls_null_comes_as_a_remark(text, is_embedded):
    ((_, value, *_),) = inserted(plan_for([JSON], encoding="json"), text.encode())
    event = strictly(value)
    assert (event["after"]["c0"] is not None, [each["text"] for each in event["remarks"]]) == (
        (True, []) if is_embedded else (False, [text])
    )


@pytest.mark.parametrize("encoding", ["native json", *CONNECT_ENCODINGS])
@settings(max_examples=150)
@given(data=st.data(), type_=st.sampled_from(list(SCALARS)))
def test_a_key_reads_back_as_a_text_that_gives_the_same_key(encoding, data, type_):
    try:
        plan = plan_for([type_], 1, encoding="json") if encoding == "native json" else keyed_plan(encoding, type_)
    except TableError:
        return
    if isinstance(records := inserted(plan, data.draw(texts(type_))), list):
        row = KeyReader(plan.key, plan.key_schema_id).row(records[0][2], 1)
        assert inserted(plan, *row)[0][2] == records[0][2]


def test_keys_as_strings_that_could_be_taken_for_one_another_are_refused():
    plan = keyed_plan("string", TEXT, TEXT)
    assert inserted(plan, b"x", b"y,c=z")[0][2] == b"Struct{a=x,b=y,c=z}"
    assert "cannot be written" in inserted(plan, b"x,b=y", b"z")
    with pytest.raises(TableError, match="depends on the process"):
        keyed_plan("string", ColumnType("bytea", "bytea"))


@settings(max_examples=100)
@given(MODES, st.sampled_from(TYPES))
def test_a_stored_type_equals_the_one_that_the_first_format_version_kept_as_avro(modes, type_):
    for plan in (plan_for([type_]), debezium_plan([type_], modes)):
        row = json.loads(plan.value.schema_text)["fields"][0]["type"][1]["fields"]
        for field, avro in zip(plan.value.fields, row, strict=True):
            assert field.stored_type == from_avro(json.dumps(avro["type"][1]))


def test_dimensions_of_json_values_are_not_taken_for_lists_in_them():
    plan = plan_for([ColumnType("json[]", "", element=JSON)], encoding="json")
    lists, dimensions = (strictly(inserted(plan, text)[0][1]) for text in (b'{"[1]","[2]"}', b"{{1},{2}}"))
    assert (lists["after"], lists["remarks"]) == ({"c0": [[1], [2]]}, [])
    assert (dimensions["after"], dimensions["remarks"][0]["text"]) == ({"c0": [1, 2]}, "{{1},{2}}")


@pytest.mark.parametrize("number", ["1e99999999999999999999", "1" * 5000, "0.1234567890123456789012"], ids=len)
def test_a_number_that_python_would_refuse_or_round_is_shown_as_it_is(number):
    plan = plan_for([JSON], encoding="json")
    ((_, value, *_),) = inserted(plan, number.encode())
    assert plan.value.encoding.read(value, None)["after"] == {"c0": number}


def one_column(type_, name="c0"):
    return RowType(1, TableName("s", "t"), ReplicaIdentity.DEFAULT, (Column(name, type_),))


def test_another_lc_monetary_moves_no_key_and_is_a_breaking_change_of_values():
    was, now = (plan_for([ColumnType("money", "money", places)], 1, encoding="json") for places in (2, 0))
    key = Native(Encodings(*[was.key.encoding] * 2)).key_layout(
        was.key.schema_text, one_column(ColumnType("money", "money", 0)), ["c0"]
    )
    assert inserted(replace(now, key=key), b"$12.50")[0][2] == inserted(was, b"$12.50")[0][2] == b'{"c0":"12.50"}'
    assert not may_follow(was.value.fields[0].stored_type, now.value.fields[0].stored_type)


@pytest.mark.parametrize("wider", [ColumnType("integer", "int4"), ColumnType("bigint", "int8")])
def test_a_widened_smallint_key_must_fit_the_schema_that_it_carries(wider):
    was, now = (keyed_plan("json-with-schema", type_) for type_ in (ColumnType("smallint", "int2"), wider))
    key = debezium("json-with-schema").key_layout(was.key.schema_text, one_column(wider, "a"), ["a"])
    assert inserted(replace(now, key=key), b"32767")[0][2] == inserted(was, b"32767")[0][2]
    assert "cannot be written" in inserted(replace(now, key=key), b"32768")


@pytest.mark.parametrize("op", "cud")
def test_a_string_event_is_read_although_a_column_has_the_name_of_a_row(op):
    row = "Struct{id=1,after=Struct{scale=1,value=Dw==},big=x}"
    rows = {"before": row if op != "c" else None, "after": row if op != "d" else None}
    text = "".join(f"{name}={each}," for name, each in rows.items() if each)
    record = f"Struct{{{text}source=Struct{{version=3}},op={op}}}".encode()
    event = CONNECT_ENCODINGS["string"].read_event(record, None, ["id", "after", "big"])
    fields = {"id": "1", "after": "Struct{scale=1,value=Dw==}", "big": "x"}
    assert [event[name] for name in rows] == [each and fields for each in rows.values()]
