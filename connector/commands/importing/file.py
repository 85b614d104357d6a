"""Reads Connect's JSON, bare or wrapped in `config`, or a Java properties file."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from connector.config.document import SIZE_BYTES_MAX
from connector.errors import BadUsage

_WHAT = "give it the connector's JSON, as GET /connectors/NAME shows it, or its properties file."
_ESCAPES = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


def read_properties(path: Path) -> dict[str, str]:
    try:
        with path.open("rb") as file:
            text = _decoded(file.read(SIZE_BYTES_MAX)).strip()
    except OSError as error:
        raise BadUsage(f"Cannot read {path}: {error.strerror}.", _WHAT) from None
    properties = _from_json(path, text) if text.startswith(("{", "[")) else _from_lines(text)
    if "PostgresConnector" not in properties.get("connector.class", ""):
        raise BadUsage(f"{path} has no `connector.class` that names Debezium's PostgresConnector.", _WHAT)
    return properties


def _decoded(content: bytes) -> str:
    try:
        return content.decode(
            "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError:
        return content.decode("latin-1")  # as Java reads properties


def _from_json(path: Path, text: str) -> dict[str, str]:
    try:
        document: Any = json.loads(text)
    except json.JSONDecodeError as error:
        raise BadUsage(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.", _WHAT) from None
    except RecursionError:
        document = None
    if not isinstance(document, dict):
        raise BadUsage(f"{path} does not hold one connector.", _WHAT)
    if isinstance(document.get("config"), dict):
        document = {"name": document.get("name")} | document["config"]
    listed = {name: ",".join(map(str, value)) if isinstance(value, list) else value for name, value in document.items()}
    return {name: v.strip() if isinstance(v, str) else json.dumps(v) for name, v in listed.items() if v is not None}


def _from_lines(text: str) -> dict[str, str]:
    properties, lines = {}, iter(re.split(r"\r\n|[\r\n]", text))
    for line in map(str.lstrip, lines):
        if not line or line[0] in "#!":
            continue
        while (len(line) - len(line.rstrip("\\"))) % 2:
            line = line[:-1] + next(lines, "").lstrip()
        if parts := re.fullmatch(r"((?:[^\s=:\\]|\\.)+)\s*[=:]?\s*(.*)", line):
            properties[_unescaped(parts[1])] = _unescaped(parts[2]).strip()
    return properties


def _unescaped(text: str) -> str:
    return re.sub(
        r"\\u([0-9a-fA-F]{4})|\\(.)", lambda it: chr(int(it[1], 16)) if it[1] else _ESCAPES.get(it[2], it[2]), text
    )
