"""A YAML file becomes plain values, and the line of each. ruamel.yaml decodes, parses and merges.

Every scalar but null stays the text that was typed: `007` is still a password, and the settings' own
types decide what is a number.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from connector.config.limits import CHARACTERS_MAX, DEPTH_MAX, FILE_BYTES_MAX, KEY_CHARACTERS_MAX, VALUES_MAX
from connector.errors import SettingPath

_STANDARD = "tag:yaml.org,2002:"
_NULL = _STANDARD + "null"
_TAG_FIX = "put quotes around a value that begins with `!`."


class BadYaml(Exception):
    def __init__(self, line: int, path: SettingPath, problem: str, fix: str) -> None:
        self.line = line
        self.path = path
        self.problem = problem
        self.fix = fix


class Document:
    def __init__(self, content: bytes) -> None:
        if len(content) > FILE_BYTES_MAX:
            raise BadYaml(1, (), f"is larger than {FILE_BYTES_MAX >> 20} MB.", "check that this is the config file.")
        yaml = YAML(typ="safe", pure=True)
        yaml.Composer = _CheckingComposer
        yaml.Constructor = _TextConstructor
        # The library's own messages quote the line, which may hold a password.
        try:
            yaml.get_constructor_parser(content)
            root = _only_root(yaml.composer)
            self.values: Any = yaml.constructor.construct_document(root) if root else None
        except ReaderError as error:
            raise _unreadable(error, content, yaml.reader.encoding) from None
        except MarkedYAMLError as error:
            raise _invalid(error, content.decode(yaml.reader.encoding)) from None
        except (ValueError, OverflowError, AssertionError):  # ruamel.yaml raises these for some bad input
            problem = "is not valid YAML: it has a bad escape or directive."
            raise BadYaml(yaml.reader.line + 1, (), problem, "put single quotes around a value with `\\`.") from None
        self._lines: dict[SettingPath, int] = {}
        if root:
            self._lines[()] = _line(root)
            self._note_lines(root, ())

    def line_of(self, path: SettingPath) -> int:
        """The line of this path, or of the nearest part of it that the file has."""
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def _note_lines(self, node: Node, path: SettingPath) -> None:
        """Only the lines are kept, since the nodes take several times as much memory."""
        if isinstance(node, SequenceNode):
            for at, item in enumerate(node.value):
                self._lines[*path, at] = _line(item)
                self._note_lines(item, (*path, at))
        elif isinstance(node, MappingNode):
            # The library has put merged entries first, so the last with a key is the one that counts.
            for key, value in node.value:
                self._lines[*path, key.value] = _line(key)
                self._note_lines(value, (*path, key.value))


class _TextConstructor(SafeConstructor):
    """Knows no tag but null, so that each other node becomes a string, a list or a dict."""

    yaml_constructors: ClassVar[dict[Any, Any]] = {_NULL: SafeConstructor.construct_yaml_null}  # type: ignore[misc]


@dataclass(frozen=True, slots=True)
class _Extent:
    values: int
    characters: int
    depth: int


class _CheckingComposer(Composer):
    """Checks each node as it is parsed. An alias counts as a copy, so nothing too large is ever expanded."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False  # the warning quotes both lines
        self._path: SettingPath = ()
        self._depth = 0
        self._deepest = 0  # within the node that is being parsed
        self._values = 0
        self._characters = 0
        self._anchored: dict[Node, _Extent] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """`index` is a list's index, a value's key, or None for a key and for the root."""
        event = self.parser.peek_event()
        is_key = parent is not None and index is None
        outer_path = self._path
        if index is not None:
            self._path += (index if isinstance(index, int) else index.value,)
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            # A node that has no extent yet contains its own alias.
            self._add(self._anchored.get(node, _Extent(0, 0, DEPTH_MAX + 1)), event)
        else:
            node = self._measured_node(parent, index, event)
        if is_key:
            node = self._as_key(node)
        self._path = outer_path
        return node

    def _measured_node(self, parent: Any, index: Any, event: Any) -> Any:
        values = self._values
        characters = self._characters
        deepest = self._deepest
        self._deepest = 0
        self._add(_Extent(1, len(getattr(event, "value", "")), 0), event)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor is not None:
            extent = _Extent(self._values - values, self._characters - characters, self._deepest - self._depth)
            self._anchored[node] = extent
        self._deepest = max(self._deepest, deepest)

        if not str(node.tag).startswith(_STANDARD):
            raise BadYaml(_line(node), self._path, "has a YAML tag.", _TAG_FIX)
        if isinstance(node, MappingNode):
            self._check_keys_differ(node)
        return node

    def _add(self, extent: _Extent, event: Any) -> None:
        self._values += extent.values
        self._characters += extent.characters
        self._deepest = max(self._deepest, self._depth + extent.depth)
        if self._deepest > DEPTH_MAX:
            problem = f"nests too deeply: more than {DEPTH_MAX} levels, with its aliases expanded."
            raise BadYaml(_line(event), self._path[:3], problem, "check the brackets and the aliases.")
        if self._values > VALUES_MAX:
            excess = f"{VALUES_MAX:,} keys and values"
        elif self._characters > CHARACTERS_MAX:
            excess = f"{CHARACTERS_MAX >> 20} MB of text"
        else:
            return
        problem = f"holds more than {excess}, with its aliases expanded."
        raise BadYaml(_line(event), (), problem, "use fewer aliases, or patterns in place of long lists.")

    def _as_key(self, node: Node) -> Node:
        if not isinstance(node, ScalarNode):
            fix = "put quotes around a value with braces."
            raise BadYaml(_line(node), self._path, "has a key that is not a name.", fix)
        if len(node.value) > KEY_CHARACTERS_MAX:
            problem = f"has a key of more than {KEY_CHARACTERS_MAX:,} characters."
            raise BadYaml(_line(node), self._path, problem, "check that this is the config file.")
        if node.tag == _NULL:  # a column may be called `null`
            return ScalarNode(_STANDARD + "str", node.value, node.start_mark, node.end_mark)
        return node

    def _check_keys_differ(self, mapping: MappingNode) -> None:
        """The library skips this check in a mapping that has `<<`."""
        lines: dict[str, int] = {}
        for key, _ in mapping.value:
            if key.value in lines:
                problem = f"is set twice, first on line {lines[key.value]}."
                fix = "merge several mappings as `<<: [*a, *b]`." if key.value == "<<" else "keep one of them."
                raise BadYaml(_line(key), (*self._path, key.value), problem, fix)
            lines[key.value] = _line(key)


