"""What commands ask of a connector, through the commands topic. It answers in the journal."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Literal, NamedTuple

from connector.config import Settings
from connector.config.patterns import pattern
from connector.errors import BadCondition, BadUsage, Fatal, TableBusy, TableDropped, Transient
from connector.kafka.cluster import Kafka, open_kafka
from connector.kafka.commands import send_command
from connector.model.names import counted
from connector.model.reads import RowQuery
from connector.model.timing import polls
from connector.postgres.table_reader import TableReader
from connector.state.commands import Command
from connector.state.stored_tables import StoredTables
from connector.state.tables import CaptureState
from connector.tables import selection

log = logging.getLogger(__name__)

ANSWER_S = 15.0
POLL_S = 0.1


class Answer(NamedTuple):
    """What the connector has made of a request. With neither field, it has not taken the request yet."""

    accepted: str | None = None
    refused: str | None = None


def request_backfill(settings: Settings, table: str, where: str | None, *, cancel: bool) -> Answer:
    if cancel and where is not None:
        raise BadUsage("--cancel ends all backfills of a table.", "leave out --where.")
    with open_kafka(settings) as kafka:
        states = selection.captured(table, stored_tables(settings, kafka).states.values())
        for state in states if where is not None else ():
            _check_where(settings, state, where or "")
        if cancel:  # with a pattern, those that have none are no mistake
            states = [state for state in states if state.jobs or (state.log_reason and state.lacks_rows)] or states
        elif not pattern(table).name:
            states = _without_outboxes(states)
        return ask(kafka, Command(command="cancel" if cancel else "backfill", captures=_ids(states), where=where))


def _without_outboxes(states: list[CaptureState]) -> list[CaptureState]:
    outboxes = [state for state in states if state.is_outbox]
    problem = "A pattern leaves outboxes out, since their events would be sent again"
    if len(outboxes) == len(states):
        raise BadUsage(f"{problem}.", f"name each, as in {outboxes[0].table}.")
    if outboxes:
        log.warning("%s. To backfill one, name it", problem)
    return [state for state in states if not state.is_outbox]


def request_pause(settings: Settings, table: str, command: Literal["pause", "resume"]) -> Answer:
    with open_kafka(settings) as kafka:
        states = selection.captured(table, stored_tables(settings, kafka).states.values(), absent_too=True)
        return ask(kafka, Command(command=command, captures=_ids(states)))


def request_discard(settings: Settings, table: str, agree: Callable[[list[str]], None]) -> Answer:
    """`agree` gets what would be lost, and raises if it must not be."""
    with open_kafka(settings) as kafka:
        stored = stored_tables(settings, kafka)
        chosen = _ids(selection.captured(table, stored.states.values(), absent_too=True))
        held = [(state, count) for state, count in stored.held_changes() if state.id in chosen]
        agree([loss for state, count in held for loss in _losses_of_discard(settings, state, count)])
        return ask(kafka, Command(command="discard", captures=_ids(state for state, _ in held)))


def may_keep_rows(settings: Settings, state: CaptureState) -> bool:
    """Whether the topic may have rows that `on_truncate: ignore` has kept."""
    choices = {settings.on_truncate, *(entry.on_truncate for entry in settings.tables)}
    return state.keeps_rows is not False and not choices.isdisjoint(("ignore", "event"))


def _losses_of_discard(settings: Settings, state: CaptureState, count: int) -> Iterator[str]:
    yield f"{counted(count, 'held change')} of {state.table}, and any that come meanwhile"
    if state.is_outbox:
        yield f"those events for good, since {state.table} is an outbox, and is not backfilled"
    elif state.log_reason:
        yield f"those changes for good: {state.topic} is a log, since {state.log_reason}"
    elif may_keep_rows(settings, state) and state.key:
        yield f"the deletes among those, for good: under `on_truncate: ignore`, {state.topic} is not swept"
    elif may_keep_rows(settings, state):
        yield f"the rows that `on_truncate: ignore` has kept in {state.topic}, since its backfill starts afresh"


def stored_tables(settings: Settings, kafka: Kafka) -> StoredTables:
    names = kafka.store.names
    if not {names.tables, names.commands, names.journal} <= kafka.topics.partition_counts().keys():
        raise Fatal(f"The connector {settings.name} has never run.", "`walferry run` backfills each table at first.")
    return kafka.store.tables(to_log_end=False)


def ask(kafka: Kafka, command: Command) -> Answer:
    """Waits for the answer for a while, if a connector is running."""
    store = kafka.store
    read_to = store.journal_end()
    request = send_command(kafka.clients, store.names.commands, command.to_json()).decode()
    if not any(status.is_present(time.time()) and status.state != "retrying" for status in store.statuses()):
        return Answer()
    for _ in polls(time, ANSWER_S, POLL_S):
        span = range(read_to, store.journal_end())
        read_to = span.stop
        if answers := {each.event: each.message for each in store.journal_entries(span) if each.request == request}:
            return Answer(answers.get("request_accepted"), answers.get("request_refused"))
    return Answer()


def _ids(states: Iterable[CaptureState]) -> tuple[str, ...]:
    return tuple(state.id for state in states)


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
