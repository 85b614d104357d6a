"""The commands that ask a connector for something."""

import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, TablesArgument, YesOption, agree, command, say

if TYPE_CHECKING:
    from connector.commands.requests import Answer


def backfill(
    table: TablesArgument,
    config: ConfigOption = DEFAULT_CONFIG,
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="Send only the rows that match this condition.")
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the table's backfills instead.")] = False,
) -> None:
    """Send a table's rows again.

    If the connector is not running, it does this at its next start.
    """
    with command(config) as file:
        from connector.commands.requests import request_backfill

        _report(request_backfill(file.settings(), table, where, cancel=cancel))


def pause(table: TablesArgument, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Pause a table.

    Its changes wait in Kafka until `walferry resume`. The other tables flow, and the slot advances.
    """
    with command(config) as file:
        from connector.commands.requests import request_pause

        _report(request_pause(file.settings(), table, "pause"))


def resume(table: TablesArgument, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Resume a paused or held table.

    A paused table's waiting changes are published in order. For a held table, the cause is checked again at once.
    """
    with command(config) as file:
        from connector.commands.requests import request_pause

        _report(request_pause(file.settings(), table, "resume"))


def discard(table: TablesArgument, config: ConfigOption = DEFAULT_CONFIG, yes: YesOption = False) -> None:
    """Give up a table's held changes.

    The table is backfilled instead. The command says what will be lost, and asks first.
    """
    note = "No consumer sees these changes. A backfill and a sweep follow, once the hold or the pause has ended."
    with command(config) as file:
        from connector.commands.requests import request_discard

        ask = partial(agree, yes=yes, note=note, nothing=f"No change of {table} is held.")
        _report(request_discard(file.settings(), table, ask))


def erase(table: TablesArgument, config: ConfigOption = DEFAULT_CONFIG, yes: YesOption = False) -> None:
    """Remove a table's earlier events from Kafka.

    Use it to get rid of the values of columns that are now hidden. The connector first sends all rows again. The
    command asks first.
    """
    note = "The connector first sends each present row again."
    with command(config) as file:
        from connector.commands.erase import erase as erase_events

        erase_events(file.settings(), table, partial(agree, yes=yes, note=note), say)


def _report(answer: "Answer") -> None:
    if not any(answer):
        say("The request is queued. No connector has answered yet. The next one that starts will take it.")
    for line in filter(None, answer):
        say(f"{line}.")
    sys.exit(1 if answer.refused else 0)
