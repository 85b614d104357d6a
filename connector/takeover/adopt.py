"""Gives a first state to each topic that has records but no state: Debezium's, or ours after the state was lost.

Shown by tests/system/commands/test_recover.py and tests/slow/takeover/test_takeover.py.
"""

from collections.abc import Sequence

from connector import ports
from connector.config import Settings
from connector.errors import Fatal, collecting
from connector.events.encodings.summary import UNREADABLE
from connector.events.flat_summary import event_of
from connector.events.formats import format_of
from connector.events.key_reader import KeyReader
from connector.events.partitioner import partition_of
from connector.model.records import FetchedRecords
from connector.state.tables import CaptureState, FrozenKey
from connector.tables import problem_groups, schemas
from connector.tables.discovered import DiscoveredTable, Discovery
from connector.takeover import debezium, flat_rows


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
        self._reader = reader
        self._registry = registry

    def adopt(self, discovery: Discovery) -> None:
        """A table whose topic cannot be continued is refused in `discovery`."""
        for discovered in [each for each in discovery.tables if each.match.topic in discovery.topics_to_adopt]:
            problems: list[Fatal] = []
            with collecting(problems):
                discovered.state = self._state(discovered, discovery.topics_to_adopt[discovered.match.topic])
            if problems:
                discovered.problems = problem_groups.about(discovered.match.name, problems)
                discovery.problems += discovered.problems
                discovery.tables.remove(discovered)
                discovery.refused.append(discovered)

    def _state(self, discovered: DiscoveredTable, partitions: int) -> CaptureState:
        topic, mapping = discovered.match.topic, discovered.mapping
        assert mapping
        ends = self._reader.ends(topic)
        if self._settings.format == "native":
            key = schemas.frozen_key(self._settings, self._registry, topic, mapping)
            state = self._with_their_partitions(
                discovered.first_state(partitions, key, self._settings), discovered, ends
            )
        else:
            # The key's schema is not registered: Debezium's takes its place.
            schema = mapping.key_schema
            key = FrozenKey(schema_text=schema, schema_id=0) if schema else None
            encodings = self._format.encodings
            registered = self._registry.latest(f"{topic}-key") if encodings.key.uses_registry else None
            theirs = debezium.TheirTopic(ends, encodings, self._registry.schema, registered and registered[0])
            state = discovered.first_state(partitions, key, self._settings)
            if state.is_flat:
                flat_rows.check(topic, ends, mapping.layout, self._registry.schema)
                has_streamed = self._server.has_streamed(self._settings.slot)
                state = debezium.adopted_flat(state, theirs, self._server.present_lsn(), has_streamed=has_streamed)
            else:
                state = debezium.adopted(state, theirs, self._server.present_lsn())
            if state.key and not encodings.key.carries_schema:
                self._check_keys(state, discovered, ends)
        starts = self._topics.logs([topic])[topic].starts  # records that have expired must not count as a purge
        return state.model_copy(update={"written": True, "is_adopted": True, "starts": starts, "keeps_rows": None})

    def _with_their_partitions(
        self, state: CaptureState, discovered: DiscoveredTable, ends: Sequence[FetchedRecords]
    ) -> CaptureState:
        """For a topic of our own. The keys, partitions and encoding of its last records must stay as they are."""
        assert discovered.table
        self._check_encoding(state, ends)
        sample = [(end.partition, key) for end in ends for key in end.keys]
        if not state.key:
            if all(record == (0, None) for record in sample):
                return state
        else:
            row_type = discovered.table.row_type
            layout = self._format.key_layout(state.key.schema_text, row_type, state.key_names)
            reader = KeyReader(layout, state.key.schema_id)
            are_ours = all(key and reader.row(key, len(row_type.columns)) for _, key in sample)
            for count in range(state.partitions if are_ours else 0, 0, -1):  # partitions may have been added since
                if all(partition_of(key or b"", count) == partition for partition, key in sample):
                    return state.model_copy(update={"partitions": count})
        raise Fatal(
            f"The records in {state.topic} have other keys or partitions than {state.table} would now get.",
            "give the table a new `topic`.",
        )

    def _check_keys(self, state: CaptureState, discovered: DiscoveredTable, ends: Sequence[FetchedRecords]) -> None:
        """Debezium's keys that have no schema show their types only by their values."""
        assert discovered.table
        assert state.key
        row_type = discovered.table.row_type
        reader = KeyReader(self._format.key_layout(state.key.schema_text, row_type, state.key_names), 0)
        for key in (end.keys[-1] or b"" for end in ends):
            if not reader.gives_again(key, len(row_type.columns)):
                raise debezium.other_keys(state, key, self._format.encodings.key)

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
