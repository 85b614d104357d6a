"""Gets short-lived tokens from a cloud's own library, which finds its credentials in the usual places.

Each library is an optional extra, and is imported only when it is used.

Shown by tests/slow/managed/test_kafka_logins.py and tests/slow/managed/test_postgres_logins.py.
"""

import base64
import json
import logging
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from functools import cache, partial
from typing import Any, NamedTuple

from connector.errors import Fatal, NoToken

TIMEOUT_S = 10
REFUSED_CLIENT = "invalid_client|unauthorized_client|invalid_scope|access_denied"  # the error codes of OAuth
_GOOGLE_SCOPES = "https://www.googleapis.com/auth/"
_GOOGLE_PRINCIPAL = "GOOGLE_MANAGED_KAFKA_AUTH_PRINCIPAL"
_AZURE_SCOPE = "https://ossrdbms-aad.database.windows.net/.default"
_AWS_REGION = re.compile(r"\.([a-z]{2}(?:-[a-z]+)+-[0-9])\.(?:rds\.)?amazonaws\.com")
_FIXES = {
    "aws": "give the process an IAM role, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
    "gcp": "give the process a service account, or set GOOGLE_APPLICATION_CREDENTIALS.",
    "azure": "give the process a managed identity, or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET.",
}
_lock = threading.Lock()  # the libraries' credentials are shared, and not all are safe between threads


class Token(NamedTuple):
    text: str
    expires_at: float


def for_postgres(auth: str, host: str, port: int, user: str) -> str:
    """A password that is good for a connection that is made now."""
    if auth == "aws-rds-iam":
        with _library("aws"):
            return str(_rds(_aws_region(host)).generate_db_auth_token(host, port, user))
    if auth == "gcp":
        with _library("gcp"):
            credentials = _google("sqlservice.login")
            if not credentials.valid:
                _refresh(credentials)
            return str(credentials.token)
    with _library("azure"):
        return str(_azure().get_token(_AZURE_SCOPE).token)


def for_kafka(auth: str, broker: str) -> Token:
    if auth == "aws-msk-iam":
        with _library("aws"):
            from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

            text, expires_ms = MSKAuthTokenProvider.generate_auth_token(_aws_region(broker))
            return Token(text, expires_ms / 1000)
    with _library("gcp"):
        credentials = _google("cloud-platform")
        _refresh(credentials)
    principal = os.environ.get(_GOOGLE_PRINCIPAL) or getattr(credentials, "service_account_email", None)
    if not principal:
        raise Fatal("Google's credentials do not name their account.", f"set {_GOOGLE_PRINCIPAL} to that account.")
    expires_at = credentials.expiry.replace(tzinfo=UTC).timestamp()
    # Google's brokers take the access token as the signature of a JWT.
    claims = {"sub": principal, "iss": "Google", "scope": "kafka", "iat": int(time.time()), "exp": int(expires_at)}
    parts = json.dumps({"typ": "JWT", "alg": "GOOG_OAUTH2_TOKEN"}), json.dumps(claims), credentials.token
    return Token(".".join(base64.urlsafe_b64encode(each.encode()).decode().rstrip("=") for each in parts), expires_at)


@contextmanager
def _library(extra: str) -> Iterator[None]:
    for name in ("azure", "botocore", "google"):  # they log each step, and each source of credentials that is absent
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with _lock:
            yield
    except ImportError as error:
        raise Fatal(f"`auth` needs the package {error.name}.", f"install Walferry with its extra `{extra}`.") from None
    except Fatal:
        raise
    except Exception as error:  # noqa: BLE001 - the libraries' errors share no base class
        said = " ".join(str(error).split())[:500]
        raise NoToken(f"Cannot get a token: {type(error).__name__}: {said}", _FIXES[extra]) from None


def _aws_region(host: str) -> str:
    import boto3

    found = _AWS_REGION.search(host)
    if not (region := found[1] if found else os.environ.get("AWS_REGION") or boto3.Session().region_name):
        raise Fatal(f"The name {host} does not show an AWS region.", "set AWS_REGION.")
    return region


@cache
def _rds(region: str) -> Any:
    import boto3

    session = boto3.Session(region_name=region)
    if not session.get_credentials():  # a client would keep that for good
        raise LookupError("there are no AWS credentials")
    return session.client("rds")


@cache
def _google(scope: str) -> Any:
    import google.auth

    return google.auth.default(scopes=[_GOOGLE_SCOPES + scope])[0]


def _refresh(credentials: Any) -> None:
    from google.auth.transport.requests import Request

    credentials.refresh(partial(Request(), timeout=TIMEOUT_S))


@cache
def _azure() -> Any:
    from azure.identity import DefaultAzureCredential

    return DefaultAzureCredential(connection_timeout=TIMEOUT_S, read_timeout=TIMEOUT_S, retry_total=1)
