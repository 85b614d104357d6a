"""`walferry teardown`: takes away what a connector has made, once the user has seen the list and agreed."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from connector.commands.exclusive import check_nobody_runs_elsewhere, held_changes, lock_or_refuse
from connector.commands.other_connectors import other_captures
from connector.config import Settings
from connector.delivery import resume
from connector.delivery.resume import Fault
from connector.delivery.slot_checks import check_free
from connector.errors import Fatal, Transient
from connector.kafka.cluster import Kafka, open_kafka
from connector.model.server import ServerIdentity
from connector.runtime.connections import Connections
from connector.state.stored_tables import StoredTables
from connector.state.topics import own_topics

log = logging.getLogger(__name__)


def teardown(settings: Settings, *, with_topics: bool, discard_held: bool, agree: Callable[[list[str]], None]) -> None:
    """`agree` gets what would go, and raises if it must not. Without the topics, Kafka need not be up."""
    with closing(Connections(settings)) as connections:
        postgres = connections.postgres()
        stream, server, publication = postgres.stream, postgres.server, postgres.publication
        lock_or_refuse(postgres, settings.name)
        identity = postgres.identify()
        slot = server.slot(settings.slot)
        if slot:
            check_free(settings.slot, replace(slot, lost=False), identity)
        has_publication = publication.read() and publication.is_ours
        publication.check_not_anothers()  # the slot may then be that connector's too
        kafka = connections.kafka() if with_topics else None
        table_topics, internal_topics = _topics(settings, kafka, identity) if kafka else ([], [])

        doomed = held_changes(_stored_tables(settings, kafka), discard=discard_held)
        if slot:
            doomed.append(f"the slot {settings.slot} of {identity.database}")
        if has_publication:
            doomed.append(f"the publication {settings.publication}")
        agree([*doomed, *(f"the topic {topic}" for topic in (*table_topics, *internal_topics))])

        if slot:
            stream.drop_slot(settings.slot)
        if has_publication:
            publication.drop()
        if kafka:
            kafka.topics.delete(table_topics)  # first, since a second try needs the state that lists them
            kafka.topics.delete(internal_topics)


def _stored_tables(settings: Settings, kafka: Kafka | None) -> StoredTables:
    """A slot must be droppable while Kafka is away. Held changes then stay in their topic, for `recover`."""
    if kafka:
        return kafka.store.tables(to_log_end=False)
    try:
        with open_kafka(settings) as opened:
            return opened.store.tables(to_log_end=False)
    except (Transient, Fatal):
        log.warning("Kafka cannot be asked whether changes are held")
        return StoredTables()


def _topics(settings: Settings, kafka: Kafka, identity: ServerIdentity) -> tuple[list[str], list[str]]:
    """Those that exist: the tables' topics, and the internal ones."""
    check_nobody_runs_elsewhere(kafka.store)  # this may be a copy of its database
    if checkpoint := kafka.store.checkpoint(to_log_end=False):
        assessment = resume.assess(checkpoint, settings, identity)
        assessment.raise_first([Fault.OTHER_CONNECTOR])
        if Fault.OTHER_DATABASE in assessment.faults:
            raise Fatal(
                f"The topics under {settings.topic_prefix} are of another database than {identity.database} here.",
                "correct `postgres.dsn`, or delete the topics with Kafka's own tools.",
            )
    existing = kafka.topics.partition_counts()
    states = kafka.store.states(to_log_end=False).values()  # an outbox's topics are the application's, and stay
    topics = {state.topic for state in states if not state.is_outbox} & existing.keys()
    captured = topics & {state.topic for state in states if state.captured}
    for topic in sorted(topics - captured):
        log.warning("The topic %s is left. Its table was removed, and another connector may write it now", topic)
    taken_over = {other.state.topic: other.checkpoint.name for other in other_captures(kafka, captured)}
    for topic, name in sorted(taken_over.items()):
        log.warning("The topic %s is left, since the connector %s writes it too", topic, name)
    return sorted(captured - taken_over.keys()), [topic for topic in own_topics(settings) if topic in existing]
