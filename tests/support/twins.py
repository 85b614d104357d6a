"""Plans and values for the compiled transcoder and its readable twin, and a way to call both."""

import json
from dataclasses import replace
from decimal import Decimal
from types import SimpleNamespace
from typing import get_args

from hypothesis import strategies as st

from connector import pgoutput
from connector._native import transcoder as _compiled
from connector.config.added_fields import PATHS
from connector.config.table_settings import DeleteMode, FlattenSettings, OutboxSettings
from connector.errors import Fatal
from connector.events import _reference, _stream_encoder
from connector.events.encodings import Encodings
from connector.events.encodings.avro import _fingerprints as avro_fingerprints
from connector.events.encodings.avro.decode_plan import decode_plan
from connector.events.encodings.avro.encoding import CONNECT_AVRO, NATIVE_AVRO
from connector.events.encodings.json import _fingerprints as json_fingerprints
from connector.events.encodings.json.encoding import Json
from connector.events.encodings.json.text import quoted
from connector.events.encodings.string import JavaText
from connector.events.envelopes.debezium.format import Debezium
from connector.events.envelopes.debezium.types import Modes
from connector.events.envelopes.flat import flattened
from connector.events.envelopes.native.format import Native
from connector.events.envelopes.outbox import OutboxLayout
from connector.events.plan import ColumnOptions, EncodingPlan, OutboxTopic
from connector.events.runs import RunStart
from connector.model.names import TableName
from connector.model.tables import Column, ColumnType, ReplicaIdentity, RowType
from connector.model.wal import LSN_END, TransactionInfo
from connector.tables.counts import TableCounts
from tests.support import wire

NATIVE_ENCODINGS = {"avro": NATIVE_AVRO, "json": Json()}
CONNECT_ENCODINGS = {
    "avro": CONNECT_AVRO,
    "json": Json(like_connect=True),
    "numeric": Json(like_connect=True, decimals_are_numbers=True),
    "json-with-schema": Json(like_connect=True, carries_schema=True),
    "string": JavaText(),
}
STREAM_ENCODERS = _compiled.StreamEncoder, _stream_encoder.StreamEncoder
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
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda parts: st.lists(parts, max_size=2) | st.dictionaries(st.text(max_size=2), parts, max_size=2),
    max_leaves=4,
)
JSON_TEXTS = st.builds(json.dumps, DOCUMENTS, ensure_ascii=st.booleans(), indent=st.sampled_from([None, 1]))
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
    ColumnType("json", "json"): JSON_TEXTS,
    ColumnType("uuid", "uuid"): st.uuids().map(str),
    ColumnType("vector", "vector"): st.lists(float_texts(32), min_size=1, max_size=4).map(
        lambda xs: f"[{','.join(xs)}]"
    ),
    **{
        numeric(*limits): numeric_texts(*limits)
        for limits in [(10, 2), (18, 0), (19, 3), (50, 20), (3, -2), (2, 5), (12, 10), (30, 25)]
    },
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

    def as_element(text):
        bare = text and text != b"NULL" and not set(text) & set(b'{}",; \\')
        return text if bare else b'"' + text.replace(b"\\", b"\\\\").replace(b'"', b'\\"') + b'"'

    def braces(items, least):
        return st.lists(items, min_size=least, max_size=3).map(lambda xs: b"{%s}" % delimiter.join(xs))

    delimiter, elements = type_.element.delimiter.encode(), texts(type_.element).map(as_element) | st.just(b"NULL")
    return braces(elements, 0) | braces(braces(elements, 1), 1) | braces(elements, 1).map(b"[0:2]=".__add__)


def plan_for(types, key_width=0, partitions=12, column_options=None, doubts=False, encoding="avro"):
    columns = tuple(Column(f"c{at}", type_) for at, type_ in enumerate(types))
    row_type = RowType(1, TableName("sché", "t"), ReplicaIdentity.DEFAULT, columns)
    key = row_type.column_names[:key_width][::-1]
    format_ = Native(Encodings(*[NATIVE_ENCODINGS[encoding]] * 2))
    key_layout = format_.key_layout(format_.first_key_schema("p.t", row_type, key, {}), row_type, key) if key else None
    value = format_.value_layout("p.t", row_type, column_options or {})
    return EncodingPlan("p.t", partitions, "db", row_type.name, len(types), value, 70_000, key_layout, 3, doubts)


