from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command, say


def recover(
    config: ConfigOption = DEFAULT_CONFIG,
    no_backfill: Annotated[
        bool, typer.Option("--no-backfill", help="Read no table again: Kafka has everything, as after a write freeze.")
    ] = False,
    keep_slot: Annotated[
        bool, typer.Option("--keep-slot", help="Go on from the slot that is there, instead of making a new one.")
    ] = False,
    discard_held: Annotated[
        bool, typer.Option("--discard-held", help="Give up the changes of held and paused tables.")
    ] = False,
) -> None:
    """After a gap or a move to another cluster: begin a new epoch, with backfills and sweeps for `run` to do.

    Stop the connector first. It is safe to interrupt this, and to run it again.
    """
    with command(config) as file:
        from connector.commands.recover.command import recover as begin_epoch

        begin_epoch(file.settings(), backfill=not no_backfill, keep_slot=keep_slot, discard_held=discard_held, say=say)
