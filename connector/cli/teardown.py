import sys
from contextlib import suppress
from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, command
from connector.cli.logs import printable
from connector.errors import Fatal


def teardown(
    config: ConfigOption = DEFAULT_CONFIG,
    topics: Annotated[
        bool, typer.Option("--topics", help="Also delete the connector's topics and their events.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
) -> None:
    """Drop the slot, and the publication if Walferry made it. It lists them, and asks first."""

    def agree(things: list[str]) -> None:
        if not things:
            print("There is nothing to remove.")
            sys.exit(0)
        print("\n".join(map(printable, ["This removes for good:", *(f"  - {thing}" for thing in things)])))
        answer = "yes" if yes else ""
        with suppress(EOFError):
            answer = answer or input("Go on? [y/N] ")
        if answer.strip().lower() not in ("y", "yes"):
            raise Fatal("Nothing was removed.", "answer yes, or add --yes.")

    with command(config) as file:
        from connector.commands import teardown

        teardown.teardown(file.settings(), with_topics=topics, agree=agree)
        print("Done." if topics else "Done. The topics are left; to go on with them, run `walferry recover`.")
