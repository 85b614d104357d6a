"""Gives a first state to each topic that has records but no state: Debezium's, or ours after the state was lost.

Shown by tests/system/commands/test_recover.py and tests/slow/takeover/test_takeover.py.
"""

from collections.abc import Sequence

from connector import ports
from connector.config import Settings
from connector.errors import Fatal, collecting
from connector.events.encodings.avro.wire import schema_id_of
from connector.events.partitioner import partition_of
from connector.model.records import FetchedRecords
from connector.state.tables import CaptureState, FrozenKey
from connector.tables import problem_groups, schemas
from connector.tables.discovered import DiscoveredTable, Discovery
from connector.takeover import debezium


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
            state = _with_their_partitions(discovered.first_state(partitions, key), ends)
        else:
            # The key's schema is not registered: Debezium's takes its place.
            schema = mapping.key_schema
            key = FrozenKey(schema_text=schema, schema_id=0) if schema else None
            key_id, _ = self._registry.latest(f"{topic}-key") or (None, None)
            first = discovered.first_state(partitions, key)
            state = debezium.adopted(first, ends, self._registry.schema, key_id, self._server.present_lsn())
        starts = self._topics.logs([topic])[topic].starts  # records that have expired must not count as a purge
        return state.model_copy(update={"written": True, "starts": starts, "keeps_rows": None})


def _with_their_partitions(state: CaptureState, ends: Sequence[FetchedRecords]) -> CaptureState:
    """For a topic of our own. The keys and partitions of its last records must stay as they are."""
    sample = [(end.partition, key) for end in ends for key in end.keys]
    if not state.key:
        if all(record == (0, None) for record in sample):
            return state
    elif all(schema_id_of(key) == state.key.schema_id for _, key in sample):
        for count in range(state.partitions, 0, -1):  # partitions may have been added, and left empty
            if all(partition_of(key or b"", count) == partition for partition, key in sample):
                return state.model_copy(update={"partitions": count})
    raise Fatal(
        f"The records in {state.topic} have other keys or partitions than {state.table} would now get.",
        "give the table a new `topic`.",
    )
