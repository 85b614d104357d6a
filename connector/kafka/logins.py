"""Gives Kafka's clients their tokens, and tells a login that was refused from one that may work next time.

Shown by tests/slow/managed/test_kafka_logins.py.
"""

import logging
import re
import threading
import time
from functools import cache
from typing import Any

from connector import cloud_tokens
from connector.config.settings import KafkaSettings
from connector.errors import NoToken

log = logging.getLogger(__name__)

# librdkafka has one code for these, for a token that could not be refreshed, and for a handshake that broke off.
_REFUSED = re.compile(
    r"SASL authentication error|Unsupported SASL mechanism|Request not valid in current SASL state"
    rf"|ServerSignature mismatch|{cloud_tokens.REFUSED_CLIENT}"
)
_FIXES = {
    None: "correct the `sasl.*` properties under `kafka.client`.",
    "aws-msk-iam": "allow this IAM role kafka-cluster:Connect, and use the brokers' port for IAM.",
    "gcp": "give this account the role Managed Kafka Client.",
}


class _Tokens:
    """All clients of the process share one token, so a new client needs no answer from the token's service."""

    def __init__(self, auth: str, broker: str) -> None:
        self._auth = auth
        self._broker = broker
        self._lock = threading.Lock()
        self._token = cloud_tokens.Token("", 0.0)
        self._due_at = 0.0

    def __call__(self, _: str | None = None) -> tuple[str, float]:
        with self._lock:
            now = time.time()
            if now >= self._due_at:
                try:
                    self._token = cloud_tokens.for_kafka(self._auth, self._broker)
                except NoToken as error:
                    if self._token.expires_at <= time.time() + 1:
                        raise
                    log.warning("%s. The last one is still good", error.problem.rstrip("."))
                self._due_at = (now + self._token.expires_at) / 2
            return self._token.text, self._token.expires_at


_tokens = cache(_Tokens)


def uses_tokens(settings: KafkaSettings) -> bool:
    named = settings.client.get("sasl.mechanism"), settings.client.get("sasl.mechanisms")
    return bool(settings.auth) or "OAUTHBEARER" in named


def mechanism(settings: KafkaSettings) -> dict[str, Any]:
    return {"security.protocol": "SASL_SSL", "sasl.mechanism": "OAUTHBEARER"} if settings.auth else {}


def token_callback(settings: KafkaSettings) -> dict[str, Any]:
    """Gets a token first, since librdkafka would hide why there is none."""
    if not settings.auth:
        return {}
    tokens = _tokens(settings.auth, settings.bootstrap_servers[0])
    tokens()
    return {"oauth_cb": tokens}


def fix_of_refusal(settings: KafkaSettings, report: str) -> str | None:
    """None unless the broker or the token's service has refused the credentials."""
    return _FIXES[settings.auth] if _REFUSED.search(report) else None


def principal(settings: KafkaSettings) -> str:
    """As far as the config shows it. Otherwise it is a description in angle brackets."""
    client = settings.client
    if any(".confluent.cloud" in broker for broker in settings.bootstrap_servers):
        return "User:<the id of the service account or identity pool>"
    if settings.auth == "gcp":
        return "User:<the service account's address>"
    if uses_tokens(settings):
        return "User:<the token's subject>"
    if "sasl.username" not in client and any(re.match(r"ssl\.(certificate|keystore)\.(?!password)", n) for n in client):
        return "User:<the certificate's subject>"
    return f"User:{client.get('sasl.username', 'walferry')}"
