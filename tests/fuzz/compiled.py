"""The targets in the compiled module. Each input must give the readable twin's records, or the twin's error."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

from connector.config import TableSettings
from connector.config.added_fields import PATHS
from connector.config.table_settings import FlattenSettings
from connector.errors import TableError
from connector.events import column_records
from connector.events.envelopes.debezium.types import Modes
from connector.events.envelopes.flat import flattened
from connector.events.plan import ColumnOptions
from connector.tables.destinations import Destination
from connector.tables.layouts import Layouts
from tests.fuzz.case import VALUES, Case
from tests.support import twins, wire
from tests.support.twins import INT, TEXT, TIME

MODES = [
    Modes(decimal="double", time="connect", binary="base64"),
    Modes(decimal="string", time="isostring", tombstones=False),
    Modes(time="nanoseconds", extended_headers=False),
]
OPTIONS = [ColumnOptions(mask_secret=b"secret"), ColumnOptions(as_="text"), ColumnOptions(excluded=True)]


def plans(connect_encodings=tuple(twins.CONNECT_ENCODINGS)):
    """Of a column of each type and a text, in each format and encoding."""
    for type_, key_width, name in product(twins.TYPES, (0, 1), twins.NATIVE_ENCODINGS):
        yield twins.plan_for([type_, TEXT], key_width, encoding=name)
    for type_, name in product(twins.TYPES, connect_encodings):
        yield twins.debezium_plan([type_, TEXT], encoding=name)


def _inserted(*values):
    return wire.xlog(1, wire.insert(1, values))


def _changes(value):
    update = wire.update(1, [value, wire.UNCHANGED], [value, None])
    return [_inserted(value, b"x"), wire.xlog(1, update), wire.xlog(1, wire.delete(1, [value, None]))]


def _of_messages(plans):
    def check(pair, body):
        pair.agree(body)
        pair.agree_on_stream([wire.xlog(1, wire.begin(9)), body, body, wire.xlog(9, wire.commit(9, 10)), body])

    examples = [message for value in VALUES for message in _changes(value)]
    return [Case(partial(check, twins.Twins(plan)), examples) for plan in plans]


def pgoutput():
    return _of_messages(plans())


def shapes():
    """Flat rows, Debezium's modes, the settings of columns, and other keys and partitions."""

    def shaped():
        for number, plan in enumerate(plans()):
            paths = PATHS["debezium" if plan.value.debezium else "native"]
            deletes = ("tombstone", "rewrite", "rewrite-with-tombstone", "drop")[number // 3 % 4]
            added = [paths[number % len(paths)]]
            flatten = FlattenSettings(deletes=deletes, fields=added, headers=added)
            yield replace(plan, value=flattened(plan.value, flatten, plan.table))
        for type_, modes, name in product(twins.SCALARS, MODES, ("avro", "json")):
            yield twins.debezium_plan([type_, TEXT], modes, encoding=name)
        for type_, name in product(twins.SCALARS, twins.NATIVE_ENCODINGS):
            for options in OPTIONS + [ColumnOptions(as_="millis")] * type_.base.startswith("timestamp"):
                yield twins.plan_for([type_, TEXT], column_options={"c0": options}, encoding=name)
            plan = twins.plan_for([type_, TEXT], 1, encoding=name)
            with suppress(TableError):  # not each type can choose a partition
                fields = column_records.partition_fields(twins.row_type([type_, TEXT]), ["c0", "c1"], {})
                yield replace(plan, partition_by=fields)
            entry = TableSettings(table="t", record_key=["c1", "c0"])
            layouts = Layouts(twins.FORMATS[f"native {name}"], entry, Destination("p", "s.t", "__table"))
            yield replace(plan, record_key=layouts.record_key(twins.row_type([type_, TEXT]), {}))

    return _of_messages(shaped())


def copy():
    examples = [value.replace(b"\\", b"\\\\") + b"\ta\\nb\n" for value in VALUES]
    return [Case(lambda body, pair=pair: pair.agree_on_rows([body]), examples) for pair in map(twins.Twins, plans())]


def array():
    chosen = [twins.plan_for([type_], encoding=name) for type_ in twins.ARRAYS for name in twins.NATIVE_ENCODINGS]
    chosen += [twins.debezium_plan([type_], encoding=name) for type_ in twins.ARRAYS for name in ("numeric", "string")]
    examples = [b'[0:1]={{"%s",NULL},{%s}}' % (value.replace(b"\\", b"\\\\"), value) for value in VALUES]
    return [Case(lambda body, pair=pair: pair.agree(_inserted(body)), examples) for pair in map(twins.Twins, chosen)]


def outbox():
    def check(pair, body):
        values = [*body.split(b"\t"), *[None] * 5][:5]
        pair.agree(_inserted(b"r", *values), numbers=(4, 5, 2**41))

    cases = []
    payloads = [*VALUES, b'{"a":[{"b":1},{"c":null,"b":2.5}],"d":[],"e":"\\ud83d\\ude00"}', b" "]
    examples = [b"1\tkey\t%s\t2020-01-02 03:04:05\t2" % payload for payload in payloads]
    extras = {"timestamp": "c4", "partition": "c5", "headers": ["c2:h", "c4"], "empty_as_tombstone": True}
    payload_formats = "raw", "encoded", "expanded", "expanded-with-nulls"
    payload_types = [type_ for type_ in twins.SCALARS if type_.base in ("text", "json", "bytea")]
    for (name, format_), payload_format, type_ in product(twins.FORMATS.items(), payload_formats, payload_types):
        is_allowed = payload_format == "raw" or not ("native" in name or ("avro" in name and "exp" in payload_format))
        for options in ({}, extras, {"fields": ["c1"]} if payload_format != "raw" else {}) if is_allowed else ():
            with suppress(TableError):
                pair = twins.outbox_twins(format_, [INT, TEXT, type_, TIME, INT], payload_format, **options)
                cases.append(Case(partial(check, pair), examples))
    return cases


def event():
    """Events, as sweeps and `verify` read them back."""

    def examples(plan):
        for value in VALUES:
            records = twins.Twins(plan).agree(_inserted(b"{%s}" % value if is_array(plan) else value, b"x"))
            yield from () if isinstance(records, str) else [records[0][1]]

    def is_array(plan):
        return bool(plan.value.fields[0].codec.element)

    chosen = plans([name for name in twins.CONNECT_ENCODINGS if name != "string"])  # that one is read in Python
    return [Case(partial(twins.agree_on_fingerprints, plan, seed=1), list(examples(plan))) for plan in chosen]
