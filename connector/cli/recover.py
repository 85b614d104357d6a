from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command, say


def recover(
    config: ConfigOption = DEFAULT_CONFIG,
    no_backfill: Annotated[
        bool, typer.Option("--no-backfill", help="Do not read the tables again. Use it only if Kafka lacks nothing.")
    ] = False,
    keep_slot: Annotated[
        bool, typer.Option("--keep-slot", help="Go on from the existing slot, instead of creating a new one.")
    ] = False,
    discard_held: Annotated[
        bool, typer.Option("--discard-held", help="Give up the changes of held and paused tables.")
    ] = False,
) -> None:
    """Prepare to run again after a gap or a move.

    It begins a new epoch, and plans the backfills and sweeps that the next `run` does. It also takes over the topics of
    Debezium or of another connector.

    Stop the connector first. It is safe to interrupt this, and to run it again.
    """
    with command(config) as file:
        from connector.commands.recover.command import recover as begin_epoch

        begin_epoch(file.settings(), backfill=not no_backfill, keep_slot=keep_slot, discard_held=discard_held, say=say)
