"""Topic names from templates, and routes that rename topics by regular expressions."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any, Protocol

import re2

from connector.config.limits import PATTERN_CHARACTERS_MAX
from connector.model.names import TableName

TOPIC_LENGTH_MAX = 249
ROUTES_MAX = 100
PLACEHOLDER = re.compile(r"\{(\w+)\}", re.ASCII)
TABLE_PLACEHOLDERS = "prefix", "schema", "table"
_MEMORY_BYTES_MAX = 1 << 20


class Route(Protocol):
    @property
    def regex(self) -> str: ...
    @property
    def topic(self) -> str: ...
    @property
    def when(self) -> str | None: ...
    @property
    def unless(self) -> str | None: ...


def is_legal(topic: str) -> bool:
    return bool(re.fullmatch(rf"(?!\.\.?$)[A-Za-z0-9._-]{{1,{TOPIC_LENGTH_MAX}}}", topic))


def folded(topic: str) -> str:
    """To Kafka, two names collide if they differ only in `.` and `_`."""
    return topic.replace(".", "_")


def from_template(template: str, prefix: str, name: TableName) -> str:
    """A character that Kafka does not allow becomes an underscore."""
    values = dict(zip(TABLE_PLACEHOLDERS, (prefix, *name), strict=True))
    return re.sub(r"[^A-Za-z0-9._-]", "_", PLACEHOLDER.sub(lambda it: values[it[1]], template))


def default_topic(prefix: str, name: TableName) -> str:
    return from_template("{prefix}.{schema}.{table}", prefix, name)


def check_template(template: str, placeholders: Iterable[str]) -> str:
    """Raises ValueError."""
    known = list(placeholders)
    if group := re.search(r"\$([0-9])", template):
        raise ValueError(f"{group[0]} is not allowed. Write {{{group[1]}}} for that group")
    if not is_legal(PLACEHOLDER.sub("x", template)):
        rule = f"up to {TOPIC_LENGTH_MAX} letters, digits, dots, hyphens and underscores"
        raise ValueError(f"{template[:300]!r} is not allowed. Use {rule}")
    if unknown := [name for name in PLACEHOLDER.findall(template) if name not in known]:
        raise ValueError(f"{{{unknown[0]}}} is not known. Use {', '.join(f'{{{name}}}' for name in known[:20])}")
    return template


@cache
def compiled(regex: str) -> Any:
    """Raises ValueError. Topic names are ASCII, so RE2 needs none of the rewriting in regex.py."""
    if len(regex) > PATTERN_CHARACTERS_MAX:
        raise ValueError(f"it is longer than {PATTERN_CHARACTERS_MAX:,} characters. Split it into several routes")
    options = re2.Options()
    options.log_errors = False
    options.max_mem = _MEMORY_BYTES_MAX
    try:
        return re2.compile(regex.encode(errors="replace"), options)
    except re2.error as error:
        reason = error.args[0].partition(b":")[0].decode()
        raise ValueError(f"it is not a regular expression: {reason}. Write it in RE2's syntax") from None


def groups(regex: str) -> dict[str, int]:
    """The number of each group, by each placeholder that stands for it."""
    expression = compiled(regex)
    named = {name.decode(): number for name, number in expression.groupindex.items()}
    return {str(number): number for number in range(expression.groups + 1)} | named


def routed(topic: str, routes: Iterable[Route]) -> str:
    for route in routes:
        if applies(route, topic):
            topic = replaced(topic, route.regex, route.topic)
    return topic


def matches(regex: str, topic: str) -> bool:
    """A name that is too long matches nothing, since it could grow with each route."""
    return len(topic) <= TOPIC_LENGTH_MAX and bool(compiled(regex).fullmatch(topic.encode()))


def applies(route: Route, topic: str) -> bool:
    is_admitted = not route.when or matches(route.when, topic)
    return is_admitted and not (route.unless and matches(route.unless, topic)) and matches(route.regex, topic)


def replaced(topic: str, regex: str, template: str) -> str:
    """For a name that matches as a whole. As in Connect's RegexRouter, the first match counts, and may be shorter."""
    name = topic.encode()
    match, numbers = compiled(regex).match(name), groups(regex)
    replacement = PLACEHOLDER.sub(lambda it: (match.group(numbers[it[1]]) or b"").decode(errors="replace"), template)
    return replacement + name[match.end() :].decode(errors="replace")
