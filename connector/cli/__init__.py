"""Arguments and printing, a file for each command. Each imports its implementation only when it runs."""

from typing import Annotated

import typer

from connector.cli import (
    check,
    create_slot,
    demo,
    import_debezium,
    init,
    recover,
    requests,
    run,
    schemas,
    sequences,
    status,
    tail,
    teardown,
    verify,
)

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    context_settings={"max_content_width": 120},
    add_completion=False,
    pretty_exceptions_enable=False,
)
for each in (
    *(demo.demo, init.init, check.check, run.run, status.status, tail.tail),
    *(requests.backfill, requests.pause, requests.resume, requests.discard, requests.erase),
    *(verify.verify, recover.recover, schemas.schemas, sequences.sequences, teardown.teardown),
    *(import_debezium.import_debezium, create_slot.create_slot),
):
    app.command()(each)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        from connector.events.transcoder import COMPILED

        print(f"walferry {version('walferry')} ({'compiled' if COMPILED else 'reference'} transcoder)")
        raise typer.Exit


@app.callback()
def walferry(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Carries PostgreSQL changes to Kafka as Avro or JSON, exactly once.

    The exit code is 0 for success, 1 for a problem, and 2 for a mistake in the command line or the config. It is 3 if
    the stream has a gap, so that changes may be lost.
    """
