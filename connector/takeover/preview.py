"""Compares the latest records of Debezium's topics with what Walferry would write for the same rows. It only reads.

A row may have changed since its record was written, so a difference is shown and refuses nothing.

Shown by tests/slow/takeover/test_shaped_takeovers.py.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from connector import pgoutput, ports
from connector.config import Settings
from connector.config.added_fields import DELETED
from connector.errors import BadCondition, BadEvent, TableBusy, TableDropped
from connector.events import column_records
from connector.events.copy_rows import comparison_plan, encode_rows
from connector.events.encodings import Encoding, SchemaOf
from connector.events.encodings.avro.wire import FRAME_BYTES
from connector.events.formats import format_of
from connector.events.key_reader import KeyReader
from connector.events.plan import EncodingPlan, OptionsByColumn, OutboxTopic, RecordLayout
from connector.events.schema import Schema, stored_type
from connector.events.transcoder import Transcoder
from connector.model import key_values
from connector.model.names import counted
from connector.model.reads import KeyRange, RowQuery
from connector.model.records import FetchedRecords, Headers, Record, headers_of
from connector.tables.discovered import DiscoveredTable
from connector.tables.layouts import Layouts
from connector.tables.outbox_topics import topic_name
from connector.takeover.debezium import schema_text

SAMPLE_RECORDS = 50  # of a table
OUTBOX_ROWS = 1000  # that are read to find its topics
READ_BYTES = 4 << 20
VALUE_CHARACTERS_MAX = 80
# Those that only some records have, and those that only Walferry's have.
_PASSING_HEADERS = "__debezium.oldkey", "__debezium.newkey", "__debezium.context.runId", "walferry."


class _Theirs(NamedTuple):
    partition: int
    key: bytes | None
    value: bytes | None
    headers: Headers


@dataclass
class Comparison:
    table: str
    topic: str
    compared: int = 0  # records whose rows are still in the table
    differences: list[str] = field(default_factory=list)


class TakeoverPreview:
    def __init__(
        self, settings: Settings, table_reader: ports.TableReader, topic_reader: ports.Reader, schema_of: SchemaOf
    ) -> None:
        self._settings = settings
        self._format = format_of(settings)
        self._table_reader = table_reader
        self._topic_reader = topic_reader
        self._schema_of = schema_of

    def of_table(self, discovered: DiscoveredTable, own_ends: Sequence[FetchedRecords]) -> Comparison:
        """Values are compared only where a record's key leads to its row. Fields and types are in any case."""
        state, table, mapping, entry = discovered.state, discovered.table, discovered.mapping, discovered.match.entry
        assert state and table and mapping
        layout, row_type = mapping.layout, table.row_type
        rows = [
            (each, row) for each in _latest(own_ends) if (row := _row(each.value, layout, self._schema_of, table.name))
        ]
        found = _Differences(mapping.column_options)
        for theirs, row in rows[:1]:
            found.notes += self._other_fields(theirs, row, layout)
        if not state.key or entry.record_key:
            return Comparison(str(state.table), state.topic, 0, found.in_words(0))

        key = Layouts.of(self._format, entry, state).key(state.key.schema_text, row_type, state.key_names)
        reader = KeyReader(key, state.key.schema_id)
        keyed = filter(None, (reader.row(theirs.key or b"", len(row_type.columns)) for theirs, _ in rows))
        lines = self._lines(discovered, [[row[each.at] for each in key.fields] for row in keyed])
        partition_by = column_records.partition_fields(row_type, entry.partition_by, mapping.column_options)
        plan = comparison_plan(row_type, layout, key, state.key.schema_id, state.partitions, partition_by)
        ours = {record[2]: record for record in encode_rows(Transcoder(plan), lines).records}
        pairs = [(theirs, row, ours[theirs.key]) for theirs, row in rows if theirs.key in ours]
        for theirs, row, record in pairs:
            our_row = _row(record[1], layout, lambda _: layout.schema_text, None) or {}
            for name in (each.name for each in layout.fields if each.name in row):
                found.compare(f"The field {name}", row[name], our_row.get(name))
            found.compare("The partition", theirs.partition, record[3])
            found.compare(
                "The headers' names", *(list(_headers(each)) for each in (theirs.headers, headers_of(record)))
            )
        return Comparison(str(state.table), state.topic, len(pairs), found.in_words(len(pairs)))

    def of_outbox(self, discovered: DiscoveredTable, partition_counts: Mapping[str, int]) -> Comparison:
        """Its rows name the topics, whose last records name the rows to compare."""
        state, table, mapping = discovered.state, discovered.table, discovered.mapping
        assert state and table and mapping
        row_type = table.row_type
        layout = Layouts.of(self._format, discovered.match.entry, state).outbox(
            self._settings, row_type, mapping.column_options
        )
        assert layout
        outbox = layout.plan()
        no_value = self._format.value_layout(layout.namespace, replace(row_type, columns=()), {})
        plan = replace(comparison_plan(row_type, no_value), outbox=outbox)
        found = _Differences(mapping.column_options)
        lines = self._lines(discovered, None) if state.key_names == [layout.settings.id] else []
        for route in {pgoutput.copy_row(line, plan.width)[outbox.route.at] for line in lines}:
            try:
                name = topic_name(self._settings, layout.settings, route)
            except BadEvent as error:
                found.notes.append(f"A row would hold the table. {error.problem}")
                continue
            if route and name in partition_counts:
                value_frame = layout.value_frame(outbox.value, layout.value_schema(outbox.value, route.decode()), 0)
                key_frame = outbox.key.encoding.framing(outbox.key.schema_text, 0)
                outbox.topics[route] = OutboxTopic(name, partition_counts[name], key_frame, value_frame)
        topics = sorted({each.name for each in outbox.topics.values()})[:SAMPLE_RECORDS]
        sent = {
            (topic, dict(each.headers).get("id")): each
            for topic in topics
            for each in _last(self._topic_reader.ends(topic))
        }
        records = encode_rows(Transcoder(plan), self._lines(discovered, [[id_] for _, id_ in sent if id_])).records
        pairs = [(sent[at], each) for each in records if (at := (each[0], dict(headers_of(each))["id"])) in sent]
        for theirs, record in pairs:
            _compare_events(found, theirs, record, plan)
        return Comparison(str(state.table), state.topic, len(pairs), found.in_words(len(pairs)))

    def _other_fields(self, theirs: _Theirs, row: dict[str, Any], layout: RecordLayout) -> Iterator[str]:
        ours = _row_schema(layout.encoding.parse(layout.schema_text), layout)
        if extra := [name for name in row if name not in ours]:
            yield f"Only the topic has the fields {', '.join(extra)}."
        if layout.encoding.name != "string" and (new := [name for name in ours if name not in row]):  # it hides nulls
            yield f"Only Walferry would write the fields {', '.join(new)}."
        if not layout.encoding.carries_schema:
            return
        with suppress(ValueError, LookupError):
            text = schema_text(theirs.value or b"", layout.encoding, self._schema_of)
            for name, schema in _row_schema(layout.encoding.parse(text), layout).items():
                if name in ours and (was := _type(schema)) != (now := _type(ours[name])):
                    yield f"The field {name} is {was} in the topic, and would be {now}."

    def _lines(self, discovered: DiscoveredTable, keys: list[list[bytes | None]] | None) -> list[bytes]:
        """The rows with these keys, or some rows."""
        state, table, mapping = discovered.state, discovered.table, discovered.mapping
        assert state and table and mapping
        excluded = {name for name, options in mapping.column_options.items() if options.excluded}
        names = [None if name in excluded else name for name in table.row_type.column_names]
        if keys == [] or not table.may_select:
            return []
        query = RowQuery(names, state.key_names, keys=[tuple(map(key_values.to_text, key)) for key in keys or ()])
        with suppress(TableBusy, TableDropped, BadCondition), self._table_reader.reading(table.oid) as reading:
            if reading.table.row_type == table.row_type and keys:
                return list(chain.from_iterable(reading.everything(query, READ_BYTES)))
            if reading.table.row_type == table.row_type:
                return reading.page(query, KeyRange(), OUTBOX_ROWS, READ_BYTES).lines
        return []


