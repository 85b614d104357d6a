"""Reads the config file once, expands its references for each session, and gives each error its line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from connector.config import patterns, references
from connector.config.limits import FILE_BYTES_MAX
from connector.config.section import Section
from connector.config.settings import Settings
from connector.config.yaml import BadYaml, Document
from connector.errors import BadSetting, BadUsage, Fatal, Problems, SettingPath
from connector.model.names import counted, nearest

_MISTAKES_SHOWN_MAX = 50
_EXPECTED = {
    "model_type": "a mapping of settings, each as `name: value`",
    "dict_type": "a mapping, each entry as `name: value`",
    "list_type": "a list, each entry on a line that begins with `- `",
    "string_type": "a single value",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}


def read_config(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(FILE_BYTES_MAX + 1)
    except OSError as error:
        raise BadUsage(f"Cannot read {path}: {error.strerror}.", "name the config file with -c.") from None


class ConfigFile:
    def __init__(self, path: Path, content: bytes | None = None) -> None:
        self.path = path
        self.content = read_config(path) if content is None else content
        try:
            self._document = Document(self.content)
        except BadYaml as error:
            raise self._at(error.line, error.path, error.problem, error.fix) from None

    def settings(self) -> Settings:
        """The settings, with the environment and referenced files as they are now."""
        try:
            values = references.expand(self._document.values or {}, self.path.parent)
            patterns.check_cost(dict(_pattern_texts(values)))
            return Settings.model_validate(values)
        except BadSetting as error:
            raise self.located(error) from None
        except ValidationError as error:
            raise self.located(Problems(_mistakes(error.errors(include_url=False, include_input=False)))) from None

    def located(self, error: Fatal) -> Fatal:
        """The same error, with file, line and path in front of each bad setting."""
        if isinstance(error, Problems):
            together = Problems([self.located(problem) for problem in error.problems])
            together.exit_code = error.exit_code
            return together
        if isinstance(error, BadSetting):
            return self._at(self._document.line_of(error.path), error.path, error.problem, error.fix)
        return error

    def _at(self, line: int, path: SettingPath, problem: str, fix: str) -> BadUsage:
        return BadUsage(f"{self.path}:{line}: {_dotted(path) or 'the file'}: {problem}", fix)


def _dotted(path: SettingPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def _pattern_texts(values: Any) -> Iterator[tuple[SettingPath, str]]:
    """Yields each table pattern with its path. The values are not validated yet, so they may have any shape."""
    if not isinstance(values, dict):
        return
    for setting in ("tables", "exclude_tables", "sequences"):
        entries = values.get(setting)
        for at, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            text = entry.get("table") if isinstance(entry, dict) else entry
            if isinstance(text, str):
                yield (setting, at), text


def _mistakes(errors: list[ErrorDetails]) -> list[Fatal]:
    if (unshown := len(errors) - _MISTAKES_SHOWN_MAX) > 0:
        more = BadSetting((), f"has {counted(unshown, 'more mistake')}.", "correct the mistakes above, and try again.")
        return [*_mistakes(errors[:_MISTAKES_SHOWN_MAX]), more]
    # A mistyped name is one mistake, though it also leaves the right name missing.
    meant = {_meant(error["loc"]) for error in errors if error["type"] == "extra_forbidden"}
    return [_mistake(error) for error in errors if not (error["type"] == "missing" and error["loc"] in meant)]


def _mistake(error: ErrorDetails) -> BadSetting:
    """A value may be a secret, so the message has it only if one of Walferry's own validators quoted it."""
    path = error["loc"]
    kind = error["type"]
    if kind == "extra_forbidden":
        meant = _meant(path)
        if meant is None:
            valid = ", ".join(f"`{known[-1]}`" for known in _siblings(path))
            return BadSetting(path, "is not a setting.", f"remove it. The settings here are {valid}.")
        if meant[:-1] == path[:-1]:
            return BadSetting(path, "is not a setting.", f"did you mean `{meant[-1]}`?")
        place = ", at the top level" if len(meant) == 1 else ""
        fix = f"did you mean `{_dotted(meant)}`{place}? Check the indentation."
        return BadSetting(path, "is not a setting here.", fix)
    if kind == "missing":
        return BadSetting(path, "is required.", "add it.")
    if kind == "value_error" and ". " in str(error["ctx"]["error"]):  # our validators give a problem and a fix
        problem, _, fix = str(error["ctx"]["error"]).rpartition(". ")
        return BadSetting(path, f"{problem}.", f"{fix[0].lower()}{fix[1:]}.")
    if kind == "value_error":
        return BadSetting(path, "has a value that is not allowed.", "check it against docs/configuration.md.")
    if kind in ("too_short", "string_too_short"):
        return BadSetting(path, "is empty.", "give it a value.")
    if kind in _EXPECTED:
        return BadSetting(path, "has the wrong kind of value.", f"write {_EXPECTED[kind]}.")
    return BadSetting(path, "has a value that is not allowed.", error["msg"].replace("Input", "it") + ".")


def _meant(path: SettingPath) -> SettingPath | None:
    """The valid path that an unknown one most likely means: the same name elsewhere, or a near one here."""
    name = str(path[-1])
    for known in known_paths(Settings, ()):
        if name in (known[-1], _dotted(known)) and "*" not in known:
            return known
    near = nearest(name, [str(known[-1]) for known in _siblings(path)])
    return (*path[:-1], near) if near else None


def _siblings(path: SettingPath) -> list[SettingPath]:
    return [
        known
        for known in known_paths(Settings, ())
        if len(known) == len(path) and all(part in ("*", own) for part, own in zip(known[:-1], path, strict=False))
    ]


def known_paths(annotation: Any, path: SettingPath) -> Iterator[SettingPath]:
    """The path of every setting, with `*` for any index or any key of the user's choice."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            own = (*path, field.alias or name)
            yield own
            yield from known_paths(field.annotation, own)
    else:
        inner = (*path, "*") if getattr(annotation, "__origin__", None) in (list, dict) else path
        for argument in get_args(annotation):
            yield from known_paths(argument, inner)
