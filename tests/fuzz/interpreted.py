"""The parsers that are written in Python. Each must give a result or its stated error, and nothing else."""

import json
import re
import tempfile
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from connector import pgoutput
from connector.commands.import_debezium.config import imported
from connector.commands.import_debezium.file import read_properties
from connector.config import ConfigFile, Settings, patterns, topic_names
from connector.errors import BadEvent, Fatal, MalformedMessage
from connector.events import flat_summary, pg_text
from connector.events.envelopes.debezium import defaults, geometry, types
from connector.events.key_reader import KeyReader
from connector.events.outbox_message import OutboxMessageReader
from connector.model import key_values
from connector.model.names import TableName
from connector.model.tables import Column, ColumnType
from connector.model.wal import Lsn, TransactionInfo
from connector.state import held_records
from tests.fuzz import compiled
from tests.fuzz.case import VALUES, Case
from tests.support import twins, wire

ROOT = Path(__file__).parents[2]
CONNECTOR = {
    "name": "shop",
    "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
    "database.hostname": "db",
    "database.dbname": "shop",
    "topic.prefix": "shop",
    "table.include.list": "public.a,sales\\..*",
    "column.exclude.list": "public.a.b",
    "transforms": "unwrap,route",
    "transforms.unwrap.type": "io.debezium.transforms.ExtractNewRecordState",
    "transforms.unwrap.add.fields": "op,source.ts_ms:at",
    "transforms.route.type": "org.apache.kafka.connect.transforms.RegexRouter",
    "transforms.route.regex": "shop\\.(?<rest>.*)",
    "transforms.route.replacement": "$1",
}
RARE_VALUES = [
    *(b"(1,2)", b"<(1,2),3>", b"{1,2,3}", b"[(0,0),(1,1)]", b"((0,0),(1,1),(1,0))", b"(1,1),(0,0)", b"{1:1,3:2}/5"),
    *(b"0101000020E6100000000000000000F03F0000000000000040", b'"a"=>"b", "c"=>NULL', b"0101", b"P1Y2M3DT4H5M6.7S"),
    b"01:02:03+05:30",
]


def _allowing(error, function):
    def check(body):
        with suppress(error):
            function(body)

    return check


def _as_text(function):
    return lambda body: function(body.decode(errors="replace"))


def messages():
    """pgoutput's other messages, and those of outbox events."""
    relation = wire.relation(1, "s", "t", [(1, "id", 23, -1)])
    payloads = [relation, wire.begin(9), wire.commit(9, 10), wire.truncate(1, 2), b"P" + bytes(29) + b"gid\0"]
    payloads += [b"M\1" + bytes(8) + b"prefix\0\0\0\0\1x", b"O" + bytes(8) + b"name\0", b"Y\0\0\0\1s\0t\0"]
    examples = [wire.keepalive(1), *(wire.xlog(1, payload) for payload in payloads)]
    names = "begin commit_end_lsn stream_start stream_abort transaction_end logical_message origin keepalive relation"
    parsers = [getattr(pgoutput, name) for name in (*names.split(), "type_", "truncate")]
    cases = [Case(_allowing(MalformedMessage, parser), examples) for parser in parsers]

    event = b'{"id":"e","aggregatetype":"order","aggregateid":7,"payload":{"a":[{"b":1},{"c":null}],"d":"{}"}}'
    minimal = {"name": "n", "postgres": {"dsn": "unused"}, "kafka": {"bootstrap_servers": "unused"}}
    choices = [("native", "json", "raw"), *product(["debezium"], ["json", "json-with-schema"], ["encoded", "expanded"])]
    for format_, encoding, payload_format in choices:
        chosen = {"format": format_, "encoding": encoding, "outbox_messages": {"payload_format": payload_format}}
        reader = OutboxMessageReader(Settings.model_validate(minimal | chosen))
        cases.append(Case(_allowing(BadEvent, reader.event), [event]))
    return cases


