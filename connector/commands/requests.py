"""What commands ask of a connector, or learn about it, through Kafka alone."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing

from connector.config import Settings
from connector.errors import BadCondition, BadUsage, Fatal, TableBusy, TableDropped, Transient
from connector.kafka.cluster import open_kafka
from connector.kafka.commands import send_command
from connector.kafka.topics import Topics
from connector.model.names import TableName
from connector.model.reads import RowQuery
from connector.postgres.table_reader import TableReader
from connector.sequences.high_water import Published
from connector.sequences.publisher import published_values
from connector.state.commands import Command
from connector.state.status import Status
from connector.state.tables import CaptureState
from connector.tables import selection

log = logging.getLogger(__name__)

WATCH_INTERVAL_S = 1.0


def request_backfill(settings: Settings, table: str, where: str | None) -> CaptureState:
    with open_kafka(settings) as kafka:
        names = kafka.store.names
        if not {names.tables, names.commands} <= kafka.topics.partition_counts().keys():
            fix = "`walferry run` backfills each table at first."
            raise Fatal(f"The connector {settings.name} has never run.", fix)
        state = selection.captured(table, kafka.store.states(to_log_end=False).values())
    if where is not None:
        _check_where(settings, state, where)
    send_command(
        kafka.clients, names.commands, Command(command="backfill", captures=(state.id,), where=where).to_json()
    )
    return state


def read_sequences(settings: Settings) -> dict[TableName, Published]:
    with open_kafka(settings) as kafka:
        _require(kafka.topics, kafka.store.names.sequences, "list sequences under `sequences`, and run the connector.")
        return published_values(kafka.store.sequences(to_log_end=False))


def watch_statuses(settings: Settings) -> Iterator[list[Status]]:
    fix = "start the connector with `walferry run`, or check `name`."
    with open_kafka(settings) as kafka:
        _require(kafka.topics, kafka.store.names.status, fix)
        while statuses := kafka.store.statuses():
            yield statuses
            time.sleep(WATCH_INTERVAL_S)
    raise Fatal(f"The connector {settings.name} has left no status in the last day.", fix)


def _require(topics: Topics, topic: str, fix: str) -> None:
    if topic not in topics.partition_counts():
        raise Fatal(f"There is no topic {topic}.", fix)


def _check_where(settings: Settings, state: CaptureState, where: str) -> None:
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
