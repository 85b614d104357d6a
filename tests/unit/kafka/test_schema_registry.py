"""A key's schema is stored as the text that `SchemaRegistry` returns, and is later compared as text."""

import json
from types import SimpleNamespace

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference

from connector.config.settings import RegistrySettings
from connector.events.encodings.avro import kafka_connect, wire
from connector.kafka import schema_registry

DECIMAL_NAME = "io.debezium.data.VariableScaleDecimal"
DECIMAL = kafka_connect.record(DECIMAL_NAME, {"scale": "int", "value": "bytes"})


class FakeClient:
    def __init__(self, subjects):
        self._subjects = subjects

    def get_schema(self, schema_id):
        return self._subjects["key"]

    def get_version(self, subject, version):
        return SimpleNamespace(schema=self._subjects[subject])

    def get_latest_version(self, subject):
        return SimpleNamespace(schema_id=1, schema=self._subjects[subject])


@pytest.fixture
def key_schema(monkeypatch):
    def fetch(subjects):
        monkeypatch.setattr(schema_registry, "SchemaRegistryClient", lambda _: FakeClient(subjects))
        registry = schema_registry.SchemaRegistry(RegistrySettings(url="http://127.0.0.1:1"))
        text = registry.schema(1)
        assert registry.latest("key") == (1, text)
        return text

    return fetch


def registered(avro, *referenced):
    return Schema(kafka_connect.as_text(avro), "AVRO", [SchemaReference(name, name, 1) for name in referenced])


def test_a_schema_without_references_keeps_its_text(key_schema):
    text = json.dumps(DECIMAL, indent=3)
    assert key_schema({"key": Schema(text, "AVRO")}) == text


def test_a_referenced_type_is_defined_once_and_keeps_its_properties(key_schema):
    def key(decimal):
        day = kafka_connect.named("int", "org.apache.kafka.connect.data.Date") | {"logicalType": "date"}
        day_field = kafka_connect.field_with_default("day", day, 1, nullable=False)
        return kafka_connect.record("shop.Key", {"a": kafka_connect.optional(decimal), "b": decimal, "day": day_field})

    text = key_schema({"key": registered(key(DECIMAL_NAME), DECIMAL_NAME), DECIMAL_NAME: registered(DECIMAL)})
    assert text == kafka_connect.as_text(key(DECIMAL))
    assert wire.fingerprint(text)


def test_a_reference_within_a_reference_is_inlined(key_schema):
    subjects = {
        "key": registered(kafka_connect.record("shop.Key", {"price": "money.Price"}), "money.Price"),
        "money.Price": registered(kafka_connect.record("money.Price", {"amount": DECIMAL_NAME}), DECIMAL_NAME),
        DECIMAL_NAME: registered(DECIMAL),
    }
    whole = kafka_connect.record("shop.Key", {"price": kafka_connect.record("money.Price", {"amount": DECIMAL})})
    assert key_schema(subjects) == kafka_connect.as_text(whole)
