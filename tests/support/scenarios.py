"""Plays many migrations in one database, each on a table of its own, so that they share the connector's starts."""

from typing import NamedTuple


class Scenario(NamedTuple):
    """In the SQL, `@` stands for the table's name. Each of `steps` is a transaction."""

    before: str
    steps: list[str]
    since: int = 14  # the first version of PostgreSQL that has it


def applicable(rig, scenarios):
    return {name: scenario for name, scenario in scenarios.items() if rig.version >= scenario.since}


def set_up(rig, scenarios):
    for name, scenario in scenarios.items():
        rig.sql(scenario.before.replace("@", name))


def play(rig, scenarios):
    for name, scenario in scenarios.items():
        for step in scenario.steps:
            rig.sql(step.replace("@", name))


def wrong_topics(rig, tables):
    wrong = []
    for table in tables:
        try:
            rig.assert_topic_equals_table(table)
        except (AssertionError, ValueError):
            wrong.append(table)
    return wrong
