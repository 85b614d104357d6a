"""What a service's address or login decides about Kafka's clients."""

import pytest

from connector.config import Settings
from connector.kafka import logins
from connector.kafka.client import Clients


def settings(**kafka):
    base = {"name": "shop", "postgres": {"dsn": "dbname=shop"}, "tables": ["t"], "encoding": "json"}
    return Settings.model_validate(base | {"kafka": {"bootstrap_servers": "kafka:9092"} | kafka})


def test_event_hubs_gets_the_one_compression_that_it_takes():
    assert Clients(settings(bootstrap_servers="shop.servicebus.windows.net:9093")).compression == "gzip"
    assert Clients(settings()).compression == "lz4"


@pytest.mark.parametrize(
    ("kafka", "principal"),
    [
        ({"client": {"sasl.username": "cdc"}}, "User:cdc"),
        ({"client": {"sasl.username": "KEY"}, "bootstrap_servers": "a.confluent.cloud:9092"}, "service account"),
        ({"client": {"sasl.mechanism": "OAUTHBEARER"}}, "the token's subject"),
        ({"client": {"ssl.certificate.location": "cdc.pem"}}, "the certificate's subject"),
        ({"auth": "gcp"}, "the service account's address"),
    ],
)
def test_the_acls_name_whom_the_broker_will_see(kafka, principal):
    assert principal in logins.principal(settings(**kafka).kafka)
