"""Regular expressions that match in linear time, since anyone who can make a table chooses the text.

RE2 does the matching. Some expressions would quietly match less in RE2 than their author expects, and an exclusion
that matches less publishes a table. So they are rewritten first:

- `\\w`, `\\d` and `\\s` stand for characters of any script. RE2 takes them as ASCII.
- `i` has four cases: Turkish has a capital with a dot and a lower-case letter without one.
- `{,3}` is a count. RE2 takes it as text.

RE2 has no look-ahead. But where `P` has a fixed length, `P(?!X)R` matches if `PR` matches and `PX` does not.

Shown by tests/unit/config/test_patterns.py.
"""

import re
import sys
from array import array
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import re2

from connector.config.limits import PATTERN_CHARACTERS_MAX, PATTERN_DEPTH_MAX

_COUNT_MAX = 1000  # RE2's own limit
_MEMORY_BYTES_MAX = 4 << 20  # for one expression's program and cache
_MEMORY_BYTES_PER_INSTRUCTION = 512
_UNICODE_CLASSES_MAX = 200
# Lower bounds for `Regex.size`. They stand for what RE2 spends on parsing, which a short program does not show.
_UNICODE_CLASS_SIZE = 1000
_SIZE_MIN = 50

_CLASSES = {r"\w": r"\pL\pN_", r"\d": r"\p{Nd}", r"\s": r"\t-\r\x1c-\x1f\x85\pZ"}
_TURKISH_I = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}\N{LATIN SMALL LETTER DOTLESS I}"
_LOOK_AROUND = ("(?=", "(?!", "(?<=", "(?<!")
_PLAIN_GROUP = re.compile(r"\((?:\?:|\?P?<\w+>)?")

