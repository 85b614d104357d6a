"""Creates topics, and checks the ones that exist."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TypeVar

import confluent_kafka
from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (
    AclOperation,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewTopic,
    OffsetSpec,
    ResourceType,
    TopicDescription,
)

from connector.errors import Fatal, TopicRefused, Transient, collecting, raise_all
from connector.kafka import topic_rules
from connector.kafka.client import ACL_FIX, REQUEST_DEADLINE_S, Clients
from connector.model.records import TopicKind, TopicLog, WantedTopic
from connector.model.timing import polls

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_ANSWER_S = 3.0
TOPICS_AT_ONCE = 200
# KRaft writes up to 10,000 records for one request: one for each topic, partition and setting.
RECORDS_AT_ONCE = 5000
DEFAULT_PARTITIONS_GUESS = 100
_REFUSED_SETTING = KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REQUEST
_LOG_REPLICAS = "transaction.state.log.replication.factor"

# confluent-kafka 2.16 never frees the id in a topic's description, and we describe topics every few seconds.
# It looks this name up for each id, so with a cache it keeps only one object for each topic.
confluent_kafka.Uuid = cache(confluent_kafka.Uuid)  # type: ignore[misc, assignment]


class Topics:
    def __init__(self, clients: Clients) -> None:
        self._clients = clients
        self._settings = clients.settings.kafka.topics
        self.warnings: list[str] = []
        self._kept_configs: dict[str, dict[str, str]] | None = None
        with clients.classified("connect"):
            self._admin = AdminClient(clients.properties({}, {}))

    def close(self) -> None:
        """Ends the client's threads now, although an error's traceback may keep this object for long.

        A request of another thread would never be answered, so a session leaves this to the garbage collector.
        """
        del self._admin

    def reach(self) -> None:
        """Checks that Kafka answers. It fails sooner than other requests do, and names the cause."""
        with self._clients.classified("answer"):
            try:
                self._admin.list_topics(timeout=FIRST_ANSWER_S)
            finally:
                self._admin.poll(0)

    @contextmanager
    def keeping_configs(self) -> Iterator[None]:
        """For a start, which has several questions about each topic's settings."""
        self._kept_configs = {}
        try:
            yield
        finally:
            self._kept_configs = None

    def check(self, wanted: Sequence[WantedTopic]) -> None:
        """Raises the problems that `ensure` and later writes would meet, without changing anything."""
        wanted = _distinct(wanted)
        counts = self.partition_counts()
        problems: list[Fatal] = []
        existing = [topic for topic in wanted if topic.name in counts]
        with collecting(problems):
            self._check(existing, counts)
        with collecting(problems):
            self._create([topic for topic in wanted if topic.name not in counts], as_trial=True)
        names = TopicCollection([topic.name for topic in existing])
        describe = partial(self._admin.describe_topics, request_timeout=REQUEST_DEADLINE_S)
        answers = describe(names, include_authorized_operations=True) if existing else {}
        for name, answer in answers.items():
            with collecting(problems), self._clients.classified(f"describe the topic {name}", name):
                allowed = answer.result().authorized_operations
                if allowed and not {AclOperation.READ, AclOperation.WRITE} <= set(allowed):
                    raise TopicRefused(f"This user may not both read and write the topic {name}.", ACL_FIX, name)
        with collecting(problems):
            self.check_transaction_log(counts)
        raise_all(problems)

    def check_transaction_log(self, existing: Collection[str]) -> None:
        """Refuses a cluster with too few brokers for its transaction log. A transaction there would only time out."""
        if "__transaction_state" in existing:
            return
        with suppress(KafkaException):  # reading a broker's config needs a cluster ACL, which we do not require
            brokers = self._admin.list_topics(timeout=REQUEST_DEADLINE_S).brokers
            resource = ConfigResource(ResourceType.BROKER, str(min(brokers)))
            config = self._admin.describe_configs([resource], request_timeout=FIRST_ANSWER_S)[resource].result()
            if (entry := config.get(_LOG_REPLICAS)) and int(entry.value) > len(brokers):
                raise Fatal(
                    f"The brokers' {_LOG_REPLICAS} is {entry.value}, and only {len(brokers)} are up, so Kafka can "
                    "begin no transaction.",
                    "start the others. On a single broker, set it and transaction.state.log.min.isr to 1.",
                )

    def delete(self, names: Collection[str]) -> None:
        for some in _batches(names):
            for name, outcome in self._admin.delete_topics(some).items():
                with self._clients.classified(f"delete the topic {name}"):
                    outcome.result()

    def delete_records(self, topic: str, below: Mapping[int, int]) -> None:
        """`below` has an offset for each partition."""
        asked = [TopicPartition(topic, partition, offset) for partition, offset in below.items()]
        for outcome in self._admin.delete_records(asked, request_timeout=REQUEST_DEADLINE_S).values():
            with self._clients.classified(f"delete records of {topic}", topic):
                outcome.result()

    def partition_counts(self) -> dict[str, int]:
        with self._clients.classified("list topics"):
            try:
                listed = self._admin.list_topics(timeout=REQUEST_DEADLINE_S).topics
            finally:
                self._admin.poll(0)
        return {name: len(topic.partitions) for name, topic in listed.items()}

    def ensure(self, wanted: Sequence[WantedTopic]) -> dict[str, int]:
        """Creates the topics that are missing, and returns each one's count of partitions."""
        wanted = _distinct(wanted)
        names = [topic.name for topic in wanted]
        counts = self.counts_of(names)
        self._check([topic for topic in wanted if topic.name in counts], counts)
        self._create([topic for topic in wanted if topic.name not in counts], as_trial=False)
        for _ in polls(time, REQUEST_DEADLINE_S + len(names) / 100, 0.01):
            if not (unlisted := [name for name in names if not counts.get(name)]):
                return counts
            counts |= self.counts_of(unlisted)
        raise Transient("Kafka does not list a topic that it has just created")

    def counts_of(self, names: Collection[str]) -> dict[str, int]:
        """The partitions of those that exist. For a few topics, this spares the list of all the cluster's."""
        if len(names) <= TOPICS_AT_ONCE:
            with suppress(Fatal, Transient):  # the list leaves out a topic that we may not see, and explains an outage
                return {name: len(topic.partitions) for name, topic in self._described(names).items()}
        counts = self.partition_counts()
        return {name: counts[name] for name in names if name in counts}

    def exists(self, name: str) -> bool:
        """Unlike the lists, it raises TopicRefused if we may not see the topic."""
        return name in self._described([name])

    def logs(self, names: Collection[str]) -> dict[str, TopicLog]:
        """The id and the offsets of each topic. Topics that do not exist are left out."""
        return {name: log for some in _batches(set(names)) for name, log in self._logs(some).items()}

    def _described(self, names: Collection[str]) -> dict[str, TopicDescription]:
        asked = TopicCollection(list(set(names)))
        answers = self._admin.describe_topics(asked, request_timeout=REQUEST_DEADLINE_S) if names else {}
        found = {}
        for name, answer in answers.items():
            error = answer.exception()
            if not (isinstance(error, KafkaException) and error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART):
                with self._clients.classified(f"describe the topic {name}", name):
                    found[name] = answer.result()
        return found

    def _logs(self, names: list[str]) -> dict[str, TopicLog]:
        found = self._described(names)
        partitions = [(name, partition.id) for name, topic in found.items() for partition in topic.partitions]
        starts = Counter[str]()
        ends = Counter[str]()
        for (name, _), span in self.offsets(partitions, to_log_end=True).items():
            starts[name] += span.start
            ends[name] += span.stop
        return {name: TopicLog(str(topic.topic_id), starts[name], ends[name]) for name, topic in found.items()}

    def only_compacted(self, names: Collection[str]) -> set[str]:
        """The topics that are only compacted, so that their records never expire."""
        return {name for name, config in self._configs(names).items() if config["cleanup.policy"] == "compact"}

    def own_config(self, topic: str, names: Collection[str]) -> dict[str, str | None]:
        """Those settings as the topic itself has them. None for one that it takes from the broker."""
        resource = ConfigResource(ResourceType.TOPIC, topic)
        with self._clients.classified(f"describe the topic {topic}", topic):
            config = self._admin.describe_configs([resource], request_timeout=REQUEST_DEADLINE_S)[resource].result()
        own = {
            name: entry.value
            for name, entry in config.items()
            if entry.source == ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        }
        return {name: own.get(name) for name in names}

    def set_config(self, topic: str, values: Mapping[str, str | None]) -> None:
        """None gives a setting back to the broker. All change at once."""
        entries = [
            ConfigEntry(
                name, value, incremental_operation=AlterConfigOpType.DELETE if value is None else AlterConfigOpType.SET
            )
            for name, value in values.items()
        ]
        if not entries:
            return
        resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=entries)
        try:
            with self._clients.classified(f"change the settings of {topic}", topic):
                self._admin.incremental_alter_configs([resource], request_timeout=REQUEST_DEADLINE_S)[resource].result()
        except TopicRefused as refusal:
            raise Fatal(refusal.problem, "use a Kafka user with AlterConfigs and Delete on the topic.") from None

    def smallest_batch_limit(self, names: Collection[str]) -> int | None:
        return min((int(config["max.message.bytes"]) for config in self._configs(names).values()), default=None)

    def offsets(self, partitions: Collection[tuple[str, int]], *, to_log_end: bool) -> dict[tuple[str, int], range]:
        """The offsets that each log spans: to its very end if `to_log_end`, or else to its first open transaction."""
        level = IsolationLevel.READ_UNCOMMITTED if to_log_end else IsolationLevel.READ_COMMITTED
        for _ in polls(time, REQUEST_DEADLINE_S, 0.05):
            try:
                starts = self._offsets(partitions, OffsetSpec.earliest(), level)
                ends = self._offsets(partitions, OffsetSpec.latest(), level)
                return {partition: range(starts[partition], ends[partition]) for partition in partitions}
            except KafkaException as exception:
                # A partition that is new, or whose broker is, has no leader for a moment.
                error = self._clients.error("list offsets", exception.args[0])
                if isinstance(error, Fatal):
                    break
        raise error

    def _offsets(
        self, partitions: Collection[tuple[str, int]], spec: OffsetSpec, level: IsolationLevel
    ) -> dict[tuple[str, int], int]:
        offsets: dict[tuple[str, int], int] = {}
        for some in _batches(partitions):  # librdkafka takes quadratic time for one request
            answers = self._admin.list_offsets(
                {TopicPartition(*partition): spec for partition in some},
                isolation_level=level,
                request_timeout=REQUEST_DEADLINE_S,
            )
            offsets |= {(asked.topic, asked.partition): answer.result().offset for asked, answer in answers.items()}
        # If a leader does not answer, librdkafka gives no error but the offset -1001. The log would look empty.
        if any(offset < 0 for offset in offsets.values()):
            raise KafkaException(KafkaError(KafkaError._TRANSPORT, "a partition's leader did not answer"))
        return offsets

    def _create(self, missing: Sequence[WantedTopic], *, as_trial: bool) -> None:
        """Asks for the best settings, and then does without the optional ones that the broker refuses."""
        errors = self._errors(list(map(self._new, missing)), as_trial=as_trial)
        if again := [topic for topic in missing if (e := errors.get(topic.name)) and e.code() in _REFUSED_SETTING]:
            refused: dict[str, list[tuple[str, str]]] = {}  # by all of a topic's settings, since some exclude others
            topics = []
            for topic in again:
                if (config := str(topic_rules.first_config(topic, self._settings))) not in refused:
                    refused[config] = self._refused_settings(topic)
                topics.append(self._new(topic, refused[config]))
                del errors[topic.name]
            errors |= self._errors(topics, as_trial=as_trial)
        problems: list[Fatal] = []
        for name, error in errors.items():
            with collecting(problems):
                if error.code() == KafkaError.TOPIC_ALREADY_EXISTS:
                    self.exists(name)  # raises if it only looked missing because this user may not see it
                raise self._clients.error(f"create the topic {name}", error, name)
        raise_all(problems)

    def _refused_settings(self, topic: WantedTopic) -> list[tuple[str, str]]:
        """Tries the optional ones one by one, since each service words its refusal in its own way."""
        optional = topic_rules.optional_settings(topic, self._settings).items()
        if not optional or self._errors([self._new(topic, optional)], as_trial=True):
            return []  # the cause is another, and the next try reports it
        refused = []
        for name, value in optional:
            if error := self._errors([self._new(topic, optional - {(name, value)})], as_trial=True).get(topic.name):
                if error.code() not in _REFUSED_SETTING:
                    raise self._clients.error(f"create the topic {topic.name}", error, topic.name)
                refused.append((name, value))
                if loss := topic_rules.loss_without(name):
                    self._warn(f"Kafka refuses {name}={value} for {topic.name} and topics like it, so {loss}")
        return refused

    def _errors(self, topics: list[NewTopic], *, as_trial: bool) -> dict[str, KafkaError]:
        errors: dict[str, KafkaError] = {}
        for some in _creation_batches(topics):
            outcomes = self._admin.create_topics(some, validate_only=as_trial, request_timeout=4 * REQUEST_DEADLINE_S)
            errors |= {name: error.args[0] for name, outcome in outcomes.items() if (error := outcome.exception())}
        return errors

    def _new(self, topic: WantedTopic, refused: Collection[tuple[str, str]] = ()) -> NewTopic:
        has_keys = topic.kind in (TopicKind.KEYED, TopicKind.LOG)
        partitions = (topic.partitions or self._settings.partitions or -1) if has_keys else 1
        return NewTopic(
            topic.name,
            topic.pinned_partitions or partitions,
            topic.replication_factor or self._settings.replication_factor or -1,
            config=topic_rules.first_config(topic, self._settings, refused),
        )

    def _configs(self, names: Collection[str]) -> dict[str, dict[str, str]]:
        configs = {} if self._kept_configs is None else self._kept_configs
        problems: list[Fatal] = []
        for some in _batches(name for name in dict.fromkeys(names) if name not in configs):
            resources = [ConfigResource(ResourceType.TOPIC, name) for name in some]
            for topic, answer in self._admin.describe_configs(resources, request_timeout=REQUEST_DEADLINE_S).items():
                with collecting(problems), self._clients.classified(f"describe the topic {topic.name}", topic.name):
                    entries = answer.result()
                    configs[topic.name] = {name: entries[name].value for name in topic_rules.READ if name in entries}
        raise_all(problems)
        return {name: configs[name] for name in names}

    def _check(self, existing: Sequence[WantedTopic], counts: dict[str, int]) -> None:
        configs = self._configs([topic.name for topic in existing])
        problems: list[Fatal] = []
        for topic in existing:
            config, count = configs[topic.name], counts[topic.name]
            if refusal := topic_rules.refusal(topic, config, count):
                problems.append(refusal)
            for warning in topic_rules.warnings(topic, config, count, self._settings):
                self._warn(warning)
        raise_all(problems)

    def _warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            log.warning("%s", warning)


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    listed = list(items)
    return (listed[at : at + TOPICS_AT_ONCE] for at in range(0, len(listed), TOPICS_AT_ONCE))


def _creation_batches(topics: Sequence[NewTopic]) -> Iterator[list[NewTopic]]:
    batch: list[NewTopic] = []
    total = 0
    for topic in topics:
        partitions = topic.num_partitions if topic.num_partitions > 0 else DEFAULT_PARTITIONS_GUESS
        records = 1 + partitions + len(topic.config or ())
        if batch and (total + records > RECORDS_AT_ONCE or len(batch) == TOPICS_AT_ONCE):
            yield batch
            batch, total = [], 0
        batch.append(topic)
        total += records
    if batch:
        yield batch


def _distinct(wanted: Sequence[WantedTopic]) -> list[WantedTopic]:
    """Of tables that share a topic, the first counts among those that need the most partitions."""
    by_name: dict[str, WantedTopic] = {}
    for topic in wanted:
        first = by_name.setdefault(topic.name, topic)
        if (topic.pinned_partitions or 0) > (first.pinned_partitions or 0):
            by_name[topic.name] = topic
    return list(by_name.values())
