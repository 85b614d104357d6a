from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, leaving_at_once, log_to_stderr


def backfill(
    table: Annotated[str, typer.Argument(metavar="TABLE", help="A captured table, as schema.table.")],
    config: ConfigOption = DEFAULT_CONFIG,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Only the rows for which this holds.")] = None,
) -> None:
    """Ask the connector to read a table again. If it is not running, it does so at its next start."""
    log_to_stderr()
    with leaving_at_once():
        from connector.config import ConfigFile
        from connector.requests import request_backfill

        state = request_backfill(ConfigFile(config).settings(), table, where)
        print(f"Asked for a backfill of {state.table} into {state.topic}. The connector's log shows its progress.")
