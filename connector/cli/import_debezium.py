import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from connector.cli.common import leaving_at_once
from connector.cli.logs import printable
from connector.errors import BadUsage

log = logging.getLogger(__name__)

_WORKER_HELP = "The Connect worker's properties or KafkaConnect resource, for its converters and brokers."
_VERSION_HELP = "The version of Debezium that runs the connector. Versions differ in how flat rows show a delete."
_CONVERTER_HELP = (
    "What the worker's converters write: avro, json-with-schema (JsonConverter's default), json or string. "
    "Give two, as in string,json, if keys and values differ."
)


def import_debezium(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The connector's JSON, properties or YAML.")],
    kafka: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Kafka's bootstrap servers.")] = None,
    registry: Annotated[str | None, typer.Option(metavar="URL", help="The schema registry.")] = None,
    worker: Annotated[Path | None, typer.Option(metavar="FILE", help=_WORKER_HELP)] = None,
    converter: Annotated[str | None, typer.Option(metavar="ENCODING", help=_CONVERTER_HELP)] = None,
    debezium_version: Annotated[str | None, typer.Option(metavar="X.Y", help=_VERSION_HELP)] = None,
) -> None:
    """Print a config that replaces a Debezium connector.

    For example: walferry import-debezium shop.json --worker worker.properties > walferry.yaml

    It names each property that it cannot honour, and exits 1 if one would change what consumers see.
    """
    with leaving_at_once():
        from connector.commands.import_debezium.config import imported
        from connector.commands.import_debezium.converters import worker_with
        from connector.commands.import_debezium.file import read_properties, read_worker
        from connector.commands.import_debezium.unwrap import version_of

        if worker and converter:
            raise BadUsage("--worker and --converter both give the worker's converters.", "leave one out.")
        inherited = read_worker(worker) if worker else worker_with(converter) if converter else {}
        config, unhonoured = imported(read_properties(file), kafka, registry, inherited, version_of(debezium_version))
        print(config)
        for name, reason, is_visible, is_assumption in unhonoured:
            consequence = ", and consumers would notice" if is_visible else ""
            line = printable(f"{name}: {reason}" if is_assumption else f"{name} is not honoured{consequence}: {reason}")
            print(f"# {line}")
            log.log(logging.ERROR if is_visible else logging.INFO, "%s", line)
        sys.exit(1 if any(each.is_visible for each in unhonoured) else 0)
