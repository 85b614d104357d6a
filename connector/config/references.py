"""Expands `${VAR}`, `${VAR:-default}` and `${file:PATH}` in values. `$${` stands for `${` itself."""

import os
import re
from pathlib import Path
from typing import Any

from connector.errors import BadSetting, SettingPath

_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")


def expand(value: Any, folder: Path, path: SettingPath = ()) -> Any:
    """A relative PATH starts at `folder`."""
    if isinstance(value, dict):
        return {name: expand(item, folder, (*path, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [expand(item, folder, (*path, at)) for at, item in enumerate(value)]
    if isinstance(value, str):
        return _REFERENCE.sub(lambda reference: _resolve(reference, folder, path), value)
    return value


def _resolve(reference: re.Match[str], folder: Path, path: SettingPath) -> str:
    body, closed = reference.groups()
    if body is None:
        return "${"
    if closed and (variable := re.fullmatch(r"([A-Za-z_]\w*)(?::-(.*))?", body, re.DOTALL)):
        name, default = variable.groups()
        if default is not None:
            return os.environ.get(name) or default
        if name not in os.environ:
            fix = f"set it, or give a default: ${{{name}:-default}}."
            raise BadSetting(path, f"the environment variable {name} is not set.", fix)
        return os.environ[name]
    if closed and body.startswith("file:"):
        file = folder / body.removeprefix("file:")
        try:
            return file.read_text(encoding="utf-8-sig").rstrip("\r\n")
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise BadSetting(path, f"cannot read {file}: {reason}.", "check the file and its path.") from None
    raise BadSetting(
        path,
        "has a `${` that begins no reference.",
        "write ${VAR}, ${VAR:-default} or ${file:PATH}, or $${ for ${.",
    )
