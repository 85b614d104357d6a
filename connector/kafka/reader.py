"""Reads what Walferry committed to its internal topics and its tables' topics.

Under `read_committed` a partition ends at its oldest open transaction, and stopping there would give a
stale checkpoint. So a read with `to_log_end` goes on to the end of the log as it was when the read began. After
the fence, no earlier instance can add to that.

Shown by tests/system/kafka/test_checkpoint.py.
"""

import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from connector.errors import Transient
from connector.kafka.client import REQUEST_DEADLINE_S, Clients
from connector.kafka.topics import Topics
from connector.model.records import FetchedRecords
from connector.state import snapshots

FIRST_WINDOW = 64
SNAPSHOT_WINDOW = 8192
BATCH_RECORDS_MAX = 2000
BATCH_BYTES = 512 << 10
END_RECORDS = 500  # more than the rows of one WAL record
SEEK_OFFSETS_MIN = 2000  # a smaller gap is read through, since a seek drops all that was fetched ahead


def committed_consumer(clients: Clients, *, wait_ms: int = 10) -> Consumer:
    defaults = {
        "group.id": clients.settings.name,
        "queued.max.messages.kbytes": 1024,
        # That limit counts only values. A small record takes far more memory, and a fetch is unpacked whole.
        "queued.min.messages": 10_000,
        "max.partition.fetch.bytes": 256 << 10,
    }
    fixed = {
        "isolation.level": "read_committed",
        "enable.partition.eof": True,
        "enable.auto.commit": False,
        "auto.offset.reset": "error",
        "fetch.queue.backoff.ms": 10,
        "fetch.wait.max.ms": wait_ms,
    }
    with clients.classified("connect"):
        return Consumer(clients.properties(defaults, fixed))


class Reader:
    def __init__(self, clients: Clients, topics: Topics) -> None:
        self._clients = clients
        self._topics = topics
        self._consumer = committed_consumer(clients)
        self._spare: Consumer | None = None  # for `batches`
        self._spare_lock = threading.Lock()
        self._is_closed = False

    def last(self, topic: str, *, to_log_end: bool) -> bytes | None:
        """The last committed value of a one-partition topic. Reads from the end, so a long log costs no more."""
        span = self._topics.offsets([(topic, 0)], to_log_end=to_log_end)[topic, 0]
        window = FIRST_WINDOW
        while True:
            value = None
            for message in self._read(topic, 0, span[-window:]):
                value = message.value() or value
            if value is not None or window >= len(span):
                return value
            window *= 16

    def latest(self, topic: str, *, to_log_end: bool) -> dict[bytes, bytes]:
        """Each key's last committed value in a one-partition topic."""
        return self.latest_in(topic, self._topics.offsets([(topic, 0)], to_log_end=to_log_end)[topic, 0])

    def since_snapshot(self, topic: str, *, to_log_end: bool) -> list[snapshots.Entry]:
        """The committed records of a one-partition topic, from its last snapshot or else from its start."""
        span = self._topics.offsets([(topic, 0)], to_log_end=to_log_end)[topic, 0]
        window = SNAPSHOT_WINDOW
        while True:
            entries: list[snapshots.Entry] = []
            is_whole = window >= len(span)
            for message in self._read(topic, 0, span[-window:]):
                entries.append((message.key(), message.value()))
                count = int(dict(message.headers() or ()).get(snapshots.HEADER) or 0)
                if 0 < count <= len(entries):
                    entries, is_whole = entries[-count:], True
            if is_whole:
                return entries
            window *= 8

    def recent(self, topic: str, count: int) -> dict[bytes, bytes]:
        """As `latest`, among the last so many records."""
        return self.latest_in(topic, self._topics.offsets([(topic, 0)], to_log_end=False)[topic, 0][-count:])

    def values(self, topic: str, span: range) -> list[bytes]:
        """The committed values of a one-partition topic, from the span's start to its end or further."""
        return [value for message in self._read(topic, 0, span) if (value := message.value())]

    def ends(self, topic: str) -> list[FetchedRecords]:
        """The last records of each partition that has any."""
        found = []
        for number, span in self.spans(topic, to_log_end=True).items():
            window = END_RECORDS
            while not (messages := list(self._read(topic, number, span[-window:]))) and window < len(span):
                window *= 4
            found.append(_fetched(number, span[-window:], messages))
        return [batch for batch in found if batch.keys]

    def latest_in(self, topic: str, span: range) -> dict[bytes, bytes]:
        values = {message.key(): message.value() for message in self._read(topic, 0, span)}
        return {key: value for key, value in values.items() if key is not None and value is not None}

    def with_records(self, names: Collection[str]) -> list[str]:
        """Those of the topics that hold a committed record."""
        spans = self._topics.offsets(self._partitions(names), to_log_end=False)
        found: list[str] = []
        for (name, number), span in spans.items():
            if name not in found and any(True for _ in self._read(name, number, span)):
                found.append(name)
        return found

    def ever_written(self, names: Collection[str]) -> list[str]:
        """As `with_records`, and also the topics whose records have expired: their consumers still have the rows."""
        found = self.with_records(names)
        spans = self._topics.offsets(self._partitions([name for name in names if name not in found]), to_log_end=True)
        return found + list(dict.fromkeys(name for (name, _), span in spans.items() if span.start))

    def _partitions(self, names: Collection[str]) -> list[tuple[str, int]]:
        counts = self._topics.counts_of(names)
        return [(name, number) for name in names for number in range(counts.get(name, 0))]

    def spans(self, topic: str, *, to_log_end: bool) -> dict[int, range]:
        """The offsets of each partition. If `to_log_end`, they include transactions that are still open."""
        spans = self._topics.offsets(self._partitions([topic]), to_log_end=to_log_end)
        return {number: span for (_, number), span in spans.items()}

    def batches(self, topic: str, spans: Iterable[tuple[int, range]]) -> Generator[FetchedRecords]:
        """Reads the spans in order. Batches are empty while a transaction is open. It may run on another thread."""
        if not (spans := [(number, span) for number, span in spans if span]):
            return
        with self._clients.classified(f"read {topic}"), self._borrowed_consumer() as consumer:
            consumer.list_topics(topic, timeout=REQUEST_DEADLINE_S)
            cursor = None
            for number, span in spans:
                if not (cursor and cursor.is_just_before(number, span.start)):
                    cursor = _Cursor(consumer, TopicPartition(topic, number, span.start), self._is_record)
                yield from cursor.batches(span)

    def follow(self, topics: Collection[str], *, from_beginning: bool) -> Iterator[Message | None]:
        """Yields records for ever, and None while there are none. The first None means the start offsets are fixed."""
        spans = self._topics.offsets(self._partitions(topics), to_log_end=False)
        with (
            self._clients.classified("read events"),
            closing(committed_consumer(self._clients, wait_ms=200)) as consumer,
        ):
            consumer.assign([TopicPartition(*at, s.start if from_beginning else s.stop) for at, s in spans.items()])
            yield None
            while True:
                if (message := consumer.poll(0.2)) is None or self._is_record(message):
                    yield message

    def close(self) -> None:
        self._consumer.close()
        with self._spare_lock:
            self._is_closed = True
            spare, self._spare = self._spare, None
        if spare is not None:
            spare.close()

    @contextmanager
    def _borrowed_consumer(self) -> Iterator[Consumer]:
        """Reuses one consumer between reads: each new one starts threads, whose freed memory the allocator keeps."""
        with self._spare_lock:
            spare, self._spare = self._spare, None
        consumer = committed_consumer(self._clients) if spare is None else spare
        try:
            yield consumer
            consumer.unassign()
        except BaseException:
            consumer.close()
            raise
        with self._spare_lock:
            if is_kept := self._spare is None and not self._is_closed:
                self._spare = consumer
        if not is_kept:
            consumer.close()

    def _read(self, topic: str, partition: int, span: range) -> Generator[Message]:
        if not span:
            return
        with self._clients.classified(f"read {topic}"):
            self._consumer.list_topics(topic, timeout=REQUEST_DEADLINE_S)  # finds the leader now, not on a timer
            self._consumer.assign([TopicPartition(topic, partition, span.start)])
            try:
                yield from self._until_end(topic, span.stop)
            finally:
                self._consumer.unassign()

    def _until_end(self, topic: str, end: int) -> Iterator[Message]:
        heard_at = time.monotonic()
        while time.monotonic() - heard_at < REQUEST_DEADLINE_S:
            if (message := self._consumer.poll(0.5)) is None:
                continue
            if self._is_record(message):
                heard_at = time.monotonic()
                yield message
            elif (message.offset() or 0) >= end:
                return
        raise Transient(f"Kafka did not give the end of {topic}; another producer may have a transaction open in it")

    def _is_record(self, message: Message) -> bool:
        # confluent-kafka requires a group id, but nothing here uses the group.
        harmless = KafkaError._PARTITION_EOF, KafkaError.GROUP_AUTHORIZATION_FAILED
        if (error := message.error()) is not None and error.code() not in harmless:
            raise self._clients.error(f"read {message.topic()}", error)
        return error is None


