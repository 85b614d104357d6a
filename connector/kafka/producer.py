"""Hands records to librdkafka, in their order within each partition."""

import time
from collections import defaultdict, deque
from contextlib import suppress
from itertools import starmap
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from connector.model.records import RECORDS_PER_CALL, Record

PURGE_S_MAX = 10.0


def produce(producer: Producer, records: list[Record], *, among_many_topics: bool) -> None:
    if among_many_topics and all(len(record) == 4 for record in records):  # produce_batch takes no headers
        _by_partition(producer, records)
        return
    for at in range(0, len(records), RECORDS_PER_CALL):
        deque(starmap(producer.produce, records[at : at + RECORDS_PER_CALL]), maxlen=0)


def give_up_records(producer: Producer) -> None:
    """Call before dropping a producer that may have records.

    librdkafka frees memory twice if a broker refuses a transaction's records while the producer is being destroyed.
    And each record whose report is never served would keep its callback's owner in memory for ever.
    """
    producer.purge()  # it returns before the records are gone, whatever `blocking` promises
    deadline = time.monotonic() + PURGE_S_MAX
    while len(producer) and time.monotonic() < deadline:
        with suppress(KafkaException, SystemError):  # a fatal error is raised from among the reports
            producer.poll(0.01)


def _by_partition(producer: Producer, records: list[Record]) -> None:
    """Makes one call for each partition.

    librdkafka searches its list of topics in each call. With 1,000 topics, that costs more than everything else.
    """
    by_partition: dict[tuple[str, int], list[dict[str, Any]]] = defaultdict(list)
    for topic, value, key, partition, *_ in records:
        by_partition[topic, partition].append({"value": value, "key": key})
    for (topic, partition), messages in by_partition.items():
        # Records after a refused one are still queued, which is harmless: the transaction is never committed.
        if producer.produce_batch(topic, messages, partition) < len(messages):
            error = next(message["_error"] for message in messages if "_error" in message)
            raise BufferError if error.code() == KafkaError._QUEUE_FULL else KafkaException(error)
