"""RegexRouter, ByLogicalTableRouter and `topic.transaction` become `topic_routes`."""

import re

from pydantic import ValidationError

from connector.commands.import_debezium.properties import Properties
from connector.config.table_settings import SharedSettings, TopicRoute
from connector.config.topic_names import applies, default_topic, groups, routed
from connector.model.names import TableName

# Java's replacement text: an escaped character, a group by its name or its number, or a character.
_REPLACEMENT = re.compile(r"\\(.)|\$\{([A-Za-z][A-Za-z0-9]*+)\}|\$([0-9]++)|(.)", re.DOTALL)
_ANY_TABLE = TableName("public", "example")
_OTHER_IN_JAVA = re.compile(r"&&|\[:|\{,|\$\{")


def means_the_same(regex: str) -> bool:
    """Whether RE2 reads it as Java does."""
    try:
        TopicRoute(regex=regex, topic="x")
    except ValidationError:
        return False
    return not _OTHER_IN_JAVA.search(regex)


def route_of(properties: Properties, start: str, regex: str, replacement: str) -> TopicRoute | None:
    """None if it cannot be honoured. `start` goes before the properties' names, `regex` and `replacement`."""
    if not means_the_same(regex):
        properties.refuse(f"{start}regex", "it is missing, or is not in RE2's syntax. See `topic_routes`")
        return None
    count = max(groups(regex).values())
    try:
        return TopicRoute(regex=regex, topic=_REPLACEMENT.sub(lambda it: _part(it, count), replacement))
    except ValidationError:
        properties.refuse(
            f"{start}replacement", "it has a reference, names no group, or gives no topic's name. See `topic_routes`"
        )
        return None


def of_logical_router(properties: Properties, start: str, class_name: str, *, is_flat: bool) -> list[TopicRoute]:
    """A value that `is_flat` already keeps its schema's name."""
    regex, replacement = (properties.take(f"{start}topic.{option}") for option in ("regex", "replacement"))
    route = route_of(properties, f"{start}topic.", regex, replacement)
    default_field = "__dbz__physicalTableIdentifier" if "ByLogical" in class_name else "__dbz__sourceIdentifier"
    shared: dict[str, str | None] = {
        "key_field": properties.take(f"{start}key.field.name", default=default_field).strip(),
        "key_value": "{prefix}.{schema}.{table}",
    }
    regex, replacement = (properties.take(f"{start}key.field.{option}") for option in ("regex", "replacement"))
    if regex.strip() and (value := route_of(properties, f"{start}key.field.", regex, replacement)):
        shared |= {"key_regex": value.regex, "key_value": value.topic}
    properties.take(f"{start}logical.table.cache.size", f"{start}logical.destination.cache.size")
    if not properties.take_flag(f"{start}key.enforce.uniqueness", default=True):
        shared = {"key_field": None}
    try:
        changes = {"shared": SharedSettings.model_validate(shared), "rename_schemas": "keys" if is_flat else "all"}
    except ValidationError:
        properties.refuse(f"{start}key.field.name", "it must have only letters, digits and _")
        return []
    return [route.model_copy(update=changes)] if route else []


def joining(route: TopicRoute) -> TopicRoute:
    """Says that a route's topic is shared, if it takes many names to one. Tables that are made later can then join."""
    takes_many = "{" not in route.topic and re.search(r"[*+?|\[]|\\[dwsS]", route.regex)
    return (
        route.model_copy(update={"shared": SharedSettings(key_field=None)})
        if takes_many and not route.shared
        else route
    )


def of_transaction_topic(properties: Properties, prefix: str) -> list[TopicRoute]:
    suffix = properties.take("topic.transaction", default="transaction")
    try:
        route = TopicRoute(regex=re.escape(f"{prefix}.transaction"), topic=f"{prefix}.{suffix}")
    except ValidationError:
        if suffix != "transaction":
            properties.refuse("topic.transaction", "write that topic's name under `topic_routes`")
        return []
    return [route] if suffix != "transaction" else []


def sparing(route: TopicRoute, topic: str) -> TopicRoute:
    if not applies(route, topic):
        return route
    return route.model_copy(update={"unless": "|".join(filter(None, (route.unless, re.escape(topic))))})


def fault_of_own_topics(
    routes: list[TopicRoute], prefix: str, tables: list[TableName | None], own: list[str]
) -> str | None:
    """None stands for a pattern. `own` are the topics of transactions and messages, as far as they are on."""
    names = [*filter(None, tables), *([_ANY_TABLE] if None in tables else ())]
    own_routed = [routed(topic, routes) for topic in own]
    of_tables = {routed(default_topic(prefix, name), routes) for name in names}
    if len(set(own_routed) - of_tables) < len(own):
        return "the topics of transactions and messages cannot be shared"
    if not all(topic.startswith(f"{prefix}.") for topic in own_routed):
        return "the topics of transactions and messages must stay under the prefix"
    if any(route.rename_schemas and applies(route, topic) for route in routes for topic in own):
        return "Walferry does not change the keys of transactions and messages"
    return None


def _part(match: re.Match[str], group_count: int) -> str:
    escaped, name, digits, character = match.groups()
    if digits:  # Java takes as many digits as still name a group
        size = next((size for size in range(min(len(digits), 4), 1, -1) if int(digits[:size]) <= group_count), 1)
        return f"{{{int(digits[:size])}}}{digits[size:]}"
    return f"{{{name}}}" if name else (escaped or character).replace("{", "?")
