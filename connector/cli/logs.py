"""The log: lines for a person, or JSON lines for a collector."""

import json
import logging
import sys
from datetime import UTC, datetime

_FIX = "\n  Fix: "


def printable(text: str) -> str:
    """Names and values from the database must not steer a terminal, or pose as a line of their own."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def log_to_stderr(*, as_service: bool, level: int) -> None:
    """Only a service has a log worth collecting. Other commands speak to whoever ran them."""
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(_Json() if as_service and not sys.stderr.isatty() else _Text())
    logging.getLogger("connector").addHandler(handler)
    logging.getLogger("connector").setLevel(level)


class _Stderr:
    """Whatever sys.stderr is at the moment: a progress bar replaces it, to keep lines above itself."""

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
        line += f"{_FIX}{printable(fields['fix'])}" if "fix" in fields else ""
        return "\n".join([line, *map(printable, fields.get("trace", "").splitlines())])
