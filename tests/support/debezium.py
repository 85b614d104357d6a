"""Real Debezium beside Walferry, and a reader of both that shares no code with the product."""

import io
import json
import re
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from typing import Any, NamedTuple

import fastavro
from confluent_kafka import Consumer
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import SerializationContext

from connector.sandbox import connect
from tests.support.waiting import wait_for


class Read(NamedTuple):
    key: Any
    value: Any
    headers: list
    partition: int
    raw_key: bytes | None
    key_schema: Any
    value_schema: Any


@cache
def schema_of(origin, schema_id):
    """With its references in their places, from Apicurio's own API."""

    def get(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{origin}/apis/registry/v2/{path}") as answer:
            return json.load(answer)

    parts = {
        each["name"]: get(
            f"groups/{each.get('groupId') or 'default'}/artifacts/{each['artifactId']}/versions/{each['version']}"
        )
        for each in get(f"ids/contentIds/{schema_id}/references") or ()
    }

    def inlined(node, is_type=False):
        if isinstance(node, list):
            return [inlined(each, is_type) for each in node]
        if isinstance(node, dict):
            return {name: inlined(value, name in ("type", "items")) for name, value in node.items()}
        named = [name for name in parts if is_type and node in (name, name.rpartition(".")[2])]
        return parts.pop(named[0]) if named else node

    return inlined(get(f"ids/contentIds/{schema_id}/"))


@cache
def _without_logical_types(origin, schema_id):
    text = json.dumps(schema_of(origin, schema_id)).replace('"logicalType"', '"unused"')
    return fastavro.parse_schema(json.loads(text))


def from_text(record):
    """A record in JSON. Or in Java's text, if its strings are plain words."""
    text = record.decode()
    if not text.startswith(("Struct{", "{", "null")):
        return text
    if text.startswith("Struct{"):
        text = re.sub(r"(\w+)=", r'"\1":', re.sub(r"(?<==)(?!Struct|-?\d+[,}]|\[)([^,}]*)", r'"\1"', text))
        return {"after": None} | json.loads(text.replace("Struct", ""))
    document = json.loads(text)
    return document and document.get("payload", document)


def read(rig, topic):
    origin = rig.sandbox.registry.origin

    def decoded(framed):
        if framed is None:
            return None, None
        if framed[0]:
            return from_text(framed), None
        schema_id = int.from_bytes(framed[1:5])
        datum = fastavro.schemaless_reader(
            body := io.BytesIO(framed[5:]), _without_logical_types(origin, schema_id), None
        )
        assert not body.read()
        return datum, schema_of(origin, schema_id)

    records = []
    for message in rig.judge.messages(topic):
        (key, key_schema), (value, value_schema) = decoded(message.key()), decoded(message.value())
        records.append(
            Read(key, value, message.headers() or [], message.partition(), message.key(), key_schema, value_schema)
        )
    return records


def properties(rig, name, encoding="avro", **changes):
    converters = connect.converters(rig.sandbox, avro=True)
    if encoding != "avro":
        chosen = {"": "org.apache.kafka.connect.storage.StringConverter"}
        if encoding != "string":
            chosen = connect.JSON | {".schemas.enable": str(encoding == "json-with-schema").lower()}
        converters = {f"{side}.converter{option}": chosen[option] for side in ("key", "value") for option in chosen}
    return {**connect.debezium(rig.sandbox, rig.name, name), **converters, **changes}


def wait_for_debezium(worker, name, condition, what):
    def met():
        status = worker.request("GET", f"{name}/status")
        assert "FAILED" not in json.dumps(status), status["tasks"][0]["trace"][-3000:]
        return condition()

    wait_for(lambda: name in worker.request("GET", ""), "the connector")
    wait_for(lambda: worker.request("GET", "?expand=status").get(name), "its status")
    return wait_for(met, what)


def stop(worker, rig, name):
    worker.request("PUT", f"{name}/stop")
    active = f"SELECT active FROM pg_replication_slots WHERE slot_name = '{name}'"
    wait_for(lambda: not rig.value(active) and not worker.request("GET", f"{name}/status")["tasks"], "Debezium to stop")


def use_imported_config(rig, connector, *options):
    theirs = rig.config_path.with_suffix(".json")
    theirs.write_text(json.dumps(connector))
    output = rig.command("import-debezium", theirs, "--kafka", rig.sandbox.kafka.address, *options)
    config = "\n".join(line for line in output.splitlines() if not line[:4].isdecimal())  # without the log
    rig.config_path.write_text(config.replace("${PGPASSWORD}", rig.sandbox.postgres.password) + "\nhttp: null\n")


@contextmanager
def consuming(rig, topic):
    """One stock consumer in a group, which is never restarted. Gives the list that it fills."""
    records, done, from_avro = [], threading.Event(), AvroDeserializer(rig.judge.registry)

    def decode(record, context):
        return from_text(record) if record and record[0] else from_avro(record, context)

    def consume():
        properties = {"group.id": rig.name, "auto.offset.reset": "earliest", "log_level": 0}
        with closing(Consumer({"bootstrap.servers": rig.sandbox.kafka.address, **properties})) as consumer:
            consumer.subscribe([topic])
            while not done.is_set():
                for message in consumer.consume(500, 0.1):
                    key = decode(message.key(), SerializationContext(topic, "key"))
                    value = decode(message.value(), SerializationContext(topic, "value"))
                    records.append(Read(key, value, message.headers(), message.partition(), message.key(), None, None))

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(consume)
        try:
            yield records
        finally:
            done.set()
            reading.result()


def json_lines(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
