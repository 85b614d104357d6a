"""What commands learn about a connector through Kafka alone."""

import time
from collections.abc import Iterator

from connector.config import Settings
from connector.errors import Fatal
from connector.kafka.cluster import Kafka, open_kafka
from connector.kafka.topics import Topics
from connector.model.names import TableName
from connector.sequences.high_water import Published
from connector.sequences.publisher import published_values
from connector.state.status import Status

WATCH_INTERVAL_S = 1.0


def read_sequences(settings: Settings) -> dict[TableName, Published]:
    with open_kafka(settings) as kafka:
        _require(kafka.topics, kafka.store.names.sequences, "list sequences under `sequences`, and run the connector.")
        return published_values(settings, kafka.store.sequences(to_log_end=False))


def watch_statuses(settings: Settings, *, all_tables: bool) -> Iterator[list[Status]]:
    fix = "start the connector with `walferry run`, or check `name`."
    with open_kafka(settings) as kafka:
        _require(kafka.topics, kafka.store.names.status, fix)
        while statuses := kafka.store.statuses():
            yield [_with_all_tables(kafka, status) for status in statuses] if all_tables else statuses
            time.sleep(WATCH_INTERVAL_S)
    raise Fatal(f"The connector {settings.name} has left no status in the last day.", fix)


def _require(topics: Topics, topic: str, fix: str) -> None:
    if topic not in topics.partition_counts():
        raise Fatal(f"There is no topic {topic}.", fix)


def _with_all_tables(kafka: Kafka, status: Status) -> Status:
    """A record has room for only some tables, so the others are taken from the records before it."""
    if len(status.by_table) >= sum(status.phase_counts.values()):
        return status
    captured = {
        (str(each.table), each.topic) for each in kafka.store.states(to_log_end=False).values() if each.captured
    }
    tables = [each for name, each in kafka.store.table_statuses(status.instance).items() if name in captured]
    return status.model_copy(update={"by_table": tuple(sorted(tables, key=lambda each: each.table))})
