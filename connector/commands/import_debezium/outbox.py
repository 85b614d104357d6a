"""EventRouter becomes `outbox`."""

import re
from typing import Any

from connector.commands.import_debezium import routes
from connector.commands.import_debezium.properties import Properties
from connector.commands.import_debezium.unwrap import Version
from connector.config.table_settings import OutboxSettings, TopicRoute

_COLUMNS = {
    "route.by.field": "route_by",
    "table.field.event.key": "key",
    "table.field.event.payload": "payload",
    "table.field.event.id": "id",
    "table.field.event.timestamp": "timestamp",
}
_ANY_VALUE = "(?<routedByValue>.*)"
_PLACES = {"header": "headers", "envelope": "fields"}


def outbox_of(properties: Properties, start: str, version: Version | None) -> tuple[dict[str, Any], list[TopicRoute]]:
    """Also returns the route for a `route.topic.regex`, which a template cannot stand for."""
    outbox: dict[str, Any] = {}
    # Debezium 1 has this column as the key, unless the key is named.
    old_key = {"table.field.event.payload.id": "key"} if version and version < (2, 0) else {}
    if properties.has(f"{start}table.field.event.key"):
        old_key = {}
    for theirs, ours in (_COLUMNS | old_key).items():
        if (names := properties.take_names(start + theirs)) and names[0] != OutboxSettings.model_fields[ours].default:
            outbox[ours] = names[0]
    _add_placements(properties, f"{start}table.fields.additional.placement", outbox)
    keeps_nulls = properties.take(f"{start}table.json.payload.null.behavior").strip().lower() == "optional_bytes"
    if properties.take_flag(f"{start}table.expand.json.payload"):
        outbox["payload_format"] = "expanded-with-nulls" if keeps_nulls else "expanded"
        properties.insist(f"{start}table.json.payload.empty.array.behavior", "ignore", "Walferry drops empty arrays")
        properties.insist(f"{start}field.name.adjustment.mode", "none", "Walferry keeps the payload's names")
    if properties.take_flag(f"{start}route.tombstone.on.empty.payload"):
        outbox["empty_as_tombstone"] = True
    if properties.take(name := f"{start}table.field.event.schema.version") and "fields" in outbox:
        properties.refuse(name, "Walferry's schemas have no version from a column")
    for option, reason in (
        (r"table\.field\.event\.type", "Debezium does not use it"),
        (r"table\.op\.invalid\.behavior", "an update of an outbox gives no event, and no error"),
        (r"table\.field\.additional\.missing", "`walferry check` names a column that is missing. Remove it then"),
        (r"tracing\..*", "Walferry makes no spans. List a column with a trace's context under `headers`"),
    ):
        properties.remark_on(re.escape(start) + option, reason)

    regex = properties.take(f"{start}route.topic.regex", default=_ANY_VALUE).strip()
    replacement = properties.take(f"{start}route.topic.replacement", default="outbox.event.${routedByValue}").strip()
    route = routes.route_of(properties, f"{start}route.topic.", regex, replacement)
    if route and regex.replace(".+", ".*") != _ANY_VALUE:  # an empty value names no topic
        return outbox | {"topic": "{value}"}, [route]
    if route and (topic := re.sub(r"\{(routedByValue|0|1)\}", "{value}", route.topic)) != "outbox.event.{value}":
        outbox["topic"] = topic
    return outbox, []


def _add_placements(properties: Properties, name: str, outbox: dict[str, Any]) -> None:
    for entry in properties.take_names(name):
        column, place, alias = (*(part.strip() for part in entry.split(":")), "", "")[:3]
        if place.lower() == "partition":
            outbox["partition"] = column
        elif setting := _PLACES.get(place.lower()):
            outbox.setdefault(setting, []).append(f"{column}:{alias}" if alias and alias != column else column)
        else:
            properties.refuse(name, "one of its entries has no place that Debezium knows")
