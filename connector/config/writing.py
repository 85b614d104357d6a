"""Writes config files. ruamel.yaml does the layout and the quoting."""

import io
import re
import sys
from collections.abc import Iterable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.tokens import CommentToken


class WithReferences(str):
    """Text in which `${` begins a reference. In any other string, `dump` escapes it as `$${`."""


class _Quoted(str):
    """Text that is always quoted. Inside `[...]`, the library leaves some bare that then reads as a mapping."""


def name_part(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) else '"' + name.replace('"', '""') + '"'


def scalar(text: str) -> str:
    """One value, for a list that is too long for `dump`: the library takes 0.1 ms for each value."""
    is_plain = re.fullmatch(r"(?!null$|true$|false$)[a-z_/][\w./\\]*", text, re.ASCII | re.IGNORECASE)
    quoted = text if isinstance(text, WithReferences) else _Quoted(text)
    return text if is_plain else dump([quoted]).removeprefix("  - ").removesuffix("\n")


def flow_list(items: Iterable[str]) -> CommentedSeq:
    """A list that is written on one line, as `[a, b]`."""
    sequence = CommentedSeq(_Quoted(item) if item.startswith(("?", ":")) else item for item in items)
    sequence.fa.set_flow_style()
    return sequence


def add_comment(parent: CommentedMap | CommentedSeq, key: str | int, text: str) -> None:
    """Ends the entry's line with a comment, after two spaces. `yaml_add_eol_comment` often gives only one."""
    token = CommentToken(f" # {text}", CommentMark(0))
    # ruamel.yaml keeps four comment positions for each entry, and orders them differently in a mapping and a list.
    parent.ca.items[key] = [None, None, token, None] if isinstance(parent, CommentedMap) else [token, None, None, None]


def dump(document: CommentedMap | list[Any]) -> str:
    """No value takes more than one line, so a `#` before each line comments all of the text out."""
    yaml = YAML()
    yaml.Representer = _Representer
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = sys.maxsize
    stream = io.StringIO()
    yaml.dump(document, stream)
    # The library leaves some invisible characters as they are. All are in double quotes, where an escape is valid.
    return re.sub(r"[^\n -~]", _escape_if_invisible, stream.getvalue())


def _escape_if_invisible(match: re.Match[str]) -> str:
    character = match[0]
    return character if character.isprintable() else f"\\U{ord(character):08x}"


class _Representer(RoundTripRepresenter):
    def represent_text(self, text: str) -> Any:
        escaped = str(text) if isinstance(text, WithReferences) else text.replace("${", "$${")
        # In single quotes, the library would write a character such as U+2028 as a line break.
        style = None if text.isprintable() and not isinstance(text, _Quoted) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", escaped, style=style)


_Representer.add_representer(str, _Representer.represent_text)
_Representer.add_representer(WithReferences, _Representer.represent_text)
_Representer.add_representer(_Quoted, _Representer.represent_text)
