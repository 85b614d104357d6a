"""Gives a first state to each topic that has records but no state: Debezium's, or ours after the state was lost.

Shown by tests/system/commands/test_recover.py and tests/slow/takeover.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

from connector import ports
from connector.config import Settings
from connector.errors import Fatal, collecting
from connector.events.encodings.summary import UNREADABLE
from connector.events.flat_summary import event_of
from connector.events.formats import format_of
from connector.events.key_reader import KeyReader
from connector.events.partitioner import partition_of
from connector.events.plan import RecordLayout
from connector.model.records import FetchedRecords
from connector.state.tables import CaptureState, FrozenKey, Takeover
from connector.tables import logs, problem_groups, schemas, shares
from connector.tables.discovered import DiscoveredTable, Discovery, Purpose
from connector.tables.layouts import Layouts
from connector.takeover import debezium, flat_rows
from connector.takeover.debezium import schema_text


class TopicAdopter:
    def __init__(
        self,
        settings: Settings,
        server: ports.Server,
        topics: ports.Topics,
        reader: ports.Reader,
        registry: ports.SchemaRegistry,
    ) -> None:
        self._settings = settings
        self._format = format_of(settings)
        self._server = server
        self._topics = topics
        self._registry = registry
        self._ends = lru_cache(8)(reader.ends)  # for the tables that share a topic

    def adopt(self, discovery: Discovery) -> None:
        """A table whose topic cannot be continued is refused in `discovery`."""
        for discovered in sorted(discovery.tables, key=lambda each: each.match.topic):
            problems: list[Fatal] = []
            with collecting(problems):
                if partitions := discovery.topics_to_adopt.get(discovered.match.topic):
                    discovered.state = self._state(discovered, partitions)
                elif discovered.match.entry.outbox and not discovered.state and discovery.purpose is Purpose.RECOVERY:
                    discovered.state = self._outbox_state(discovered)
            if problems:
                discovered.problems = problem_groups.about(discovered.match.name, problems)
                discovery.problems += discovered.problems
                discovery.tables.remove(discovered)
                discovery.refused.append(discovered)

    def own_ends(self, discovered: DiscoveredTable, state: CaptureState) -> list[FetchedRecords]:
        """Of the topic's last records, those that can be this table's."""
        ends, encoding = self._ends(state.topic), self._format.encodings.key
        if state.key_field or state.share is None:
            own = list(map(shares.own_records(state, encoding, of_any_schema=True), ends))
        else:
            is_own = self._key_test(discovered, state)
            own = [shares.chosen(end, [key is not None and is_own(key) for key in end.keys]) for end in ends]
        return [end for end in own if end.keys]

    def _outbox_state(self, discovered: DiscoveredTable) -> CaptureState:
        state = discovered.first_state(1, _unregistered_key(discovered), self._settings)
        return state.model_copy(update={"takeover": Takeover(until_lsn=self._server.present_lsn(), marks={})})

    def _state(self, discovered: DiscoveredTable, partitions: int) -> CaptureState:
        topic, mapping = discovered.match.topic, discovered.mapping
        assert mapping
        if self._settings.format == "native":
            key = schemas.frozen_key(self._settings, self._registry, discovered.match, mapping)
            state = self._with_their_partitions(discovered.first_state(partitions, key, self._settings), discovered)
        else:  # the key's schema is not registered: Debezium's takes its place
            state = self._of_debezium(
                discovered.first_state(partitions, _unregistered_key(discovered), self._settings), discovered
            )
        starts = self._topics.logs([topic])[topic].starts  # records that have expired must not count as a purge
        return state.model_copy(update={"written": True, "is_adopted": True, "starts": starts, "keeps_rows": None})

    def _of_debezium(self, state: CaptureState, discovered: DiscoveredTable) -> CaptureState:
        assert discovered.mapping
        ends, encodings = self._ends(state.topic), self._format.encodings
        has_own_keys = bool(state.key) and not discovered.match.entry.record_key
        own_keys = self._last_keys(discovered, state) if has_own_keys else {}
        if state.key_field and has_own_keys and not own_keys:
            self._check_key_field(state, ends)
        if state.key_field and not state.key:
            state = logs.taken_over_without_keys(state)
        if state.is_flat:
            flat_rows.check(state.topic, ends, discovered.mapping.layout, self._registry.schema)
        registered = self._registry.latest(f"{state.topic}-key") if encodings.key.uses_registry else None
        theirs = debezium.TheirTopic(ends, own_keys, encodings, self._registry.schema, registered and registered[0])
        has_streamed = self._server.has_streamed(self._settings.postgres.debezium_slot or self._settings.slot)
        state = debezium.adopted(state, theirs, self._server.present_lsn(), has_streamed=has_streamed)
        if own_keys and not encodings.key.carries_schema:  # such keys show their types only by their values
            reader = KeyReader(self._key_layout(state, discovered), 0)
            for key in own_keys.values():
                if not reader.gives_again(key or b"", _width(discovered)):
                    raise debezium.other_keys(state, key or b"", encodings.key)
        return state

    def _last_keys(self, discovered: DiscoveredTable, state: CaptureState) -> dict[int, bytes | None]:
        has_keyless_events = discovered.match.entry.on_truncate == "event"
        ends = self.own_ends(discovered, state)
        return {end.partition: key for end in ends for key in end.keys if key is not None or not has_keyless_events}

    def _key_layout(self, state: CaptureState, discovered: DiscoveredTable) -> RecordLayout:
        assert discovered.table and state.key
        layouts = Layouts.of(self._format, discovered.match.entry, state)
        return layouts.key(state.key.schema_text, discovered.table.row_type, state.key_names)

    def _key_test(self, discovered: DiscoveredTable, state: CaptureState) -> Callable[[bytes], bool]:
        """Without a key field, a key can be the table's if it has its schema's name, or else its columns."""
        if not state.key:
            return lambda _: False
        layout = self._key_layout(state, discovered)
        encoding, reader = layout.encoding, KeyReader(layout, 0)
        if not encoding.carries_schema:
            return lambda key: reader.gives_again(key, _width(discovered))

        def has_its_name(key: bytes) -> bool:
            with suppress(ValueError):
                return encoding.parse(schema_text(key, encoding, self._registry.schema)).name == layout.schema.name
            return False

        return has_its_name

    def _check_key_field(self, state: CaptureState, ends: Sequence[FetchedRecords]) -> None:
        """The last records must have it, whichever tables they are of."""
        encoding = self._format.encodings.key
        for key in (end.keys[-1] for end in ends):
            fields = None
            with suppress(ValueError):
                fields = key and encoding.read(key, self._registry.schema)
            if not (isinstance(fields, dict) and state.key_field in fields):
                raise Fatal(
                    f"The keys in {state.topic} have no field {state.key_field} that says which table they are of.",
                    "name theirs in `shared: {key_field: ...}`. If they have none, write null there: the topic is "
                    "then a log.",
                )

    def _with_their_partitions(self, state: CaptureState, discovered: DiscoveredTable) -> CaptureState:
        """For a topic of our own. The keys, partitions and encoding of its last records must stay as they are."""
        ends = self._ends(state.topic)
        self._check_encoding(state, ends)
        if logs.has_record_keys(discovered.match.entry):  # their partitions do not follow from the table's key
            return state
        sample = [(end.partition, key) for end in ends for key in end.keys]
        is_mixed = state.share is not None and not state.key_field
        if not state.key:
            if is_mixed or all(record == (0, None) for record in sample):
                return state
        else:
            if state.key_field:
                self._check_key_field(state, ends)
            reader = KeyReader(self._key_layout(state, discovered), state.key.schema_id)
            own = [] if is_mixed else [key for end in self.own_ends(discovered, state) for key in end.keys]
            are_ours = all(key is not None and reader.row(key, _width(discovered)) for key in own)
            keyed = [(partition, key) for partition, key in sample if key is not None]
            for count in range(state.partitions if are_ours else 0, 0, -1):  # partitions may have been added since
                if all(partition_of(key, count) == partition for partition, key in keyed):
                    return state.model_copy(update={"partitions": count})
        raise Fatal(
            f"The records in {state.topic} have other keys or partitions than {state.table} would now get.",
            "give the table a new `topic`.",
        )

    def _check_encoding(self, state: CaptureState, ends: Sequence[FetchedRecords]) -> None:
        encoding = self._format.encodings.value
        if ends and state.is_flat != any(event_of(headers) for end in ends for headers in end.headers()):
            raise Fatal(
                f"The records in {state.topic} are {'no ' if state.is_flat else ''}flat rows of Walferry's.",
                "set `flatten` as it was, or give the table a new `topic`.",
            )
        summarizer = encoding.summarizer(self._registry.schema, added=() if state.is_flat else None)
        summaries = summarizer.of(value for end in ends for value in end.values if value)
        if summaries and all(each is UNREADABLE for each in summaries) and not summarizer.lost_ids:
            raise Fatal(
                f"The records in {state.topic} are not events in the encoding {encoding.name}.",
                "set `encoding` as it was, or give the table a new `topic`.",
            )
        if state.is_flat:
            return
        values = (value for end in ends for value in end.values if value)
        readable = [value for value, summary in zip(values, summaries, strict=True) if summary is not UNREADABLE]
        if readable and not any("remarks" in encoding.read_event(value, self._registry.schema) for value in readable):
            raise Fatal(
                f"The records in {state.topic} are not events in the native format.",
                "set `format: debezium`, or give the table a new `topic`.",
            )


def _unregistered_key(discovered: DiscoveredTable) -> FrozenKey | None:
    assert discovered.mapping
    schema = discovered.mapping.key_schema
    return FrozenKey(schema_text=schema, schema_id=0) if schema else None


def _width(discovered: DiscoveredTable) -> int:
    assert discovered.table
    return len(discovered.table.row_type.columns)
