import signal
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from connector.errors import BadUsage, Fatal

INTERRUPTED = 130


def demo(
    seconds: Annotated[int, typer.Option(min=2, max=3600, help="How long the shop's traffic runs.")] = 16,
    keep: Annotated[bool, typer.Option("--keep", help="Leave everything running until Ctrl-C.")] = False,
) -> None:
    """See it work: private real servers, a shop's traffic, a kill -9, and a count of lost and doubled changes."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        if not (find_spec("rattler") and find_spec("avro")):
            raise BadUsage("The demo's dependencies are missing.", 'install the extra `demo`: pip install ".[demo]"')
        from connector.demo.show import show

        exact = show(seconds, keep=keep)
    except Fatal as error:
        print(error, file=sys.stderr)
        raise typer.Exit(error.exit_code) from None
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    raise typer.Exit(0 if exact else 1)
