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

from connector.errors import Fatal

log = logging.getLogger("connector")

DEFAULT_CONFIG = Path("walferry.yaml")
ConfigOption = Annotated[Path, typer.Option("--config", "-c", metavar="FILE", help="The YAML config.")]


def log_to_stderr() -> None:
    formatter = logging.Formatter("%(asctime)s.%(msecs)03dZ %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%S")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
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
    except Exception:
        log.exception("This is a bug in Walferry; please report it. The next start resumes from the checkpoint")
        exit_code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)
