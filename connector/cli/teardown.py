from functools import partial
from typing import Annotated

import typer

from connector.cli.common import DEFAULT_CONFIG, ConfigOption, YesOption, agree, command


def teardown(
    config: ConfigOption = DEFAULT_CONFIG,
    topics: Annotated[
        bool, typer.Option("--topics", help="Also delete the connector's topics and their events.")
    ] = False,
    discard_held: Annotated[
        bool, typer.Option("--discard-held", help="Go on even if changes are held, which loses them.")
    ] = False,
    yes: YesOption = False,
) -> None:
    """Drop the connector's slot and publication.

    It leaves a publication that Walferry did not create. It lists what it will remove, and asks first.
    """
    with command(config) as file:
        from connector.commands import teardown

        teardown.teardown(file.settings(), with_topics=topics, discard_held=discard_held, agree=partial(agree, yes=yes))
        print("Done." if topics else "Done. The topics are left; to go on with them, run `walferry recover`.")
