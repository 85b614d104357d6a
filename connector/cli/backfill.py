from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.logs import printable


def backfill(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A captured table, as schema.table.")],
    config: ConfigOption = DEFAULT_CONFIG,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Only the rows for which this holds.")] = None,
) -> None:
    """Ask the connector to read a table again. If it is not running, it does so at its next start."""
    with command(config) as file:
        from connector.commands.requests import request_backfill

        state = request_backfill(file.settings(), table, where)
        print(
            printable(f"A backfill of {state.table} is queued. `walferry status` shows whether a connector is at it.")
        )
