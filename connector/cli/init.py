import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from connector.cli.common import leaving_at_once, say
from connector.errors import BadUsage
from connector.model.names import counted

if TYPE_CHECKING:
    from connector.commands.init import Part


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
_READERS_HELP = (
    f"What will read the topics: {', '.join(Readers)}. Without this, init asks in a terminal, and otherwise takes avro."
)
_SPLIT_HELP = "Divide the tables among N connectors by their rates of writes, and write NAME-1.yaml and so on."


def init(
    dsn: Annotated[str, typer.Argument(metavar="DSN", help="The database, as postgresql://user@host/database.")],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The connector's name. Default: the database's name.")
    ] = None,
    kafka: Annotated[str, typer.Option(metavar="HOST:PORT", help="Kafka's bootstrap servers.")] = "localhost:9092",
    registry: Annotated[
        str | None, typer.Option(metavar="URL", help="The schema registry, for Avro. Default: http://localhost:8081.")
    ] = None,
    readers: Annotated[Readers | None, typer.Option(metavar="WHO", help=_READERS_HELP)] = None,
    split: Annotated[int | None, typer.Option(metavar="N", min=2, help=_SPLIT_HELP)] = None,
    directory: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where --split writes its files. Default: here.")
    ] = None,
) -> None:
    """Print a first config for a database.

    For example: walferry init postgresql://cdc@db.example.com/shop > walferry.yaml

    It only reads the database. The password can be in PGPASSWORD, and is never printed.
    """
    readers = readers or _asked(has_registry=bool(registry))
    _, format_, encoding = _CHOICES[readers]
    with leaving_at_once():
        from connector.commands.init import Events, FirstConfigs

        if directory and not split:
            raise BadUsage("--directory is only for --split.", "leave it out: one config goes to standard output.")
        events = Events(format_, encoding, _DEBEZIUM_SETTINGS.get(readers, {}))
        configs = FirstConfigs(dsn, name, kafka, registry, events)
        if not split:
            print(configs.whole())
            return
        _write(configs.split(split), directory or Path())
        for problem in configs.left_out:
            say(f"Left out: {problem}")


def _write(parts: "list[Part]", directory: Path) -> None:
    paths = [directory / f"{part.name}.yaml" for part in parts]
    try:
        if taken := next((path for path in paths if path.exists()), None):
            raise BadUsage(f"{taken} is there already.", "remove it, or choose another --directory.")
        directory.mkdir(parents=True, exist_ok=True)
        for part, path in zip(parts, paths, strict=True):
            path.write_text(part.config + "\n", encoding="utf-8")
            writes = (
                "no write is counted" if part.share_of_writes is None else f"{part.share_of_writes:.0%} of the writes"
            )
            say(f"{path}: {counted(part.table_count, 'table')}, {writes}")
    except OSError as error:
        raise BadUsage(f"Cannot write to {directory}: {error.strerror}.", "choose another --directory.") from None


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
