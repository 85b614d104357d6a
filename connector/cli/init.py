from typing import Annotated

import typer

from connector.cli.common import leaving_at_once


def init(
    dsn: Annotated[str, typer.Argument(metavar="DSN", help="Such as postgresql://user@host/database.")],
    name: Annotated[str | None, typer.Option(help="The connector's name. Default: the database's.")] = None,
    kafka: Annotated[str, typer.Option(metavar="HOST:PORT", help="Kafka's bootstrap servers.")] = "localhost:9092",
    registry: Annotated[str, typer.Option(metavar="URL", help="The schema registry.")] = "http://localhost:8081",
) -> None:
    """Print a commented config for a database: walferry init DSN > walferry.yaml

    It only reads the database. The password can be in PGPASSWORD, and is never printed.
    """
    with leaving_at_once():
        from connector.commands.init import first_config

        print(first_config(dsn, name, kafka, registry))
