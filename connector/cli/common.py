"""What the commands share: the config option, and how the process begins and ends."""

import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from connector.cli.logs import log_to_stderr, printable
from connector.errors import Fatal, MayPass, OnlyStandby, ServerIsStandby, Transient

if TYPE_CHECKING:
    from connector.config import ConfigFile

log = logging.getLogger("connector")

DEFAULT_CONFIG = Path("walferry.yaml")
ConfigOption = Annotated[Path, typer.Option("--config", "-c", metavar="FILE", help="The config file.")]
YesOption = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]
TablesArgument = Annotated[
    str, typer.Argument(metavar="TABLE", help="A captured table, as schema.table, or a pattern.")
]


def agree(things: list[str], *, yes: bool, note: str = "", nothing: str = "There is nothing to remove.") -> None:
    """Lists what a command would remove, and raises unless the user agrees. With nothing to remove, it exits 0."""
    if not things:
        print(nothing)
        sys.exit(0)
    print(
        "\n".join(map(printable, filter(None, ["This removes for good:", *(f"  - {thing}" for thing in things), note])))
    )
    answer = "yes" if yes else ""
    with suppress(EOFError):
        answer = answer or input("Go on? [y/N] ")
    if answer.strip().lower() not in ("y", "yes"):
        raise Fatal("Nothing was removed.", "answer yes, or add --yes.")


def say(line: str) -> None:
    print(printable(line), flush=True)


@contextmanager
def command(config: Path, *, as_service: bool = False, quiet: bool = False) -> Iterator["ConfigFile"]:
    with leaving_at_once(as_service=as_service, quiet=quiet):
        from connector.config import ConfigFile

        file = ConfigFile(config)
        try:
            yield file
        except Fatal as error:
            raise file.located(error) from None


@contextmanager
def leaving_at_once(*, as_service: bool = False, quiet: bool = False) -> Iterator[None]:
    """Ends the process without the clean-up of client libraries, which waits for unreachable servers."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a config is UTF-8, whatever the locale
    log_to_stderr(as_service=as_service, level=logging.ERROR if quiet else logging.INFO)
    if not as_service:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)  # work that was cut short must not exit 0
    exit_code = 1
    try:
        yield
        exit_code = 0
    except Fatal as error:
        for problem in error.each:
            log.error("%s", problem)
        exit_code = error.exit_code
    except OnlyStandby:
        log.error("%s", ServerIsStandby())
    except MayPass as error:
        log.error("%s", error.as_mistake)
    except Transient as error:  # `run` tries again by itself
        log.error("%s\n  Fix: check that the server is up and the config has its address, and try again.", error)
    except KeyboardInterrupt:
        log.error("Interrupted")
    except BrokenPipeError:  # as under `| head`
        exit_code = 0
    except SystemExit as leaving:
        exit_code = int(leaving.code or 0)
    except Exception:
        log.exception("This is a bug in Walferry; please report it. The next start resumes from the checkpoint")
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(exit_code)
