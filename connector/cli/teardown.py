from functools import partial
from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, YesOption, agree, command


def teardown(
    config: ConfigOption = DEFAULT_CONFIG,
    topics: Annotated[
        bool, typer.Option("--topics", help="Also delete the connector's topics and their events.")
    ] = False,
    discard_held: Annotated[bool, typer.Option("--discard-held", help="Go on though changes are held.")] = False,
    yes: YesOption = False,
) -> None:
    """Drop the slot, and the publication if Walferry made it. It lists them, and asks first."""
    with command(config) as file:
        from connector.commands import teardown

        teardown.teardown(file.settings(), with_topics=topics, discard_held=discard_held, agree=partial(agree, yes=yes))
        print("Done." if topics else "Done. The topics are left; to go on with them, run `walferry recover`.")
