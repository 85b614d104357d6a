"""`walferry teardown`: takes away what a connector has made, once the user has seen the list and agreed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from connector.config import Settings
from connector.delivery import resume
from connector.errors import Fatal
from connector.model.server import ServerIdentity
from connector.runtime.connections import Links
from connector.runtime.slot import check_free


def teardown(settings: Settings, *, with_topics: bool, agree: Callable[[list[str]], None]) -> None:
    """`agree` gets what would go, and raises if it must not. Without the topics, Kafka need not be up."""
    with ExitStack() as opened:
        links = Links(settings, opened)
        links.lock_or_refuse()
        server, slot = links.stream.identify(), links.facts.slot(settings.slot)
        if slot:
            check_free(settings.slot, replace(slot, lost=False), server)
        has_publication = links.publication.read() and links.publication.is_ours
        links.publication.check_not_anothers()  # whose slot this may be too
        tables_topics, internal_topics = _topics(links, server) if with_topics else ([], [])
        agree(
            [
                *[f"the slot {settings.slot} of {server.database}"] * bool(slot),
                *[f"the publication {settings.publication}"] * has_publication,
                *(f"the topic {topic}" for topic in (*tables_topics, *internal_topics)),
            ]
        )
        if slot:
            links.stream.drop_slot(settings.slot)
        if has_publication:
            links.publication.drop()
        if with_topics:
            links.topics.delete(tables_topics)  # first, since a second try needs the state that lists them
            links.topics.delete(internal_topics)


def _topics(links: Links, server: ServerIdentity) -> tuple[list[str], list[str]]:
    links.open_kafka()
    links.check_nobody_runs_elsewhere()  # this may be a copy of its database
    if checkpoint := links.checkpoint(to_log_end=False):
        resume.check_name(checkpoint, links.settings)
        if not resume.is_of(checkpoint, server):
            raise Fatal(
                f"The topics under {links.settings.topic_prefix} are of another database than {server.database} here.",
                "correct `postgres.dsn`, or delete the topics with Kafka's own tools.",
            )
    existing = links.topics.partition_counts()
    tables_topics = sorted(state.topic for state in links.states(to_log_end=False) if state.topic in existing)
    return tables_topics, [topic for topic in links.own if topic in existing]
