"""What the commands share: the config option, the log, and how the process ends."""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from connector.errors import Fatal, OnlyStandby, Standby, Transient

log = logging.getLogger("connector")

DEFAULT_CONFIG = Path("walferry.yaml")
ConfigOption = Annotated[Path, typer.Option("--config", "-c", metavar="FILE", help="The YAML config.")]


class _Stderr:
    """Whatever sys.stderr is at the moment: a progress bar replaces it, to keep lines above itself."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)
        sys.stderr.flush()


def printable(text: str) -> str:
    """Names from the database must not steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def log_to_stderr() -> None:
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler(_Stderr())
    handler.setFormatter(formatter)
    log.addHandler(handler)
    log.setLevel(logging.INFO)


@contextmanager
def leaving_at_once() -> Iterator[None]:
    """Ends the process without the clean-up of client libraries, which waits for servers that are away."""
    exit_code = 0
    try:
        yield
    except Fatal as error:
        log.error("%s", error)
        exit_code = error.exit_code
    except OnlyStandby:
        log.error("%s", Standby())
        exit_code = 1
    except Transient as error:  # `run` tries again by itself
        log.error("%s\n  Fix: check that the server is up and the config has its address, and try again.", error)
        exit_code = 1
    except KeyboardInterrupt:
        log.error("Interrupted")
        exit_code = 1
    except SystemExit as leaving:
        exit_code = int(leaving.code or 0)
    except Exception:
        log.exception("This is a bug in Walferry; please report it. The next start resumes from the checkpoint")
        exit_code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)
