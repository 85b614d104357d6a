"""Expands `${VAR}`, `${VAR:-default}` and `${file:PATH}` in values. `$${` stands for `${` itself."""

import os
import re
from pathlib import Path
from typing import Any

from connector.config.limits import CHARACTERS_MAX, REFERENCED_CHARACTERS_MAX, VALUES_MAX
from connector.errors import BadSetting, SettingPath

_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
# Python makes surrogates of a YAML escape such as \ud800, and of an environment variable that is not UTF-8.
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def expand(value: Any, folder: Path) -> Any:
    """A relative PATH starts at `folder`."""
    return _Expansion(folder).expand(value, ())


class _Expansion:
    """One pass over the config. It reads each file once, and counts the text before it is put together."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, str] = {}
        self._characters = 0
        self._commas = 0

    def expand(self, value: Any, path: SettingPath) -> Any:
        if isinstance(value, dict):
            return {self._checked(name, path): self.expand(item, (*path, name)) for name, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, (*path, at)) for at, item in enumerate(value)]
        if isinstance(value, str):
            self._checked(value, path)
            return _REFERENCE.sub(lambda reference: self._checked(self._resolve(reference, path), path), value)
        return value

    def _checked(self, text: str, path: SettingPath) -> str:
        if _SURROGATE.search(text):
            raise BadSetting(path, "has text that is not valid Unicode.", "write the characters themselves, in UTF-8.")
        self._characters += len(text)
        if self._characters > CHARACTERS_MAX:
            problem = f"takes the config past {CHARACTERS_MAX >> 20} MB of text, with its references expanded."
            raise BadSetting(path, problem, "refer to large files and variables less often.")
        # Some settings take a list as text with commas.
        self._commas += text.count(",")
        if self._commas > VALUES_MAX:
            raise BadSetting(path, f"takes the config past {VALUES_MAX:,} values between commas.", "shorten the list.")
        return text

    def _resolve(self, reference: re.Match[str], path: SettingPath) -> str:
        body, closed = reference.groups()
        if body is None:
            return "${"
        if closed and (variable := re.fullmatch(r"([A-Za-z_]\w*)(?::-(.*))?", body, re.DOTALL)):
            name, default = variable.groups()
            value = os.environ.get(name)
            if default is not None:
                return value or default
            if value is None:
                fix = f"set it, or give a default: ${{{name}:-default}}."
                if name == "routedByValue":
                    fix = "write {value} for EventRouter's ${routedByValue}."
                raise BadSetting(path, f"the environment variable {name} is not set.", fix)
            return value
        if closed and body.startswith("file:"):
            if body not in self._files:
                self._files[body] = _read(self._folder / body.removeprefix("file:"), path)
            return self._files[body]
        raise BadSetting(
            path,
            "has a `${` that begins no reference.",
            "write ${VAR}, ${VAR:-default} or ${file:PATH}, or $${ for ${.",
        )


def _read(file: Path, path: SettingPath) -> str:
    fix = "check the file and its path."
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(REFERENCED_CHARACTERS_MAX + 1)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise BadSetting(path, f"cannot read {file}: {reason}.", fix) from None
    if len(text) > REFERENCED_CHARACTERS_MAX:
        raise BadSetting(path, f"{file} is larger than {REFERENCED_CHARACTERS_MAX >> 20} MB.", fix)
    return text.rstrip("\r\n")