class _Differences:
    def __init__(self, column_options: OptionsByColumn) -> None:
        self._hides = any(options.hides for options in column_options.values())  # the topic may have their values
        self.notes: list[str] = []
        self._unequal: dict[str, list[tuple[object, object]]] = defaultdict(list)

    def compare(self, what: str, theirs: object, ours: object) -> None:
        if repr(theirs) != repr(ours):  # NaN is not equal to itself
            self._unequal[what].append((theirs, ours))

    def in_words(self, compared: int) -> list[str]:
        lines = list(dict.fromkeys(self.notes))
        for what, pairs in self._unequal.items():
            theirs, ours = (f"{each!r:.{VALUE_CHARACTERS_MAX}}" for each in pairs[0])
            example = "" if self._hides else f" The topic has {theirs} where Walferry would write {ours}."
            lines.append(f"{what} differs in {len(pairs)} of {counted(compared, 'record')}.{example}")
        return lines


def _compare_events(found: _Differences, theirs: _Theirs, record: Record, plan: EncodingPlan) -> None:
    def without_id(data: bytes | None, encoding: Encoding) -> bytes | None:
        return data and data[FRAME_BYTES if encoding.uses_registry else 0 :]

    assert plan.outbox
    key_encoding, value_encoding = plan.outbox.key.encoding, plan.outbox.value.encoding
    found.compare("The key", without_id(theirs.key, key_encoding), without_id(record[2], key_encoding))
    found.compare("The value", without_id(theirs.value, value_encoding), without_id(record[1], value_encoding))
    if theirs.key is not None and not key_encoding.uses_registry:  # the schema's id is a part of the key
        found.compare("The partition", theirs.partition, record[3])
    their_headers, our_headers = _headers(theirs.headers), _headers(headers_of(record))
    for name in their_headers | our_headers:
        found.compare(f"The header {name}", their_headers.get(name), our_headers.get(name))


