"""A key's schema is stored as the text that `SchemaRegistry` returns, and is later compared as text."""

import json
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference

from connector.config.settings import RegistrySettings
from connector.events.encodings.avro import wire
from connector.kafka import schema_registry

DECIMAL_NAME = "io.debezium.data.VariableScaleDecimal"
DECIMAL = {
    "type": "record",
    "name": "VariableScaleDecimal",
    "namespace": "io.debezium.data",
    "fields": [{"name": "scale", "type": "int"}, {"name": "value", "type": "bytes"}],
    "connect.name": DECIMAL_NAME,
}


class FakeClient:
    def __init__(self, subjects):
        self._subjects, self._rest_client = subjects, MagicMock()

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
    return Schema(
        json.dumps(avro, separators=(",", ":")), "AVRO", [SchemaReference(name, name, 1) for name in referenced]
    )


def test_a_schema_without_references_keeps_its_text(key_schema):
    text = json.dumps(DECIMAL, indent=3)
    assert key_schema({"key": Schema(text, "AVRO")}) == text


def test_a_referenced_type_is_defined_once_and_keeps_its_properties(key_schema):
    def key(first, second):
        day = {"type": "int", "connect.name": "org.apache.kafka.connect.data.Date", "logicalType": "date"}
        fields = [
            {"name": "a", "type": ["null", first], "default": None},
            {"name": "b", "type": second},
            {"name": "day", "type": day | {"connect.default": 1}, "default": 1},
        ]
        return {"type": "record", "name": "Key", "namespace": "shop", "fields": fields, "connect.name": "shop.Key"}

    text = key_schema(
        {"key": registered(key(DECIMAL_NAME, DECIMAL_NAME), DECIMAL_NAME), DECIMAL_NAME: registered(DECIMAL)}
    )
    assert text == json.dumps(key(DECIMAL, DECIMAL_NAME), separators=(",", ":"))
    assert wire.fingerprint(text)


def test_a_reference_within_a_reference_is_inlined(key_schema):
    def record(namespace, name, field, type_):
        return {"type": "record", "name": name, "namespace": namespace, "fields": [{"name": field, "type": type_}]}

    subjects = {
        "key": registered(record("shop", "Key", "price", "money.Price"), "money.Price"),
        "money.Price": registered(record("money", "Price", "amount", DECIMAL_NAME), DECIMAL_NAME),
        DECIMAL_NAME: registered(DECIMAL),
    }
    whole = record("shop", "Key", "price", record("money", "Price", "amount", DECIMAL))
    assert key_schema(subjects) == json.dumps(whole, separators=(",", ":"))
