"""Connect's converters become `encoding` and `schema_registry`. A connector that names none has its worker's."""

import re
from typing import Any, get_args

from connector.commands.import_debezium.properties import Properties
from connector.config.settings import EncodingName
from connector.config.writing import WithReferences
from connector.errors import BadUsage

JSON = "org.apache.kafka.connect.json.JsonConverter"
STRING = "org.apache.kafka.connect.storage.StringConverter"
CONFLUENT_AVRO = "io.confluent.connect.avro.AvroConverter"
APICURIO_AVRO = "io.apicurio.registry.utils.converter.AvroConverter"
SIDES = ("key", "value")

_HEADERS = "org.apache.kafka.connect.storage.SimpleHeaderConverter"
_BYTE_ARRAY = "org.apache.kafka.connect.converters.ByteArrayConverter"
_OF_BYTES = (
    _BYTE_ARRAY,
    *(f"io.debezium.converters.{name}Converter" for name in ("BinaryData", "ByteArray", "ByteBuffer")),
)
_CONFLUENT_FRAMING = {"as-confluent": "true", "use-id": "contentId", "headers.enabled": "false"}
_NULL_OPTIONS = r"ignore\.default\.for\.nullables|replace\.null\.with\.default"
# Connect also takes a class's own name, with or without the word Converter.
_ALIASES = {
    alias: name
    for name in (JSON, STRING, CONFLUENT_AVRO, _HEADERS, _BYTE_ARRAY)
    for alias in (name.rpartition(".")[2], name.rpartition(".")[2].removesuffix("Converter"))
}


def worker_with(converter: str) -> dict[str, str]:
    """The properties of a worker with the converters of `--converter`: one encoding, or the key's and the value's."""
    names = [name.strip() for name in converter.split(",")]
    if len(names) > len(SIDES) or not set(names) <= set(get_args(EncodingName)):
        fix = f"write one of {', '.join(get_args(EncodingName))}, or two of them as KEY,VALUE."
        raise BadUsage(f"--converter cannot be {converter[:100]!r}.", fix)
    worker = {}
    for side, name in zip(SIDES, (names[0], names[-1]), strict=True):
        worker[f"{side}.converter"] = {"avro": CONFLUENT_AVRO, "string": STRING}.get(name, JSON)
        if name == "json":
            worker[f"{side}.converter.schemas.enable"] = "false"
    return worker


def inherit(properties: Properties, worker: dict[str, str]) -> None:
    """A converter's options count only beside the converter itself, so each side is wholly one's or the other's."""
    for side in (*SIDES, "header"):
        if not properties.has(f"{side}.converter"):
            properties.remark_on(rf"{side}\.converter\..*", f"Connect ignores it without `{side}.converter`")
            properties.add({name: value for name, value in worker.items() if name.startswith(f"{side}.converter")})


def passes_bytes(properties: Properties) -> bool:
    """Whether values are written by a converter that leaves an outbox's bytes as they are.

    It then takes that converter's place with the one that writes all other values.
    """
    if _ALIASES.get(name := properties.peek("value.converter"), name) not in _OF_BYTES:
        return False
    properties.take("value.converter")
    start = "value.converter.delegate.converter.type"
    delegate = {
        each.replace(start, "value.converter"): properties.take(each) for each in properties.names(rf"{start}.*")
    }
    properties.add(delegate or {"value.converter": JSON, "value.converter.schemas.enable": "false"})
    return True


def encodings(properties: Properties, guess: EncodingName) -> dict[str, str]:
    """For the key and the value. `guess` stands in for a converter that is not known."""
    if _converter(properties, "header") not in ("", _HEADERS):
        properties.refuse("header.converter", "Walferry writes headers as Connect's SimpleHeaderConverter does")
    properties.take(*properties.names(r"header\.converter\..*"))
    return {side: _encoding(properties, side) or guess for side in SIDES}


def registry(properties: Properties, chosen: str | None) -> dict[str, Any]:
    url = ""
    user_info = ""
    for side in ("key.converter", "value.converter"):
        apicurio = re.sub(
            r"/apis/registry/v\d/?$", "/apis/ccompat/v6", properties.take(f"{side}.apicurio.registry.url")
        )
        url = properties.take(f"{side}.schema.registry.url") or apicurio or url
        user_info += properties.take(f"{side}.basic.auth.user.info", f"{side}.schema.registry.basic.auth.user.info")
        properties.take(f"{side}.basic.auth.credentials.source")
    url = chosen or (url if url and "@" not in url else "${SCHEMA_REGISTRY_URL}")
    section: dict[str, Any] = {"url": properties.with_our_references("schema.registry.url", url)}
    if user_info:
        section["client"] = {"basic.auth.user.info": WithReferences("${SCHEMA_REGISTRY_USER_INFO}")}
    return section


def _converter(properties: Properties, side: str) -> str:
    name = properties.take(f"{side}.converter")
    return _ALIASES.get(name, name)


def _encoding(properties: Properties, side: str) -> str | None:
    """It leaves the options that the registry's section and the modes still have to read."""
    converter, name = _converter(properties, side), f"{side}.converter"
    options = rf"{side}\.converter\."
    properties.remark_on(f"{options}({_NULL_OPTIONS})", "a NULL stays NULL")
    schemas = properties.take(f"{name}.schemas.enable", default="true").lower()
    if converter == JSON:
        if schemas not in ("true", "false"):
            properties.refuse(f"{name}.schemas.enable", "it is neither true nor false, so check `encoding`")
        properties.remark_on(rf"{options}(?!decimal\.format$).*", "it does not change what JsonConverter writes")
        return "json" if schemas == "false" else "json-with-schema"
    if converter == STRING:
        if properties.take(f"{name}.converter.encoding", default="UTF8").upper().replace("-", "") != "UTF8":
            properties.refuse(f"{name}.converter.encoding", "Walferry writes UTF-8")
        properties.remark_on(f"{options}.*", "it does not change what StringConverter writes")
        return "string"

    properties.take(f"{name}.decimal.format")
    if converter == APICURIO_AVRO:
        for option, value in _CONFLUENT_FRAMING.items():
            if properties.take(f"{name}.apicurio.registry.{option}").lower() != value.lower():
                properties.refuse(f"{name}.apicurio.registry.{option}", f"Walferry frames records as with `{value}`")
        return "avro"
    if converter == CONFLUENT_AVRO:
        properties.remark_on(rf"{options}apicurio\..*", "Confluent's converter ignores it")
        properties.remark_on(rf"{options}enhanced\.avro\.schema\.support", "it concerns only Avro's enums and unions")
        return "avro"
    if converter:
        properties.refuse(
            name, "Walferry writes what JsonConverter, StringConverter and Avro in Confluent's framing do"
        )
        properties.take(*properties.names(f"{options}.*"))
    else:
        properties.refuse(name, "the worker sets it, so `encoding` is a guess. Give --worker FILE or --converter")
    return None
