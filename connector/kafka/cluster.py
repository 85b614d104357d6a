"""How a command other than `run` opens Kafka."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from connector.config import Settings
from connector.kafka.client import Clients, check_properties
from connector.kafka.reader import Reader
from connector.kafka.topics import Topics


class Access(NamedTuple):
    clients: Clients
    topics: Topics
    reader: Reader


@contextmanager
def kafka_access(settings: Settings) -> Iterator[Access]:
    check_properties(settings)
    topics = Topics(clients := Clients(settings))
    topics.reach()
    with closing(Reader(clients, topics)) as reader:
        yield Access(clients, topics, reader)