def _last(ends: Sequence[FetchedRecords]) -> Iterator[_Theirs]:
    """The last records of each partition, the newest first."""
    for end in ends:
        records = list(zip(end.keys, end.values, end.headers(), strict=True))
        for key, value, headers in reversed(records[-(SAMPLE_RECORDS // len(ends) + 1) :]):
            yield _Theirs(end.partition, key, value, headers or [])


def _latest(ends: Sequence[FetchedRecords]) -> Iterable[_Theirs]:
    """Of those, only the newest of each key."""
    by_key: dict[bytes | None, _Theirs] = {}
    for record in _last(ends):
        by_key.setdefault(record.key, record)
    return by_key.values()


def _row(
    value: bytes | None, layout: RecordLayout, schema_of: SchemaOf, table: Sequence[str] | None
) -> dict[str, Any] | None:
    """None for a delete, and for an event of another table than `table`."""
    with suppress(ValueError, LookupError, TypeError):
        if not value:
            return None
        if layout.flat:
            row = layout.encoding.read(value, schema_of)
            return row if isinstance(row, dict) and row.get(DELETED) != "true" else None
        event = layout.encoding.read(value, schema_of)
        if table is None or (event["source"]["schema"], event["source"]["table"]) == tuple(table):
            return dict(event["after"])
    return None


def _row_schema(value: Schema, layout: RecordLayout) -> Mapping[str, Schema]:
    return value.fields if layout.flat else value.fields["after"].fields


def _type(schema: Schema) -> str:
    return f"{'optional ' if schema.optional else ''}{stored_type(replace(schema, optional=False))}"


def _headers(headers: Headers) -> dict[str, bytes | None]:
    return {name: value for name, value in headers if not name.startswith(_PASSING_HEADERS)}
