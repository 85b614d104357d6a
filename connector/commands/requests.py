"""What commands ask of a connector, or learn about it, through Kafka alone."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from connector.config import Settings
from connector.errors import BadCondition, BadUsage, Fatal, TableBusy, TableDropped, Transient
from connector.kafka import state_store
from connector.kafka.cluster import kafka_access
from connector.kafka.commands import send_command
from connector.kafka.reader import Reader
from connector.kafka.status import recent_statuses
from connector.model.names import TableName
from connector.model.reads import RowQuery
from connector.postgres.table_reader import TableReader
from connector.sequences.high_water import Published
from connector.sequences.publisher import published_values
from connector.state.commands import Command
from connector.state.status import Status
from connector.state.tables import TopicState
from connector.state.topics import InternalTopics
from connector.tables import selection

log = logging.getLogger(__name__)

WATCH_INTERVAL_S = 1.0


def request_backfill(settings: Settings, table: str, where: str | None) -> TopicState:
    own = InternalTopics.under(settings.topic_prefix)
    with kafka_access(settings) as (clients, topics, reader):
        if not {own.tables, own.commands} <= topics.partition_counts().keys():
            fix = "`walferry run` backfills each table at first."
            raise Fatal(f"The connector {settings.name} has never run.", fix)
        state = selection.captured(table, state_store.states(topics, reader, own, to_log_end=False))
    if where is not None:
        _check_where(settings, state, where)
    send_command(clients, own.commands, Command(command="backfill", topic=state.topic, where=where).to_json())
    return state


def read_sequences(settings: Settings) -> dict[TableName, Published]:
    topic = InternalTopics.under(settings.topic_prefix).sequences
    with _reading(settings, topic, "list sequences under `sequences`, and run the connector.") as reader:
        return published_values(reader.latest(topic, to_log_end=False).values())


def watch_statuses(settings: Settings) -> Iterator[list[Status]]:
    topic, fix = (
        InternalTopics.under(settings.topic_prefix).status,
        "start the connector with `walferry run`, or check `name`.",
    )
    with _reading(settings, topic, fix) as reader:
        while statuses := recent_statuses(reader, topic):
            yield statuses
            time.sleep(WATCH_INTERVAL_S)
    raise Fatal(f"The connector {settings.name} has left no status in the last day.", fix)


@contextmanager
def _reading(settings: Settings, topic: str, fix: str) -> Iterator[Reader]:
    with kafka_access(settings) as (_, topics, reader):
        if topic not in topics.partition_counts():
            raise Fatal(f"There is no topic {topic}.", fix)
        yield reader


def _check_where(settings: Settings, state: TopicState, where: str) -> None:
    if not state.key:
        raise BadUsage(f"{state.table} has no key, so it can only be read as a whole.", "leave out --where.")
    if not where.strip():
        raise BadUsage("--where is empty.", "leave it out, to read the whole table.")
    try:
        with closing(TableReader(settings, {})) as rows, rows.reading(state.oid) as reading:
            reading.estimate(RowQuery((), where=where), None)
    except BadCondition as error:
        raise BadUsage(f"--where is wrong: {error.problem}", error.fix) from None
    except (Transient, Fatal, TableBusy, TableDropped):
        log.warning("--where could not be tried on the table from here. The connector's log will say if it is wrong")
