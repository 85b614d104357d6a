"""Which batches share a Kafka transaction, and what becomes of a producer that fails."""

import sys
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException

from connector.kafka.writer import Writer
from connector.model.records import RecordBatch


class Producer:
    """Each flush delivers one record."""

    def __init__(self):
        self.queue, self.open, self.committed, self.on_flush = [], [], [], []

    def __len__(self):
        return len(self.queue)

    def produce(self, topic, value, *_):
        self.queue.append(value)

    def flush(self, timeout):
        self.open.append(self.queue.pop(0))
        if self.on_flush:
            self.on_flush.pop()()

    def commit_transaction(self):
        assert not self.queue
        self.committed.append(list(filter(None, self.open)))
        self.open = []

    def __getattr__(self, name):
        return lambda *_, **__: None


def batch(name, lsn, *, has_checkpoint=True):
    records = [("t", name + number, None, 0) for number in (b"1", b"2")]
    return RecordBatch(records, 400, ("state", name.upper(), b"", 0) if has_checkpoint else None, lsn, lsn)


def writer_with(make_producer, records_max=4):
    clients = SimpleNamespace(
        settings=SimpleNamespace(name="p", kafka=SimpleNamespace(max_transaction_records=records_max)),
        compression="lz4",
        properties=lambda defaults, fixed: defaults | fixed,
        classified=lambda _: nullcontext(),
        producer=make_producer,
    )
    return Writer(clients, None, lambda: None, lambda: None, SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: 0))


def test_a_producer_that_could_not_fence_is_dropped_at_once():
    alive = weakref.WeakSet()

    def time_out(_):
        raise TimeoutError

    def make_producer(_):
        alive.add(producer := Producer())
        producer.init_transactions = time_out
        return producer

    writer = writer_with(make_producer)
    with pytest.raises(TimeoutError) as failure:
        writer.fence()
    assert failure.traceback, "the error and the writer are still there"
    assert not alive


@pytest.mark.parametrize(("session_has_ended", "fences"), [(False, 2), (True, 1)])
def test_a_slow_commit_fences_only_while_its_session_lasts(session_has_ended, fences):
    def commit_slowly():
        clock.monotonic = lambda: 10
        if session_has_ended:
            writer.close()

    producer, timeouts = Producer(), []
    producer.commit_transaction, producer.init_transactions = commit_slowly, timeouts.append
    writer = writer_with(lambda _: producer)
    clock = writer._clock
    writer.fence()
    writer.send(batch(b"a", 10))
    writer.step()
    assert len(timeouts) == fences


def test_the_cause_of_a_failure_is_sought_outside_its_except_block():
    """An error of confluent-kafka would keep the exception in hand, and so the writer, for ever."""
    producer, in_hand = Producer(), []

    def produce(topic, value, *_):
        if value:
            raise KafkaException(KafkaError(KafkaError._STATE))
        producer.queue.append(value)

    producer.produce = produce
    producer.begin_transaction = lambda: in_hand.append(sys.exception())
    producer.on_flush.append(producer.begin_transaction)
    writer = writer_with(lambda _: producer)
    writer.fence()
    writer.send(batch(b"a", 10))
    writer.step()
    with pytest.raises(KafkaException):
        writer.check()
    assert in_hand == [None] * 3


@pytest.mark.parametrize(
    ("has_checkpoint", "records_max", "committed", "lsn"),
    [
        (True, 4, [[b"a1", b"a2", b"b1", b"b2", b"B"]], 20),
        (True, 3, [[b"a1", b"a2", b"A"], [b"b1", b"b2", b"B"]], 20),
        (False, 4, [[b"a1", b"a2", b"A"]], 10),
    ],
)
def test_a_batch_that_comes_while_records_are_on_their_way_joins_them(has_checkpoint, records_max, committed, lsn):
    producer = Producer()
    writer = writer_with(lambda _: producer, records_max)
    writer.fence()
    writer.send(batch(b"a", 10))
    producer.on_flush.append(lambda: writer.send(batch(b"b", 20, has_checkpoint=has_checkpoint)))
    assert writer.step()
    assert writer.committed_lsn == (0 if len(committed[0]) == 5 else 10)
    assert writer.step()
    writer.check()
    assert (producer.committed, writer.committed_lsn, writer.queued_bytes) == (committed, lsn, 0)