def debezium(encoding, modes=Modes()):  # noqa: B008
    encodings = Encodings(*[CONNECT_ENCODINGS[encoding]] * 2)
    return Debezium(modes, "p", encodings, encodings)


def debezium_plan(types, modes=Modes(), rules=(), keyed=False, column_options=None, encoding="avro"):  # noqa: B008
    """`rules` has NOT NULL and the default of each column. A key is a further column, in front."""
    rules = [*[(True, None)] * keyed, *(rules or [(False, None)] * len(types))]
    types = [*[ColumnType("integer", "int4")] * keyed, *types]
    columns = tuple(Column(f"c{at}", type_, False, *rules[at]) for at, type_ in enumerate(types))
    row_type, format_ = RowType(1, TableName("sché", "t"), ReplicaIdentity.DEFAULT, columns), debezium(encoding, modes)
    key = format_.key_layout(format_.first_key_schema("p.t", row_type, ["c0"], {}), row_type, ["c0"]) if keyed else None
    value = format_.value_layout("p.t", row_type, column_options or {})
    return EncodingPlan("p.t", 12, "db", row_type.name, len(types), value, 70_000, key, 3)


TEXT, INT, TIME = ColumnType("text", "text"), ColumnType("integer", "int4"), ColumnType("timestamp", "timestamp")
FORMATS = {
    **{f"native {name}": Native(Encodings(each, each)) for name, each in NATIVE_ENCODINGS.items()},
    **{name: debezium(name) for name in CONNECT_ENCODINGS},
}


def row_type(types):
    columns = tuple(Column(f"c{at}", type_) for at, type_ in enumerate(types))
    return RowType(1, TableName("s", "t"), ReplicaIdentity.DEFAULT, columns)


def outbox_twins(format_, types, payload_format, **options):
    """The columns are the route, the id, the key and the payload, and then any others."""
    names = {"route_by": "c0", "id": "c1", "key": "c2", "payload": "c3"}
    rows = row_type([TEXT, *types])
    layout = OutboxLayout(format_, OutboxSettings(**names, **options), payload_format, "p.s.t", rows, {})
    outbox = layout.plan()
    value_frame = layout.value_frame(outbox.value, layout.value_schema(outbox.value, "r"), 9)
    outbox.topics[b"r"] = OutboxTopic("e.r", 3, outbox.key.encoding.framing(outbox.key.schema_text, 8), value_frame)
    no_value = format_.value_layout("p.s.t", replace(rows, columns=()), {})
    return Twins(EncodingPlan("", 1, "db", rows.name, len(rows.columns), no_value, 0, None, 0, outbox=outbox))


MODES = st.builds(
    Modes,
    decimal=st.sampled_from(["precise", "double", "string"]),
    time=st.sampled_from(["adaptive", "microseconds", "nanoseconds", "connect", "isostring"]),
    binary=st.sampled_from(["bytes", "base64"]),
    tombstones=st.booleans(),
    extended_headers=st.booleans(),
)


@st.composite
def debezium_changes(draw, encoding="avro"):
    types, keyed = draw(st.lists(st.sampled_from(TYPES), min_size=1, max_size=3)), draw(st.booleans())
    rules = [(draw(st.booleans()), draw(st.sampled_from([None, "now()"]))) for _ in types]

    def row():
        values = [draw(st.one_of(*[texts(type_)] * 4, st.sampled_from([None, wire.UNCHANGED]))) for type_ in types]
        return [draw(st.sampled_from([b"1", b"2"]))] * keyed + values

    new, old, kind = row(), row(), draw(st.sampled_from([b"K", b"O"]))
    payload = draw(st.sampled_from([wire.insert(1, new), wire.update(1, new, old, kind), wire.delete(1, old, kind)]))
    return debezium_plan(types, draw(MODES), rules, keyed, encoding=encoding), wire.xlog(100, payload)


