"""JSON as text: quoting, validating, and splitting an object without parsing its values.

_native/json.pxi is the compiled version.
"""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NoReturn

EMBEDDED_DEPTH_MAX = 200  # common parsers refuse about 1,000 levels, some of them fewer
EVENT_DEPTH_MAX = EMBEDDED_DEPTH_MAX + 16

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
_ESCAPE = re.compile(r"\\u(....)|\\.")
_BEYOND_16_BITS = re.compile("[\U00010000-\U0010ffff]")
_SPACE = re.compile(r"[ \t\n\r]*+")


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


_STRICT = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse)
_UNICODE = json.JSONEncoder(ensure_ascii=False)


def quoted(text: str, *, like_java: bool = False) -> str:
    """Java's writer also escapes each character that takes two units of UTF-16."""
    string = _UNICODE.encode(text)
    if like_java:
        string = _BEYOND_16_BITS.sub(lambda it: json.dumps(it[0])[1:-1], string)
    if "\\u" not in string:
        return string
    return _ESCAPE.sub(lambda it: f"\\u{it[1].upper()}" if it[1] else it[0], string)


def is_valid(text: str, depth_max: int) -> bool:
    try:
        _STRICT.decode(text)
    except (ValueError, RecursionError):
        return False
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", _STRING.sub("", text)))
    return max(accumulate(steps), default=0) <= depth_max


def members(text: str) -> Iterator[tuple[str, str]]:
    """Each name, with its quotes, and the text of its value. Raises ValueError unless valid JSON is an object."""
    parts = _parts(text, "{")
    return zip(parts, parts, strict=True)


def elements(text: str) -> Iterator[str]:
    return _parts(text, "[")


def _parts(text: str, bracket: str) -> Iterator[str]:
    def after_space(at: int) -> int:
        space = _SPACE.match(text, at)
        assert space
        return space.end()

    at = after_space(0)
    if text[at] != bracket:
        raise ValueError(f"it does not begin with {bracket}")
    while text[at] not in "]}" and text[start := after_space(at + 1)] not in "]}":
        _, stop = _STRICT.raw_decode(text, start)
        yield text[start:stop]
        at = after_space(stop)
