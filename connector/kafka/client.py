"""What all Kafka clients share: their properties, and errors sorted into Transient and Fatal.

Call no client inside an `except` block. confluent-kafka never frees an error that it raises, and on Python 3.11
that error keeps the exception in hand alive, with its frames and all their clients.
"""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from connector.config import Settings
from connector.errors import BadSetting, Fatal, MayPass, TopicRefused, Transient
from connector.kafka import logins

log = logging.getLogger(__name__)

REQUEST_DEADLINE_S = 15.0
REPORT_S = 45.0  # how long a report explains errors. librdkafka repeats one that is still true every 30 s.

ACL_FIX = "grant this user the ACLs that `walferry check` prints."
_LOGIN_ERRORS = KafkaError.SASL_AUTHENTICATION_FAILED, KafkaError._AUTHENTICATION
_BAD_CERTIFICATE = r"certificate verify failed|hostname mismatch"
_TOPIC_FIX = "correct `kafka.topics`."
_TOPIC_FIXES = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED: ACL_FIX,
    KafkaError.INVALID_CONFIG: _TOPIC_FIX,
    KafkaError.INVALID_PARTITIONS: _TOPIC_FIX,
    KafkaError.INVALID_REPLICATION_FACTOR: _TOPIC_FIX,
    KafkaError.POLICY_VIOLATION: _TOPIC_FIX,
    KafkaError.TOPIC_EXCEPTION: "choose another `topic` or `kafka.topic_prefix`.",
    KafkaError.INVALID_RECORD: "check the topic's cleanup.policy: a compacted topic takes no record without a key.",
}
_FIXES = {
    **_TOPIC_FIXES,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: ACL_FIX,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: ACL_FIX,
    KafkaError.INVALID_TRANSACTION_TIMEOUT: "lower `transaction.timeout.ms` under `kafka.client`.",
    KafkaError._UNSUPPORTED_FEATURE: "use brokers with transactions: Kafka 3 or later.",
    KafkaError._INVALID_ARG: "correct `kafka.client`.",
}


class Clients:
    """Makes the properties of a session's clients, and remembers the last error that they sent to `error_cb`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._last_report: KafkaError | None = None
        self._reported_at = 0.0

    @property
    def compression(self) -> str:
        brokers = self.settings.kafka.bootstrap_servers
        return "gzip" if any(".servicebus." in each for each in brokers) else "lz4"  # Event Hubs has no other

    def properties(self, defaults: dict[str, Any], fixed: dict[str, Any]) -> dict[str, Any]:
        return {
            "client.id": f"walferry-{self.settings.name}",
            # librdkafka would write to standard error in a format of its own. With `debug`, that is what is wanted.
            **({"log_level": 7} if "debug" in self.settings.kafka.client else {"log_level": 0, "logger": log}),
            "reconnect.backoff.ms": 20,
            "reconnect.backoff.max.ms": 1000,
            "socket.nagle.disable": True,
            **defaults,
            **logins.mechanism(self.settings.kafka),
            **self.settings.kafka.client,
            **logins.token_callback(self.settings.kafka),
            **fixed,
            "bootstrap.servers": ",".join(self.settings.kafka.bootstrap_servers),
            "allow.auto.create.topics": False,
            "error_cb": self._report,
        }

    def producer(self, properties: dict[str, Any]) -> Producer:
        return Producer(properties)

    @contextmanager
    def classified(self, doing: str, topic: str | None = None) -> Iterator[None]:
        try:
            yield
        except KafkaException as exception:
            raise self.error(doing, exception.args[0], topic) from None

    def error(self, doing: str, error: KafkaError, topic: str | None = None) -> Exception:
        if topic and error.code() in _TOPIC_FIXES:
            return TopicRefused(f"Kafka refused to {doing}: {error.str()}", _TOPIC_FIXES[error.code()], topic)
        # A refused login looks like a timeout. Only the error sent to `error_cb` has the cause.
        cause = self._last_report if time.monotonic() - self._reported_at < REPORT_S else None
        for reported in (error, cause):
            if reported is not None and (fix := self._fix(reported)):
                # librdkafka goes on sending a token that has expired, for as long as it gets no other.
                may_pass = reported.code() in _LOGIN_ERRORS and logins.uses_tokens(self.settings.kafka)
                return (MayPass if may_pass else Fatal)(f"Kafka refused to {doing}: {reported.str()}", fix)
        if cause is not None and (untrusted := re.search(_BAD_CERTIFICATE, cause.str())):
            fix = (
                "name the broker's certificate authority in `ssl.ca.location`, and connect by a name that it certifies."
            )
            return Fatal(f"Kafka's certificate is not accepted ({untrusted[0]}): {cause.str()}", fix)
        detail = f" (last report: {cause.str()})" if cause is not None else ""
        return Transient(f"Kafka failed to {doing}: {error.str()}{detail}")

    def _fix(self, error: KafkaError) -> str | None:
        if error.code() in _LOGIN_ERRORS:
            return logins.fix_of_refusal(self.settings.kafka, error.str())
        return _FIXES.get(error.code())

    def _report(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_report = error
            self._reported_at = time.monotonic()


def check_properties(settings: Settings) -> None:
    """Lets librdkafka validate `kafka.client`, without giving it a broker to connect to."""
    if not settings.kafka.client:
        return
    try:
        login = logins.mechanism(settings.kafka)
        Producer({"log_level": 0, **login, **settings.kafka.client, "transactional.id": settings.name})
    except (KafkaException, TypeError, ValueError) as error:
        reason = error.args[0].str() if isinstance(error, KafkaException) else str(error)
        named = [name for name in settings.kafka.client if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", reason)]
        raise BadSetting(
            ("kafka", "client", *named[:1]),
            f"{reason}.",
            "see librdkafka's list of configuration properties.",
        ) from None
