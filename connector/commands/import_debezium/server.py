"""Debezium Server's properties become those that the same connector would have in Kafka Connect."""

import re

from connector.commands.import_debezium.converters import APICURIO_AVRO, CONFLUENT_AVRO, JSON, STRING
from connector.errors import BadUsage

_CONVERTERS = {"json": JSON, "jsonbytearray": JSON, "simplestring": STRING}
_SIDES = ("key", "value", "header")


def is_debezium_server(values: dict[str, str]) -> bool:
    return "debezium.source.connector.class" in map(_dotted, values)


def connector_properties(values: dict[str, str]) -> dict[str, str]:
    if profiled := next((name for name in values if re.match(r"%[^.]*+\.debezium\.|_\w+?_DEBEZIUM_", name)), None):
        fix = "keep the lines of the profile that runs, without that prefix."
        raise BadUsage(f"`{profiled.partition('salt')[0][:100]}` counts only under one of Quarkus's profiles.", fix)
    # A name from the environment wins over the same name in the file.
    values = {_dotted(name): values[name] for name in sorted(values, key=str.isupper)}
    if values.get("debezium.sink.type") != "kafka":
        raise BadUsage("Its `debezium.sink.type` is not `kafka`.", "import a server that writes to Kafka.")
    properties = _under("debezium.source.", values)
    properties |= {
        name: value for name, value in _under("debezium.", values).items() if re.match("transforms|predicates", name)
    }
    for name, value in _under("debezium.sink.kafka.producer.", values).items():
        if not name.endswith(".serializer"):  # it only passes the converter's bytes on
            properties[f"producer.override.{name}"] = value

    formats = _under("debezium.format.", values)
    shared = {name: value for name, value in formats.items() if name.partition(".")[0] not in _SIDES}
    for side in _SIDES:
        options = shared | _under(f"{side}.", formats)
        avro = APICURIO_AVRO if "apicurio.registry.url" in options else CONFLUENT_AVRO
        name = formats.get(side, "json").lower()
        properties[f"{side}.converter"] = avro if name == "avro" else _CONVERTERS.get(name, name)
        properties |= {f"{side}.converter.{option}": value for option, value in options.items()}
    return properties


def _dotted(name: str) -> str:
    return name.lower().replace("_", ".") if name.isupper() else name


def _under(prefix: str, values: dict[str, str]) -> dict[str, str]:
    return {name.removeprefix(prefix): value for name, value in values.items() if name.startswith(prefix)}
