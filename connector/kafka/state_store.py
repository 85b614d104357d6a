"""Reads the checkpoint and the tables' state, whose topics may not be there yet."""

from connector.kafka.reader import Reader
from connector.kafka.topics import Topics
from connector.state.checkpoint import Checkpoint
from connector.state.tables import TopicState
from connector.state.topics import InternalTopics


def checkpoint(topics: Topics, reader: Reader, own: InternalTopics, *, to_log_end: bool) -> Checkpoint | None:
    content = (
        reader.last(own.checkpoint, to_log_end=to_log_end) if own.checkpoint in topics.partition_counts() else None
    )
    return None if content is None else Checkpoint.parse(content, own.checkpoint)


def states(topics: Topics, reader: Reader, own: InternalTopics, *, to_log_end: bool) -> list[TopicState]:
    contents = reader.latest(own.tables, to_log_end=to_log_end) if own.tables in topics.partition_counts() else {}
    return [TopicState.parse(content, own.tables) for content in contents.values()]
