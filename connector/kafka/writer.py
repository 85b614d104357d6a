"""Writes record batches in Kafka transactions, on a thread of its own, while the pipeline reads on.

`fence` aborts an earlier instance's open transaction and refuses its later commits. From then on each
transaction holds records and, last, the checkpoint that covers them. `committed_lsn` rises only after
the broker has acknowledged such a commit. In a backlog, queued batches share one transaction, which commits
the last batch's checkpoint.

No error proves that a commit failed: the broker may take it after the client has given up. So the first
error or missed deadline ends this writer for good. The next session fences, and reads what was committed.

A commit request does not name its transaction. If librdkafka retries one, the first copy may still arrive and commit
the next transaction: a stray commit. librdkafka reports no retry, but it pauses before each, so a commit that took as
long as that pause may have been retried. The producer is then replaced, and its new epoch makes the broker refuse the
stray commit. Where commits are often that slow, the new producer gets a longer pause, so that it need not be replaced.

If we die here: the transaction commits whole or is aborted whole, and the checkpoint with it.

Shown by tests/system/delivery/test_exactly_once.py, tests/system/kafka/test_stray_commits.py and
tests/system/runtime/test_outages.py.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, Message

from connector.errors import Fatal, TopicRefused, Transient
from connector.kafka.client import REQUEST_DEADLINE_S, Clients
from connector.kafka.producer import give_up_records, produce
from connector.model.records import Record, RecordBatch
from connector.model.timing import Clock

log = logging.getLogger(__name__)

BATCH_BYTES = 1_000_000  # librdkafka sends a partition one batch in each round trip, and spins while it waits
RECORD_BYTES_MAX = 100_000_000  # a broker hangs up on a request over 100 MiB
TRANSACTION_TIMEOUT_MS = 120_000
SHARED_S_MAX = 0.5
# A commit returns before its markers are written. A transaction that begins sooner is refused, and waits 20 ms.
# librdkafka itself waits another millisecond before it asks.
MARKERS_S = 0.001
ABORT_S = 0.5
MANY_TOPICS = 50
TOPIC_SAMPLE_STEP = 20
OPENING_KEY = b"opening"
POLL_S = 0.005
IN_FLIGHT_BYTES = 6 << 20  # left with librdkafka, so that the broker has work while the next batch is handed over
LINGER_MS = 10  # with many topics no batch fills up, and the broker would idle. A commit does not wait for it.
RETRY_PAUSE_S_MIN = 0.3
RETRY_PAUSE_S_MAX = 5.0
RETRIED_SHARE = 0.75  # of the pause, which varies by a fifth
RECENT_COMMITS = 20
_PURGED = (KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)


class Writer:
    def __init__(
        self,
        clients: Clients,
        topic_limit_bytes: int | None,
        on_progress: Callable[[], None],
        stored_checkpoint: Callable[[], bytes | None],
        clock: Clock,
    ) -> None:
        self._clients = clients
        self._stored_checkpoint = stored_checkpoint
        self._clock = clock
        self._on_progress = on_progress
        defaults = {
            "transaction.timeout.ms": TRANSACTION_TIMEOUT_MS,
            "compression.type": clients.compression,
            "batch.size": BATCH_BYTES,
            "linger.ms": LINGER_MS,
            "message.max.bytes": RECORD_BYTES_MAX,
            "queue.buffering.max.messages": 0,
            "topic.metadata.refresh.fast.interval.ms": 100,
        }
        fixed = {
            "transactional.id": clients.settings.name,
            "delivery.report.only.error": True,
            "on_delivery": self._undelivered,
        }
        self._properties = properties = clients.properties(defaults, fixed)
        # librdkafka never splits a batch that a topic finds too large.
        self.batch_bytes = properties["batch.size"] = min(int(properties["batch.size"]), topic_limit_bytes or 2**31)
        self.record_bytes_max = min(int(properties["message.max.bytes"]), RECORD_BYTES_MAX)
        self.timeout_s = int(properties["transaction.timeout.ms"]) / 1000
        self._batches: deque[RecordBatch] = deque()  # a batch stays here until it is written
        self._sent_at: deque[float] = deque()  # of each of those
        self._topics: set[str] = set()  # a sample of the topics that were written to
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="writer", daemon=True)
        self._closed = False
        self._in_transaction = False
        self._failure: BaseException | None = None
        self._busy_since = 0.0
        self._begun_at = 0.0
        self.queued_bytes = 0
        self.committed_lsn = 0  # the slot may be confirmed up to here
        self.delivered_lsn = 0  # source transactions that commit below this are in Kafka
        self.delay_s = 0.0  # of the last batch, from `send` until it was written
        self.commits = 0
        self.records = 0
        self._open_records = 0
        self._open_checkpoints = 0
        self._commit_times_s = deque([0.0, 0.0], maxlen=RECENT_COMMITS)
        self._retry_pause_s = RETRY_PAUSE_S_MIN

    def fence(self) -> None:
        self._retry_pause_s = self._fitting_pause_s()
        pause_ms = round(1000 * self._retry_pause_s)
        pauses = {"retry.backoff.ms": pause_ms, "retry.backoff.max.ms": max(pause_ms, 1000)}
        with self._clients.classified("begin transactions"):
            producer = self._clients.producer(self._properties | pauses)
            try:
                producer.list_topics(timeout=REQUEST_DEADLINE_S)  # finds the coordinator now, not on a timer
                self._check_open()  # a commit can return after its session has ended, and the next one has begun
                producer.init_transactions(2 * REQUEST_DEADLINE_S)
                self._producer = producer
            finally:
                del producer  # one that has timed out goes on trying, and would fence a later session

    def start(self) -> None:
        self._thread.start()

    def send(self, batch: RecordBatch) -> None:
        with self._changed:
            if not self._batches:
                self._busy_since = self._clock.monotonic()
            self._sent_at.append(self._clock.monotonic())
            self._batches.append(batch)
            self.queued_bytes += batch.size_bytes
            self._changed.notify()

    @property
    def idle(self) -> bool:
        return not self._batches

    @property
    def waiting_s(self) -> float:
        """How long the writer has been working on the current batch."""
        return self._clock.monotonic() - self._busy_since if self._batches else 0.0

    def check(self) -> None:
        """Raises what ended the writer. A commit can block for a whole outage, hence the deadline."""
        if self._failure:
            raise self._failure
        if self.waiting_s > self.timeout_s + 5:
            raise Transient(f"Kafka has not finished a transaction in {self.timeout_s:g} s")

    @property
    def was_refused(self) -> bool:
        return isinstance(self._failure, Fatal)

    def close(self) -> None:
        """Stops the writer. It waits at most ABORT_S, even if a broker is down."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join(ABORT_S)

    def step(self) -> bool:
        """Writes the next batch, unless there is none or the writer has ended."""
        if self._closed or self._failure or not self._batches:
            return False
        try:
            self._write(self._batches[0])
            with self._changed:
                self.queued_bytes -= self._batches.popleft().size_bytes
                self._busy_since = self._clock.monotonic()
                self.delay_s = self._busy_since - self._sent_at.popleft()
        except Exception as error:  # noqa: BLE001 - `check` raises it in the pipeline's thread
            self._failure = self._failure or error
        self._on_progress()
        return True

    def _work(self) -> None:
        while not (self._closed or self._failure):
            with self._changed:
                self._changed.wait_for(lambda: self._batches or self._closed)
            self.step()
        if self._in_transaction:
            # The abort is optional. Without it, consumers would wait for the next fence or the timeout.
            with suppress(KafkaException, SystemError):
                self._producer.abort_transaction(ABORT_S)
        give_up_records(self._producer)
        # Closing the producer would block while a broker is down. Dropping the reference does not.
        del self._producer

    def _write(self, batch: RecordBatch) -> None:
        with self._clients.classified("commit a transaction"):
            try:
                return self._transact(batch)
            except KafkaException as exception:
                error = exception.args[0]
            # After a refusal, such as for an ACL, `produce` says only that the producer is in the wrong state.
            if error.code() == KafkaError._STATE:
                self._producer.begin_transaction()  # it raises the refusal, and unlike a commit it changes nothing
            raise KafkaException(error)

    def _transact(self, batch: RecordBatch) -> None:
        if not self._in_transaction:
            self._producer.begin_transaction()
            self._begun_at = self._clock.monotonic()
            self._in_transaction = True
            if batch.checkpoint:
                # Adds the checkpoint's partition to the transaction with the others, which saves a round trip.
                self._producer.produce(batch.checkpoint[0], None, OPENING_KEY, 0)
        self._produce(batch)
        count = len(batch.records)
        batch.records.clear()  # librdkafka has copies
        self._open_records += count
        if batch.checkpoint:
            self._open_checkpoints += 1
            # The next batch may still come while these records are on their way.
            self._flush(unless=self._next_may_share_transaction)
        if not batch.checkpoint or self._next_may_share_transaction():
            self._flush(leaving=count * IN_FLIGHT_BYTES // max(batch.size_bytes, 1))
            return
        # Records go first, so that even a stray commit cannot store a checkpoint without them.
        self._flush()
        self._producer.produce(*batch.checkpoint)
        self._flush()
        self._in_transaction = False
        asked_at = self._clock.monotonic()
        self._producer.commit_transaction()
        self.committed_lsn = batch.slot_lsn
        self.delivered_lsn = batch.confirm_lsn
        self.records += self._open_records
        self._open_records = 0
        self.commits += self._open_checkpoints
        self._open_checkpoints = 0
        self._commit_times_s.append(self._clock.monotonic() - asked_at)
        may_be_retried = self._commit_times_s[-1] >= RETRIED_SHARE * self._retry_pause_s
        if may_be_retried or self._fitting_pause_s() < self._retry_pause_s / 4:
            self._fence_strays(batch.checkpoint)
        self._clock.sleep(MARKERS_S)

    def _fitting_pause_s(self) -> float:
        """By the second slowest commit, since one says nothing of the link."""
        return min(max(RETRY_PAUSE_S_MIN, 3 * sorted(self._commit_times_s)[-2]), RETRY_PAUSE_S_MAX)

    def _fence_strays(self, committed: Record) -> None:
        log.debug("A commit was slow, or commits are quick again, so the producer is replaced")
        self.fence()
        # That also fences any instance that has taken over meanwhile. If one has committed, our position is stale.
        if self._stored_checkpoint() != committed[1]:
            raise Transient("Another instance has written a checkpoint")

    def _next_may_share_transaction(self) -> bool:
        if len(self._batches) < 2 or not (following := self._batches[1]).checkpoint:
            return False
        fits = self._open_records + len(following.records) <= self._clients.settings.kafka.max_transaction_records
        return fits and self._clock.monotonic() - self._begun_at < min(SHARED_S_MAX, self.timeout_s / 10)

    def _produce(self, batch: RecordBatch) -> None:
        self._topics.update(record[0] for record in batch.records[::TOPIC_SAMPLE_STEP])
        try:
            return produce(self._producer, batch.records, among_many_topics=len(self._topics) > MANY_TOPICS)
        except BufferError:
            raise Fatal(
                "The producer's queue cannot hold one batch.",
                "remove `queue.buffering.max.*` from `kafka.client`.",
            ) from None
        except KafkaException as exception:
            error = exception.args[0]
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            topic, value, *_ = max(batch.records, key=lambda record: len(record[1] or b""))
            raise _too_large(topic, len(value or b""))
        self._flush()  # an earlier record's failure is the better explanation
        raise KafkaException(error)

    def _flush(self, leaving: int = 0, unless: Callable[[], bool] = lambda: False) -> None:
        """Waits until at most `leaving` records are in the producer's queue, or `unless` is true.

        librdkafka spins while it flushes. It sends full batches without a flush, so with much queued we poll first.
        """
        while len(self._producer) > leaving and not unless():
            try:
                if self.queued_bytes < 2 * self.batch_bytes or not self._producer.poll(POLL_S):
                    self._producer.flush(POLL_S)
            except SystemError as error:  # confluent-kafka raises this for a fatal error while a report is pending
                raise Transient(f"Kafka ended the producer: {error.__cause__}") from None
            self._check_open()
        self._check_open()

    def _check_open(self) -> None:
        if self._failure or self._closed:
            raise self._failure or Transient("The writer was closed")

    def _undelivered(self, error: KafkaError, message: Message) -> None:
        if self._failure or error.code() in _PURGED:
            return
        if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
            self._failure = _too_large(message.topic() or "", len(message))
        else:
            self._failure = self._clients.error(f"write to {message.topic()}", error, message.topic())


def _too_large(topic: str, size_bytes: int) -> Fatal:
    return TopicRefused(
        f"A record of {size_bytes} bytes is too large for the topic {topic}.",
        f"raise the topic's max.message.bytes. A record can have up to {RECORD_BYTES_MAX} bytes.",
        topic,
    )
