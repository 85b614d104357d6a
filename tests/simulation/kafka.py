"""A broker with transactions and fencing, the registry, and the adapters to both."""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException

from connector.errors import TopicRefused, Transient, raise_all
from connector.model.records import FetchedRecords, TopicKind, TopicLog


@dataclass(eq=False)
class Outcome:
    committed: bool | None = None


class Entry(NamedTuple):
    key: bytes | None
    value: bytes | None
    outcome: Outcome
    headers: list | None = None


class Broker:
    def __init__(self):
        self.logs = {}  # by topic: a list for each partition
        self.epochs = Counter()  # by transactional id
        self.starts = Counter()  # the first offset of each topic's partition 0
        self.refused_topics = set()  # a session that checks one must not use it
        self.open = {}
        self.schemas = []

    def end_transaction(self, name, *, commit):
        """As in Kafka, the request does not say which transaction it means."""
        if name in self.open:
            self.open.pop(name).committed = commit

    def committed(self, topic, partition=0):
        return [entry for entry in self.logs[topic][partition] if entry.outcome.committed]

    def table_states(self):
        entries = self.committed("sim.tables") if "sim.tables" in self.logs else ()
        return list(map(json.loads, {key: value for key, value, *_ in entries if key.startswith(b"table/")}.values()))


class Producer:
    def __init__(self, process, properties):
        self._process, self._broker, self._name = process, process.broker, properties["transactional.id"]
        self._queue, self._pause_s = [], properties["retry.backoff.ms"] / 1000

    def list_topics(self, timeout):
        self._request()

    def init_transactions(self, timeout):
        self._request()
        self._broker.end_transaction(self._name, commit=False)
        self._broker.epochs[self._name] += 1
        self._epoch = self._broker.epochs[self._name]

    def begin_transaction(self):
        pass

    def produce(self, *record):
        self._queue.append(record)

    def __len__(self):
        return len(self._queue)

    def poll(self, timeout):
        return len(self._queue) - self.flush(timeout)

    def flush(self, timeout):
        self._request(fenced=True)
        count = self._process.world.chance.randint(len(self._queue) // 2, len(self._queue) + 1)
        for topic, value, key, partition, *rest in self._queue[:count]:
            outcome = self._broker.open.setdefault(self._name, Outcome())
            self._broker.logs[topic][partition].append(Entry(key, value, outcome, rest[-1] if rest else None))
        del self._queue[:count]
        return len(self._queue)

    def commit_transaction(self):
        process, world = self._process, self._process.world
        if process.suffers("a commit that is sent twice", one_in=40):
            world.spawn(self._stray_commit)
            world.sleep(self._pause_s * world.chance.uniform(0.8, 1.2))
        self._request(fenced=True)
        self._broker.end_transaction(self._name, commit=True)
        process.call()
        if process.suffers("a commit whose answer is lost", one_in=60):
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    def _stray_commit(self):
        """It waits for the worst moment: while a later transaction is open."""
        self._process.world.sleep(1.3 * self._pause_s)
        for _ in range(500):
            if self._name not in self._broker.open:
                self._process.world.sleep(0.001)
        if self._epoch == self._broker.epochs[self._name]:
            self._broker.end_transaction(self._name, commit=True)

    def _request(self, *, fenced=False):
        self._process.call()
        if self._process.suffers("a request that Kafka fails", one_in=600):
            raise KafkaException(KafkaError(KafkaError._TRANSPORT))
        if fenced and self._epoch != self._broker.epochs[self._name]:
            raise KafkaException(KafkaError(KafkaError._FENCED))


class Adapter:
    def __init__(self, process):
        self._process, self._broker = process, process.broker

    def _request(self):
        self._process.call()
        if self._process.suffers(f"a failure of the {type(self).__name__.lower()}", one_in=400):
            raise Transient("A server is away")


class Topics(Adapter):
    warnings = ()

    def partition_counts(self):
        self._request()
        return {name: len(partitions) for name, partitions in self._broker.logs.items()}

    def counts_of(self, names):
        return {name: count for name, count in self.partition_counts().items() if name in names}

    def exists(self, name):
        return name in self.partition_counts()

    def keeping_configs(self):
        return nullcontext()

    def ensure(self, wanted):
        self.check(wanted)
        for name, kind, *_ in wanted:
            self._broker.logs.setdefault(
                name, [[] for _ in range(3 if kind in (TopicKind.KEYED, TopicKind.LOG) else 1)]
            )
        return self.partition_counts()

    def logs(self, names):
        return {
            name: TopicLog(name, self._broker.starts[name], sum(map(len, self._broker.logs[name]))) for name in names
        }

    def only_compacted(self, names):
        return set(names)

    def check(self, wanted):
        refused = sorted(self._broker.refused_topics.intersection(topic.name for topic in wanted))
        raise_all([TopicRefused("Refused.", "none.", name) for name in refused])

    def delete_records(self, topic, below):
        self._request()
        self._broker.starts[topic] = max(self._broker.starts[topic], below[0])

    def smallest_batch_limit(self, names):
        return 1 << 20

    def check_transaction_log(self, existing):
        pass


class Reader(Adapter):
    def latest(self, topic, *, to_log_end):
        self._request()
        return {
            key: value for key, value in dict(entry[:2] for entry in self._broker.committed(topic)).items() if value
        }

    def since_snapshot(self, topic, *, to_log_end):
        self._request()
        return [entry[:2] for entry in self._broker.committed(topic)]

    def last(self, topic, *, to_log_end):
        return next(iter(self.latest(topic, to_log_end=to_log_end).values()), None)

    def with_records(self, names):
        logs = self._broker.logs
        return [name for name in names if any(entry.outcome.committed for log in logs.get(name, ()) for entry in log)]

    def spans(self, topic, *, to_log_end):
        self._request()
        return {
            number: range(self._broker.starts[topic], len(log)) for number, log in enumerate(self._broker.logs[topic])
        }

    def batches(self, topic, spans):
        size = self._process.world.chance.choice([3, 1000])
        for number, span in ((n, whole[at : at + size]) for n, whole in spans for at in range(0, len(whole), size)):
            self._request()
            if span.start < self._broker.starts[topic]:
                raise Transient("The offset is out of range")
            entries = self._broker.logs[topic][number][span.start : span.stop]
            while any(entry.outcome.committed is None for entry in entries):
                yield FetchedRecords(number, range(0), [], [])
            entries = [entry for entry in entries if entry.outcome.committed]
            keys, values, _, headers = map(list, zip(*entries, strict=True)) if entries else ([], [], [], [])
            yield FetchedRecords(number, span, keys, values, headers.copy)


class CommandConsumer(Reader):
    def __init__(self, process, topic):
        super().__init__(process)
        self._topic, self._taken = topic, set()

    def take(self):
        found = {
            key: value for key, value in self.latest(self._topic, to_log_end=True).items() if key not in self._taken
        }
        self._taken.update(found)
        return found


class Registry(Adapter):
    registers = True

    def register(self, subject, schema):
        self._request()
        if schema not in self._broker.schemas:
            self._broker.schemas.append(schema)
        return self._broker.schemas.index(schema) + 1

    def would_take(self, subject, schema):
        return True

    def schema(self, schema_id):
        return self._broker.schemas[schema_id - 1]
