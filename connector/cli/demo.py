import signal
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from connector.errors import BadUsage, Fatal

INTERRUPTED = 130
SECONDS = 16


def demo(
    seconds: Annotated[
        int, typer.Option(min=2, max=3600, metavar="N", help="How long the shop's traffic runs.")
    ] = SECONDS,
    keep: Annotated[bool, typer.Option("--keep", help="Leave everything running until Ctrl-C.")] = False,
    shell: Annotated[
        bool, typer.Option("--shell", help="Start only the servers, and open a shell for the tutorial.")
    ] = False,
) -> None:
    """See Walferry work on private servers.

    It runs a shop's traffic, kills the connector, holds a table, and then counts lost and doubled changes.
    """
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if not (find_spec("rattler") and find_spec("avro")):
            raise BadUsage("The demo's dependencies are missing.", 'install the extra `demo`: pip install ".[demo]"')
        if shell:
            if keep or seconds != SECONDS:
                raise BadUsage("--shell runs no traffic, so it takes neither --keep nor --seconds.", "leave them out.")
            from connector.demo.shell import open_shell

            open_shell()
            return
        from connector.demo.show import show

        exact = show(seconds, keep=keep)
    except Fatal as error:
        print(error, file=sys.stderr)
        raise typer.Exit(error.exit_code) from None
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    raise typer.Exit(0 if exact else 1)