@st.composite
def plans(draw, types, key_width, encoding="avro"):
    column_options = {}
    for at, type_ in enumerate(types):
        special = [ColumnOptions(excluded=True), ColumnOptions(mask_secret=b"secret"), ColumnOptions(as_="text")]
        special += [ColumnOptions(as_="millis")] * 5 * type_.base.startswith("timestamp")
        column_options[f"c{at}"] = draw(st.sampled_from([ColumnOptions()] * 8 + special))
    return plan_for(types, key_width, draw(st.integers(1, 50)), column_options, draw(st.booleans()), encoding)


@st.composite
def changes(draw, encoding="avro"):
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
    return draw(plans(types, key_width, encoding)), wire.xlog(100, payload)


@st.composite
def flat_changes(draw, format_, encoding):
    plan, message = draw((changes if format_ == "native" else debezium_changes)(encoding))
    paths = st.lists(st.sampled_from(PATHS[format_]), max_size=4, unique=True)
    modes = [mode for mode in get_args(DeleteMode) if format_ == "debezium" or "null" not in mode]
    flatten = FlattenSettings(deletes=draw(st.sampled_from(modes)), fields=draw(paths), headers=draw(paths))
    return replace(plan, value=flattened(plan.value, flatten, plan.table)), message


class Twins:
    def __init__(self, plan):
        self._plan = plan
        self._transcoders = _compiled.Transcoder(plan), _reference.Transcoder(plan)

    def agree(self, message, transaction=TransactionInfo(7, 1, 2, 3), numbers=(4, 5, 6), fetched=None):  # noqa: B008
        """The records, or the error's text."""
        outcome = self._both(lambda twin, out: twin.change(message, transaction, *numbers, out, fetched))
        if message[25:26] == b"U" and not isinstance(outcome, str):
            self._both(lambda twin, _: twin.lacking(message))
        return self.agree(message, transaction, numbers, {}) if outcome == [] and fetched is None else outcome

    def agree_on_stream(self, messages, events=None):
        """The run and its records, for messages that start with a Begin. The table's OID is 1."""
        outcomes = []
        for transcoder, stream_encoder in zip(self._transcoders, STREAM_ENCODERS, strict=True):
            batch = SimpleNamespace(records=[], records_max=100, room_bytes=10**6)
            capture = SimpleNamespace(counts=TableCounts())
            encoder = SimpleNamespace(destination="p.t", transcoder=transcoder, plan=self._plan, capture=capture)
            twin = stream_encoder(batch, SimpleNamespace(tasks=()), lambda *_: {0: b"1"}, events, 2, 10**5)
            outcomes.append((twin.run(messages, 0, RunStart(None), {1: encoder}, {2}, LSN_END, 6), batch.records))
        assert outcomes[0] == outcomes[1]
        assert (_compiled.tags(messages), _compiled.without_xids(messages)) == (
            pgoutput.tags(messages),
            pgoutput.without_xids(messages),
        )
        return outcomes[0]

    def agree_on_rows(self, lines, skipped=()):
        """Also when the position is added in a second step."""
        at = TransactionInfo(None, 1, 2, 3), 5, 6
        whole = self._both(lambda twin, out: twin.rows(lines, *at, out, skipped))
        if not self._plan.outbox:
            assert whole == self._both(lambda t, out: t.positioned_rows(t.unpositioned_rows(lines), *at, out, skipped))
        return whole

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


def agree_on_fingerprints(plan, value, seed):
    """The summary, or None for what is no event."""
    outcomes, fields, encoding = [], [field.name for field in plan.value.fields], plan.value.encoding
    if encoding.name == "avro":
        twins = _compiled.AvroFingerprinter, avro_fingerprints.Fingerprinter
        arguments = decode_plan(plan.value.schema_text, fields), seed
    else:
        twins = _compiled.JsonFingerprinter, json_fingerprints.Fingerprinter
        arguments = [quoted(name).encode() for name in fields], seed, encoding.carries_schema
    for twin in twins:
        try:
            outcomes.append(twin(*arguments).read(value))
        except ValueError:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]
    return outcomes[0]