# Closing brackets are optional, so that no part of the text is scanned twice. RE2 reports those that are missing.
_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[pPx]\{[^}]*+\}?|[pP].|.)"
_COUNT = r"\{(?:[0-9]++|[0-9]*+,[0-9]*+)\}"
_TOKEN = re.compile(
    rf"""
    \\Q.*?(?:\\E|\Z)                                    # quoted text
    | {_ESCAPE}
    | \[\^?\]?(?:\\.|[^\]\\])*+\]?                      # a class of characters
    | \(\?\#[^)]*+\)?                                   # a comment
    | \(\?(?:<?[=!]|>|P?<\w++>|P=|[a-zA-Z-]*+(?::|\)))    # the opening of a group, or flags
    | {_COUNT}
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_CLASS_MEMBER = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_REPETITION = re.compile(rf"[*+?]|{_COUNT}")


class BadRegex(ValueError):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix[0].upper()}{fix[1:]}")
        self.problem = problem
        self.fix = fix


@dataclass(frozen=True)
class Regex:
    _whole: Any
    _forbidden_start: Any | None
    size: int
    """About the number of RE2's instructions. Time and memory grow with it."""
    _literal_start: str = ""
    """Checking this prefix rules most names out, at a tenth of the cost of a call to RE2."""

    def matches(self, text: str) -> bool:
        """Whether all of the text matches."""
        if not text.startswith(self._literal_start):
            return False
        encoded = _encoded(text)
        if self._forbidden_start and self._forbidden_start.match(encoded):
            return False
        return self._whole.fullmatch(encoded) is not None


def glob(runs: list[str]) -> Regex:
    """Matches these runs of text, with any characters between them. The match is case-sensitive."""
    expression = ".*".join(re2.escape(_encoded(run)).decode() for run in runs)
    program = _with_small_cache(f"(?s){expression}")
    return Regex(program, None, max(program.programsize, _SIZE_MIN), runs[0])


def regex(text: str) -> Regex:
    """Compiles a case-insensitive expression."""
    if len(text) > PATTERN_CHARACTERS_MAX:
        raise BadRegex(f"is longer than {PATTERN_CHARACTERS_MAX:,} characters", "split it into several entries")
    unicode_classes = len(re.findall(r"\\[wWpP]", text))
    if unicode_classes > _UNICODE_CLASSES_MAX:
        raise _too_large()
    tokens = [token for token in _TOKEN.findall(text) if not _is_comment(token)]
    if max(accumulate(map(_depth_change, tokens)), default=0) > PATTERN_DEPTH_MAX:
        raise BadRegex(f"nests more than {PATTERN_DEPTH_MAX} groups", "remove the parentheses that it does not need")
    # RE2's time to compile can grow with the square of this length.
    if _length_written_out(tokens) > PATTERN_CHARACTERS_MAX:
        raise _too_large()
    tokens, forbidden = _without_look_ahead(tokens)
    whole = _with_small_cache("(?i)" + _translated(tokens))
    size = whole.programsize
    forbidden_start = None
    if forbidden:
        forbidden_start = _with_small_cache("(?i)" + _translated(forbidden))
        size += forbidden_start.programsize
    return Regex(whole, forbidden_start, max(size, len(text), unicode_classes * _UNICODE_CLASS_SIZE, _SIZE_MIN))


def _length_written_out(tokens: list[str]) -> int:
    """The expression's length if each repeated part were written out as often as its count allows."""
    length = 0
    part_start = 0
    group_starts = []
    for token in tokens:
        if re.fullmatch(_COUNT, token):
            length += (length - part_start) * max(_largest_count(token) - 1, 0)
            if length > PATTERN_CHARACTERS_MAX:
                break
        elif _depth_change(token) > 0:
            group_starts.append(length)
        elif token == ")" and group_starts:
            part_start = group_starts.pop()
        else:
            part_start = length
            length += 1
    return length


def _largest_count(token: str) -> int:
    largest = max(float(count or 0) for count in token.strip("{}").split(","))  # int() refuses thousands of digits
    if largest > _COUNT_MAX:
        raise BadRegex(f"repeats something more than {_COUNT_MAX:,} times", "write `*` or `+` instead")
    return int(largest)


def _without_look_ahead(tokens: list[str]) -> tuple[list[str], list[str]]:
    """Splits `P(?!X)(?!Y)R` into `PR` and `P(?:X|Y)`. A look-ahead anywhere else stays, and is refused later."""
    if "(?!" not in tokens:
        return tokens, []
    tokens = _without_groups_around(tokens, tokens.index("(?!"))
    at = 0
    while at < len(tokens) and _has_fixed_length(tokens[at]):
        at += 1
    prefix = tokens[:at]
    alternatives: list[str] = []
    while tokens[at : at + 1] == ["(?!"]:
        end = _end_of_group(tokens, at)
        alternatives += ["|", "(?:", *tokens[at + 1 : end + 1]]
        at = end + 1
    rest = tokens[at:]
    if not alternatives or (rest and _REPETITION.fullmatch(rest[0])) or _has_alternatives(rest):
        return tokens, []
    return prefix + rest, [*prefix, "(?:", *alternatives[1:], ")"]


def _without_groups_around(tokens: list[str], at: int) -> list[str]:
    """Drops the parentheses around this token that change nothing. The importer has written `(?:(?!X)R)\\..*`."""
    open_groups: list[int] = []
    needed = set()
    needless = set()
    for index, token in enumerate(tokens):
        if _depth_change(token) > 0:
            open_groups.append(index)
        elif token == "|" or token.startswith("(?"):  # alternatives and flags end with their group
            needed.update(open_groups[-1:])
        elif token == ")" and open_groups:
            start = open_groups.pop()
            is_repeated = _REPETITION.fullmatch("".join(tokens[index + 1 : index + 2]))
            if start < at < index and start not in needed and not is_repeated and _PLAIN_GROUP.fullmatch(tokens[start]):
                needless |= {start, index}
    return [token for index, token in enumerate(tokens) if index not in needless]


def _is_comment(token: str) -> bool:
    return token.startswith("(?#") and token.endswith(")")


def _has_fixed_length(token: str) -> bool:
    return not (_depth_change(token) or token == "|" or _REPETITION.fullmatch(token))


def _depth_change(token: str) -> int:
    return token.startswith("(") - (token == ")" or (token.startswith("(") and token.endswith(")")))


def _end_of_group(tokens: list[str], start: int) -> int:
    depth = 0
    for at in range(start, len(tokens)):
        depth += _depth_change(tokens[at])
        if depth == 0:
            return at
    raise BadRegex("is not a regular expression: missing )", "close the group")


def _has_alternatives(tokens: list[str]) -> bool:
    """Whether there is a `|` outside all groups."""
    depth = 0
    for token in tokens:
        depth += _depth_change(token)
        if token == "|" and depth == 0:
            return True
    return False


def _translated(tokens: list[str]) -> str:
    is_possessive = any(after == "+" and _REPETITION.fullmatch(token) for token, after in pairwise(tokens))
    if is_possessive or "(?>" in tokens:
        raise BadRegex(
            "has a possessive repetition or an atomic group, which RE2 lacks",
            "write a plain one, as `a+` for `a++` and `(?:a)` for `(?>a)`",
        )
    return "".join(map(_translated_token, tokens))


def _translated_token(token: str) -> str:
    if token in _LOOK_AROUND:
        raise BadRegex(
            f"has a look-around, `{token}`, in a form that cannot be matched in linear time",
            "put what must match in `tables`, and what must not in `exclude_tables`",
        )
    if token == "(?P=" or re.fullmatch(r"\\[1-9k]", token):
        raise BadRegex("has a back-reference, which cannot be matched in linear time", "spell the alternatives out")
    if token in (r"\b", r"\B"):
        raise BadRegex(
            f"has `{token}`, which would miss names with letters beyond ASCII",
            r"write what stands at the boundary, such as `\.` or `_`",
        )
    if token.lower() in _CLASSES:
        return f"[{'^' if token.isupper() else ''}{_CLASSES[token.lower()]}]"
    if token.startswith("["):
        return _translated_class(token)
    if re.fullmatch(_COUNT, token):
        return _translated_count(token)
    if token in ("i", "I"):
        return f"[{token}{_TURKISH_I}]"
    if token in tuple(_TURKISH_I):
        return f"[i{_TURKISH_I}]"
    return _translated_escape(token)


def _translated_escape(token: str) -> str:
    if token.startswith((r"\u", r"\U")) and len(token) > 2:
        return rf"\x{{{token[2:]}}}"
    if len(token) == 2 and token.startswith("\\") and not token.isascii():
        return token[1]
    return r"\z" if token == r"\Z" else token


def _translated_class(token: str) -> str:
    opening = "[^" if token.startswith("[^") else "["
    members = _CLASS_MEMBER.findall(token.removeprefix(opening))
    if "[" in members:
        raise BadRegex("has `[` inside brackets, which dialects read differently", r"list the characters, or write \[")
    if members and members[0] in "]-^":
        members[0] = "\\" + members[0]  # these are literal only in first place, and an `i` may be put before them
    for at in range(1, len(members)):
        if members[at] == "-" and members[at - 1].lower() in _CLASSES:
            members[at] = r"\-"  # else it would make a range with the last character of that class
    body = "".join(map(_translated_member, members))
    if _compiled(f"(?i)[{body}").search(_encoded(f"i{_TURKISH_I}")):
        body = f"i{_TURKISH_I}{body}"
    return opening + body


def _translated_member(member: str) -> str:
    if member in (r"\W", r"\S"):
        return _ranges(member)
    return _CLASSES.get(member) or _translated_escape(member)


@cache
def _ranges(negated_class: str) -> str:
    """RE2 cannot negate a union inside brackets, so its characters are listed."""
    characters = array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", "surrogatepass")
    # U+0345 is no letter, but its other case is the Greek iota, which would come into the class with it.
    runs = re.finditer(rf"(?:(?!\u0345){negated_class})++", characters)
    return "".join(rf"\x{{{run.start():x}}}-\x{{{run.end() - 1:x}}}" for run in runs)


def _translated_count(token: str) -> str:
    low, comma, high = token.strip("{}").partition(",")
    # RE2 takes a count with a leading zero as text.
    low = low.lstrip("0") or "0"
    high = high and (high.lstrip("0") or "0")
    return f"{{{low}{comma}{high}}}"


def _with_small_cache(expression: str) -> Any:
    """RE2 may fill all its memory with cached states, and a config can have thousands of patterns."""
    instructions = max(_compiled(expression).programsize, _SIZE_MIN)
    return _compiled(expression, min(instructions * _MEMORY_BYTES_PER_INSTRUCTION, _MEMORY_BYTES_MAX))


def _compiled(expression: str, memory_bytes: int = _MEMORY_BYTES_MAX) -> Any:
    options = re2.Options()
    options.log_errors = False  # RE2 would otherwise write directly to stderr
    options.never_capture = True
    options.max_mem = memory_bytes
    try:
        return re2.compile(_encoded(expression), options)
    except re2.error as error:
        # What follows the colon quotes the rewritten expression, which the user has not seen.
        reason = error.args[0].partition(b":")[0].decode()
        if "too large" in reason or "repetition size" in reason:
            raise _too_large() from None
        raise BadRegex(f"is not a regular expression: {reason}", "write it in RE2's syntax") from None


def _too_large() -> BadRegex:
    return BadRegex("is too large, or has a wrong count", r"use fewer and smaller counts, and `[a-z0-9_]` for `\w`")


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
