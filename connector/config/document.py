"""YAML text becomes plain values, and the line of each.

Every scalar but null stays the text that was typed: `007` is still a password, and the settings' own
types decide what is a number.
"""

import codecs
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from connector.errors import SettingPath

SIZE_BYTES_MAX = 4 << 20
DEPTH_MAX = 20
VALUES_MAX = 500_000  # aliases can multiply a small file

_STANDARD = "tag:yaml.org,2002:"


class BadYaml(Exception):
    def __init__(self, line: int, path: SettingPath, problem: str, fix: str) -> None:
        self.line, self.path, self.problem, self.fix = line, path, problem, fix


class Document:
    def __init__(self, content: bytes) -> None:
        self._lines: dict[SettingPath, int] = {}
        root = _compose(_decode(content))
        self.values: Any = self._plain(root, ()) if root else None

    def line_of(self, path: SettingPath) -> int:
        """The line of this path, or of the nearest part of it that the file has."""
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def _plain(self, node: Node, path: SettingPath) -> Any:
        line = self._lines.setdefault(path, node.start_mark.line + 1)
        if len(path) > DEPTH_MAX or len(self._lines) > VALUES_MAX:
            raise BadYaml(line, path[:3], "nests too deeply or holds too many values.", "check the aliases.")
        if not str(node.tag).startswith(_STANDARD):
            raise BadYaml(line, path, "has a YAML tag.", "put quotes around a value that begins with `!`.")
        if isinstance(node, SequenceNode):
            return [self._plain(item, (*path, at)) for at, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            values = {}
            for name, (key, value) in _entries(node, path).items():
                self._lines[*path, name] = key.start_mark.line + 1
                values[name] = self._plain(value, (*path, name))
            return values
        return None if node.tag == _STANDARD + "null" else node.value


def _entries(mapping: Node, path: SettingPath, depth: int = 0) -> dict[str, tuple[Node, Node]]:
    own: dict[str, tuple[Node, Node]] = {}
    merged: dict[str, tuple[Node, Node]] = {}
    for key, value in mapping.value:
        line = key.start_mark.line + 1
        if not isinstance(key, ScalarNode):
            raise BadYaml(line, path, "has a key that is not a name.", "put quotes around a value with braces.")
        if key.tag == _STANDARD + "merge":
            for source in value.value if isinstance(value, SequenceNode) else [value]:
                if not isinstance(source, MappingNode) or depth > 4:
                    raise BadYaml(line, path, "`<<` cannot merge this.", "merge a plain mapping.")
                merged = _entries(source, path, depth + 1) | merged
        elif key.value in own:
            first = own[key.value][0].start_mark.line + 1
            raise BadYaml(line, (*path, key.value), f"is set twice, first on line {first}.", "keep one of them.")
        else:
            own[key.value] = key, value
    return merged | own


def _decode(content: bytes) -> str:
    if len(content) > SIZE_BYTES_MAX:
        raise BadYaml(1, (), f"is larger than {SIZE_BYTES_MAX >> 20} MB.", "check that this is the config file.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadYaml(line, (), "is not UTF-8.", "save the file as UTF-8.") from None


def _compose(text: str) -> Node | None:
    # The parser's own messages quote the line, which may hold a password.
    try:
        roots = [root for root in YAML(typ="safe", pure=True).compose_all(text) if root.value]
    except MarkedYAMLError as error:
        unclosed = "flow" in (error.context or "") or "scanning a" in (error.context or "")
        mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
        if ":\u00a0" in text:
            line = text.count("\n", 0, text.index(":\u00a0")) + 1
            raise BadYaml(line, (), "has a no-break space, as text from a web page can.", "type a space.") from None
        if "\\t" in error.problem:
            raise BadYaml(mark.line + 1, (), "has a tab.", "use spaces.") from None
        fix = "check the indentation, and put quotes around a value that holds `: ` or begins with `*`, `@` or `%`."
        problem = "undefined alias" if "alias" in error.problem else error.problem
        raise BadYaml(mark.line + 1, (), f"is not valid YAML: {problem}.", fix) from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise BadYaml(line, (), "has a character that YAML forbids.", "save the file as plain UTF-8.") from None
    except RecursionError:
        raise BadYaml(1, (), "nests too deeply.", "check that this is the config file.") from None
    if len(roots) > 1:
        raise BadYaml(roots[1].start_mark.line + 1, (), "has a second document.", "keep one connector a file.")
    return roots[0] if roots else None
