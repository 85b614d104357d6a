"""`walferry erase`: removes the earlier events of a table from Kafka, with the values that are now hidden.

The connector sends all rows again under its present settings. Then all records from before that are deleted. Kafka
deletes none from a topic that is only compacted, so its policy is changed for a moment. The connector stores the
topic's own settings first. Last, it deletes the table's replayed changes from the held topic.

If we die here: the topic has all rows at every step. Another run begins anew, and restores those settings.

Shown by tests/system/commands/test_erase.py.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing

from connector.commands.requests import ask, may_keep_rows, stored_tables
from connector.config import Settings
from connector.delivery import resume
from connector.errors import Fatal, TopicRefused, Transient
from connector.kafka.cluster import Kafka, open_kafka
from connector.model.timing import polls
from connector.state.commands import Command
from connector.state.stored_tables import StoredTables
from connector.state.tables import CaptureState
from connector.tables import selection

POLL_S = 0.5
POLICY_S = 30.0  # for the brokers to learn of the new policy
TRIM_S = 60.0
MOVED_BYTES_PER_S = 1 << 20  # the slowest that is waited for
_DELETABLE = {"cleanup.policy": "compact,delete", "retention.ms": "-1", "retention.bytes": "-1"}
_AGAIN = "Then run `walferry erase` again."


def erase(settings: Settings, table: str, agree: Callable[[list[str]], None], say: Callable[[str], None]) -> None:
    """`agree` gets what would go, and raises if it must not."""
    with open_kafka(settings) as kafka:
        stored = stored_tables(settings, kafka)
        states = selection.captured(table, stored.states.values())
        checkpoint = kafka.store.checkpoint(to_log_end=False)
        if not checkpoint or checkpoint.config_fingerprint != resume.config_fingerprint(settings):
            raise Fatal(
                "The connector has not run with this config yet, so it may still publish what this one hides.",
                "wait until `walferry status` shows no trouble with the config, or erase with the connector's own.",
            )
        for state in states:
            _check_flows(kafka, state)
        by_topic = _by_topic(states, stored)
        agree(list(dict.fromkeys(loss for state in states for loss in _losses(settings, state, stored))))
        for state in states:
            if state is by_topic[state.topic][0]:
                _erase_topic(kafka, by_topic[state.topic], say)
            _erase_held_records(kafka, stored, state, say)
            _request(kafka, Command(command="erased", captures=(state.id,), columns=state.hidden_values))
            if left := kafka.store.states(to_log_end=True)[state.destination].hidden_values:
                problem = f'The column "{left[0]}" of {state.table} was hidden meanwhile, and its values remain.'
                raise Fatal(problem, "run `walferry erase` again.")
            say(f"{state.topic} no longer has the earlier events of {state.table}.")
        earlier = (each for state in states for each in _captures_of(stored, state) if not each.captured)
        former = {topic for each in earlier for topic in each.topics} - by_topic.keys()
        if left_in := kafka.reader.with_records(sorted(filter(kafka.topics.exists, former))):  # raises for a hidden one
            raise Fatal(
                f"Earlier events are still in {', '.join(left_in)}, which Walferry no longer writes.",
                "delete that topic, once nothing reads it.",
            )


def _by_topic(states: list[CaptureState], stored: StoredTables) -> dict[str, list[CaptureState]]:
    """All earlier records of a topic are deleted, so all of its tables must send their rows again."""
    by_topic: dict[str, list[CaptureState]] = {}
    for state in states:
        if state.is_outbox:
            raise Fatal(
                f"{state.table} is an outbox, whose events cannot be sent again in place of the earlier ones.",
                "delete those with Kafka's own tools.",
            )
        by_topic.setdefault(state.topic, []).append(state)
    chosen = {state.id for state in states}
    for other in stored.states.values():
        if other.topic in by_topic and other.captured and other.phase != "dropped" and other.id not in chosen:
            raise Fatal(
                f"{other.table} shares {other.topic}, and would lose its rows there.",
                "name all tables of that topic with one pattern.",
            )
    return by_topic


def _losses(settings: Settings, state: CaptureState, stored: StoredTables) -> Iterator[str]:
    yield f"all events so far in {state.topic}, with the deletes that a consumer has not read yet"
    for other in stored.states.values():
        if other.topic == state.topic and (not other.captured or other.absence):
            yield f"the rows of {other.table} in {state.topic}, which is no longer captured"
    if may_keep_rows(settings, state):
        yield f"the rows that `on_truncate: ignore` has kept in {state.topic}"
    if state.log_reason or any(entry.drops_deletes for entry in settings.tables):
        yield f"any rows in {state.topic} that were deleted, and got no record for that"
    if settings.on_bad_row == "dead_letter":
        yield f"each row of {state.table} that is now set aside as a dead letter, though an earlier version was sent"


def _erase_topic(kafka: Kafka, states: list[CaptureState], say: Callable[[str], None]) -> None:
    topic = states[0].topic
    topic_id = _topic_id(kafka, topic)
    ends = {number: span.stop for number, span in kafka.reader.spans(topic, to_log_end=True).items()}
    _by_topic(states, kafka.store.tables(to_log_end=True))  # another table may have joined since, with rows below those
    own = next((each.config_before_erasure for each in states if each.config_before_erasure is not None), None)
    if own is None:
        own = kafka.topics.own_config(topic, _DELETABLE) if kafka.topics.only_compacted([topic]) else {}
    ids = tuple(state.id for state in states)
    _request(kafka, Command(command="erase", captures=ids, starts=sum(ends.values()), topic_config=own))
    for state in states:
        say(f"Waiting for a backfill of {state.table}, which `walferry status` shows.")
        _wait_for_backfill(kafka, state.destination)
    if _topic_id(kafka, topic) != topic_id:  # then `ends` would cut off its new rows
        raise Fatal(f"{topic} was deleted meanwhile.", "nothing was erased. Run `walferry erase` again.")
    kafka.topics.set_config(topic, _DELETABLE if own else {})
    try:
        _delete_records(kafka, topic, ends)
    finally:
        kafka.topics.set_config(topic, own)


def _wait_for_backfill(kafka: Kafka, destination: str) -> None:
    # To the log's end, since the answer in the journal can become visible before the job does.
    while (state := kafka.store.states(to_log_end=True)[destination]).jobs:
        _check_flows(kafka, state)
        time.sleep(POLL_S)
    _check_flows(kafka, state)
    if state.lacks_rows:
        raise Fatal(state.lacks_rows, "nothing was deleted. Run `walferry erase` again.")


def _topic_id(kafka: Kafka, topic: str) -> str | None:
    log = kafka.topics.logs([topic]).get(topic)
    return log.id if log else None


def _delete_records(kafka: Kafka, topic: str, ends: dict[int, int]) -> None:
    for _ in polls(time, POLICY_S, POLL_S):
        try:
            return kafka.topics.delete_records(topic, ends)
        except TopicRefused as refusal:
            problem = refusal.problem
    raise Fatal(problem, f"grant this user Delete on the topic. {_AGAIN}")


def _check_flows(kafka: Kafka, state: CaptureState) -> None:
    if state.hold or state.absence or not state.captured:
        fix = "`walferry resume` it" if state.phase == "paused" else "apply the fix that `walferry status` shows"
        raise Fatal(f"{state.table} is {state.phase}, so it cannot be backfilled.", f"{fix}. {_AGAIN}")
    present = [status for status in kafka.store.statuses() if status.is_present(time.time())]
    if not present:
        raise Fatal("The connector is not running, and it must send the rows again.", f"start it. {_AGAIN}")
    for problem in (problem for status in present for problem in status.tables):
        if (problem.table, problem.kind) == (str(state.table), "failed"):
            raise Fatal(problem.message.partition("\n")[0], f"apply the fix that `walferry status` shows. {_AGAIN}")


def _request(kafka: Kafka, command: Command) -> None:
    answer = ask(kafka, command)
    if answer.refused or not answer.accepted:
        raise Fatal(f"{answer.refused or 'The connector does not answer'}.", f"see `walferry status`. {_AGAIN}")


def _erase_held_records(kafka: Kafka, stored: StoredTables, state: CaptureState, say: Callable[[str], None]) -> None:
    """Only the connector deletes from the held topic, since only it knows which records are still needed."""
    name = kafka.store.names.held
    if not (end := _end_of_held_records(kafka, _captures_of(stored, state))):
        return
    say(f"Waiting for the connector to delete the replayed changes of {state.table} from {name}.")
    _request(kafka, Command(command="trim_held", captures=(state.id,), starts=end))
    still_held_bytes = sum(hold.held_bytes - hold.replayed_bytes for hold in stored.holds.values())
    for _ in polls(time, TRIM_S + still_held_bytes / MOVED_BYTES_PER_S, POLL_S):
        if kafka.topics.logs([name])[name].starts >= end:
            return
    raise Fatal(
        f"{state.topic} is erased, but {name} still has changes of {state.table} that were replayed.",
        f"the connector's user needs Delete on {name}, and the connector must not restart meanwhile. {_AGAIN}",
    )


def _end_of_held_records(kafka: Kafka, captures: list[CaptureState]) -> int:
    """An offset past the last record of these captures in the held topic, or 0 if it has none."""
    name = kafka.store.names.held
    prefixes = tuple(f"{each.id}/".encode() for each in captures)
    while True:
        log = kafka.reader.spans(name, to_log_end=False)[0]
        try:
            with closing(kafka.reader.batches(name, [(0, log)])) as batches:
                theirs = (batch for batch in batches if any((key or b"").startswith(prefixes) for key in batch.keys))
                return max((batch.offsets.stop for batch in theirs), default=0)
        except Transient:
            # Unless the connector has just deleted what was being read.
            if kafka.reader.spans(name, to_log_end=False)[0].start == log.start:
                raise


def _captures_of(stored: StoredTables, state: CaptureState) -> list[CaptureState]:
    return [each for each in stored.states.values() if each.table == state.table or each.oid == state.oid]