def values():
    """The types that Debezium's format converts in Python, and the defaults of columns."""
    bases = [*geometry.GEOMETRY, "hstore", "varbit", "bit", "interval", "timetz", "numeric", "money", "timestamp"]
    cases = []
    for base, modes in product(bases, [types.Modes(hstore="map", interval="string", in_avro=False), *compiled.MODES]):
        type_ = ColumnType(base, base, 2 if base == "money" else -1)
        mapping = types.mapping(type_, (), modes)

        def default(text, type_=type_, mapping=mapping):
            return defaults.schema_default(Column("c", type_, default=text), mapping)

        examples = VALUES + RARE_VALUES
        cases.append(Case(_allowing(pg_text.Unreadable, partial(pg_text.read_value, mapping.codec)), examples))
        cases.append(Case(_as_text(default), [b"'%s'::x" % value for value in examples]))
    return cases


def records():
    """What is read back from Kafka: keys, events, headers and held changes."""
    cases = []
    keyed = [twins.plan_for([type_, twins.TEXT], 2, encoding=n) for type_ in twins.SCALARS for n in ("avro", "json")]
    keyed += [twins.debezium_plan([type_], keyed=True, encoding="string") for type_ in twins.SCALARS]
    for plan in keyed:
        is_string = plan.value.encoding.name == "string"
        rows = ([b"1", value] if is_string else [value, b"x"] for value in VALUES)
        outcomes = (twins.Twins(plan).agree(wire.xlog(1, wire.insert(1, row))) for row in rows)
        examples = [records[0] for records in outcomes if not isinstance(records, str)]
        cases.append(Case(partial(KeyReader(plan.key, 3).gives_again, width=2), [each[2] for each in examples]))
        if is_string:
            read = partial(plan.value.encoding.read_event, schema_of=None, fields=["c0", "c1"])
            cases.append(Case(_allowing(ValueError, read), [each[1] for each in examples]))

    def event_header(body):
        flat_summary.event_of([("walferry.event", body)])

    def key_value(body):
        assert b"\0" in body or key_values.to_bytes(key_values.to_text(body)) == body

    changes = held_records.HeldChanges(0, TransactionInfo(1, 2, 3, 4, 5, ("origin", 6)), 0, [b"a", b"bc"])
    held = [value for _, value, *_ in held_records.records("held", "id", changes, 1000)]
    return [
        *cases,
        *[Case(event_header, [b'{"op":"u","txId":758}']), Case(key_value, VALUES)] * 4,
        *[Case(_allowing(Fatal, lambda body: held_records.EntryReader("held").take(body)), held)] * 8,
    ]


def config():
    def load(body):
        if b"file:" not in body:  # it would read any file of this machine
            ConfigFile(Path("walferry.yaml"), body).settings()

    def match(text):
        patterns.pattern(text).matches(TableName("public", "größe_1"))

    def route(text):
        regex, _, template = text.partition("\n")
        topic_names.check_template(template, topic_names.groups(regex))
        if topic_names.matches(regex, "shop.public.t"):
            topic_names.replaced("shop.public.t", regex, template)

    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    base = "name: n\npostgres: {dsn: x}\nkafka: {bootstrap_servers: x}\nencoding: json\n"
    configs = [(base + example).encode() for example in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL)]
    names = [b'"a.b".c*', rb"/(?!tmp_)public\.[\w-]{1,9}(a|b)+?\d/"]
    return [
        Case(_allowing(Fatal, load), [*configs, (base + "tables: [&a t, *a, '${A:-b}']").encode()]),
        Case(_allowing(ValueError, _as_text(match)), names),
        Case(_allowing(ValueError, _as_text(route)), [b"shop\\.(?P<s>\\w+)\\.(.*)\n{s}-{2}"]),
        Case(_allowing(ValueError, _as_text(Lsn.parse)), [b"0/16B3748"]),
    ]


def importer():
    folder = tempfile.TemporaryDirectory()

    def import_file(body):
        (file := Path(folder.name) / "connector").write_bytes(body)
        imported(read_properties(file), None, None, {})

    lines = "".join(f"{name}={value}\n" for name, value in CONNECTOR.items()).replace("\\", "\\\\")
    resource = {"kind": "KafkaConnector", "spec": {"class": CONNECTOR["connector.class"], "config": CONNECTOR}}
    files = [json.dumps(CONNECTOR), json.dumps(resource), lines, re.sub(r"(?m)^(?=.)", "debezium.source.", lines)]
    return [Case(_allowing(Fatal, import_file), [file.encode() for file in files])]
