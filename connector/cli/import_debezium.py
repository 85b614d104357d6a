import logging
import sys
from pathlib import Path
from typing import Annotated

import typer

from connector.cli.common import leaving_at_once
from connector.cli.logs import printable

log = logging.getLogger(__name__)


def import_debezium(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The connector's JSON, or its properties.")],
    kafka: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Kafka's bootstrap servers.")] = None,
    registry: Annotated[str | None, typer.Option(metavar="URL", help="The schema registry.")] = None,
) -> None:
    """Print a config that takes a Debezium connector's place: walferry import-debezium FILE > walferry.yaml

    It names each property that it cannot honour, and exits 1 if one would change what consumers see.
    """
    with leaving_at_once():
        from connector.commands.import_debezium.config import imported
        from connector.commands.import_debezium.file import read_properties

        config, unhonoured = imported(read_properties(file), kafka, registry)
        print(config)
        for name, reason, is_visible in unhonoured:
            consequence = ", and consumers would notice" if is_visible else ""
            line = printable(f"{name} is not honoured{consequence}: {reason}")
            print(f"# {line}")
            log.log(logging.ERROR if is_visible else logging.INFO, "%s", line)
        sys.exit(1 if any(each.is_visible for each in unhonoured) else 0)
