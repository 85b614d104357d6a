"""The log: lines for a person, or JSON lines for a collector."""

import json
import logging
import sys
from datetime import UTC, datetime

_FIX = "\n  Fix: "


def printable(text: str) -> str:
    """Escapes unprintable characters, so that text from the database cannot control a terminal or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def log_to_stderr(*, as_service: bool, level: int) -> None:
    """A service logs JSON unless stderr is a terminal. Other commands always log text, for whoever ran them."""
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(_Json() if as_service and not sys.stderr.isatty() else _Text())
    logging.getLogger("connector").addHandler(handler)
    logging.getLogger("connector").setLevel(level)


class _Stderr:
    """Looks up sys.stderr at each write, since a progress bar replaces it to keep log lines above the bar."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)
        sys.stderr.flush()


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.fields(record))

    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        message, _, fix = record.getMessage().partition(_FIX)
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        extras = {"fix": fix, "trace": self.formatException(record.exc_info) if record.exc_info else ""}
        fields = {"time": moment.replace("+00:00", "Z"), "level": record.levelname, "message": message}
        return fields | {name: text for name, text in extras.items() if text}


class _Text(_Json):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        line = f"{fields['time']} {fields['level']:7} {printable(fields['message'])}"
        if "fix" in fields:
            line += f"{_FIX}{printable(fields['fix'])}"
        return "\n".join([line, *map(printable, fields.get("trace", "").splitlines())])
