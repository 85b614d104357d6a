"""The compiled transcoder and its readable twin give the same bytes and the same errors."""

import io
import json
import struct
from collections import Counter
from decimal import Decimal

import fastavro
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from connector.avro import _compiled, _reference, encode, schema
from connector.avro.plan import Plan
from connector.avro.schema import Treatment
from connector.errors import Fatal
from connector.model import Column, ColumnType, Identity, Shape, Stamp, TableName
from tests.support import wire

LONGS = st.integers(-(2**63), 2**63 - 1)


def numeric(precision, scale):
    return ColumnType("numeric", "numeric", (precision << 16 | scale & 0x7FF) + 4)


def numeric_texts(precision, scale):
    unscaled = st.integers(-(10**precision) + 1, 10**precision - 1) | st.sampled_from([0, 1, -1, 127, 128, -128, -129])
    return unscaled.map(lambda number: format(Decimal(f"{number}e{-scale}"), "f")) | st.just("NaN")


def float_texts(width):
    finite = st.floats(width=width, allow_nan=False, allow_infinity=False).map(repr)
    odd = st.from_regex(r"-?[0-9]{1,12}(\.[0-9]{1,20})?(e[+-][0-9]{1,3})?", fullmatch=True)
    return finite | odd | st.sampled_from(["NaN", "Infinity", "-Infinity", "7.038531e-26", "3.4028236e+38"])


def dated(template):
    years = st.integers(1, 2100) | st.sampled_from([1, 4714, 9999, 10000, 294247, 294276, 5874897])
    days = st.builds("{:04}-{:02}-{:02}".format, years, st.integers(1, 12), st.integers(1, 31))
    finite = st.builds(template.format, day=days, time=TIMES, era=st.sampled_from(["", "", " BC"]))
    return finite | st.sampled_from(["infinity", "-infinity"])


TIMES = st.times().map(lambda time: f"{time:%H:%M:%S.%f}".rstrip("0").rstrip(".")) | st.just("24:00:00")
MONEY = LONGS.map(lambda cents: f"{'-' * (cents < 0)}${abs(cents) // 100:,}.{abs(cents) % 100:02}")
STRINGS = st.text(max_size=30).map(str.encode) | st.binary(max_size=12) | st.just(b"NULL")
SCALARS = {
    ColumnType("boolean", "bool"): st.sampled_from("tf"),
    ColumnType("integer", "int4"): st.integers(-(2**31), 2**31 - 1).map(str),
    ColumnType("bigint", "int8"): LONGS.map(str),
    ColumnType("real", "float4"): float_texts(32),
    ColumnType("double precision", "float8"): float_texts(64),
    ColumnType("money", "money", 2): MONEY,
    ColumnType("date", "date"): dated("{day}{era}"),
    ColumnType("time", "time"): TIMES,
    ColumnType("timestamp", "timestamp"): dated("{day} {time}{era}"),
    ColumnType("timestamptz", "timestamptz"): dated("{day} {time}+00{era}"),
    ColumnType("bytea", "bytea"): st.binary(max_size=20).map(lambda data: "\\x" + data.hex()),
    ColumnType("uuid", "uuid"): st.uuids().map(str),
    ColumnType("vector", "vector"): st.lists(float_texts(32), min_size=1, max_size=4).map(
        lambda xs: f"[{','.join(xs)}]"
    ),
    **{numeric(*limits): numeric_texts(*limits) for limits in [(10, 2), (18, 0), (19, 3), (50, 20), (3, -2), (2, 5)]},
}
SCALARS = {type_: texts.map(str.encode) for type_, texts in SCALARS.items()} | {
    ColumnType("text", "text"): STRINGS,
    ColumnType("box", "box", delimiter=";"): STRINGS,
}
ARRAYS = [ColumnType("array", "", element=element) for element in SCALARS]
TYPES = [*SCALARS, *ARRAYS, ColumnType("array of a domain over an array", "", element=ARRAYS[1])]


def texts(type_):
    if not type_.element:
        return SCALARS[type_]

    def quoted(text):
        bare = text and text != b"NULL" and not set(text) & set(b'{}",; \\')
        return text if bare else b'"' + text.replace(b"\\", b"\\\\").replace(b'"', b'\\"') + b'"'

    def braces(items, least):
        return st.lists(items, min_size=least, max_size=3).map(lambda xs: b"{%s}" % delimiter.join(xs))

    delimiter, elements = type_.element.delimiter.encode(), texts(type_.element).map(quoted) | st.just(b"NULL")
    return braces(elements, 0) | braces(braces(elements, 1), 1) | braces(elements, 1).map(b"[0:2]=".__add__)


def plan_for(types, key_width=0, partitions=12, treatments=None, doubts=False):
    columns = tuple(Column(f"c{at}", type_) for at, type_ in enumerate(types))
    shape = Shape(1, TableName("sché", "t"), Identity.DEFAULT, columns)
    key = shape.column_names[:key_width][::-1]
    key_layout = schema.key_layout(schema.first_key_schema("p.t", shape, key, {}), shape, key) if key else None
    value = schema.value_layout("p.t", shape, treatments or {})
    return Plan("p.t", partitions, "db", shape.name, len(types), value, 70_000, key_layout, 3, doubts)