def _only_root(composer: Composer) -> Node | None:
    root = None
    while composer.check_node():
        node = composer.get_node()
        if node.value and root:
            raise BadYaml(_line(node), (), "has a second document.", "keep one connector a file.")
        if node.value:
            root = node
    return root


def _line(node_or_event: Any) -> int:
    return int(node_or_event.start_mark.line) + 1


def _unreadable(error: ReaderError, content: bytes, encoding: str) -> BadYaml:
    if error.encoding == "unicode":  # the position then counts characters, and otherwise bytes
        line = content.decode(encoding).count("\n", 0, error.position) + 1
        return BadYaml(line, (), "has a character that YAML forbids.", "save the file as plain UTF-8.")
    return BadYaml(content.count(b"\n", 0, error.position) + 1, (), "is not UTF-8.", "save the file as UTF-8.")


def _invalid(error: MarkedYAMLError, text: str) -> BadYaml:
    context = error.context or ""
    unclosed = "flow" in context or "scanning a" in context
    mark = error.context_mark if unclosed and error.context_mark else error.problem_mark
    line = mark.line + 1
    if ":\u00a0" in text:
        line = text.count("\n", 0, text.index(":\u00a0")) + 1
        return BadYaml(line, (), "has a no-break space, as text from a web page can.", "type a space.")
    if "'`'" in error.problem and "```" in text:
        return BadYaml(line, (), "has a Markdown fence, as text from a web page can.", "remove each line with ```.")
    if isinstance(error, ConstructorError) and "merging" in error.problem:
        return BadYaml(line, (), "`<<` cannot merge this.", "merge a plain mapping.")
    if "\\t" in error.problem:
        return BadYaml(line, (), "has a tab.", "use spaces.")
    if " tag" in context or "tag handle" in error.problem:
        return BadYaml(line, (), "has a YAML tag.", _TAG_FIX)
    fix = "check the indentation, and put quotes around a value that holds `: ` or begins with `*`, `@` or `%`."
    problem = "undefined alias" if "alias" in error.problem else error.problem
    return BadYaml(line, (), f"is not valid YAML: {problem}.", fix)
