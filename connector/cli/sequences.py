import logging
from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.logs import printable
from connector.errors import Fatal
from connector.model.names import TableName

log = logging.getLogger(__name__)


def sequences(
    config: ConfigOption = DEFAULT_CONFIG,
    sql: Annotated[bool, typer.Option("--sql", help="Print setval statements, for a cut-over.")] = False,
) -> None:
    """Print the latest value of each sequence in Kafka. It needs no database."""
    with command(config) as file:
        from connector.commands.status import read_sequences

        settings = file.settings()
        values = sorted(read_sequences(settings).items())
        if not settings.sequences:
            raise Fatal(
                "The config lists no sequences, so nothing keeps the values in Kafka up to date.",
                "list sequences under `sequences`, and run the connector.",
            )
        if not values:
            log.warning("No sequence has been used yet")
        width = max((len(str(name)) for name, _ in values), default=0)
        for name, value in values:
            line = f"{printable(str(name)):{width}}  {value.last_value}  (increment {value.increment})"
            print(_setval(name, value.last_value) if sql else line)


def _setval(name: TableName, value: int) -> str:
    quoted = ".".join('"' + part.replace('"', '""') + '"' for part in name)
    literal = "'" + quoted.replace("'", "''") + "'"
    if "\\" in literal:  # an E'' literal means the same whatever standard_conforming_strings is
        literal = "E" + literal.replace("\\", "\\\\")
    return f"SELECT pg_catalog.setval({literal}, {value});"
