"""Arguments and printing, a file for each command. Each imports its machinery only when it runs."""

from typing import Annotated

import typer

from connector.cli import backfill, demo, recover, run, sequences, status

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(demo.demo)
app.command()(run.run)
app.command()(status.status)
app.command()(backfill.backfill)
app.command()(recover.recover)
app.command()(sequences.sequences)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from connector.avro.encode import COMPILED

        print(f"walferry {version('walferry')} ({'compiled' if COMPILED else 'reference'} transcoder)")
        raise typer.Exit


@app.callback()
def walferry(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Carries PostgreSQL changes to Kafka as Avro, exactly once.

    Exit codes: 0 fine; 1 stopped by a problem; 2 bad usage or config; 3 a gap, so changes may be lost.
    """
