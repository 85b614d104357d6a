"""Reads Strimzi's resources: a KafkaConnector has a connector's properties, and a KafkaConnect its worker's."""

import re
from pathlib import Path
from typing import Any

from connector.commands.import_debezium.converters import JSON
from connector.config.yaml import BadYaml, Document
from connector.errors import BadUsage

CONNECTOR, WORKER = "KafkaConnector", "KafkaConnect"


def has_resource(text: str, kind: str) -> bool:
    return bool(re.search(rf"""^kind:[ \t]++["']?{kind}\b""", text, re.MULTILINE))


def resource(path: Path, text: str, kind: str) -> dict[str, Any]:
    """The file's one resource of this kind. The others are not parsed."""
    documents = re.split(r"^(?=---\s)", text, flags=re.MULTILINE)
    found = [at for at, document in enumerate(documents) if has_resource(document, kind)]
    if len(found) > 1:
        raise BadUsage(f"{path} has {len(found)} {kind} resources.", "give it a file with one of them.")
    try:
        values = Document(documents[found[0]].encode()).values
    except BadYaml as error:
        line = error.line + "".join(documents[: found[0]]).count("\n")
        raise BadUsage(f"{path}:{line}: {'.'.join(map(str, error.path)) or 'it'} {error.problem}", error.fix) from None
    return _mapping(values)


def connector_properties(resource: dict[str, Any]) -> dict[str, Any]:
    spec = _mapping(resource.get("spec"))
    name = _mapping(resource.get("metadata")).get("name")
    return _mapping(spec.get("config")) | {"name": name, "connector.class": spec.get("class")}


def worker_properties(resource: dict[str, Any]) -> dict[str, Any]:
    spec = _mapping(resource.get("spec"))
    defaults = {"key.converter": JSON, "value.converter": JSON}
    return defaults | _mapping(spec.get("config")) | {"bootstrap.servers": spec.get("bootstrapServers")}


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
