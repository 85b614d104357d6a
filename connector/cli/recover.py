import signal
from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, leaving_at_once, log_to_stderr
from connector.errors import Fatal


def recover(
    config: ConfigOption = DEFAULT_CONFIG,
    no_backfill: Annotated[
        bool, typer.Option("--no-backfill", help="Read no table again: Kafka has everything, as after a write freeze.")
    ] = False,
    keep_slot: Annotated[
        bool, typer.Option("--keep-slot", help="Go on from the slot that is there, instead of making a new one.")
    ] = False,
) -> None:
    """After a gap or a move to another cluster: begin a new epoch, with backfills and sweeps for `run` to do.

    Stop the connector first. It is safe to interrupt this, and to run it again.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # an interrupted recovery must not exit 0
    log_to_stderr()
    with leaving_at_once():
        from connector.config import ConfigFile
        from connector.recovery import Recovery

        file = ConfigFile(config)
        try:
            Recovery(file.settings(), not no_backfill, keep_slot, lambda line: print(line, flush=True)).run()
        except Fatal as error:
            raise file.located(error) from None