class _Cursor:
    """Reads one partition forwards. Each batch has exactly the committed records within its offsets."""

    def __init__(self, consumer: Consumer, start: TopicPartition, is_record: Callable[[Message], bool]) -> None:
        consumer.assign([start])
        self._consumer = consumer
        self._is_record = is_record
        self._partition: int = start.partition
        self._given_to: int = start.offset
        self._fetched_to: int = start.offset
        self._fetched: list[Message] = []
        self._count = FIRST_WINDOW

    def is_just_before(self, partition: int, offset: int) -> bool:
        return partition == self._partition and self._given_to <= offset < self._fetched_to + SEEK_OFFSETS_MIN

    def batches(self, span: range) -> Iterator[FetchedRecords]:
        at = span.start
        while at < span.stop:
            while self._fetched_to <= at and self._fetch():
                pass
            stop = max(at, min(self._fetched_to, span.stop))
            first, end = (bisect_left(self._fetched, offset, key=_offset) for offset in (at, stop))
            yield _fetched(self._partition, range(at, stop), self._fetched[first:end])
            self._given_to = at = stop

    def _fetch(self) -> bool:
        """False if nothing new came."""
        fetched_to = self._fetched_to
        self._fetched = []
        messages = self._consumer.consume(self._count, 0.02)
        if any(map(Message.error, messages)):
            notices = [m for m in messages if not self._is_record(m)]
            ends = [_offset(m) for m in notices if m.partition() == self._partition]
            self._fetched_to = max([self._fetched_to, *ends])
            messages = [m for m in messages if m.error() is None]
        if messages:
            self._fetched_to = max(self._fetched_to, _offset(messages[-1]) + 1)
        if size_bytes := sum(map(len, messages)):
            self._count = max(1, min(BATCH_RECORDS_MAX, len(messages) * BATCH_BYTES // size_bytes))
        self._fetched = messages
        return self._fetched_to > fetched_to


def _fetched(partition: int, offsets: range, messages: list[Message]) -> FetchedRecords:
    keys = list(map(Message.key, messages))
    values = list(map(Message.value, messages))
    return FetchedRecords(partition, offsets, keys, values, lambda: map(Message.headers, messages))


def _offset(message: Message) -> int:
    return message.offset() or 0
