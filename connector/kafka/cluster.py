"""Opens the clients that administer and read Kafka."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from connector.config import Settings
from connector.errors import Transient
from connector.kafka.client import Clients, check_properties
from connector.kafka.reader import Reader
from connector.kafka.state_store import StateStore
from connector.kafka.topics import Topics
from connector.state.topics import InternalTopics

log = logging.getLogger(__name__)


class Kafka(NamedTuple):
    clients: Clients
    topics: Topics
    reader: Reader
    store: StateStore


@contextmanager
def open_kafka(settings: Settings, *, must_answer_at_once: bool = True) -> Iterator[Kafka]:
    check_properties(settings)
    clients = Clients(settings)
    topics = Topics(clients)
    try:
        topics.reach()
    except Transient as error:
        if must_answer_at_once:
            raise
        log.warning("%s", error)  # otherwise nothing is logged until the first request times out
    with closing(Reader(clients, topics)) as reader:
        yield Kafka(clients, topics, reader, StateStore(topics, reader, InternalTopics.of(settings)))