@st.composite
def plans(draw, types, key_width):
    treatments = {}
    for at, type_ in enumerate(types):
        special = [Treatment(excluded=True), Treatment(mask_secret=b"secret"), Treatment(as_="text")]
        special += [Treatment(as_="millis")] * 5 * type_.base.startswith("timestamp")
        treatments[f"c{at}"] = draw(st.sampled_from([Treatment()] * 8 + special))
    return plan_for(types, key_width, draw(st.integers(1, 50)), treatments, draw(st.booleans()))


@st.composite
def changes(draw):
    types = draw(st.lists(st.sampled_from(TYPES), min_size=1, max_size=4))
    key_width = draw(st.integers(0, min(2, len(types))))

    def row():
        holes = st.sampled_from([None, wire.UNCHANGED])
        return [draw(holes if draw(st.integers(0, 9)) == 5 else texts(type_)) for type_ in types]

    new, old_kind = row(), draw(st.sampled_from([b"K", b"O"]))
    match draw(st.sampled_from(["insert", "update", "update with the same key", "update with an old row", "delete"])):
        case "insert":
            payload = wire.insert(1, new)
        case "update":
            payload = wire.update(1, new)
        case "update with the same key":
            payload = wire.update(1, new, new[:key_width] + row()[key_width:], old_kind)
        case "update with an old row":
            payload = wire.update(1, new, row(), old_kind)
        case "delete":
            payload = wire.delete(1, new, old_kind)
    return draw(plans(types, key_width)), wire.xlog(100, payload)


class Twins:
    def __init__(self, plan):
        self._transcoders = _compiled.Transcoder(plan), _reference.Transcoder(plan)

    def agree(self, message, stamp=Stamp(7, 1, 2, 3), numbers=(4, 5, 6), fetched=None):  # noqa: B008
        """The records, or the error's text."""
        outcome = self._both(lambda twin, out: twin.change(message, stamp, *numbers, out, fetched))
        return self.agree(message, stamp, numbers, {}) if outcome == [] else outcome

    def agree_on_rows(self, lines, skipped=()):
        return self._both(lambda twin, out: twin.rows(lines, Stamp(None, 1, 2, 3), 5, 6, out, skipped))

    def _both(self, call):
        outcomes = []
        for transcoder in self._transcoders:
            records = []
            try:
                outcomes.append((call(transcoder, records), records))
            except Fatal as error:
                assert records == []
                outcomes.append((type(error), str(error)))
        assert outcomes[0] == outcomes[1]
        return outcomes[0][1]


def test_the_compiled_transcoder_is_the_one_in_use():
    assert encode.COMPILED
    assert encode.Transcoder is _compiled.Transcoder


def test_valid_messages():
    outcomes = Counter()

    @settings(max_examples=1000)
    @given(changes(), st.builds(Stamp, st.none() | st.integers(0, 2**32 - 1), LONGS, LONGS, LONGS), LONGS)
    def check(change, stamp, number):
        plan, message = change
        outcomes[type(Twins(plan).agree(message, stamp, (number, number // 3, number // 7)))] += 1

    check()
    assert outcomes[list] > 2 * outcomes[str] > 0, "most examples must give records, and some an error"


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


@pytest.mark.parametrize("type_", TYPES, ids=lambda type_: (type_.element or type_).declared)
@settings(max_examples=25)
@given(data=st.data(), random=st.randoms(use_true_random=True))
def test_garbled_values(type_, data, random):
    text = data.draw(texts(type_))
    as_value, as_key = Twins(plan_for([type_])), Twins(plan_for([type_], key_width=1))
    for _ in range(40):
        garbled = bytearray(text)
        for _ in range(random.randint(1, 3)):
            at = random.randint(0, len(garbled))
            noise = bytes(random.choices(b'0019-+.,:;e {}[]="\\$xBCN\0\n\x80\xc3\xed\xf4', k=random.randint(0, 2)))
            garbled[at : at + random.randint(0, 2)] = noise
        for twins in (as_value, as_key):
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
    event = fastavro.schemaless_reader(io.BytesIO(value[5:]), json.loads(plan.value.schema))
    assert struct.pack(">f", event["after"]["c0"]).hex() == "15ae43fd"  # through a double, it ends in fe


def test_large_values_and_truncates():
    plan = plan_for([ColumnType("text", "text"), ColumnType("text[]", "", element=ColumnType("text", "text"))])
    twins = Twins(plan)
    for size in (1_000_000, 3, 200_000):
        elements = b",".join([b'"a b"'] * (size // 10) + [b'"%s"' % (b"\xff" * size)])
        assert len(twins.agree(wire.xlog(1, wire.insert(1, [b"x" * size, b"{%s}" % elements])))) == 1
    ours, theirs = [], []
    _compiled.Transcoder(plan).truncate(Stamp(1, 2, 3, 4), 5, 6, 7, ours)
    _reference.Transcoder(plan).truncate(Stamp(1, 2, 3, 4), 5, 6, 7, theirs)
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
        twins.agree(wire.xlog(1, wire.insert(1, values)), Stamp(None, 1, 2, 3), (0, 5, 6)),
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
