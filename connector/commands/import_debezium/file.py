"""Reads the properties of a connector or of its worker, from JSON, a Java properties file or Strimzi's YAML."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import javaproperties
import rapidjson

from connector.commands.import_debezium import server, strimzi
from connector.errors import BadUsage

FILE_BYTES_MAX = 1 << 20  # Connect keeps a config in one Kafka record, which by default is no larger
PROPERTIES_MAX = 10_000
# javaproperties scans all that it has of a value again for each line that continues it.
CONTINUATIONS_TIMES_CHARACTERS_MAX = 200_000_000

_WHAT = "give it the connector's JSON, as GET /connectors/NAME shows it, its properties file or its KafkaConnector."
_WHAT_WORKER = "give --worker the worker's properties file, or its KafkaConnect resource."
_COMMENT_LINES = re.compile(r"(?:\s++|(?:[#!]|//)[^\r\n]*+)*+")
_UNDECODABLE = "\N{REPLACEMENT CHARACTER}"


def read_properties(path: Path) -> dict[str, str]:
    properties = _read_any(path, strimzi.CONNECTOR, strimzi.connector_properties)
    if server.is_debezium_server(properties):
        properties = server.connector_properties(properties)
    if "PostgresConnector" not in properties.get("connector.class", ""):
        raise BadUsage(f"{path} has no `connector.class` that names Debezium's PostgresConnector.", _WHAT)
    return properties


def read_worker(path: Path) -> dict[str, str]:
    properties = _read_any(path, strimzi.WORKER, strimzi.worker_properties)
    for name in ("key.converter", "value.converter"):
        if not properties.get(name):
            raise BadUsage(f"{path} has no `{name}`, which each worker needs.", _WHAT_WORKER)
    return properties


def _read_any(path: Path, kind: str, from_resource: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, str]:
    """`kind` is that of Strimzi's resource, which may be YAML or JSON."""
    text = _read(path)
    start = len(_COMMENT_LINES.match(text)[0])  # type: ignore[index]  # it always matches
    if text.startswith(("{", "[", "/*"), start):
        document = _from_json(path, text, start)
    elif strimzi.has_resource(text, kind):
        document = strimzi.resource(path, text, kind)
    elif re.search(r'"connector\.class"\s*+:', text):
        line = text.count("\n", 0, start) + 1
        raise BadUsage(f"{path}:{line}: this looks like JSON, but does not begin with `{{`.", _WHAT)
    else:
        document = _from_lines(path, text)
    if document.get("kind") == kind:
        document = from_resource(document)
    properties = {name: _as_text(path, name, value) for name, value in document.items() if value is not None}
    if len(properties) > PROPERTIES_MAX:
        raise BadUsage(f"{path} has more than {PROPERTIES_MAX:,} properties.", _WHAT)
    # Bytes that are not UTF-8 are harmless in a comment, but in a name they could make an exclusion match nothing.
    for name, value in properties.items():
        if _UNDECODABLE in name + value:
            raise BadUsage(f"{path}: `{name[:100]}` is not UTF-8.", "save the file as UTF-8.")
    return properties


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        raise BadUsage(f"Cannot read {path}: {error.strerror}.", _WHAT) from None
    if len(content) > FILE_BYTES_MAX:
        raise BadUsage(f"{path} is larger than {FILE_BYTES_MAX >> 20} MB.", _WHAT)
    return content.decode(json.detect_encoding(content), errors="replace")


def _from_json(path: Path, text: str, start: int) -> dict[str, Any]:
    try:
        # JSON5 would not do: it drops the backslash of `\d`, which silently changes a regular expression.
        document = rapidjson.loads(
            text[start:],
            parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS,
            number_mode=rapidjson.NM_NATIVE,
        )
    except ValueError as error:
        raise _invalid_json(path, text, start, error) from None
    except RecursionError:
        raise BadUsage(f"{path} nests too deeply.", _WHAT) from None
    if not isinstance(document, dict):
        raise BadUsage(f"{path} does not hold one connector.", _WHAT)
    if isinstance(document.get("config"), dict):
        return {"name": document.get("name"), **document["config"]}
    return document


def _invalid_json(path: Path, text: str, start: int, error: ValueError) -> BadUsage:
    parts = re.fullmatch(r"Parse error at offset (\d+): (.*?)\.?", str(error))
    if not parts:
        return BadUsage(f"{path} is not valid JSON.", _WHAT)
    content = text[start:].encode()
    offset = int(parts[1])
    line = text.count("\n", 0, start) + content.count(b"\n", 0, offset) + 1
    if content.startswith(b"#", offset):
        return BadUsage(f"{path}:{line}: JSON has no comment that begins with `#`.", "remove it, or write `//`.")
    fix = r"write each backslash as `\\`." if "escape" in parts[2] else _WHAT
    return BadUsage(f"{path}:{line}: this is not valid JSON: {parts[2]}.", fix)


def _as_text(path: Path, name: str, value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise BadUsage(f"{path}: `{name[:100]}` holds nested values, which no property of a connector does.", _WHAT)
    return ",".join(item.strip() if isinstance(item, str) else json.dumps(item) for item in items)


def _from_lines(path: Path, text: str) -> dict[str, str]:
    continuations = text.count("\\\n") + text.count("\\\r")
    if continuations * len(text) > CONTINUATIONS_TIMES_CHARACTERS_MAX:
        raise BadUsage(
            f"{path} has {continuations:,} lines that end in a backslash, which is too many for a file of its size.",
            "write each long value on one line.",
        )
    try:
        properties = javaproperties.loads(text)
    except javaproperties.InvalidUEscapeError:  # its message quotes the value, which may be a password
        problem = rf"{path} has a `\u` that four hexadecimal digits do not follow."
        raise BadUsage(problem, r"write each backslash as `\\`.") from None
    stripped = {name: value.strip() for name, value in properties.items()}
    for name, value in stripped.items():
        # Java keeps the quotes, so an exclusion in them would match nothing.
        if name.lower().endswith(("class", "list")) and value.startswith(('"', "'")):
            problem = f"{path}: `{name[:100]}` has quotes, which a properties file takes as a part of the value."
            raise BadUsage(problem, "remove the quotes around each value.")
    return stripped
