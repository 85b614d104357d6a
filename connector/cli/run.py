import signal
import threading
from typing import Annotated, Literal

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.progress import progress_display
from connector.errors import BadUsage
from connector.model.wal import Lsn


def run(
    config: ConfigOption = DEFAULT_CONFIG,
    until: Annotated[
        str | None,
        typer.Option(metavar="LSN|now", help="Deliver each transaction that had committed by then, and exit."),
    ] = None,
) -> None:
    """Stream changes from PostgreSQL to Kafka.

    It runs until SIGTERM or Ctrl-C, and reloads the config on SIGHUP or when the file changes.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    with command(config, as_service=True) as file:
        end = _parse_until(until)

        from connector.commands.run import serve
        from connector.runtime.session import ProcessState, RunOptions

        serve(file, RunOptions(threading.Event(), progress_display(), end), ProcessState())


def _parse_until(text: str | None) -> Literal["now"] | int | None:
    try:
        return None if text is None else "now" if text == "now" else Lsn.parse(text)
    except ValueError as error:
        raise BadUsage(f"--until: {error}.", "write it as PostgreSQL does, such as 0/16B3748, or `now`.") from None
