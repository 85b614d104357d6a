import json
import math
import sys
from contextlib import suppress
from datetime import UTC, date, datetime, time
from typing import Annotated, Any

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.logs import printable
from connector.errors import BadUsage
from connector.model.names import TableName

VALUE_CHARACTERS_MAX = 60
_OPS = {"c": "insert", "u": "update", "d": "delete", "r": "backfill", "t": "truncate", "?": "row"}


def tail(
    table: Annotated[str | None, typer.Argument(metavar="TABLE", help="A captured table. Default: all.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    from_beginning: Annotated[bool, typer.Option("--from-beginning", help="Begin with the oldest events.")] = False,
    dead_letters: Annotated[bool, typer.Option("--dead-letters", help="Print all dead letters instead.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print whole records as JSON lines, tombstones too.")] = False,
) -> None:
    """Print events from Kafka as they arrive.

    It decodes them, runs until Ctrl-C, and needs no database.
    """
    with command(config) as file, suppress(KeyboardInterrupt):
        from connector.commands.tail import events

        if table and dead_letters:
            raise BadUsage("--dead-letters shows those of all tables.", "leave out the table.")

        for event in events(file.settings(), table, from_beginning=from_beginning, dead_letters=dead_letters):
            if event is None:
                sys.stdout.flush()
            elif as_json:
                record = event._asdict()
                if bare := record.pop("bare"):
                    record["headers"] = bare.headers
                print(json.dumps(_plain(record)))
            elif dead_letters:
                print(printable(" ".join(filter(None, map(event.value.get, ("table", "key", "reason"))))))
            elif event.bare and not event.bare.table:
                moment = datetime.fromtimestamp(event.bare.time_ms / 1e3, UTC)
                print(printable(f"{moment:%H:%M:%S} event    {event.topic} {_short(event.key)} {_short(event.value)}"))
            elif event.bare and (name := event.bare.table):
                if envelope := _envelope(event.key, event.value, name, event.bare.time_ms, event.bare.headers):
                    print(printable(_line(event.key, envelope)))
            elif event.value:
                print(printable(_line(event.key, event.value)))


def _envelope(key: Any, row: Any, table: TableName, time_ms: int, headers: dict[str, Any]) -> dict[str, Any] | None:
    """For a flat row. None for a tombstone that only follows its delete."""
    event = headers.get("walferry.event") or (row and {"op": "?", "ts_ms": time_ms})  # Debezium's rows do not say
    if not event:
        return None
    key = key if isinstance(key, dict) else {"key": key}
    rows = {"before": row or key, "after": None} if event["op"] == "d" else {"before": None, "after": row}
    remarks = headers.get("walferry.remarks", ())
    return rows | {"op": event["op"], "source": event | table._asdict(), "remarks": remarks}


def _line(key: dict[str, Any] | None, envelope: dict[str, Any]) -> str:
    source = envelope["source"]
    before = envelope["before"] or {}
    row = envelope["after"] or {name: value for name, value in before.items() if key is None or value is not None}
    values = " ".join(f"{name}={_short(value)}" for name, value in row.items())
    remarks = "".join(f" ({remark['column']}: {remark['kind']})" for remark in envelope.get("remarks", ()))
    moment = datetime.fromtimestamp(source["ts_ms"] / 1e3 if "ts_ms" in source else source["ts_us"] / 1e6, UTC)
    return f"{moment:%H:%M:%S} {_OPS[envelope['op']]:8} {source['schema']}.{source['table']} {values}{remarks}"


def _short(value: Any) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False)
    return text if len(text) <= VALUE_CHARACTERS_MAX else f"{text[:VALUE_CHARACTERS_MAX]}..."


def _plain(value: Any) -> Any:
    """Turns the values that JSON cannot represent into text."""
    match value:
        case dict():
            return {name: _plain(item) for name, item in value.items()}
        case list():
            return [_plain(item) for item in value]
        case bytes():
            return f"\\x{value.hex()}"
        case date() | time():
            return value.isoformat()
        case float() if not math.isfinite(value):
            return str(value)
        case None | str() | int() | float():
            return value
    return str(value)
