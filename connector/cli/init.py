import sys
from enum import StrEnum
from typing import Annotated

import typer

from connector.cli.common import leaving_at_once


class Readers(StrEnum):
    AVRO = "avro"
    JSON = "json"
    CONNECT = "connect"
    CONNECT_JSON = "connect-json"
    DEBEZIUM_JSON = "debezium-json"
    FLINK_JSON = "flink-json"


# Who that is, and the format and the encoding that they get.
_CHOICES = {
    Readers.AVRO: ("programs that read Avro through a schema registry", "native", "avro"),
    Readers.JSON: ("people, and programs in any language, with no registry", "native", "json"),
    Readers.CONNECT: ("Kafka Connect's sinks, with a registry", "debezium", "avro"),
    Readers.CONNECT_JSON: ("Kafka Connect's sinks, with no registry", "debezium", "json-with-schema"),
    Readers.DEBEZIUM_JSON: ("tools that take Debezium's JSON without schemas", "debezium", "json"),
    Readers.FLINK_JSON: ("Flink SQL's reader for Debezium's JSON", "debezium", "json"),
}
# Flink's reader takes neither a decimal in base64 nor a time in microseconds.
_DEBEZIUM_SETTINGS = {Readers.FLINK_JSON: {"decimal.handling.mode": "string", "time.precision.mode": "isostring"}}
_READERS_HELP = "What will read the topics. Default: a question in a terminal, and otherwise avro."


def init(
    dsn: Annotated[str, typer.Argument(metavar="DSN", help="Such as postgresql://user@host/database.")],
    name: Annotated[str | None, typer.Option(help="The connector's name. Default: the database's.")] = None,
    kafka: Annotated[str, typer.Option(metavar="HOST:PORT", help="Kafka's bootstrap servers.")] = "localhost:9092",
    registry: Annotated[
        str | None, typer.Option(metavar="URL", help="The schema registry, for Avro. Default: http://localhost:8081.")
    ] = None,
    readers: Annotated[Readers | None, typer.Option(help=_READERS_HELP)] = None,
) -> None:
    """Print a commented config for a database: walferry init DSN > walferry.yaml

    It only reads the database. The password can be in PGPASSWORD, and is never printed.
    """
    readers = readers or _asked(has_registry=bool(registry))
    _, format_, encoding = _CHOICES[readers]
    with leaving_at_once():
        from connector.commands.init import Events, first_config

        print(first_config(dsn, name, kafka, registry, Events(format_, encoding, _DEBEZIUM_SETTINGS.get(readers, {}))))


def _asked(*, has_registry: bool) -> Readers:
    """On standard error, since the config goes to standard output."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return Readers.AVRO
    offered = {each: who for each, (who, _, encoding) in _CHOICES.items() if encoding == "avro" or not has_registry}
    print(
        "What will read the topics?",
        *(f"  {each:14} {who}" for each, who in offered.items()),
        sep="\n",
        file=sys.stderr,
    )
    while True:
        print(f"Choose one [{Readers.AVRO}]: ", end="", file=sys.stderr, flush=True)
        if (answer := sys.stdin.readline().strip().lower() or Readers.AVRO) in offered:
            return Readers(answer)
