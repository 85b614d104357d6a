"""RegexRouter and `topic.transaction` become `topic_routes`."""

import re
from collections import Counter

from pydantic import ValidationError

from connector.commands.import_debezium.properties import Properties
from connector.config.settings import TopicRoute
from connector.config.topic_names import default_topic, groups, routed
from connector.model.names import TableName

# Java's replacement text: an escaped character, a group by its name or its number, or a character.
_REPLACEMENT = re.compile(r"\\(.)|\$\{([A-Za-z][A-Za-z0-9]*+)\}|\$([0-9]++)|(.)", re.DOTALL)
_ANY_TWO_TABLES = TableName("public", "oneexample"), TableName("public", "otherexample")
_OTHER_IN_JAVA = re.compile(r"&&|\[:|\{,|\$\{")


def of_router(properties: Properties, start: str) -> list[TopicRoute]:
    """Empty if the step cannot be honoured."""
    regex, replacement = (properties.take(start + option) for option in ("regex", "replacement"))
    properties.take(f"{start}negate")
    properties.remark_on(re.escape(start) + ".*", "RegexRouter has no such option, and ignores it")
    try:
        if _OTHER_IN_JAVA.search(regex):
            raise ValueError("RE2 would read it in another way")
        count = max(groups(regex).values())
        TopicRoute(regex=regex, topic="x")
    except ValueError:
        properties.refuse(f"{start}regex", "it is missing, or is not in RE2's syntax. See `topic_routes`")
        return []
    try:
        return [TopicRoute(regex=regex, topic=_REPLACEMENT.sub(lambda it: _part(it, count), replacement))]
    except ValidationError:
        properties.refuse(f"{start}replacement", "it gives no topic's name, or names no group. See `topic_routes`")
        return []


def of_transaction_topic(properties: Properties, prefix: str) -> list[TopicRoute]:
    suffix = properties.take("topic.transaction", default="transaction")
    try:
        route = TopicRoute(regex=re.escape(f"{prefix}.transaction"), topic=f"{prefix}.{suffix}")
    except ValidationError:
        if suffix != "transaction":
            properties.refuse("topic.transaction", "write that topic's name under `topic_routes`")
        return []
    return [route] if suffix != "transaction" else []


def check_topics(
    properties: Properties, routes: list[TopicRoute], prefix: str, tables: list[TableName | None], own: list[str]
) -> None:
    """None stands for a pattern. `own` are the topics of transactions and messages, as far as they are on."""
    has_patterns = None in tables
    names = [*filter(None, tables), *(_ANY_TWO_TABLES if has_patterns else ())]
    own_routed = [routed(topic, routes) for topic in own]
    topics = Counter([*own_routed, *(routed(default_topic(prefix, name), routes) for name in names)])
    merges = any("{" not in route.topic and re.search(r"[*+?|\[]|\\[dwsS]", route.regex) for route in routes)
    if any(count > 1 for count in topics.values()) or (merges and has_patterns):
        properties.refuse("transforms", "its routes give one topic to several sources, and they cannot share one")
    elif not all(topic.startswith(f"{prefix}.") for topic in own_routed):
        properties.refuse("transforms", "the topics of transactions and messages must stay under the prefix")
    elif has_patterns or "${" in prefix:
        properties.assume("transforms", "no two tables are taken to get the same topic. `walferry check` shows that")


def _part(match: re.Match[str], group_count: int) -> str:
    escaped, name, digits, character = match.groups()
    if digits:  # Java takes as many digits as still name a group
        size = next((size for size in range(min(len(digits), 4), 1, -1) if int(digits[:size]) <= group_count), 1)
        return f"{{{int(digits[:size])}}}{digits[size:]}"
    return f"{{{name}}}" if name else (escaped or character).replace("{", "?")
