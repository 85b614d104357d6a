"""The compiled transcoder and its readable twin give the same bytes and the same errors."""

import io
import json
import struct
from collections import Counter
from decimal import Decimal
from random import Random

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connector import pgoutput
from connector._native import transcoder as _compiled
from connector.events import _reference, transcoder
from connector.events.plan import ColumnOptions
from connector.model.tables import ColumnType
from connector.model.wal import TransactionInfo
from tests.support import wire
from tests.support.twins import (
    CONNECT_ENCODINGS,
    LONGS,
    NATIVE_ENCODINGS,
    TYPES,
    Twins,
    agree_on_fingerprints,
    changes,
    debezium_changes,
    debezium_plan,
    flat_changes,
    plan_for,
    plans,
    texts,
)


def test_the_compiled_transcoder_is_the_one_in_use():
    assert transcoder.COMPILED
    assert transcoder.Transcoder is _compiled.Transcoder


@pytest.mark.parametrize("encoding", NATIVE_ENCODINGS)
def test_valid_messages(encoding):
    outcomes = Counter()

    @settings(max_examples=1000)
    @given(changes(encoding), st.tuples(st.none() | st.integers(0, 2**32 - 1), LONGS, LONGS, LONGS), LONGS)
    def check(change, transaction, number):
        plan, message = change
        outcome = Twins(plan).agree(message, TransactionInfo(*transaction), (number, number // 3, number // 7))
        outcomes[type(outcome)] += 1

    check()
    assert outcomes[list] > 2 * outcomes[str] > 0, "most examples must give records, and some an error"


@pytest.mark.parametrize(
    "encoding", [pytest.param(each, marks=() if each == "json" else pytest.mark.long) for each in CONNECT_ENCODINGS]
)
def test_valid_and_garbled_messages_in_debeziums_format(encoding):
    outcomes, counts, lsns = Counter(), st.integers(0, 2**32 - 1), st.integers(0, 2**63 - 1)
    origins, orders = st.none() | st.tuples(st.text("aé", max_size=3), lsns), st.none() | st.tuples(counts, counts)
    stamps = st.builds(TransactionInfo, counts, st.integers(0, 2**52), LONGS, LONGS, lsns, origins, orders)

    @settings(max_examples=600 if encoding == "avro" else 300)
    @given(debezium_changes(encoding), stamps, lsns, st.randoms(use_true_random=True))
    def check(change, transaction, lsn, random):
        plan, message = change
        twins = Twins(plan)
        outcome = twins.agree(message, transaction, (lsn, 0, lsn % 2**42))
        outcomes[type(outcome)] += 1
        if not isinstance(outcome, str):
            new = pgoutput.rows(message, plan.width)[2] or [None] * plan.width
            twins.agree_on_rows([copy_line(value if isinstance(value, bytes) else None for value in new)] * 2)
        for _ in range(10):
            garbled = bytearray(message)
            garbled[random.randrange(25, len(garbled))] = random.choice(b"0189-+.:e {BN\xff")
            twins.agree(bytes(garbled))

    check()
    assert outcomes[list] > 2 * outcomes[str]


@pytest.mark.parametrize(
    ("format_", "encoding"),
    [*(("native", name) for name in NATIVE_ENCODINGS), *(("debezium", name) for name in CONNECT_ENCODINGS)],
)
def test_flat_rows(format_, encoding):
    outcomes, counts = Counter(), st.integers(0, 2**32 - 1)
    origins, orders = st.none() | st.tuples(st.text("aé", max_size=3), counts), st.none() | st.tuples(counts, counts)
    stamps = st.builds(TransactionInfo, st.none() | counts, counts, counts, counts, counts, origins, orders)

    @settings(max_examples=150)
    @given(flat_changes(format_, encoding), stamps.filter(lambda it: it.xid is not None or not it.orders), counts)
    def check(change, transaction, lsn):
        plan, message = change
        twins = Twins(plan)
        outcomes[type(twins.agree(message, transaction, (lsn, 1, 2)))] += 1
        twins.agree_on_rows([b"\t".join([b"1"] * plan.width) + b"\n"])

    check()
    assert outcomes[list] > outcomes[str]


@settings(max_examples=100)
@given(changes())
def test_every_cut_is_an_error(change):
    plan, message = change
    twins = Twins(plan)
    for size in range(len(message)):
        assert "cut short" in twins.agree(message[:size])
    assert "left over" in twins.agree(message + b"\0")


@settings(max_examples=300)
@given(changes(), st.randoms(use_true_random=True))
def test_garbled_messages(change, random):
    plan, message = change
    twins = Twins(plan)
    for _ in range(40):
        garbled = bytearray(message)
        for _ in range(random.randint(1, 3)):
            garbled[random.randrange(25, len(garbled))] = random.choice([random.randrange(256), *b"IUDKONtnu\0"])
        twins.agree(bytes(garbled))


@pytest.mark.long
@pytest.mark.parametrize("type_", TYPES, ids=lambda type_: (type_.element or type_).declared)
@settings(max_examples=25)
@given(data=st.data(), random=st.randoms(use_true_random=True))
def test_garbled_values(type_, data, random):
    text = data.draw(texts(type_))
    all_twins = [Twins(plan_for([type_], width, encoding=each)) for width in (0, 1) for each in NATIVE_ENCODINGS]
    for _ in range(40):
        garbled = bytearray(text)
        for _ in range(random.randint(1, 3)):
            at = random.randint(0, len(garbled))
            noise = bytes(random.choices(b'0019-+.,:;e {}[]="\\$xBCN\0\n\x80\xc3\xed\xf4', k=random.randint(0, 2)))
            garbled[at : at + random.randint(0, 2)] = noise
        for twins in all_twins:
            twins.agree(wire.xlog(1, wire.insert(1, [bytes(garbled)])))


def test_utf8_is_judged_alike_at_every_boundary():
    twins = Twins(plan_for([ColumnType("text", "text")]))
    edges = [0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    for lead in (0x80, 0xC1, 0xC2, 0xDF, 0xE0, 0xE1, 0xED, 0xEF, 0xF0, 0xF3, 0xF4, 0xF5):
        for second in edges:
            for rest in (b"", b"\x80", b"\x80\xbf", b"\xc0\x80", b"\x80\x7f"):
                twins.agree(wire.xlog(1, wire.insert(1, [b"1234567" + bytes([lead, second]) + rest])))


def test_a_real_is_rounded_once():
    plan = plan_for([ColumnType("real", "float4")])
    ((_, value, _, _),) = Twins(plan).agree(wire.xlog(1, wire.insert(1, [b"7.038531e-26"])))
    event = fastavro.schemaless_reader(io.BytesIO(value[5:]), json.loads(plan.value.schema_text))
    assert struct.pack(">f", event["after"]["c0"]).hex() == "15ae43fd"  # through a double, it ends in fe


def test_a_double_is_the_nearest_also_at_and_beside_a_tie():
    twins, random = Twins(plan_for([ColumnType("double precision", "float8")])), Random(1)
    for _ in range(5000):
        # An odd number of 54 bits lies halfway between two doubles, and so does its product with a power of two.
        tie = Decimal(random.getrandbits(53) | 2**53 | 1) * Decimal(2) ** random.randint(-3, 9)
        last_place = Decimal(1).scaleb(tie.adjusted() - 18)
        any_number = Decimal(random.randrange(10 ** random.randint(1, 20))).scaleb(-random.randint(0, 19))
        for number in (tie, tie - last_place, tie + last_place, any_number, -any_number):
            text = f"{number:f}"
            ((_, value, _, _),) = twins.agree(wire.xlog(1, wire.insert(1, [text.encode()])))
            assert struct.pack("<d", float(text)) in value, text


def test_large_values_and_truncates():
    plan = plan_for([ColumnType("text", "text"), ColumnType("text[]", "", element=ColumnType("text", "text"))])
    twins = Twins(plan)
    for size in (1_000_000, 3, 200_000):
        elements = b",".join([b'"a b"'] * (size // 10) + [b'"%s"' % (b"\xff" * size)])
        assert len(twins.agree(wire.xlog(1, wire.insert(1, [b"x" * size, b"{%s}" % elements])))) == 1
    ours, theirs = [], []
    _compiled.Transcoder(plan).truncate(TransactionInfo(1, 2, 3, 4), 5, 6, 7, ours)
    _reference.Transcoder(plan).truncate(TransactionInfo(1, 2, 3, 4), 5, 6, 7, theirs)
    assert ours == theirs != []


@settings(max_examples=200)
@given(st.data(), st.lists(st.sampled_from(TYPES), min_size=1, max_size=3))
def test_fetched_values(data, types):
    fetched = {at: data.draw(st.none() | texts(type_)) for at, type_ in enumerate(types) if data.draw(st.booleans())}
    message = wire.xlog(1, wire.update(1, [wire.UNCHANGED] * len(types)))
    assert Twins(data.draw(plans(types, 0))).agree(message, fetched=fetched)


def copy_line(values):
    escapes = {b"\\": rb"\\", b"\t": rb"\t", b"\n": rb"\n", b"\r": rb"\r", b"\b": rb"\b", b"\f": rb"\f", b"\v": rb"\v"}

    def escaped(value):
        return b"".join(escapes.get(bytes([byte]), bytes([byte])) for byte in value)

    return b"\t".join(rb"\N" if value is None else escaped(value) for value in values) + b"\n"


@settings(max_examples=300)
@given(st.data(), st.lists(st.sampled_from(TYPES), min_size=1, max_size=4), st.randoms(use_true_random=True))
def test_a_line_of_copy_is_read_like_a_message_and_may_be_garbled(data, types, random):
    twins = Twins(data.draw(plans(types, data.draw(st.integers(0, 1)))))
    values = [data.draw(texts(type_) | st.none()) for type_ in types]
    line = copy_line(values)
    read, streamed = (
        twins.agree_on_rows([line]),
        twins.agree(wire.xlog(1, wire.insert(1, values)), TransactionInfo(None, 1, 2, 3), (0, 5, 6)),
    )
    if isinstance(streamed, str):
        assert read == streamed
    else:
        ((topic, value, key, partition),) = streamed
        before, _, after = value.rpartition(b"\x00\x0a\x02c\x0c")
        assert read == [(topic, before + b"\x00\x0a\x02r\x0c" + after, key, partition)]
        assert twins.agree_on_rows([line], {key}) == ([] if key else read)
    for _ in range(30):
        garbled, at = bytearray(line), random.randrange(len(line))
        garbled[at : at + random.randint(0, 2)] = random.choices(b"\\\t\nNnx0\0", k=random.randint(0, 2))
        twins.agree_on_rows([line, bytes(garbled)])


@pytest.mark.parametrize("format_", ["native", "debezium"])
@settings(max_examples=60)
@given(data=st.data(), type_=st.sampled_from(TYPES), rule=st.tuples(st.booleans(), st.sampled_from([None, "7"])))
def test_a_nullified_column_is_null_whatever_it_holds(format_, data, type_, rule):
    """`rule` has NOT NULL and the default."""
    options = {"c1": ColumnOptions(nullified=True)}
    if format_ == "native":
        plan = plan_for([ColumnType("integer", "int4"), type_], key_width=1, column_options=options)
    else:
        plan = debezium_plan([type_], rules=[rule], keyed=True, column_options=options)
    twins = Twins(plan)

    def records(value):
        row = [b"1", value]
        messages = wire.insert(1, row), wire.update(1, row, row, b"O"), wire.delete(1, row, b"O")
        return [*(twins.agree(wire.xlog(1, each)) for each in messages), twins.agree_on_rows([copy_line(row)])]

    of_null = records(None)
    assert records(data.draw(texts(type_))) == of_null
    unchanged = twins.agree(wire.xlog(1, wire.update(1, [b"1", wire.UNCHANGED])))
    for (_, value, *_), *_ in (*of_null, unchanged):
        event = fastavro.schemaless_reader(io.BytesIO(value[5:]), json.loads(plan.value.schema_text))
        assert all(row.get("c1") is None for row in (event["before"], event["after"]) if row)


@pytest.mark.long
@pytest.mark.parametrize(
    "events", [changes(), changes("json"), debezium_changes("json-with-schema")], ids=["avro", "json", "with-schema"]
)
@settings(max_examples=300)
@given(data=st.data(), seed=st.integers(0, 2**32 - 1), random=st.randoms(use_true_random=True))
def test_fingerprints_of_whole_and_garbled_events(events, data, seed, random):
    plan, message = data.draw(events)
    records = Twins(plan).agree(message)
    for _, value, *_ in records if isinstance(records, list) else ():
        if value:
            assert chr(agree_on_fingerprints(plan, value, seed)[0]) in "cud"
            for _ in range(20):
                at = random.randrange(len(value))
                noise = random.choice(
                    [random.randbytes(random.randint(0, 2)), bytes(random.choices(b'{}[]",: \\1', k=1))]
                )
                agree_on_fingerprints(plan, value[:at] + noise + value[at + 1 :], seed)
